"""The steps of an online run. A round samples once, and gives the examples of its next few steps."""

from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

from largepref.checkpoint.format import step_of, steps_in
from largepref.config.losses import Dapo
from largepref.config.online import OnlineConfig
from largepref.errors import UserError
from largepref.files import remove
from largepref.online.collect import Collector
from largepref.online.journal import JOURNAL
from largepref.online.make import RoundMaker
from largepref.online.rounds import PAIRS, STATE, Round
from largepref.records import Example
from largepref.results import Results
from largepref.run_folder import RunFolder
from largepref.steps import Steps

_UPDATES = {"dapo": 16, "clipped_dpo": 4}
_ONCE_A_ROUND = ("online/sampling_seconds", "online/feedback_seconds", "online/samples", "online/dropped_groups")


class OnlineSource:
    def __init__(self, steps: Steps, collector: Collector, folder: RunFolder, done: int) -> None:
        job = self.job = steps.job
        self.maker, self.collector, self.folder = RoundMaker(steps, collector), collector, folder
        self.online: OnlineConfig = collector.online
        total, rounds = job.order.total_steps, self.online.rounds
        if rounds and rounds > total and not done:
            raise UserError(f"online.rounds={rounds}, but the run has only {total} step(s); lower train.batch_size")
        updates = self.online.updates or _UPDATES.get(job.config.loss.type, 1)
        # The steps that are done when each round begins, and when the last one ends.
        starts = {number * total // rounds for number in range(rounds)} if rounds else range(0, total, updates)
        self.bounds = [*sorted(starts), total]
        self.summary = f"{len(starts):,} round(s) of sampling, {collector.decoding.count} samples a prompt"
        self.number = bisect_left(self.bounds, done)  # of the round in hand, from 1
        self.states = job.ranks.from_first(lambda: self._forget_lost_rounds(done))
        self.round = self._load(self.number) if done else Round([], 0, 0, {})
        self.earlier: list[Example] = []
        if self.online.replay:
            for number in range(1, self.number + 1):
                self._remember(self._load(number))

    def examples(self, step: int) -> list[Example]:
        if step > self.bounds[self.number]:
            self.round, self.number = self._next_round(), self.number + 1
            self._remember(self.round)
        place = step - 1 - self.bounds[self.number - 1]
        examples = [self.round.examples[index] for index in self.round.steps[place]]
        # At a round's first step the policy is the sampler. Its own log-probs then differ by no rounding.
        examples = examples if place else [replace(example, sampled=None) for example in examples]
        if isinstance(self.job.config.loss, Dapo):  # a sum over tokens, so a long group need not be one pass
            budget, layout = self.job.token_budget, self.maker.policy.layout
            return [part for example in examples for part in example.in_parts(budget, layout)]
        return examples

    def metrics(self, step: int, results: Results) -> dict[str, float]:
        values = self.round.metrics | {"online/round": self.number}
        if step > self.bounds[self.number - 1] + 1:
            values |= {name: 0 for name in _ONCE_A_ROUND if name in values}
        if self.online.reset_reference:
            means = results.means()
            values["online/kl"] = -(means["log_ratios/chosen"] + means["log_ratios/rejected"]) / 2
        return values

    def is_slow_after(self, step: int) -> bool:
        return bool(self.online.rounds) and step == self.bounds[self.number]

    def evaluate(self, step: int) -> tuple[dict[str, float], Results | None]:
        assert self.job.data.eval is not None
        return self.collector.metrics(self.collector.held_out(self.job.data.eval, step)), None

    def _next_round(self) -> Round:
        ranks, number, done = self.job.ranks, self.number + 1, self.bounds[self.number]
        if ranks.from_first((self._path(number) / STATE).exists):
            return self._load(number)
        made = self.maker.make(self._path(number), done, self.bounds[number] - done, self.round.drawn, self.earlier)
        ranks.from_first(lambda: self._save(number, made))
        return made

    def _remember(self, made: Round) -> None:
        if self.online.replay:
            self.earlier += made.examples[: made.new]

    def _path(self, number: int) -> Path:
        return self.folder.rounds / str(number)

    def _load(self, number: int) -> Round:
        return self.job.ranks.from_first(lambda: Round.load(self._path(number) / STATE))

    def _save(self, number: int, made: Round) -> None:
        made.save(self._path(number) / STATE)
        remove(self._path(number) / JOURNAL)
        if not self.online.replay:  # then a round's exact examples matter only to a resume from within it
            needed = {bisect_left(self.bounds, step_of(path)) for path in steps_in(self.folder.checkpoints)}
            needed.add(number)
            stale, self.states = self.states - needed, needed
            for old in stale:
                remove(self._path(old) / STATE)

    def _forget_lost_rounds(self, done: int) -> set[int]:
        """Later rounds came from weights that were lost. What people were given, and gave, is never removed."""
        found = {int(path.name) for path in self.folder.rounds.glob("*") if path.name.isdecimal()}
        for later in found - set(range(self.number + 1)):
            has_its_weights = later == self.number + 1 and done == self.bounds[self.number]
            if not has_its_weights:
                remove(self._path(later) / JOURNAL)
            # With no checkpoint, the settings may have changed. People's labels are read again.
            if not (has_its_weights and done) or self.online.by_people:
                remove(self._path(later) / STATE)
                remove(self._path(later) / PAIRS)
        return found
