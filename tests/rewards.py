"""Reward functions for the online tests."""

import os
from pathlib import Path


def even_ids(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def constant(prompts, completions):
    return [0.5] * len(completions)


def only_for_some(prompts, completions, completion_ids, Topic, log_metric, log_extra, **_):
    log_metric("seen", 7)
    log_extra("topic", Topic)
    return [value if topic == "kept" else 0.5 for value, topic in zip(even_ids(completion_ids), Topic, strict=True)]


def breakable(completion_ids, number, **_):
    """Goes wrong on the prompt numbered 9, in the way that a file beside the run says."""
    values, switch = even_ids(completion_ids), Path(os.environ["REWARD_SWITCH"])
    fault = switch.read_text() if 9 in number else ""
    if fault == "raise":
        raise KeyError("no such thing")
    if fault == "nan":
        values[number.index(9)] = float("nan")
    return values[1:] if fault == "count" else values
