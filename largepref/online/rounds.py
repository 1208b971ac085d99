"""A round on disk, in `rounds/N/`: its pairs for people and other runs, and its exact examples for a resume."""

import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from largepref.errors import UserError
from largepref.files import atomic
from largepref.records import Example

STATE, PAIRS = "round.npz", "pairs.jsonl"


@dataclass(frozen=True)
class Round:
    examples: list[Example]  # the new ones first
    new: int
    drawn: int  # prompts taken from the data so far, by this round and those before it
    metrics: dict[str, float]
    steps: list[list[int]] = field(default_factory=list)  # each one's places in `examples`

    def save(self, path: Path) -> None:
        examples = self.examples
        facts = {
            **vars(self),
            "examples": [[e.index, len(e.prompt), list(map(len, e.responses)), e.scores] for e in examples],
        }
        arrays: dict[str, list[Any]] = {
            "facts": [np.frombuffer(json.dumps(facts).encode(), np.uint8)],
            "tokens": [part for e in examples for part in (e.prompt, *e.responses)],
            "sampled": [values for e in examples for values in e.sampled or ()],
            "reference": [e.reference for e in examples if e.reference is not None],
        }
        with atomic(path) as built, built.open("wb") as file:
            np.savez(
                file, allow_pickle=False, **{name: np.concatenate(parts) for name, parts in arrays.items() if parts}
            )

    @classmethod
    def load(cls, path: Path) -> Round:
        try:
            with np.load(path) as archive:
                arrays = dict(archive)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"the run needs {path}, which is missing or damaged; restore it") from error
        facts = json.loads(arrays.pop("facts").tobytes())

        def take(name: str, count: int) -> Any:
            part, arrays[name] = arrays[name][:count], arrays[name][count:]
            return part

        examples = [
            Example(
                index,
                take("tokens", prompt),
                tuple(take("tokens", length) for length in lengths),
                tuple(scores),
                tuple(take("sampled", length) for length in lengths) if "sampled" in arrays else None,
                take("reference", len(lengths) ** 2) if "reference" in arrays else None,
            )
            for index, prompt, lengths, scores in facts["examples"]
        ]
        return cls(**facts | {"examples": examples})


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic(path) as built, built.open("w", encoding="utf-8") as file:
        for row in rows:
            print(
                json.dumps({key: value for key, value in row.items() if value is not None}, ensure_ascii=False),
                file=file,
            )
