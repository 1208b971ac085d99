"""Sample answers to prompts and have them rewarded. The ranks share the work, and all get all of the results."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from largepref.answers import end_tokens, text_of
from largepref.config.online import OnlineConfig
from largepref.data.prepare import Indices, Split
from largepref.errors import RunError
from largepref.feedback.rewards import Feedback
from largepref.job import Job
from largepref.online.journal import Journal
from largepref.records import Decoding, Group, Request, Sample, Tokens
from largepref.sampling import Sampler
from largepref.stopping import Stop, never

_TRAINING, _HELD_OUT = 0, 1
SAVED_EVERY = 1024  # samples of a rank
_SMALLEST_LARGE_DRAW = 32  # prompts; a small round may draw this many at once when most of them tie


@dataclass(frozen=True)
class Rewarded:
    group: Group
    rewards: NDArray[np.float64]

    @property
    def extremes(self) -> tuple[int, int]:
        return int(self.rewards.argmax()), int(self.rewards.argmin())

    @property
    def teaches(self) -> bool:
        """False if the samples all tie, or one of them has no reward."""
        best, worst = (self.group.samples[place].tokens for place in self.extremes)
        return bool(np.ptp(self.rewards) > 1e-12) and not np.array_equal(best, worst)


class Collector:
    def __init__(self, job: Job, online: OnlineConfig, sampler: Sampler, feedback: Feedback, stop: Stop) -> None:
        self.job, self.online, self.sampler, self.feedback, self.stop = job, online, sampler, feedback, stop
        self.decoding = Decoding(job.config.sample_count, online.max_new_tokens, online.temperature, end_tokens(job))
        self.seconds: dict[str, float] = defaultdict(float)

    def fill(self, wanted: int, drawn: int, done: int, journal: Journal) -> tuple[list[Rewarded], list[Rewarded]]:
        """Dynamic sampling, after the first `drawn` prompts: `wanted` groups that teach, and all that it took."""
        kept: list[Rewarded] = []
        seen: list[Rewarded] = []
        for _ in range(self.online.tries):
            likely = math.ceil((wanted - len(kept)) * (len(seen) + 1) / (len(kept) + 1))
            seen += self.draw(drawn + len(seen), min(likely, max(wanted, _SMALLEST_LARGE_DRAW)), done, journal)
            kept = [each for each in seen if each.teaches]
            if len(kept) >= wanted:
                return kept[:wanted], seen
        values = np.concatenate([each.rewards for each in seen])
        raise RunError(
            f"after {self.online.tries} samplings, only {len(kept)} of {len(seen)} prompts had samples whose rewards "
            f"differ, and the round needs {wanted}. The mean reward is {_mean(values):.3g}: the task may be too hard, "
            "or solved, or the reward constant. Raise online.tries to go on, or export the last checkpoint."
        )

    def draw(self, start: int, count: int, done: int, journal: Journal) -> list[Rewarded]:
        """`count` prompts, from place `start` in the run's order."""
        job, began, split = self.job, time.perf_counter(), self.job.data.train
        indices, found = job.order.run_of(start, count), dict(journal.known)
        size = job.ranks.size * max(1, SAVED_EVERY // self.decoding.count)
        for first in range(start, start + count, size):
            places = range(first, min(first + size, start + count))[job.ranks.rank :: job.ranks.size]
            new = [place for place in places if place not in found]
            prompts = [split.store[indices[place - start]].prompt for place in new]
            found |= zip(new, samples := self._sample(prompts, _TRAINING, new, self.stop), strict=True)
            with job.ranks.failing_together():
                journal.add(new, prompts, samples)
        mine = range(start, start + count)[job.ranks.rank :: job.ranks.size]
        return self._rewarded(split, indices, [found[place] for place in mine], done, began)

    def held_out(self, split: Split, done: int) -> list[Rewarded]:
        """With the same random numbers every time, so that evaluations differ only by the weights."""
        began, mine = time.perf_counter(), range(self.job.ranks.rank, len(split), self.job.ranks.size)
        found = self._sample([split.store[split.indices[place]].prompt for place in mine], _HELD_OUT, mine, never)
        return self._rewarded(split, split.indices, found, done, began)

    def metrics(self, seen: Sequence[Rewarded]) -> dict[str, float]:
        """Of all samples, before any is shaped or dropped; and the time taken since the last call."""
        samples = [sample for each in seen for sample in each.group.samples]
        values = {
            "entropy": -float(np.concatenate([sample.logps for sample in samples]).mean()),
            "length": float(np.mean([len(sample.tokens) for sample in samples])),
            "ended": float(np.mean([sample.ended for sample in samples])),
            "samples": len(samples),
            **{f"{part}_seconds": seconds for part, seconds in self.seconds.items()},
        }
        if not self.online.by_people:
            values["reward"] = _mean(np.concatenate([each.rewards for each in seen]))
            values["dropped_groups"] = sum(not each.teaches for each in seen)
        for name in sorted({name for each in seen for name in each.group.metrics}):
            values[f"custom/{name}"] = _mean(np.array([each.group.metrics.get(name, np.nan) for each in seen]))
        self.seconds.clear()
        return {f"online/{name}": value for name, value in values.items()}

    def _sample(self, prompts: list[Tokens], purpose: int, places: Sequence[int], stop: Stop) -> list[list[Sample]]:
        seeds = [(self.job.config.train.seed, purpose, place) for place in places]
        return self.sampler.sample(list(map(Request, prompts, seeds, strict=True)), self.decoding, stop)

    def _rewarded(
        self, split: Split, indices: Indices, found: list[list[Sample]], done: int, began: float
    ) -> list[Rewarded]:
        """`found` has the samples of this rank's share of the indices."""
        ranks, sampled = self.job.ranks, time.perf_counter()
        with ranks.failing_together():
            mine = zip(indices[ranks.rank :: ranks.size], found, strict=True)
            groups = [self._group(split, int(index), samples) for index, samples in mine]
            rewards = [np.zeros(0)] * len(groups) if self.online.by_people else self.feedback(groups, done)
        rewarded = ranks.interleaved(list(map(Rewarded, groups, rewards, strict=True)))
        self.seconds["sampling"] += sampled - began
        self.seconds["feedback"] += time.perf_counter() - sampled
        return rewarded

    def _group(self, split: Split, index: int, samples: list[Sample]) -> Group:
        note, prompt = split.store.note(index), split.store[index].prompt
        if not all(np.isfinite(sample.logps).all() for sample in samples):
            raise RunError(f"the policy gives non-finite log-probs for {split.place_of(index)}; lower optim.lr")
        texts = [text_of(self.job, prompt, sample.tokens[: len(sample.tokens) - sample.ended]) for sample in samples]
        return Group(index, split.place_of(index), note["prompt"], note["columns"], samples, texts)


def _mean(values: NDArray[np.float64]) -> float:
    there = values[~np.isnan(values)]
    return float(there.mean()) if len(there) else np.nan
