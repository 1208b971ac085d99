"""LoRA through peft. The adapter's layers are put into the model itself, which stays a transformers model."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
lazy from peft.functional import set_adapter

from largepref.config.schema import LoraConfig
from largepref.errors import UserError
from largepref.model.files import ModelFiles
from largepref.model.load import skeleton
from largepref.plugins import optional

_IN_LAYER = re.compile(r"\.\d+\.")
_TRAINED, _STARTING = "default", "starting"
# They train or change weights other than the two factors of a linear layer's update.
_UNSUPPORTED = ("use_dora", "modules_to_save", "target_parameters", "trainable_token_indices", "layer_replication")


def _peft() -> ModuleType:
    return optional("peft", "LoRA")


def check_adapter(files: ModelFiles, lora: LoraConfig | None) -> None:
    """Refuse, before weights load, an adapter that cannot be trained."""
    _peft()
    if adapter := files.adapter:
        unusual = [key for key in (*_UNSUPPORTED, "bias") if adapter.get(key) and adapter[key] != "none"]
        if adapter.get("peft_type") != "LORA" or unusual:
            feature = unusual[0] if unusual else adapter.get("peft_type")
            raise UserError(f"{files.key}: {files.name} uses {feature}, not plain LoRA; merge it into its model first")
        own = {"rank": adapter["r"], "alpha": adapter["lora_alpha"], "targets": adapter["target_modules"]}
        for key, value in lora.model_dump(exclude_unset=True, exclude_none=True).items() if lora else ():
            if value != own[key] and not (key == "targets" and set(value) == set(own[key])):
                raise UserError(f"model.lora.{key}={value}, but the adapter {files.name} has {own[key]}")
    elif lora:
        _targets(skeleton(files), lora)


def _linear_layers(model: PreTrainedModel) -> list[tuple[str, nn.Linear]]:
    modules = model.named_modules()
    return [
        (name, layer) for name, layer in modules if isinstance(layer, nn.Linear | Conv1D) and _IN_LAYER.search(name)
    ]


def _targets(model: PreTrainedModel, lora: LoraConfig) -> list[str]:
    linear = [name for name, _ in _linear_layers(model)]
    short = sorted({name.rpartition(".")[2] for name in linear})
    for target in lora.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise UserError(f"model.lora.targets: the decoder layers have no {target}, only {', '.join(short)}")
    return lora.targets or short


def adapter_size(model: PreTrainedModel, rank: int, targets: Sequence[str] | None) -> int:
    """The parameters that an adapter adds to the model."""
    endings = tuple(f".{target}" for target in targets) if targets else ""
    return sum(rank * sum(layer.weight.shape) for name, layer in _linear_layers(model) if name.endswith(endings))


def add_adapter(model: PreTrainedModel, lora: LoraConfig, seed: int) -> None:
    config = _peft().LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=_targets(model, lora),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)  # the same adapter on every rank, however many there are
    _inject(model, config, _TRAINED)


def load_adapter(model: PreTrainedModel, files: ModelFiles, dtype: torch.dtype) -> None:
    config = _peft().LoraConfig.from_pretrained(files.name)
    config.inference_mode, config.init_lora_weights = False, True
    _inject(model, config, _TRAINED)
    saved = load_file(files.weights()[0])
    own = {saved_name(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if odd := sorted(own.keys() ^ saved.keys()) + [name for name in own if not _IN_LAYER.search(name)]:
        raise UserError(f"{files.key}: {files.name} is not plain LoRA on the decoder layers of its model: see {odd[0]}")
    for name, parameter in own.items():
        parameter.data = saved[name].to(parameter.device, dtype, copy=True)


def _inject(model: PreTrainedModel, config: Any, name: str) -> None:
    _peft().inject_adapter_in_model(config, model, name)
    model.enable_input_require_grads()  # ZeRO-3 reduces a layer's gradients when its input's gradient is ready


def add_empty_adapter(model: PreTrainedModel, like: PreTrainedModel) -> None:
    """Give a skeleton the trained adapter's layers, if there is one."""
    if config := getattr(like, "peft_config", {}).get(_TRAINED):
        _peft().inject_adapter_in_model(deepcopy(config), model, _TRAINED, low_cpu_mem_usage=True)


def saved_name(name: str) -> str:
    """A parameter's name in peft's files."""
    return "base_model.model." + name.replace(f".{_TRAINED}.", ".")


def save_adapter_config(model: PreTrainedModel, base: str, folder: Path) -> None:
    config = deepcopy(model.peft_config[_TRAINED])
    config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
    config.inference_mode = True
    config.save_pretrained(str(folder))


def copy_starting_adapter(model: PreTrainedModel) -> None:
    """Keep a frozen copy of the adapter, for `starting_adapter`."""
    with warnings.catch_warnings(action="ignore"):  # that the model will have two adapters
        _inject(model, deepcopy(model.peft_config[_TRAINED]), _STARTING)
    for name, parameter in model.named_parameters():
        if f".{_STARTING}." in name:
            parameter.data.copy_(model.get_parameter(name.replace(f".{_STARTING}.", f".{_TRAINED}.")))
    _activate(model, _TRAINED)


@contextmanager
def starting_adapter(model: PreTrainedModel) -> Iterator[None]:
    _activate(model, _STARTING)
    try:
        yield
    finally:
        _activate(model, _TRAINED)


def _activate(model: PreTrainedModel, name: str) -> None:
    set_adapter(model, name, inference_mode=name == _STARTING)


def base_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The state of a model with an adapter, less the adapter and tied copies, under the names that it had without."""
    state = {name.replace(".base_layer.", "."): tensor for name, tensor in model.state_dict().items()}
    return {name: t for name, t in state.items() if ".lora_" not in name and name not in model.all_tied_weights_keys}


def merged(model: PreTrainedModel, name: str, tensor: Tensor) -> Tensor:
    """One of `base_tensors`, with the adapter's update added if it has one."""
    owner, _, kind = name.rpartition(".")
    layer = model.get_submodule(owner)
    if kind != "weight" or not isinstance(layer, _peft().tuners.lora.LoraLayer):
        return tensor
    return tensor.float() + layer.get_delta_weight(_TRAINED).detach()
