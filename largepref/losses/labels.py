"""Losses over single answers. Each returns one value per answer."""

import torch
from torch import Tensor

from largepref.config.losses import Kto


def nll(logp: Tensor, mean_length: float) -> Tensor:
    """Averaged over a step's examples, this is the mean over all their tokens, however the step is split."""
    return -logp / mean_length


def kto(ratio: Tensor, good: bool, baseline: float, config: Kto) -> Tensor:
    """`baseline` estimates the policy's KL divergence from the reference."""
    if good:
        return config.desirable_weight * torch.sigmoid(config.beta * (baseline - ratio))
    return config.undesirable_weight * torch.sigmoid(config.beta * (ratio - baseline))
