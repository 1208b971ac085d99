"""The same numbers as TRL, and the same numbers however a step is split."""

import json
import math
import shutil
import signal

import pytest
import torch
from datasets import Dataset
from jobs import assert_same_curves, run
from tiny import chat_pairs, save_model, write_jsonl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer

LOGGED = "rewards/chosen rewards/rejected rewards/margins rewards/accuracies logps/chosen logps/rejected".split()


def trl_run(recipe, rows, trainer=DPOTrainer, config=DPOConfig, **options):
    """TRL reads the raw rows itself, and takes each step in one padded batch."""
    args = config(
        str(recipe["output"]) + "-trl",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=1e-3,
        warmup_steps=0.1,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        bf16=False,
        use_cpu=True,
        **{"lr_scheduler_type": "cosine", **options},
    )
    name = str(recipe["model.name"])
    plain = AutoConfig.from_pretrained(name)
    plain.attention_dropout = 0.0  # TRL leaves this kind of dropout on

    def load():
        return AutoModelForCausalLM.from_pretrained(name, config=plain, attn_implementation="eager")

    reference = {"ref_model": load()} if trainer is not CPOTrainer else {}
    tokenizer = AutoTokenizer.from_pretrained(name)
    trainer = trainer(load(), args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **reference)
    trainer.train()
    return [step | {"lr": step["learning_rate"]} for step in trainer.state.log_history if "loss" in step], trainer.model


def test_dpo_equals_trl_down_to_the_exported_weights(baseline, recipe):
    curves, model = trl_run(recipe, chat_pairs(11))
    assert len(curves) == 6
    assert curves[-1]["loss"] < 0.5  # it moved, so the comparison means something
    assert_same_curves(baseline.metrics, curves, ["loss", "grad_norm", "lr", *LOGGED[:3], *LOGGED[4:]])
    assert_same_curves(baseline.metrics[2:], curves[2:], ["rewards/accuracies"])  # before, the margins are zero
    exported = AutoModelForCausalLM.from_pretrained(baseline.output / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss.type": "ipo", "loss.length_normalize": True}, {"loss_type": "ipo"}),
        ({"loss.type": "robust"}, {"loss_type": "robust", "label_smoothing": 0.1}),
        ({"loss.type": "hinge"}, {"loss_type": "hinge"}),
        ({"loss.type": "apo_zero"}, {"loss_type": "apo_zero"}),
        ({"loss.type": "apo_down"}, {"loss_type": "apo_down"}),
        ({"loss.type": "sft"}, {"loss_type": "sft"}),
        (
            {"loss.ld_alpha": 0.3, "loss.nll_weight": 0.5},
            {"ld_alpha": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        ),
        (
            {"loss.length_normalize": True, "loss.beta": 5, "optim.schedule": "linear", "optim.weight_decay": 5},
            {"loss_type": "sigmoid_norm", "beta": 5, "lr_scheduler_type": "linear", "weight_decay": 5},
        ),
    ],
)
def test_other_settings_equal_trl(recipe, ours, theirs):
    """TRL takes a step in one pass. Here it is split over two ranks, with a pass for each pair."""
    job = run(recipe | ours | {"train.token_budget": 1}, 2)
    assert_same_curves(job.metrics, trl_run(recipe, chat_pairs(11), **theirs)[0])


@pytest.mark.parametrize(("ranks", "mode"), [(2, "cached"), (1, "live")])
def test_kto_equals_trl(recipe, tmp_path, monkeypatch, ranks, mode):
    """Every answer is good and begins alike, so the mismatched ones gain too, and the baseline is not 0."""
    pairs = chat_pairs(11)
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": i != 5} for i, row in enumerate(pairs)]
    recipe |= {"loss.type": "kto", "loss.undesirable_weight": 2, "reference.mode": mode, "train.token_budget": 70}
    job = run(recipe | {"data.train": write_jsonl(tmp_path / "labels.jsonl", rows)}, ranks)
    monkeypatch.setattr(Dataset, "shuffle", lambda self, *args, **kwargs: self)
    curves, _ = trl_run(recipe, rows, KTOTrainer, KTOConfig, undesirable_weight=2.0)
    assert curves[-1]["kl"] > 0.5
    assert_same_curves(job.metrics, curves)


def test_a_function_of_the_users_is_a_loss(baseline, recipe, tmp_path):
    code = "def mine(chosen, rejected, beta, scale):\n"
    code += "    return -(scale * beta * (chosen.ratio - rejected.ratio)).sigmoid().log()"
    (tmp_path / "loss.py").write_text(code)
    recipe |= {"loss.type": f"{tmp_path}/loss.py:mine", "loss.beta": 0.05, "loss.args.scale": 2}
    assert_same_curves(run(recipe, 2).metrics, baseline.metrics)
    assert str(tmp_path) not in (recipe["output"] / "model/README.md").read_text()
    (tmp_path / "loss.py").write_text(code + " * 2")
    assert "the loss's code has changed" in run(recipe, code=2).text
    (tmp_path / "loss.py").write_text(code + ".mean()")
    assert "one loss for each pair" in run(recipe, code=2, fault=["no_weights"]).text


@pytest.mark.parametrize(
    ("loss", "options"),
    [("simpo", {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0, "simpo_gamma": 1.0}), ("cpo", {})],
)
def test_losses_with_no_reference_equal_trl_on_plain_text(recipe, tmp_path, loss, options):
    pairs = chat_pairs(11)
    rows = [{key: " " * (key != "prompt") + turns[0]["content"] for key, turns in row.items()} for row in pairs]
    rows = [row | {"prompt": "<s>" + row["prompt"]} for row in rows]  # CPOTrainer adds a BOS where there is none
    data = write_jsonl(tmp_path / "text.jsonl", rows)
    job = run(recipe | {"loss.type": loss, "data.train": data, "data.wrap_text": False}, 2)
    assert_same_curves(job.metrics, trl_run(recipe, rows, CPOTrainer, CPOConfig, **options)[0])
    assert not (recipe["cache_dir"] / "reference").exists()


@pytest.mark.parametrize(
    ("ranks", "deepspeed", "changes"),
    [
        (2, "zero3", {}),
        (3, "zero3", {"model.activation_checkpointing": True}),
        (2, "zero3", {"model.layout": "padded", "reference.mode": "live", "train.token_budget": 150}),
        (2, "zero3", {"train.token_budget": 1, "model.activation_checkpointing": False}),
        (1, "zero3", {"model.layout": "padded", "train.token_budget": 100}),
        (2, "zero3_offload", {"reference.mode": "live", "train.token_budget": 100}),
        (1, "zero3_offload", {"model.activation_checkpointing": True}),
        (2, "zero2", {"train.token_budget": 100, "model.activation_checkpointing": True}),
        (1, "zero2", {"reference.mode": "live"}),
    ],
)
def test_curves_do_not_depend_on_the_split(baseline, recipe, shelf, ranks, deepspeed, changes):
    changes |= {"deepspeed": shelf / f"{deepspeed}.json", "reference.deepspeed": shelf / "reference.json"}
    job = run(recipe | changes, ranks)
    assert job.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert_same_curves(job.metrics, baseline.metrics, ["loss", "grad_norm", "lr", "rewards/margins", "logps/chosen"])


@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 0},
        {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        {"stage": 3, "reduce_scatter": True, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    ],
)
def test_a_config_written_for_transformers_works(baseline, recipe, tmp_path, zero):
    auto = dict.fromkeys
    config = {
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": auto(["lr", "betas", "eps", "weight_decay"], "auto")},
        "scheduler": {"type": "WarmupCosineLR", "params": auto(["total_num_steps", "warmup_num_steps"], "auto")},
        "zero_optimization": zero,
        **auto(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
        "gradient_clipping": "auto",
    }
    (tmp_path / "own.json").write_text(json.dumps(config))
    job = run(recipe | {"deepspeed": tmp_path / "own.json", "train.token_budget": 100}, 2)
    assert_same_curves(job.metrics, baseline.metrics)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_layers_give_the_same_curves_and_serve_every_batch(baseline, recipe):
    job = run(recipe | {"model.compile": True}, 2, fault=["compiled_after", 1])
    assert_same_curves(job.metrics, baseline.metrics)


def test_some_layers_recomputed_give_the_same_curves(baseline, recipe):
    job = run(recipe, 2, fault=["use_plan", 2048, 1, 2, True, True])
    assert "1 of 2 layers recomputed" in job.text
    assert_same_curves(job.metrics, baseline.metrics)


@pytest.mark.parametrize("mode", ["cached", "live"])
def test_bf16_starts_at_ln_2_and_stays_near_fp32(baseline, recipe, mode):
    job = run(recipe | {"model.precision": "bf16", "reference.mode": mode}, 2, fault=["require_sharded"])
    assert job.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert_same_curves(job.metrics, baseline.metrics, ["loss"], 0.05)


@pytest.mark.parametrize("deepspeed", ["zero3", "zero2", "zero3_offload"])
def test_bf16_gradients_are_summed_in_fp32(recipe, shelf, tmp_path, deepspeed):
    """A step of 64 copies of a pair, one a pass, has the gradient of that pair. Summed in bf16, it is off by 1e-2."""
    recipe |= {"model.precision": "bf16", "deepspeed": shelf / f"{deepspeed}.json", "loss.type": "simpo"}
    recipe |= {"train.token_budget": 1, "train.max_steps": 1}
    norms = []
    for copies in (2, 64):
        data = write_jsonl(tmp_path / "copies.jsonl", chat_pairs(1) * copies)
        job = run(recipe | {"data.train": data, "train.batch_size": copies, "output": tmp_path / str(copies)}, 2)
        norms.append(job.metrics[0]["grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "shape", "layout"),
    [
        ("mixtral", {"num_local_experts": 16, "num_experts_per_tok": 2}, "shared"),
        ("gpt2", {"resid_pdrop": 0.5, "head_dim": ..., "num_key_value_heads": ...}, "shared"),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}, "shared"),
        ("bloom", {"head_dim": ...}, "padded, because"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "padded, because"),
    ],
)
def test_architectures_train_on_two_ranks_as_in_trl(recipe, tmp_path, kind, shape, layout):
    """With 16 experts and a pair a pass, the ranks use different experts."""
    recipe |= {"model.name": save_model(tmp_path / kind, kind, **shape), "model.router_loss": 0}
    job = run(recipe | {"train.token_budget": 1}, 2, fault=["use_plan", 1, 1, 2, True, True])
    assert f"layout     {layout}" in job.text
    curves, model = trl_run(recipe, chat_pairs(11), router_aux_loss_coef=0.0)
    assert_same_curves(job.metrics, curves)
    ids = torch.arange(5, 25)[None]
    exported = AutoModelForCausalLM.from_pretrained(job.output / "model", attn_implementation="eager")
    torch.testing.assert_close(exported(ids).logits, model.eval()(ids).logits, atol=5e-3, rtol=0)


def test_a_bf16_model_with_fp32_parameters_trains_alike_on_two_ranks(recipe, tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    recipe |= {"model.name": save_model(tmp_path / "glm", "glm4_moe", **experts), "model.precision": "bf16"}
    recipe |= {"deepspeed": "zero3", "train.token_budget": 1, "train.max_steps": 2}
    assert_same_curves(run(recipe, 2).metrics, run(recipe | {"output": tmp_path / "one"}).metrics, tolerance=1e-3)


def test_a_moving_reference_equals_trl_across_resumes(recipe, shelf):
    recipe |= {"reference.sync_every": 2}
    run(recipe, 2, code=143, fault=["signal_at", 3, signal.SIGTERM])
    run(recipe | {"deepspeed": shelf / "zero2.json"}, 3, code=143, fault=["signal_at", 2, signal.SIGTERM])
    curves, _ = trl_run(recipe, chat_pairs(11), sync_ref_model=True, ref_model_sync_steps=2)
    assert_same_curves(run(recipe).metrics, curves, ["loss", "grad_norm", "rewards/chosen"])
