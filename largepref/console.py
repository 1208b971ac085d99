"""What a person at the terminal sees."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
lazy from transformers.utils import logging


def printable(text: str) -> str:
    """Data may hold escape sequences, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def say(label: str, text: str) -> None:
    """One line of the summary, from rank 0. It goes to stderr, which leaves stdout to results."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(f"{label:<10} {text}", sys.stderr)


def warn(text: str) -> None:
    """From any rank."""
    tqdm.write(f"{'warning':<10} {text}", sys.stderr)


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """A bar with the time left: on rank 0, and only on a terminal."""
    shown = os.environ.get("RANK", "0") == "0" and sys.stderr.isatty()
    return tqdm(items, f"{label:<10}", disable=not shown, dynamic_ncols=True, **{"unit": "step", **options})


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keep transformers' bars and advice out of the summary, unless LARGEPREF_DEBUG is set."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings():
        if not os.environ.get("LARGEPREF_DEBUG"):
            warnings.simplefilter("ignore", FutureWarning)
            logging.set_verbosity_error()
            logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()
