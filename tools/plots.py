"""The docs' plots, in one style."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

IMAGES = Path(__file__).parents[1] / "docs/images"


@contextmanager
def plot(path: Path, columns: int = 1) -> Iterator[Any]:
    figure = Figure((6.5 if columns == 1 else 3.2 * columns, 3.8), layout="constrained")
    yield figure.subplots(1, columns, sharey=True)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.axes[0].legend(frameon=False, fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
