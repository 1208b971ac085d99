"""The fused GPU kernels that a model can use, and how each is switched on.

A module qualifies if its code is that of the Llama module that the kernel replaces, whatever its architecture's name.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from largepref.kernels import attention
from largepref.kernels.softmax import Softmax
from largepref.model.architectures import get_attention_dimensions
from largepref.model.batch import collate
from largepref.model.head import TargetLogProbs
from largepref.model.scorer import Scorer
from largepref.patching import call_with_patch
from largepref.records import Example

# Lazy, so that a CPU run does not load Triton, and a broken Triton only fails the probe.
lazy from largepref.kernels.fused_attention import attend as fused_attend
lazy from largepref.kernels.fused_layers import fused_apply_rotary_pos_emb, fused_rms_norm, swiglu, swiglu_packed
lazy from largepref.kernels.fused_softmax import FusedSoftmax

MakeInput = Callable[..., Tensor]  # from a shape, a random tensor that requires a gradient
_TEST_TOKENS = 37


@dataclass(frozen=True)
class Fusion:
    name: str
    # Runs the operation at the model's own sizes, fused or plain, on random inputs. Returns the outputs.
    run: Callable[[bool, MakeInput], Sequence[Tensor]]
    set_enabled: Callable[[bool], None]


def list_fusions(scorer: Scorer) -> Iterator[Fusion]:
    """For the layout and head that `scorer` has been given."""
    if scorer.layout == "shared":
        yield _make_attention_fusion(scorer)
    if scorer.chunked:
        yield _make_softmax_fusion(scorer)
    if not scorer.is_compiled:  # torch.compile fuses these itself
        modules = list(scorer.model.modules())
        yield from (*_make_rms_norm_fusion(modules), *_make_rope_fusion(modules), *_make_swiglu_fusion(modules))


def _make_attention_fusion(scorer: Scorer) -> Fusion:
    heads, key_heads, head_dim, model_window, softcap = get_attention_dimensions(scorer.model.config)

    def run(fused: bool, make_input: MakeInput) -> list[Tensor]:
        # Enough queries read the prompt's keys that the kernel sums their gradients in parts.
        prompt, *responses = (np.full(length, length, np.int32) for length in (90, 2, 70, 600))
        tree = collate([Example(0, prompt, tuple(responses))], "shared", scorer.device).inputs["prefix_tree"]
        states = [make_input(len(tree), count, head_dim) for count in (heads, key_heads, key_heads)]
        attend: Callable[..., Tensor] = fused_attend if fused else attention.attend
        return [
            attend(*states, tree, head_dim**-0.5, window, softcap) for window in dict.fromkeys([None, model_window])
        ]

    def set_enabled(enabled: bool) -> None:
        scorer.attention_kernel = fused_attend if enabled else attention.attend

    return Fusion("attention", run, set_enabled)


def _make_softmax_fusion(scorer: Scorer) -> Fusion:
    head = scorer.head
    assert head is not None
    plain_class = head.softmax_class

    def run(fused: bool, make_input: MakeInput) -> list[Tensor]:
        softmax = (FusedSoftmax if fused else Softmax)(head.scale, head.softcap, 0.7)
        targets = 250 * torch.arange(_TEST_TOKENS, device=scorer.device)
        return [
            TargetLogProbs.apply(make_input(_TEST_TOKENS, 64) / 8, make_input(9216, 64), None, targets, softmax, True)
        ]

    def set_enabled(enabled: bool) -> None:
        head.softmax_class = FusedSoftmax if enabled else plain_class

    return Fusion("softmax", run, set_enabled)


def _make_rms_norm_fusion(modules: list[nn.Module]) -> Iterator[Fusion]:
    norms: list[Any] = [module for module in modules if _has_forward_of(module, LlamaRMSNorm)]

    def run(fused: bool, make_input: MakeInput) -> list[Tensor]:
        outputs = []
        for width, epsilon in sorted({(_get_width(norm.weight), norm.variance_epsilon) for norm in norms}):
            hidden, weight = make_input(_TEST_TOKENS, width), make_input(width)
            plain = partial(nn.functional.rms_norm, normalized_shape=[width])
            outputs.append((fused_rms_norm if fused else plain)(hidden, weight=weight, eps=epsilon))
        return outputs

    def forward(norm: Any, hidden_states: Tensor) -> Tensor:
        if hidden_states.dtype != norm.weight.dtype:
            return LlamaRMSNorm.forward(norm, hidden_states)
        return fused_rms_norm(hidden_states, norm.weight, norm.variance_epsilon)

    if norms:
        yield Fusion("RMSNorm", run, partial(_set_forward, norms, forward))


def _make_rope_fusion(modules: list[nn.Module]) -> Iterator[Fusion]:
    blocks: list[Any] = [module for module in modules if _applies_llama_rope(module)]

    def run(fused: bool, make_input: MakeInput) -> Sequence[Tensor]:
        heads, key_heads, head_dim, *_ = get_attention_dimensions(blocks[0].config)
        query, key = (make_input(1, _TEST_TOKENS, count, head_dim).transpose(1, 2) for count in (heads, key_heads))
        cos, sin = make_input(2, 1, _TEST_TOKENS, head_dim).detach()
        return (fused_apply_rotary_pos_emb if fused else apply_rotary_pos_emb)(query, key, cos, sin)

    def rotate(plain: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Some models rotate only a part of each head, or rotate in fp32.
        is_supported = (query.ndim, cos.ndim, cos.shape[-1]) == (4, 3, query.shape[-1])
        is_supported &= query.dtype == key.dtype == cos.dtype
        return (fused_apply_rotary_pos_emb if is_supported else plain)(query, key, cos, *args, **kwargs)

    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        source: Any = inspect.getmodule(type(block))
        patch = source, "apply_rotary_pos_emb", partial(rotate, source.apply_rotary_pos_emb)
        return call_with_patch(*patch, type(block).forward, block, *args, **kwargs)

    if blocks:
        yield Fusion("RoPE", run, partial(_set_forward, blocks, forward))


def _make_swiglu_fusion(modules: list[nn.Module]) -> Iterator[Fusion]:
    gated = [module for module in modules if any(isinstance(c, nn.SiLU | SiLUActivation) for c in module.children())]
    separate = [module for module in gated if _has_forward_of(module, LlamaMLP)]
    packed = [module for module in gated if _has_forward_of(module, Phi3MLP)]

    def run(fused: bool, make_input: MakeInput) -> list[Tensor]:
        gate_up = make_input(_TEST_TOKENS, 512)
        gate, up = gate_up.chunk(2, 1)
        if not fused:
            return [nn.functional.silu(gate) * up]
        return [swiglu_packed(gate_up) if packed else swiglu(gate, up)]

    def forward(mlp: Any, hidden_states: Tensor) -> Tensor:
        if packed:
            return mlp.down_proj(swiglu_packed(mlp.gate_up_proj(hidden_states)))
        return mlp.down_proj(swiglu(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)))

    if blocks := packed or separate:
        yield Fusion("SwiGLU", run, partial(_set_forward, blocks, forward))


def _set_forward(modules: list[nn.Module], forward: Callable[..., Any], enabled: bool) -> None:
    for module in modules:
        module.forward = MethodType(forward if enabled else type(module).forward, module)


def _get_width(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 leaves a sharded parameter empty


def _has_forward_of(module: nn.Module, original: type[nn.Module]) -> bool:
    codes = [getattr(owner.forward, "__code__", None) for owner in (type(module), original)]
    return len({code and (code.co_code, code.co_names, code.co_consts) for code in codes}) == 1


def _applies_llama_rope(module: nn.Module) -> bool:
    """Several architectures have a function of this name that interleaves, or takes other arguments."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code and "apply_rotary_pos_emb" in code.co_names and hasattr(module, "config"):
        source: Any = inspect.getmodule(type(module))
        query, key, cos, sin = torch.arange(96.0).sin().view(4, 1, 1, 3, 8)
        with suppress(Exception):
            outputs = (
                rotate(query, key, cos[0], sin[0]) for rotate in (source.apply_rotary_pos_emb, apply_rotary_pos_emb)
            )
            return torch.equal(*map(torch.stack, outputs))
    return False
