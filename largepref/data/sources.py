"""Find the tables that a source names: files, globs, folders, saved data sets and hub ids."""

import glob
import io
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import fsspec
from fsspec.utils import infer_compression
lazy import datasets  # slow to import, and text files do not need it
lazy from pyarrow.parquet import ParquetFile

from largepref.config.data import Source
from largepref.data.formats import BrokenFile, read_json, read_table
from largepref.data.rows import Row, limit_passed, make_row
from largepref.errors import UserError, first_line

_JSON, _TABLES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLES, ".parquet")
_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])")
_EXAMPLES = {f"example:{file.stem}": str(file) for file in (Path(__file__).parents[1] / "examples").glob("*.jsonl")}
_METADATA = ("dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class Table:
    name: str
    files: list[Path]  # all that its content depends on
    reader: Callable[[Collection[str]], Iterator[Row]]
    part: str  # with the files, decides its rows: their format, or the split
    unit: str = "line"

    def rows(self, known_names: Collection[str]) -> Iterator[Row]:
        try:
            yield from self.reader(known_names)
        except BrokenFile as error:
            raise UserError(f"{self.name}, {error}") from None
        except UnicodeError:
            raise UserError(f"{self.name} is not UTF-8 text; save it as UTF-8") from None
        except Exception as error:  # each decompressor and Arrow raise their own
            raise UserError(f"cannot read {self.name}: {first_line(error)}") from error


def find_tables(source: Source, key: str) -> list[Table]:
    """`key` is the setting that holds the source."""
    name, split = _EXAMPLES.get(source.path, source.path), source.split
    if not Path(name).exists() and (match := re.fullmatch(r"(.+):(\w+(\[.*\])?)", name)):
        name, split = match[1], split or match[2]
    path = Path(name)
    if source.subset and path.exists():
        raise UserError(f"{key}: subset is for hub data sets; in {name}, give the path of the subset's own files")
    if split and (path / "state.json").is_file():
        raise UserError(f"{key}: {name} is a single data set, which has no splits")
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return [_data_set(name, key, split, lambda datasets: datasets.load_from_disk(name))]
    if path.is_dir():
        return [_file(file, key) for file in _folder_files(path, key, split)]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    if matches and (split or source.subset):
        raise UserError(f"{key}: {name} is a file, which has no splits or subsets")
    if files := [match for match in matches if not match.is_dir()]:
        return [_file(file, key) for file in files]
    if _suffix(path) in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(f"{key}: no such file or folder: {name}")
    return [_data_set(name, key, split, lambda datasets: datasets.load_dataset(name, source.subset, split=split))]


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()


def _folder_files(folder: Path, key: str, split: str | None) -> list[Path]:
    names = sorted(
        str(file.relative_to(folder))
        for file in folder.rglob("*")
        if _suffix(file) in _SUFFIXES and file.name not in _METADATA and file.is_file()
    )
    names = [name for name in names if not re.search(r"(^|/)(\.|__|~\$)", name)]
    if split:
        names = [name for name in names if re.search(rf"(?<![a-z]){re.escape(split.lower())}(?!_?[a-z])", name.lower())]
    elif 0 < len(held_out := [name for name in names if _HELD_OUT.search(name.lower())]) < len(names):
        raise UserError(
            f"{key}: the folder {folder} holds {held_out[0]} beside other files, so it seems to have several splits. "
            f"Name one, as in {folder}:train, or take all the files with a glob."
        )
    if not names:
        wanted = f"files for {split}" if split else "files"
        raise UserError(f"{key}: the folder {folder} has no {', '.join(_SUFFIXES)} {wanted}")
    return [folder / name for name in names]


def _file(path: Path, key: str) -> Table:
    if _suffix(path) not in _SUFFIXES or not path.is_file():
        raise UserError(f"{key}: {path} must be a {', '.join(_SUFFIXES)} file, compressed or not")
    if _suffix(path) == ".parquet":
        return Table(str(path), [path], lambda _: _parquet_rows(path), ".parquet", "row")
    return Table(str(path), [path], partial(_text_rows, path), _suffix(path))


def _open(path: Path) -> Any:
    return fsspec.filesystem("file").open(str(path.absolute()), compression="infer")


def _open_text(path: Path) -> TextIO:
    """A byte that is not UTF-8 is kept as a lone surrogate, for its row to be reported by line."""
    return io.TextIOWrapper(_open(path), "utf-8-sig", "surrogateescape")


def _text_rows(path: Path, known_names: Collection[str]) -> Iterator[Row]:
    with _open_text(path) as file:
        start = file.read(4096)
    if "\0" in start[:8]:  # UTF-16, or no text at all
        raise UnicodeError
    with _open_text(path) as file:
        yield from read_table(file, known_names) if _suffix(path) in _TABLES else read_json(file, start)


def _parquet_rows(path: Path) -> Iterator[Row]:
    with _open(path) as raw:
        parquet = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        features = datasets.Features.from_arrow_schema(parquet.schema_arrow)
        yield from _arrow_rows(features.decode_batch(batch.to_pydict()) for batch in parquet.iter_batches(1000))


def _data_set(name: str, key: str, split: str | None, load: Callable[[Any], Any]) -> Table:
    try:
        data = load(datasets)
    except Exception as error:  # the hub, the network and each builder raise their own
        raise UserError(f"{key}: {name} is no file or folder here, nor a data set that loads: {error}") from error
    if isinstance(data, dict):
        wanted = split or (next(iter(data)) if len(data) == 1 else "train" if key == "data.train" else None)
        if wanted not in data:
            raise UserError(f"{key}: name one of the splits of {name} ({', '.join(data)}), as in {name}:{min(data)}")
        data, split = data[wanted], wanted
    files = [Path(file["filename"]) for file in data.cache_files]
    return Table(f"{name}:{split}" if split else name, files, lambda _: _arrow_rows(data.iter(1000)), str(split), "row")


def _arrow_rows(batches: Iterator[dict[str, list[Any]]]) -> Iterator[Row]:
    rows = (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))
    for number, row in enumerate(rows, 1):
        problem = limit_passed(row)
        yield Row(number, {}, problem) if problem else make_row(number, _without_padding(row))


def _without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the same keys, by adding nulls that a chat template would print."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value
