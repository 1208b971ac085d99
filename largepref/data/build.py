"""Run every row of some tables through the tokeniser, in batches and in parallel."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from largepref.config.data import Columns, DataConfig
from largepref.config.losses import Reading
from largepref.console import progress
from largepref.data.columns import Recognised, describe, known_names, recognise, require_nothing_overlooked
from largepref.data.layouts import read_preference
from largepref.data.rows import BrokenRow, Dropped, Row, plain_name
from largepref.data.sources import Table
from largepref.data.store import Block, Tally, write_store
from largepref.data.tokenise import Tokeniser
from largepref.errors import UserError

_BATCH_ROWS = 100
_MAX_WORKERS = 16


@dataclass(frozen=True)
class _Task:
    table: int
    place: str  # "pairs.jsonl, line"
    columns: Recognised
    first_row: int
    rows: list[Row]
    skip_broken: bool


def build_store(
    folder: Path, tables: Sequence[tuple[Table, Columns]], tokeniser: Tokeniser, config: DataConfig
) -> None:
    layouts: list[str] = []
    workers = config.workers or min(os.process_cpu_count() or 1, _MAX_WORKERS)

    def counted(blocks: Iterator[Block]) -> Iterator[Block]:
        with progress(None, "tokenising", unit="row", leave=False) as bar:
            for block in blocks:
                bar.update(block.tally.rows)
                yield block

    write_store(folder, counted(_run(_tasks(tables, config, tokeniser.reads, layouts), tokeniser, workers)), layouts)


def _tasks(
    tables: Sequence[tuple[Table, Columns]], config: DataConfig, reads: Reading, layouts: list[str]
) -> Iterator[_Task]:
    count = 0
    for number, (table, mapping) in enumerate(tables):
        place, columns = f"{table.name}, {table.unit}", None
        rows = table.rows(known_names(mapping))
        while batch := _next_batch(rows, config.skip_broken_rows):
            if columns is None and (sample := [row.cells for row in batch if not row.problem]):
                columns = recognise(table.name, sample, mapping, reads)
                layouts.append(describe(columns))
            yield _Task(number, place, columns or Recognised(), count, batch, config.skip_broken_rows)
            count += len(batch)
            if batch[-1].problem and not config.skip_broken_rows:
                return  # that task raises, unless an earlier one does


def _next_batch(rows: Iterator[Row], skip_broken: bool) -> list[Row]:
    batch = []
    for row in islice(rows, _BATCH_ROWS):
        batch.append(row)
        if row.problem and not skip_broken:
            break
    return batch


def _tokenise(task: _Task, tokeniser: Tokeniser) -> Block:
    kept, tally = [], Tally(rows=len(task.rows))
    for number, row in enumerate(task.rows, task.first_row):
        try:
            if row.problem:
                raise BrokenRow(row.problem)
            require_nothing_overlooked(row.cells, task.columns)
            result = tokeniser(read_preference(row.cells, task.columns))
        except Dropped as reason:
            tally.drop(str(reason), task.table, row.line)
        except BrokenRow as problem:
            if not task.skip_broken:
                advice = "Correct the row, or skip such rows with data.skip_broken_rows=true."
                raise UserError(f"{task.place} {row.line}: {problem}\n{advice}") from None
            tally.drop("broken row", task.table, row.line, str(problem))
        else:
            if result.note:
                result.note["columns"] = {name: row.cells.get(plain_name(name)) for name in row.names}
                tally.columns.update(row.names)
            kept.append((number, task.table, row.line, result))
            tally.forms[result.form] += 1
            tally.cuts.update(result.cuts)
            tally.truncated += bool(result.cuts)
    return Block.of(kept, tally)


def _run(tasks: Iterator[_Task], tokeniser: Tokeniser, workers: int) -> Iterator[Block]:
    """In order, with only a few batches in memory."""
    first = list(islice(tasks, 4))
    if workers == 1 or len(first) < 4:
        yield from (_tokenise(task, tokeniser) for task in chain(first, tasks))
        return
    # Forked: a worker starts at once with the tokenizer built, and does not run the user's script again.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (tokeniser,)) as pool:
        with warnings.catch_warnings():  # a worker only tokenizes, so it takes no lock of torch's or NCCL's threads
            warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)
            blocks = pool.map(_work, chain(first, tasks), buffersize=3 * workers)
        yield from blocks


_tokeniser: Tokeniser


def _start_worker(tokeniser: Tokeniser) -> None:
    global _tokeniser
    _tokeniser = tokeniser
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would hold the cache's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(task: _Task) -> Block:
    return _tokenise(task, _tokeniser)
