"""Align large language models from preferences, on DeepSpeed ZeRO-3."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from largepref import stopping  # noqa: F401  # it records the launcher's processes before the slow import of torch
from largepref.config import Config, load_config
from largepref.errors import RunError, UserError

# Lazy, so that a mistake in the settings does not wait for torch.
lazy from largepref.evaluation import evaluate as run_evaluation
lazy from largepref.trainer import train as run_training

__all__ = ["Config", "RunError", "UserError", "evaluate", "load_config", "train"]

# torch reads this at its first allocation. Without huge pages, a large tensor on the host costs a fault every 4 KiB.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# Triton warns while this is unset, as its default is about to change, and with it the kernels' rounding.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
# Micro-batches differ in size, which would fragment the CUDA allocator's fixed segments.
if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def train(config: Config | Mapping[str, Any] | str | Path) -> Path:
    """Train from settings, given as a `Config`, a nested mapping or a recipe's path. Returns the model's folder."""
    config = config if isinstance(config, Config) else load_config(config)
    config.require_for_training()
    return run_training(config)


def evaluate(config: Config | Mapping[str, Any] | str | Path) -> dict[str, Any]:
    """Score `data.eval`, or else `data.train`. Returns what `largepref evaluate --json` prints."""
    config = config if isinstance(config, Config) else load_config(config)
    config.require_data()
    return run_evaluation(config)
