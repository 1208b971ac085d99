"""Each loss against a value worked out by hand, in float64."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from trl.experimental.orpo import ORPOTrainer

from largepref.config import losses as c
from largepref.losses.clipped import advantages
from largepref.objective import Context, averaged_tokens, objective, prefix_sums
from largepref.records import Example


def softplus(x):
    return math.log1p(math.exp(x))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def example(*lengths, scores=None):
    responses = tuple(np.zeros(length, np.int32) for length in lengths)
    return Example(0, np.zeros(1, np.int32), responses, scores or tuple(range(len(lengths), 0, -1)))


def table(rows):
    return pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rows], batch_first=True)


def rows_of(config, examples, logps, reference=None, context=None):
    context = context or Context(np.mean([averaged_tokens(each, config) for each in examples]), baseline=0.5)
    reference = prefix_sums(examples, reference) if config.needs_reference else None
    return objective(config, examples, logps, reference, context)


def total(rows, name="loss"):
    return (rows[name] * rows["share"]).sum()


# The sums are -10 over 4 tokens and -15 over 5, so the means are -2.5 and -3. The log-ratios are 2 and -1.
# Without its last token, the rejected answer's log-ratio is -3.
POLICY, REFERENCE = [[-1, -2, -3, -4], [-1, -2, -3, -4, -5]], [[-3, -3, -3, -3], [-1, -2, -2, -2, -7]]
ODDS = math.log(math.exp(-2.5) / (1 - math.exp(-2.5))) - math.log(math.exp(-3) / (1 - math.exp(-3)))
CASES = [
    (c.Dpo(), softplus(-0.3)),
    (c.Dpo(label_smoothing=0.2), 0.8 * softplus(-0.3) + 0.2 * softplus(0.3)),
    (c.Dpo(beta=5, length_normalize=True), softplus(-3.5)),
    (c.Dpo(nll_weight=0.4), softplus(-0.3) + 1),
    (c.Dpo(ld_alpha=0.25), softplus(-0.1 * (2 + 3 - 0.25 * 2))),
    (c.Ipo(), 4.0),
    (c.Ipo(length_normalize=True), 4.3**2),
    (c.Simpo(gamma=0.25), softplus(-0.75)),
    (c.Robust(), (0.9 * softplus(-0.3) - 0.1 * softplus(0.3)) / 0.8),
    (c.Hinge(), 0.7),
    (c.Hinge(beta=1), 0),
    (c.ApoZero(), sigmoid(-0.2) + sigmoid(-0.1)),
    (c.ApoDown(), sigmoid(0.2) + sigmoid(-0.3)),
    (c.Cpo(), softplus(-0.5) + 2.5),
    (c.Orpo(), 2.5 + 0.1 * softplus(-ODDS)),
    (c.Kto(undesirable_weight=3), (sigmoid(0.1 * (0.5 - 2)) + 3 * sigmoid(0.1 * (-1 - 0.5))) / 2),
    (c.Sft(), 2.5),
    (c.ClippedDpo(), softplus(-3.5)),  # with no cap acting, it is length-normalised DPO
]


@pytest.mark.parametrize(("config", "expected"), CASES)
def test_value(config, expected):
    rows = rows_of(config, [example(4, 5)], table(POLICY), table(REFERENCE))
    assert total(rows).item() == pytest.approx(expected, abs=1e-12)


def test_orpos_odds_are_trls():
    trainer = ORPOTrainer.__new__(ORPOTrainer)
    trainer.beta, trainer.accelerator = 0.1, torch.zeros(())
    theirs = -trainer.odds_ratio_loss(torch.tensor([-2.5]), torch.tensor([-3.0]))[0]
    assert total(rows_of(c.Orpo(nll_weight=0), [example(4, 5)], table(POLICY))).item() == pytest.approx(theirs.item())


def test_kto_takes_each_label_alone():
    examples = [example(4, scores=(1.0,)), example(5, scores=(0.0,))]
    rows = rows_of(c.Kto(desirable_weight=2), examples, table(POLICY), table(REFERENCE))
    assert rows["loss"].tolist() == pytest.approx([2 * sigmoid(-0.15), sigmoid(-0.15)], abs=1e-12)
    assert rows["rewards/chosen"].tolist() == pytest.approx([0.2, math.nan], nan_ok=True)
    assert rows["rewards/accuracies"].isnan().all()


def test_a_ranked_list_adds_the_mean_of_its_pairs():
    logps = table([[-1], [-2], [-4], [-3], [-1]])
    rows = rows_of(c.Dpo(beta=1), [example(1, 1, 1), example(1, 1)], logps, 0 * logps)
    assert total(rows).item() == pytest.approx((softplus(-1) + softplus(-3) + softplus(-2)) / 3 + softplus(2))
    assert total(rows, "rewards/accuracies").item() == pytest.approx(1)


def test_ld_dpo_measures_each_pair_of_a_list_by_its_own_shorter_answer():
    logps = table([[-1, -2, -4], [-8], [-16, -32]])
    rows = rows_of(c.Dpo(beta=1, ld_alpha=0), [example(3, 1, 2)], logps, 0 * logps)
    assert rows["rewards/margins"].tolist() == [-1 + 8, -3 + 48, -8 + 16]


@pytest.mark.parametrize("config", [config for config, _ in CASES])
@pytest.mark.parametrize("values", [[[-1e6], [0]], [[0], [-1e6]]])
def test_extreme_log_probs_give_a_finite_loss_and_gradient(config, values):
    logps = table(values).float().requires_grad_()
    loss = total(rows_of(config, [example(1, 1)], logps, torch.zeros(2, 1)))
    assert loss.isfinite() and torch.autograd.grad(loss, logps)[0].isfinite().all()


def moved(scores):
    """Two samples, whose tokens now have these multiples of the probability that they had when sampled."""
    ratios, then = [[1.5, 0.5, 1.1], [1.5, 0.5]], [np.full(3, -2.0), np.full(2, -2.0)]
    logps = table([old + np.log(ratio) for old, ratio in zip(then, ratios, strict=True)]).requires_grad_()
    return [replace(example(3, 2, scores=scores), sampled=tuple(then))], logps


def test_dapo_clips_higher_and_averages_over_tokens():
    examples, logps = moved((2.0, -1.0))
    rows = rows_of(c.Dapo(), examples, logps)
    assert total(rows).item() == pytest.approx(-(2 * (1.28 + 0.5 + 1.1) - (1.5 + 0.8)) / 5, abs=1e-12)
    assert total(rows, "online/clipped").item() == pytest.approx(2 / 5)
    gradient = torch.autograd.grad(total(rows), logps)[0]
    torch.testing.assert_close(gradient, table([[0, -2 * 0.5, -2 * 1.1], [1.5, 0]]) / 5)


def test_clipped_dpo_caps_the_chosen_above_and_the_rejected_below():
    examples, logps = moved((1.0, 0.0))
    rows = rows_of(c.ClippedDpo(beta=2), examples, logps, table([[-3, -3, -3], [-1, -1]]))
    chosen, rejected = 2 / 3 * (math.log(1.28 * 0.5 * 1.1) + 3), 2 / 2 * (math.log(1.5 * 0.8) - 2)
    assert total(rows).item() == pytest.approx(softplus(rejected - chosen), abs=1e-12)


def test_overlong_shaping_falls_to_minus_one_over_the_buffer():
    shaped = np.array([1, 1 - 0.5, 0 - 1, 0])
    expected = (shaped - shaped.mean()) / shaped.std(ddof=1)
    assert advantages([1, 1, 0, 0], [80, 90, 100, 3], 100, c.Dapo()) == pytest.approx(expected)
    assert advantages([1, 0], [100, 3], 100, c.Dapo(overlong_buffer=0)) == pytest.approx([0.5**0.5, -(0.5**0.5)])
    assert advantages([1, 0], [100, 3], 100, c.Dapo()) == [0, 0]


@pytest.mark.parametrize("config", [*(config for config, _ in CASES), c.Dapo()])
@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(1, 6), min_size=2, max_size=4), min_size=1, max_size=5), st.data())
def test_any_split_of_a_step_gives_the_same_gradient(config, shapes, data):
    examples, rng = [example(*lengths) for lengths in shapes], np.random.default_rng(0)
    logps, reference = (table([-rng.random(n) for lengths in shapes for n in lengths]) for _ in range(2))
    context = Context(np.mean([averaged_tokens(each, config) for each in examples]), 0.3)
    logps.requires_grad_()
    cut = data.draw(st.integers(0, len(examples)))  # one side may be empty, as on a rank with no work
    row = sum(map(len, shapes[:cut]))
    whole = total(rows_of(config, examples, logps, reference, context))
    parts = total(rows_of(config, examples[:cut], logps[:row], reference[:row], context))
    parts = parts + total(rows_of(config, examples[cut:], logps[row:], reference[row:], context))
    torch.testing.assert_close((parts, *torch.autograd.grad(parts, logps)), (whole, *torch.autograd.grad(whole, logps)))
