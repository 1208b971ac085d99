"""A reference's scores for the examples of one data set, kept on disk between runs."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from largepref.files import atomic, digest
from largepref.job import Job
from largepref.records import Floats

_FORMAT = 3


class ScoreCache:
    """By `Example.key`. Only rank 0 touches the file."""

    def __init__(self, job: Job, weights: str, tokens: str) -> None:
        model, device_type = job.config.model, job.ranks.device.type
        name = digest(_FORMAT, weights, tokens, model.precision, device_type, model.uses_fused_kernels(device_type))
        self._path = job.config.cache / "reference" / f"{name}.npz"
        self._scores = job.ranks.from_first(self._read)  # as bytes, which take a third of a small array's memory

    def __contains__(self, key: int) -> bool:
        return key in self._scores

    def __getitem__(self, key: int) -> Floats:
        return np.frombuffer(self._scores[key], np.float32)

    def add(self, scores: Mapping[int, Floats]) -> None:
        self._scores |= {key: values.tobytes() for key, values in scores.items()}

    def save(self) -> None:
        with FileLock(self._path.with_suffix(".lock")):  # another run may have added scores meanwhile
            merged = self._read() | self._scores
            keys, sizes = np.fromiter(merged, np.uint64), np.fromiter(map(len, merged.values()), np.int64)
            with atomic(self._path) as built, built.open("wb") as file:
                np.savez(file, keys=keys, sizes=sizes, scores=np.frombuffer(b"".join(merged.values()), np.float32))

    def _read(self) -> dict[int, bytes]:
        try:
            with np.load(self._path) as archive:  # a zip archive, so it has a checksum
                keys, sizes, flat = archive["keys"].tolist(), archive["sizes"].tolist(), archive["scores"].tobytes()
        except OSError, ValueError, EOFError, KeyError, BadZipFile:  # absent or damaged: score again
            return {}
        return {
            key: flat[start:end] for key, (start, end) in zip(keys, pairwise(accumulate(sizes, initial=0)), strict=True)
        }
