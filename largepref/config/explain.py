"""Turn the schema's complaints into messages that name the key and the fix."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from largepref.config.base import Section
from largepref.config.losses import CUSTOM
from largepref.config.schema import Config

# What TRL and OpenRLHF call our settings.
_OTHER_TRAINERS = {
    "data.train": ("dataset", "dataset_name", "train_dataset"),
    "deepspeed": ("adam_offload", "zero_stage"),
    "loss.type": ("loss_type",),
    "loss.gamma": ("simpo_gamma", "gamma_beta_ratio"),
    "loss.nll_weight": ("cpo_alpha", "nll_loss_coef", "rpo_alpha"),
    "loss.clip_low": ("epsilon", "eps_clip"),
    "loss.clip_high": ("epsilon_high",),
    "online.max_new_tokens": ("generate_max_len", "max_completion_length"),
    "online.reward": ("reward_funcs", "reward_pretrain"),
    "online.samples": ("n_samples_per_prompt", "num_generations"),
    "online.updates": ("steps_per_generation",),
    "model.activation_checkpointing": ("gradient_checkpointing",),
    "model.compile": ("torch_compile",),
    "model.fused_kernels": ("use_liger_kernel",),
    "model.lora.rank": ("lora_r", "lora_rank"),
    "model.name": ("model_name_or_path", "pretrain"),
    "model.precision": ("bf16", "dtype", "torch_dtype"),
    "optim.clip": ("max_grad_norm", "max_norm"),
    "optim.lr": ("learning_rate",),
    "optim.schedule": ("lr_scheduler", "lr_scheduler_type"),
    "optim.warmup": ("lr_warmup_ratio", "warmup_ratio", "warmup_steps"),
    "output": ("output_dir", "save_path"),
    "reference.model": ("ref_model", "ref_pretrain"),
    "reference.sync_every": ("ref_model_sync_steps", "sync_ref_model"),
    "reference.sync_alpha": ("ref_model_mixup_alpha",),
    "train.batch_size": ("gradient_accumulation_steps", "per_device_train_batch_size", "train_batch_size"),
    "train.epochs": ("max_epochs", "num_train_epochs"),
    "train.token_budget": ("micro_batch_size", "micro_train_batch_size"),
    "checkpoint.every": ("save_steps",),
    "checkpoint.keep": ("max_ckpt_num", "save_total_limit"),
}


def sections(annotation: Any) -> Iterator[type[Section]]:
    """The blocks of settings that a field can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections(argument)


def settings(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, type[Section], FieldInfo]]:
    """Every dotted key, with the block that declares it."""
    for name, field in section.model_fields.items():
        yield prefix + name, section, field
        for inner in dict.fromkeys(sections(field.annotation)):
            yield from settings(inner, f"{prefix}{name}.")


_KEYS = {key: field for key, _, field in settings()}
LOSSES: dict[str, Any] = {
    CUSTOM if loss.model_fields["type"].is_required() else loss.model_fields["type"].default: loss
    for loss in sections(Config.model_fields["loss"].annotation)
}


def explain(error: ValidationError) -> str:
    """One line per key. A value that fits no branch of a union raises several complaints."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        key = _dotted(problem)
        if key in lines and problem["type"].endswith("literal_error"):
            lines[key] += f", or {problem['ctx']['expected']}"
        lines.setdefault(key, _describe(key, problem))
    return "\n".join(lines.values())


def _dotted(problem: Mapping[str, Any]) -> str:
    """pydantic's location, less the list positions and union tags in it."""
    key = ""
    for depth, part in enumerate(problem["loc"], 1):
        longer = f"{key}.{part}".lstrip(".")
        if longer in _KEYS or (problem["type"] == "extra_forbidden" and depth == len(problem["loc"])):
            key = longer
    return key


def _describe(key: str, problem: Mapping[str, Any]) -> str:
    match problem["type"]:
        case "missing" if isinstance(problem["loc"][-1], str):
            return f"{key} is required"
        case "extra_forbidden":
            return _unknown(key, problem)
        case "union_tag_invalid":
            return f"{key}.type={problem['ctx']['tag']}: should be one of {', '.join(LOSSES)}"
        case "model_type" | "model_attributes_type":
            inner = next(known for known in _KEYS if known.startswith(f"{key}."))
            return f"{key} is a block of settings, not a value; set a key in it, such as {inner}"
        case "string_pattern_mismatch":  # the value may be a secret, given where its variable's name belongs
            return f"{key} must be the name of an environment variable"
        case "value_error":
            return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key}={problem['input']}: {problem['msg'].removeprefix('Input ')}"


def _unknown(key: str, problem: Mapping[str, Any]) -> str:
    if key in _KEYS:  # another loss's key
        loss, name = problem["loc"][1:]
        users = ", ".join(other for other, section in LOSSES.items() if name in section.model_fields)
        own = ", ".join(f"loss.{own}" for own in LOSSES[loss].model_fields if own != "type")
        return f"{key} is not used by loss.type={loss}, only by {users}. {loss} takes: {own or 'no other key'}"
    value = problem["input"]
    while isinstance(value, dict) and value:  # an unknown block: the key inside it tells more
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    by_name = {known.rpartition(".")[2]: known for known in reversed(_KEYS)}
    by_name |= {name: known for known, names in _OTHER_TRAINERS.items() for name in names}
    name = key.rpartition(".")[2].lstrip("-").replace("-", "_")
    guesses = [
        *get_close_matches(key, _KEYS, 1, cutoff=0.85),
        *(by_name[close] for close in get_close_matches(name, by_name, 1, cutoff=0.7)),
        *get_close_matches(key, _KEYS, 1),
    ]
    return f"unknown key {key}" + (f"; did you mean {guesses[0]}?" if guesses else "")
