"""The head's softmax as one Triton kernel in each direction, with no fp32 copy of the logits."""

# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as its own types, so only compile-time constants have them.

import triton
import triton.language as tl
from torch import Tensor

from largepref.kernels.softmax import Softmax
from largepref.kernels.triton_attention import tanh

_BLOCK = 4096


class FusedSoftmax(Softmax):
    """Works in place, on contiguous tensors."""

    def accumulate(
        self, raw_logits: Tensor, columns: Tensor, target_logits: Tensor, logsumexp: Tensor
    ) -> tuple[Tensor, Tensor]:
        token_count, width = raw_logits.shape
        _accumulate_kernel[token_count,](
            raw_logits,
            columns,
            target_logits,
            logsumexp,
            width,
            self.temperature,
            self.scale,
            self.softcap or 0,
            _BLOCK,
        )
        return target_logits, logsumexp

    def compute_gradient(self, raw_logits: Tensor, columns: Tensor, logsumexp: Tensor, upstream: Tensor) -> Tensor:
        token_count, width = raw_logits.shape
        _gradient_kernel[token_count, triton.cdiv(width, _BLOCK)](
            raw_logits, columns, logsumexp, upstream, width, self.temperature, self.scale, self.softcap or 0, _BLOCK
        )
        return raw_logits


@triton.jit
def _transform(raw_logits, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    """Rounds to the model's precision after each step, as the model's own forward does."""
    dtype = raw_logits.dtype
    logits = raw_logits.to(tl.float32)
    if SCALE != 1:
        logits = (logits * SCALE).to(dtype).to(tl.float32)
    if SOFTCAP > 0:
        tanh_values = tanh((logits / SOFTCAP).to(dtype).to(tl.float32)).to(dtype).to(tl.float32)
        logits = (tanh_values * SOFTCAP).to(dtype).to(tl.float32)
    return logits


# fmt: off
@triton.jit
def _accumulate_kernel(
    raw_logits, columns, target_logits, logsumexp, width, temperature,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    raw_logits += row * width
    inverse_temperature = 1 / temperature
    # The earlier chunks count as one logit.
    maximum = tl.load(logsumexp + row)
    total = tl.full([], 1.0, tl.float32)
    for start in range(0, width, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        logits = _transform(tl.load(raw_logits + indices, indices < width, 0.0), SCALE, SOFTCAP) * inverse_temperature
        logits = tl.where(indices < width, logits, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(logits))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(logits - new_maximum))
        maximum = new_maximum
    tl.store(logsumexp + row, maximum + tl.log(total))
    column = tl.load(columns + row)
    if (column >= 0) & (column < width):
        tl.store(target_logits + row, _transform(tl.load(raw_logits + column), SCALE, SOFTCAP) * inverse_temperature)


@triton.jit
def _gradient_kernel(
    raw_logits, columns, logsumexp, upstream, width, temperature,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    indices = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = raw_logits + row * width + indices
    logits = _transform(tl.load(pointers, indices < width, 0.0), SCALE, SOFTCAP)
    probabilities = tl.exp(logits * (1 / temperature) - tl.load(logsumexp + row))
    one_hot = tl.where(indices == tl.load(columns + row).to(tl.int32), 1.0, 0.0)
    gradient = (one_hot - probabilities) * (tl.load(upstream + row) * SCALE / temperature)
    if SOFTCAP > 0:
        gradient *= 1 - (logits / SOFTCAP) * (logits / SOFTCAP)
    tl.store(pointers, gradient.to(raw_logits.dtype.element_ty), indices < width)
# fmt: on
