"""Say what to do about the failures that a correct recipe can still meet."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from largepref.config import Config
from largepref.engine.ranks import Ranks
from largepref.errors import RunError, first_line
from largepref.run_folder import RunFolder

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|ALLOC_FAILED|bad_alloc")
_LOST_CONTACT = re.compile(
    r"Timed out waiting|Connection (closed|reset) by peer|timeout caused pair closure|Broken pipe|ncclRemoteError"
)


@contextmanager
def explained(config: Config, ranks: Ranks, folder: RunFolder | None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            remedies = "".join(f"\n  - {remedy}" for remedy in _remedies(config))
            raise RunError(
                f"rank {ranks.rank} ran out of memory: {first_line(error)}\nTry, in this order:{remedies}"
            ) from error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(f"{error}. Free some disk space; the same command then resumes.") from error
        if isinstance(error, RuntimeError) and ranks.size > 1 and _LOST_CONTACT.search(str(error)):
            lost = ", ".join(map(str, folder.lost_ranks(ranks) if folder else [])) or "unknown"
            raise RunError(
                f"rank {lost} has failed, or has stalled for longer than train.timeout ({config.train.timeout:g} s). "
                "The same command resumes from the last checkpoint."
            ) from error
        raise


def _remedies(config: Config) -> Iterator[str]:
    """train.batch_size is not among them: it has no effect on memory."""
    lower = f"={max(1, config.train.token_budget // 2)}" if config.train.token_budget else ", at half of `passes` above"
    yield f"train.token_budget{lower}; the result stays the same"
    if config.online:
        yield "online.gather=false, or a lower online.parallel, if it ran out while sampling"
    if config.model.activation_checkpointing is False:
        yield "model.activation_checkpointing=auto"
    if config.reference.mode == "live" and not config.online:
        yield "reference.mode=cached"
    if config.model.precision == "fp32":
        yield "model.precision=bf16"
    yield f"more ranks, deepspeed=zero3_offload or deepspeed=zero3_nvme (now {config.deepspeed}); see `largepref plan`"
    yield f"a lower data.max_length (now {config.data.max_length}), or LoRA with model.lora.rank=16, in a new output"
