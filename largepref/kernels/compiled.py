"""What `model.compile` has torch.compile fuse."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from largepref.kernels.softmax import Softmax


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rounding where eager code does keeps the policy equal to its reference, whose graphs have no gradients."""
    return torch.compile(function, dynamic=True, options={"emulate_precision_casts": True})


_compile_once = cache(compile_function)


class CompiledSoftmax(Softmax):
    def accumulate(self, *args: Any) -> tuple[Tensor, Tensor]:
        return _compile_once(Softmax.accumulate)(self, *args)

    def compute_gradient(self, *args: Any) -> Tensor:
        return _compile_once(Softmax.compute_gradient)(self, *args)
