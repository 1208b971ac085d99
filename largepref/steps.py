"""One optimizer step, and one pass over held-out data. Every rank gets the results of all."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from largepref.console import progress
from largepref.data.prepare import Indices, Split
from largepref.engine.memory import peak_memory_gib
from largepref.engine.state import Run
from largepref.job import Job
from largepref.loading import Loaded
from largepref.objective import Context, Rows, averaged_tokens, mismatched, objective, prefix_sums
from largepref.records import Example
from largepref.reference import MovingReference, Reference
from largepref.results import Results


def in_steps(job: Job, split: Split | None) -> list[tuple[Split, Indices]]:
    size = job.config.train.batch_size
    return [] if split is None else [(split, split.indices[i : i + size]) for i in range(0, len(split), size)]


@dataclass(frozen=True)
class Steps:
    job: Job
    policy: Loaded[Any]
    reference: Reference | None

    def moving_state(self) -> Iterable[Run]:
        """What training changes besides the policy and its optimizer."""
        return self.reference.shards() if isinstance(self.reference, MovingReference) else ()

    def train(self, step: int, examples: Sequence[Example]) -> tuple[dict[str, float], Results]:
        began, job, engine, parts = time.perf_counter(), self.job, self.policy.engine, []
        router_weight = job.router_loss_weight
        for rows in self._forward(examples, self._mean_tokens(examples), with_router_loss=router_weight > 0):
            loss = rows["loss"] + router_weight * rows.get("router_loss", 0)
            engine.backward((loss * rows["share"]).sum() / len(examples))
            parts.append({name: values.detach() for name, values in rows.items()})
        lr = job.order.learning_rate(step - 1)
        grad_norm = engine.step(lr)
        if isinstance(self.reference, MovingReference):
            self.reference.follow(self.policy, step)
        results = self._gathered(parts)
        seconds = time.perf_counter() - began
        values = results.means() | ({"loss": math.nan, "skipped": True} if math.isnan(grad_norm) else {})
        values |= {
            "grad_norm": grad_norm,
            "lr": lr,
            "epoch": step / job.order.steps_per_epoch,
            "update_seconds": seconds,
            "pairs_per_second": len(results) / seconds,
            "tokens_per_second": sum(example.size for example in examples) / seconds,
            "peak_memory_gib": job.ranks.max(peak_memory_gib(job.ranks.device)),
        }
        return values, results

    @torch.no_grad()
    def score(self, split: Split) -> Results:
        tokens = self._mean_tokens(split.store[index] for index in split.indices)
        steps = progress(in_steps(self.job, split), "scoring", leave=False)
        return Results.joined(self._gathered(list(self._forward(split.examples(step), tokens))) for _, step in steps)

    def _mean_tokens(self, examples: Iterable[Example]) -> float:
        return fmean(averaged_tokens(example, self.job.config.loss) for example in examples)

    def _forward(self, examples: Sequence[Example], tokens: float, with_router_loss: bool = False) -> Iterator[Rows]:
        """The objective's rows for each of this rank's micro-batches."""
        context = Context(tokens, self._baseline(examples))
        for batch in self.job.micro_batches(examples, self.policy.layout):
            reference = self.reference.logps(batch) if self.reference else None
            logps, router_loss = self.policy.engine(batch, with_router_loss)
            rows = objective(self.job.config.loss, batch, logps, reference, context)
            yield rows if router_loss is None else rows | {"router_loss": router_loss.expand(len(rows["loss"]))}

    @torch.no_grad()
    def _baseline(self, examples: Sequence[Example]) -> float:
        """KTO's: the mean log-ratio of the whole step's mismatched answers, and at least 0."""
        job, total = self.job, torch.zeros((), device=self.job.ranks.device)
        if not self.reference or not (others := mismatched(examples, job.config.loss, job.data.max_length)):
            return 0.0
        for batch in job.micro_batches(others, self.policy.layout):
            ratios = prefix_sums(batch, self.policy.engine(batch).logps) - self.reference.logps(batch)
            for example, table in zip(batch, ratios.split([len(e.responses) ** 2 for e in batch]), strict=True):
                total += table.view(len(example.responses), -1).diagonal().mean()
        return max(0.0, job.ranks.sum(total).item() / len(others))

    def _gathered(self, parts: list[Rows]) -> Results:
        mine = Results({name: torch.cat([rows[name] for rows in parts]).double().cpu().numpy() for name in parts[0]})
        return Results.joined(self.job.ranks.gather(mine, patient=False))
