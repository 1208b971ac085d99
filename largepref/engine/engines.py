"""A module under DeepSpeed: for inference, or for training."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.utils import set_z3_leaf_module
from pydantic import ValidationError
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from largepref.config.deepspeed import get_offload_device
from largepref.config.schema import OptimConfig
from largepref.engine.products import fast_products
from largepref.engine.ranks import Ranks
from largepref.engine.zero3 import Zero3Optimizer
from largepref.errors import UserError, first_line
from largepref.patching import call_with_patch

Settings = dict[str, Any]


def validate(settings: Settings, key: str) -> None:
    """Have DeepSpeed read its config now, so that a mistake shows before any weights load."""
    try:
        DeepSpeedConfig(settings)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise UserError(f"{key}: DeepSpeed refuses {problems}") from error
    except Exception as error:  # DeepSpeed checks with assertions and several error types
        raise UserError(f"{key}: DeepSpeed refuses the config: {first_line(error)}") from error


@contextmanager
def sharded_loading(settings: Settings) -> Iterator[None]:
    """Under ZeRO-3, `from_pretrained` shards each weight as it loads it: inside this block, and nowhere else."""
    switch = HfDeepSpeedConfig(settings)  # transformers holds only a weak reference to it
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del switch


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def shard_of(parameter: Tensor) -> Tensor | None:
    """This rank's, under ZeRO-3."""
    return getattr(parameter, "ds_tensor", None)


class Engine:
    """Runs a module whose weights may be sharded and offloaded. Every rank must call it equally often."""

    def __init__(
        self,
        module: nn.Module,
        units: Sequence[nn.Module],
        settings: Settings,
        ranks: Ranks,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        """Each of `units` is gathered whole. That takes fewer collectives, and cannot hang on an unused expert."""
        for unit in units:
            set_z3_leaf_module(unit, True)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(ranks.device)
        self.module, self.ranks = module, ranks
        self.deepspeed = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]
        self.shards_weights = settings["zero_optimization"].get("stage") == 3

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        with fast_products(self.ranks.device, self.deepspeed.bfloat16_enabled()):
            return self.deepspeed(*inputs, **named)

    def release(self) -> None:
        """Drop what ZeRO-3 keeps gathered. After a pass with no backward, some of it is still on its way."""
        if self.shards_weights:
            self.deepspeed.optimizer.empty_partition_cache()  # the engine's own would also collect garbage

    def gathered(self, tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        """The whole of a parameter or buffer. It is not to be written to."""
        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().to(device, dtype, copy=shard_of(tensor) is not None)

    def close(self) -> None:
        """Give the memory back. DeepSpeed's hooks and globals would keep the weights alive."""
        self.deepspeed.destroy()
        for parameter in self.module.parameters():
            parameter.data = parameter.new_empty(0)
            vars(parameter).clear()
        del self.deepspeed, self.module
        gc.collect()
        get_accelerator().empty_cache()
        if self.ranks.device.type == "cuda":
            torch.accelerator.empty_host_cache()  # offloaded weights were pinned


class TrainingEngine(Engine):
    def __init__(
        self, module: nn.Module, units: Sequence[nn.Module], settings: Settings, ranks: Ranks, optim: OptimConfig
    ) -> None:
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if len(full_shape(p)) > 1], "weight_decay": optim.weight_decay},
            {"params": [p for p in trained if len(full_shape(p)) <= 1], "weight_decay": 0.0},
        ]
        # torch's fused AdamW runs on a GPU or, under offload, on the CPU. DeepSpeed's own would have to be compiled.
        self.adam = torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, fused=True)
        super().__init__(module, units, settings, ranks, self.adam)
        self.trained_count = sum(full_shape(parameter).numel() for parameter in trained)
        zero = settings["zero_optimization"]
        self.optimizer_device = get_offload_device(zero, "offload_optimizer") or ranks.device.type
        self.gathers_weights = self.shards_weights and bool(ranks.size > 1 or get_offload_device(zero, "offload_param"))
        if type(self.deepspeed.optimizer) is DeepSpeedZeroOptimizer_Stage3:
            self.deepspeed.optimizer.__class__ = Zero3Optimizer

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self.gathers_weights and torch.is_grad_enabled():
            # torch's linear would keep each gathered weight alive until the backward pass.
            return call_with_patch(nn.functional, "linear", zero3_linear_wrap, super().__call__, *inputs, **named)
        return super().__call__(*inputs, **named)

    def count_moment_bytes(self) -> int:
        """What AdamW will allocate on this rank's device at its first step."""
        return 8 * self.trained_count // self.ranks.size if self.optimizer_device == self.ranks.device.type else 0

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum of this over all calls on all ranks."""
        # DeepSpeed averages over ranks. The zero passes a non-finite loss on to the gradient, which skips the step.
        with fast_products(self.ranks.device, self.deepspeed.bfloat16_enabled()):
            self.deepspeed.backward(loss * (self.ranks.size + 0 * loss.detach()), scale_wrt_gas=False)

    def step(self, lr: float) -> float:
        """Update the weights. Returns the gradient's norm before clipping; NaN if it was not finite and went unused."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.deepspeed.step()
        return float(self.deepspeed.get_global_grad_norm()) if self.deepspeed.was_step_applied() else math.nan
