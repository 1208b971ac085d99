"""A random model and random pairs, for checks that must run with no network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

_SIZE_KEYS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
)


def _make_shape(model_type: str, *sizes: int, tie_word_embeddings: bool = True) -> dict[str, Any]:
    shape: dict[str, Any] = dict(zip(_SIZE_KEYS, sizes, strict=True))
    return shape | {"model_type": model_type, "tie_word_embeddings": tie_word_embeddings}


SHAPES = {
    "tiny": _make_shape("llama", 128, 256, 2, 4, 1, 1000),
    "wide": _make_shape("llama", 512, 1536, 4, 8, 2, 151936),
    "qwen3-1.7b": _make_shape("qwen3", 2048, 6144, 28, 16, 8, 151936),
    "llama-8b": _make_shape("llama", 4096, 14336, 32, 32, 8, 128256, tie_word_embeddings=False),
    "llama-70b": _make_shape("llama", 8192, 28672, 80, 64, 8, 128256, tie_word_embeddings=False),
}
# Mean tokens in the prompt, the chosen and the rejected answer of three public data sets: see docs/performance.md.
LENGTHS = {"chat": (140, 38, 32), "summarize": (343, 35, 32), "instruct": (204, 291, 258), "short": (12, 8, 8)}


def write_model(folder: Path, shape: str, tokenizer_name: str | None = None) -> Path:
    """With no `tokenizer_name`, its tokenizer reads token N as the word `wN`."""
    if tokenizer_name:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    else:
        words = {f"w{index}": index for index in range(SHAPES[shape]["vocab_size"])}
        backend = Tokenizer(models.WordLevel(words, unk_token="w0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0", pad_token="w0")
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=32768, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def write_pairs(path: Path, count: int, lengths: str, shape: str) -> Path:
    random = np.random.default_rng(0)

    def text(mean: int) -> str:
        length = int(np.clip(random.lognormal(np.log(mean) - 0.18, 0.6), 2, 1000))
        return "".join(f" w{index}" for index in random.integers(1, SHAPES[shape]["vocab_size"], length))

    rows = (dict(zip(("prompt", "chosen", "rejected"), map(text, LENGTHS[lengths]), strict=True)) for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
