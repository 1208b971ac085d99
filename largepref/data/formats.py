"""Rows from JSON and CSV text, each with its line.

The loaders in `datasets` are not used for these: they guess column types, which rewrites `007` and `2024-01-05`, and
they cannot say which line is broken.
"""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from largepref.data.rows import (
    MAX_CHARACTERS,
    MAX_NESTING,
    TOO_DEEP,
    TOO_LARGE,
    Row,
    limit_passed,
    make_row,
    plain_name,
    row_of,
)

_BLOCK = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_TITLE_LINES = 50


class BrokenFile(Exception):
    """The rows after this point cannot be told apart, so skipping is no way out."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_json(file: TextIO, start: str) -> Iterator[Row]:
    """One object per line, an array of objects, or indented objects one after another. `start` tells which."""
    spans_lines = re.match(r"\s*(\[|\{\s*\n)", start)
    return _json_values(file) if spans_lines else _json_lines(file)


def _lines(file: TextIO) -> Iterator[str | None]:
    """None for a line past the limit, which is never held whole."""
    while line := file.readline(MAX_CHARACTERS + 1):
        if len(line) <= MAX_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(_BLOCK)


def _json_lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(_lines(file), 1):
        if line is None:
            yield Row(number, {}, TOO_LARGE)
        elif line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their byte-order marks
            try:
                yield _json_row(number, json.loads(line, strict=False), line)
            except RecursionError:
                yield Row(number, {}, TOO_DEEP)
            except ValueError as error:
                yield Row(number, {}, _invalid(error))


def _json_values(file: TextIO) -> Iterator[Row]:
    """Reads a block at a time, so an array may be larger than memory."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, place, line, in_array, more = "", 0, 1, False, True
    while True:
        if more and len(text) - place <= MAX_CHARACTERS:
            block = file.read(2 * MAX_CHARACTERS)
            text, place, more = text[place:] + block, 0, bool(block)
            continue
        end = _BETWEEN_VALUES.match(text, place).end()  # type: ignore[union-attr]
        if end == len(text) and not more:
            if in_array:
                raise BrokenFile(line, "the file ends before its JSON array does")
            return
        if end == place and text[place] == ("]" if in_array else "["):
            in_array, end = not in_array, place + 1
        elif end == place:
            try:
                value, end = decode(text, place)
            except RecursionError:
                raise BrokenFile(line, TOO_DEEP) from None
            except ValueError as error:
                reached = getattr(error, "pos", place)
                if more and (reached - place > MAX_CHARACTERS or "Unterminated" in str(error)):
                    raise BrokenFile(line, TOO_LARGE) from None
                raise BrokenFile(line + text.count("\n", place, reached), _invalid(error, column=False)) from None
            yield _json_row(line, value, text[place:end])
        line, place = line + text.count("\n", place, end), end


def _json_row(line: int, value: Any, text: str) -> Row:
    suspect = len(text) > MAX_CHARACTERS or text.count("[") + text.count("{") > MAX_NESTING
    problem = limit_passed(value) if suspect else None
    return Row(line, {}, problem) if problem else make_row(line, value)


def _invalid(error: ValueError, column: bool = True) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error}"
    return f"not valid JSON: {error.msg.removesuffix(' at')}" + (f" at column {error.colno}" if column else "")


def read_table(file: TextIO, known_names: Collection[str]) -> Iterator[Row]:
    """CSV or TSV. Every cell stays text. The header is the line that has the most known column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = _table_lines(file)
    top = list(islice(lines, _TITLE_LINES))
    if not top:
        return

    def likeness(candidate: tuple[int, str]) -> tuple[int, bool, int]:
        names = [plain_name(name) for name in top[candidate[0]].split(candidate[1])]
        known = len(set(names) & set(known_names))
        return known if known > 1 else 0, sum(map(bool, names)) > 1, -candidate[0]

    titles, delimiter = max(((place, mark) for place in range(len(top)) for mark in ",\t;|"), key=likeness)
    # An answer may begin with a space. It is padding only if the header has one after every separator too.
    padded = top[titles].count(delimiter) == top[titles].count(f"{delimiter} ")
    reader = csv.reader(chain(top[titles:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    header = None
    while True:
        line = titles + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise BrokenFile(line, f"{TOO_LARGE}, or a quote is never closed") from None
            problem = f'not valid CSV ({error}): a cell with quotes in it must be quoted, with each " doubled'
            if header is None or titles + reader.line_num > line:
                raise BrokenFile(line, problem) from None
            yield Row(line, {}, problem)
            continue
        header = header or cells
        if cells == header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[len(header) :])) or any(map(str.strip, header[len(cells) :])):
            yield Row(line, {}, f"the row has {len(cells)} cells, but the header has {len(header)}")
        elif sum(map(len, cells)) > MAX_CHARACTERS:
            yield Row(line, {}, TOO_LARGE)
        else:
            yield row_of(line, header, cells)


def _table_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(_lines(file), 1):
        if line is None:
            raise BrokenFile(number, TOO_LARGE)
        yield line
