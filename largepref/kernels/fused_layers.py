"""DeepSpeed's Triton kernels for a decoder layer."""

from deepspeed.ops.triton_ops import is_triton_available
from deepspeed.ops.triton_ops.fused_rms_norm import fused_rms_norm
from deepspeed.ops.triton_ops.fused_rotary_pos_emb import fused_apply_rotary_pos_emb
from deepspeed.ops.triton_ops.swiglu_triton import swiglu, swiglu_packed

__all__ = ["fused_apply_rotary_pos_emb", "fused_rms_norm", "swiglu", "swiglu_packed"]

if not is_triton_available():  # `swiglu` would silently run plain torch
    raise ImportError("Triton is not installed, or finds no GPU")
