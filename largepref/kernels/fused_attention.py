"""FlashAttention's algorithm over a prefix tree. A prefix's keys are stored once, and their gradients summed in fp32.

The libraries' variable-length kernels need a copy of the prefix for each response.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from largepref.kernels.prefix_tree import PrefixTree
from largepref.kernels.tiles import list_key_tiles, list_query_tiles
from largepref.kernels.triton_attention import forward_kernel, key_gradient_kernel, query_gradient_kernel


class LaunchConfig(NamedTuple):
    QUERY_BLOCK: int
    KEY_BLOCK: int
    num_warps: int
    num_stages: int


def get_launch_configs(head_dim: int) -> tuple[LaunchConfig, LaunchConfig, LaunchConfig]:
    """For the forward pass, the queries' gradient and the keys' gradient. All fit in 99 KiB of shared memory."""
    if head_dim > 128:
        return LaunchConfig(64, 32, 4, 1), LaunchConfig(32, 32, 4, 1), LaunchConfig(32, 32, 8, 1)
    return LaunchConfig(64, 64, 4, 2), LaunchConfig(64, 64, 4, 2), LaunchConfig(64, 64, 4, 2)


def attend(
    query: Tensor,  # [tokens, heads, dim]
    key: Tensor,  # [tokens, key heads, dim]
    value: Tensor,
    tree: PrefixTree,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), tree, scale, window, softcap)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, *options: Any) -> Tensor:
        launch = get_launch_configs(query.shape[2])[0]
        tiles = tree.get_table(list_query_tiles, launch.QUERY_BLOCK, launch.KEY_BLOCK, options[1])
        output, logsumexp = _run_forward(query, key, value, tree.positions, tree.subtree_ends, *tiles, *options)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.tree = tree
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        tree, window = ctx.tree, ctx.options[1]
        _, query_launch, key_launch = get_launch_configs(query.shape[2])
        options = _get_kernel_options(query, key, *ctx.options)
        query_grad, key_grad, value_grad, mean_grads = map(torch.empty_like, (query, key, value, logsumexp))
        inputs = query, key, value, upstream[0].contiguous(), logsumexp, mean_grads, tree.positions, tree.subtree_ends

        tiles = tree.get_table(list_query_tiles, query_launch.QUERY_BLOCK, query_launch.KEY_BLOCK, window)
        grid = query.shape[1], len(tiles.offsets) - 1
        query_gradient_kernel[grid](*inputs, *tiles, output, query_grad, **options, **query_launch._asdict())

        tiles = tree.get_table(list_key_tiles, key_launch.QUERY_BLOCK, key_launch.KEY_BLOCK, window)
        partial_shape = 2, len(tiles.partial_tasks) * key_launch.KEY_BLOCK, *key.shape[1:]
        partial_grads = key.new_empty(partial_shape, dtype=torch.float32).unbind()
        for tasks, results in ((tiles.partial_tasks, partial_grads), (tiles.final_tasks, (key_grad, value_grad))):
            if len(tasks):
                arguments = *inputs, tiles.query_blocks, tasks, *partial_grads, *results, len(results[0])
                key_gradient_kernel[key.shape[1], len(tasks)](*arguments, **options, **key_launch._asdict())
        return query_grad, key_grad, value_grad, None, None, None, None


@torch.library.custom_op("largepref::fused_attention", mutates_args=())
def _run_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    subtree_ends: Tensor,
    offsets: Tensor,
    key_blocks: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """An operator, so that activation checkpointing can keep its results: the output, and each row's log-sum-exp."""
    _, head_count, head_dim = query.shape
    output, logsumexp = _allocate_results(query)
    options = _get_kernel_options(query, key, scale, window, softcap) | get_launch_configs(head_dim)[0]._asdict()
    forward_kernel[head_count, len(offsets) - 1](
        query, key, value, positions, subtree_ends, offsets, key_blocks, output, logsumexp, **options
    )
    return output, logsumexp


@_run_forward.register_fake
def _allocate_results(query: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)


def _get_kernel_options(
    query: Tensor, key: Tensor, scale: float, window: int | None, softcap: float | None
) -> dict[str, Any]:
    token_count, head_count, head_dim = query.shape
    return {
        "token_count": token_count,
        "scale": scale,
        "WINDOW": window or 0,
        "SOFTCAP": softcap or 0,
        "HEADS": head_count,
        "KEY_HEADS": key.shape[1],
        "DIM": head_dim,
        "DIM_BLOCK": max(16, triton.next_power_of_2(head_dim)),
    }
