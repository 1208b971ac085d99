"""Kill a rank of a two-rank job with SIGKILL at random moments, and check that the run ends as if unbroken.

    python tools/kill_trials.py --trials 20

The job saves at every step. Every other kill waits for a save to be under way. Each restart is the same command.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import synthetic
import torch
from launcher import train_command
from safetensors.torch import load_file


def launch(settings: list[str], output: Path) -> psutil.Popen:
    with output.with_suffix(".log").open("a") as log:
        command = train_command(2, [*settings, f"output={output}"])
        return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)


def newest(output: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in output.glob("checkpoints/step-*")), default=0)


def kill_once(settings: list[str], output: Path, in_save: bool, rng: random.Random) -> str:
    start, job = newest(output), launch(settings, output)

    def saving() -> bool:
        return any(output.glob("checkpoints/.step-*.partial"))

    while job.poll() is None and newest(output) == start:
        time.sleep(0.005)
    ranks = [each for each in job.children(recursive=True) if any("--local_rank" in word for word in each.cmdline())]
    time.sleep(rng.uniform(0, 0.3))
    while job.poll() is None and in_save and not saving():
        time.sleep(0.001)
    if job.poll() is not None:
        sys.exit(f"the job ended by itself:\n{output.with_suffix('.log').read_text()[-3000:]}")
    rng.choice(ranks).kill()
    job.wait(120)
    if any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):
        sys.exit("a rank outlived the job")
    return f"resumed at step {start}, killed after step {newest(output)}" + ", in a save" * saving()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with TemporaryDirectory() as name:
        folder, steps = Path(name), 8 * args.trials + 10
        settings = [
            f"model.name={synthetic.write_model(folder / 'model', 'tiny')}",
            f"data.train={synthetic.write_pairs(folder / 'pairs.jsonl', 101, 'short', 'tiny')}",
            *f"cache_dir={folder}/cache optim.lr=1e-4 train.batch_size=8 train.max_steps={steps}".split(),
            "checkpoint.every=1",
        ]
        for trial in range(args.trials):
            print(f"trial {trial + 1}: {kill_once(settings, folder / 'broken', trial % 2 == 0, rng)}", flush=True)
        curves, weights = [], []
        for output in (folder / "broken", folder / "unbroken"):
            if launch(settings, output).wait():
                sys.exit(output.with_suffix(".log").read_text()[-3000:])
            records = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
            curves.append(torch.tensor([[record[key] for key in ("step", "loss", "grad_norm")] for record in records]))
            weights.append(load_file(output / "model/model.safetensors"))
        torch.testing.assert_close(*curves, atol=0, rtol=0)
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        print(f"After {args.trials} kills, all {steps} steps and the exported weights equal the unbroken run's.")


if __name__ == "__main__":
    main()
