"""A judge behind an OpenAI-compatible server."""

import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from largepref.config.online import Reward
from largepref.console import warn
from largepref.errors import RunError, UserError, first_line
from largepref.plugins import optional

_TRIAL = "Reply with the digit 1."


class ServerJudge:
    control_tokens = ()  # its tokenizer is unknown

    def __init__(self, config: Reward) -> None:
        self.config, self.key = config, os.environ.get(config.key_env, "").strip() if config.sends_key else ""
        self.openai = optional("openai", "a judge on a server")
        self.client = self.openai.OpenAI(
            base_url=config.url, api_key=self.key or "none", timeout=config.timeout, max_retries=config.retries
        )
        try:
            self.options = self._accepted_options()
        except self.openai.OpenAIError as error:
            advice = "" if config.sends_key else "\nIf it needs a key, name its variable with online.reward.key_env."
            raise UserError(self._failure(_gist(error)) + advice) from None

    def _accepted_options(self) -> dict[str, Any]:
        """As many log-probs as the server gives. With none, its verdict is still there as text."""
        for count in (20, 5):
            with suppress(self.openai.BadRequestError, self.openai.UnprocessableEntityError):
                self._ask(_TRIAL, options := {"logprobs": True, "top_logprobs": count})
                return options
        self._ask(_TRIAL, {})
        return {}

    def __call__(self, questions: Sequence[tuple[str, str]]) -> list[float]:
        """The chance that the verdict is 1, or NaN. Each question comes with the description of its prompt."""
        with ThreadPoolExecutor(self.config.concurrency) as pool:
            return list(pool.map(lambda pair: self._verdict(*pair), questions))

    def _ask(self, question: str, options: dict[str, Any]) -> Any:
        messages = [{"role": "user", "content": question}]
        return self.client.chat.completions.create(
            model=self.config.judge, messages=messages, temperature=0, max_tokens=8, **options
        )

    def _verdict(self, question: str, about: str) -> float:
        try:
            choice = self._ask(question, self.options).choices[0]
            places = choice.logprobs.content if choice.logprobs else None
            for place in places or []:  # the first may be a space or a mark
                one, two = (sum(math.exp(t.logprob) for t in place.top_logprobs if t.token.strip() == d) for d in "12")
                if one + two and (place.token.strip() in ("1", "2") or not re.search("[12]", choice.message.content)):
                    return one / (one + two)
            reply = choice.message.content or ""
        except self.openai.BadRequestError as error:  # too long, or filtered: asking again would not help
            return self._no_verdict(f"{_gist(error)}, on {about}")
        except self.openai.OpenAIError as error:
            raise RunError(self._failure(f"{_gist(error)}, on {about}")) from None
        except AttributeError, TypeError, IndexError, ValueError:
            raise RunError(self._failure(f"its reply is not a chat completion, on {about}")) from None
        if len(digits := set(re.findall(r"\b[12]\b", reply))) != 1:
            return self._no_verdict(f"it replied {reply!r}, not 1 or 2, on {about}")
        return float(digits == {"1"})

    def _no_verdict(self, problem: str) -> float:
        warn(f"{self._failure(problem)}. That prompt is left out.")
        return math.nan

    def _failure(self, problem: str) -> str:
        """A server may quote the key that it refuses."""
        problem = problem.replace(self.key, "***") if self.key else problem
        return f"online.reward: the judge {self.config.judge} at {self.config.url} failed: {problem}"


def _gist(error: Exception) -> str:
    """The client's message may leave out the server's reason."""
    body, line = getattr(error, "body", None), first_line(error)
    return f"{line} ({str(body)!r})" if body and str(body) not in line else line
