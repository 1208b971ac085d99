"""Make distilgpt2 write positive film reviews, as the DistilBERT SST-2 classifier rates them.

    python tools/reproduce_sentiment.py frontier runs/sentiment   # DPO's reward against KL (arXiv 2305.18290, 6.1)
    python tools/reproduce_sentiment.py online runs/sentiment     # the four online methods, on two ranks

Training goes through `largepref train`. Rewards and KL are then measured with transformers alone, on held-out openings.
Finished runs and measurements in the folder are reused. The plots go to docs/images.
"""

import argparse
import json
import random
import subprocess
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from launcher import train_command
from plots import IMAGES, plot
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from largepref.console import quiet_libraries
from largepref.export import export
from largepref.metrics.log import read_log

MODEL, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS, STEPS, BATCH, CHECKPOINTS = 12, 16, 16, (4, 8, 16)
BETAS = (0.05, 0.1, 1, 5)
ONLINE = {
    "online DPO": "online.samples=2",
    "iterative DPO": "online.rounds=4 online.reset_reference=true",
    "DAPO": "loss.type=dapo online.samples=4 online.updates=4 loss.overlong_buffer=0",
    "clipped DPO": "loss.type=clipped_dpo loss.beta=1",
}
OPENINGS = [
    " ".join(words)
    for words in product(
        ("The", "I thought the", "Overall, the", "Honestly, the", "To me, the", "In the end the"),
        "film movie story acting script ending cast music plot sequel director dialogue".split(),
        ("was", "is", "felt", "seemed"),
    )
]
random.Random(0).shuffle(OPENINGS)
HELD_OUT, TRAINING = OPENINGS[:16], OPENINGS[16:][: STEPS * BATCH]


@cache
def classifier() -> Any:
    return pipeline("text-classification", CLASSIFIER, top_k=None, batch_size=64)


@torch.no_grad()
def sample(name: str, openings: list[str], count: int) -> tuple[list[list[str]], Tensor, Tensor]:
    """Each opening's continuations, their rewards, and their KL from distilgpt2 summed over their positions."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    model, reference = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (name, MODEL))
    end, texts, divergences = tokenizer.eos_token_id, [], []
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": TOKENS, "pad_token_id": end}
    prompts = [opening for opening in openings for _ in range(count)]
    torch.manual_seed(0)
    for start in range(0, len(prompts), 128):
        prompt = tokenizer(prompts[start : start + 128], padding=True, return_tensors="pt")
        output = model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True)
        new = output.sequences[:, prompt["input_ids"].shape[1] :]
        texts += tokenizer.batch_decode(new, skip_special_tokens=True)
        own = base = torch.stack(output.logits, 1).log_softmax(2)
        if name != MODEL:
            mask = torch.cat([prompt["attention_mask"], torch.ones_like(new[:, 1:])], 1)
            places = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
            base = reference(output.sequences[:, :-1], **places, logits_to_keep=new.shape[1]).logits.log_softmax(2)
        unended = (new == end).cumsum(1) - (new == end).long() == 0
        divergences.append(((own.exp() * (own - base)).sum(2) * unended).sum(1))
    verdicts = classifier()([opening + text for opening, text in zip(prompts, texts, strict=True)])
    rewards = torch.tensor([each["score"] for verdict in verdicts for each in verdict if each["label"] == "POSITIVE"])
    grouped = [texts[start : start + count] for start in range(0, len(texts), count)]
    return grouped, rewards.view(len(openings), count), torch.cat(divergences)


def measure(run: Path, step: int) -> dict[str, float]:
    result, model = run / f"measured-{step}.json", run / ("model" if step == STEPS else f"model-{step}")
    if not result.exists():
        if not model.exists():
            export(run / f"checkpoints/step-{step}", model)
        _, rewards, divergences = sample(str(model), HELD_OUT, 16)
        error = rewards.std() / rewards.numel() ** 0.5
        values = {"reward": rewards.mean(), "error": error, "kl": divergences.mean()}
        result.write_text(json.dumps({name: round(value.item(), 3) for name, value in values.items()}))
    print(run.name, f"step {step}:", result.read_text(), flush=True)
    return json.loads(result.read_text())


def train(run: Path, data: Path, settings: str, ranks: int = 1) -> Path:
    common = (
        f"model.name={MODEL} model.precision=fp32 model.activation_checkpointing=false optim.lr=5e-5 optim.warmup=0"
    )
    common += f" optim.schedule=constant train.batch_size={BATCH} train.max_steps={STEPS}"
    if not (run / "model").exists():
        words = [f"output={run}", f"data.train={data}", *common.split(), *settings.split()]
        subprocess.run(train_command(ranks, words), check=True)
    return run


def offline(folder: Path, beta: float) -> Path:
    """Four samples for each opening, and all six of their pairs, labelled by the classifier."""
    if not (data := folder / "scored.jsonl").exists():
        texts, rewards, _ = sample(MODEL, TRAINING, 4)
        rows = zip(TRAINING, texts, rewards.tolist(), strict=True)
        data.write_text("".join(json.dumps({"prompt": p, "responses": r, "scores": s}) + "\n" for p, r, s in rows))
    return train(folder / f"dpo-{beta}", data, f"loss.beta={beta} checkpoint.every=4 checkpoint.keep=4")


def frontier(folder: Path) -> None:
    with plot(IMAGES / "frontier.png") as axes:
        count = 64
        rewards = sample(MODEL, HELD_OUT, count)[1].double()
        print(f"distilgpt2: reward {rewards.mean():.3f}")
        weights = (rewards * torch.logspace(-1, 3, 40)[:, None, None]).softmax(2)
        best = torch.xlogy(weights, count * weights).sum(2).mean(1), (weights * rewards).sum(2).mean(1)
        axes.plot(*best, "k--", label="best possible, from reweighting the reference's samples")
        for beta in BETAS:
            points = [measure(offline(folder, beta), step) for step in CHECKPOINTS]
            kl, reward, error = ([point[name] for point in points] for name in ("kl", "reward", "error"))
            axes.errorbar(kl, reward, error, marker="o", linewidth=1, label=f"DPO, β = {beta}")
        axes.set(xlabel="KL from the reference, nats per sequence", ylabel="mean reward")


def online(folder: Path) -> None:
    (prompts := folder / "openings.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in TRAINING))
    reward = f"online.reward.model={CLASSIFIER} online.reward.label=POSITIVE online.max_new_tokens={TOKENS}"
    with plot(IMAGES / "online.png") as axes:
        for number, (name, settings) in enumerate(ONLINE.items()):
            run = train(folder / name.replace(" ", "-").lower(), prompts, f"{reward} {settings}", ranks=2)
            rounds = [record for record in read_log(run) if record["online/samples"]]
            steps, rewards = [r["step"] - 1 for r in rounds] + [STEPS], [r["online/reward"] for r in rounds]
            axes.plot(steps, [*rewards, measure(run, STEPS)["reward"]], marker=".", color=f"C{number}", label=name)
        rewards = [measure(offline(folder, 0.1), step)["reward"] for step in CHECKPOINTS]
        axes.plot(CHECKPOINTS, rewards, "k--", marker=".", label="offline DPO")
        axes.set(xlabel="optimizer steps before sampling", ylabel="mean reward")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=["frontier", "online"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with quiet_libraries():
        (frontier if args.experiment == "frontier" else online)(args.folder)


if __name__ == "__main__":
    main()
