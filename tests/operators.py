"""Count the operators that run."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    """Sees what is really run, under activation checkpointing's own mode."""

    def __init__(self):
        super().__init__()
        self.counts, self.product_rows = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.name()] += 1
        if func is torch.ops.aten.mm.default:
            self.product_rows.append(len(args[0]))
        return func(*args, **(kwargs or {}))
