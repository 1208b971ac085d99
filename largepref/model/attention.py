"""Attention for the shared layout, plugged into transformers' `AttentionInterface`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from largepref.kernels.prefix_tree import PrefixTree

SHARED_ATTENTION = "largepref_shared"


@torch.compiler.disable  # every batch has another tree
def shared_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,  # [1, key heads, tokens, dim]
    value: Tensor,
    attention_mask: None,
    *,
    prefix_tree: PrefixTree,
    attention_kernel: Callable[..., Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Returns [1, tokens, heads, dim], and no weights."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attention_kernel(query, key, value, prefix_tree, scale, sliding_window, softcap)[None], None


AttentionInterface.register(SHARED_ATTENTION, shared_attention)
