"""The objective's rows for a step or an evaluation, from all ranks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
_NOT_METRICS = ("example", "chosen", "rejected", "share")


@dataclass(frozen=True)
class Results:
    columns: dict[str, Column]

    @classmethod
    def joined(cls, parts: Iterable[Results]) -> Results:
        tables = [part.columns for part in parts]
        return cls({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})

    def __len__(self) -> int:
        return len(self["share"])

    def __getitem__(self, name: str) -> Column:
        """All NaN if the loss has no such value."""
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp] | slice) -> Results:
        return Results({name: column[rows] for name, column in self.columns.items()})

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.columns if name not in _NOT_METRICS]

    def means(self) -> dict[str, float]:
        """Every example counts once. A value is averaged over the rows that have it; every row has a loss."""
        means = {}
        for name in self.metrics:
            if (there := ~np.isnan(self[name]) | (name == "loss")).any():
                means[name] = float(np.average(self[name][there], weights=self["share"][there]))
        return means
