"""Lay examples out as the tensors of one forward pass.

    padded   row 0  [prompt][chosen..........]
             row 1  [prompt][rejected][pad...]

    shared   one row  [system][prompt A][chosen][rejected][prompt B][chosen][rejected]...

In the shared row, whatever two sequences begin with stands once. A response's last token predicts nothing that is
scored, so it is never an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from largepref.kernels.prefix_tree import PrefixTree
from largepref.records import Example, Layout, common_length
from largepref.transfer import concatenate_to_device


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # the model's keyword arguments
    real: Tensor  # [rows, width] zero on padding
    scored: Tensor  # [scored tokens] the flat position that predicts each
    targets: Tensor  # [scored tokens]
    places: Tensor  # [scored tokens] the flat place of each in the result
    shape: tuple[int, int]  # of the result: responses, and tokens in the longest


def collate(examples: Sequence[Example], layout: Layout, device: torch.device) -> Batch:
    responses = [response for example in examples for response in example.responses]
    longest = max(map(len, responses))
    inputs, scored = (_shared if layout == "shared" else _padded)(examples, device)
    places = [row * longest + np.arange(len(response)) for row, response in enumerate(responses)]
    rows, width = inputs["input_ids"].shape
    filled = [len(e.prompt) + len(r) - 1 for e in examples for r in e.responses] if layout == "padded" else [width]
    real = concatenate_to_device([np.arange(width) < length for length in filled], device).view(rows, width)
    shape = len(responses), longest
    return Batch(
        inputs,
        real,
        concatenate_to_device(scored, device),
        concatenate_to_device(responses, device),
        concatenate_to_device(places, device),
        shape,
    )


def _padded(examples: Sequence[Example], device: torch.device) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """No attention mask is needed: a causal model never looks at the padding on its right."""
    width = max(example.longest for example in examples) - 1
    rows: list[NDArray[Any]] = []
    scored = []
    for example in examples:
        for response in example.responses:
            scored.append(len(rows) * width + len(example.prompt) - 1 + np.arange(len(response)))
            row = np.concatenate([example.prompt, response[:-1]])
            rows.append(np.pad(row, (0, width - len(row))))
    return {"input_ids": concatenate_to_device(rows, device).view(-1, width)}, scored


def _shared(examples: Sequence[Example], device: torch.device) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """In sorted order, a sequence has the most in common with the one before it. It adds only the rest."""
    sequences = [(np.concatenate([e.prompt, r[:-1]]), len(r)) for e in examples for r in e.responses]
    ids, positions, scored = [], [], {}
    subtree_ends = np.zeros(sum(len(tokens) for tokens, _ in sequences), np.int32)
    previous, path, end = np.zeros(0, np.int32), np.zeros(0, np.int64), 0
    for number, (tokens, answer) in sorted(enumerate(sequences), key=lambda item: item[1][0].tobytes()):
        common = common_length(previous, tokens)
        path = np.concatenate([path[:common], end + np.arange(len(tokens) - common)])  # its tokens' places in the row
        ids.append(tokens[common:])
        positions.append(np.arange(common, len(tokens)))
        scored[number] = path[-answer:]
        previous, end = tokens, end + len(tokens) - common
        subtree_ends[path] = end
    tree = PrefixTree(np.concatenate(positions), subtree_ends[:end], device)
    return {
        "input_ids": concatenate_to_device(ids, device)[None],
        "position_ids": tree.positions.long()[None],
        "prefix_tree": tree,
        "predicting": concatenate_to_device([np.unique(np.concatenate(list(scored.values())))], device),
    }, [scored[number] for number in range(len(sequences))]
