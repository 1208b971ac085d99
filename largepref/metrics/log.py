"""metrics.jsonl, with one object for each optimizer step."""

import json
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path

import psutil

from largepref.files import atomic

Record = dict[str, float]
_NAME = "metrics.jsonl"
_BEST = {"loss": ("eval/loss", -1), "accuracy": ("eval/rewards/accuracies", 1), "reward": ("eval/online/reward", 1)}


def read_log(folder: Path) -> Iterator[Record]:
    with (folder / _NAME).open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def best_step(folder: Path, by: str, steps: Collection[int]) -> int | None:
    """Of those given that were evaluated. The earliest wins a tie."""
    name, sign = _BEST[by]
    evaluated = [record for record in read_log(folder) if record["step"] in steps and record.get(name) is not None]
    return int(max(evaluated, key=lambda record: sign * record[name])["step"]) if evaluated else None


class MetricsLog:
    def __init__(self, folder: Path, done: int) -> None:
        """Cuts the file back to the step that a run resumes from, so that no reader sees a step twice."""
        (folder / _NAME).touch()
        with (folder / _NAME).open("rb") as file, atomic(folder / _NAME) as built:
            built.write_bytes(b"".join(line for line in islice(file, done) if line.endswith(b"\n")))
        self.file = (folder / _NAME).open("ab", buffering=0)

    def write(self, step: int, values: Mapping[str, float]) -> Record:
        now = time.time()
        record = {"step": step, "time": round(now - psutil.Process().create_time(), 3), "timestamp": now}
        record |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        self.file.write(f"{json.dumps(record)}\n".encode())
        return record

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()
