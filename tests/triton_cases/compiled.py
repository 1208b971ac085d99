"""Run by test_kernels.py. Each launch is compiled for a GPU with the arguments that the product passes, and not run."""

import pytest
import torch
import triton
from faults import allow_triton_on_cpu
from tiny import make_model
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from largepref.model.fusions import list_fusions
from largepref.model.scorer import Scorer

SMALLEST_SHARED_MEMORY = 99 * 1024  # of the GPUs that have bf16


@pytest.mark.parametrize(
    ("capability", "kind", "shape"),
    [(90, "llama", {"head_dim": 128}), (89, "llama", {"head_dim": 128}), (89, "gemma2", {"head_dim": 256})],
)
def test_kernels_compile(monkeypatch, capability, kind, shape):
    allow_triton_on_cpu()
    compiled = []

    def compile_launch(kernel, *args, grid, warmup, num_warps=4, num_stages=3, enable_fp_fusion=True, **kwargs):
        values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        constants = {parameter.name: values[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
        signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if torch.is_tensor(values[name])}
        options = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": enable_fp_fusion}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    monkeypatch.setattr(JITFunction, "run", compile_launch)
    scorer = Scorer(make_model(kind, **shape), torch.device("cpu"))
    scorer.use("shared", chunked=True)
    for fusion in list_fusions(scorer):
        fusion.run(True, lambda *size: torch.zeros(size, dtype=torch.bfloat16, requires_grad=True))[-1].sum().backward()
    assert len({kernel.name for kernel in compiled}) == (10 if kind == "llama" else 6)
    assert max(kernel.metadata.shared for kernel in compiled) <= SMALLEST_SHARED_MEMORY
