"""Private interfaces that would fail in silence if they moved. docs/architecture.md lists the tests of the others."""

import deepspeed
import pytest
import torch
from jobs import run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy
from transformers import RwkvConfig

from largepref.engine.zero3 import Zero3Optimizer
from largepref.kernels import fused_attention  # noqa: F401  # registers its operator
from largepref.model.layers import _keep_attention


def test_deepspeeds_switches_are_there():
    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    assert "_WORLD_GROUP" in deepspeed.utils.groups._clone_world_group.__code__.co_names


def test_each_override_of_zero3_replaces_a_method():
    overrides = [name for name, value in vars(Zero3Optimizer).items() if callable(value) and name[:2] != "__"]
    assert len(overrides) == 3
    assert all(hasattr(Zero3Optimizer.__base__, name) for name in overrides)


def test_torchs_switches_are_there():
    assert callable(TorchDispatchMode.ignore_compile_internals)


def test_rwkv_still_rescales_by_that_name():
    assert RwkvConfig().rescale_every > 0


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn", "fused"])
def test_each_gpu_kernels_output_is_kept(kernel):
    sdpa = f"_scaled_dot_product_{kernel}_attention"
    operator = torch.ops.largepref.fused_attention if kernel == "fused" else getattr(torch.ops.aten, sdpa)
    assert _keep_attention(None, operator.default) == CheckpointPolicy.MUST_SAVE


@pytest.mark.parametrize("changes", [{}, {"model.lora.rank": 2, "reference.mode": "live"}, {"loss.type": "kto"}])
def test_zero3_keeps_prefetching_around_passes_with_no_backward(recipe, changes):
    job = run(recipe | changes | {"data.eval_split": 0.2, "train.eval_every": 2}, 2, fault=["require_prefetching"])
    assert len(job.metrics) == 6
