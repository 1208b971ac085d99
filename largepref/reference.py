"""The reference model's log-probs: from an engine beside the policy, or scored beforehand."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from largepref.console import progress
from largepref.data.prepare import Indices, Split
from largepref.engine.engines import TrainingEngine
from largepref.engine.memory import free_bytes
from largepref.engine.state import Run, same_run_of, weight_shards
from largepref.errors import RunError, Stopped
from largepref.footprint import LIVE_REFERENCE_MEMORY_FRACTION
from largepref.job import Job
from largepref.loading import Loaded, load_frozen
from largepref.model.lora import starting_adapter
from largepref.objective import mismatched, prefix_sums
from largepref.records import Example, Floats
from largepref.score_cache import ScoreCache
from largepref.specs import ModelSpec
from largepref.stopping import Stop, Timer
from largepref.transfer import to_device

Work = Sequence[tuple[Split, Indices]]  # the steps that a run will take


class Reference(ABC):
    summary: str

    @abstractmethod
    def logps(self, examples: Sequence[Example]) -> Tensor:
        """As `prefix_sums`."""

    def close(self) -> None:  # noqa: B027
        """Free its model, if it has one of its own."""


def load_separate_reference(job: Job, work: Work, stop: Stop) -> Reference | None:
    """A cached reference that is another model than the policy. It scores, and is freed, before the policy loads."""
    if job.reference and not job.config.reference_is_live and job.reference.files.name != job.policy.files.name:
        return CachedReference(job, job.reference, work, stop)
    return None


def load_live_reference(job: Job, policy: Loaded[TrainingEngine]) -> Reference | None:
    """A reference that runs a model in every step."""
    if not (job.reference and job.config.reference_is_live):
        return None
    if job.reference_shares_weights:
        return AdapterReference(policy)
    limit = LIVE_REFERENCE_MEMORY_FRACTION * (free_bytes(job.ranks.device) - policy.engine.count_moment_bytes())
    return (MovingReference if job.config.reference.sync_every else LiveReference)(job, job.reference, limit)


def load_starting_reference(job: Job, policy: Loaded[TrainingEngine], work: Work, stop: Stop) -> Reference | None:
    """A reference that is the policy at the start of the run, or of a round. `policy` must not be restored yet.

    It scores in the policy's own micro-batches. Its engine takes the memory that AdamW's moments will; where they are
    too small for that, or on disk, the policy scores instead.
    """
    if job.reference is None:
        return RoundReference(job) if job.config.loss.needs_reference else None
    uses_policy = job.trains_adapter or policy.engine.optimizer_device == "nvme"
    return CachedReference(job, job.reference, work, stop, policy if uses_policy else None)


@torch.no_grad()
def _sums(model: Loaded[Any], examples: Sequence[Example]) -> Tensor:
    return prefix_sums(examples, model.engine(examples).logps)


def score(job: Job, model: Loaded[Any], examples: Sequence[Example]) -> dict[int, Floats]:
    """By `Example.key`, on every rank. In the policy's own micro-batches, as bf16 log-probs vary with their shape."""
    batches = job.micro_batches(examples, model.layout)
    flat, mine = torch.cat([_sums(model, batch) for batch in batches]).cpu().numpy(), [e for b in batches for e in b]
    tables = np.split(flat, np.cumsum([len(example.responses) ** 2 for example in mine], dtype=int))
    found = job.ranks.gather({example.key: table for example, table in zip(mine, tables, strict=False)}, patient=False)
    scores = dict(ChainMap(*found))
    if not all(np.isfinite(table).all() for table in scores.values()):
        raise RunError(f"the reference {model.files.name} gives non-finite log-probs; check its weights")
    return scores


def _joined(job: Job, tables: Sequence[Any]) -> Tensor:
    return to_device(torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *tables])), job.ranks.device)


class LiveReference(Reference):
    def __init__(self, job: Job, spec: ModelSpec, gathered_bytes_limit: float | None = None) -> None:
        self.model = load_frozen(job, spec, gathered_bytes_limit)
        self.summary = f"{spec.files.name}, live"

    def logps(self, examples: Sequence[Example]) -> Tensor:
        return _sums(self.model, examples)

    def close(self) -> None:
        self.model.engine.close()


class MovingReference(LiveReference):
    """TR-DPO's. It is part of the run's state."""

    def __init__(self, job: Job, spec: ModelSpec, gathered_bytes_limit: float) -> None:
        super().__init__(job, spec, gathered_bytes_limit)
        self.config = job.config.reference
        self.summary += f", moved towards the policy every {self.config.sync_every} steps"

    def shards(self) -> Iterator[Run]:
        return weight_shards(self.model.engine, self.model.scorer.model, "reference")

    @torch.no_grad()
    def follow(self, policy: Loaded[TrainingEngine], step: int) -> None:
        """Each rank moves its own shards. Nothing is gathered."""
        if self.config.sync_every and step % self.config.sync_every == 0:
            for run in self.shards():
                target = same_run_of(policy.scorer.model.get_parameter(run.name), run).to(run.values.device)
                run.values.copy_(run.values.float().lerp(target.float(), self.config.sync_alpha))


class AdapterReference(Reference):
    """The policy's own frozen weights, with the adapter as it was at the start."""

    def __init__(self, policy: Loaded[TrainingEngine]) -> None:
        self.policy, self.summary = policy, "the policy with its starting adapter, live"

    def logps(self, examples: Sequence[Example]) -> Tensor:
        with starting_adapter(self.policy.scorer.model):
            return _sums(self.policy, examples)


class RoundReference(Reference):
    """The policy scored a round's examples as the round began, so no second model is needed."""

    def __init__(self, job: Job) -> None:
        self.job, self.summary = job, "the policy at the start of each round"

    def logps(self, examples: Sequence[Example]) -> Tensor:
        return _joined(self.job, [example.reference for example in examples])


class CachedReference(Reference):
    """Scores what the run needs and the cache lacks, then frees the model. `loaded` is one that has its weights."""

    def __init__(self, job: Job, spec: ModelSpec, work: Work, stop: Stop, loaded: Loaded[Any] | None = None) -> None:
        self.job = job
        stores = dict.fromkeys(split.store.key for split, _ in work)
        self.caches = {store: ScoreCache(job, job.fingerprints[spec.files.name], store) for store in stores}
        model, scored, timer = None, 0, Timer(job.config.checkpoint.minutes)
        for done, (cache, examples) in enumerate(self._unscored(work), 1):
            model, scored = model or loaded or load_frozen(job, spec), scored + len(examples)
            cache.add(score(job, model, examples))
            stopping = job.ranks.any(stop())
            if job.ranks.any(timer.is_up) or stopping or done % job.config.checkpoint.every == 0:
                self._save()
                timer.restart()
            if stopping:
                raise Stopped("stopped while scoring the reference. The same command goes on from there.")
        if model:
            self._save()
            if model is not loaded:
                model.engine.close()
        self.summary = f"{spec.files.name}, cached ({scored:,} examples scored now)"

    def logps(self, examples: Sequence[Example]) -> Tensor:
        keys = [example.key for example in examples]
        return _joined(self.job, [next(cache[key] for cache in self.caches.values() if key in cache) for key in keys])

    def _unscored(self, work: Work) -> Iterator[tuple[ScoreCache, list[Example]]]:
        for split, indices in progress(work, "reference", leave=False):
            cache, step = self.caches[split.store.key], split.examples(indices)
            for examples in (step, mismatched(step, self.job.config.loss, self.job.data.max_length)):
                if new := [example for example in examples if example.key not in cache]:
                    yield cache, new

    def _save(self) -> None:
        for cache in self.caches.values():
            self.job.ranks.from_first(cache.save)
