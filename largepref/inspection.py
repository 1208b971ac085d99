"""`largepref inspect`: what the model will be trained on."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from largepref.config import Config
from largepref.console import printable, quiet_libraries
from largepref.data import report
from largepref.data.prepare import Split
from largepref.inputs import Inputs, read_inputs


def inspect(config: Config, samples: int, as_json: bool) -> str:
    with quiet_libraries():
        inputs = read_inputs(config)
    data = inputs.data
    facts = _facts(data.train, samples) | {"max_length": data.max_length, "eval_overlap": report.overlap(data)}
    if data.eval is not None:
        facts["eval"] = _facts(data.eval, 0)
    if as_json:
        return json.dumps(facts)
    return printable("\n".join(_describe(facts, inputs)))


def _facts(split: Split, samples: int) -> dict[str, Any]:
    tally = split.store.tally
    return {
        "rows": tally.rows,
        "examples": len(split),
        "dropped": tally.dropped,
        "truncated": tally.truncated,
        "cuts": tally.cuts,
        "forms": tally.forms,
        **report.statistics(split),
        "samples": [_sample(split, index) for index in split.indices[:samples]],
    }


def _sample(split: Split, index: int) -> dict[str, Any]:
    example = split.store[index]
    responses = [response.tolist() for response in example.responses]
    best = responses[np.argmax(example.scores)] if responses else []
    worst = responses[np.argmin(example.scores)] if responses else []
    if len(responses) == 1:
        best, worst = (best, []) if example.scores[0] else ([], worst)
    sample = {"row": int(split.store.examples["row"][index]), "prompt_ids": example.prompt.tolist()}
    sample |= {"chosen_ids": best, "rejected_ids": worst}
    return sample | ({"response_ids": responses, "scores": example.scores} if len(responses) > 2 else {})


def _describe(facts: dict[str, Any], inputs: Inputs) -> Iterator[str]:
    def decode(ids: list[int]) -> str:
        return inputs.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    for index, sample in zip(inputs.data.train.indices, facts["samples"], strict=False):
        prompt = decode(sample["prompt_ids"])
        yield f"=== {inputs.data.train.place_of(index)}"
        yield f"--- prompt: {len(sample['prompt_ids'])} tokens, not scored\n{prompt}"
        answers = [("chosen", sample["chosen_ids"]), ("rejected", sample["rejected_ids"])]
        if "scores" in sample:
            answers = [(f"score {s:g}", ids) for s, ids in zip(sample["scores"], sample["response_ids"], strict=True)]
        for name, ids in answers:
            if ids:  # decoded after its prompt, or SentencePiece would hide a leading space
                text = decode(sample["prompt_ids"] + ids).removeprefix(prompt)
                yield f"--- {name}: {len(ids)} tokens, scored\n⟦{text}⟧"
        yield ""
    yield from (f"{label:<10} {text}" for label, text in report.summary(inputs.data))
    if facts["examples"]:
        yield f"\n{'tokens':<10} {'median':>8}{'90%':>8}{'99%':>8}{'longest':>8}"
        for part, percentiles in facts["lengths"].items():
            yield f"{part:<10} " + "".join(f"{value:>8,}" for value in percentiles.values())
        yield f"\nduplicate examples: {facts['duplicates']:,}"
        yield f"preferences that another row contradicts: {facts['contradictions']:,}"
    if facts["pairs"]:
        yield f"the chosen answer is the longer one in {facts['chosen_longer']:.1%} of {facts['pairs']:,} pairs"
