"""Count what one GPU would do in a step, with no GPU: real ZeRO-3 as rank 0 of a fake process group, on meta tensors.

    python tools/trace_step.py llama-8b --ranks 8 --tokens 8192 [--recomputed-layers N]

The step is one micro-batch of pairs with a prompt of 200 tokens and responses of 400, with no reference. A Triton
kernel is not run, and counts as one pass over each of its tensors. Attention's own arithmetic is left out.
"""

import argparse
import os
import weakref
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

os.environ["DS_ACCELERATOR"] = "cpu"

import numpy as np
import synthetic
import torch
from benchmarking.protocol import join_fake_group
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.nvidia.driver import CudaDriver

from largepref import Config, load_config
from largepref.config.deepspeed import DeepSpeedFile
from largepref.engine.engines import TrainingEngine
from largepref.footprint import GIB, Footprint
from largepref.model import head
from largepref.model.fusions import list_fusions
from largepref.model.scorer import Scorer
from largepref.records import Example, MicroBatchPlan

META = torch.device("meta")
PROMPT_TOKENS, RESPONSE_TOKENS = 200, 400


def list_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.live_bytes: dict[int, int] = {}  # by storage
        self.total_bytes = 0
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name()
        if name == "aten::_local_scalar_dense" and args[0].is_meta:
            self.counts["host synchronizations"] += 1
            return 1.0 if args[0].is_floating_point() else 0
        result = func(*args, **(kwargs or {}))
        inputs, outputs = list_tensors(args), list_tensors(result)
        for tensor in outputs:
            self._track(tensor.untyped_storage())
        if name.startswith("c10d::") and inputs:
            self.counts["bytes in collectives"] += max(tensor.nbytes for tensor in inputs)
        elif func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.counts["FLOPs in matrix products"] += 2 * inputs[-2].numel() * inputs[-1].shape[1]
            self.counts["kernels"] += 1
        elif outputs and not func.is_view and not any(word in name for word in ("empty", "_unsafe_view", "detach")):
            is_gather = any(word in name for word in ("index_select", "embedding", "gather")) and "backward" not in name
            self.count_kernel((outputs if is_gather else inputs[1:] if "copy_" in name else inputs) + outputs)
        return result

    def count_kernel(self, tensors: list[Tensor]) -> None:
        self.counts["kernels"] += 1
        self.counts["bytes in other kernels"] += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)

    def _track(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.live_bytes:
            self.live_bytes[id(storage)] = storage.nbytes()
            self.total_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.total_bytes)
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self.total_bytes -= self.live_bytes.pop(key)


def imitate_gpu(stack: ExitStack, tracer: Tracer) -> None:
    """Make DeepSpeed and the kernels take meta tensors for CUDA's."""

    def allocate_moments(adam: torch.optim.Optimizer) -> None:
        for weights in (weights for group in adam.param_groups for weights in group["params"]):
            adam.state[weights] = adam.state[weights] or {
                name: torch.empty_like(weights) for name in ("mean", "square")
            }
            tracer.count_kernel([weights.grad, *2 * [weights, *adam.state[weights].values()]])

    stack.enter_context(patch.object(CudaDriver, "is_active", return_value=True))
    replacements = {
        "torch.optim.AdamW.step": allocate_moments,
        "torch.cuda.device": nullcontext,
        "torch.distributed.barrier": lambda *args, **kwargs: None,
        "triton.runtime.jit.JITFunction.run": lambda *args, **kwargs: tracer.count_kernel(list_tensors(args)),
        "deepspeed.ops.triton_ops.fused_rms_norm.assert_supported": lambda *args: None,
        "deepspeed.ops.triton_ops.fused_rotary_pos_emb.assert_supported": lambda *args: None,
        "deepspeed.runtime.zero.linear._get_autocast_device_type": lambda tensor: "cpu",
        "deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks": lambda values: None,
    }
    for target, replacement in replacements.items():
        stack.enter_context(patch(target, replacement))
    stack.enter_context(patch.dict(head.CHUNK_LOGITS, meta=head.CHUNK_LOGITS["cuda"]))
    vars(get_accelerator()).update(
        device_name=lambda *args: "meta",
        current_device_name=lambda: "meta",
        on_accelerator=lambda tensor: tensor.is_meta,
        available_memory=lambda *args: 1 << 50,
    )


def trace_step(config: Config, world_size: int, plan: MicroBatchPlan) -> Tracer:
    """The third step's counts, as ZeRO-3 prefetches only once it has recorded a pass."""
    model_config = AutoConfig.from_pretrained(config.model.name)
    settings = DeepSpeedFile("deepspeed", "zero3").resolve(config, model_config.hidden_size, Path(), training=True)
    ranks: Any = SimpleNamespace(device=META, size=world_size, rank=0)
    pair_tokens = PROMPT_TOKENS + 2 * RESPONSE_TOKENS
    rows = np.random.default_rng(0).integers(1000, size=(plan.token_budget // pair_tokens, pair_tokens), dtype=np.int32)
    examples = [Example(0, row[:PROMPT_TOKENS], tuple(row[PROMPT_TOKENS:].reshape(2, -1))) for row in rows]
    join_fake_group(world_size)
    with ExitStack() as stack:
        tracer = Tracer()
        imitate_gpu(stack, tracer)
        with META:
            scorer = Scorer(AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16), META)
        scorer.use("shared", chunked=True)
        scorer.apply_plan(plan)
        for fusion in list_fusions(scorer):
            fusion.set_enabled(True)
        stack.enter_context(tracer)
        engine = TrainingEngine(scorer, scorer.separate_layers(), settings, ranks, config.optim)
        for _ in range(3):
            tracer.counts.clear()
            tracer.peak_bytes = 0
            engine.backward(engine(examples).logps.sum())
            engine.step(config.optim.lr)
    return tracer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=synthetic.SHAPES)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=16000, help="in the micro-batch; a pair has 1,000")
    parser.add_argument("--recomputed-layers", type=int, help="default: as many as `largepref plan` expects on 80 GiB")
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        AutoConfig.for_model(**synthetic.SHAPES[args.shape]).save_pretrained(directory)
        config = load_config(
            {
                "model.name": directory,
                "data.max_length": 500,
                "train": {"token_budget": args.tokens, "batch_size": 1 << 20},
            }
        )
        footprint = Footprint(config, "cuda", args.ranks)
        plan = footprint.choose_plan("zero3", 80 * GIB)
        if args.recomputed_layers is not None:
            plan = MicroBatchPlan(args.tokens, args.recomputed_layers, plan.layer_count, True, True)
        estimate = footprint.table("zero3", plan, 80 * GIB)["device"]
        tracer = trace_step(config, args.ranks, plan)
    print(f"{args.shape} on {args.ranks} rank(s), in micro-batches of {plan}")
    for name, count in sorted(tracer.counts.items()):
        print(f"  {name:<28}{count:.4g}")
    print(f"  {'peak GiB, traced':<28}{tracer.peak_bytes / GIB:.1f}")
    print(f"  {'peak GiB, estimated':<28}{(estimate.total() - estimate['runtime']) / GIB:.1f}")


if __name__ == "__main__":
    main()
