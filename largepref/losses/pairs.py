"""Losses over (chosen, rejected) pairs. Each returns one value per pair, and leaves averaging to its caller."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from largepref.config import losses
from largepref.errors import UserError
from largepref.plugins import described, load_function


@dataclass(frozen=True)
class Side:
    """The chosen or the rejected responses of some pairs. Every tensor is [pairs]."""

    logp: Tensor  # under the policy, summed over the response's tokens
    reference: Tensor  # the same under the reference; zero for a loss that has none
    length: Tensor

    @property
    def ratio(self) -> Tensor:
        return self.logp - self.reference

    @property
    def mean(self) -> Tensor:
        return self.logp / self.length


def _gap(chosen: Side, rejected: Side, config: losses.GapLoss) -> Tensor:
    if config.length_normalize:
        return chosen.ratio / chosen.length - rejected.ratio / rejected.length
    return chosen.ratio - rejected.ratio


def dpo(chosen: Side, rejected: Side, config: losses.Dpo) -> Tensor:
    margin, flipped = config.beta * _gap(chosen, rejected, config), config.label_smoothing
    return -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)


def robust(chosen: Side, rejected: Side, config: losses.Robust) -> Tensor:
    margin, flipped = config.beta * _gap(chosen, rejected, config), config.label_smoothing
    return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)


def ipo(chosen: Side, rejected: Side, config: losses.Ipo) -> Tensor:
    return (_gap(chosen, rejected, config) - 1 / (2 * config.beta)) ** 2


def hinge(chosen: Side, rejected: Side, config: losses.Hinge) -> Tensor:
    return torch.relu(1 - config.beta * _gap(chosen, rejected, config))


def apo_zero(chosen: Side, rejected: Side, config: losses.ApoZero) -> Tensor:
    return torch.sigmoid(-config.beta * chosen.ratio) + torch.sigmoid(config.beta * rejected.ratio)


def apo_down(chosen: Side, rejected: Side, config: losses.ApoDown) -> Tensor:
    return torch.sigmoid(config.beta * chosen.ratio) + torch.sigmoid(config.beta * (rejected.ratio - chosen.ratio))


def simpo(chosen: Side, rejected: Side, config: losses.Simpo) -> Tensor:
    return -logsigmoid(config.beta * (chosen.mean - rejected.mean) - config.gamma)


def cpo(chosen: Side, rejected: Side, config: losses.Cpo) -> Tensor:
    return -logsigmoid(config.beta * (chosen.logp - rejected.logp))


def orpo(chosen: Side, rejected: Side, config: losses.Orpo) -> Tensor:
    def log_odds(side: Side) -> Tensor:
        # An answer that the policy is certain of has a log-prob that rounds to 0, and infinite odds.
        return side.mean - torch.log(-torch.expm1(side.mean.clamp(max=-1e-7)))

    return -config.beta * logsigmoid(log_odds(chosen) - log_odds(rejected))


def clipped_dpo(chosen: Side, rejected: Side, config: losses.ClippedDpo) -> Tensor:
    """The log-probs are sums of `clipped.capped` tokens."""
    return -logsigmoid(reward(chosen, config) - reward(rejected, config))


@cache  # so that editing the file does not change a run that is under way
def _user_function(name: str) -> Callable[..., Tensor]:
    return load_function("loss.type", name)


def custom(chosen: Side, rejected: Side, config: losses.Custom) -> Tensor:
    return _user_function(config.type)(chosen, rejected, config.beta, **config.args)


def check_custom(config: losses.Custom) -> None:
    """Try the user's function before any weights load."""
    _user_function.cache_clear()
    logp = torch.tensor([-9.0, -5.0, -7.0], requires_grad=True)
    sides = Side(logp, logp.detach() - 1, torch.full((3,), 4.0)), Side(2 * logp, logp.detach(), torch.ones(3))
    try:
        values = custom(*sides, config)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"loss.type: {config.type} raised {described(error)}") from error
    if not isinstance(values, Tensor) or values.shape != logp.shape:
        raise UserError(f"loss.type: {config.type} must return a tensor with one loss for each pair, not their mean")
    if not values.requires_grad:
        raise UserError(f"loss.type: the result of {config.type} has no gradient")


_FUNCTIONS: list[Callable[[Side, Side, Any], Tensor]] = [
    dpo,
    robust,
    ipo,
    hinge,
    apo_zero,
    apo_down,
    simpo,
    cpo,
    orpo,
    clipped_dpo,
]
_BY_TYPE = {function.__name__: function for function in _FUNCTIONS}


def pair_loss(chosen: Side, rejected: Side, config: losses.Loss) -> Tensor:
    return _BY_TYPE.get(config.type, custom)(chosen, rejected, config)


def reward(side: Side, config: losses.PairLoss | losses.Kto | losses.ClippedDpo) -> Tensor:
    """The implicit reward, as TRL logs it."""
    per_token = isinstance(config, losses.Simpo | losses.Orpo | losses.ClippedDpo)
    return config.beta * (side.ratio / side.length if per_token else side.ratio)
