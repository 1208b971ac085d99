"""Turn a preference into the tokens that will be trained, within the length limit."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import xxhash
from transformers import PreTrainedTokenizerBase

from largepref.config.data import DataConfig
from largepref.config.losses import Reading
from largepref.data.cells import Content, Message
from largepref.data.chat import ChatTemplate
from largepref.data.encoder import Encoder, Ids
from largepref.data.layouts import TRANSCRIPT_ANSWER, Preference, assistant, split_texts, transcript_turns, user
from largepref.data.rows import BrokenRow, Dropped
from largepref.errors import UserError

_NO_TEMPLATE = (
    "the data is chat, but the model has no chat template. Give one with data.chat_template=FILE.jinja, or "
    "data.chat_template=MODEL to take another model's."
)


@dataclass
class Tokenised:
    prompt: Ids
    responses: list[Ids]
    scores: list[float]
    form: str  # how the text was prepared
    prompt_hash: int = 0  # of the prompt before any cut
    cuts: list[str] = field(default_factory=list)
    note: dict[str, Any] | None = None  # for a prompt to be sampled: what a reward is told about it

    @property
    def longest(self) -> int:
        return len(self.prompt) + max(map(len, self.responses))


class Tokeniser:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, max_length: int, reads: Reading) -> None:
        """Where prompts alone are read, `max_length` is the room for them."""
        self.tokenizer, self.wrap, self.max_length, self.reads = tokenizer, config.wrap_text, max_length, reads
        self.encoder = Encoder(tokenizer)
        if self.wrap is True and not tokenizer.chat_template:
            raise UserError(f"data.wrap_text=true says that {_NO_TEMPLATE}")
        try:
            self.chat = ChatTemplate(tokenizer, config.template_args) if tokenizer.chat_template else None
        except BrokenRow as error:
            raise UserError(f"data.chat_template: tried on one question, {error}") from error

    def __call__(self, preference: Preference) -> Tokenised:
        """Raises `Dropped` or `BrokenRow`."""
        prompt, answers, form = self._choose_form(preference)
        if _is_empty(prompt):
            raise Dropped("empty prompt")
        if self.reads == "prompts":
            return self._prompt(prompt, form, preference)
        answers, scores = self._wanted(answers, preference.scores)
        given = len(answers)
        answers, scores = _useful(answers, scores, [not _is_empty(a) for a in answers], "empty answer")
        if isinstance(prompt, str):
            result = self._text(prompt, [str(answer) for answer in answers], scores, form)
        else:
            turns = [[assistant(answer)] if isinstance(answer, str) else answer for answer in answers]
            result = self._conversation(prompt, turns, scores, form, preference)
        if len(result.responses) < given:
            result.cuts.append("an empty or repeated answer left out of a list")
        return result

    def _wanted(self, answers: list[Content], scores: list[float]) -> tuple[list[Content], list[float]]:
        best, worst = answers[scores.index(max(scores))], answers[scores.index(min(scores))]
        if self.reads == "answers":
            if scores == [0]:
                raise Dropped("labelled as bad")
            return [best], [1.0]
        return ([best, worst], [1.0, 0.0]) if self.reads == "labels" and len(answers) > 2 else (answers, scores)

    def _prompt(self, prompt: Content, form: str, row: Preference) -> Tokenised:
        """It is never cut: a reward would then judge the answer to a question that the model did not see."""
        if isinstance(prompt, str):
            ids = self._begun(self.encoder.encode([prompt])[0])
        elif self.chat:
            (ids,) = self.encoder.encode([self.chat.prompt(prompt, row.template_args)])
        else:
            raise UserError(_NO_TEMPLATE)
        if len(ids) > self.max_length:
            raise Dropped("no room after the prompt for online.max_new_tokens")
        as_given = row.prompt if isinstance(row.prompt, str) and not row.earlier else prompt
        return Tokenised(ids, [], [], form, _hash(ids), note={"prompt": as_given, "template_args": row.template_args})

    def _begun(self, ids: Ids) -> Ids:
        leading = self.encoder.leading
        return ids if ids[: len(leading)] == leading else leading + ids

    def _choose_form(self, preference: Preference) -> tuple[Content, list[Content], str]:
        prompt, answers, earlier = preference.prompt, preference.answers, preference.earlier
        texts = [answer for answer in answers if isinstance(answer, str)]
        whole_texts = prompt is None
        if prompt is None:
            prompt, texts = split_texts(texts, [TRANSCRIPT_ANSWER, self.chat.cue if self.chat else ""])
            answers = list(texts)
        if isinstance(prompt, list):
            return prompt, answers, "messages"
        if len(texts) < len(answers) or preference.template_args or any(m["role"] != "system" for m in earlier):
            return [*earlier, user(prompt)], answers, "messages"
        if self.chat and self.wrap:
            if self.wrap == "auto" and self.chat.is_rendered(prompt):
                return prompt, answers, "text that is already rendered"
            if turns := transcript_turns(prompt):
                return (
                    earlier + turns,
                    [text.removeprefix(" ") for text in texts],
                    "transcripts, put in the chat template",
                )
            if self.wrap is True or not whole_texts:  # text that was split in mid-sentence is no question and answer
                return [*earlier, user(prompt)], answers, "text, wrapped in the chat template"
        return "\n\n".join([*(message["content"] for message in earlier), prompt]), answers, "plain text"

    def _text(self, prompt: str, answers: list[str], scores: list[float], form: str) -> Tokenised:
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise UserError("model.name: the tokenizer has no end-of-sequence token to end plain text with")
        ends = tuple(end for end in (self.tokenizer.eos_token, self.chat and self.chat.closing.strip()) if end)
        ids, responses = self.encoder.split(prompt, [prompt + answer for answer in answers])
        for answer, response in zip(answers, responses, strict=True):
            while response[-2:] == [eos, eos]:
                response.pop()
            if not answer.rstrip().endswith(ends):
                response.append(eos)
        # If its only token merged into the answers, the prompt still needs one to predict from.
        result = self._result(self._begun(ids) or [self.tokenizer.bos_token_id or eos], responses, scores, form)
        return self._cut(result, len(self.encoder.leading), keep_start=False)

    def _conversation(
        self, prompt: list[Message], answers: list[list[Message]], scores: list[float], form: str, row: Preference
    ) -> Tokenised:
        if not (chat := self.chat):
            raise UserError(_NO_TEMPLATE)

        def attempt(messages: list[Message]) -> Tokenised:
            return self._result(*self.encoder.split(*chat.render(messages, answers, row.template_args)), scores, form)

        result = attempt(prompt)
        if result.longest <= self.max_length:
            return result
        first, *starts = [place for place, message in enumerate(prompt) if message["role"] == "user"] or [0]
        if starts:
            fits = bisect_left(
                starts, True, key=lambda s: attempt(prompt[:first] + prompt[s:]).longest <= self.max_length
            )
            prompt = prompt[:first] + prompt[starts[min(fits, len(starts) - 1)] :]
            prompt_hash, result = result.prompt_hash, attempt(prompt)
            result.prompt_hash, result.cuts = prompt_hash, ["earliest turns left out"]
        (preamble,) = self.encoder.encode([chat.preamble(prompt, row.template_args)])
        return self._cut(result, len(preamble), keep_start=True)

    def _result(self, prompt: Ids, responses: list[Ids], scores: list[float], form: str) -> Tokenised:
        if not prompt:
            raise Dropped("empty prompt")
        responses, scores = _useful(responses, scores, list(map(bool, responses)), "empty answer")
        responses, scores = _distinct(responses, scores, "identical answers")
        return Tokenised(prompt, responses, scores, form, _hash(prompt))

    def _cut(self, result: Tokenised, preamble: int, *, keep_start: bool) -> Tokenised:
        """The answers stay whole if that leaves the prompt a quarter of the limit. Otherwise it may have half."""
        if result.longest <= self.max_length:
            return result
        room = self.max_length - max(map(len, result.responses))
        if room < max(self.max_length // 4, min(preamble * 4 // 3, self.max_length // 2)):
            room = self.max_length // 2
        if len(result.prompt) > room:
            # A question's instruction is as often at its start as at its end.
            start = min(preamble + (max(0, room - preamble) // 3 if keep_start else 0), room * 3 // 4)
            result.prompt = result.prompt[:start] + result.prompt[start - room :]
            result.cuts.append("prompt shortened")
        if result.longest > self.max_length:
            responses = [response[: self.max_length - len(result.prompt)] for response in result.responses]
            result.responses, result.scores = _distinct(responses, result.scores, "identical after cutting")
            result.cuts.append("answer cut short")
        return result


def _hash(prompt: Ids) -> int:
    return xxhash.xxh3_64_intdigest(array("i", prompt)) >> 1


def _is_empty(content: Content) -> bool:
    if isinstance(content, str):
        return not content.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in content)


def _useful[T](answers: list[T], scores: list[float], keep: list[bool], reason: str) -> tuple[list[T], list[float]]:
    """Leave out some answers, or the whole row if no preference remains."""
    if all(keep):
        return answers, scores
    if len(set(compress(scores, keep))) < 2:
        raise Dropped(reason)
    return list(compress(answers, keep)), list(compress(scores, keep))


def _distinct(responses: list[Ids], scores: list[float], reason: str) -> tuple[list[Ids], list[float]]:
    return _useful(responses, scores, [responses.index(ids) == place for place, ids in enumerate(responses)], reason)
