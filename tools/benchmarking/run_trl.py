"""TRL's DPOTrainer at its fastest: on a GPU, with Liger's kernels and micro-batches balanced by length."""

from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import DPOConfig, DPOTrainer

from benchmarking.peers import StepRecorder, apply_liger_kernels, serve_request
from benchmarking.protocol import LEARNING_RATE, ON_GPU, Request

ZERO3 = {
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3},
    "gradient_clipping": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}


class PretokenizedTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset


def train(request: Request, data: str, size: int, checkpointing: bool, directory: str, recorder: StepRecorder) -> None:
    steps, is_sharded = request.steps[data], request.world_size > 1
    rows = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        | {"length": len(prompt) + max(len(chosen), len(rejected))}
        for step in steps
        for prompt, chosen, rejected in step
    ]
    config = DPOConfig(
        directory,
        # Unsharded, weights and optimizer state stay in bf16: less exact than fp32 master weights, but the fastest.
        bf16=is_sharded and request.precision == "bf16",
        deepspeed=ZERO3 if is_sharded else None,
        use_cpu=not ON_GPU,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=len(steps[0]) // request.world_size // size,
        gradient_checkpointing=checkpointing,
        train_sampling_strategy="batch_rebalance" if ON_GPU else "sequential",
        pad_to_multiple_of=32 if ON_GPU else None,
        remove_unused_columns=False,
        max_length=None,
        num_train_epochs=2,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )

    def load_model() -> torch.nn.Module:
        dtype = torch.bfloat16 if request.precision == "bf16" else torch.float32
        device = None if is_sharded else config.device
        model = AutoModelForCausalLM.from_pretrained(request.model, dtype=dtype, device_map=device, use_kernels=False)
        apply_liger_kernels(model)
        return model

    trainer = PretokenizedTrainer(
        load_model(),
        ref_model=load_model(),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(request.model),
        callbacks=[recorder],
    )
    trainer.remove_callback(PrinterCallback)
    try:
        trainer.train()
    finally:
        if is_sharded:  # DeepSpeed's hooks would keep both models alive
            trainer.model_wrapped.destroy()
            trainer.ref_model.destroy()
        trainer.accelerator.free_memory()


if __name__ == "__main__":
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each new shape; FlashAttention does not
    serve_request(train)
