"""A run as its user sees it: what it prints and writes, and how it refuses."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs import assert_same_curves, free_port, read_metrics, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import chat_pairs, make_model, make_tokenizer, save_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from largepref import load_config


def test_the_real_launcher_is_quiet_and_gives_the_same_run(baseline, recipe):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", "2", "--master_port", str(free_port())]
    words = [f"{key}={value}" for key, value in (recipe | {"deepspeed": "zero3"}).items()]
    result = subprocess.run([*launcher, "--module", "largepref", "train", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_same_curves(read_metrics(recipe["output"]), baseline.metrics)
    assert result.stderr.count("ZeRO-3 on 2 cpu ranks") == 1
    assert len(result.stderr.splitlines()) < 15, result.stderr
    assert "\r" not in result.stderr
    assert "Warning" not in result.stderr


def test_python_can_train_twice_in_one_process(baseline, recipe, tmp_path):
    script = (
        "import json, os, sys, largepref, transformers\n"
        "recipe = json.loads(sys.argv[1])\n"
        "first = largepref.train(recipe)\n"
        "assert 'LOCAL_RANK' not in os.environ\n"
        "second = largepref.train(recipe | {'model.name': first, 'output': sys.argv[2]})\n"
        "assert largepref.evaluate(recipe | {'model.name': first})['accuracy']['all']['value'] == 1\n"
        "assert all(p.numel() for p in transformers.AutoModelForCausalLM.from_pretrained(second).parameters())\n"
    )
    subprocess.run([sys.executable, "-c", script, json.dumps(recipe, default=str), tmp_path / "second"], check=True)
    assert_same_curves(read_metrics(recipe["output"]), baseline.metrics)
    assert read_metrics(tmp_path / "second")[0]["loss"] == pytest.approx(math.log(2))


def test_tensorboard_shows_the_values_of_the_log(baseline):
    board = EventAccumulator(str(baseline.output / "tensorboard")).Reload()
    names = set(baseline.metrics[0]) - {"step", "time", "timestamp"}
    assert names >= {"lengths/chosen", "pairs_per_second", "tokens_per_second", "peak_memory_gib"}
    assert set(board.Tags()["scalars"]) == names
    for name in names:
        assert [event.step for event in board.Scalars(name)] == [1, 2, 3, 4, 5, 6]
        assert [event.value for event in board.Scalars(name)] == pytest.approx(
            [step[name] for step in baseline.metrics]
        )


def test_the_run_keeps_its_settings_and_the_sources_description(baseline, shelf):
    assert load_config(baseline.output / "config.yaml").optim.lr == 1e-3
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        exported, source = (
            json.loads((folder / name).read_text()) for folder in (baseline.output / "model", shelf / "llama")
        )
        assert exported == source
    assert AutoTokenizer.from_pretrained(baseline.output / "model").chat_template == make_tokenizer().chat_template
    assert str(shelf) not in (baseline.output / "model/README.md").read_text()


def _identical_pairs(folder):
    return write_jsonl(folder / "same.jsonl", [{"prompt": "p", "chosen": "a", "rejected": "a"}])


def _without(name):
    def make(folder):
        for path in save_model(folder / "partial").glob(name):
            path.unlink()
        return folder / "partial"

    return make


def _json(content):
    def make(folder):
        (folder / "ds.json").write_text(json.dumps(content))
        return folder / "ds.json"

    return make


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.train", "missing.jsonl", "no such file or folder: missing.jsonl"),
        ("data.train", _identical_pairs, "1 identical answers, first at"),
        ("model.name", "nobody/no-such-model", "nobody/no-such-model"),
        ("model.name", _without("*.safetensors"), "has no weights"),
        ("model.name", _without("tokenizer*"), "tokenizer"),
        ("reference.model", lambda folder: save_model(folder / "small", vocab_size=50), "has 50 embeddings"),
        ("model.lora.targets", "[q_prj]", "have no q_prj, only down_proj"),
        ("output", "/proc/run", "output: cannot write to the folder /proc/run"),
        ("deepspeed", _json({"zero_optimization": {"stage": 3, "ofload": 1}}), "ofload"),
        ("deepspeed", _json({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 4}), "not 4 x 4 x 2"),
    ],
)
def test_a_mistake_ends_every_rank_before_weights_load(recipe, tmp_path, key, value, message):
    job = run(recipe | {key: value(tmp_path) if callable(value) else value}, 2, code=2, fault=["no_weights"])
    assert all(message in text for text in job.texts), job.text


def test_a_mistake_on_one_machine_ends_all(recipe, tmp_path):
    job = run(recipe, 2, code=2, by_rank={1: {"data.train": "missing.jsonl"}})
    assert "missing.jsonl (on rank 1)" in job.texts[0]
    job = run(recipe, 2, code=2, by_rank={1: {"data.train": write_jsonl(tmp_path / "other.jsonl", chat_pairs(11, 1))}})
    assert "differs between the machines" in job.texts[0]


def test_missing_weights_are_not_filled_with_noise(recipe, tmp_path):
    save_model(tmp_path / "headless")
    make_model().model.save_pretrained(tmp_path / "headless")
    assert "lm_head.weight" in run(recipe | {"model.name": tmp_path / "headless"}, 2, code=2).text


def test_out_of_memory_names_the_settings(recipe):
    text = run(recipe | {"train.token_budget": 512, "reference.mode": "live"}, code=1, fault=["out_of_memory"]).text
    assert all(advice in text for advice in ("train.token_budget=256", "reference.mode=cached", "zero3_offload"))


def test_the_reference_cache_follows_weights_and_tokens(baseline, recipe, shelf, tmp_path):
    model = shutil.copytree(shelf / "llama", tmp_path / "model")
    recipe |= {"model.name": model}

    def scored(name, changes):
        job = run(recipe | changes | {"output": tmp_path / name}, fault=["require_freed_reference"])
        assert job.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
        return int(job.text.split("cached (")[1].split()[0])

    assert scored("part", {"train.max_steps": 1}) == 4
    assert scored("rest", {}) == 7
    assert_same_curves(read_metrics(tmp_path / "rest"), baseline.metrics)
    assert scored("other-beta", {"loss.beta": 0.3, "optim.lr": 1e-4}) == 0
    (cache,) = (recipe["cache_dir"] / "reference").glob("*.npz")
    cache.write_bytes(cache.read_bytes()[:-40])
    assert scored("damaged", {}) == 11
    assert scored("cut", {"data.max_length": 32}) == 11
    make_model(seed=1, attention_dropout=0.3, tie_word_embeddings=True).save_pretrained(model)
    assert scored("new-weights", {}) == 11


def test_another_model_can_be_the_reference(recipe, tmp_path):
    recipe |= {"reference.model": save_model(tmp_path / "bloom", "bloom", head_dim=...)}
    cached = run(recipe, fault=["require_one_model"]).metrics
    assert abs(cached[0]["rewards/chosen"]) > 0.01
    assert_same_curves(run(recipe | {"reference.mode": "live", "output": tmp_path / "live"}, 2).metrics, cached)


def test_seven_pairs_and_one_eval_pair_on_two_ranks_count_once(recipe, tmp_path):
    rows = chat_pairs(8)
    recipe |= {
        "data.train": write_jsonl(tmp_path / "a.jsonl", rows[:7]),
        "data.eval": write_jsonl(tmp_path / "b.jsonl", rows[7:]),
    }
    last = run(recipe | {"train.batch_size": 6, "train.epochs": 1, "optim.warmup": 0}, 2).metrics[-1]
    tokenizer = make_tokenizer()

    def logp(folder, row, side):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"]])
        labels = ids.clone()
        labels[0, : len(prompt)] = -100
        length = ids.shape[1] - len(prompt)
        return -AutoModelForCausalLM.from_pretrained(folder)(ids, labels=labels).loss.item() * length, length

    assert last["lengths/chosen"] == logp(recipe["model.name"], rows[6], "chosen")[1]
    trained, start = (
        logp(folder, rows[7], "chosen")[0] for folder in (recipe["output"] / "model", recipe["model.name"])
    )
    assert last["eval/logps/chosen"] == pytest.approx(trained, rel=1e-5)
    assert last["eval/rewards/chosen"] == pytest.approx(0.1 * (trained - start), abs=1e-4)


def test_longrope_does_not_couple_a_pair_to_its_batch(recipe, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 100.0}
    shape = {"rope_parameters": rope, "original_max_position_embeddings": 40, "head_dim": ...}
    recipe |= {"model.name": save_model(tmp_path / "phi3", "phi3", **shape)}
    assert_same_curves(run(recipe).metrics, run(recipe | {"output": tmp_path / "two"}, 2).metrics, ["logps/chosen"])


def test_weights_of_another_shape_end_every_rank(recipe, tmp_path):
    make_model(vocab_size=410).config.save_pretrained(save_model(tmp_path / "stale"))
    job = run(recipe | {"model.name": tmp_path / "stale"}, 2, code=2)
    assert all("other shapes" in text for text in job.texts)


def test_ranks_started_by_srun_form_one_job(baseline, recipe):
    assert_same_curves(run(recipe, 2, fault=["as_under_srun"]).metrics, baseline.metrics)


def test_a_models_own_code_runs_only_when_asked_for(recipe, tmp_path):
    model = save_model(tmp_path / "custom")
    (model / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    recipe |= {"model.name": model, "train.max_steps": 1}
    assert "model.trust_remote_code=true" in run(recipe, code=2).text
    assert not (tmp_path / "ran").exists()
    run(recipe | {"model.trust_remote_code": True})
    assert (tmp_path / "ran").exists()
    assert (recipe["output"] / "model/own.py").exists()


def test_no_secret_and_no_pickle_is_written(baseline):
    for path in baseline.output.parent.rglob("*"):  # the run, and its cache
        if path.is_file():
            content = path.read_bytes()
            assert os.environ["HF_TOKEN"].encode() not in content
            assert not content.startswith((b"\x80\x02", b"\x80\x04", b"\x80\x05"))
            assert b"data.pkl" not in content


def test_a_port_in_use_is_named(recipe):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        group = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        assert "--master_port" in run(recipe, code=2, fault=["environment", group]).text
