"""What passes between the layers."""

from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]
Layout = Literal["shared", "padded"]


@dataclass(frozen=True)
class Example:
    """A prompt with its responses: usually a pair, chosen first."""

    index: int  # its place in the data set
    prompt: Tokens
    responses: tuple[Tokens, ...]
    scores: tuple[float, ...] = (1.0, 0.0)  # one per response; the higher is preferred
    sampled: tuple[Floats, ...] | None = None  # each token's log-prob when sampled, if the policy has moved since
    reference: Floats | None = None  # its `prefix_sums` under a reference that is gone

    @property
    def key(self) -> int:
        """Names the tokens."""
        parts = (self.prompt, *self.responses)
        return xxhash.xxh3_64_intdigest(np.concatenate([[len(part) for part in parts], *parts], dtype=np.int32).data)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The (chosen, rejected) positions in `responses`."""
        return [(i, j) for i, j in permutations(range(len(self.scores)), 2) if self.scores[i] > self.scores[j]]

    @property
    def size(self) -> int:
        """Tokens, with the prompt counted once."""
        return len(self.prompt) + sum(map(len, self.responses))

    @property
    def longest(self) -> int:
        """Tokens in the prompt and its longest response."""
        return len(self.prompt) + max(map(len, self.responses))

    def in_parts(self, budget: int, layout: Layout) -> list[Example]:
        """The prompt with a few of its responses at a time, each part within the budget if it can be."""
        if layout == "padded":
            count = max(1, budget // self.longest)
        elif self.size > budget:
            count = max(1, (budget - len(self.prompt)) // max(map(len, self.responses)))
        else:
            return [self]
        parts = (slice(start, start + count) for start in range(0, len(self.responses), count))
        return [
            replace(
                self,
                responses=self.responses[part],
                scores=self.scores[part],
                sampled=self.sampled and self.sampled[part],
            )
            for part in parts
        ]


def common_length(first: Tokens, second: Tokens) -> int:
    """Of the run of tokens that both begin with."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class MicroBatchPlan:
    """How micro-batches use memory. It changes the result only by rounding."""

    token_budget: int
    recomputed_layers: int = 0  # counted from the first layer
    layer_count: int = 0
    keeps_attention: bool = False  # the output of a recomputed layer's attention
    keeps_logits: bool = False

    @property
    def kept_layers(self) -> int:
        return self.layer_count - self.recomputed_layers

    def __str__(self) -> str:
        text = (
            f"up to {self.token_budget:,} tokens, with {self.recomputed_layers} of {self.layer_count} layers recomputed"
        )
        if self.recomputed_layers and not self.keeps_attention:
            text += ", attention included"
        return text if self.keeps_logits else f"{text}, and the logits recomputed"


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    seed: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Decoding:
    count: int  # samples for each prompt
    limit: int  # of a sample's tokens
    temperature: float  # 0 is greedy
    ends: tuple[int, ...]  # the tokens that end a sample


@dataclass(frozen=True)
class Sample:
    """An answer that a model wrote."""

    tokens: Tokens  # with the end token, if it came to one
    logps: Floats  # of each token, at the sampling temperature
    ended: bool


@dataclass(frozen=True)
class Group:
    """A prompt's samples, as feedback sees them."""

    index: int  # of the prompt in the data set
    place: str  # "prompts.jsonl, line 7"
    prompt: str | list[dict[str, Any]]  # as it was given
    columns: dict[str, Any]
    samples: list[Sample]
    texts: list[str]
    metrics: dict[str, float] = field(default_factory=dict)  # these two are for a reward function to add to
    extra: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def description(self) -> str:
        return f"the prompt at {self.place}, {self.messages[-1]['content'][:300]!r}"


# The examples of one forward pass. It is empty on a rank that the step has no work left for.
MicroBatch = list[Example]
