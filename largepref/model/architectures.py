"""What a model's config says about how it can be run."""

from typing import Any, NamedTuple

from transformers import PreTrainedConfig

# Their tokens mix only through `AttentionInterface`, which is told of any window or soft-cap, and their positions
# come only from `position_ids`. The tests check each against its own forward, with a window of a few tokens.
SHARING = frozenset(
    "cohere cohere2 gemma gemma2 gemma3 gemma3_text glm4 gpt2 gpt_neox granite llama mistral mixtral olmo2 olmo3 olmoe "
    "phi phi3 qwen2 qwen3 qwen3_moe smollm3 starcoder2".split()
)


def _setting(config: PreTrainedConfig, name: str) -> Any:
    return getattr(config.get_text_config(), name, None)


def obstacle_to_sharing(config: PreTrainedConfig) -> str | None:
    """Why the shared layout may be inexact for this model, if it may."""
    if _setting(config, "use_bidirectional_attention") or _setting(config, "is_causal") is False:
        return "its attention is not causal"
    if config.model_type in SHARING:
        return None
    return (
        f"sharing is not known to be exact for {config.model_type} models "
        "(recurrent layers, ALiBi and attention sinks rule it out)"
    )


def own_attention(config: PreTrainedConfig) -> str | None:
    """The implementation for the model's own forward, where transformers' default would drop a soft-cap."""
    return "eager" if _setting(config, "attn_logit_softcapping") else None


def attention_of(config: PreTrainedConfig) -> str:
    """The implementation that a loaded model uses now."""
    return config._attn_implementation


class AttentionDimensions(NamedTuple):
    heads: int
    key_heads: int
    head_dim: int
    window: int | None
    softcap: float | None


def get_attention_dimensions(config: PreTrainedConfig) -> AttentionDimensions:
    heads = _setting(config, "num_attention_heads")
    return AttentionDimensions(
        heads,
        _setting(config, "num_key_value_heads") or heads,
        _setting(config, "head_dim") or _setting(config, "hidden_size") // heads,
        _setting(config, "sliding_window"),
        _setting(config, "attn_logit_softcapping"),
    )


def logit_transform(config: PreTrainedConfig) -> tuple[float, float | None]:
    """The scale and soft-cap that the model applies to its head's output."""
    scale = _setting(config, "logit_scale") or _setting(config, "lm_head_multiplier") or 1.0
    softcap = _setting(config, "final_logit_softcapping") or _setting(config, "logits_soft_cap")
    return scale / (_setting(config, "logits_scaling") or 1.0), softcap


def router_loss_weight(config: PreTrainedConfig) -> float:
    return _setting(config, "router_aux_loss_coef") or 0.0


def position_limit(config: PreTrainedConfig) -> int | None:
    limit = _setting(config, "max_position_embeddings") or _setting(config, "max_seq_len")
    return limit if limit and limit > 0 else None


def rope_switch_length(config: PreTrainedConfig) -> int | None:
    """The length past which the longest sequence of a batch changes the rotary frequencies of all of it (LongRoPE)."""
    rope = _setting(config, "rope_parameters") or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
