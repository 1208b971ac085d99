"""Run the command line on real DeepSpeed ranks. They are forked from a server that has done the slow imports once."""

import importlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path
from tempfile import mkstemp

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "largepref.trainer",
        "largepref.cli",
        "peft",
        "transformers.models.llama.modeling_llama",
        "torch._inductor.compile_fx",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(argv, environment, log, fault):
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if fault:
        name, *args = fault
        getattr(importlib.import_module("faults"), name)(*args)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module=r"largepref\b")
    import torch

    from largepref.cli import main

    torch.set_num_threads(1)
    sys.argv = ["largepref", *argv]
    main()


class Job:
    """`fault` names a function of faults.py, with its arguments, that each rank calls first."""

    def __init__(self, settings, ranks=1, command="train", fault=None, by_rank=None):
        self.output = Path(settings["output"])
        self.logs, self.processes = [], []
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank in range(ranks):
            own = settings | (by_rank or {}).get(rank, {})
            argv = [*command.split(), *(f"{key}={value}" for key, value in own.items())]
            environment = group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            descriptor, log = mkstemp()
            os.close(descriptor)
            self.logs.append(Path(log))
            self.processes.append(_CONTEXT.Process(target=_rank, args=(argv, environment, log, fault)))
            self.processes[-1].start()

    def wait(self, only=None):
        deadline = time.monotonic() + 240
        for rank, process in enumerate(self.processes):
            if only is None or rank == only:
                process.join(max(0, deadline - time.monotonic()))
        self.codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
            process.join()
        self.texts = [log.read_text() for log in self.logs]
        self.text = "".join(self.texts)
        for log in self.logs:
            log.unlink()
        return self

    @property
    def metrics(self):
        return read_metrics(self.output)


def read_metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def run(settings, ranks=1, code=0, **options):
    job = Job(settings, ranks, **options).wait()
    assert job.codes == [code] * ranks, job.text
    assert "Traceback" not in job.text, job.text
    return job


def run_command(settings):
    """In a new interpreter, which has a forkserver and a resource tracker of its own."""
    command = [sys.executable, "-m", "largepref", "train", *(f"{key}={value}" for key, value in settings.items())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result


def assert_same_curves(ours, theirs, names=("loss", "grad_norm", "lr"), tolerance=1e-4):
    for name in names:
        expected = [step[name] for step in theirs]
        assert [step[name] for step in ours] == pytest.approx(
            expected, rel=tolerance, abs=tolerance * (name != "lr")
        ), name
