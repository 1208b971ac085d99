"""A model that is known to suit the recipe, and how DeepSpeed will hold it."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from largepref.config import Config
from largepref.config.deepspeed import DeepSpeedFile
from largepref.data.order import Order
from largepref.engine.engines import Settings, validate
from largepref.engine.ranks import Ranks
from largepref.errors import UserError
from largepref.files import digest
from largepref.model.architectures import obstacle_to_sharing
from largepref.model.decoder import cache_name
from largepref.model.files import ModelFiles
from largepref.model.load import skeleton
from largepref.model.lora import check_adapter


@dataclass(frozen=True)
class ModelSpec:
    files: ModelFiles
    deepspeed: Settings
    may_stay_gathered: bool = False  # its config leaves it to the run which parameters are released after use


def swap_folder(config: Config, rank: int) -> Path:
    """Where a rank offloads to, unless the DeepSpeed config names a place."""
    return config.cache / "nvme" / digest(Path(config.output or "").resolve(), rank)


def policy_spec(config: Config, files: ModelFiles, ranks: Ranks, order: Order) -> ModelSpec:
    deepspeed = DeepSpeedFile("deepspeed", config.deepspeed)
    deepspeed.check_training(config)
    deepspeed.check_counts(config, ranks.size, order.total_steps, order.warmup_steps)
    spec = _spec(config, files, deepspeed, ranks.rank, training=True)
    if spec.deepspeed["zero_optimization"]["stage"] == 2 and (ranks.size == 1 or ranks.device.type == "cpu"):
        spec.deepspeed["zero_optimization"].setdefault("reduce_scatter", False)  # there, it only adds copies
    return spec


def frozen_spec(config: Config, files: ModelFiles, rank: int, tokenizer: PreTrainedTokenizerBase) -> ModelSpec:
    deepspeed = DeepSpeedFile("reference.deepspeed", config.reference.deepspeed)
    deepspeed.check_precision(config)
    if deepspeed.get("zero_optimization.stage") not in (None, 0, 3):
        raise deepspeed.refuse("zero_optimization.stage", "an engine with no optimizer runs at stage 3 or 0")
    if files.name != config.model.name and (files.find("tokenizer.json") or files.find("tokenizer_config.json")):
        ours, theirs = tokenizer.get_vocab(), files.tokenizer()
        if any(ours.get(token) != index for token, index in theirs.get_vocab().items() if index < theirs.vocab_size):
            raise UserError(f"reference.model: {files.name} has another vocabulary than {config.model.name}")
    return _spec(config, files, deepspeed, rank, training=False)


def _spec(config: Config, files: ModelFiles, deepspeed: DeepSpeedFile, rank: int, *, training: bool) -> ModelSpec:
    hidden_size = getattr(files.config.get_text_config(), "hidden_size", 1024)
    settings = deepspeed.resolve(config, hidden_size, swap_folder(config, rank) / deepspeed.key, training=training)
    validate(settings, deepspeed.key)
    return ModelSpec(files, settings, deepspeed.get("zero_optimization.stage3_param_persistence_threshold") is None)


def check_movable(config: Config, policy: ModelSpec, reference: ModelSpec) -> None:
    zeros = [spec.deepspeed["zero_optimization"] for spec in (policy, reference)]
    shapes = [{name: p.shape for name, p in skeleton(spec.files).named_parameters()} for spec in (policy, reference)]
    if config.model.lora or policy.files.adapter or reference.files.adapter:
        raise UserError("reference.sync_every needs full-parameter training, not LoRA")
    if shapes[0] != shapes[1]:
        raise UserError("reference.sync_every needs a reference.model of the policy's own shape")
    if zeros[1].get("stage") != 3 or any(
        (zero.get("offload_param") or {}).get("device") == "nvme" or zero.get("zero_quantized_nontrainable_weights")
        for zero in zeros
    ):
        raise UserError(
            "reference.sync_every needs a ZeRO-3 reference, and weights that are neither on NVMe nor quantized"
        )


def check_model(files: ModelFiles, config: Config, highest_token: int) -> None:
    if config.model.layout == "shared" and (obstacle := obstacle_to_sharing(files.config)):
        raise UserError(f"model.layout=shared: {obstacle}; use model.layout=auto")
    if config.model.compile and (config.model.layout == "padded" or obstacle_to_sharing(files.config)):
        raise UserError(f"model.compile needs the shared layout, but {files.name} would run padded; remove it")
    if config.model.compile and not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise UserError(f"model.compile needs a C++ compiler, and {compiler} was not found; install it, or set CXX")
    size = files.config.get_text_config().vocab_size
    if highest_token >= size:
        raise UserError(f"{files.key}: {files.name} has {size} embeddings, but the tokenizer gives id {highest_token}")
    if (config.online or config.monitor.samples) and not cache_name(skeleton(files)):
        key = "online" if config.online else "monitor.samples"
        raise UserError(f"{key}: cannot sample from {files.config.model_type} models, which have no attention cache")
    files.weights()
    if files.adapter or config.model.lora:
        check_adapter(files, config.model.lora if files.key == "model.name" else None)
