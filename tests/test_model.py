"""The scorer against each architecture's own forward pass, one sequence at a time."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import Operators
from tiny import SHAPE, make_model
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from largepref.engine.products import ProductsInFp32
from largepref.errors import UserError
from largepref.kernels import attention
from largepref.model import architectures, head
from largepref.model.batch import collate
from largepref.model.files import ModelFiles
from largepref.model.layers import layers_of
from largepref.model.load import load_model
from largepref.model.probe import choose_path
from largepref.model.scorer import Scorer
from largepref.model.shape import shape_of
from largepref.records import Example, MicroBatchPlan

CPU = torch.device("cpu")
WINDOW = {"sliding_window": 4}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
NO_GROUPS = {"head_dim": ..., "num_key_value_heads": ...}
SHARED = {
    "cohere": {"logit_scale": 0.5},
    "cohere2": MIXED | {"head_dim": ...},
    "gemma": {},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED,
    "glm4": {},
    "gpt2": NO_GROUPS | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": NO_GROUPS,
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.7},
    "llama": {"attention_dropout": 0.5},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 4, "router_jitter_noise": 0.5},
    "olmo2": {},
    "olmo3": MIXED,
    "olmoe": EXPERTS,
    "phi": {},
    "phi3": WINDOW | {"head_dim": ...},
    "qwen2": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW,
    "qwen3_moe": QWEN_WINDOW | EXPERTS | {"moe_intermediate_size": 16},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
    "starcoder2": WINDOW,
}
PADDED = {
    "bloom": {"head_dim": ...},
    "falcon": NO_GROUPS | {"alibi": True},
    "gpt_oss": MIXED | {"num_local_experts": 4},
    "jamba": EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "qwen2_moe": QWEN_WINDOW | EXPERTS | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "roberta": {"is_decoder": True},  # has layers between its backbone and its head
}


def examples_of(shapes):
    rng = np.random.default_rng(0)
    tokens = [[rng.integers(4, 400, count, dtype=np.int32) for count in shape] for shape in shapes]
    return [Example(0, prompt, tuple(rest), tuple(range(len(rest)))) for prompt, *rest in tokens]


EXAMPLES = examples_of([(9, 12, 3), (1, 1, 7), (6, 8, 1, 5)])
# It begins as the first does, and so do its answers.
EXAMPLES.append(Example(0, EXAMPLES[0].prompt[:6], (EXAMPLES[0].responses[0], EXAMPLES[0].responses[0][:7])))


def one_at_a_time(model, examples):
    rows = []
    for example in examples:
        for response in example.responses:
            ids = torch.tensor([*example.prompt, *response])
            logps = model(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            rows.append(logps.gather(1, ids[1:, None])[len(example.prompt) - 1 :, 0])
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def with_gradients(model, logps):
    weights = torch.linspace(-1, 1, logps.numel()).view_as(logps)
    return logps, torch.autograd.grad((logps * weights).sum(), list(model.parameters()), materialize_grads=True)


def assert_exact(model, layout):
    expected = with_gradients(model, one_at_a_time(model, EXAMPLES))
    scorer = Scorer(model.train(), CPU)
    scorer.apply_plan(MicroBatchPlan(1, scorer.layer_count, keeps_attention=True))
    summary = choose_path(scorer, scorer, "auto", bool)
    assert scorer.layout == layout
    torch.testing.assert_close(with_gradients(model, scorer(EXAMPLES).logps), expected, atol=2e-4, rtol=1e-4)
    return summary


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setitem(attention.QUERY_BLOCK, "cpu", 5)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)


def test_every_sharing_architecture_is_tested():
    assert {*SHARED, "gemma3"} == architectures.SHARING


@pytest.mark.parametrize("kind", SHARED)
def test_shared_layout_is_exact(kind):
    assert assert_exact(make_model(kind, **SHARED[kind]), "shared") == "shared"


def test_shared_layout_is_exact_for_a_model_with_a_vision_tower():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=SHAPE | MIXED, vision_config=vision)
    assert assert_exact(AutoModelForCausalLM.from_config(config).eval(), "shared") == "shared"


@pytest.mark.parametrize("kind", PADDED)
def test_other_architectures_fall_back_and_are_exact(kind):
    summary = assert_exact(make_model(kind, **PADDED[kind]), "padded")
    assert f"not known to be exact for {kind}" in summary
    assert ("full logits" in summary) == (kind == "roberta")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_catches_a_model_wrongly_thought_to_share(monkeypatch, dtype):
    monkeypatch.setattr(architectures, "SHARING", {"lfm2"})
    scorer = Scorer(make_model("lfm2", **PADDED["lfm2"]).to(dtype), CPU)
    assert "did not reproduce" in choose_path(scorer, scorer, "auto", bool)
    with pytest.raises(UserError, match=r"model\.layout=shared"):
        choose_path(scorer, scorer, "shared", bool)


def test_loading_selects_no_hub_kernels(shelf, monkeypatch):
    requests = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, enabled, *__, **___: requests.append(enabled))
    load_model(ModelFiles("model.name", str(shelf / "llama"), False), torch.float32)
    assert requests == [False]


def test_an_encoder_is_refused():
    scorer = Scorer(make_model("bert"), CPU)
    with pytest.raises(UserError, match="not a causal language model"):
        choose_path(scorer, scorer, "auto", bool)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(1, 14), min_size=2, max_size=4), min_size=1, max_size=4), st.booleans())
def test_log_probs_do_not_depend_on_the_batch(shapes, shared):
    model, examples = make_model("mistral", **WINDOW), examples_of(shapes)
    expected, scorer = one_at_a_time(model, examples), Scorer(model, CPU)
    scorer.use("shared" if shared else "padded", chunked=True)
    torch.testing.assert_close(scorer(examples).logps, expected, atol=1e-4, rtol=0)


TWO_WORDS = st.lists(st.integers(4, 5), min_size=1, max_size=7).map(lambda ids: np.array(ids, np.int32))


@settings(max_examples=40)
@given(st.lists(st.lists(TWO_WORDS, min_size=2, max_size=4), min_size=1, max_size=5))
def test_every_common_beginning_is_computed_once_and_exactly(parts):
    model, examples = make_model("mistral", **WINDOW), [Example(0, prompt, tuple(rest)) for prompt, *rest in parts]
    expected, scorer = with_gradients(model, one_at_a_time(model, examples)), Scorer(model, CPU)
    scorer.apply_plan(MicroBatchPlan(1, 1, keeps_attention=True, keeps_logits=True))
    scorer.use("shared", chunked=True)
    torch.testing.assert_close(with_gradients(model, scorer(examples).logps), expected, atol=2e-4, rtol=1e-4)
    inputs = [(*prompt, *response[:-1]) for prompt, *rest in parts for response in rest]
    beginnings = {ids[:length] for ids in inputs for length in range(1, len(ids) + 1)}
    assert collate(examples, "shared", CPU).inputs["input_ids"].numel() == len(beginnings)


def operators_of(layout, recomputed, *, backward=True, keep_attention=True):
    model = make_model()
    model.set_attn_implementation("sdpa")
    scorer = Scorer(model, CPU)
    scorer.apply_plan(MicroBatchPlan(1, recomputed, keeps_attention=keep_attention))
    scorer.use(layout, chunked=True)
    with Operators() as seen:
        total = scorer(EXAMPLES).logps.sum()
        if backward:
            total.backward()
    return seen


@pytest.mark.parametrize(("recomputed", "keep_attention"), [(0, True), (1, True), (2, True), (2, False)])
@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_the_chosen_layers_are_recomputed_but_not_their_attention(layout, recomputed, keep_attention):
    counts = operators_of(layout, recomputed, keep_attention=keep_attention).counts
    assert counts["aten::silu"] == 2 + recomputed
    attended = sum(count for name, count in counts.items() if "attention" in name and "backward" not in name)
    assert attended == (2 if keep_attention else 4)


def test_a_shared_pass_never_waits_for_a_value_from_the_device():
    counts = operators_of("shared", 2).counts
    assert counts["aten::mm"]
    assert not counts.keys() & {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal"}


def test_the_last_feed_forward_takes_only_the_positions_that_predict():
    inputs = collate(EXAMPLES, "shared", CPU).inputs
    tokens, predicting = inputs["input_ids"].numel(), len(inputs["predicting"])
    assert predicting < tokens
    assert operators_of("shared", 0, backward=False).product_rows[:14] == [tokens] * 11 + [predicting] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", SHARED)
def test_a_layer_keeps_no_more_than_the_memory_sums_say(tmp_path, kind, dtype):
    wide = {"intermediate_size": 112} | ({"moe_intermediate_size": 56} if kind == "qwen3_moe" else {})
    model, kept = make_model(kind, **SHARED[kind] | wide).to(dtype), {}
    scorer, examples = Scorer(model, CPU), examples_of([(90, 9, 9)])
    scorer.use("shared", chunked=True)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    first, hooks = layers_of(model)[0], torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    first.register_forward_pre_hook(lambda *_: hooks.__enter__())
    first.register_forward_hook(lambda *_: hooks.__exit__())
    scorer(examples)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    measured = sum(size for place, size in kept.items() if place not in weights) / examples[0].size
    model.config.save_pretrained(tmp_path)
    assert 0.4 < measured / shape_of(ModelFiles("model.name", str(tmp_path), False)).kept_bytes(dtype.itemsize) <= 1


def test_a_temperature_is_applied_in_fp32_as_in_sampling():
    torch.manual_seed(0)
    linear, targets = torch.nn.Linear(4, 200).bfloat16(), torch.randint(200, (9,))
    hidden = (20 * torch.randn(9, 4)).bfloat16()
    expected = (linear(hidden).float() / 0.7).log_softmax(1).gather(1, targets[:, None])[:, 0]
    torch.testing.assert_close(head.ChunkedHead(linear, 1.0, None)(hidden, targets, 0.7), expected)


def test_the_head_has_the_gradient_of_scaled_capped_and_cooled_logits():
    torch.manual_seed(0)
    linear, hidden, targets = torch.nn.Linear(4, 200), torch.randn(9, 4), torch.randint(200, (9,))
    logits = torch.tanh(linear(hidden) * 3 / 2) * 2 / 0.7
    expected = with_gradients(linear, logits.log_softmax(1).gather(1, targets[:, None])[:, 0])
    torch.testing.assert_close(with_gradients(linear, head.ChunkedHead(linear, 3, 2)(hidden, targets, 0.7)), expected)


def test_the_head_never_holds_more_than_a_chunk(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1 << 20)
    hidden, targets = torch.randn(512, 4, requires_grad=True), torch.randint(152_000, (512,))
    chunked = head.ChunkedHead(torch.nn.Linear(4, 152_000), 1.0, None)
    with profile(profile_memory=True) as recording:
        chunked(hidden, targets).sum().backward()
    allocations = [event.self_cpu_memory_usage for event in recording.events()]
    assert max(allocations) == 4 << 20  # the whole would be 311 MB


@pytest.mark.parametrize(("keeps_logits", "product_count"), [(True, 3), (False, 4)])
def test_kept_logits_save_a_product_and_change_no_bit(monkeypatch, keeps_logits, product_count):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1 << 20)
    torch.manual_seed(0)
    linear, hidden, targets = torch.nn.Linear(4, 200, bias=False), torch.randn(9, 4), torch.randint(200, (9,))
    chunked = head.ChunkedHead(linear, 1.0, None)
    expected = with_gradients(linear, chunked(hidden, targets, 0.7))
    chunked.keeps_logits = keeps_logits
    with Operators() as seen:
        torch.testing.assert_close(with_gradients(linear, chunked(hidden, targets, 0.7)), expected, atol=0, rtol=0)
    assert sum(count for name, count in seen.counts.items() if "mm" in name) == product_count


def test_the_hidden_gradient_is_as_exact_in_many_chunks_as_in_one(monkeypatch):
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 8192, bias=False).bfloat16()
    hidden, targets = torch.randn(16, 64).bfloat16().requires_grad_(), torch.randint(8192, (16,))
    logits = hidden.double() @ linear.weight.double().T
    (expected,) = torch.autograd.grad(logits.log_softmax(1).gather(1, targets[:, None]).sum(), hidden)
    errors = []
    for chunk_logits in (1, 1 << 20):
        monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", chunk_logits)
        (actual,) = torch.autograd.grad(head.ChunkedHead(linear, 1.0, None)(hidden, targets).sum(), hidden)
        errors.append((actual - expected).double().norm())
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_bf16_products_taken_in_fp32_are_those_of_torch(layout):
    model = make_model()
    model.set_attn_implementation("sdpa")
    scorer, results = Scorer(model.bfloat16(), CPU), []
    scorer.use(layout, chunked=True)
    for products in (nullcontext(), ProductsInFp32()):
        with products:
            logps = scorer(EXAMPLES).logps
            results.append([logps, *torch.autograd.grad(logps.sum(), list(model.parameters()))])
    for theirs, ours in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).float().norm() < 0.03 * theirs.float().norm()
