"""Run by test_kernels.py with TRITON_INTERPRET=1. The oracles are float64 torch, one sequence at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import assert_same_curves, run
from tiny import save_model

from largepref.kernels import attention, fused_attention, tiles
from largepref.kernels.fused_attention import LaunchConfig
from largepref.kernels.fused_softmax import FusedSoftmax
from largepref.model import head
from largepref.model.batch import collate
from largepref.records import Example

TOKENS = st.lists(st.integers(4, 5), min_size=1, max_size=22).map(lambda ids: np.array(ids, np.int32))


def attend_by_sequence(query, key, value, positions, window, softcap):
    """A token's ancestors are, for each lower position, the nearest earlier token that has it."""
    outputs, path = [], []
    for index, position in enumerate(positions.tolist()):
        path = [*path[:position], index]
        keys, values = (states[path[-(window or 0) :]].repeat_interleave(2, 1) for states in (key, value))
        scores = torch.einsum("hd,khd->hk", query[index], keys) * 0.3
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        outputs.append(torch.einsum("hk,khd->hd", scores.softmax(1), values))
    return torch.stack(outputs)


@settings(max_examples=12)
@given(
    st.lists(st.lists(TOKENS, min_size=2, max_size=3), min_size=1, max_size=3),
    st.sampled_from([None, 5]),
    st.sampled_from([None, 1.5]),
    st.sampled_from([16, 24]),
)
def test_attention_and_its_gradients(parts, window, softcap, head_dim):
    examples = [Example(0, prompt, tuple(responses)) for prompt, *responses in parts]
    tree = collate(examples, "shared", torch.device("cpu")).inputs["prefix_tree"]
    torch.manual_seed(0)
    states = [torch.randn(len(tree), count, head_dim, requires_grad=True) for count in (4, 2, 2)]
    upstream = torch.randn_like(states[0])
    expected = attend_by_sequence(*(each.double() for each in states), tree.positions, window, softcap).float()
    with pytest.MonkeyPatch.context() as patch:
        launches = LaunchConfig(32, 16, 4, 1), LaunchConfig(16, 32, 4, 1), LaunchConfig(16, 16, 4, 1)
        patch.setattr(fused_attention, "get_launch_configs", lambda _: launches)
        patch.setattr(tiles, "MIN_TASK_TILES", 1)
        for attend in (fused_attention.attend, attention.attend):
            actual = attend(*states, tree, 0.3, window, softcap)
            results = [(y, torch.autograd.grad(y, states, upstream, retain_graph=True)) for y in (actual, expected)]
            torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("keeps_logits", [True, False])
@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1.0, None, 1.0), (3.0, 2.0, 0.7)])
def test_softmax_and_its_gradients(monkeypatch, keeps_logits, scale, softcap, temperature):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 4 * 5120)
    torch.manual_seed(0)
    linear = torch.nn.Linear(8, 9001)
    hidden = torch.randn(4, 8, requires_grad=True)
    targets, upstream = torch.tensor([0, 5119, 5120, 9000]), torch.randn(4)
    logits = linear(hidden).double() * scale
    logits = ((logits / softcap).tanh() * softcap if softcap else logits) / temperature
    expected = logits.log_softmax(1).gather(1, targets[:, None])[:, 0].float()
    chunked = head.ChunkedHead(linear, scale, softcap)
    chunked.softmax_class = FusedSoftmax
    chunked.keeps_logits = keeps_logits
    inputs = hidden, *linear.parameters()
    results = [(y, torch.autograd.grad(y, inputs, upstream)) for y in (chunked(hidden, targets, temperature), expected)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_two_zero3_ranks_train_with_every_kernel_as_they_do_with_none(recipe, tmp_path):
    model = save_model(tmp_path / "qwen3", "qwen3", num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    recipe |= {"model.name": model, "reference.mode": "live", "train.max_steps": 3}
    plan = ["use_plan", 100, 1, 2, True, True]
    fused = run(recipe, 2, fault=["apply_all", ["interpret_fused_kernels"], plan])
    assert "fused attention, softmax, RMSNorm, RoPE, SwiGLU\n" in fused.text
    assert fused.metrics[0]["rewards/margins"] == 0  # the reference runs the same kernels
    assert_same_curves(fused.metrics, run(recipe | {"output": tmp_path / "plain"}).metrics)
