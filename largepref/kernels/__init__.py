"""Tensor operators: each in plain torch, and as a fused Triton kernel."""
