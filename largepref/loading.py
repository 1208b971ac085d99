"""Load a model, sharded, into its engine, on its fastest exact path."""

from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from largepref.config.losses import Kto
from largepref.engine.engines import Engine, TrainingEngine, sharded_loading
from largepref.engine.memory import free_bytes
from largepref.job import Job
from largepref.model.files import ModelFiles
from largepref.model.load import DTYPES, load_model
from largepref.model.lora import add_adapter, copy_starting_adapter, load_adapter
from largepref.model.probe import PLAIN_KERNELS, choose_kernels, choose_path
from largepref.model.scorer import Scorer
from largepref.model.shape import shape_of
from largepref.records import Layout
from largepref.specs import ModelSpec


@dataclass(frozen=True)
class Loaded[E: Engine]:
    engine: E
    scorer: Scorer
    files: ModelFiles
    summary: str
    kernels: str

    @property
    def layout(self) -> Layout:
        return self.scorer.layout


def load_policy(job: Job, keep_starting_adapter: bool = False) -> Loaded[TrainingEngine]:
    model = _load(job, job.policy)
    if job.config.model.lora and not job.policy.files.adapter:
        add_adapter(model, job.config.model.lora, job.config.train.seed)
    if keep_starting_adapter:
        copy_starting_adapter(model)
    scorer = Scorer(model, job.ranks.device, compiled=job.config.model.compile)
    engine = TrainingEngine(scorer, scorer.separate_layers(), job.policy.deepspeed, job.ranks, job.config.optim)
    policy = _probed(job, job.policy, engine, scorer)
    if (keep_starting_adapter or isinstance(job.config.loss, Kto)) and job.ranks.size > 1:
        # ZeRO-3 prefetches by the last pass that it recorded. In these runs that would always be one with no backward.
        for _ in range(2):
            engine.backward(engine([]).logps.sum())
    return policy


def load_frozen(job: Job, spec: ModelSpec, gathered_bytes_limit: float | None = None) -> Loaded[Engine]:
    """On a GPU, weights within the limit stay gathered: copying them takes longer than a short forward pass does.

    The default limit is half of the free memory.
    """
    device = job.ranks.device
    if spec.may_stay_gathered and device.type == "cuda":
        parameter_count = shape_of(spec.files).parameters
        limit = free_bytes(device) / 2 if gathered_bytes_limit is None else gathered_bytes_limit
        if job.ranks.all(DTYPES[job.config.model.precision].itemsize * parameter_count <= limit):
            zero = spec.deepspeed["zero_optimization"] | {"stage3_param_persistence_threshold": parameter_count}
            spec = replace(spec, deepspeed=spec.deepspeed | {"zero_optimization": zero})
    scorer = Scorer(_load(job, spec), device, compiled=job.config.model.compile)
    return _probed(job, spec, Engine(scorer, scorer.separate_layers(), spec.deepspeed, job.ranks), scorer)


def _load(job: Job, spec: ModelSpec) -> PreTrainedModel:
    with job.ranks.failing_together():  # only rank 0 sees the files' tensors
        with sharded_loading(spec.deepspeed):
            model = load_model(spec.files.base, DTYPES[job.config.model.precision])
        if spec.files.adapter:
            load_adapter(model, spec.files, model.dtype)
    return model


def _probed[E: Engine](job: Job, spec: ModelSpec, engine: E, scorer: Scorer) -> Loaded[E]:
    summary = choose_path(scorer, engine, job.config.model.layout, job.ranks.all)
    kernels = (
        choose_kernels(scorer, engine, job.ranks.all)
        if job.config.model.uses_fused_kernels(job.ranks.device.type)
        else PLAIN_KERNELS
    )
    if job.config.online:
        scorer.temperature = job.config.online.temperature
    return Loaded(engine, scorer, spec.files, summary, kernels)
