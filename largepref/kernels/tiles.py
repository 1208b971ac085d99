"""Which tiles of a prefix tree's attention matrix the fused kernel has to compute."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from largepref.kernels.prefix_tree import PrefixTree
from largepref.transfer import concatenate_to_device

MIN_TASK_TILES = 8


class QueryTiles(NamedTuple):
    """Query block b reads the key blocks `key_blocks[offsets[b] : offsets[b + 1]]`."""

    offsets: Tensor
    key_blocks: Tensor


class KeyTiles(NamedTuple):
    """The tasks that sum the gradients of keys and values.

    A task is a row: its key block, a range of `query_blocks`, and a range of `partial_tasks` whose results it adds.
    Every query reads a system prompt's keys, so one task for such a block would run far longer than the rest.
    Unlike atomic adds, partial sums give the same result in every run.
    """

    query_blocks: Tensor
    partial_tasks: Tensor
    final_tasks: Tensor  # one for each key block


def list_query_tiles(tree: PrefixTree, query_block: int, key_block: int, window: int | None) -> QueryTiles:
    tables = _compress_rows(tree.get_table(_find_visible_tiles, query_block, key_block, window))
    return QueryTiles(*(concatenate_to_device([table], tree.device, np.int32) for table in tables))


def list_key_tiles(tree: PrefixTree, query_block: int, key_block: int, window: int | None) -> KeyTiles:
    offsets, query_blocks = _compress_rows(tree.get_table(_find_visible_tiles, query_block, key_block, window).T)
    starts, stops = offsets[:-1], offsets[1:]
    # At least the mean, so that the partial sums take no more rows than the keys do.
    task_tiles = max(MIN_TASK_TILES, -(-len(query_blocks) // len(starts)))
    partial_counts = (stops - starts - 1) // task_tiles
    partial_stops = partial_counts.cumsum()
    partial_starts = partial_stops - partial_counts
    key_blocks = np.repeat(np.arange(len(starts)), partial_counts)
    first_tiles = starts[key_blocks] + (np.arange(len(key_blocks)) - partial_starts[key_blocks] + 1) * task_tiles
    empty = np.zeros_like(key_blocks)
    partial_tasks = [key_blocks, first_tiles, np.minimum(first_tiles + task_tiles, stops[key_blocks]), empty, empty]
    final_tasks = [
        np.arange(len(starts)),
        starts,
        np.minimum(starts + task_tiles, stops),
        partial_starts,
        partial_stops,
    ]
    tables = query_blocks, np.stack(partial_tasks, 1), np.stack(final_tasks, 1)
    return KeyTiles(*(concatenate_to_device([table], tree.device, np.int32) for table in tables))


def _find_visible_tiles(tree: PrefixTree, query_block: int, key_block: int, window: int | None) -> NDArray[np.bool]:
    """[query blocks, key blocks]: false only where no query of the tile sees any of its keys."""
    query_starts = np.arange(0, len(tree), query_block)
    key_starts = np.arange(0, len(tree), key_block)
    is_visible = key_starts < query_starts[:, None] + query_block
    is_visible &= np.maximum.reduceat(tree.host_subtree_ends, key_starts) > query_starts[:, None]
    if window:
        first_positions = np.minimum.reduceat(tree.host_positions, query_starts)
        is_visible &= first_positions[:, None] - np.maximum.reduceat(tree.host_positions, key_starts) < window
    return is_visible


def _compress_rows(matrix: NDArray[np.bool]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The row offsets and column indices of the compressed sparse row format."""
    return np.concatenate([[0], matrix.sum(1).cumsum()]), matrix.nonzero()[1]
