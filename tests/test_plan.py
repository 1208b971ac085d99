import json

import pytest
from transformers import LlamaConfig

from largepref import load_config
from largepref.planning import Hardware, plan

LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


def planned(folder, shape, devices, host_gib=2000, **settings):
    LlamaConfig(**LLAMA, **SHAPES[shape]).save_pretrained(folder)  # no weights
    config = load_config({"model.name": folder, "data.train": "unread", **settings})
    return json.loads(plan(config, Hardware(devices, 8, 80, host_gib, cpu=False), as_json=True))


def test_state_is_counted_from_the_config_and_shared_by_the_ranks(tmp_path):
    result = planned(tmp_path, "8b", 8)
    assert result["parameters"] == 8_030_261_248
    parts = result["configs"]["zero3"]["parts"]["device"]
    assert parts["weights"] + parts["master weights and AdamW"] == pytest.approx(14 * 8_030_261_248 / 8 / 2**30)
    assert planned(tmp_path, "8b", 8, **{"model.lora.rank": 16})["parameters"] == 8_030_261_248 + 41_943_040


@pytest.mark.parametrize(
    ("shape", "devices", "host_gib", "use"),
    [("8b", 8, 2000, "zero3"), ("8b", 1, 2000, "zero3_offload"), ("8b", 1, 100, "zero3_nvme"), ("70b", 1, 100, None)],
)
def test_it_names_the_config_that_fits(tmp_path, shape, devices, host_gib, use):
    assert planned(tmp_path, shape, devices, host_gib)["use"] == use


def option(folder, shape, devices, **settings):
    return planned(folder, shape, devices, **settings)["configs"]["zero3"]


def test_auto_recomputes_only_the_layers_that_memory_forces(tmp_path):
    settings = {"train.batch_size": 512}
    found = [option(tmp_path, "8b", 8, **settings, **{"train.token_budget": budget}) for budget in (4096, 12288, 16384)]
    assert 0 == found[0]["recomputed_layers"] < found[1]["recomputed_layers"] < found[2]["recomputed_layers"] < 32
    for each in found[1:]:  # one more layer's activations would not fit
        assert 72 - each["tokens"] * 140_000 / 2**30 < each["device_gib"] <= 72
    assert option(tmp_path, "8b", 8, **settings, **{"model.activation_checkpointing": True})["recomputed_layers"] == 32


def test_the_token_budget_halves_before_layers_are_recomputed_and_never_falls_under_a_pair(tmp_path):
    settings = {"train.batch_size": 4096}
    small = option(tmp_path, "8b", 8, **settings)
    assert 8192 <= small["tokens"] < 16384
    assert small["recomputed_layers"] == 0
    found = [option(tmp_path, "70b", devices, **settings) for devices in (256, 28, 16)]
    assert [each["fits"] for each in found] == [True, True, False]
    assert 8192 == found[0]["tokens"] > found[1]["tokens"] > found[2]["tokens"] == 4096
    assert found[0]["recomputed_layers"] < found[1]["recomputed_layers"] == 80
    assert ["attention included" in each["passes"] for each in found] == [False, False, True]


def test_a_local_reward_model_is_counted(tmp_path):
    online = {"online.reward": str(tmp_path), "loss.type": "dapo"}
    parts = option(tmp_path, "8b", 8, **online)["parts"]["device"]
    assert parts["reward models and judges"] == pytest.approx(2 * (8_030_261_248 - 128254 * 4096) / 2**30)


def test_sampling_does_not_lower_the_token_budget(tmp_path):
    online = {"online.reward": "math", "loss.type": "dapo", "model.lora.rank": 16}
    online |= {"model.activation_checkpointing": True}
    LlamaConfig(**LLAMA, **SHAPES["8b"]).save_pretrained(tmp_path)
    config = load_config({"model.name": tmp_path, **online})
    found = json.loads(plan(config, Hardware(1, 1, 40, 100, cpu=False), as_json=True))
    assert (found["use"], found["tokens"]) == ("zero3", 16384)
