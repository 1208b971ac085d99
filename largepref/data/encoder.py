"""Tokenise a prompt once for all its answers, with the ids that each whole text would get."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from largepref.data.rows import BrokenRow
from largepref.sequences import get_common_prefix_length

Ids = list[int]
_ANCHOR_REACH = 200  # characters from a prompt's end; its last special token is in the cue for the answer


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.backend, self.anchor = tokenizer, None, None
        bare, framed = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        self.leading: Ids = framed[: framed.index(bare[0])]  # what it puts before plain text: BOS, or nothing
        if hasattr(tokenizer, "backend_tokenizer"):
            self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            self.backend.no_truncation()
            self.backend.no_padding()
            self.backend.encode_special_tokens = tokenizer.split_special_tokens
            self.anchor = _anchor_pattern(tokenizer)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise BrokenRow("the text is not valid UTF-8; save the file as UTF-8") from None
        if self.backend is None:
            return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def split(self, prompt: str, wholes: Sequence[str]) -> tuple[Ids, list[Ids]]:
        """The prompt's ids and each answer's. A token that merges across the prompt's end goes to the answer."""
        is_prefix = all(whole.startswith(prompt) for whole in wholes)
        shared = prompt if is_prefix else prompt[: get_common_prefix_length(prompt, *wholes)]
        anchors = list(self.anchor.finditer(shared, max(0, len(shared) - _ANCHOR_REACH))) if self.anchor else []
        cut = anchors[-1].start() if anchors else 0
        head, cue, *tails = self.encode([shared[:cut], prompt[cut:], *(whole[cut:] for whole in wholes)])
        kept = len(cue) if all(tail[: len(cue)] == cue for tail in tails) else get_common_prefix_length(cue, *tails)
        return head + cue[:kept], [tail[kept:] for tail in tails]


def _anchor_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str] | None:
    """Matches the tokens before which a text can be cut: a tokenizer splits at them first, whatever is around them."""
    added = list(tokenizer.added_tokens_decoder.values())
    template = str(tokenizer.chat_template)
    anchors = [
        token.content
        for token in added
        if token.special
        and (token.content in template or token.content == tokenizer.eos_token)
        and not (token.normalized or token.lstrip or token.single_word)
        and sum(token.content in other.content for other in added) == 1
    ]
    return re.compile("|".join(map(re.escape, anchors))) if anchors and not tokenizer.split_special_tokens else None
