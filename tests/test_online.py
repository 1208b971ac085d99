"""Online runs on real ranks."""

import json
import math
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import assert_same_curves, read_metrics, run, run_command
from tiny import make_tokenizer, sentence, user, write_jsonl
from transformers import AutoModelForCausalLM

from largepref.online.rounds import Round

REWARDS = Path(__file__).with_name("rewards.py")
METHODS = {
    "online dpo": {"online.samples": 2},
    "iterative dpo": {"online.rounds": 4, "online.reset_reference": True, "online.replay": 0.25},
    "dapo": {"loss.type": "dapo", "online.updates": 3, "loss.overlong_buffer": 0},
    "clipped dpo": {"loss.type": "clipped_dpo", "online.updates": 3, "loss.beta": 1},
}
CURVES = ["loss", "grad_norm", "online/reward", "online/length", "online/round"]


@pytest.fixture
def online(recipe, tmp_path):
    rng = random.Random(0)
    rows = [
        {"prompt": [user(sentence(rng, 2, 9))], "number": n, "Topic": "tied" if n % 3 else "kept"} for n in range(16)
    ]
    return recipe | {
        "data.train": write_jsonl(tmp_path / "prompts.jsonl", rows),
        "online.reward": f"{REWARDS}:even_ids",
        "online.max_new_tokens": 6,
        "train.max_steps": 6,
        "optim.warmup": 0,
    }


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("method", METHODS)
def test_the_reward_rises_on_two_ranks(online, method):
    settings = {"train.max_steps": 24, "train.batch_size": 32, "optim.lr": 1e-2, "optim.schedule": "constant"}
    metrics = run(online | METHODS[method] | settings, 2).metrics
    rewards = [step["online/reward"] for step in metrics]
    assert np.mean(rewards[-4:]) > rewards[0] + 0.1, rewards
    logged = {f"online/{name}" for name in "kl entropy length ended dropped_groups sampling_seconds".split()}
    assert logged | {"online/feedback_seconds", "update_seconds"} <= metrics[-1].keys()
    if "loss.type" in METHODS[method]:
        assert [step["online/clipped"] > 0 for step in metrics[:6]] == [False, True, True] * 2


@pytest.mark.parametrize(("method", "last"), [("iterative dpo", 6), ("dapo", 8)])
def test_a_resume_in_mid_round_on_other_ranks_equals_the_unbroken_run(online, tmp_path, method, last):
    online |= METHODS[method] | {"train.max_steps": 8}
    unbroken = run(online | {"output": tmp_path / "unbroken"}).metrics
    run(online | {"checkpoint.every": 5}, 2, code=-9, fault=["signal_at", last, signal.SIGKILL])
    resumed = run(online | {"online.gather": False}, 2)
    assert "step-5" in resumed.text
    assert_same_curves(resumed.metrics, unbroken, CURVES)
    assert rows_in(tmp_path / "run/rounds/3/pairs.jsonl") == rows_in(tmp_path / "unbroken/rounds/3/pairs.jsonl")
    if method == "iterative dpo":  # the reference is the policy again, for the replayed pair too
        assert [step["loss"] for step in unbroken[::2]] == pytest.approx([math.log(2)] * 4, abs=1e-6)
        made = Round.load(tmp_path / "unbroken/rounds/4/round.npz")
        assert [sum(place >= made.new for place in step) for step in made.steps] == [1, 1]


def test_samples_outlast_a_stop_before_their_round_is_full(online, tmp_path):
    online |= {"online.rounds": 1, "train.max_steps": 2, "online.samples": 8}
    unbroken = run(online | {"output": tmp_path / "unbroken"}).metrics
    assert unbroken[0]["online/samples"] == 8 * 8
    run(online, 2, code=143, fault=["stop_in_sampling", 4])
    assert_same_curves(run(online, fault=["decodes_at_most", 2]).metrics, unbroken, CURVES)
    assert sorted(path.name for path in (tmp_path / "run/rounds/1").iterdir()) == ["pairs.jsonl", "round.npz"]


def test_the_weights_are_saved_before_a_long_round_is_sampled(online):
    assert "only 6 step(s)" in run(online | {"online.rounds": 7}, code=2).text
    run(online | {"online.rounds": 3}, code=-9, fault=["signal_at", 5, signal.SIGKILL])
    assert [path.name for path in (online["output"] / "checkpoints").iterdir()] == ["step-4"]


def test_dapos_first_update_is_the_policy_gradient_of_the_sampled_ids(online):
    job = run(
        online
        | {
            "loss.type": "dapo",
            "online.temperature": 0.7,
            "train.max_steps": 1,
            "online.samples": 4,
            "train.token_budget": 35,
        },
        2,
    )
    model, terms = AutoModelForCausalLM.from_pretrained(online["model.name"]), []
    examples = Round.load(job.output / "rounds/1/round.npz").examples
    for example in examples:
        rewards = torch.tensor([(ids % 2 == 0).mean() - (len(ids) == 6) for ids in example.responses])
        for ids, advantage in zip(example.responses, (rewards - rewards.mean()) / rewards.std(), strict=True):
            whole = torch.tensor([*example.prompt, *ids]).long()
            logps = (model(whole[None]).logits[0, :-1] / 0.7).log_softmax(1).gather(1, whole[1:, None])
            terms.append(-advantage * logps[-len(ids) :])
    torch.cat(terms).mean().backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert job.metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_an_adapter_samples_alike_from_a_copy_and_from_its_shards(online, shelf, tmp_path):
    online |= {"model.lora.rank": 4, "optim.lr": 3e-2, "train.max_steps": 3, "data.eval_split": 0.1}
    sharded = run(online | {"online.gather": False, "online.parallel": 4, "train.batch_size": 3}, 2).metrics
    whole = run(
        online | {"output": tmp_path / "whole", "train.batch_size": 3, "deepspeed": shelf / "zero2.json"}
    ).metrics
    assert_same_curves(sharded, whole, [*CURVES, "online/kl"])
    assert sharded[-1]["eval/online/reward"] == whole[-1]["eval/online/reward"]
    assert abs(whole[0]["online/kl"]) < 1e-4 < 1e-2 < abs(whole[-1]["online/kl"])


def test_sampling_ends_when_one_rank_stops_at_once_and_another_at_the_limit(online):
    online |= {"online.gather": False, "train.max_steps": 2, "model.precision": "bf16"}
    metrics = run(online, 2, fault=["end_at_once_on", 0]).metrics
    assert all(1 < step["online/length"] < 6 and 0 < step["online/ended"] < 1 for step in metrics)


def test_tied_groups_are_dropped_and_the_pairs_can_be_trained_on(online, reader):
    job = run(online | {"online.reward": f"{REWARDS}:only_for_some", "train.max_steps": 1}, 2)
    pairs, prompts = rows_in(job.output / "rounds/1/pairs.jsonl"), rows_in(online["data.train"])
    assert [pair["prompt"] for pair in pairs] == [row["prompt"] for row in prompts[::3][:4]]
    assert job.metrics[0]["online/dropped_groups"] >= 6
    assert (job.metrics[0]["online/custom/seen"], pairs[0]["extra"]) == (7, {"topic": ["kept"] * 4})
    assert all(pair["chosen"] == pair["responses"][np.argmax(pair["scores"])] for pair in pairs)
    assert reader.facts(job.output / "rounds/1/pairs.jsonl")["examples"] == 4


def test_a_constant_reward_stops_the_run_after_bounded_tries(online):
    job = run(online | {"online.reward": f"{REWARDS}:constant", "online.tries": 3}, 2, code=1)
    assert all("after 3 samplings, only 0 of" in text for text in job.texts)
    assert not job.metrics


def test_a_faulty_reward_is_reported_with_its_prompt_and_the_run_resumes(online, tmp_path):
    online |= {"online.reward": f"{REWARDS}:breakable"}
    switch, prompt = tmp_path / "switch", rows_in(online["data.train"])[9]["prompt"][0]["content"]
    fault = ["environment", {"REWARD_SWITCH": str(switch)}]
    for kind, message in {"raise": "KeyError: 'no such thing'", "nan": "gave nan", "count": "3 values for 4"}.items():
        switch.write_text(kind)
        job = run(online, 2, code=1, fault=fault)
        assert all(part in text for text in job.texts for part in (message, "prompts.jsonl, line 10", prompt)), job.text
        assert len(job.metrics) == 2
        assert (job.output / "checkpoints/step-2").exists()
    switch.write_text("")
    unbroken = run(online | {"output": tmp_path / "unbroken"}, fault=fault)
    assert_same_curves(run(online, fault=fault).metrics, unbroken.metrics, CURVES)


POOL_REWARD = """
import multiprocessing
import time

def score(ids):
    return sum(token % 2 == 0 for token in ids) / len(ids)

def reward(completion_ids, **_):
    with multiprocessing.get_context({start_method!r}).Pool(2) as pool:
        pool.apply_async(time.sleep, [600])  # still running when the pool is terminated
        return pool.map_async(score, completion_ids).get(timeout=60)
"""


@pytest.mark.parametrize(
    ("filename", "start_method"), [("pooled.py", "forkserver"), ("math.py", "forkserver"), ("pooled.py", "fork")]
)
def test_a_reward_can_use_a_process_pool(online, tmp_path, filename, start_method):
    """math.py cannot be imported under its own name, which the standard library has."""
    (tmp_path / filename).write_text(POOL_REWARD.format(start_method=start_method))
    online |= {"train.max_steps": 1}
    expected = run(online | {"output": tmp_path / "serial"}).metrics
    settings = online | {"online.reward": f"{tmp_path / filename}:reward"}
    result = run_command(settings)
    assert "leaked" not in result.stderr
    assert_same_curves(read_metrics(online["output"]), expected, CURVES)


def test_people_label_a_round_between_two_runs(online):
    online |= {"online.reward": "human", "online.rounds": 2, "train.max_steps": 4, "online.samples": 2}
    rounds = online["output"] / "rounds"
    assert "rounds/1/labelled.jsonl" in run(online, 2, code=143).text
    assert "online.samples was 2" in run(online | {"online.samples": 3}, code=2).text
    samples = rows_in(rounds / "1/samples.jsonl")
    assert len(samples) == 8
    write_jsonl(rounds / "1/labelled.jsonl", [row | {"scores": [0, 1]} for row in samples[:5]])
    assert "rounds/2/labelled.jsonl" in run(online, code=143).text
    sampled, trained = (Round.load(rounds / "1" / name).examples for name in ("samples.npz", "round.npz"))
    assert [example.key for example in trained] == [example.key for example in sampled[:5]]

    row = rows_in(rounds / "2/samples.jsonl")[0]
    write_jsonl(rounds / "2/labelled.jsonl", [row | {"chosen": "the cat", "rejected": row["responses"][0]}])
    assert len(run(online, 2).metrics) == 4
    (edited,) = Round.load(rounds / "2/round.npz").examples
    assert make_tokenizer().decode(edited.responses[0]) == "the cat<|im_end|>\n"


@pytest.mark.parametrize(
    ("reward", "message"),
    [("missing.py:f", "no such file"), (f"{REWARDS}:absent", "has no function absent"), ("math", "no column answer")],
)
def test_a_mistake_in_the_reward_shows_before_weights_load(online, reward, message):
    assert message in run(online | {"online.reward": reward}, code=2, fault=["no_weights"]).text
