"""Time data preparation beside TRL's, and its growth with the number of rows.

    python tools/benchmark_data.py pairs.jsonl --rows 100000 1000000

The file's rows (prompt, chosen and rejected, as messages) are repeated, each made distinct. A time runs from the JSONL
file to tokens on disk, with an empty cache and the imports done. Memory is the peak of all the processes together.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import psutil


def repeat(source: Path, target: Path, count: int) -> None:
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    with target.open("w") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            first, *rest = row["prompt"]
            print(
                json.dumps(row | {"prompt": [first | {"content": f"{number}. {first['content']}"}, *rest]}), file=file
            )


def time_largepref(model: str, data: Path, cache: str) -> float:
    import transformers.models.auto.modeling_auto  # noqa: F401  # TRL has imported it too, before its clock starts

    from largepref import load_config
    from largepref.inputs import read_inputs

    began = time.perf_counter()
    read_inputs(load_config({"model.name": model, "data.train": data, "cache_dir": cache}))
    return time.perf_counter() - began


def time_trl(model: str, data: Path, cache: str, processes: int | None) -> float:
    from datasets import Dataset, disable_progress_bars
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    disable_progress_bars()
    config = DPOConfig(cache, max_length=2048, dataset_num_proc=processes, use_cpu=True, bf16=False)
    multiprocessing.set_start_method("fork", force=True)
    began = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = Dataset.from_json(str(data), cache_dir=cache)
    DPOTrainer._prepare_dataset(SimpleNamespace(_tokenizer=tokenizer), rows, tokenizer, config, "train")
    return time.perf_counter() - began


def measure(label: str, rows: int, function: Callable[..., float], model: str, data: Path, *more: Any) -> None:
    peak = 0
    with TemporaryDirectory() as cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(function, model, data, cache, *more)
        while not result.done():
            with suppress(psutil.Error):
                peak = max(peak, sum(child.memory_full_info().pss for child in psutil.Process().children(True)))
            time.sleep(1)
    seconds = result.result()
    print(f"| {label} | {rows:,} | {seconds:.1f} | {rows / seconds:,.0f} | {peak / 2**30:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000], help="for largepref alone")
    parser.add_argument("--trl-rows", type=int, default=20_000, help="for both; 0 leaves TRL out")
    args = parser.parse_args()
    print("| Trainer | Rows | Seconds | Rows/s | Peak GiB |\n|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        data, cores = Path(folder, "pairs.jsonl"), os.process_cpu_count()
        for count in filter(None, [args.trl_rows, *args.rows]):
            repeat(args.file, data, count)
            if count == args.trl_rows:
                measure("TRL, default", count, time_trl, args.model, data, None)
                measure(f"TRL, {cores} processes", count, time_trl, args.model, data, cores)
            measure("largepref", count, time_largepref, args.model, data)


if __name__ == "__main__":
    main()
