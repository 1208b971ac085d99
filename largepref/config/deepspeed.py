"""Reconcile a DeepSpeed JSON file with the recipe. The recipe decides the numbers; the JSON, where tensors live."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from largepref.config.schema import Config
from largepref.errors import UserError

SHIPPED = Path(__file__).parents[1] / "ds_configs"
_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# They split a model or a sequence in ways that the trainer's ranks do not.
_UNSUPPORTED = (
    "tensor_parallel.autotp_size",
    "sequence_parallel_size",
    "pipeline.stages",
    "zero_optimization.mics_shard_size",
    "expert_parallel.autoep_size",
)


def get_offload_device(zero: dict[str, Any], key: str) -> str | None:
    """`cpu` or `nvme`, if the block `key` of `zero_optimization` offloads."""
    device = (zero.get(key) or {}).get("device")
    return None if device == "none" else device


class DeepSpeedFile:
    """A DeepSpeed config as the user wrote it. `key` is the setting that named it."""

    def __init__(self, key: str, name: str) -> None:
        self.key, self.name = key, name
        shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.json"))}
        try:
            content = json.loads(shipped.get(name, Path(name)).read_bytes())
        except OSError as error:
            names = ", ".join(shipped)
            raise UserError(f"{key}: cannot read {name} ({error.strerror}); give a file or one of {names}") from None
        except ValueError as error:
            raise UserError(f"{key}: {name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise UserError(f"{key}: {name} must hold a JSON object")
        if "bfloat16" in content:  # DeepSpeed's older spelling
            content["bf16"] = content.pop("bfloat16")
        self.content: dict[str, Any] = content

    def get(self, key: str) -> Any:
        """The value at a dotted key; None where it is absent or "auto"."""
        value: Any = self.content
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return None if value == "auto" else value

    def refuse(self, key: str, reason: str) -> UserError:
        return UserError(f"{self.key}: {key} is {json.dumps(self.get(key))} in {self.name}, but {reason}")

    def schedule(self) -> str | None:
        return _SCHEDULERS.get(str(self.get("scheduler.type")))

    def check_precision(self, config: Config) -> None:
        precision = config.model.precision
        wanted = {"bf16.enabled": precision == "bf16"} | dict.fromkeys(
            ("fp16.enabled", "amp.enabled", "torch_autocast.enabled"), False
        )
        for key, value in wanted.items():
            self._require(key, value, f"model.precision is {precision}")
        for key in _UNSUPPORTED:
            if self.get(key) not in (None, -1, 0, 1):
                raise self.refuse(key, "largepref shards with ZeRO only; remove it")

    def check_training(self, config: Config) -> None:
        """Refuse, by key, whatever would make the run differ from its recipe."""
        self.check_precision(config)
        for key, value, reason in _training_values(config):
            self._require(key, value, reason)
        if str(self.get("optimizer.type") or "adam").lower() not in ("adam", "adamw", "fusedadam", "cpuadam"):
            raise self.refuse("optimizer.type", "the optimizer is AdamW; remove the block")
        if self.get("scheduler.type") and self.schedule() != config.optim.schedule:
            raise self.refuse("scheduler.type", f"optim.schedule is {config.optim.schedule}; remove the block")

    def check_counts(self, config: Config, ranks: int, total_steps: int, warmup_steps: int) -> None:
        """The checks that must wait for the data and the launcher."""
        self._require("scheduler.params.total_num_steps", total_steps, f"the run has {total_steps} steps")
        self._require("scheduler.params.warmup_num_steps", warmup_steps, f"optim.warmup gives {warmup_steps} steps")
        _, micro, accumulation = map(self.get, _BATCH_KEYS)
        if isinstance(micro, int) and isinstance(accumulation, int):
            size = config.train.batch_size
            reason = f"train.batch_size is {size}, not {micro} x {accumulation} x {ranks} rank(s)"
            self._require("gradient_accumulation_steps", size / (micro * ranks or 1), reason)

    def _require(self, key: str, wanted: Any, reason: str) -> None:
        found = self.get(key)
        close = isinstance(found, float) and isinstance(wanted, float) and math.isclose(found, wanted)
        if found is not None and found != wanted and not close:
            raise self.refuse(key, f'{reason}. Make them agree, or write "auto".')

    def resolve(self, config: Config, hidden_size: int, nvme_path: Path, *, training: bool) -> dict[str, Any]:
        """The config that DeepSpeed is given."""
        resolved = _without_auto(self.content)
        for key in (*_BATCH_KEYS, "optimizer", "scheduler", "fp16", "tensorboard"):
            resolved.pop(key, None)
        zero = resolved.setdefault("zero_optimization", {})
        if not isinstance(zero, dict):
            raise self.refuse("zero_optimization", "it must be an object")
        if self.content.get("zero_optimization", {}).get("stage") == "auto":
            zero["stage"] = 3
        if training and zero.get("stage", 0) in (0, 1):
            zero["stage"] = 2  # the same update in less memory, and the lowest stage that always sums it in fp32
        # A layer holds about 12 x hidden_size² parameters. Buckets of a layer's size keep the collectives few.
        layer = min(12 * hidden_size**2, 200_000_000)
        zero.setdefault("reduce_bucket_size", layer)
        zero.setdefault("stage3_prefetch_bucket_size", layer)
        zero.setdefault("sub_group_size", min(4 * layer, 100_000_000))  # under NVMe offload, what is in memory at once
        zero.setdefault("stage3_param_persistence_threshold", 10 * hidden_size)
        zero.setdefault("memory_efficient_linear", False)  # it patches the whole process; `TrainingEngine` scopes it
        if zero.get("stage") == 3:
            zero.setdefault("contiguous_gradients", False)  # `Zero3Optimizer` makes the one copy that is needed
        for offload in (zero.get("offload_param"), zero.get("offload_optimizer")):
            if isinstance(offload, dict) and offload.get("device") == "nvme":
                offload.setdefault("nvme_path", str(nvme_path))
        resolved |= {
            "bf16": {
                **resolved.get("bf16", {}),
                "enabled": config.model.precision == "bf16",
                "check_grad_overflow": True,
            },
            "timers": {"throughput": {"enabled": False}},  # it waits for the device at every forward pass
            "train_micro_batch_size_per_gpu": 1,  # nominal: the trainer does the batching
        }
        if not training:
            zero.pop("offload_optimizer", None)
            return resolved
        return resolved | {
            "managed_gradient_accumulation": False,
            "gradient_clipping": config.optim.clip,
            "data_types": {**resolved.get("data_types", {}), "grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_force_ds_cpu_optimizer": False,
        }


def _training_values(config: Config) -> Iterator[tuple[str, Any, str]]:
    optim = config.optim
    for key, setting, value in (
        ("train_batch_size", "train.batch_size", config.train.batch_size),
        ("gradient_clipping", "optim.clip", optim.clip),
        ("optimizer.params.lr", "optim.lr", optim.lr),
        ("optimizer.params.betas", "optim.betas", list(optim.betas)),
        ("optimizer.params.eps", "optim.eps", optim.eps),
        ("optimizer.params.weight_decay", "optim.weight_decay", optim.weight_decay),
        ("scheduler.params.warmup_max_lr", "optim.lr", optim.lr),
    ):
        yield key, value, f"{setting} is {value}"
    yield "scheduler.params.warmup_min_lr", 0, "the warm-up starts from 0"
    if optim.weight_decay:
        yield "optimizer.params.adam_w_mode", True, "the optimizer is AdamW"
    yield "zero_optimization.compute_grad_norm", True, "the norm is logged and clipped"
    for key in ("data_types.grad_accum_dtype", "communication_data_type"):
        yield key, "fp32", "gradients are summed in fp32"
    yield "zero_optimization.zero_quantized_gradients", False, "gradients are summed in fp32"
    yield "zero_optimization.offload_optimizer.ratio", 1.0, "torch's AdamW cannot offload a part of its state"
    for key in ("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"):
        yield key, False, "master weights and optimizer state are fp32"


def _without_auto(block: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in block.items() if v != "auto"}
