"""Render conversations with the model's chat template, and make sure that it loses none of their text."""

import inspect
import re
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from largepref.data.cells import Message
from largepref.data.layouts import REASONING, assistant, user
from largepref.data.rows import BrokenRow, Dropped
from largepref.errors import first_line
from largepref.sequences import get_common_prefix_length

_MARK = "\ue000mark\ue001"  # private-use characters: in no real text
_THINK_TAGS = re.compile(r"</?think>")
_THINK_AT_END = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
# A row may pass variables to the template, but not options that would replace it or change what it returns.
_OPTIONS = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"} - {
    "tools",
    "documents",
}


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, args: dict[str, Any]) -> None:
        self.tokenizer, self.args = tokenizer, args
        self.eos = tokenizer.eos_token or ""
        self.compiled: Any = None
        self.variables = {**tokenizer.special_tokens_map, "tools": None, "documents": None}
        opening, _, cue = self.prompt([user(_MARK)], {}).partition(_MARK)
        # What a rendered prompt begins with, such as `<|im_start|>`, and ends with.
        self.openings = tuple(
            re.findall(r"\A\s*(<[^<>]+>|\[[^\[\]]+\])", opening.removeprefix(tokenizer.bos_token or ""))
        )
        self.cue = _THINK_AT_END.sub("", cue)
        self.closing = self._closing([user("a")], {})
        if type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template:
            self.compiled = _compile_jinja_template(tokenizer.get_chat_template())

    def is_rendered(self, text: str) -> bool:
        """Whether a prompt has been through this template already."""
        text, cue = text.strip(), self.cue.strip()
        begins = text.removeprefix(self.tokenizer.bos_token or "").lstrip()
        return begins != text or begins.startswith(self.openings) or bool(cue and text.endswith(cue))

    def _render(self, conversations: list[list[Message]], args: dict[str, Any], cue: bool) -> list[str]:
        args = self.args | args
        if not _OPTIONS.isdisjoint(args):
            raise BrokenRow(f"{min(_OPTIONS.intersection(args))} cannot be an argument of the chat template")
        try:
            if self.compiled and not args and all(len(message) == 2 for turns in conversations for message in turns):
                # Bare messages need none of the normalising on which apply_chat_template spends most of its time.
                return [
                    self.compiled.render(self.variables, messages=c, add_generation_prompt=cue) for c in conversations
                ]
            return self.tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=cue, **args)
        except Exception as error:  # a template is a program, and can raise anything
            raise BrokenRow(f"the chat template refuses the conversation: {first_line(error)}") from error

    def prompt(self, messages: list[Message], args: dict[str, Any]) -> str:
        """As at inference, ready for the answer."""
        return self._render([messages], args, cue=True)[0]

    def preamble(self, messages: list[Message], args: dict[str, Any]) -> str:
        """What stands before the first turn's text: the system prompt and the tools."""
        first = next((place for place, message in enumerate(messages) if message["role"] == "user"), 0)
        marked = [*messages[:first], {**messages[first], "content": _MARK}, *messages[first + 1 :]]
        return self.prompt(marked, args).partition(_MARK)[0]

    def _closing(self, messages: list[Message], args: dict[str, Any]) -> str:
        return self._render([[*messages, assistant(_MARK)]], args, cue=False)[0].partition(_MARK)[2]

    def render(
        self, messages: list[Message], answers: list[list[Message]], args: dict[str, Any]
    ) -> tuple[str, list[str]]:
        """The prompt, and the whole conversation with each answer."""
        prompt = self.prompt(messages, args)
        question = messages[-1]["content"].strip() if messages[-1]["role"] == "user" else ""
        if question not in prompt and question.split()[-1] not in prompt:
            raise Dropped("the chat template leaves out the prompt")
        answers = [self._without_end_token(answer) for answer in answers]
        wholes = self._render([messages + answer for answer in answers], args, cue=False)
        for place, answer in enumerate(answers):
            if not self._is_faithful(wholes[place], prompt, question, answer):
                wholes[place] = self._assemble(prompt, answer) + self._closing(messages, args)
        return prompt, wholes

    def _without_end_token(self, answer: list[Message]) -> list[Message]:
        """The template adds its own, and two must not be scored."""
        text = answer[-1]["content"].rstrip()
        for end in (self.eos, self.closing.strip()):
            if end[:1] in ("<", "[") and text.endswith(end):
                return [*answer[:-1], {**answer[-1], "content": text.removesuffix(end)}]
        return answer

    def _is_faithful(self, whole: str, prompt: str, question: str, answer: list[Message]) -> bool:
        """Whether the conversation begins with the prompt as at inference, and holds all of the answer."""
        shared = len(prompt) if whole.startswith(prompt) else get_common_prefix_length(whole, prompt)
        # Parting within the cue is harmless: there a template only opens or closes a think block.
        if shared < len(prompt) and shared < prompt.rfind(question) + len(question) and question:
            return False
        rest = whole[shared:]
        for message in answer:
            if message["role"] == "assistant":
                texts = [*_THINK_TAGS.split(message["content"]), _reasoning(message)]
                texts += [call["function"]["name"] for call in message.get("tool_calls", ())]
                if not all(text.strip() in rest for text in texts):
                    return False
        return True

    def _assemble(self, prompt: str, answer: list[Message]) -> str:
        """The prompt and the answer as a model writes it, for templates that strip thinking or rewrite the past."""
        if len(answer) > 1 or "tool_calls" in answer[0]:
            raise Dropped("the chat template leaves out part of an answer")
        text = answer[0]["content"]
        if reasoning := _reasoning(answer[0]):
            text = f"<think>\n{reasoning}\n</think>\n\n{text}"
        return (_THINK_AT_END.sub("", prompt) if text.lstrip().startswith("<think>") else prompt) + text


def _reasoning(message: Message) -> str:
    return next((str(message[key]) for key in REASONING if key in message), "")
