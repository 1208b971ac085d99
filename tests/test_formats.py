"""Run directories that a release wrote must open in every later one. Add to formats/; never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest
from jobs import assert_same_curves, read_metrics, run
from tiny import write_jsonl

from largepref.export import export

FORMATS = Path(__file__).parent / "formats"
STOPPED_RUNS = sorted(path.parent.relative_to(FORMATS) for path in FORMATS.rglob("run"))
MEASUREMENT_SUFFIXES = ("time", "timestamp", "_seconds", "_per_second", "_gib")


@pytest.mark.parametrize("case", STOPPED_RUNS, ids=str)
def test_a_stopped_run_exports_and_resumes_to_its_unbroken_curve(case, tmp_path):
    """`run` was stopped halfway, on two ranks. `unbroken` has the log of the same run without a stop."""
    release_directory = shutil.copytree(FORMATS / case.parts[0], tmp_path / case.parts[0])
    output_directory = tmp_path / case / "run"
    export(output_directory, tmp_path / "exported")
    assert list((tmp_path / "exported").glob("*.safetensors"))

    settings = {"output": output_directory, "cache_dir": tmp_path / "cache"}
    job = run(
        settings, command=f"train {output_directory / 'config.yaml'}", fault=["change_directory", release_directory]
    )
    assert "resuming" in job.text
    assert list((output_directory / "model").glob("*.safetensors"))
    expected = read_metrics(tmp_path / case / "unbroken")
    names = [name for name in expected[-1] if not name.endswith(MEASUREMENT_SUFFIXES)]
    assert_same_curves(job.metrics, expected, [name for name in names if all(name in step for step in expected)])


def test_a_run_that_took_a_list_for_a_ranking_unasked_opens_once_that_is_said(recipe, tmp_path):
    data = write_jsonl(tmp_path / "lists.jsonl", [{"prompt": "why", "response": ["a cat", "the dog"]}])
    recipe |= {"data.train": data, "data.columns.ranked": "response"}
    marker = run(recipe).output / "run.json"
    facts = json.loads(marker.read_text())
    facts["settings"]["data.columns.ranked"] = None
    marker.write_text(json.dumps(facts))
    assert "finished   earlier" in run(recipe).text
