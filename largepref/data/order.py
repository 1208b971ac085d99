"""Which examples each optimizer step takes. It depends on neither the ranks nor the hardware."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from largepref.config import Config
from largepref.data.prepare import Indices, Split


class Order:
    def __init__(self, split: Split, config: Config) -> None:
        self.config = config
        weights = np.array(split.weights)[split.store.examples["table"][split.indices]]
        # The examples of each weight, and how many of them an epoch takes.
        groups = [(split.indices[weights == weight], weight) for weight in dict.fromkeys(split.weights)]
        self._draws = [(group, max(1, round(weight * len(group)))) for group, weight in groups if len(group)]
        self._epoch = lru_cache(2)(self._shuffled)
        self.examples_per_epoch = sum(count for _, count in self._draws)
        self.steps_per_epoch = math.ceil(self.examples_per_epoch / config.train.batch_size)
        self.total_steps = config.train.max_steps or math.ceil(round(config.train.epochs * self.steps_per_epoch, 9))
        # One step is left at the full rate, so that a one-step run still learns.
        self.warmup_steps = min(math.ceil(config.optim.warmup * self.total_steps), self.total_steps - 1)

    def steps(self, done: int = 0) -> Iterator[Indices]:
        """The example indices of each step after the first `done`. An epoch's last step may be short."""
        size = self.config.train.batch_size
        for step in range(done, self.total_steps):
            epoch, place = divmod(step, self.steps_per_epoch)
            yield self._epoch(epoch)[place * size : (place + 1) * size]

    def run_of(self, start: int, count: int) -> Indices:
        """`count` examples from place `start` on, with the epochs laid end to end."""
        epochs = range(start // self.examples_per_epoch, (start + count) // self.examples_per_epoch + 1)
        return np.concatenate([self._epoch(epoch) for epoch in epochs])[start % self.examples_per_epoch :][:count]

    def learning_rate(self, done: int) -> float:
        """The rate of the step after the first `done`. As in transformers, a warm-up begins at zero."""
        optim, warmup = self.config.optim, self.warmup_steps
        if done < warmup:
            return optim.lr * done / warmup
        progress = (done - warmup) / (self.total_steps - warmup)
        shapes = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}
        return optim.lr * shapes[optim.schedule]

    def _shuffled(self, epoch: int) -> Indices:
        # Unlike Generator's, RandomState's stream is frozen: a run resumes in the same order under a newer numpy.
        random = np.random.RandomState([self.config.train.seed, epoch])
        indices = np.sort(np.concatenate([np.resize(random.permutation(group), n) for group, n in self._draws]))
        return random.permutation(indices) if self.config.data.shuffle else indices
