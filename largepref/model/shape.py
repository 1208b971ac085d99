"""A model's sizes, with no weights read."""

from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from largepref.config.schema import LoraConfig
from largepref.model.architectures import position_limit
from largepref.model.files import ModelFiles
from largepref.model.layers import layers_of
from largepref.model.load import skeleton
from largepref.model.lora import adapter_size


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    embedding: int  # parameters
    layer: int  # parameters in the largest
    layers: int
    vocabulary: int
    positions: int | None
    # The widths of one token's activations in a layer.
    hidden: int
    attention: int  # of its queries
    keys: int
    inner: int  # of a feed-forward block
    experts: int  # such blocks that it goes through
    norms: int  # of the hidden width, or as wide in all

    def kept_bytes(self, size: int, *, is_fused: bool = False) -> int:
        """At most, for one token in a layer that is not recomputed. Plain norms work in fp32."""
        if is_fused and self.experts == 1:
            return size * (self.norms * self.hidden + 2 * (self.hidden + self.attention + self.keys) + 3 * self.inner)
        feed_forward = self.experts * (5 * self.inner + 3 * self.hidden * (self.experts > 1))
        return (8 + size) * self.norms * self.hidden + size * (4 * (self.attention + self.keys) + feed_forward)


def shape_of(files: ModelFiles, lora: LoraConfig | None = None) -> Shape:
    model, text = skeleton(files), files.config.get_text_config()
    added = adapter_size(model, lora.rank, lora.targets) if lora else 0
    if adapter := files.adapter:
        targets = adapter["target_modules"]
        added = adapter_size(model, adapter["r"], None if isinstance(targets, str) else targets)
    layers = layers_of(model) or [model]
    embedding = model.get_input_embeddings().weight

    def width(*names: str, otherwise: int) -> int:
        return next((size for name in names if isinstance(size := getattr(text, name, None), int)), otherwise)

    hidden, heads = width("hidden_size", otherwise=embedding.shape[1]), width("num_attention_heads", otherwise=1)
    head = width("head_dim", otherwise=hidden // heads)
    return Shape(
        parameters=model.num_parameters() + added,
        trained=added or model.num_parameters(),
        embedding=embedding.numel(),
        layer=max(sum(parameter.numel() for parameter in layer.parameters()) for layer in layers),
        layers=len(layers),
        vocabulary=len(embedding),
        positions=position_limit(files.config),
        hidden=hidden,
        attention=heads * head,
        keys=width("num_key_value_heads", otherwise=heads) * head,
        inner=width("moe_intermediate_size", "intermediate_size", "n_inner", otherwise=4 * hidden),
        experts=width("num_experts_per_tok", otherwise=1),
        norms=sum("Norm" in type(module).__name__ for module in layers[-1].modules()),
    )


def classifier_parameters(files: ModelFiles) -> int:
    trust = {"trust_remote_code": files.trust_remote_code}
    with files.reading("config"), torch.device("meta"):
        config = AutoConfig.from_pretrained(files.name, **trust)
        return AutoModelForSequenceClassification.from_config(config, **trust).num_parameters()
