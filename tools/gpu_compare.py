"""The whole comparison on one GPU: largepref, ms-swift and TRL, on random weights in published shapes.

    tools/gpu_compare.sh [pairs.jsonl ...]

Qwen3 1.7B trains on the one GPU. Llama 3 8B trains as rank 0 of 8 in a fake process group, beside TRL under ZeRO-3: its
shards and kernels are real, but nothing is sent. The method is otherwise that of tools/benchmark.py. With no files, the
pairs are random tokens at the lengths of three public data sets, and nothing is downloaded.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import synthetic
import torch
from benchmarking import comparison
from benchmarking.protocol import ON_GPU, Request

WORLD_SIZES = {"qwen3-1.7b": 1, "llama-8b": 8}
H100_TFLOPS = 989  # dense bf16, from NVIDIA's data sheet for the SXM part; an H200 has the same
LONG_PROMPT_TOKENS = 1024  # a data set of longer prompts takes a quarter of the batch size


def make_request(model: Path, files: list[str], world_size: int, args: argparse.Namespace) -> Request:
    batch_size = args.batch_size * (2 if world_size > 1 else 1)
    steps, sizes = {}, {}
    for file in files:
        data = Path(file).stem
        steps[data] = comparison.tokenize_steps(str(model), file, batch_size, args.steps)
        if sum(len(prompt) for prompt, _, _ in steps[data][0]) > LONG_PROMPT_TOKENS * batch_size:
            steps[data] = [step[: max(world_size, batch_size // 4)] for step in steps[data]]
        # A sharded model is larger, so a peer has less memory for each token.
        token_limits = [limit // (2 if world_size > 1 else 1) for limit in args.peer_tokens]
        sizes[data] = comparison.list_micro_batch_sizes(steps[data], world_size, token_limits)
    return Request(str(model), "bf16", files, steps, world_size, sizes, args.set, args.profile)


def compare(directory: Path, shape: str, args: argparse.Namespace) -> bool:
    """Print one model's table. Returns whether every trainer ran."""
    world_size = WORLD_SIZES.get(shape, 1)
    model = synthetic.write_model(directory / shape, shape, args.tokenizer if args.files else None)
    pair_count = 2 * args.batch_size * args.steps
    files = args.files or [
        str(synthetic.write_pairs(directory / f"{lengths}.jsonl", pair_count, lengths, shape))
        for lengths in (["short"] if shape == "tiny" else ["chat", "summarize", "instruct"])
    ]
    candidates = {
        "largepref": sys.executable,
        "ms-swift": args.swift_python if world_size == 1 else None,
        "TRL": sys.executable,
    }
    pythons = {trainer: python for trainer, python in candidates.items() if python and trainer in args.trainers}
    request = make_request(model, files, world_size, args)
    runs = comparison.run_trainers(request, pythons, args.repeats, args.verbose or args.profile)
    print(f"\n{shape}, {f'as one of {world_size} ranks' if world_size > 1 else 'on one device'}\n")
    print(comparison.format_header(list(pythons)))
    print(
        *comparison.format_rows(runs, list(pythons), args.peak_tflops * 1e12, compare_losses=False),
        sep="\n",
        flush=True,
    )
    return comparison.is_complete(runs, list(pythons))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the files")
    parser.add_argument("--shapes", nargs="+", choices=synthetic.SHAPES, default=list(WORLD_SIZES))
    parser.add_argument("--trainers", nargs="+", choices=comparison.MODULES, default=list(comparison.MODULES))
    parser.add_argument("--batch-size", type=int, default=64, help="on one GPU; twice that on eight ranks")
    parser.add_argument("--steps", type=int, default=4, help="timed steps")
    parser.add_argument("--repeats", type=int, default=1, help="the median of this many runs counts")
    parser.add_argument(
        "--peer-tokens", type=int, nargs="+", default=[8192, 16384], help="limits on a peer's micro-batch"
    )
    parser.add_argument("--peak-tflops", type=float, default=H100_TFLOPS, help="for MFU (default: an H100's)")
    parser.add_argument("--swift-python", metavar="PATH", help="of ms-swift's environment")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings for largepref")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one of largepref's steps")
    parser.add_argument("--verbose", action="store_true", help="show each trainer's output")
    args = parser.parse_args()
    if not ON_GPU and args.shapes != ["tiny"]:
        parser.error("no CUDA device was found; --shapes tiny rehearses this script on a CPU")
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'a CPU rehearsal'}, torch {torch.__version__}")
    with TemporaryDirectory() as directory:
        completed = [compare(Path(directory), shape, args) for shape in args.shapes]
    sys.exit(not all(completed))


if __name__ == "__main__":
    main()
