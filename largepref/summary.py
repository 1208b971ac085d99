"""What a run says about itself as it starts, and as it goes."""

from collections.abc import Iterator, Mapping

from largepref.calibration import Calibration
from largepref.config.deepspeed import get_offload_device
from largepref.engine.engines import full_shape
from largepref.steps import Steps

_HEADLINES = {"loss": "loss {:.4f}", "rewards/accuracies": "accuracy {:.0%}", "online/reward": "reward {:.3g}"}


def headline(values: Mapping[str, float]) -> str:
    return ", ".join(shape.format(values[name]) for name, shape in _HEADLINES.items() if name in values)


def setup(steps: Steps, calibration: Calibration) -> Iterator[tuple[str, str]]:
    job, config = steps.job, steps.job.config
    sizes = [(full_shape(p).numel(), p.requires_grad) for p in steps.policy.scorer.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, wanted in sizes if wanted)
    adapter = f", {trained / 1e6:,.1f}M of them in a LoRA adapter" if job.trains_adapter else ""
    yield "model", f"{config.model.name}, {total / 1e6:,.1f}M parameters{adapter}, {config.model.precision}"
    if job.data.max_length < config.data.max_length:
        yield "", f"it takes at most {job.data.max_length:,} tokens"
    yield "layout", steps.policy.summary
    yield "kernels", steps.policy.kernels
    yield "reference", steps.reference.summary if steps.reference else "none"
    zero = job.policy.deepspeed["zero_optimization"]
    offload = "".join(
        f", {part} on {device}"
        for key, part in (("offload_optimizer", "optimizer"), ("offload_param", "parameters"))
        if (device := get_offload_device(zero, key))
    )
    ranks = f"{job.ranks.size} {job.ranks.device.type} {'rank' if job.ranks.size == 1 else 'ranks'}"
    yield "engine", f"ZeRO-{zero['stage']} on {ranks}{offload}"
    yield "passes", str(calibration.plan)
    peak, available = calibration.peak_bytes / 2**30, calibration.available_bytes / 2**30
    yield (
        "memory",
        f"{calibration.token_count:,} tokens take at most {peak:.1f} of {available:.1f} GiB available",
    )
    keys = ", ".join(
        f"{key} {value}" for key, value in config.loss if key != "type" and value and (key, value) != ("ld_alpha", 1)
    )
    schedule = (
        f"{job.order.total_steps:,} steps of {config.train.batch_size}, lr {config.optim.lr:g} {config.optim.schedule}"
    )
    yield "training", f"{config.loss.type} ({keys}), {schedule}" if keys else f"{config.loss.type}, {schedule}"
