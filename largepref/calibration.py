"""Measure a run's memory at start-up, choose its micro-batch plan from that, and store the choice."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from largepref.console import say
from largepref.engine.engines import TrainingEngine
from largepref.engine.memory import MemoryMeter, free_bytes, whole_bytes
from largepref.files import atomic, digest
from largepref.job import Job
from largepref.loading import Loaded
from largepref.micro_batch_plans import USABLE_MEMORY_FRACTION, list_plans
from largepref.model.shape import shape_of
from largepref.plan_search import PeakBound, Trial, search_plans
from largepref.records import Example, MicroBatch, MicroBatchPlan
from largepref.reference import Reference
from largepref.run_folder import RunFolder


class Calibration(BaseModel, frozen=True):
    """Stored with the run, as other micro-batches would round differently after a resume."""

    conditions_hash: str  # of everything else that decides the peak
    plan: MicroBatchPlan
    token_count: int
    peak_bytes: int
    available_bytes: int


def calibrate(
    job: Job, policy: Loaded[TrainingEngine], live_reference: Reference | None, run_directory: RunFolder
) -> Calibration:
    """Apply the stored plan if it still fits, or else measure a new one."""
    conditions_hash = job.ranks.from_first(lambda: _hash_conditions(job, policy))
    calibration = job.ranks.from_first(lambda: _read_calibration(run_directory, conditions_hash))
    # With half of the margin, so that a small change in the free memory does not change the plan.
    if calibration and calibration.peak_bytes > _get_available_bytes(job, policy, (1 + USABLE_MEMORY_FRACTION) / 2):
        say("warning", "less memory is free than when this run started, so its micro-batches are measured again")
        calibration = None
    if calibration is None:
        calibration = _measure(job, policy, live_reference, conditions_hash)
        job.ranks.from_first(partial(_write_calibration, run_directory, calibration))
    policy.scorer.apply_plan(calibration.plan)
    return calibration


def _hash_conditions(job: Job, policy: Loaded[TrainingEngine]) -> str:
    config = job.config
    return digest(
        [job.ranks.size, job.ranks.device.type, torch.__version__, job.policy.deepspeed],
        [sorted(job.fingerprints.values()), policy.engine.trained_count, policy.summary, policy.kernels],
        config.model.model_dump(include={"activation_checkpointing", "compile"}),
        [job.fixed_token_budget, job.router_loss_weight, job.get_workload(policy.layout)],
        job.reference.deepspeed if job.reference and config.reference_is_live else None,
    )


def _measure(
    job: Job, policy: Loaded[TrainingEngine], live_reference: Reference | None, conditions_hash: str
) -> Calibration:
    shape = shape_of(policy.files)
    workload = job.get_workload(policy.layout)

    def run_trial(plan: MicroBatchPlan, token_count: int) -> Trial:
        batch = _make_trial_batch(token_count, workload.longest_sequence, shape.vocabulary)
        meter = MemoryMeter(job.ranks.device)
        policy.scorer.apply_plan(plan, wrap_layer=meter.watch)
        with meter.measure():
            if live_reference:
                live_reference.logps(batch)
            _run_with_zero_gradient(job, policy, batch)
        peak_bytes, layer_bytes = map(job.ranks.max, (float(meter.peak_bytes), float(meter.watched_bytes)))
        return Trial(
            plan, token_count, peak_bytes, layer_bytes, _get_available_bytes(job, policy, USABLE_MEMORY_FRACTION)
        )

    item_size = policy.scorer.model.dtype.itemsize
    bound = PeakBound(
        workload,
        is_padded=policy.layout == "padded",
        layer_weight_bytes=item_size * shape.layer * policy.engine.gathers_weights,
        attention_bytes=item_size * shape.attention,
        logit_bytes=item_size * shape.vocabulary,
    )
    layer_count = policy.scorer.layer_count
    plans = list_plans(job.config, job.ranks.device.type, shape.parameters, layer_count, job.fixed_token_budget)
    trial = search_plans(plans, bound, run_trial, trials_are_slow=job.ranks.device.type == "cpu")
    if trial.token_count < (token_count := workload.count_tokens(trial.plan)):
        say(
            "warning", f"a micro-batch may have {token_count:,} tokens, but only {trial.token_count:,} are known to fit"
        )
    token_budget = job.fixed_token_budget or min(trial.plan.token_budget, trial.token_count)
    return Calibration(
        conditions_hash=conditions_hash,
        plan=replace(trial.plan, token_budget=token_budget),
        token_count=trial.token_count,
        peak_bytes=int(trial.peak_bytes),
        available_bytes=int(trial.available_bytes),
    )


def _make_trial_batch(token_count: int, sequence_length: int, vocab_size: int) -> MicroBatch:
    """The worst case: sequences of the greatest length, which share nothing, with every token scored."""
    tokens = np.random.default_rng(0).integers(vocab_size // 4, vocab_size // 2, token_count, dtype=np.int32)
    sequences = np.split(tokens, range(sequence_length, token_count, sequence_length))
    return [Example(0, sequence[:1], (sequence,), (1.0,)) for sequence in sequences]


def _run_with_zero_gradient(job: Job, policy: Loaded[TrainingEngine], batch: MicroBatch) -> None:
    """A forward and backward pass that leave the first step's gradient unchanged."""
    logps, router_loss = policy.engine(batch, job.router_loss_weight > 0)
    policy.engine.backward(0 * (logps.sum() + (0 if router_loss is None else router_loss)))


def _get_available_bytes(job: Job, policy: Loaded[TrainingEngine], usable_fraction: float) -> float:
    """The minimum over ranks, once AdamW has allocated its moments."""
    device = job.ranks.device
    available = free_bytes(device) - (1 - usable_fraction) * whole_bytes(device) - policy.engine.count_moment_bytes()
    return -job.ranks.max(-available)


def _read_calibration(run_directory: RunFolder, conditions_hash: str) -> Calibration | None:
    try:
        calibration = Calibration.model_validate_json(run_directory.calibration_file.read_bytes())
    except FileNotFoundError, ValidationError:
        return None
    return calibration if calibration.conditions_hash == conditions_hash else None


def _write_calibration(run_directory: RunFolder, calibration: Calibration) -> None:
    with atomic(run_directory.calibration_file) as temporary_path:
        temporary_path.write_text(calibration.model_dump_json(indent=2))
