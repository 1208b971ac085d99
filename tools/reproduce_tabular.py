"""Reproduce IPO's bandit (Azar et al., arXiv 2310.12036) and DPO's closed-form optimum, with largepref's losses.

    python tools/reproduce_tabular.py

The policy is a table of logits. The plots go to docs/images.
"""

from itertools import permutations

import torch
from plots import IMAGES, plot
from torch import Tensor

from largepref.config.losses import Dpo, Ipo, Loss
from largepref.losses.pairs import Side, pair_loss

BETAS = (0.1, 0.5, 1.0)


def fit(loss: Loss, reference: Tensor, pairs: Tensor, weights: Tensor, steps: int, lr: float) -> Tensor:
    """[steps, prompts, actions] probabilities. `pairs` is [pairs, 2] actions, and `weights` [prompts, pairs]."""
    logits = reference.clone().requires_grad_()
    adam, history = torch.optim.Adam([logits], lr), []
    for _ in range(steps):
        logps = logits.log_softmax(1)
        chosen, rejected = (Side(logps[:, side], reference[:, side], torch.ones(())) for side in pairs.T)
        adam.zero_grad()
        (weights * pair_loss(chosen, rejected, loss)).mean().backward()
        adam.step()
        history.append(logps.detach().exp())
    return torch.stack(history)


def bandit(loss: Loss, steps: int = 3000) -> Tensor:
    """[steps, 3], from a uniform reference and the data a > b, b > c, a > c."""
    uniform = torch.zeros(1, 3, dtype=torch.float64).log_softmax(1)
    return fit(loss, uniform, torch.tensor([[0, 1], [1, 2], [0, 2]]), torch.ones(1, 3), steps, 0.01)[:, 0]


def optimum(beta: float, steps: int = 1500) -> dict[str, Tensor]:
    """Each [prompts, actions]. Every ordered pair is weighted by its Bradley-Terry probability under a known reward."""
    reward, logits = torch.randn(2, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    reference, pairs = logits.log_softmax(1), torch.tensor(list(permutations(range(6), 2)))
    weights = torch.sigmoid(reward[:, pairs[:, 0]] - reward[:, pairs[:, 1]])
    policy = fit(Dpo(beta=beta), reference, pairs, weights, steps, 0.05)[-1]
    implicit = beta * (policy.log() - reference)
    return {
        "policy": policy,
        "closed form": (reference + reward / beta).softmax(1),
        "implicit reward": implicit - implicit.mean(1, keepdim=True),
        "reward": reward - reward.mean(1, keepdim=True),
    }


def main() -> None:
    with plot(IMAGES / "bandit.png", len(BETAS)) as panels:
        for axes, beta in zip(panels, BETAS, strict=True):
            for loss, line in ((Ipo(beta=beta), "-"), (Dpo(beta=beta), ":")):
                history = bandit(loss)
                print(f"{loss.type}, beta {beta}: {', '.join(f'{p:.4f}' for p in history[-1])}")
                for action, name in enumerate("abc"):
                    axes.plot(history[:, action], line, color=f"C{action}", label=f"{loss.type.upper()}, {name}")
            axes.set(title=f"β = {beta}", xlabel="step")
        panels[0].set_ylabel("probability")
    with plot(IMAGES / "optimum.png") as axes:
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.5)
        for beta, marker in ((0.5, "o"), (2.0, "x")):
            found = optimum(beta)
            gaps = [
                (found[a] - found[b]).abs().max() for a, b in (("policy", "closed form"), ("implicit reward", "reward"))
            ]
            print(
                f"beta {beta}: the policy is within {gaps[0]:.1g} of the optimum, and the reward within {gaps[1]:.1g}"
            )
            axes.plot(found["closed form"].flatten(), found["policy"].flatten(), marker, label=f"β = {beta}")
        axes.set(xlabel="closed form: reference · exp(reward / β), normalised", ylabel="probability after DPO")


if __name__ == "__main__":
    main()
