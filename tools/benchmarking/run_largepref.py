"""largepref's own training loop, with default settings and a live reference."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from flops import forward_flops

import largepref
import largepref.trainer
from benchmarking.protocol import LEARNING_RATE, Pair, Request, read_clock, read_request, report, reset_peak_memory
from largepref.job import Job
from largepref.metrics.log import read_log
from largepref.model.shape import shape_of
from largepref.records import Example
from largepref.source import FixedSource

PROFILED_KERNELS = 32


class Finished(Exception):
    """Leaves the run before its last checkpoint and its export, which are not timed."""


def make_examples(pairs: list[Pair]) -> list[Example]:
    arrays = [[np.array(ids, np.int32) for ids in pair] for pair in pairs]
    return [Example(index, prompt, tuple(responses)) for index, (prompt, *responses) in enumerate(arrays)]


def feed_steps(request: Request, job: Job) -> Iterator[list[Example]]:
    """The loop asks for a step when it has finished the one before."""
    shape = shape_of(job.policy.files)
    for data, pairs in request.steps.items():
        steps = list(map(make_examples, pairs))
        reset_peak_memory()
        yield from steps
        start_time = read_clock()
        yield from steps
        seconds = read_clock() - start_time
        losses = [record["loss"] for record in read_log(Path(str(job.config.output)))][-2 * len(steps) :]
        if None in losses:
            raise RuntimeError(f"a step on {data} was skipped, so its time lacks the optimizer's")
        flops = sum(forward_flops(batch, shape) for step in steps for batch in job.micro_batches(step, "shared"))
        # The reference's forward pass, the policy's, and its backward pass, which is one product for a frozen weight.
        flops *= 3 if job.trains_adapter else 4
        report(request, data, seconds, losses, flops_per_second=flops / seconds)
        if request.profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                start_time = read_clock()
                yield steps[0]
                print(f"{data}: a step of {1000 * (read_clock() - start_time):.0f} ms")
            print_kernels(profiler)
    raise Finished


def print_kernels(profiler: torch.profiler.profile) -> None:
    milliseconds: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            milliseconds[event.name] += event.device_time / 1000
            counts[event.name] += 1
    print(f"{milliseconds.total():8.1f} ms {counts.total():6} in all")
    for name, total in milliseconds.most_common(PROFILED_KERNELS):
        print(f"{total:8.1f} ms {counts[name]:6} {name[:200]}")


def main() -> None:
    request = read_request()
    feed: Iterator[list[Example]] | None = None

    def get_examples(source: FixedSource, step: int) -> list[Example]:
        nonlocal feed
        feed = feed or feed_steps(request, source.steps.job)
        return next(feed)

    with TemporaryDirectory() as directory, patch.object(FixedSource, "examples", get_examples):
        settings = {
            "output": f"{directory}/run",
            "cache_dir": f"{directory}/cache",
            "model": {"name": request.model, "precision": request.precision},
            "data": {"train": request.files, "max_length": get_max_length(request)},
            "reference.mode": "live",
            "optim": {"lr": LEARNING_RATE, "schedule": "constant", "warmup": 0},
            "train": {"batch_size": max(len(steps[0]) for steps in request.steps.values()), "max_steps": 499},
        }
        with suppress(Finished):
            largepref.train(largepref.load_config(settings, overrides=request.overrides))
    os._exit(0)


def get_max_length(request: Request) -> int:
    pairs = (pair for steps in request.steps.values() for step in steps for pair in step)
    return max(len(prompt) + max(map(len, responses)) for prompt, *responses in pairs)


if __name__ == "__main__":
    main()
