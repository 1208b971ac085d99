"""Read one cell as text, messages, a list, a score or a label."""

import ast
import json
import math
import re
from typing import Any

from largepref.data.rows import TOO_DEEP, BrokenRow, Clash, limit_passed

Message = dict[str, Any]
Content = str | list[Message]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "chatgpt", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "tool_response"), "tool"),
}
_LABELS = dict.fromkeys(("true", "1", "1.0", "yes", "good"), True) | dict.fromkeys(
    ("false", "0", "0.0", "no", "bad"), False
)
_MESSAGES_IN_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
_ROLE_IN_TEXT = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""")


def _kind(value: Any) -> str:
    if isinstance(value, Clash):
        return "two columns that differ only in case or spacing"
    return "null" if value is None else f"{type(value).__name__} {str(value)[:40]!r}"


def text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise BrokenRow(f"{column} must be text, not {_kind(value)}")
    return value


def structure(value: Any, kind: type, column: str) -> Any:
    """A list or an object. A CSV cell holds it as JSON, or as Python prints it."""
    if isinstance(value, str):
        try:
            value = _parse(value) if value.strip() else kind()
        except RecursionError, MemoryError:
            raise BrokenRow(TOO_DEEP) from None
        except ValueError, SyntaxError, TypeError:
            pass
        if problem := limit_passed(value):
            raise BrokenRow(problem)
    if not isinstance(value, kind):
        raise BrokenRow(f"{column} must be {'a list' if kind is list else 'an object'}, not {_kind(value)}")
    return value


def _parse(source: str) -> Any:
    try:
        return json.loads(source)
    except ValueError:
        # pandas prints an array of objects with line breaks where the commas belong.
        return ast.literal_eval(source.strip().replace("}\n {", "}, {"))


def content(value: Any, column: str) -> Content:
    """Text, or messages in the form that chat templates take."""
    if isinstance(value, str):
        if not (value[:1] == "[" and _MESSAGES_IN_TEXT.fullmatch(value) and _ROLE_IN_TEXT.search(value)):
            return value
        value = structure(value, list, column)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        raise BrokenRow(f"{column} must be text or messages, not {_kind(value)}")
    return [_message(item, column) for item in value]


def _message(item: Any, column: str) -> Message:
    if not isinstance(item, dict) or ("role" not in item and "from" not in item):
        raise BrokenRow(f"{column} must hold messages that have a role and content, not {_kind(item)}")
    if len(item) == 2 and item.get("role") in ("user", "assistant") and isinstance(item.get("content"), str):
        return item
    message = {key: value for key, value in item.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise BrokenRow(f"{column} has a message with the unknown role {speaker!r}")
    body = message.pop("content") if "content" in message else message.pop("value", None)
    if speaker in ("function_call", "tool_call"):
        message["tool_calls"], body = [structure(body, dict, f"a tool call in {column}")], None
    if calls := structure(message.pop("tool_calls", []), list, f"tool_calls in {column}"):
        message["tool_calls"], body = [_tool_call(call, column) for call in calls], body or ""
    if isinstance(body, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in body):
            raise BrokenRow(f"{column} has a message with parts that are not text; only text can be trained")
        body = "".join(part["text"] for part in body)
    return {"role": _ROLES[speaker], "content": text(body, f"a message's content in {column}"), **message}


def _tool_call(call: Any, column: str) -> dict[str, Any]:
    """Templates take the arguments as an object. OpenAI's format has them as JSON text, which would be quoted twice."""
    call = structure(call, dict, f"a tool call in {column}")
    function = structure(call.get("function", call), dict, f"a tool call in {column}")
    name = text(function.get("name"), f"a tool call's name in {column}")
    arguments = structure(function.get("arguments", {}), dict, f"a tool call's arguments in {column}")
    extra = {"id": call["id"]} if "id" in call else {}
    return {**extra, "type": "function", "function": {"name": name, "arguments": arguments}}


def score(value: Any, column: str) -> float:
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise BrokenRow(f"{column} must be a number such as 4.5, not {_kind(value)}")
    return number


def label(value: Any, column: str) -> bool:
    word = str(value).strip().lower()
    if word not in _LABELS:
        raise BrokenRow(f"{column} must be true or false, not {_kind(value)}")
    return _LABELS[word]
