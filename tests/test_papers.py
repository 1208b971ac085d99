"""Published results, with largepref's losses on a table of logits."""

import pytest
import torch
from reproduce_tabular import bandit, optimum

from largepref.config.losses import Dpo, Ipo


@pytest.mark.parametrize(
    ("beta", "expected"),
    [(0.1, [0.9644, 0.0344, 0.0012]), (0.5, [0.5627, 0.2889, 0.1483]), (1, [0.4484, 0.3213, 0.2302])],
)
def test_ipo_stays_near_the_reference_where_dpo_turns_greedy(beta, expected):
    assert bandit(Ipo(beta=beta), 1500)[-1].tolist() == pytest.approx(expected, abs=1e-3)
    assert bandit(Dpo(beta=beta))[-1, 0] > 0.99


def test_dpo_finds_the_closed_form_optimum_and_the_true_reward():
    found = optimum(0.5)
    torch.testing.assert_close(found["policy"], found["closed form"], atol=1e-3, rtol=0)
    torch.testing.assert_close(found["implicit reward"], found["reward"], atol=1e-3, rtol=0)
