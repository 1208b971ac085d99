"""Run a trainer in a fresh process, and largepref without its last checkpoint."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import largepref
from largepref.errors import Stopped
from largepref.metrics.log import Record, read_log


def isolated[T](function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def logged_steps(settings: dict[str, Any], overrides: Sequence[str] = ()) -> list[Record]:
    """Train with an empty cache. The run is left before its last checkpoint and its export, which are not timed."""
    with TemporaryDirectory() as directory:
        scratch = {"output": f"{directory}/run", "cache_dir": f"{directory}/cache"}
        with patch("largepref.loop.save", side_effect=Stopped), suppress(Stopped):
            largepref.train(largepref.load_config(settings, scratch, overrides=overrides))
        return list(read_log(Path(directory, "run")))
