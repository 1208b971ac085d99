"""The micro-batch plan follows the memory that is measured, and never exceeds it."""

import json
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import assert_same_curves, run
from tiny import chat_pairs, save_model, write_jsonl

from largepref import load_config
from largepref.engine import memory
from largepref.micro_batch_plans import describe_workload, list_plans
from largepref.plan_search import PeakBound, Trial, search_plans

GIB = 2**30


def read_calibration(output_directory):
    return json.loads((output_directory / "calibration.json").read_text())


@given(
    layer_count=st.integers(1, 80),
    layer_bytes=st.integers(20_000, 900_000),
    weight_bytes=st.sampled_from([0, 2**28]),
    fixed_gib=st.floats(0, 20),
    spare_gib=st.floats(0, 100),
    longest=st.integers(10, 9000),
    is_padded=st.booleans(),
    checkpointing=st.sampled_from(["auto", True, False]),
)
def test_no_trial_exceeds_the_memory_and_the_plan_uses_most_of_it(
    layer_count, layer_bytes, weight_bytes, fixed_gib, spare_gib, longest, is_padded, checkpointing
):
    """On a simulated device. `weight_bytes` is what a kept layer holds whatever the tokens, as experts do."""
    config = load_config({"model.name": "unread", "model.activation_checkpointing": checkpointing})
    workload = describe_workload(config, 1, "shared", longest, 2 * longest, 2)
    plans = list_plans(config, "cuda", 8 * 10**9, layer_count, None)

    def simulate(plan, token_count):
        length = min(token_count, longest)
        activations = layer_bytes * token_count + 64 * -(-token_count // length) * length**2 * is_padded
        recomputed = plan.recomputed_layers * 8192 * (1 + plan.keeps_attention) * token_count
        working = max(activations, 250_000 * token_count * plan.keeps_logits)
        return fixed_gib * GIB + recomputed + plan.kept_layers * (activations + weight_bytes) + working, activations

    available = 1.2 * simulate(plans[0], workload.count_tokens(plans[0]))[0] + spare_gib * GIB

    def run_trial(plan, token_count):
        trial = Trial(plan, token_count, *simulate(plan, token_count), available)
        assert trial.peak_bytes <= available
        return trial

    trial = search_plans(plans, PeakBound(workload, is_padded, 2**28, 8192, 250_000), run_trial)
    best_peak = max(peak for plan in plans if (peak := simulate(plan, workload.count_tokens(plan))[0]) <= available)
    assert is_padded or trial.peak_bytes > 0.8 * best_peak


def search_with(simulate_peak, available_bytes):
    config = load_config({"model.name": "unread"})
    bound = PeakBound(describe_workload(config, 1, "shared", 2000, 4000, 2), False, 0, 0, 0)
    plans = list_plans(config, "cuda", 8 * 10**9, 32, None)
    return search_plans(plans, bound, lambda *trial: Trial(*trial, simulate_peak(*trial), 0, available_bytes))


def test_a_trial_over_its_bound_is_not_chosen():
    assert search_with(lambda plan, token_count: 105 * (plan.kept_layers > 29), 100).plan.kept_layers == 29


def test_an_example_that_cannot_fit_is_not_tried():
    assert 2900 < search_with(lambda plan, token_count: token_count, 3000).token_count <= 3000


@pytest.fixture
def deep_recipe(recipe, tmp_path):
    """Activations outweigh the weights, and a step is larger than a micro-batch."""
    return recipe | {
        "model.name": save_model(tmp_path / "deep", num_hidden_layers=6, intermediate_size=128),
        "data.train": write_jsonl(tmp_path / "many.jsonl", chat_pairs(96)),
        "train.batch_size": 96,
        "train.epochs": 3,
    }


@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_less_memory_gives_a_smaller_plan_and_the_same_curve(deep_recipe, tmp_path, layout):
    deep_recipe |= {"model.layout": layout, "reference.mode": "live"}
    ample = run(deep_recipe | {"output": tmp_path / "ample"}, 2)
    assert "up to 2,048 tokens, with 0 of 6 layers recomputed\n" in ample.text
    tight = run(deep_recipe, 2, fault=["limit_memory", 16 << 20])
    plan = read_calibration(tight.output)["plan"]
    assert plan["token_budget"] == 1024
    assert 0 < plan["recomputed_layers"] < 6
    assert_same_curves(tight.metrics, ample.metrics)


def test_a_resume_keeps_its_plan_unless_that_no_longer_fits(deep_recipe, tmp_path):
    deep_recipe |= {"model.precision": "bf16"}
    unbroken = run(deep_recipe | {"output": tmp_path / "unbroken"}, fault=["use_plan", 512, 4, 6, True, True])
    output_directory = deep_recipe["output"]
    run(
        deep_recipe,
        code=143,
        fault=["apply_all", ["use_plan", 512, 4, 6, True, True], ["signal_at", 1, signal.SIGTERM]],
    )
    stored = read_calibration(output_directory)

    job = run(deep_recipe, code=143, fault=["apply_all", ["no_trials"], ["signal_at", 1, signal.SIGTERM]])
    assert "up to 512 tokens, with 4 of 6 layers recomputed" in job.text
    assert_same_curves(job.metrics, unbroken.metrics[:2], tolerance=0)

    job = run(deep_recipe, fault=["limit_memory", stored["peak_bytes"] // 2])
    assert "less memory is free" in job.text
    assert read_calibration(output_directory)["peak_bytes"] < stored["peak_bytes"]
    assert len(job.metrics) == 3


def test_a_stored_plan_is_for_one_model_and_all_ranks_agree_on_it(recipe, tmp_path):
    """An NVMe path differs by rank. Before its first checkpoint, a run may change its model."""
    offload = {"stage": 3, "offload_param": {"device": "cpu", "nvme_path": "a"}}
    for name in "ab":
        (tmp_path / name).write_text(json.dumps({"zero_optimization": offload}).replace('"a"', f'"{name}"'))
    options = {"by_rank": {1: {"deepspeed": tmp_path / "b"}}, "code": -9}
    recipe |= {"deepspeed": tmp_path / "a", "train.timeout": 30}
    kill = ["signal_at", 1, signal.SIGKILL]
    run(recipe, 2, fault=kill, **options)
    run(recipe, 2, fault=["apply_all", ["no_trials"], kill], **options)
    job = run(recipe | {"model.name": save_model(tmp_path / "deep", num_hidden_layers=3)}, 2)
    assert "0 of 3 layers" in job.text


@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_a_trial_is_no_larger_than_a_step_can_be(recipe, layout):
    job = run(recipe | {"model.layout": layout, "train.token_budget": 400_000})
    assert read_calibration(job.output)["token_count"] < 1000


def test_a_recomputed_layer_repeats_no_product_that_it_does_not_need(recipe, tmp_path):
    """Of a layer's seven, the last has no output that the backward pass reads."""
    counts = []
    for recomputed in (0, 1):
        settings = recipe | {"output": tmp_path / str(recomputed), "train.max_steps": 1}
        run(settings, 2, fault=["count_products", tmp_path / "count", 2048, recomputed, 2, True, True])
        counts.append(int((tmp_path / "count").read_text()))
    assert counts[1] - counts[0] == 6


def test_the_peak_counts_live_storages_once():
    meter = memory.MemoryMeter(torch.device("cpu"))
    with meter.measure():
        kept = meter.watch(torch.zeros)(1000, dtype=torch.uint8)
        for _ in range(3):
            torch.zeros(5000, dtype=torch.uint8).add_(1)[:10].view(2, 5)

    assert (meter.peak_bytes, meter.watched_bytes) == (5000, kept.nbytes)


@pytest.mark.parametrize(("limit", "expected"), [("5000", 2000), ("max", None)])
def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 2500\nfile 2400\nshmem 500\n")
    free = memory.free_bytes(torch.device("cpu"))
    assert free == expected if expected else free > 5000
