"""The arithmetic that a forward pass really does, and the rate at which this machine multiplies matrices."""

import time

import torch

from largepref.model.batch import collate
from largepref.model.shape import Shape
from largepref.records import MicroBatch


def forward_flops(batch: MicroBatch, shape: Shape) -> int:
    """For a dense model in the shared layout. A token that sequences share counts once."""
    if not batch:
        return 0
    laid_out = collate(batch, "shared", torch.device("cpu"))
    positions, predicting = laid_out.inputs["position_ids"], laid_out.inputs["predicting"]
    skipped = (positions.numel() - len(predicting)) * 3 * shape.hidden * shape.inner  # in the last layer
    in_layers = positions.numel() * shape.layer + 2 * shape.attention * int((positions + 1).sum())
    return 2 * (shape.layers * in_layers - skipped + len(laid_out.targets) * shape.embedding)


def measure_matrix_rate(dtype: torch.dtype) -> float:
    """FLOP/s in the fastest of some large square products."""
    device, size, repeats = ("cuda", 8192, 10) if torch.cuda.is_available() else ("cpu", 1536, 1)
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(10):
        began = time.perf_counter()
        for _ in range(repeats):
            torch.mm(left, right.T, out=product)
        product[0, 0].item()  # waits for a GPU
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 * repeats / min(seconds)
