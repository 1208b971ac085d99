"""Change how a decoder layer runs, but not what it computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers.modeling_layers import GradientCheckpointingLayer

from largepref.kernels.compiled import compile_function
from largepref.patching import call_with_patch


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def recompute(forward: Callable[..., Any], *, keep_attention: bool) -> Callable[..., Any]:
    """In the backward pass. transformers' own switch acts only in training mode, which would bring dropout back."""
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if keep_attention:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_attention)
    # Recomputation stops once the last input is saved. torch's linear saves it before the product; ZeRO-3's, after.
    with_plain_linear = partial(call_with_patch, nn.functional, "linear", linear, forward)
    recomputed = partial(checkpoint, with_plain_linear, **options)
    return lambda *args, **kwargs: (recomputed if torch.is_grad_enabled() else forward)(*args, **kwargs)


def _keep_attention(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """By name, as SDPA has a private operator for each device and kernel."""
    is_attention = "attention" in operator.name() or "attn" in operator.name()
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


def compile_layer(layer: nn.Module) -> None:
    """For the shared layout, where one set of graphs serves every layer and batch."""
    plain, compiled = layer.forward, compile_function(layer.forward)
    layer.forward = lambda *args, **kwargs: (compiled if "prefix_tree" in kwargs else plain)(*args, **kwargs)


def skip_unscored(last_layer: nn.Module) -> None:
    """Nothing reads the last layer's output where no scored token is predicted, so its feed-forward leaves that out."""
    forward, block = last_layer.forward, last_layer.get_submodule("mlp")

    def narrowed(hidden: Tensor, *args: Any, predicting: Tensor | None = None, **kwargs: Any) -> Any:
        if predicting is None:
            return forward(hidden, *args, **kwargs)
        with (
            block.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, predicting)),
            block.register_forward_hook(
                lambda _, __, part: part.new_zeros(hidden.shape).index_copy(1, predicting, part)
            ),
        ):
            return forward(hidden, *args, **kwargs)

    last_layer.forward = narrowed
