"""ms-swift's DPO at its fastest: on a GPU, padding-free with Liger's kernels. It needs an environment of its own.

torch's own FlashAttention stands in for the flash-attn package, which has to be compiled.
"""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig
from transformers.utils import cached_file

from benchmarking.peers import StepRecorder, apply_liger_kernels, serve_request
from benchmarking.protocol import LEARNING_RATE, ON_GPU, Request

vars(torch.jit)["script"] = lambda function: function  # ms-swift calls it on import, and torch no longer has it
from swift import RLHFArguments  # noqa: E402
from swift.pipelines.train.rlhf import SwiftRLHF  # noqa: E402
from swift.rlhf_trainers import DPOTrainer  # noqa: E402
from swift.template import Template  # noqa: E402

IGNORED_LABEL = -100


@lru_cache(1)  # tensors hash by identity, so this runs once for each forward pass
def find_sequence_bounds(position_ids: Tensor) -> tuple[Tensor, int]:
    positions = position_ids.flatten()
    bounds = torch.nn.functional.pad((positions == 0).nonzero().flatten(), (0, 1), value=len(positions)).int()
    return bounds, int(bounds.diff().max())


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    bounds, length = find_sequence_bounds(options["position_ids"])
    output: Any = varlen_attn(
        query,
        key,
        value,
        bounds,
        bounds,
        length,
        length,
        scale=options["scaling"],
        window_size=(-1, 0),
        enable_gqa=True,
    )
    return output[None], None


def train(request: Request, data: str, size: int, checkpointing: bool, directory: str, recorder: StepRecorder) -> None:
    steps = request.steps[data]
    pairs = 2 * [pair for step in steps for pair in step]  # not two epochs, as each would restart the data loader
    with Path(directory, "pairs.jsonl").open("w") as file:
        for index in range(len(pairs)):
            messages = [{"role": "user", "content": str(index)}, {"role": "assistant", "content": "chosen"}]
            print(json.dumps({"messages": messages, "rejected_response": "rejected"}), file=file)

    def look_up_tokens(template: Any, inputs: Any) -> dict[str, list[int]]:
        """So that every trainer computes the same tokens."""
        prompt, *responses = pairs[int(inputs.chosen.messages[0]["content"])]
        encoded = {}
        for side, response in zip(("chosen", "rejected"), responses, strict=True):
            encoded[f"{side}_input_ids"] = prompt + response
            encoded[f"{side}_labels"] = [IGNORED_LABEL] * len(prompt) + response
            encoded[f"{side}_length"] = [len(prompt) + len(response)]
        return encoded

    def run_trainer(pipeline: Any, trainer: DPOTrainer) -> None:
        trainer.add_callback(recorder)
        for model in (trainer.model, trainer.ref_model):
            model.set_attn_implementation("torch_varlen" if ON_GPU else "sdpa")
            apply_liger_kernels(model)
        trainer.train()

    arguments = RLHFArguments(
        rlhf_type="dpo",
        model=str(Path(cached_file(request.model, "config.json")).parent),
        model_type=AutoConfig.from_pretrained(request.model).model_type,
        template="chatml",
        tuner_type="full",
        use_hf=True,
        check_model=False,
        use_cpu=not ON_GPU,
        dataset=[f"{directory}/pairs.jsonl"],
        split_dataset_ratio=0,
        dataset_shuffle=False,
        train_dataloader_shuffle=False,
        strict=True,
        load_from_cache_file=False,
        torch_dtype="bfloat16" if request.precision == "bf16" else "float32",
        bf16=request.precision == "bf16",
        fp16=False,
        attn_impl="sdpa",
        padding_free=ON_GPU,
        gradient_checkpointing=checkpointing,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=len(steps[0]) // size,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        adam_beta2=0.999,
        beta=0.1,
        optim="adamw_torch_fused",
        dataloader_num_workers=0,
        save_strategy="no",
        eval_strategy="no",
        logging_steps=1,
        report_to=["none"],
        output_dir=f"{directory}/output",
    )
    with patch.object(Template, "_rlhf_encode", look_up_tokens), patch.object(SwiftRLHF, "train", run_trainer):
        SwiftRLHF(arguments).main()


if __name__ == "__main__":
    AttentionInterface.register("torch_varlen", attend)
    with patch.object(RLHFArguments, "_check_padding_free"):  # it asks for the flash-attn package
        serve_request(train)
