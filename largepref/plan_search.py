"""Find the fastest micro-batch plan that fits, by running trial micro-batches.

ZeRO-3 cannot recover from running out of memory in mid-pass. So the trials start small, and each is run only once an
earlier measurement bounds its peak under the available memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from largepref.micro_batch_plans import Workload
from largepref.records import MicroBatchPlan

FIRST_TRIAL_TOKENS = 256
MAX_TRIALS = 16


class Trial(NamedTuple):
    plan: MicroBatchPlan
    token_count: int
    peak_bytes: float  # over what stays allocated between micro-batches
    layer_bytes: float  # the most that one layer saves for its backward pass
    available_bytes: float


@dataclass(frozen=True)
class PeakBound:
    """An upper bound on a plan's peak, from another plan's trial. Memory is at most proportional to the tokens."""

    workload: Workload
    is_padded: bool
    layer_weight_bytes: int  # gathered for a layer; its backward pass may hold on to them
    attention_bytes: int  # for a token in a recomputed layer, if its attention's output is kept
    logit_bytes: int  # for a token, if its logits are kept

    def __call__(self, trial: Trial, plan: MicroBatchPlan, token_count: int) -> float:
        scale_factor = max(1, token_count / trial.token_count)
        if self.is_padded:  # a model's own attention may save a score for every two tokens of a row
            scale_factor = max(scale_factor, self._count_scores(token_count) / self._count_scores(trial.token_count))
        extra_layers = max(0, plan.kept_layers - trial.plan.kept_layers)
        peak_bytes = (trial.peak_bytes + extra_layers * trial.layer_bytes) * scale_factor
        peak_bytes += extra_layers * self.layer_weight_bytes
        if plan.keeps_attention and not trial.plan.keeps_attention:
            peak_bytes += token_count * plan.recomputed_layers * self.attention_bytes
        if plan.keeps_logits and not trial.plan.keeps_logits:
            peak_bytes += token_count * self.logit_bytes
        return peak_bytes

    def _count_scores(self, token_count: int) -> int:
        length = min(token_count, self.workload.longest_sequence)
        return math.ceil(token_count / length) * length**2


def search_plans(
    plans: Sequence[MicroBatchPlan],
    bound: PeakBound,
    run_trial: Callable[[MicroBatchPlan, int], Trial],
    *,
    trials_are_slow: bool = False,
) -> Trial:
    """The trial of the last plan that fits. If none is known to, one of the first plan with fewer tokens.

    If `trials_are_slow`, the bound stands in for the last plan's trial where it is under half of the available memory.
    """
    count_tokens = bound.workload.count_tokens
    candidates = [(plans[0], count) for count in range(FIRST_TRIAL_TOKENS, count_tokens(plans[0]), 32)]
    candidates += [(plan, count_tokens(plan)) for plan in plans]
    best, remaining = run_trial(*candidates[0]), candidates[1:]
    if trials_are_slow and (peak_bytes := bound(best, *candidates[-1])) <= best.available_bytes / 2:
        return best._replace(plan=plans[-1], token_count=count_tokens(plans[-1]), peak_bytes=peak_bytes)
    is_bisecting = False
    for _ in range(MAX_TRIALS - 1):
        safe = [index for index, candidate in enumerate(remaining) if bound(best, *candidate) <= best.available_bytes]
        if not safe:
            break
        index = safe[len(safe) // 2] if is_bisecting else safe[-1]
        trial = run_trial(*remaining[index])
        if trial.peak_bytes <= trial.available_bytes:
            best, remaining = trial, remaining[index + 1 :]
        else:  # the bound was wrong, by less than the margin of memory that a run leaves unused
            remaining, is_bisecting = remaining[:index], True
    return best
