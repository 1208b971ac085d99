"""What makes a run this run and no other."""

from collections.abc import Iterator
from typing import Any

from largepref.errors import UserError
from largepref.files import digest
from largepref.job import Job

# They change where things are kept or how fast they go, and not the result. Files count by content, not by path.
_FREE = {
    "output": True,
    "deepspeed": True,
    "cache_dir": True,
    "checkpoint": True,
    "monitor": True,
    "model": {"name", "layout", "activation_checkpointing", "fused_kernels", "compile", "trust_remote_code"},
    "data": {"train", "eval", "chat_template", "workers", "skip_broken_rows"},
    "reference": {"model", "mode", "deepspeed"},
    "train": {"token_budget", "timeout", "eval_every"},
    # A reward's code is not compared, so that a run resumes once a fault in it is corrected.
    "online": {
        **dict.fromkeys(("tries", "gather", "parallel"), True),
        "reward": {"__all__": {"url", "key_env", "timeout", "retries", "concurrency"}},
    },
}
_BY_CONTENT = {
    "model.name",
    "reference.model",
    "data.train",
    "data.eval",
    "data.chat_template",
    "model.base",
    "the tokenizer",
    "the loss's code",
}


def identity(job: Job) -> dict[str, Any]:
    config, train = job.config, job.data.train
    return dict(_flat(config.model_dump(mode="json", exclude=_FREE))) | {  # type: ignore[arg-type]
        "model.name": job.fingerprints[config.model.name],
        "model.base": job.fingerprints[job.policy.files.base.name],
        "reference.model": job.reference and job.fingerprints[job.reference.files.name],
        "the loss's code": job.loss_code,
        "the tokenizer": digest(job.tokenizer.get_vocab()),
        "data.chat_template": job.tokenizer.chat_template,
        # The best checkpoint is chosen among evaluations, which must then all be of the same data.
        **({"data.eval": job.data.eval.content} if config.checkpoint.best and job.data.eval else {}),
        "data.train": [
            train.content,
            train.weights,
            len(train),
            [source.columns and source.columns.model_dump(exclude_none=True) for source in config.data.train],
        ],
    }


def _flat(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def require_same_run(job: Job, saved: dict[str, Any]) -> None:
    now = identity(job)
    if now["data.columns.ranked"] == "response" and not saved.get("data.columns.ranked"):
        saved = saved | {"data.columns.ranked": "response"}  # release 0.1 took such a list for a ranking unasked
    # A key that only one side has comes from another release, unless it belongs to a block that has changed.
    changed = [key for key in saved if key in now and now[key] != saved[key]]
    changed += [key for key in ("model.lora", "online") if (key in now) != (key in saved)]
    changed += sorted(key for key in now.keys() ^ saved.keys() if key.startswith(("data.template_args.", "loss.args.")))
    if "model.name" in changed:  # these follow from it
        changed = [key for key in changed if key not in ("model.base", "reference.model")]
    if changed:
        lines = [
            f"{key} has changed" if key in _BY_CONTENT or key not in now or key not in saved
            else f"{key} was {saved[key]}, and is now {now[key]}"
            for key in changed
        ]  # fmt: skip
        raise UserError(
            "\n  ".join([f"output: {job.config.output} holds a run with other settings:", *lines])
            + "\nRestore them to resume it, or choose another output."
        )
