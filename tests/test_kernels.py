"""The fused kernels, without a GPU: in Triton's interpreter, compiled for Hopper, and behind the start-up probe."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_model import CPU, EXAMPLES, SHARED, one_at_a_time, with_gradients
from tiny import make_model

from largepref.kernels import attention
from largepref.kernels.softmax import Softmax
from largepref.model import fusions
from largepref.model.probe import choose_kernels, choose_path
from largepref.model.scorer import Scorer

ALL_FUSED = "fused attention, softmax, RMSNorm, RoPE, SwiGLU"


@pytest.mark.parametrize(("script", "interpret"), [("interpreted.py", "1"), ("compiled.py", "0")])
def test_triton_kernels(script, interpret):
    """In a process of its own, as Triton reads TRITON_INTERPRET when a kernel is defined."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", Path(__file__).with_name("triton_cases") / script]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": interpret}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def rms_norm(hidden, weight, eps):
    return weight * hidden * (hidden.square().mean(-1, keepdim=True) + eps).rsqrt()


def swiglu(gate, up):
    return gate * gate.sigmoid() * up


@pytest.fixture
def calls(monkeypatch):
    """Replaces each GPU kernel with torch code for the same formula, and records the names of those that run."""
    names = []
    kernels = {
        "fused_attend": attention.attend,
        "FusedSoftmax": Softmax,
        "fused_rms_norm": rms_norm,
        "fused_apply_rotary_pos_emb": fusions.apply_rotary_pos_emb,
        "swiglu": swiglu,
        "swiglu_packed": lambda gate_up: swiglu(*gate_up.chunk(2, -1)),
    }
    for name, kernel in kernels.items():

        def record(*args, name=name, kernel=kernel, **kwargs):
            names.append(name)
            return kernel(*args, **kwargs)

        monkeypatch.setitem(vars(fusions), name, record)  # setattr would resolve the lazy import
    return names


def probe_and_verify(kind, calls):
    """Returns the summary. `calls` is left with those of one forward pass."""
    model = make_model(kind, **SHARED[kind])
    expected = with_gradients(model, one_at_a_time(model, EXAMPLES))
    scorer = Scorer(model, CPU)
    choose_path(scorer, scorer, "auto", bool)
    summary = choose_kernels(scorer, scorer, bool)
    calls.clear()
    torch.testing.assert_close(with_gradients(model, scorer(EXAMPLES).logps), expected, atol=2e-4, rtol=1e-4)
    return summary


@pytest.mark.parametrize("kind", SHARED)
def test_a_kernel_replaces_only_modules_that_compute_its_formula(kind, calls):
    summary = probe_and_verify(kind, calls)
    assert "plain" not in summary
    if kind in ("llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "smollm3"):
        assert summary == ALL_FUSED
        assert len(set(calls)) == 5
    if kind.startswith("gemma"):
        assert summary == "fused attention, softmax, RoPE"


def test_another_model_in_the_process_keeps_its_own_forward(calls):
    probe_and_verify("llama", calls)
    calls.clear()
    one_at_a_time(make_model(), EXAMPLES)
    assert not calls


def fail_to_build(gate, up):
    raise RuntimeError("Failed to find C compiler")


def is_wrong_in_the_model(gate, up):
    return swiglu(gate, up) * (1 if gate.ndim == 2 else -1)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (fail_to_build, "RuntimeError: Failed to find C compiler"),
        (lambda gate, up: swiglu(up, gate), "its output has a relative error"),
        (lambda gate, up: swiglu(gate, up) * torch.nan, "its output has a relative error of nan"),
        (lambda gate, up: gate * gate.sigmoid().detach() * up, "its gradient has a relative error"),
        (is_wrong_in_the_model, "the fused kernels changed the model's log-probs"),
    ],
)
def test_a_kernel_that_fails_the_probe_is_replaced(calls, monkeypatch, kernel, problem):
    monkeypatch.setattr(fusions, "swiglu", kernel)
    summary = probe_and_verify("llama", calls)
    assert f"plain SwiGLU, as its kernel failed the probe ({problem}" in summary
    assert ("fused_rms_norm" in calls) == (kernel is not is_wrong_in_the_model)


def test_the_real_kernels_fall_back_where_they_cannot_run():
    assert probe_and_verify("llama", []).count("failed the probe") == 5
