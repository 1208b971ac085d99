"""Time largepref's `dapo` beside TRL's GRPOTrainer with its `dapo` loss.

    python tools/benchmark_online.py gsm8k_test.jsonl

Both sides take the same prompts in the same order, with the same sample count, length limit, precision, activation
checkpointing and updates per sampling. The reward is an answer's share of digits: it costs nothing, and seldom ties, so
that both sides train on every sample. Whole rounds are timed, from the first sampling to the last update.
"""

import argparse
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarking.processes import isolated, logged_steps


@dataclass(frozen=True)
class Trial:
    model: str
    questions: list[str]
    precision: str
    prompts: int  # in a step
    samples: int
    max_new_tokens: int
    updates: int
    rounds: int

    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": [{"role": "user", "content": question}]} for question in self.questions]


def digits(completions: list[Any], **_: Any) -> list[float]:
    return [(1 + sum(map(str.isdigit, turn["content"]))) / (1 + len(turn["content"])) for (turn,) in completions]


def run_largepref(trial: Trial) -> tuple[float, float]:
    """Seconds, and the samples' mean length."""
    with TemporaryDirectory() as folder:
        (data := Path(folder, "prompts.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in trial.rows()))
        online = {"samples": trial.samples, "max_new_tokens": trial.max_new_tokens, "updates": trial.updates}
        steps = logged_steps(
            {
                "model": {"name": trial.model, "precision": trial.precision, "activation_checkpointing": True},
                "data": {"train": data, "shuffle": False},
                "loss.type": "dapo",
                "online": online | {"reward": f"{__file__}:digits"},
                "optim": {"lr": 1e-6, "schedule": "constant", "warmup": 0},
                "train": {"batch_size": trial.prompts, "max_steps": trial.rounds * trial.updates},
            }
        )
    first = sum(steps[0][name] for name in ("online/sampling_seconds", "online/feedback_seconds", "update_seconds"))
    print("largepref sampled for", round(sum(step["online/sampling_seconds"] for step in steps), 1), "s")
    return first + steps[-1]["time"] - steps[0]["time"], sum(step["online/length"] for step in steps) / len(steps)


def run_trl(trial: Trial, samples_per_pass: int) -> tuple[float, float]:
    os.environ["TQDM_DISABLE"] = "1"
    import torch
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    passes = trial.prompts * trial.samples // samples_per_pass
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            model_init_kwargs={"dtype": {"bf16": torch.bfloat16, "fp32": torch.float32}[trial.precision]},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            loss_type="dapo",
            epsilon_high=0.28,
            num_generations=trial.samples,
            max_completion_length=trial.max_new_tokens,
            per_device_train_batch_size=samples_per_pass,
            gradient_accumulation_steps=passes,
            steps_per_generation=passes * trial.updates,
            gradient_checkpointing=True,
            max_steps=trial.rounds * trial.updates,
            learning_rate=1e-6,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(trial.model, digits, config, Dataset.from_list(trial.rows()))
        trainer.remove_callback(PrinterCallback)
        began = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - began
    lengths = [entry[name] for entry in trainer.state.log_history if (name := "completions/mean_length") in entry]
    return seconds, sum(lengths) / len(lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="JSONL with a `question` in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    defaults = {"prompts": 1, "samples": 16, "max-new-tokens": 256, "updates": 2, "rounds": 1}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--trl-samples-per-pass", type=int, nargs="*", default=[2, 4], help="its fastest counts")
    args = parser.parse_args()
    questions = [json.loads(line)["question"] for line in args.file.read_text().splitlines()]
    trial = Trial(args.model, questions, args.precision, *(getattr(args, name.replace("-", "_")) for name in defaults))
    count = trial.rounds * trial.updates * trial.prompts * trial.samples
    runs = {"largepref": isolated(run_largepref, trial)}
    runs |= {f"TRL, {size} a pass": isolated(run_trl, trial, size) for size in args.trl_samples_per_pass}
    print("| Trainer | Samples/s | Mean tokens | largepref's ratio |\n|---|---|---|---|")
    for name, (seconds, length) in runs.items():
        print(f"| {name} | {count / seconds:.3g} | {length:.0f} | {seconds / runs['largepref'][0]:.2f} |")


if __name__ == "__main__":
    main()
