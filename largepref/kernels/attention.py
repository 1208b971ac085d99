"""Attention over a prefix tree in plain matrix products: for CPUs, for fp32, and where the fused kernel cannot run.

It takes a block of queries at a time, against the keys that the block can see, and saves no scores for the backward
pass. Being one operator lets activation checkpointing keep its output.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from largepref.kernels.prefix_tree import PrefixTree
from largepref.transfer import concatenate_to_device

QUERY_BLOCK = {"cuda": 1024, "cpu": 64}


def attend(
    query: Tensor,  # [tokens, heads, dim]
    key: Tensor,  # [tokens, key heads, dim]
    value: Tensor,
    tree: PrefixTree,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    block_size = QUERY_BLOCK[query.device.type]
    visible_keys = tree.get_table(_list_visible_keys, block_size, window)
    return _attend_in_blocks(
        query, key, value, tree.positions, tree.subtree_ends, *visible_keys, block_size, scale, window, softcap
    )


def _list_visible_keys(tree: PrefixTree, block_size: int, window: int | None) -> tuple[Tensor, list[int]]:
    """The indices of each query block's keys, concatenated, and their counts."""
    indices = []
    for start in range(0, len(tree), block_size):
        stop = start + block_size
        is_visible = tree.host_subtree_ends[:stop] > start
        if window:
            is_visible &= tree.host_positions[:stop] > tree.host_positions[start:stop].min() - window
        indices.append(np.flatnonzero(is_visible))
    return concatenate_to_device(indices, tree.device), [len(block) for block in indices]


@torch.library.custom_op("largepref::attention", mutates_args=())
def _attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    subtree_ends: Tensor,
    key_indices: Tensor,
    key_counts: list[int],
    block_size: int,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    queries, keys, values = (_group_by_key_head(states, key.shape[1]) for states in (query, key, value))
    options = positions, subtree_ends, key_indices, key_counts, block_size, scale, window, softcap
    outputs = [
        weights @ values.index_select(1, indices) for _, indices, weights, _ in _iterate_blocks(queries, keys, *options)
    ]
    return _group_by_token(torch.cat(outputs, 1), query)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], output)
    ctx.options = inputs[3:]


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, output = ctx.saved_tensors
    key_head_count = inputs[1].shape[1]
    queries, keys, values, outputs, grads = (_group_by_key_head(t, key_head_count) for t in (*inputs, output, grad))
    totals = [torch.zeros_like(states) for states in (queries, keys, values)]
    means = (grads * outputs).sum(-1, keepdim=True)  # of the weights' gradients, under the weights
    for rows, indices, weights, derivative in _iterate_blocks(queries, keys, *ctx.options):
        weight_grads = grads[:, rows] @ values.index_select(1, indices).mT
        score_grads = weight_grads.sub_(means[:, rows]).mul_(weights).mul_(derivative)
        totals[0][:, rows] = score_grads @ keys.index_select(1, indices)
        totals[1].index_add_(1, indices, score_grads.mT @ queries[:, rows])
        totals[2].index_add_(1, indices, weights.mT @ grads[:, rows])
    return *map(_group_by_token, totals, inputs, strict=True), *(None for _ in ctx.options)


_attend_in_blocks.register_autograd(_compute_gradients, setup_context=_save_for_backward)


def _iterate_blocks(
    queries: Tensor,
    keys: Tensor,
    positions: Tensor,
    subtree_ends: Tensor,
    key_indices: Tensor,
    key_counts: list[int],
    block_size: int,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | float]]:
    """Each block's rows, key indices and attention weights, and its scores' derivative in the raw products."""
    group_size = queries.shape[1] // len(positions)
    query_blocks = torch.arange(len(positions), device=queries.device)[:, None].split(block_size)
    for block_index, (query_indices, indices) in enumerate(
        zip(query_blocks, key_indices.split(key_counts), strict=True)
    ):
        is_visible = (indices <= query_indices) & (query_indices < subtree_ends[indices])
        if window:
            is_visible &= positions[query_indices] - positions[indices] < window
        mask = torch.where(is_visible, 0, -torch.inf).to(queries.dtype).repeat_interleave(group_size, 0)
        rows = slice(block_index * block_size * group_size, (block_index + 1) * block_size * group_size)
        visible_keys = keys.index_select(1, indices).mT
        if softcap:
            tanh_values = (queries[:, rows] @ visible_keys).mul_(scale / softcap).tanh_()
            yield rows, indices, (tanh_values * softcap + mask).softmax(-1), scale * (1 - tanh_values.square())
        else:
            yield rows, indices, torch.baddbmm(mask, queries[:, rows], visible_keys, alpha=scale).softmax(-1), scale


def _group_by_key_head(states: Tensor, key_head_count: int) -> Tensor:
    """The heads that share a key head become rows: [key heads, tokens x group size, dim].

    In fp32: bf16 would round the scores, and on a CPU it has to prepare a kernel for every new shape.
    """
    return states.unflatten(1, (key_head_count, -1)).transpose(0, 1).flatten(1, 2).contiguous().float()


def _group_by_token(rows: Tensor, like: Tensor) -> Tensor:
    return rows.unflatten(1, (len(like), -1)).transpose(0, 1).reshape(like.shape).to(like.dtype).contiguous()
