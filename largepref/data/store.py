"""Tokenised examples on disk, as flat arrays that every rank of a machine maps into memory."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from largepref.data.tokenise import Tokenised
from largepref.files import digest_files
from largepref.records import Example

_ARRAYS: dict[str, np.dtype[Any]] = {
    "examples": np.dtype(
        [("row", "i8"), ("table", "i4"), ("line", "i8"), ("prompt_hash", "i8"), ("prompt", "i4"), ("responses", "i4")]
    ),
    "responses": np.dtype([("length", "i4"), ("score", "f8")]),
    "tokens": np.dtype("i4"),  # each example's prompt, then its responses
    "note_lengths": np.dtype("i4"),
    "notes": np.dtype("u1"),  # JSON, for prompts that are to be sampled
}


@dataclass
class Tally:
    """What became of the rows. Each row is an example, or is counted in `dropped`."""

    rows: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    cuts: Counter[str] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)
    columns: Counter[str] = field(default_factory=Counter)  # of the prompts that are to be sampled
    first_dropped: dict[str, tuple[int, int, str]] = field(default_factory=dict)  # by reason: table, line, detail

    def drop(self, reason: str, table: int, line: int, detail: str = "") -> None:
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, (table, line, detail))

    def add(self, other: Tally) -> None:
        self.rows += other.rows
        self.truncated += other.truncated
        self.dropped.update(other.dropped)
        self.cuts.update(other.cuts)
        self.forms.update(other.forms)
        self.columns.update(other.columns)
        self.first_dropped = other.first_dropped | self.first_dropped


@dataclass(frozen=True)
class Block:
    """Some consecutive examples, as the arrays that they add to a store."""

    arrays: dict[str, NDArray[Any]]
    tally: Tally

    @classmethod
    def of(cls, kept: Sequence[tuple[int, int, int, Tokenised]], tally: Tally) -> Block:
        """`kept` has each example's row, table and line."""
        results = [result for *_, result in kept]
        examples = [(*place, e.prompt_hash, len(e.prompt), len(e.responses)) for *place, e in kept]
        responses = [(len(ids), score) for e in results for ids, score in zip(e.responses, e.scores, strict=True)]
        tokens = chain.from_iterable(ids for e in results for ids in (e.prompt, *e.responses))
        values: dict[str, Iterable[Any]] = {"examples": examples, "responses": responses, "tokens": tokens}
        notes = [json.dumps(e.note, default=str).encode() for e in results if e.note]
        values |= {"note_lengths": map(len, notes), "notes": b"".join(notes)}
        return cls({name: np.fromiter(values[name], dtype) for name, dtype in _ARRAYS.items()}, tally)


def write_store(folder: Path, blocks: Iterable[Block], layouts: list[str]) -> None:
    """`layouts` is read once the blocks have ended."""
    folder.mkdir()
    tally, highest = Tally(), 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        for block in blocks:
            tally.add(block.tally)
            highest = max(highest, int(block.arrays["tokens"].max(initial=0)))
            for name, array in block.arrays.items():
                files[name].write(array.tobytes())
    paths = [folder / name for name in _ARRAYS]
    facts = {"key": digest_files(paths), "highest_token": highest, "layouts": layouts}
    (folder / "store.json").write_text(json.dumps(facts | {"tally": vars(tally)}))


class TokenStore:
    def __init__(self, folder: Path) -> None:
        """Raises `OSError` or `ValueError` if the folder is absent or damaged."""
        facts = json.loads((folder / "store.json").read_bytes())
        paths = [folder / name for name in _ARRAYS]
        if digest_files(paths) != facts["key"]:
            raise ValueError(f"{folder} has changed since it was written")
        self.key: str = facts["key"]  # names the tokens themselves
        self.highest_token: int = facts["highest_token"]
        self.layouts: list[str] = facts["layouts"]
        self.tally = Tally()
        self.tally.add(Tally(**facts["tally"]))
        self.examples, self.responses, self._tokens, note_lengths, self._notes = (
            np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
            for path, dtype in zip(paths, _ARRAYS.values(), strict=True)
        )
        self._first_note = _starts(note_lengths)
        self.first_response = _starts(self.examples["responses"])
        self._first_token = _starts(self.examples["prompt"]) + _starts(self.responses["length"])[self.first_response]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        responses = self.responses[self.first_response[index] : self.first_response[index + 1]]
        bounds = np.cumsum([self._first_token[index], self.examples["prompt"][index], *responses["length"]])
        prompt, *answers = (self._tokens[start:end] for start, end in pairwise(bounds))
        return Example(int(index), prompt, tuple(answers), tuple(responses["score"].tolist()))

    def note(self, index: int) -> dict[str, Any]:
        """The `prompt` as it was given, its `template_args`, and the row's `columns`."""
        return json.loads(self._notes[self._first_note[index] : self._first_note[index + 1]].tobytes())

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and one response."""
        prompts = np.repeat(self.examples["prompt"], self.examples["responses"])
        return int((prompts + self.responses["length"]).max(initial=self.examples["prompt"].max(initial=0)))

    @property
    def largest(self) -> int:
        """The most tokens in a prompt and all its responses."""
        return int(np.diff(self._first_token).max(initial=0))

    @property
    def largest_padded(self) -> int:
        """The same, with a row for each response, padded to the longest."""
        prompts, row_counts = (
            np.repeat(self.examples[name], self.examples["responses"]) for name in ("prompt", "responses")
        )
        return int(((prompts + self.responses["length"]).astype(np.int64) * row_counts).max(initial=0))


def _starts(counts: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
