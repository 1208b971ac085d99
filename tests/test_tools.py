import subprocess
import sys
from pathlib import Path

import pytest
import settings_page
from tiny import save_model

ROOT = Path(__file__).parents[1]


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == settings_page.page()


def test_the_gpu_check_runs_as_a_rehearsal():
    result = subprocess.run([sys.executable, ROOT / "tools/gpu_check.py", "--rehearse"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "15 passed, 0 failed" in result.stdout


@pytest.mark.parametrize("options", ["llama-8b --ranks 8 --tokens 16000", "qwen3-1.7b --tokens 4000"])
def test_the_memory_estimate_is_within_a_tenth_of_a_traced_gpu_step(options):
    command = [sys.executable, ROOT / "tools/trace_step.py", *options.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    traced, estimated = (float(line.split()[-1]) for line in result.stdout.splitlines()[-2:])
    assert traced <= estimated < 1.1 * traced


def test_the_benchmark_gives_trl_the_same_tokens(shelf, tmp_path):
    options = "--precision fp32 --batch-size 4 --repeats 1 --micro-batch-sizes 2 --model".split()
    command = [sys.executable, ROOT / "tools/benchmark.py", shelf / "pairs.jsonl", *options, save_model(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    *_, loss_gap = result.stdout.strip("|\n").split("|")
    assert float(loss_gap) < 1e-4
