"""What TRL and ms-swift share, as both are built on transformers' `Trainer`."""

import gc
import os
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarking.protocol import ON_GPU, Request, read_clock, read_request, report, reset_peak_memory


class StepRecorder(TrainerCallback):
    def __init__(self) -> None:
        self.end_times: list[float] = []
        self.losses: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.end_times.append(read_clock())
        control.should_save = False

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs:
            self.losses.append(float(logs["loss"]))


def apply_liger_kernels(model: torch.nn.Module) -> None:
    if ON_GPU:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model, fused_linear_cross_entropy=False, cross_entropy=False)


def serve_request(train: Callable[[Request, str, int, bool, str, StepRecorder], None]) -> None:
    """Time `train` at each micro-batch size. Activation checkpointing is used only where nothing else fits."""
    request = read_request()
    for data, steps in request.steps.items():
        for checkpointing in (False, True):
            fitted = False
            for size in request.micro_batch_sizes[data]:
                gc.collect()
                torch.cuda.empty_cache()
                reset_peak_memory()
                recorder = StepRecorder()
                try:
                    with TemporaryDirectory() as directory:
                        train(request, data, size, checkpointing, directory, recorder)
                except torch.OutOfMemoryError:
                    break  # the sizes ascend
                fitted = True
                seconds = recorder.end_times[-1] - recorder.end_times[-1 - len(steps)]
                report(request, data, seconds, recorder.losses, micro_batch_size=size, checkpointing=checkpointing)
            if fitted:
                break
    os._exit(0)
