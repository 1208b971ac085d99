"""Log-probs of the target tokens, with no fp32 copy of the `tokens x vocabulary` logits."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from largepref.kernels.softmax import Softmax

# Logits computed at once: enough to fill a GPU, or few enough to stay in a CPU's cache.
CHUNK_LOGITS = {"cuda": 1 << 27, "cpu": 1 << 20}


class ChunkedHead(nn.Module):
    """Shares its parameters with the model's own head, so ZeRO-3 gathers them once for all the chunks."""

    def __init__(self, head: nn.Linear, scale: float, softcap: float | None) -> None:
        super().__init__()
        self.weight = head.weight
        self.bias = head.bias
        self.scale = scale
        self.softcap = softcap
        self.softmax_class = Softmax
        self.keeps_logits = False  # for the backward pass, which otherwise takes a fourth product to recompute them

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """[tokens, hidden] and [tokens] give [tokens], in fp32."""
        softmax = self.softmax_class(self.scale, self.softcap, temperature)
        keep_logits = self.keeps_logits and torch.is_grad_enabled()
        return TargetLogProbs.apply(hidden.to(self.weight.dtype), self.weight, self.bias, targets, softmax, keep_logits)


class TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softmax: Softmax,
        keep_logits: bool,
    ) -> Tensor:
        target_logits = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        logsumexp = torch.full_like(target_logits, -torch.inf)
        ctx.kept_logits = deque()
        for vocab_slice in _slice_vocabulary(hidden, weight):
            raw_logits = _project(hidden, weight, bias, vocab_slice)
            columns = targets[:, None] - vocab_slice.start
            target_logits, logsumexp = softmax.accumulate(raw_logits, columns, target_logits, logsumexp)
            if keep_logits:
                ctx.kept_logits.append(raw_logits)
        ctx.save_for_backward(hidden, weight, bias, targets, logsumexp)
        ctx.softmax = softmax
        return (target_logits - logsumexp)[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, logsumexp = ctx.saved_tensors
        upstream = grads[0].contiguous()[:, None]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for vocab_slice in _slice_vocabulary(hidden, weight):
            raw_logits = ctx.kept_logits.popleft() if ctx.kept_logits else _project(hidden, weight, bias, vocab_slice)
            columns = targets[:, None] - vocab_slice.start
            logits_grad = ctx.softmax.compute_gradient(raw_logits, columns, logsumexp, upstream)
            _add_product(hidden_grad, logits_grad, weight[vocab_slice])
            if weight_grad is not None:
                torch.mm(logits_grad.T, hidden, out=weight_grad[vocab_slice])
            if bias_grad is not None:
                bias_grad[vocab_slice] = logits_grad.sum(0)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None


def _slice_vocabulary(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """Slicing the vocabulary, not the tokens, makes every row of the weight's gradient a single product."""
    width = max(256, CHUNK_LOGITS[hidden.device.type] // len(hidden) // 256 * 256)
    return (slice(start, start + width) for start in range(0, len(weight), width))


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_slice: slice) -> Tensor:
    return linear(hidden, weight[vocab_slice], None if bias is None else bias[vocab_slice])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the fp32 `total` without rounding it to bf16. torch has no such product on a CPU."""
    if not left.is_cpu and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.float(), right.float())
