"""The ways in which a run may trade memory for speed."""

import math
from dataclasses import dataclass

from largepref.config import Config
from largepref.records import Layout, MicroBatchPlan

USABLE_MEMORY_FRACTION = 0.9  # of a device or a machine; allocators waste the rest
# Enough to fill the device, and to hide ZeRO-3's gathers.
TOKEN_BUDGET = {"cuda": 16384, "cpu": 2048}
# A smaller model needs more tokens, or a GPU would wait for Python to launch its kernels.
_SMALL_MODEL_PARAMETERS = 1 << 30
_MAX_BUDGET_FACTOR = 4
_BUDGET_STEPS = 128


@dataclass(frozen=True)
class Workload:
    """Upper bounds on the tokens that a run brings to a micro-batch."""

    longest_sequence: int
    largest_example: int  # which is never split, whatever the budget
    max_tokens_per_rank: int  # in a step

    def count_tokens(self, plan: MicroBatchPlan) -> int:
        """In the largest micro-batch."""
        return min(max(plan.token_budget, self.largest_example), self.max_tokens_per_rank)


def describe_workload(
    config: Config, world_size: int, layout: Layout, longest_sequence: int, largest_example: int, response_count: int
) -> Workload:
    """`response_count` is the most that an example has."""
    batch_size = config.train.batch_size
    # Packing gives a rank at most the mean, plus one group of examples that is no larger than the mean.
    example_count = min(batch_size, 2 * math.ceil(batch_size / world_size))
    is_exact = layout == "shared" and not config.online
    example_tokens = largest_example if is_exact else max(largest_example, response_count * longest_sequence)
    return Workload(longest_sequence, largest_example, example_count * example_tokens)


def list_plans(
    config: Config, device_type: str, parameter_count: int, layer_count: int, fixed_budget: int | None
) -> list[MicroBatchPlan]:
    """From the least memory to the most speed.

    Recomputing a layer adds a quarter to its work. That costs more than halving `TOKEN_BUDGET`, and less than going
    lower, where ZeRO-3's gathers for each micro-batch would no longer be hidden.
    """
    standard = TOKEN_BUDGET[device_type]
    factor = min(_MAX_BUDGET_FACTOR, max(1, _SMALL_MODEL_PARAMETERS // parameter_count)) if device_type == "cuda" else 1
    step = standard // _BUDGET_STEPS
    efficient_budget = fixed_budget or standard // 2
    smaller_budgets = [fixed_budget] if fixed_budget else range(standard // 16, efficient_budget + 1, step)
    larger_budgets = [] if fixed_budget else range(efficient_budget + step, factor * standard + 1, step)

    checkpointing = config.model.activation_checkpointing
    max_recomputed = layer_count if checkpointing else 0
    min_recomputed = layer_count if checkpointing is True else 0
    return [
        MicroBatchPlan(smaller_budgets[0], max_recomputed, layer_count),
        *(MicroBatchPlan(budget, max_recomputed, layer_count, True) for budget in smaller_budgets),
        *(
            MicroBatchPlan(efficient_budget, count, layer_count, True, True)
            for count in range(max_recomputed, min_recomputed - 1, -1)
        ),
        *(MicroBatchPlan(budget, min_recomputed, layer_count, True, True) for budget in larger_budgets),
    ]
