"""A reward from the user's Python function, called as TRL calls it."""

import asyncio
import inspect
import json
import threading
from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cache, partial
from itertools import islice
from typing import Any

from transformers import TrainerState

from largepref.config.online import Reward
from largepref.job import Job
from largepref.plugins import load_function
from largepref.records import Group


class Function:
    def __init__(self, config: Reward, job: Job) -> None:
        self.total_steps = job.order.total_steps
        self.function = load_function("online.reward", str(config.function))
        self.columns = job.data.train.store.tally.columns  # all of them, as some rows may lack one
        self.parameters = inspect.signature(self.function).parameters
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())

    def __call__(self, groups: Sequence[Group], done: int) -> list[float | None]:
        arguments = self._arguments(groups, done)
        values = self.function(**{k: v for k, v in arguments.items() if self.takes_all or k in self.parameters})
        if inspect.iscoroutine(values):
            values = asyncio.run_coroutine_threadsafe(values, _event_loop()).result()
        try:
            return [None if value is None else float(value) for value in values]
        except TypeError, ValueError:
            raise TypeError(f"it must return a list of numbers, not {repr(values)[:80]}") from None

    def _arguments(self, groups: Sequence[Group], done: int) -> dict[str, Any]:
        rows = [
            {
                **deepcopy(group.columns),
                "prompts": deepcopy(group.prompt),
                "completions": text if isinstance(group.prompt, str) else [{"role": "assistant", "content": text}],
                "completion_ids": sample.tokens.tolist(),
            }
            for group in groups
            for sample, text in zip(group.samples, group.texts, strict=True)
        ]
        names = {*self.columns, *(name for row in rows for name in row)} - {"prompt", "completion"}
        columns = {name: [row.get(name) for row in rows] for name in names}
        state = TrainerState(global_step=done, max_steps=self.total_steps)
        loggers = {"log_metric": partial(_log_metric, groups), "log_extra": partial(_log_extra, groups)}
        return columns | loggers | {"trainer_state": state}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls: a client or a lock stays bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _log_metric(groups: Sequence[Group], name: str, value: float) -> None:
    for group in groups:
        group.metrics[str(name)] = float(value)


def _log_extra(groups: Sequence[Group], column: str, values: Iterable[Any]) -> None:
    rest = iter(json.loads(json.dumps(list(values), default=str)))
    for group in groups:
        group.extra[str(column)] = list(islice(rest, len(group.samples)))
