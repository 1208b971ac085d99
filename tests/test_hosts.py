"""The scripts in launch/, on two network namespaces as two machines."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import assert_same_curves, read_metrics

ROOT = Path(__file__).parents[1]
ISOLATED = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
PROGRAMS = {"no_ssh": ["unshare", "ip"], "pdsh": ["unshare", "ip", "pdsh", "/usr/sbin/sshd"]}


@pytest.mark.parametrize("launcher", PROGRAMS)
def test_two_hosts_give_the_curve_of_one_process(baseline, recipe, tmp_path, launcher):
    if missing := [name for name in PROGRAMS[launcher] if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make network namespaces")
    # The cache is on each machine's own disk. The output's name would not survive a shell.
    recipe |= {"cache_dir": tmp_path / "local/cache", "output": tmp_path / "it's $HOME;[run]"}
    command = [*ISOLATED, ROOT / "tests/two_hosts.sh", launcher, tmp_path, *(f"{k}={v}" for k, v in recipe.items())]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, env=os.environ | {"PATH": path})
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ZeRO-3 on 2 cpu ranks" in result.stdout + result.stderr
    assert_same_curves(read_metrics(recipe["output"]), baseline.metrics)
    assert (recipe["output"] / "model/model.safetensors").exists()


def test_the_slurm_script_starts_each_node_and_asks_for_a_stop_when_warned(tmp_path):
    """Slurm and the launcher are stand-ins here, which record what they are asked."""
    stand_ins = {
        "scontrol": "printf 'a\\nb\\n'",
        "srun": f'SLURM_NODEID=1 "$@"; kill -USR1 $PPID; until [ -e {tmp_path}/run/STOP ]; do sleep .1; done; exit 143',
        "deepspeed": 'echo "$@"; cat "$2"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURM_GPUS_ON_NODE": "4"}
    environment = job | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["launch/slurm.sh", tmp_path / "run", "r.yaml"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 143
    assert "--no_ssh --node_rank 1 --master_addr a " in result.stdout
    assert result.stdout.endswith(f"train r.yaml output={tmp_path}/run\na slots=4\nb slots=4\n")
