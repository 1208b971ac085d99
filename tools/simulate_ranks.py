"""How long ranks would wait for each other, and what they would send, on more GPUs than are at hand.

    python tools/simulate_ranks.py pairs.jsonl [more.jsonl ...] [--ranks 8 64 512] [--pairs-per-rank 4 16]

Steps are drawn from the files' own lengths, and split by the trainer's own code. A pass takes as long as its
arithmetic, in a Llama 3 8B, on the rank that has the most. ZeRO-3 then gathers the bf16 weights twice and reduces the
fp32 gradients once.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from flops import forward_flops
from transformers import LlamaConfig

import largepref
from largepref.data.pack import pack
from largepref.data.store import TokenStore
from largepref.footprint import GIB
from largepref.inputs import read_inputs
from largepref.micro_batch_plans import TOKEN_BUDGET
from largepref.model.files import ModelFiles
from largepref.model.shape import Shape, shape_of
from largepref.records import Example, common_length

STEPS = 10


def llama_8b() -> Shape:
    with TemporaryDirectory() as folder:
        LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(folder)
        return shape_of(ModelFiles("model.name", folder, False))


def draw(store: TokenStore, count: int, random: np.random.Generator) -> list[Example]:
    """Past their common opening the prompts are made up, so that an example drawn twice is not computed once."""
    drawn = [store[int(index)] for index in random.integers(len(store), size=count)]
    opening = min(common_length(drawn[0].prompt, example.prompt) for example in drawn)
    rests = [random.integers(2**30, size=len(example.prompt) - opening, dtype=np.int32) for example in drawn]
    return [replace(e, prompt=np.append(e.prompt[:opening], rest)) for e, rest in zip(drawn, rests, strict=True)]


def simulate(store: TokenStore, shape: Shape, ranks: int, pairs_per_rank: int) -> list[str]:
    random, seconds = np.random.default_rng(0), 0.0
    passes: list[tuple[int, ...]] = []
    for _ in range(STEPS):
        examples, began = draw(store, ranks * pairs_per_rank, random), time.perf_counter()
        shares = pack(examples, "shared", TOKEN_BUDGET["cuda"], ranks)
        seconds += time.perf_counter() - began
        passes += zip(*([forward_flops(batch, shape) for batch in share] for share in shares), strict=True)
    work = np.array(passes, np.float64)  # [passes, ranks]
    idle = 1 - work.mean(1).sum() / work.max(1).sum()
    sent = len(work) / STEPS * (2 + 2 + 4) * shape.parameters * (ranks - 1) / ranks
    return [f"{idle:.1%}", f"{len(work) / STEPS:.1f}", f"{sent / GIB:.0f}", f"{1000 * seconds / STEPS:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--pairs-per-rank", type=int, nargs="+", default=[4, 16])
    args, shape = parser.parse_args(), llama_8b()
    print("| Data | Ranks | Pairs a rank | Idle | Passes | GiB sent by a rank | Packing, ms |\n" + "|---" * 7 + "|")
    for file in args.files:
        store = read_inputs(largepref.load_config({"model.name": args.tokenizer, "data.train": file})).data.train.store
        for ranks in args.ranks:
            for pairs in args.pairs_per_rank:
                print(
                    f"| {Path(file).stem} | {ranks} | {pairs} | {' | '.join(simulate(store, shape, ranks, pairs))} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
