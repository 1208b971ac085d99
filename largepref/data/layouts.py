"""Bring a row of any layout to one form: a prompt, and answers with scores."""

import re
from dataclasses import dataclass, field
from typing import Any

from largepref.config.data import Columns
from largepref.data import cells as read
from largepref.data.cells import Content, Message
from largepref.data.columns import CONVERSATIONS, IMPLICIT, Cells, lookup
from largepref.data.rows import MAX_RESPONSES, BrokenRow, Dropped
from largepref.sequences import get_common_prefix_length

_ANSWER_KEYS = ("response", "answer", "completion", "text", "content", "output")
_SCORE_KEYS = ("score", "reward", "rating", "overall_score", "rank")
REASONING = ("reasoning_content", "reasoning", "thinking")
_SAID = ("role", "content", "tool_calls", *REASONING)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
TRANSCRIPT_ANSWER = "\n\nAssistant:"


@dataclass
class Preference:
    prompt: Content | None  # None: the answers are whole texts that begin with it
    answers: list[Content]
    scores: list[float]
    earlier: list[Message] = field(default_factory=list)  # the system prompt and history of a text prompt
    template_args: dict[str, Any] = field(default_factory=dict)


def read_preference(cells: Cells, columns: Columns) -> Preference:
    answers, scores = _answers(cells, columns)
    prompt = None if columns.prompt == IMPLICIT else read.content(_cell(cells, columns.prompt), str(columns.prompt))
    if extra := lookup(cells, columns.input):
        prompt = f"{read.text(prompt, str(columns.prompt))}\n{read.text(extra, str(columns.input))}"
    if any(isinstance(answer, list) and answer and answer[0]["role"] != "assistant" for answer in answers):
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":  # the answers may go on from it
            answers = [prompt + a if isinstance(a, list) and _goes_on(prompt, a) else a for a in answers]
        prompt, answers = _split_conversations(prompt, answers)
    elif (
        columns.prompt in CONVERSATIONS
        and isinstance(prompt, list)
        and prompt[-1:]
        and prompt[-1]["role"] == "assistant"
    ):
        prompt = prompt[:-1]  # that turn is a copy of one of the answers
    elif prompt is None and not (len(answers) > 1 and all(isinstance(answer, str) for answer in answers)):
        raise BrokenRow("the row has no prompt: its messages begin with the assistant's")
    earlier = _earlier_turns(cells, columns)
    if isinstance(prompt, list):
        prompt, earlier = _after(earlier, prompt), []
    return Preference(prompt, answers, scores, earlier, _template_args(cells, columns))


def _goes_on(prompt: list[Message], answer: list[Message]) -> bool:
    """False for a whole conversation, which repeats the prompt's first question."""
    return not any(message in answer for message in prompt if message["role"] == "user")


def _cell(cells: Cells, name: str | None) -> Any:
    if (value := lookup(cells, name)) is None:
        raise BrokenRow(f"the row has no {name}")
    return value


def _answers(cells: Cells, columns: Columns) -> tuple[list[Content], list[float]]:
    if columns.chosen and columns.rejected:
        return [read.content(_cell(cells, name), name) for name in (columns.chosen, columns.rejected)], [1.0, 0.0]
    if columns.response:
        good = not columns.label or read.label(_cell(cells, columns.label), columns.label)
        return [read.content(_cell(cells, columns.response), columns.response)], [float(good)]
    if not (name := columns.ranked or columns.responses):
        return [], []
    items = _list(cells, name)
    if len(items) > MAX_RESPONSES:
        raise BrokenRow(f"{name} has {len(items):,} answers; the limit is {MAX_RESPONSES}")
    if columns.ranked:
        scores = [float(-place) for place in range(len(items))]
    elif columns.scores:
        scores = [read.score(value, str(columns.scores)) for value in _list(cells, columns.scores)]
    else:
        scores = [_own_score(item, str(name)) for item in items]
    if len(scores) != len(items):
        raise BrokenRow(f"the row has {len(items)} answers but {len(scores)} scores")
    if len(set(scores)) < 2:
        raise Dropped("no answer is preferred")
    return [read.content(_own_answer(item), str(name)) for item in items], scores


def _list(cells: Cells, names: str | list[str] | None) -> list[Any]:
    if isinstance(names, list):
        return [_cell(cells, name) for name in names]
    return read.structure(_cell(cells, names), list, str(names))


def _own_answer(item: Any) -> Any:
    keys = [key for key in _ANSWER_KEYS if isinstance(item, dict) and key in item and "role" not in item]
    return item[keys[0]] if keys else item


def _own_score(item: Any, column: str) -> float:
    for key in _SCORE_KEYS:
        if isinstance(item, dict) and key in item:
            return read.score(item[key], f"{key} in {column}") * (-1 if key == "rank" else 1)
    raise BrokenRow(f"each answer in {column} needs one of {', '.join(_SCORE_KEYS)}")


def _earlier_turns(cells: Cells, columns: Columns) -> list[Message]:
    turns = []
    if (system := lookup(cells, columns.system)) and read.text(system, str(columns.system)).strip():
        turns.append({"role": "system", "content": system})
    name = str(columns.history)
    for turn in read.structure(lookup(cells, columns.history) or [], list, name):
        if isinstance(turn, list) and len(turn) == 2:
            turns += [user(read.text(turn[0], name)), assistant(read.text(turn[1], name))]
        else:
            turns += read.content([turn], name)  # type: ignore[arg-type]
    return turns


def _after(earlier: list[Message], prompt: list[Message]) -> list[Message]:
    """Messages that have a system prompt of their own are complete."""
    return prompt if not earlier or (prompt and prompt[0]["role"] == "system") else earlier + prompt


def _template_args(cells: Cells, columns: Columns) -> dict[str, Any]:
    args = dict(read.structure(lookup(cells, columns.template_args) or {}, dict, str(columns.template_args)))
    holder = cells.get(str(columns.prompt))  # OpenAI's format keeps the tools beside the messages
    tools = lookup(cells, columns.tools) or (holder.get("tools") if isinstance(holder, dict) else None)
    if tools := read.structure(tools or [], list, "tools"):
        args["tools"] = [read.structure(tool, dict, "each tool") for tool in tools]
    return args


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _split_conversations(prompt: Content | None, answers: list[Content]) -> tuple[list[Message], list[Content]]:
    """Some answers are whole conversations. The prompt is the turns that all share, up to an assistant's turn."""
    whole = next(
        answer for answer in answers if isinstance(answer, list) and answer and answer[0]["role"] != "assistant"
    )
    replies = [place for place, message in enumerate(whole) if message["role"] == "assistant"]
    if not replies:
        raise Dropped("empty answer")
    conversations = []
    for answer in answers:
        turns = [assistant(answer)] if isinstance(answer, str) else answer
        conversations.append(turns if turns and turns[0]["role"] != "assistant" else whole[: replies[-1]] + turns)
    columns = list(zip(*(map(_what_is_said, conversation) for conversation in conversations), strict=False))
    shared = next((place for place, turns in enumerate(columns) if turns.count(turns[0]) < len(turns)), len(columns))
    if shared < len(columns) and any(turn["role"] != "assistant" for turn in columns[shared]):
        raise Dropped("the answers follow different prompts")
    if len(columns) <= replies[-1] and shared == len(columns) and columns[-1][0]["role"] != "assistant":
        raise Dropped("empty answer")
    split = shared if shared < len(columns) else max(place for place in replies if place < shared)
    system = [m for m in prompt[:1] if m["role"] == "system"] if isinstance(prompt, list) else []
    return _after(system, whole[:split]), [conversation[split:] for conversation in conversations]


def _what_is_said(message: Message) -> Message:
    """Two copies of a turn may differ in an id or a time."""
    return message if len(message) == 2 else {key: message[key] for key in _SAID if key in message}


def split_texts(texts: list[str], markers: list[str]) -> tuple[str, list[str]]:
    """A prompt and answers that add up to the texts again. A marker is what an assistant's turn begins after."""
    shared = texts[0][: get_common_prefix_length(*texts)]
    if all(text == shared for text in texts):
        raise Dropped("identical answers")
    if ends := [shared.rfind(marker) + len(marker) for marker in markers if marker and marker in shared]:
        cut = max(ends)
    else:
        # Leave every answer something, and give it the whole word with the space before it, as tokenizers do.
        cut = min(len(shared), *(len(text.rstrip()) - 1 for text in texts))
        if not all(text[cut : cut + 1].isspace() for text in texts):
            cut = max(shared.rfind(" ", 0, cut), shared.rfind("\n", 0, cut), 0) or max(cut, 0)
    return shared[:cut], [text[cut:] for text in texts]


def transcript_turns(text: str) -> list[Message] | None:
    """The turns of a "Human: ... Assistant:" transcript that awaits its answer."""
    if not text.rstrip().endswith(TRANSCRIPT_ANSWER):
        return None
    before, *parts = _SPEAKER.split(text.rstrip())
    if before or parts[0] != "Human":
        return None
    turns: list[Message] = []
    for speaker, said in zip(parts[:-2:2], parts[1:-2:2], strict=True):
        turn = user(said) if speaker == "Human" else assistant(said)
        if turns and turns[-1]["role"] == turn["role"]:  # templates insist that speakers alternate
            turn["content"] = f"{turns.pop()['content']}\n\n{said}"
        turns.append(turn)
    return turns
