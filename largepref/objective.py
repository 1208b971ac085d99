"""From a micro-batch's log-probs to its losses and metrics.

The result has a row for each pair; or for each answer, where there are no pairs. A row's `share` is its part of its
example, so that a step's loss is the sum of `share x loss` over its examples' count, however the step is split.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from largepref.config.losses import ClippedDpo, Dapo, Kto, LossConfig, Sft
from largepref.losses import clipped, labels
from largepref.losses.pairs import Side, pair_loss, reward
from largepref.records import Example
from largepref.transfer import to_device

Rows = dict[str, Tensor]


@dataclass(frozen=True)
class Context:
    """What a loss needs from the whole step."""

    tokens: float  # per example: the mean count of those that a token-level loss is averaged over
    baseline: float = 0.0  # KTO's


def averaged_tokens(example: Example, config: LossConfig) -> float:
    lengths = [len(response) for response in example.responses]
    if isinstance(config, Dapo):
        return sum(lengths)
    return float(np.mean([lengths[chosen] for chosen, _ in _comparisons(example)]))


def mismatched(examples: Sequence[Example], config: LossConfig, max_length: int) -> list[Example]:
    """For KTO's baseline: each prompt with the answers of the example before it in the step."""
    if not isinstance(config, Kto) or len(examples) < 2:
        return []
    return [
        Example(own.index, own.prompt, tuple(r[: max_length - len(own.prompt)] for r in other.responses), other.scores)
        for own, other in zip(examples, [examples[-1], *examples[:-1]], strict=True)
    ]


def prefix_sums(examples: Sequence[Example], logps: Tensor) -> Tensor:
    """All that a loss needs of the log-probs, and so all that is kept of the reference's.

    For each example, a flattened [responses, responses] table: the sum over response i, as far as response j reaches.
    """
    places, first = [], 0
    for example in examples:
        lengths = [len(response) for response in example.responses]
        places += [(first + i, min(own, other) - 1) for i, own in enumerate(lengths) for other in lengths]
        first += len(lengths)
    rows, columns = _tensor(places, logps, torch.int64).view(-1, 2).T
    return logps.double().cumsum(1)[rows, columns].to(logps.dtype)


def objective(
    config: LossConfig, examples: Sequence[Example], logps: Tensor, reference: Tensor | None, context: Context
) -> Rows:
    """`logps` is [responses, tokens], and `reference` its `prefix_sums`. NaN marks a side that a row does not have."""
    if isinstance(config, Dapo):
        return _groups(config, examples, logps, context)
    return _pairs(config, examples, logps, reference, context)


def _comparisons(example: Example) -> list[tuple[int, int]]:
    """A lone answer stands on both sides of its row."""
    return example.pairs or [(0, 0)]


class _Places(NamedTuple):
    """Of one side of a row. As tensors, each is [2, rows]: the chosen side, then the rejected."""

    example: Any  # in the data set
    position: Any  # among its example's responses
    response: Any  # among the micro-batch's
    whole: Any  # in `prefix_sums`: its sum
    common: Any  # and its sum as far as the other side reaches
    length: Any
    present: Any  # a lone answer is on only the side of its label


def _places(examples: Sequence[Example], like: Tensor) -> _Places:
    places, first, corner = [], 0, 0
    for example in examples:
        count = len(example.responses)
        sides = (True, True) if count > 1 else (example.scores[0] > 0, example.scores[0] <= 0)
        for pair in _comparisons(example):
            for (own, other), present in zip((pair, pair[::-1]), sides, strict=True):
                row, length = corner + own * count, len(example.responses[own])
                places.append(_Places(example.index, own, first + own, row + own, row + other, length, present))
        first, corner = first + count, corner + count**2
    return _Places(*_tensor(places, like, torch.int64).view(-1, 2, len(_Places._fields)).permute(2, 1, 0))


def _pairs(config: Any, examples: Sequence[Example], logps: Tensor, reference: Tensor | None, context: Context) -> Rows:
    at = _places(examples, logps)
    shares = _tensor([1 / len(own) for own in map(_comparisons, examples) for _ in own], logps)
    rows = {"example": at.example[0], "chosen": at.position[0], "rejected": at.position[1], "share": shares}
    if isinstance(config, ClippedDpo):
        logps, _, moved = _capped(config, examples, logps)
        rows["online/clipped"] = (moved[at.response] / at.length).mean(0)
    policy, alpha = prefix_sums(examples, logps), getattr(config, "ld_alpha", 1.0)
    sums = (policy, torch.zeros_like(policy) if reference is None else reference)
    logp, baseline = (each[at.whole] if alpha == 1 else each[at.common].lerp(each[at.whole], alpha) for each in sums)
    chosen, rejected = (Side(logp[side], baseline[side], at.length[side].to(logp.dtype)) for side in (0, 1))
    nll = labels.nll(policy[at.whole[0]], context.tokens)
    if isinstance(config, Sft):
        return rows | {"loss": nll, "logps/chosen": chosen.logp, "lengths/chosen": chosen.length}

    if isinstance(config, Kto):
        both = [labels.kto(side.ratio, side is chosen, context.baseline, config) for side in (chosen, rejected)]
        rows["loss"] = (torch.stack(both) * at.present).sum(0) / at.present.sum(0)
    else:
        rows["loss"] = pair_loss(chosen, rejected, config)
    if weight := getattr(config, "nll_weight", 0):
        rows |= {"loss": rows["loss"] + weight * nll, "nll_loss": nll}
    for name, side, there in zip(("chosen", "rejected"), (chosen, rejected), at.present.bool(), strict=True):
        values = {"rewards": reward(side, config), "logps": side.logp, "lengths": side.length}
        values |= {} if reference is None else {"log_ratios": side.ratio}
        rows |= {f"{kind}/{name}": value.where(there, torch.nan) for kind, value in values.items()}
    margin = rows["rewards/chosen"] - rows["rewards/rejected"]
    return rows | {"rewards/margins": margin, "rewards/accuracies": margin.where(margin.isnan(), margin > 0)}


def _groups(config: Dapo, examples: Sequence[Example], logps: Tensor, context: Context) -> Rows:
    """An example's scores are its samples' advantages."""
    facts = [
        (len(e.responses), len(r), score) for e in examples for r, score in zip(e.responses, e.scores, strict=True)
    ]
    count, length, advantage = _tensor(facts, logps).view(-1, 3).T
    held, sampled, moved = _capped(config, examples, logps)
    real = torch.arange(logps.shape[1], device=logps.device) < length[:, None]
    return {
        "example": _tensor([e.index for e in examples for _ in e.responses], logps, torch.int64),
        "share": 1 / count,
        "loss": (clipped.dapo(held, sampled, advantage) * real).sum(1) * count / context.tokens,
        "online/clipped": moved * count / context.tokens,
        "online/kl": (sampled - logps).sum(1),
    }


def _capped(config: Dapo | ClippedDpo, examples: Sequence[Example], logps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The capped log-probs, those at sampling, and each response's count of tokens that met a cap."""
    sampled = logps.detach()
    if known := [values for example in examples for values in example.sampled or ()]:
        sampled = _tensor(np.stack([np.pad(values, (0, logps.shape[1] - len(values))) for values in known]), logps)
    better = [score > 0 for example in examples for score in example.scores]
    held = clipped.capped(logps, sampled, _tensor(better, logps, torch.bool), config)
    return held, sampled, (held != logps).sum(1)


def _tensor(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return to_device(torch.tensor(values, dtype=dtype or like.dtype), like.device)
