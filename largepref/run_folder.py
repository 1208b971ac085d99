"""The output folder: it belongs to one run, and to one job at a time."""

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from largepref.config import Config
from largepref.engine.ranks import Ranks
from largepref.errors import UserError
from largepref.files import atomic, remove, require_writable

FORMAT = 1
_OURS = ("config.yaml", "calibration.json", "metrics.jsonl", "tensorboard", "checkpoints", "rounds", "best", "model")
_SEEN_WITHIN = 10  # seconds that a network file system may take to show a new file


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def best_model(self) -> Path:
        return self.path / "best"

    @property
    def rounds(self) -> Path:
        return self.path / "rounds"

    @property
    def calibration_file(self) -> Path:
        return self.path / "calibration.json"

    @property
    def stop_file(self) -> Path:
        return self.path / "STOP"

    @property
    def _marker(self) -> Path:
        return self.path / "run.json"

    @property
    def is_run(self) -> bool:
        return self._marker.is_file()

    def settings(self) -> dict[str, object]:
        """Those that the run began with."""
        return self._facts()["settings"]

    def first_day(self) -> date:
        return date.fromisoformat(self._facts()["day"]) if self.is_run else date.today()

    def recipe(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    def locate(self, name: str) -> str:
        """A path in the recipe is relative to where the run was started."""
        there = Path(self._facts().get("started_in", "."), name)
        return str(there) if there.exists() else name

    def _facts(self) -> dict[str, Any]:
        return json.loads(self._marker.read_bytes())

    def record(self, config: Config, day: date, settings: dict[str, object]) -> None:
        facts = {"format": FORMAT, "day": day.isoformat(), "started_in": str(Path.cwd()), "settings": settings}
        with atomic(self._marker) as built:
            built.write_text(json.dumps(facts))
        with atomic(self.path / "config.yaml") as built:
            built.write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))

    def lost_ranks(self, ranks: Ranks) -> list[int]:
        """After a collective has failed: the ranks that do not report the same within a moment."""
        (self.path / f".waiting-{ranks.rank}").touch()
        time.sleep(2)
        waiting = {path.name for path in self.path.iterdir()}
        return [rank for rank in range(ranks.size) if f".waiting-{rank}" not in waiting]

    def _take(self, stack: ExitStack) -> str:
        require_writable(self.path, "output")
        if not self.is_run:
            if found := [name for name in _OURS if (self.path / name).exists()]:
                raise UserError(f"output: {self.path} has a {found[0]} that largepref did not write; choose another")
        elif (version := self._facts()["format"]) > FORMAT:
            raise UserError(f"output: {self.path} has run format {version}, from a newer largepref; upgrade")
        try:
            stack.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout:
            raise UserError(f"output: another job is running in {self.path}") from None
        for leftover in (self.stop_file, *self.path.glob(".waiting-*"), *self.path.glob(".job-*")):
            remove(leftover)
        token = self.path / f".job-{uuid.uuid4()}"
        token.touch()
        stack.callback(remove, token)
        return token.name

    def _require_shared(self, token: str) -> None:
        deadline = time.monotonic() + _SEEN_WITHIN
        while not (self.path.is_dir() and any(path.name == token for path in self.path.iterdir())):
            if time.monotonic() > deadline:
                raise UserError(f"output: {self.path} must be one folder that all machines share, but it is not")
            time.sleep(0.2)
        require_writable(self.path, "output")


@contextmanager
def claim_folder(config: Config, ranks: Ranks) -> Iterator[RunFolder]:
    assert config.output
    folder = RunFolder(Path(config.output))
    with ExitStack() as stack:
        token = ranks.from_first(lambda: folder._take(stack))
        with ranks.failing_together():
            folder._require_shared(token)
        yield folder
