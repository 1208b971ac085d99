"""Check the CUDA path on one GPU, on random weights, with no network.

    python tools/gpu_check.py

It compares the fused kernels with each model's own forward and backward pass, trains a tiny model under each DeepSpeed
config, layout and reference mode, resumes it, samples from it, and trains in too little memory. `--rehearse` runs what
it can of that on a CPU: that tests this script, and says nothing about CUDA. tools/gpu_compare.sh does the timing.
"""

import argparse
import json
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import synthetic
import torch
from benchmarking.processes import logged_steps
from transformers import AutoConfig, AutoModelForCausalLM

import largepref
from largepref.engine.products import fast_products
from largepref.errors import Stopped
from largepref.micro_batch_plans import USABLE_MEMORY_FRACTION
from largepref.model.probe import choose_kernels, choose_path
from largepref.model.scorer import Scorer
from largepref.records import Example, MicroBatchPlan

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {"head_dim": 128},
    "phi3": {"hidden_size": 384, "sliding_window": 90, "pad_token_id": 0},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 256, "sliding_window": 20},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 2},
}


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def check_architecture(kind: str, device: str) -> str:
    """The fused path in bf16, with a layer recomputed, is as near to the model's own fp32 as its own bf16 is."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**synthetic.SHAPES["tiny"] | ARCHITECTURES[kind] | {"model_type": kind})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").bfloat16().to(device)
    tokens = np.random.default_rng(0).integers(1000, size=(4, 2, 270), dtype=np.int32)
    examples = [Example(0, np.append(tokens[0, 0], own[:30]), (own[30:], other[:9])) for own, other in tokens]

    def compute_gradient(scorer: Scorer) -> torch.Tensor:
        parts = torch.autograd.grad(scorer(examples).logps.sum(), list(scorer.model.parameters()))
        return torch.nn.utils.parameters_to_vector(part.contiguous() for part in parts).float()

    expected = compute_gradient(Scorer(deepcopy(model).float(), torch.device(device)))
    scorer = Scorer(model, torch.device(device))
    with fast_products(scorer.device, in_bf16=True):
        own_error = (compute_gradient(scorer) - expected).norm() / expected.norm()
        scorer.apply_plan(MicroBatchPlan(1, 1, 2, keeps_attention=True, keeps_logits=True))
        require((path := choose_path(scorer, scorer, "auto", bool)) == "shared", path)
        kernels = choose_kernels(scorer, scorer, bool) if device == "cuda" else "no kernel"
        require("plain" not in kernels, kernels)
        error = (compute_gradient(scorer) - expected).norm() / expected.norm()
    report = f"{kernels}; relative error of the gradient {error:.2g}, and of the model's own in bf16 {own_error:.2g}"
    require(bool(error < 1.5 * own_error), report)
    return report


class Curves:
    """Tiny runs, each compared with the first."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.runs = folder, 0
        self.expected: list[float] = []
        self.recipe = {
            "model.name": synthetic.write_model(folder / "tiny", "tiny"),
            "data.train": synthetic.write_pairs(folder / "short.jsonl", 14, "short", "tiny"),
            "optim": {"lr": 1e-3, "warmup": 0},
            "train": {"batch_size": 4, "epochs": 2, "token_budget": 80},
            "checkpoint.every": 3,
        }

    def train(self, changes: dict[str, Any], *, resume: bool = False) -> list[float]:
        self.runs += 1
        output = self.folder / f"run-{self.runs}"
        config = largepref.load_config(
            self.recipe, changes, {"output": output, "cache_dir": output.with_suffix(".cache")}
        )
        if resume:

            def stop() -> bool:
                return (output / "checkpoints/step-3").exists()

            with patch("largepref.trainer.stop_requests", return_value=nullcontext(stop)), suppress(Stopped):
                largepref.train(config)
            require(not (output / "model").exists(), "the run did not stop")
        largepref.train(config)
        return [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]

    def check(self, changes: dict[str, Any], *, resume: bool = False, compare: bool = True) -> str:
        losses = self.train(changes, resume=resume)
        self.expected = self.expected or losses
        gap = max(abs(a - b) for a, b in zip(losses, self.expected, strict=True)) if compare else 0
        require(abs(losses[0] - math.log(2)) < 2e-3, f"the first loss is {losses[0]}, not ln 2")
        require(losses[-1] < losses[0] and gap < 0.03, f"the losses are {losses}, not {self.expected}")
        return (
            f"first loss off ln 2 by {abs(losses[0] - math.log(2)):.1g}" + f", curve off fp32's by {gap:.1g}" * compare
        )


def even_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def check_online(curves: Curves, loss: str, gather: bool) -> str:
    """With a rate of 0, the second step compares the log-probs of training with those of sampling."""
    online = {"reward": f"{__file__}:even_ids", "samples": 4, "max_new_tokens": 12, "updates": 2, "gather": gather}
    settings = {"online": online, "loss.type": loss, "optim.lr": 0, "train.max_steps": 2, "monitor.samples": 1}
    last = logged_steps(largepref.load_config(curves.recipe, settings).model_dump(mode="json"))[-1]
    require(abs(last["online/kl"]) < 0.1 and last["online/clipped"] == 0 and last["grad_norm"] > 0, str(last))
    return f"an answer's log-prob in sampling and in training differ by {abs(last['online/kl']):.1g}"


def check_exact_resume(curves: Curves) -> str:
    changes: dict[str, Any] = {"data.train": synthetic.write_pairs(curves.folder / "chat.jsonl", 28, "chat", "tiny")}
    changes |= {"train.batch_size": 8, "train.token_budget": None}
    unbroken, resumed = (curves.train(changes, resume=resume) for resume in (False, True))
    require(unbroken == resumed, f"the losses are {resumed}, not {unbroken}")
    return "the losses are equal, bit for bit"


def check_little_memory(curves: Curves) -> str:
    """Another tensor takes all of the GPU but 5 GiB beyond the run's margin."""
    model = synthetic.write_model(curves.folder / "wide", "wide")
    data = synthetic.write_pairs(curves.folder / "instruct.jsonl", 64, "instruct", "wide")
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(
        int(free - (1 - USABLE_MEMORY_FRACTION) * total - 5 * 2**30), dtype=torch.uint8, device="cuda"
    )
    curves.train({"model.name": model, "data.train": data, "train.batch_size": 64, "train.token_budget": None})
    calibration = json.loads((curves.folder / f"run-{curves.runs}/calibration.json").read_text())
    used = (torch.cuda.max_memory_allocated() - ballast.nbytes) / 2**30
    require(used < 5, f"training took {used:.1f} GiB")
    return f"training took {used:.1f} GiB, in micro-batches of {MicroBatchPlan(**calibration['plan'])}"


def checks(folder: Path, rehearse: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    curves = Curves(folder)
    for kind in ARCHITECTURES:
        yield kind, partial(check_architecture, kind, "cpu" if rehearse else "cuda")
    yield "fp32, padded", partial(curves.check, {"model.precision": "fp32", "model.layout": "padded"})
    yield "zero3, resumed", partial(curves.check, {"model.layout": "shared"}, resume=True)
    yield "zero3, padded, live reference", partial(curves.check, {"model.layout": "padded", "reference.mode": "live"})
    yield "zero3_offload, resumed", partial(curves.check, {"deepspeed": "zero3_offload"}, resume=True)
    yield "zero2, resumed", partial(curves.check, {"deepspeed": "zero2"}, resume=True)
    yield "activation_checkpointing=true", partial(curves.check, {"model.activation_checkpointing": True})
    yield "LoRA, live reference", partial(curves.check, {"model.lora.rank": 8, "reference.mode": "live"}, compare=False)
    yield "dapo, sampling from a copy", partial(check_online, curves, "dapo", gather=True)
    yield "clipped_dpo, sampling from shards", partial(check_online, curves, "clipped_dpo", gather=False)
    yield "exact resume", partial(check_exact_resume, curves)
    if not rehearse:
        yield "plain kernels", partial(curves.check, {"model.fused_kernels": False})
        yield "compiled, live reference", partial(curves.check, {"model.compile": True, "reference.mode": "live"})
        yield "little memory", partial(check_little_memory, curves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="run the checks named by any of these")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("no CUDA device was found")
    print(f"{'a CPU rehearsal' if args.rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}")
    began, passed, failed = time.monotonic(), 0, 0
    with TemporaryDirectory() as folder:
        for name, check in checks(Path(folder), args.rehearse):
            if not any(word in name for word in args.only):
                continue
            try:
                print(f"ok      {name}: {check()}", flush=True)
                passed += 1
            except Exception:  # one run should show every fault
                print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
                failed += 1
    print(f"{passed} passed, {failed} failed in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failed or not passed))


if __name__ == "__main__":
    main()
