"""A reward from a Hugging Face reward model or classifier. Every rank holds the whole of it."""

from collections.abc import Sequence

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from largepref.config.online import Reward
from largepref.engine.products import plain_dtype
from largepref.errors import UserError
from largepref.job import Job
from largepref.model.architectures import position_limit
from largepref.model.files import ModelFiles
from largepref.model.load import DTYPES, require_all_weights
from largepref.records import Group


class Classifier:
    def __init__(self, config: Reward, job: Job) -> None:
        files = ModelFiles("online.reward", str(config.model), job.config.model.trust_remote_code)
        self.tokenizer, self.device, self.budget = files.tokenizer(), job.ranks.device, job.token_budget
        options = {"trust_remote_code": files.trust_remote_code}
        with files.reading("config"):
            shape = AutoConfig.from_pretrained(files.name, **options)
        labels = {str(name).lower(): int(index) for index, name in shape.id2label.items()}
        self.label = labels.get(config.label.lower()) if config.label else None
        if self.label is None and (config.label or len(labels) > 1):
            raise UserError(
                f"online.reward: {files.name} has the classes {', '.join(map(str, shape.id2label.values()))}. Name the "
                f"good one, with online.reward.model={files.name} online.reward.label=CLASS."
            )
        with files.reading("weights"):
            dtype = plain_dtype(self.device, DTYPES[job.config.model.precision])
            model, report = AutoModelForSequenceClassification.from_pretrained(
                files.name, dtype=dtype, output_loading_info=True, use_kernels=False, **options
            )
        require_all_weights(files, report)
        self.model, self.pad = model.to(self.device), getattr(shape.get_text_config(), "pad_token_id", None)
        self.limit = min(self.tokenizer.model_max_length, position_limit(shape) or 10**9)
        self.tokenizer.truncation_side = "left"  # the answer is what is judged

    @torch.no_grad()
    def __call__(self, groups: Sequence[Group], done: int) -> list[float]:
        texts = [self._text(group, text) for group in groups for text in group.texts]
        framed = not self.tokenizer.chat_template
        encoded = self.tokenizer(texts, add_special_tokens=framed, truncation=True, max_length=self.limit)["input_ids"]
        # Equal samples are scored once, so that rounding cannot rank them.
        waiting, values = (
            sorted(set(map(tuple, encoded)), key=lambda ids: (-len(ids), ids)),
            dict[tuple[int, ...], float](),
        )
        while waiting:
            size = 1 if self.pad is None else max(1, self.budget // len(waiting[0]))
            batch, waiting = waiting[:size], waiting[size:]
            values |= dict(zip(batch, self._score(batch), strict=True))
        return [values[tuple(ids)] for ids in encoded]

    def _text(self, group: Group, answer: str) -> str:
        if self.tokenizer.chat_template:
            turns = [*group.messages, {"role": "assistant", "content": answer}]
            return self.tokenizer.apply_chat_template(turns, tokenize=False)
        if isinstance(group.prompt, str):
            return group.prompt + answer
        return "\n\n".join([*(message["content"] for message in group.prompt), answer])

    def _score(self, batch: list[tuple[int, ...]]) -> list[float]:
        width = len(batch[0])
        ids = torch.tensor([[*row, *[self.pad] * (width - len(row))] for row in batch], device=self.device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in batch], device=self.device)
        logits = self.model(input_ids=ids, attention_mask=mask).logits.float()
        single = logits.shape[1] == 1 or self.label is None
        return (logits[:, 0] if single else logits.softmax(1)[:, self.label]).tolist()
