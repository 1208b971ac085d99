"""PPO's clipping. `logps` and `sampled` are [responses, tokens]: the log-probs now, and when they were sampled."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from largepref.config.losses import ClippedLoss, Dapo


def capped(logps: Tensor, sampled: Tensor, better: Tensor, config: ClippedLoss) -> Tensor:
    """A token's log-prob, held still once it has moved far enough in the wanted direction. `better` is [responses]."""
    highest, lowest = sampled + math.log1p(config.clip_high), sampled + math.log1p(-config.clip_low)
    return torch.where(better[:, None], logps.clamp(max=highest), logps.clamp(min=lowest))


def dapo(held: Tensor, sampled: Tensor, advantage: Tensor) -> Tensor:
    """Per token, from `capped` log-probs: -min(r A, clip(r) A)."""
    return -(held - sampled).exp() * advantage[:, None]


def advantages(rewards: Sequence[float], lengths: Sequence[int], limit: int, config: Dapo) -> list[float]:
    """Of one prompt's samples, after overlong shaping. `limit` is the most tokens that a sample could have."""
    shaped = np.array(rewards, dtype=np.float64)
    if buffer := limit // 5 if config.overlong_buffer is None else config.overlong_buffer:
        shaped += np.minimum(0, (limit - buffer - np.array(lengths)) / buffer)
    return ((shaped - shaped.mean()) / max(shaped.std(ddof=1), 1e-9)).tolist()
