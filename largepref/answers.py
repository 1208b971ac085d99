"""Where a sampled answer ends, and how it reads."""

import json

from largepref.data.chat import ChatTemplate
from largepref.job import Job
from largepref.records import Tokens
from largepref.sequences import get_common_prefix_length


def end_tokens(job: Job) -> tuple[int, ...]:
    """The tokenizer's, the generation config's, and the special token with which the template ends an answer."""
    tokenizer, path = job.tokenizer, job.policy.files.base.find("generation_config.json")
    listed = json.loads(path.read_bytes()).get("eos_token_id") if path else None
    ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    if tokenizer.chat_template:
        closing = tokenizer.encode(
            ChatTemplate(tokenizer, job.config.data.template_args).closing.strip(), add_special_tokens=False
        )
        ends += [token for token in closing[:1] if token in tokenizer.added_tokens_decoder]
    return tuple(sorted({token for token in ends if token is not None}))


def text_of(job: Job, prompt: Tokens, sample: Tokens) -> str:
    """Decoded after the end of its prompt, or SentencePiece would hide a leading space."""
    before, whole = (
        job.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for ids in (prompt[-8:].tolist(), [*prompt[-8:].tolist(), *sample.tolist()])
    )
    return whole[get_common_prefix_length(before, whole) :]
