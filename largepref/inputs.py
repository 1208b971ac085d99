"""The models' files and the tokenised data: what every command starts from. Reads no weights."""

import json
import re
from copy import copy
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from largepref.config import Config
from largepref.data.prepare import Data, prepare
from largepref.errors import UserError
from largepref.model.architectures import position_limit
from largepref.model.files import ModelFiles


@dataclass(frozen=True)
class Inputs:
    policy: ModelFiles
    reference: ModelFiles | None
    tokenizer: PreTrainedTokenizerBase
    data: Data


def read_inputs(config: Config, day: date | None = None) -> Inputs:
    policy = ModelFiles("model.name", config.model.name, config.model.trust_remote_code)
    reference = policy if config.loads_reference else None
    if config.reference.model:
        reference = ModelFiles("reference.model", config.reference.model, config.model.trust_remote_code)
    limits = [position_limit(model.config) for model in (policy, reference) if model]
    tokenizer = policy.tokenizer()
    if config.data.chat_template:
        tokenizer.chat_template = _read_template(config.data.chat_template, config.model.trust_remote_code)
    max_length = min(filter(None, [config.data.max_length, *limits]))
    return Inputs(policy, reference, tokenizer, prepare(config, _on_day(tokenizer, day or date.today()), max_length))


def _on_day(tokenizer: PreTrainedTokenizerBase, day: date) -> PreTrainedTokenizerBase:
    """Some templates print the date. A run keeps that of its first day, or it would resume on other tokens."""
    fixed = copy(tokenizer)
    if isinstance(tokenizer.chat_template, str):
        call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
        fixed.chat_template = re.sub(call, lambda match: json.dumps(day.strftime(match[2])), tokenizer.chat_template)
    return fixed


def _read_template(name: str, trust_remote_code: bool) -> str:
    files = ModelFiles("data.chat_template", name, trust_remote_code)
    if Path(name).is_file() or name.endswith((".jinja", ".j2")):
        with files.reading("template"):
            return Path(name).read_text(encoding="utf-8-sig")
    if template := files.tokenizer().chat_template:
        return template
    raise UserError(f"data.chat_template: {name} has no chat template")
