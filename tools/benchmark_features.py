"""Time every command and kind of step from the outside, as a user waits for them.

    python tools/benchmark_features.py pairs.jsonl [--only NAME ...] [--set KEY=VALUE ...]

A run is split into its start (imports, data, a cached reference, loading), its last step, and its end (the checkpoint
and the export). The first run meets an empty cache, and the later ones share it.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher import train_command

from largepref.metrics.log import read_log

COMMAND = [sys.executable, "-m", "largepref"]
CALL = [sys.executable, "-c", "import sys, largepref as lp; lp.train(lp.load_config(overrides=sys.argv[1:]))"]
ONLINE = f"online.reward={__file__}:shortness online.samples=4 online.max_new_tokens=32 online.updates=1"
IN_A_STEP = ("update_seconds", "online/sampling_seconds", "online/feedback_seconds")
RUNS = {
    "dpo, warm cache": "",
    "dpo, live reference": "reference.mode=live",
    "dpo, padded": "model.layout=padded",
    "dpo, activation_checkpointing=true": "model.activation_checkpointing=true",
    "dpo, compile": "model.compile=true",
    "dpo, LoRA": "model.lora.rank=16",
    "dpo, zero3_offload": "deepspeed=zero3_offload",
    "ipo": "loss.type=ipo",
    "simpo": "loss.type=simpo",
    "kto": "loss.type=kto",
    "sft": "loss.type=sft",
    "dapo": f"loss.type=dapo {ONLINE}",
}


def shortness(completions: list[object], **_: object) -> list[float]:
    return [-len(str(completion)) for completion in completions]


def seconds(command: list[str], code: int = 0) -> float:
    began = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != code:
        sys.exit(f"{' '.join(command)}\n{result.stderr}")
    return time.perf_counter() - began


def leave_unfinished(command: list[str], output: Path) -> None:
    seconds([*command, "checkpoint.every=1"])
    for made in ("model", "checkpoints/step-2"):
        shutil.rmtree(output / made)


def parts(output: Path, began: float, total: float) -> list[str]:
    """Of a run that began at that Unix time."""
    steps = [step for step in read_log(output) if step["timestamp"] > began]
    first, last = (sum(step.get(name, 0) for name in IN_A_STEP) for step in (steps[0], steps[-1]))
    values = steps[0]["time"] - first, last, total - steps[-1]["time"], steps[-1]["peak_memory_gib"]
    return [f"{value:.1f}" for value in values]


def cases(settings: list[str], folder: Path) -> Iterator[tuple[str, list[str]]]:
    run, other = f"output={folder}/run", f"output={folder}/other"
    yield "--help", [*COMMAND, "--help"]
    yield "a mistake", [*COMMAND, "train", *settings, "optim.rate=1"]
    yield "inspect", [*COMMAND, "inspect", *settings, f"cache_dir={folder}/other"]
    yield "plan", [*COMMAND, "plan", *settings]
    yield "dpo", [*COMMAND, "train", *settings, run]
    yield "dpo, export", [*COMMAND, "export", f"{folder}/run", f"{folder}/other"]
    yield "dpo, evaluate", [*COMMAND, "evaluate", *settings, f"model.name={folder}/run/model", "data.eval_split=0.02"]
    yield "dpo, the Python call", [*CALL, *settings, other]
    yield "dpo, resumed", [*COMMAND, "train", *settings, other]
    for name, changes in RUNS.items():
        yield name, [*COMMAND, "train", *settings, *changes.split(), other]
    for layout in ("shared", "padded"):
        yield f"dpo, two ranks, {layout}", train_command(2, [*settings, f"model.layout={layout}", other])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="of the rows to time")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings")
    args = parser.parse_args()
    print("| Seconds | All | Start | Last step | End | Peak GiB |\n" + "|---" * 6 + "|", flush=True)
    with TemporaryDirectory() as scratch:
        settings = [f"model.name={args.model}", f"data.train={args.file}", f"cache_dir={scratch}/cache"]
        settings += ["train.batch_size=4", "train.max_steps=2", *args.set]
        for name, command in cases(settings, Path(scratch)):
            if args.only and name not in args.only:
                continue
            if name == "dpo, resumed":
                leave_unfinished(command, Path(scratch, "other"))
            began, total = time.time(), seconds(command, 2 if name == "a mistake" else 0)
            outputs = [Path(word.removeprefix("output=")) for word in command if word.startswith("output=")]
            cells = parts(outputs[0], began, total) if outputs else [""] * 4
            print(f"| {name} | {total:.1f} | {' | '.join(cells)} |", flush=True)
            shutil.rmtree(Path(scratch, "other"), ignore_errors=True)


if __name__ == "__main__":
    main()
