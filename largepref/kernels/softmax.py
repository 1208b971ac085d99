"""The softmax of the head, over one chunk of the vocabulary at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Softmax:
    """`raw_logits` is a chunk, [tokens, chunk size]. Other tensors are [tokens, 1].

    `columns` is each target's index in the chunk, and may lie outside it.
    """

    scale: float
    softcap: float | None
    temperature: float

    def accumulate(
        self, raw_logits: Tensor, columns: Tensor, target_logits: Tensor, logsumexp: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update the targets' logits and the log of the softmax's denominator with this chunk."""
        logits = self._transform(raw_logits)
        clamped = columns.clamp(0, logits.shape[1] - 1)
        target_logits = torch.where(clamped == columns, logits.gather(1, clamped), target_logits)
        maximum = logits.amax(1, keepdim=True)
        chunk_logsumexp = (logits - maximum).exp_().sum(1, keepdim=True).log_() + maximum
        return target_logits, torch.logaddexp(logsumexp, chunk_logsumexp)

    def compute_gradient(self, raw_logits: Tensor, columns: Tensor, logsumexp: Tensor, upstream: Tensor) -> Tensor:
        """Of `raw_logits`, which it may overwrite. The log-prob's derivative is one-hot minus softmax."""
        logits = self._transform(raw_logits)
        clamped = columns.clamp(0, logits.shape[1] - 1)
        derivative = upstream * (-self.scale / self.temperature)
        if self.softcap:
            derivative = derivative * (1 - (logits * (self.temperature / self.softcap)).square_())
        probabilities_minus_one_hot = (
            logits.sub_(logsumexp).exp_().scatter_add_(1, clamped, -(clamped == columns).float())
        )
        return probabilities_minus_one_hot.mul_(derivative).to(raw_logits.dtype)

    def _transform(self, raw_logits: Tensor) -> Tensor:
        """Scale and cap in the model's precision, as its own forward does. Sampling applies temperature in fp32."""
        scaled = raw_logits if self.scale == 1 else raw_logits * self.scale
        logits = ((scaled / self.softcap).tanh_().mul_(self.softcap) if self.softcap else scaled).float()
        return logits if self.temperature == 1 else logits / self.temperature
