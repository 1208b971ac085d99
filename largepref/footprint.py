"""The memory that a rank needs, from the models' configs alone. docs/memory.md has the sums."""

from collections import Counter
from pathlib import Path
from typing import Any

from largepref.config import Config
from largepref.config.deepspeed import DeepSpeedFile, get_offload_device
from largepref.micro_batch_plans import USABLE_MEMORY_FRACTION, describe_workload, list_plans
from largepref.model.files import ModelFiles
from largepref.model.head import CHUNK_LOGITS
from largepref.model.load import DTYPES
from largepref.model.shape import Shape, classifier_parameters, shape_of
from largepref.records import MicroBatchPlan

GIB = 2**30
# Of the GPU memory that the policy's state leaves. A live reference's weights stay gathered if they fit in it.
LIVE_REFERENCE_MEMORY_FRACTION = 1 / 8
_HOST_RUNTIME = {"cpu": 0.75 * GIB, "cuda": 3 * GIB}  # Python, torch and their libraries
_CUDA_RUNTIME = 2 * GIB  # the context and NCCL's buffers


def sampling_bytes(device: str, whole: float) -> int:
    """Of a GPU's whole memory, and not of what is free, so that a resumed run decodes in the same batches."""
    return int(min(16 * GIB, whole / 5)) if device == "cuda" else 2 * GIB


class Footprint:
    def __init__(self, config: Config, device: str, ranks: int) -> None:
        self.config, self.device, self.ranks = config, device, ranks
        self.size = DTYPES[config.model.precision].itemsize
        self.policy = shape_of(self._files("model.name", config.model.name), config.model.lora)
        is_full = self.policy.trained == self.policy.parameters
        self.largest_gradient = max(self.policy.embedding * is_full, min(self.policy.layer, self.policy.trained))
        longest = min(config.data.max_length, self.policy.positions or config.data.max_length)
        self.workload = describe_workload(config, ranks, "shared", longest, 2 * longest, 2)  # no data is read
        shares_weights = self.policy.trained < self.policy.parameters and config.reference_name == config.model.name
        is_live = config.loads_reference and config.reference_is_live and not shares_weights
        self.live = shape_of(self._files("reference.model", config.reference_name)) if is_live else None
        rewards = config.online.reward if config.online else []
        judges = [self._files("online.reward.judge", r.judge) for r in rewards if r.judge and not r.url]
        self.feedback = sum(shape_of(judge).parameters for judge in judges)
        self.feedback += sum(classifier_parameters(self._files("online.reward", r.model)) for r in rewards if r.model)

    def choose_plan(self, deepspeed: str, total_bytes: float) -> MicroBatchPlan:
        """The fastest that is estimated to fit. A run measures this for itself."""
        config, policy = self.config, self.policy
        plans = list_plans(config, self.device, policy.parameters, policy.layers, config.train.token_budget)

        def fits(plan: MicroBatchPlan) -> bool:
            table = self.table(deepspeed, plan, total_bytes, with_sampling=False)
            return table["host" if self.device == "cpu" else "device"].total() <= USABLE_MEMORY_FRACTION * total_bytes

        return next(filter(fits, reversed(plans)), plans[0])

    def table(
        self, deepspeed: str, plan: MicroBatchPlan, total_bytes: float, *, with_sampling: bool = True
    ) -> dict[str, Counter[str]]:
        """Bytes by place and part. Sampling reuses the activations' memory."""
        zero = self._zero(deepspeed, self.policy, training=True)
        parts = self._weights(self.policy, zero) + self._training_state(zero)
        state_bytes = sum(count for (place, _), count in parts.items() if place == "device")
        parts["device", "activations"] = activations = self._activations(plan)
        if self.live:
            zero = self._zero(self.config.reference.deepspeed, self.live, training=False)
            for (place, _), count in self._weights(self.live, zero).items():
                parts[place, "reference"] += count
            limit = LIVE_REFERENCE_MEMORY_FRACTION * (total_bytes - state_bytes)
            if self.device == "cuda" and self.size * self.live.parameters <= limit:
                parts["device", "reference"] = self.size * self.live.parameters
        if self.policy.experts > 1 and ("device", "gathered weights") in parts:  # autograd holds on to the experts
            parts["device", "gathered weights"] += plan.kept_layers * self.size * self.policy.layer
        sampling = sampling_bytes(self.device, total_bytes) if self.config.online and with_sampling else 0
        parts["device", "sampling"] = sampling - activations
        parts["device", "reward models and judges"] = self.size * self.feedback
        parts["host", "runtime"] = int(_HOST_RUNTIME[self.device])
        parts["device", "runtime"] = 0 if self.device == "cpu" else _CUDA_RUNTIME
        table: dict[str, Counter[str]] = {"device": Counter(), "host": Counter(), "disk": Counter()}
        for (place, part), count in (+parts).items():
            table["host" if self.device == "cpu" and place == "device" else place][part] += count
        return table

    def _files(self, key: str, name: str) -> ModelFiles:
        return ModelFiles(key, name, self.config.model.trust_remote_code)

    def _zero(self, name: str, shape: Shape, *, training: bool) -> dict[str, Any]:
        file = DeepSpeedFile("deepspeed" if training else "reference.deepspeed", name)
        return file.resolve(self.config, shape.hidden, Path(), training=training)["zero_optimization"]

    def _weights(self, shape: Shape, zero: dict[str, Any]) -> Counter[tuple[str, str]]:
        """A rank's own, and those that it has gathered at any moment."""
        if zero.get("stage") != 3:
            return Counter({("device", "weights"): self.size * shape.parameters})
        place = _place(zero, "offload_param")
        parts = Counter({(place, "weights"): self.size * shape.parameters // self.ranks})
        if self.ranks > 1 or (place != "device" and self.device != "cpu"):
            kept = min(zero.get("stage3_max_live_parameters", 1e9), zero.get("stage3_max_reuse_distance", 1e9) / 2)
            live = kept + shape.embedding + shape.layer + zero["stage3_prefetch_bucket_size"]
            parts["device", "gathered weights"] = int(self.size * min(shape.parameters, live))
        return parts

    def _training_state(self, zero: dict[str, Any]) -> Counter[tuple[str, str]]:
        policy, place = self.policy, _place(zero, "offload_optimizer")
        share = policy.trained // self.ranks
        group = min(share, int(zero["sub_group_size"]) + policy.layer) if zero["stage"] == 3 else share
        parts = Counter({(place, "master weights and AdamW"): 12 * share})
        parts["device" if place == "device" else "host", "gradients"] = 4 * share
        if place != "device":
            parts[place, "gradients"] += 4 * share
            parts["host", "swap buffers"] = 24 * group * (place == "disk")
        bucket = min(policy.trained, int(zero["reduce_bucket_size"]))
        if zero["stage"] == 3:
            parts["device", "gradients in flight"] = self.size * (self.largest_gradient + bucket)
        else:
            parts["device", "gradients in flight"] = (2 * self.size + 4) * self.largest_gradient + 4 * bucket
        return parts

    def _activations(self, plan: MicroBatchPlan) -> int:
        """What the layers keep, then the largest of: the logits, a layer's backward pass, a gradient in fp32."""
        policy, is_fused = self.policy, self.config.model.uses_fused_kernels(self.device)
        layer = policy.kept_bytes(self.size, is_fused=is_fused)
        recomputed = self.size * (policy.hidden + policy.attention * plan.keeps_attention)
        kept = plan.recomputed_layers * recomputed + plan.kept_layers * layer
        logits = self.size * policy.vocabulary * plan.keeps_logits
        working = max(logits + 10 * policy.hidden, layer // 2 + layer * (plan.kept_layers == 0))
        chunk = (self.size if is_fused else 12) * CHUNK_LOGITS[self.device]
        token_count = self.workload.count_tokens(plan)
        return token_count * kept + max(token_count * working + chunk, 4 * self.largest_gradient)


def _place(zero: dict[str, Any], key: str) -> str:
    return {"cpu": "host", "nvme": "disk"}.get(get_offload_device(zero, key) or "", "device")
