"""Show the greedy answers of a run's starting model and of its result.

python tools/before_after.py RUN QUESTION [QUESTION ...]
"""

import argparse
import textwrap
from pathlib import Path

import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from largepref.console import quiet_libraries


def answers(name: str, run: Path, questions: list[str], limit: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = AutoModelForCausalLM.from_pretrained(name).generate(**inputs, do_sample=False, max_new_tokens=limit)
    return tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--max-new-tokens", type=int, default=80)
    args = parser.parse_args()
    names = yaml.safe_load((args.run / "config.yaml").read_bytes())["model"]["name"], str(args.run / "model")
    with quiet_libraries():
        before, after = (answers(name, args.run, args.questions, args.max_new_tokens) for name in names)
    for question, *pair in zip(args.questions, before, after, strict=True):
        print(f"\n{question}")
        for label, answer in zip(("  before: ", "  after:  "), pair, strict=True):
            print(textwrap.fill(answer, 100, initial_indent=label, subsequent_indent=" " * len(label)))


if __name__ == "__main__":
    main()
