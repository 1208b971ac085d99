"""Load a causal LM's weights, or only its shape."""

from copy import deepcopy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from largepref.errors import UserError
from largepref.model.architectures import own_attention
from largepref.model.files import ModelFiles

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def load_model(files: ModelFiles, dtype: torch.dtype | str) -> PreTrainedModel:
    config = deepcopy(files.config)
    if getattr(config, "rescale_every", 0):
        config.rescale_every = 0  # outside training mode, RWKV would rewrite its weights
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            files.name,
            config=config,
            dtype=dtype,
            attn_implementation=own_attention(config),
            trust_remote_code=files.trust_remote_code,
            output_loading_info=True,
            use_kernels=False,  # the default downloads hub kernels, chosen for inference, which may lack a backward
        )
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise UserError(
            f"{files.key}: the weights of {files.name} have other shapes than its config.json says"
        ) from error
    require_all_weights(files, report)
    return model


def require_all_weights(files: ModelFiles, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):  # transformers has filled them with random values
        raise UserError(f"{files.key}: {files.name} lacks {len(missing)} of the model's weights, such as {missing[0]}")


def skeleton(files: ModelFiles) -> PreTrainedModel:
    """The modules, with no memory behind their parameters."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            deepcopy(files.config),
            attn_implementation=own_attention(files.config),
            trust_remote_code=files.trust_remote_code,
        )
