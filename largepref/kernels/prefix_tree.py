"""Which tokens of a shared row attend to which."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from largepref.transfer import concatenate_to_device


class PrefixTree:
    """A row of tokens in depth-first order. Query i sees key j if j <= i < subtree_ends[j], so no key is copied.

    Under a sliding window, positions[i] - positions[j] must also be less than the window.
    """

    def __init__(self, positions: NDArray[Any], subtree_ends: NDArray[Any], device: torch.device) -> None:
        self.host_positions = positions
        self.host_subtree_ends = subtree_ends
        self.device = device
        self.positions = concatenate_to_device([positions], device, np.int32)
        self.subtree_ends = concatenate_to_device([subtree_ends], device, np.int32)
        self._tables: dict[tuple[Any, ...], Any] = {}

    def __len__(self) -> int:
        return len(self.host_positions)

    def get_table[T](self, build: Callable[..., T], *args: Any) -> T:
        """`build(self, *args)`, computed once for all the layers of a micro-batch."""
        if (key := (build, *args)) not in self._tables:
            self._tables[key] = build(self, *args)
        return self._tables[key]
