"""From the data settings to the training and evaluation examples, tokenised once for all ranks and runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from largepref.config import Config
from largepref.config.data import Source
from largepref.data.build import build_store
from largepref.data.sources import Table, find_tables
from largepref.data.store import TokenStore
from largepref.data.tokenise import Tokeniser
from largepref.errors import UserError
from largepref.files import atomic, digest, digest_files, remove, require_writable
from largepref.records import Example

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    """Some of a store's examples."""

    key: str  # the setting that named it
    store: TokenStore
    indices: Indices
    tables: list[Table]
    weights: list[float]  # of each table
    content: str  # names the files' bytes

    def __len__(self) -> int:
        return len(self.indices)

    def examples(self, indices: Indices) -> list[Example]:
        return [self.store[index] for index in indices]

    def place(self, table: int, line: int) -> str:
        return f"{self.tables[table].name}, {self.tables[table].unit} {line}"

    def place_of(self, index: int) -> str:
        return self.place(*self.store.examples[["table", "line"]][index])


@dataclass(frozen=True)
class Data:
    train: Split
    eval: Split | None
    max_length: int


def prepare(config: Config, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Data:
    require_writable(config.cache, "cache_dir")
    if config.data.eval and not config.data.train:  # to be scored or inspected by itself
        return Data(_load(config.data.eval, "data.eval", config, tokenizer, max_length), None, max_length)
    train = _load(config.data.train, "data.train", config, tokenizer, max_length)
    if config.data.eval:
        return Data(train, _load(config.data.eval, "data.eval", config, tokenizer, max_length), max_length)
    if config.data.eval_split and len(train):
        held = _held_out(train.store.examples["prompt_hash"], config.data.eval_split)
        held_out = replace(train, key="data.eval_split", indices=train.indices[held])
        return Data(replace(train, indices=train.indices[~held]), held_out, max_length)
    return Data(train, None, max_length)


def _held_out(prompt_hashes: NDArray[np.int64], share: float) -> NDArray[np.bool_]:
    """The examples whose prompts hash lowest: the same ones whatever the seed or the order of the rows."""
    ordered = np.sort(prompt_hashes)
    last = ordered[max(1, round(share * len(ordered))) - 1]
    held = prompt_hashes <= last if last < ordered[-1] else prompt_hashes < last
    if not held.any():
        raise UserError("data.eval_split: the data has a single prompt, which cannot be on both sides")
    return held


def _load(sources: Sequence[Source], key: str, config: Config, tokenizer: PreTrainedTokenizerBase, limit: int) -> Split:
    found = [(table, source) for source in sources for table in find_tables(source, key)]
    tables = [(table, source.columns or config.data.columns) for table, source in found]
    try:
        content = digest([(digest_files(table.files), table.part) for table, _ in tables])
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}") from error
    rules = config.data.model_dump(include={"wrap_text", "template_args", "skip_broken_rows"}), config.reads
    limit -= config.online.max_new_tokens if config.online else 0
    code = digest_files(sorted(Path(__file__).parent.glob("*.py")))  # so a fix to tokenising reaches cached data
    mappings = [columns.model_dump() for _, columns in tables]
    folder = config.cache / "tokens" / digest(code, content, mappings, rules, limit, _identity(tokenizer))
    with FileLock(folder.with_suffix(".lock")):  # the first rank on each machine builds it; the others wait
        try:
            store = TokenStore(folder)
        except OSError, ValueError, KeyError:  # absent or damaged
            remove(folder)
            with atomic(folder) as built:
                build_store(built, tables, Tokeniser(tokenizer, config.data, limit, config.reads), config.data)
            store = TokenStore(folder)
    weights = [source.weight for _, source in found]
    return Split(key, store, np.arange(len(store)), [table for table, _ in found], weights, content)


def _identity(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    """All of a tokenizer that can change a token."""
    if hasattr(tokenizer, "backend_tokenizer"):
        vocabulary = tokenizer.backend_tokenizer.to_str()
    else:
        options = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool | None)}
        vocabulary = [type(tokenizer).__name__, tokenizer.get_vocab(), options]
    return [vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
