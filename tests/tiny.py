"""Tiny real models, tokenizers and data."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = "the a cat dog bird sees likes finds red blue small old house tree river and then why how what is not".split()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large, so that a wrong mask or position changes the result a great deal
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 3,
}


def sentence(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def make_tokenizer(template=CHATML, bos=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<pad>", "<s>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=380,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rng = random.Random(0)
    backend.train_from_iterator([sentence(rng, 5, 9) + "\n\n\nuser assistant" for _ in range(200)], trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def make_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings = {key: value for key, value in (SHAPE | changes).items() if value is not ...}
    config = AutoConfig.for_model(kind, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(folder, kind="llama", tokenizer=None, **changes):
    make_model(kind, **changes).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat_pairs(count, seed=0):
    """Of uneven lengths."""
    rng = random.Random(seed)
    return [
        {
            "prompt": [user(sentence(rng, 2, 30))],
            "chosen": [assistant("blue " + sentence(rng, 0, 20))],
            "rejected": [assistant("red " + sentence(rng, 0, 20))],
        }
        for _ in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
