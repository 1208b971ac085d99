"""What a benchmark sends to a trainer's process, and gets back. ms-swift's environment has no largepref to import."""

import json
import os
import re
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

RESULT_PREFIX = "RESULT "
LEARNING_RATE = 5e-7
ON_GPU = torch.cuda.device_count() > 0
Pair = list[list[int]]  # the token ids of the prompt, the chosen response and the rejected one


@dataclass(frozen=True)
class Request:
    """Train for two epochs on each data set, with the reference pass in every step. The second epoch is timed."""

    model: str
    precision: str
    files: list[str]
    steps: dict[str, list[list[Pair]]]  # by data set; a step has the pairs of all ranks
    world_size: int = 1  # over 1, the process is rank 0 of a fake process group
    micro_batch_sizes: dict[str, list[int]] = field(default_factory=dict)  # by data set: those that a peer tries
    overrides: list[str] = field(default_factory=list)  # largepref's
    profile: bool = False


@dataclass(frozen=True)
class Result:
    data: str
    pairs_per_second: float  # of one rank
    peak_memory_gib: float
    losses: list[float]
    flops_per_second: float = 0
    micro_batch_size: int = 0  # a peer's, in pairs
    checkpointing: bool = False  # a peer's


def read_request() -> Request:
    """It arrives only when the device is free, so a process does its imports ahead of its turn."""
    request = Request(**json.loads(sys.stdin.readline()))
    if request.world_size > 1:
        join_fake_group(request.world_size)
    return request


def join_fake_group(world_size: int) -> None:
    """Shard sizes and kernels are real. An all-gather repeats this rank's shard, and nothing is sent."""
    import deepspeed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend="fake")


def read_clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def reset_peak_memory() -> None:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def report(request: Request, data: str, seconds: float, losses: list[float], **details: Any) -> None:
    if ON_GPU:
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    pair_count = sum(map(len, request.steps[data])) / request.world_size
    result = Result(data, pair_count / seconds, peak_bytes / 2**30, losses, **details)
    print(f"\n{RESULT_PREFIX}{json.dumps(asdict(result))}", flush=True)
