"""A row as it comes out of a file, and the two ways in which it can fail to become an example."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

# Far above real data: a million tokens of text, and JSON schemas a dozen levels deep.
MAX_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_RESPONSES = 256
TOO_LARGE = f"the row is larger than the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class BrokenRow(Exception):
    """The row cannot be read. It stops the run, unless the user asks to skip such rows."""


class Dropped(Exception):
    """The row is well formed but has nothing to teach. The message is the reason that it is counted under."""


@dataclass(frozen=True)
class Row:
    line: int  # where it begins in its file, from 1; its number where a format has no lines
    cells: dict[str, Any]  # by plain column name; a null cell is absent
    problem: str | None = None
    names: Sequence[str] = ()  # of its columns, as they are written


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """` Chosen Response` is `chosen_response`."""
    return re.sub(r"[\s-]+", "_", column.replace("\ufeff", "").strip().strip('"').lower())


@dataclass(frozen=True)
class Clash:
    """Stands for the cells of columns that have the same plain name. Harmless unless that column is used."""


def make_row(line: int, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(line, {}, f"a row must be an object with named fields, not {type(value).__name__}")
    return row_of(line, list(value), list(value.values()))


def row_of(line: int, names: list[str], values: list[Any]) -> Row:
    cells: dict[str, Any] = {}
    for name, value in zip(map(plain_name, names), values, strict=False):
        if value is not None:
            cells[name] = value if cells.get(name, value) is value or cells[name] == value else Clash()
    return Row(line, cells, None, names)


def limit_passed(value: Any) -> str | None:
    """Which limit on a row the value is past, if any."""
    size, level = 0, [value]
    for _ in range(MAX_NESTING + 1):
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        if size > MAX_CHARACTERS:
            return TOO_LARGE
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return None
        level = [item for container in containers for item in container]
    return TOO_DEEP
