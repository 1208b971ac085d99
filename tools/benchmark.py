"""Time largepref's DPO beside TRL's and ms-swift's, on the same tokens.

    python tools/benchmark.py pairs.jsonl [more.jsonl ...] --swift-python .venv-swift/bin/python

Each trainer is a process of its own, trains the same model in the same precision, and pays for the reference pass in
every step. It trains for two epochs on the same rows, and the second is timed. largepref has its default settings. A
peer tries each micro-batch size, and its fastest counts. tools/setup_peers.sh installs ms-swift.

MFU counts the reference, forward and backward passes over the tokens really computed, and no recomputation. Here it is
a share of the rate at which this machine multiplies large matrices.
"""

import argparse
import sys
from pathlib import Path

import torch
from benchmarking import comparison
from benchmarking.protocol import Request
from flops import measure_matrix_rate

from largepref.model.load import DTYPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs counts")
    parser.add_argument(
        "--micro-batch-sizes",
        "--trl-pairs-per-pass",
        type=int,
        nargs="+",
        default=[1, 2, 4],
        help="the peers', in pairs",
    )
    parser.add_argument("--swift-python", metavar="PATH", help="of ms-swift's environment; without it, TRL alone")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings for largepref")
    args = parser.parse_args()
    if any(args.batch_size % size for size in args.micro_batch_sizes):
        parser.error("each of --micro-batch-sizes must divide --batch-size")

    pythons = {"largepref": sys.executable, "ms-swift": args.swift_python, "TRL": sys.executable}
    pythons = {trainer: python for trainer, python in pythons.items() if python}
    matrix_rate = measure_matrix_rate(DTYPES[args.precision])
    print(f"{matrix_rate / 1e12:.3g} TFLOP/s in {args.precision}, torch {torch.__version__}\n")
    print(comparison.format_header(list(pythons)), flush=True)
    is_complete = True
    for file in args.files:
        data = Path(file).stem
        steps = {data: comparison.tokenize_steps(args.model, file, args.batch_size, args.steps)}
        request = Request(
            args.model, args.precision, [file], steps, 1, {data: sorted(args.micro_batch_sizes)}, args.set
        )
        runs = comparison.run_trainers(request, pythons, args.repeats)
        print(*comparison.format_rows(runs, list(pythons), matrix_rate, compare_losses=True), flush=True)
        is_complete &= comparison.is_complete(runs, list(pythons))
    sys.exit(not is_complete)


if __name__ == "__main__":
    main()
