"""Run the trainers in turn on the same tokens, and tabulate their results."""

import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import batched, cycle, islice
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory, TemporaryFile

import largepref
from benchmarking.protocol import ON_GPU, RESULT_PREFIX, Pair, Request, Result
from largepref.inputs import read_inputs

MODULES = {"largepref": "run_largepref", "ms-swift": "run_swift", "TRL": "run_trl"}
MAX_LENGTH = 8192
Runs = dict[str, dict[str, list[Result]]]  # by data set, then by trainer


def tokenize_steps(model: str, file: str, batch_size: int, step_count: int) -> list[list[Pair]]:
    """The first steps of a shuffled file. A short file is repeated."""
    with TemporaryDirectory() as directory:
        settings = {"model.name": model, "data": {"train": file, "max_length": MAX_LENGTH}, "cache_dir": directory}
        store = read_inputs(largepref.load_config(settings)).data.train.store
        indices = islice(cycle(random.Random(0).sample(range(len(store)), len(store))), step_count * batch_size)
        pairs = [[ids.tolist() for ids in (store[index].prompt, *store[index].responses[:2])] for index in indices]
    return [list(step) for step in batched(pairs, batch_size, strict=True)]


def list_micro_batch_sizes(steps: list[list[Pair]], world_size: int, token_limits: Sequence[int]) -> list[int]:
    """For each limit, the most pairs that divide a rank's share and hold no more tokens than that on average."""
    pair_tokens = fmean(2 * len(prompt) + len(chosen) + len(rejected) for prompt, chosen, rejected in steps[0])
    share = len(steps[0]) // world_size
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    return sorted({max(size for size in sizes if size == 1 or size * pair_tokens <= limit) for limit in token_limits})


class Worker:
    """A trainer's process. It imports at once, and waits for its request."""

    def __init__(self, trainer: str, python: str) -> None:
        self.trainer = trainer
        self.log = TemporaryFile("w+")  # noqa: SIM115
        command = [python, "-m", f"benchmarking.{MODULES[trainer]}"]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *_get_python_path()])
        }
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=self.log, stderr=self.log, text=True, env=environment
        )

    def run(self, request: Request, verbose: bool) -> list[Result]:
        self.process.communicate(json.dumps(asdict(request)) + "\n")
        with self.log:
            self.log.seek(0)
            lines = self.log.readlines()
        if verbose or self.process.returncode:
            print(f"{self.trainer} exited with {self.process.returncode}:\n", *lines, sep="", file=sys.stderr)
        results = [line.removeprefix(RESULT_PREFIX) for line in lines if line.startswith(RESULT_PREFIX)]
        return [Result(**json.loads(result)) for result in results]


def _get_python_path() -> list[str]:
    return [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []


def run_trainers(request: Request, pythons: dict[str, str], repeats: int, verbose: bool = False) -> Runs:
    """The trainers take turns, so that a machine's drift falls on all. A peer repeats only its fastest setting."""
    runs: Runs = {data: defaultdict(list) for data in request.steps}
    requests = dict.fromkeys(pythons, request)
    for _ in range(repeats):
        # On a CPU, a later process's imports would take cores from the one that is being timed.
        workers: Iterable[Worker] = (Worker(trainer, python) for trainer, python in pythons.items())
        for worker in list(workers) if ON_GPU else workers:
            results = worker.run(requests[worker.trainer], verbose)
            fastest = {result.data: result for result in sorted(results, key=lambda result: result.pairs_per_second)}
            for data, result in fastest.items():
                runs[data][worker.trainer].append(result)
            sizes = {data: [result.micro_batch_size] for data, result in fastest.items()}
            requests[worker.trainer] = replace(request, micro_batch_sizes=request.micro_batch_sizes | sizes)
    return runs


def format_header(trainers: Sequence[str]) -> str:
    names = ["Data", *(f"{trainer}, pairs/s" for trainer in trainers), "Over the best peer", "MFU"]
    names += [f"Peak GiB: {' / '.join(trainers)}", "Largest loss gap"]
    return f"| {' | '.join(names)} |\n{'|---' * len(names)}|"


def format_rows(runs: Runs, trainers: Sequence[str], peak_flops: float, compare_losses: bool) -> Iterator[str]:
    for data, by_trainer in runs.items():
        rates = {
            name: median(run.pairs_per_second for run in by_trainer[name]) for name in trainers if by_trainer[name]
        }
        ours, peer_rates = by_trainer["largepref"], [rate for name, rate in rates.items() if name != "largepref"]
        first_runs = [by_trainer[name][0] for name in rates]
        gap = max(
            (max(losses) - min(losses) for losses in zip(*(run.losses for run in first_runs), strict=True)), default=0
        )
        cells = [
            data,
            *(_format_rate(by_trainer[name]) for name in trainers),
            f"{rates['largepref'] / max(peer_rates):.2f}" if ours and peer_rates else "",
            f"{median(run.flops_per_second for run in ours) / peak_flops:.1%}" if ours else "",
            " / ".join(f"{run.peak_memory_gib:.1f}" for run in first_runs),
            f"{gap:.1g}" if compare_losses and peer_rates else "",
        ]
        yield f"| {' | '.join(cells)} |"


def _format_rate(runs: list[Result]) -> str:
    if not runs:
        return "failed"
    rates = [run.pairs_per_second for run in runs]
    notes = [f"{min(rates):.3g} to {max(rates):.3g}"] * (len(rates) > 1)
    notes += [f"{runs[0].micro_batch_size} a micro-batch"] * bool(runs[0].micro_batch_size)
    notes += ["recomputed"] * runs[0].checkpointing
    return f"{median(rates):.3g}" + f" ({', '.join(notes)})" * bool(notes)


def is_complete(runs: Runs, trainers: Sequence[str]) -> bool:
    return all(by_trainer[name] for by_trainer in runs.values() for name in trainers)
