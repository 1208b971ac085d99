"""Save a run's state, and find and restore the newest whole checkpoint. All ranks call these together."""

import json
from collections.abc import Iterable
from copy import deepcopy
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from largepref.answers import end_tokens
from largepref.checkpoint.card import model_card
from largepref.checkpoint.format import DESCRIPTION, Checkpoint, Damaged, Manifest, steps_in, write_runs
from largepref.checkpoint.identity import identity, require_same_run
from largepref.console import say
from largepref.engine.engines import TrainingEngine, full_shape
from largepref.engine.state import WEIGHT, OptimizerState, Run
from largepref.errors import RunError, UserError
from largepref.files import digest_files, publish, remove, staging, sync
from largepref.job import Job
from largepref.loading import Loaded
from largepref.model.lora import save_adapter_config


def find_checkpoint(job: Job, folder: Path) -> Checkpoint | None:
    """The newest one that is whole. Damaged ones are renamed, so that their steps can be saved again."""
    ranks, damaged = job.ranks, {}
    for path in ranks.from_first(lambda: steps_in(folder)):
        problem = None
        with ranks.failing_together():
            try:
                checkpoint = Checkpoint(path)
                require_same_run(job, checkpoint.manifest.settings)
                checkpoint.verify(ranks.rank, ranks.size)
            except Damaged as error:
                problem = str(error)
        if problem := next(filter(None, ranks.gather(problem)), None):
            damaged[path] = f"{path} is damaged: {problem}"
            continue
        for message in damaged.values():
            say("warning", f"{message}. Falling back to {path.name}.")
        ranks.from_first(lambda: [_set_aside(bad, f"damaged-{bad.name}") for bad in damaged])
        return checkpoint
    if damaged:
        raise UserError("\n".join([*damaged.values(), f"No checkpoint is whole. Remove {folder} to start again."]))
    return None


def _set_aside(path: Path, name: str) -> Path:
    remove(path.with_name(name))
    return path.rename(path.with_name(name))


def _state(policy: Loaded[TrainingEngine]) -> OptimizerState:
    return OptimizerState(policy.engine, {p: name for name, p in policy.scorer.model.named_parameters()})


def restore(policy: Loaded[TrainingEngine], others: Iterable[Run], checkpoint: Checkpoint) -> None:
    """`others` is the run's state outside the optimizer: a reference that moves."""

    def fill(run: Run) -> None:
        checkpoint.fill(run.kind, run.name, run.offset, run.values)

    for run in others:
        fill(run)
    _state(policy).write(fill, checkpoint.manifest.updates, zero_loss=policy.engine([]).logps.sum())


def discard(checkpoint: Path) -> None:
    remove(_set_aside(checkpoint, f".{checkpoint.name}.removed"))  # half removed, it must not look like a checkpoint


def save(job: Job, policy: Loaded[TrainingEngine], others: Iterable[Run], folder: Path, step: int) -> Path:
    """When this returns, the checkpoint is whole and on the disk."""
    ranks, model, state, path = job.ranks, policy.scorer.model, _state(policy), folder / f"step-{step}"
    built = staging(path)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    fixed = {} if job.trains_adapter else _fixed_tensors(model)

    def begin() -> None:
        for leftover in folder.glob(".*"):
            remove(leftover)
        _describe(job, model, step, built / DESCRIPTION)

    def finish() -> None:
        tensors = {name: t for name, t in model.state_dict(keep_vars=True).items() if name in trained or name in fixed}
        shapes = {name: list(full_shape(tensor)) for name, tensor in tensors.items()}
        dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
        files = {name: checksum for theirs in checksums for name, checksum in theirs.items()}
        Manifest(step, state.updates, identity(job), dtypes, shapes, files).write(built)
        publish(path)

    try:
        ranks.from_first(begin)
        policy.engine.release()
        whole = [
            (WEIGHT, name, 0, policy.engine.gathered(tensor, torch.device("cpu"))) for name, tensor in fixed.items()
        ]
        with ranks.failing_together():
            runs = ((run.kind, run.name, run.offset, run.values) for run in chain(state.read(), others))
            paths = write_runs(built, ranks.rank, chain(runs, whole if ranks.is_first else []))
            paths += [p for p in (built / DESCRIPTION).rglob("*") if p.is_file() and ranks.is_first]
            for written in paths:
                sync(written)  # only its own machine can put it on the disk
            mine = {str(written.relative_to(built)): digest_files([written]) for written in paths}
        checksums = ranks.gather(mine)
        ranks.from_first(finish)
    except RunError as error:
        ranks.from_first(lambda: remove(built))
        raise RunError(
            f"cannot save {path}: {error}\nEarlier checkpoints are whole; the same command resumes."
        ) from None
    return path


def _fixed_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """What a model's files hold besides the trained weights, such as a router's bias buffer."""
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if not tensor.requires_grad}


def _describe(job: Job, model: PreTrainedModel, step: int, folder: Path) -> None:
    """The source's own config, generation config and tokenizer. Nothing that training changed gets into them."""
    folder.mkdir(parents=True)
    base = job.policy.files.base
    config, names = deepcopy(base.config), ["generation_config.json"]
    if type(config) is type(model.config):
        names += ["preprocessor_config.json", "processor_config.json"]
    else:  # transformers took only the language model out of a larger one
        config = config.get_text_config()
        config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    for source in [*map(base.find, names), *base.own_code()]:
        if source:
            source.copy_into(folder)
    if job.config.data.chat_template:
        _end_answers_as_trained(job, model, folder / "generation_config.json")
    try:
        job.tokenizer.save_pretrained(folder)
    except Exception as error:  # tokenizers raises a bare Exception when the disk is full
        raise OSError(str(error)) from error
    if job.trains_adapter:
        save_adapter_config(model, base.name, folder)
    (folder / "README.md").write_text(model_card(job, step), encoding="utf-8")


def _end_answers_as_trained(job: Job, model: PreTrainedModel, path: Path) -> None:
    """A template that is not the model's own may end an answer with a token at which `generate` would not stop."""
    settings = json.loads(path.read_bytes()) if path.exists() else model.generation_config.to_diff_dict()
    settings.pop("_from_model_config", None)
    path.write_text(json.dumps(settings | {"eos_token_id": end_tokens(job)}, indent=2))
