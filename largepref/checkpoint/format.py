"""A checkpoint on disk. Reading one needs neither DeepSpeed nor a launcher.

checkpoint.json          format version, step, settings, each tensor's shape, each file's checksum
rank-R-N.safetensors     runs of flattened tensors, under the key KIND/NAME/OFFSET
description/             the model's config and tokenizer, and an adapter's config
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from largepref.errors import UserError
from largepref.files import digest_files

FORMAT = 1
MANIFEST, DESCRIPTION = "checkpoint.json", "description"
_FILE_BYTES = 1 << 29


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Manifest:
    step: int
    updates: int  # optimizer steps that were applied
    settings: dict[str, Any]  # what makes it this run and no other
    dtypes: dict[str, str]  # of each tensor in the model
    shapes: dict[str, list[int]]
    files: dict[str, str]  # checksums
    format: int = FORMAT

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(asdict(self)))


def write_runs(folder: Path, rank: int, runs: Iterable[tuple[str, str, int, Tensor]]) -> list[Path]:
    """Write (kind, name, offset, values) runs, with only one file's worth in memory."""
    paths: list[Path] = []
    pending: dict[str, Tensor] = {}

    def flush() -> None:
        paths.append(folder / f"rank-{rank}-{len(paths)}.safetensors")
        save_tensors(pending, paths[-1])
        pending.clear()

    size = 0
    for kind, name, offset, values in runs:
        pending[f"{kind}/{name}/{offset}"] = values.detach().flatten().to("cpu", copy=True)
        size += values.nbytes
        if size >= _FILE_BYTES:
            flush()
            size = 0
    flush()
    return paths


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes a file that only its owner can read


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            if content["format"] > FORMAT:
                raise UserError(f"{folder} has checkpoint format {content['format']}, from a newer largepref; upgrade")
            self.manifest = Manifest(**content)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"its {MANIFEST} cannot be read") from error

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files."""
        for name, checksum in list(self.manifest.files.items())[rank::ranks]:
            if not (self.folder / name).is_file():
                raise Damaged(f"{name} is missing")
            if digest_files([self.folder / name]) != checksum:
                raise Damaged(f"{name} does not match its checksum")

    @cached_property
    def _runs(self) -> dict[str, list[tuple[int, int, Path]]]:
        """The offset, length and file of each run, by KIND/NAME."""
        runs = defaultdict(list)
        for path in (self.folder / name for name in self.manifest.files if name.startswith("rank-")):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    tensor, _, offset = key.rpartition("/")
                    runs[tensor].append((int(offset), file.get_slice(key).get_shape()[0], path))
        return runs

    def fill(self, kind: str, name: str, offset: int, target: Tensor) -> None:
        """Read into the flat `target` the values from `offset` on, from whichever ranks held them."""
        filled = 0
        for start, length, path in self._runs[f"{kind}/{name}"]:
            low, high = max(start, offset), min(start + length, offset + len(target))
            if low < high:
                with safe_open(path, "pt") as file:
                    run = file.get_slice(f"{kind}/{name}/{start}")
                    target[low - offset : high - offset] = run[low - start : high - start]
                filled += high - low
        if filled != len(target):
            raise UserError(f"{self.folder} does not fit this model: it lacks part of {name}")

    def tensor(self, name: str) -> Tensor:
        """A whole weight or buffer, as the model holds it."""
        shape = self.manifest.shapes[name]
        flat = torch.empty(math.prod(shape), dtype=getattr(torch, self.manifest.dtypes[name]))
        self.fill("weight", name, 0, flat)
        return flat.view(shape)


def steps_in(checkpoints: Path) -> list[Path]:
    """The checkpoints of a run, newest first."""
    found = [path for path in checkpoints.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
