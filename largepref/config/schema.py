"""The typed schema that all commands share."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from largepref.config.base import Location, Section, Text
from largepref.config.data import DataConfig
from largepref.config.losses import Dapo, Dpo, LossConfig, Reading
from largepref.config.online import OnlineConfig
from largepref.errors import UserError

Decay = Annotated[float, Field(ge=0, lt=1)]


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of each update."""
    alpha: PositiveFloat | None = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    """Names of linear layers, such as `[q_proj, v_proj]`. Default: all of them in the decoder layers."""


class ModelConfig(Section):
    name: Location
    """The model to start from, or a LoRA adapter to continue: a hub id or a folder."""
    precision: Literal["bf16", "fp32"] = "bf16"
    """Of the forward and backward passes. Master weights and gradient sums are always fp32."""
    layout: Literal["auto", "shared", "padded"] = "auto"
    """`shared` computes each prompt once, `padded` suits any causal LM, and `auto` shares where that is exact."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute layers in the backward pass, to save memory. `auto`: only as many as the measured memory forces."""
    fused_kernels: bool = True
    """On CUDA in bf16, use the Triton kernels for attention, softmax, RMSNorm, RoPE and SwiGLU that pass the probe."""
    compile: bool = False
    """Fuse each layer's small operations with `torch.compile`. It needs a C++ compiler, and time at the start."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    router_loss: NonNegativeFloat | None = None
    """The weight of a mixture of experts' balancing loss. Default: the model's `router_aux_loss_coef`."""
    lora: LoraConfig | None = None
    """Train a LoRA adapter in place of all the weights."""

    def uses_fused_kernels(self, device_type: str) -> bool:
        return self.fused_kernels and device_type == "cuda" and self.precision == "bf16"


class ReferenceConfig(Section):
    model: Location | None = None
    """The reference model. Default: `model.name`."""
    mode: Literal["auto", "cached", "live"] = "auto"
    """`cached` scores the data first and frees the model; `live` keeps it beside the policy. `auto` caches if able."""
    sync_every: PositiveInt | None = None
    """Move the reference towards the policy every so many steps (TR-DPO)."""
    sync_alpha: float = Field(default=0.6, gt=0, le=1)
    """The policy's share in the moved reference."""
    deepspeed: Location = "reference"
    """The reference engine's DeepSpeed config: a shipped name or a JSON file."""

    @model_validator(mode="after")
    def _can_move(self) -> Self:
        if self.sync_every and self.mode == "cached":
            raise ValueError("the scores of a reference that moves cannot be cached; use reference.mode=auto")
        if not self.sync_every and "sync_alpha" in self.model_dump(exclude_defaults=True):
            raise ValueError("reference.sync_alpha has no effect without reference.sync_every")
        return self


class OptimConfig(Section):
    lr: NonNegativeFloat = 5e-7
    """AdamW's peak learning rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls to zero after the warm-up."""
    warmup: float = Field(default=0.1, ge=0, le=1)
    """The share of the steps over which the rate rises from zero."""
    weight_decay: NonNegativeFloat = 0.0
    """For matrices; biases and norms are not decayed."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""


class TrainConfig(Section):
    batch_size: PositiveInt = 64
    """Examples per optimizer step, all ranks together."""
    epochs: PositiveFloat = 1
    """Passes over the data."""
    max_steps: PositiveInt | None = None
    """Train for exactly this many steps, in place of `epochs`."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the order of the data, a new adapter's weights, and the samples of an online run."""
    token_budget: PositiveInt | None = None
    """The most tokens in a micro-batch on one rank: sets memory and speed, not the result. Default: measured."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. Default: at the end of each epoch. The last step is always evaluated."""
    timeout: PositiveFloat = 1800
    """Seconds that a rank waits for the others within a step."""


class CheckpointConfig(Section):
    every: PositiveInt = 500
    """Steps between checkpoints."""
    minutes: PositiveFloat = 30
    """Also save after so long without a checkpoint. The next one replaces it, and `keep` does not count it."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    best: Literal["loss", "accuracy", "reward"] | None = None
    """Also keep the checkpoint that is best by this held-out value, and export it as `best/`."""


class MonitorConfig(Section):
    samples: NonNegativeInt = 0
    """At each evaluation, show the greedy answers to this many prompts in TensorBoard, beside the reference's."""
    max_new_tokens: PositiveInt = 128
    """The most tokens in such an answer."""


class Config(Section):
    output: Location | None = None
    """The run's folder. Required to train."""
    deepspeed: Location = "zero3"
    """The policy's DeepSpeed config: a name from `ds_configs/`, or a JSON file."""
    cache_dir: Location | None = None
    """Holds tokens and reference scores, shared between runs. Default: `largepref` in the user's cache folder."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    loss: LossConfig = Dpo()
    """A block whose `type` is `dpo` (the default), another [method](methods.md), or `file.py:function`."""
    reference: ReferenceConfig = ReferenceConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    monitor: MonitorConfig = MonitorConfig()
    online: OnlineConfig | None = None
    """Train on the policy's own samples. `data.train` then holds prompts."""

    @model_validator(mode="after")
    def _reference_is_used(self) -> Self:
        ignored = self.reference.model_dump(exclude_defaults=True)
        if ignored and not self.loss.needs_reference:
            raise ValueError(f"reference.{min(ignored)}: loss.type={self.loss.type} uses no reference; remove this key")
        return self

    @model_validator(mode="after")
    def _online_suits_the_rest(self) -> Self:
        online, loss = self.online, f"loss.type={self.loss.type}"
        if not online:
            if self.loss.online == "always":
                raise ValueError(f"{loss} trains on the policy's own samples; set online.reward")
            return self
        buffer = self.loss.overlong_buffer if isinstance(self.loss, Dapo) else None
        problems = {
            f"online: {loss} is for fixed data only": self.loss.online == "never",
            f"online.replay and human feedback are not for {loss}": (
                self.loss.online == "always" and (online.replay or online.by_people)
            ),
            f"online.reset_reference: {loss} uses no reference": online.reset_reference
            and not self.loss.needs_reference,
            "online.reset_reference makes the policy the reference; remove the reference's keys": (
                online.reset_reference and self.reference != ReferenceConfig()
            ),
            "human feedback cannot score data.eval; remove the held-out data": (
                online.by_people and (self.data.eval or self.data.eval_split)
            ),
            "reference.mode=cached cannot score samples that do not exist yet": self.reference.mode == "cached",
            "online.max_new_tokens leaves no room for a prompt within data.max_length": (
                online.max_new_tokens >= self.data.max_length
            ),
            "loss.overlong_buffer is longer than online.max_new_tokens": (buffer or 0) > online.max_new_tokens,
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise ValueError(found[0])
        return self

    @model_validator(mode="after")
    def _best_is_measured(self) -> Self:
        if not (best := self.checkpoint.best):
            return self
        if not (self.data.eval or self.data.eval_split):
            raise ValueError("checkpoint.best needs held-out data: set data.eval or data.eval_split")
        measured = {"prompts": ["reward"], "preferences": ["loss", "accuracy"]}.get(self.reads, ["loss"])
        if self.online and all(reward.judge for reward in self.online.reward):
            raise ValueError("checkpoint.best: a judge ranks samples against each other, so its mean is always 0.5")
        if best not in measured:
            raise ValueError(f"checkpoint.best={best} is not measured by this run, which has {' and '.join(measured)}")
        return self

    def require_for_training(self) -> None:
        if missing := [key for key, value in (("data.train", self.data.train), ("output", self.output)) if not value]:
            raise UserError("\n".join(f"{key} is required" for key in missing))

    def require_data(self) -> None:
        if not (self.data.train or self.data.eval):
            raise UserError("data.train or data.eval is required")

    @property
    def reads(self) -> Reading:
        return "prompts" if self.online else self.loss.reads

    @property
    def sample_count(self) -> int:
        """For each prompt of an online run."""
        return (self.online and self.online.samples) or (16 if isinstance(self.loss, Dapo) else 4)

    @property
    def reference_is_live(self) -> bool:
        return self.reference.mode == "live" or bool(self.reference.sync_every or self.online)

    @property
    def loads_reference(self) -> bool:
        return self.loss.needs_reference and not (self.online and self.online.reset_reference)

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "largepref"))

    @property
    def reference_name(self) -> str:
        return self.reference.model or self.model.name
