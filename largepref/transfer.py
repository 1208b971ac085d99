"""Host-to-device copies that do not synchronize."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the GPU's queued work."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def concatenate_to_device(parts: Sequence[NDArray[Any]], device: torch.device, dtype: type = np.int64) -> Tensor:
    return to_device(torch.from_numpy(np.concatenate(parts, dtype=dtype)), device)
