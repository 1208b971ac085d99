"""TensorBoard's event file. SummaryWriter is not used: its background thread hangs its caller once the disk is full."""

import html
import textwrap
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import custom_scalars, histogram, scalar

from largepref.console import printable
from largepref.metrics.log import Record
from largepref.results import Column

_SIDES = "(chosen|rejected)"
# By title, the pattern of the names on one chart.
_CHARTS = {
    "loss": "loss",
    "accuracy": "rewards/accuracies",
    "implicit rewards": f"rewards/{_SIDES}",
    "margin": "rewards/margins",
    "log-probs": f"logps/{_SIDES}",
    "lengths": f"lengths/{_SIDES}",
}
_ONLINE_CHARTS = {name: f"online/{name}" for name in ("reward", "kl", "entropy", "length", "ended", "clipped")}
_LINE = 40  # characters; TensorBoard does not wrap plain text


class Board:
    def __init__(self, folder: Path, history: Iterable[Record], done: int, *, online: bool) -> None:
        """Begins a new file with the first `done` steps, so that a resumed run shows no step twice."""
        folder.mkdir(exist_ok=True)
        old = sorted(folder.glob("events.out.tfevents.*.largepref"))
        self.events = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}.largepref").open("wb", buffering=0))
        self.events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        groups = {"Training": _CHARTS} | ({"Online": _ONLINE_CHARTS} if online else {})
        layout = {
            group: {title: ["Multiline", [f"^(eval/)?{names}$"]] for title, names in charts.items()}
            for group, charts in groups.items()
        }
        self._write(0, custom_scalars(layout))
        for record in history:
            self.scalars(record)
        for path in old[:1]:  # a later one was cut short while it was being copied
            for event in LegacyEventFileLoader(str(path)).Load():
                if 0 < event.step <= done and not event.summary.value[0].HasField("simple_value"):
                    self.events.write(event.SerializeToString())
        for path in reversed(old):
            path.unlink()

    def scalars(self, record: Record) -> None:
        shown = {name: value for name, value in record.items() if name not in ("step", "time", "timestamp")}
        values = (scalar(name, float(value)) for name, value in shown.items() if value is not None)
        self._write(int(record["step"]), *values, when=record["timestamp"])

    def histogram(self, name: str, step: int, values: Column) -> None:
        if len(values := values[np.isfinite(values)]):
            self._write(step, histogram(name, values, 30))

    def table(self, name: str, step: int, rows: Sequence[Sequence[str]]) -> None:
        self._write(step, text_pb(name, np.array([list(map(_as_text, row)) for row in rows], object)))

    def close(self) -> None:
        self.events.close()

    def _write(self, step: int, *summaries: Any, when: float | None = None) -> None:
        event = Event(wall_time=when or time.time(), step=step)
        for summary in summaries:
            event.summary.MergeFrom(summary)
        self.events.write(event.SerializeToString())


def _as_text(text: str) -> str:
    """TensorBoard renders Markdown and HTML, and would fetch an image that a model's answer links to."""
    lines = (textwrap.fill(line, _LINE, replace_whitespace=False) for line in printable(text).split("\n"))
    return "<pre>" + html.escape("\n".join(lines)).replace("\n", "&#10;") + "</pre>"
