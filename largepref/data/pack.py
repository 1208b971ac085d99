"""Split a step's examples over ranks and forward passes."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from largepref.records import Example, Layout, MicroBatch, common_length


class _Lot(NamedTuple):
    """Examples that go into a pass together."""

    tokens: int
    examples: MicroBatch


def pack(examples: Sequence[Example], layout: Layout, budget: int, ranks: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: as few as the budget allows, and equally many on every rank.

    An example over the budget gets a pass to itself. ZeRO-3 keeps the ranks in lockstep through every pass, so the
    micro-batches that run side by side are the ones nearest in cost.
    """
    split = _spread if layout == "shared" else _group_by_length
    batches = [lot.examples for lot in sorted(split(examples, budget, ranks), key=lambda lot: -lot.tokens)]
    batches += [[] for _ in range(-len(batches) % ranks)]
    return [batches[rank::ranks] for rank in range(ranks)]


def _spread(examples: Sequence[Example], budget: int, ranks: int) -> list[_Lot]:
    """Put each lot, largest first, into the emptiest micro-batch; add a pass until they all fit."""
    by_prompt = sorted(examples, key=lambda example: example.prompt.tobytes())
    opening = common_length(by_prompt[0].prompt, by_prompt[-1].prompt)  # such as a system prompt
    room = max(1, budget - opening)
    fair_share = sum(example.size - opening for example in examples) // ranks
    lots = _alike(by_prompt, opening, room if ranks == 1 else min(room, fair_share // 2))
    lots.sort(key=lambda lot: -lot.tokens)
    passes = math.ceil(sum(min(lot.tokens, room) for lot in lots) / (room * ranks))
    while True:
        batches: list[MicroBatch] = [[] for _ in range(passes * ranks)]
        loads = [(0, place) for place in range(len(batches))]
        for tokens, together in lots:
            load, place = loads[0]
            if load and load + tokens > room:
                break
            batches[place] += together
            heapq.heapreplace(loads, (load + tokens, place))
        else:
            return [_Lot(load, batches[place]) for load, place in sorted(loads)]
        passes += math.ceil(passes / 16)


def _alike(by_prompt: Sequence[Example], opening: int, limit: int) -> list[_Lot]:
    """An example joins the one before it if that spares half of its tokens. The opening is counted apart."""
    lots: list[_Lot] = []
    for example in by_prompt:
        common = common_length(lots[-1].examples[-1].prompt, example.prompt) if lots else 0
        alone, joined = example.size - opening, example.size - common
        if lots and 2 * joined <= alone and lots[-1].tokens + joined <= limit:
            lots[-1] = _Lot(lots[-1].tokens + joined, [*lots[-1].examples, example])
        else:
            lots.append(_Lot(alone, [example]))
    return lots


def _group_by_length(examples: Sequence[Example], budget: int, ranks: int) -> list[_Lot]:
    """Batch neighbours in length, under the lowest limit that needs no more passes than the budget does."""
    by_length = sorted(((example.longest, example) for example in examples), key=lambda item: -item[0])

    def fill(limit: int) -> list[MicroBatch]:
        batches: list[MicroBatch] = []
        rows = width = 0
        for length, example in by_length:
            rows += len(example.responses)
            if not batches or rows * width > limit:
                batches.append([])
                rows, width = len(example.responses), length
            batches[-1].append(example)
        return batches

    places = math.ceil(len(fill(budget)) / ranks) * ranks
    batches = fill(bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= places))
    return [_Lot(sum(len(e.responses) for e in batch) * batch[0].longest, batch) for batch in batches]
