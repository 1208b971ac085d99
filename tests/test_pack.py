import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from largepref import load_config
from largepref.data.pack import pack
from largepref.micro_batch_plans import describe_workload
from largepref.model.batch import collate
from largepref.records import Example, MicroBatchPlan


def examples_of(shapes, opening=0, prompts=None):
    """Prompts begin with the same `opening` tokens, and repeat if there are only so many `prompts`."""
    examples = []
    for index, (prompt, *responses) in enumerate(shapes):
        ids = np.array([0] * opening + [1 + index % (prompts or len(shapes))] * prompt, np.int32)
        answers = tuple(np.full(length, -10 * index - place - 1, np.int32) for place, length in enumerate(responses))
        examples.append(Example(index, ids, answers))
    return examples


def cost(batch, layout):
    return collate(batch, layout, torch.device("cpu")).inputs["input_ids"].numel()


@given(
    st.lists(st.lists(st.integers(1, 200), min_size=2, max_size=5), min_size=1, max_size=40),
    st.sampled_from(["shared", "padded"]),
    st.integers(1, 3000),
    st.integers(1, 9),
    st.sampled_from([0, 30, 900]),
    st.sampled_from([None, 1, 3]),
)
def test_every_example_is_used_once_within_the_budget(shapes, layout, budget, ranks, opening, prompts):
    shares = pack(examples_of(shapes, opening, prompts), layout, budget, ranks)
    batches = [batch for share in shares for batch in share]
    assert sorted(example.index for batch in batches for example in batch) == list(range(len(shapes)))
    assert len(shares) == ranks
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch) <= 1 or cost(batch, layout) <= budget for batch in batches)
    assert all(shares[0])  # no pass is idle on every rank


def test_ranks_are_balanced_in_every_pass():
    lengths = np.random.default_rng(0).lognormal(5, 0.7, (256, 3)).astype(int) + 1
    shares = pack(examples_of(lengths), "shared", 8192, 8)
    costs = np.array([[cost(batch, "shared") for batch in share] for share in shares])
    assert costs.shape[1] == -(-lengths.sum() // (8 * 8192))
    assert costs.mean(0).sum() / costs.max(0).sum() > 0.98


def test_padded_rows_of_like_length_go_together():
    shares = pack(examples_of([(100, 9, 9), (5, 1, 1), (101, 9, 9), (6, 1, 1)]), "padded", 500, 1)
    assert [{example.index for example in batch} for batch in shares[0]] == [{0, 2}, {1, 3}]


def test_a_long_system_prompt_does_not_use_up_the_budget():
    shares = pack(examples_of([(20, 20, 20)] * 16, opening=2000), "shared", 16384, 1)
    assert [cost(batch, "shared") for batch in shares[0]] == [2000 + 16 * 58]


def test_rows_with_one_prompt_go_into_one_pass():
    shares = pack(examples_of([(500, 9, 9)] * 16, prompts=8), "shared", 1500, 2)
    assert sum(cost(batch, "shared") for share in shares for batch in share) == 8 * 500 + 16 * 16


def test_a_system_prompt_near_the_budget_is_counted_once_for_each_micro_batch():
    shares = pack(examples_of([(8, 6, 6)] * 64, opening=1500), "shared", 2048, 1)
    assert len(shares[0]) == 3


@given(
    st.lists(st.lists(st.integers(1, 200), min_size=2, max_size=5), min_size=1, max_size=40),
    st.sampled_from(["shared", "padded"]),
    st.integers(1, 9000),
    st.integers(1, 9),
    st.sampled_from([None, 1, 3]),
)
def test_no_micro_batch_exceeds_the_one_that_calibration_measures(shapes, layout, budget, ranks, prompts):
    examples = examples_of(shapes, prompts=prompts)
    largest = max(e.size if layout == "shared" else len(e.responses) * e.longest for e in examples)
    config = load_config({"model.name": "unread", "train.batch_size": len(examples)})
    limit = describe_workload(config, ranks, layout, max(e.longest for e in examples), largest, 4).count_tokens(
        MicroBatchPlan(budget)
    )
    for batch in filter(None, (batch for share in pack(examples, layout, budget, ranks) for batch in share)):
        assert cost(batch, layout) <= limit
        assert sum(len(response) for example in batch for response in example.responses) <= limit
