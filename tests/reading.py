"""What `largepref inspect --json` says about some data."""

import json

from tiny import write_jsonl
from transformers import AutoTokenizer

from largepref import load_config
from largepref.inspection import inspect


class Reader:
    def __init__(self, model, folder):
        self.model, self.folder, self.tokenizer = model, folder, AutoTokenizer.from_pretrained(model)

    def config(self, data, recipe=None, **settings):
        if isinstance(data, list) and not any(isinstance(row, dict) and "path" in row for row in data):
            data = write_jsonl(self.folder / "rows.jsonl", data)
        return load_config(
            {"model.name": self.model, "cache_dir": self.folder / "cache", "data": {"train": data, **settings}},
            recipe or {},
        )

    def facts(self, data, **settings):
        return json.loads(inspect(self.config(data, **settings), 1000, as_json=True))

    def texts(self, data, **settings):
        """Each example's prompt, chosen and rejected, decoded."""
        parts = ("prompt_ids", "chosen_ids", "rejected_ids")
        return [
            tuple(self.tokenizer.decode(sample[part]) for part in parts)
            for sample in self.facts(data, **settings)["samples"]
        ]


def chatml(*turns):
    """The prompt for alternating user and assistant turns, after a system prompt if their number is even."""
    roles = ["system"] * (len(turns) % 2 == 0) + ["user", "assistant"] * len(turns)
    said = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in zip(roles, turns, strict=False))
    return said + "<|im_start|>assistant\n"


def ended(*answers):
    return tuple(answer and f"{answer}<|im_end|>\n" for answer in answers)
