"""DeepSpeed's ZeRO-3 optimizer, with fewer copies of the gradients. It overrides private methods."""

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor

# Norms are summed in fp32 within a row of this size, and in fp64 over the rows.
_NORM_ROW_SIZE = 4096


class Zero3Optimizer(DeepSpeedZeroOptimizer_Stage3):
    def _DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads(
        self, parameters: list[Tensor], communication_dtype: torch.dtype
    ) -> list[Tensor]:
        """This rank's shard of each mean gradient. DeepSpeed's casts, interleaves and divides in three passes."""
        grads = [parameter.grad.reshape(-1) for parameter in parameters if parameter.grad is not None]
        world_size = dist.get_world_size(self.dp_process_group)
        if world_size == 1:
            return grads  # they are cast as they are added to the fp32 sums
        if grads[0].is_cuda:  # DeepSpeed frees a gradient without this where the rank's shard is only padding
            for grad in grads:
                grad.record_stream(torch.cuda.current_stream())
        if len({grad.dtype for grad in grads}) > 1:  # some models keep a few parameters in fp32
            grads = [grad.to(communication_dtype) for grad in grads]
        shard_sizes = [-(-len(grad) // world_size) for grad in grads]
        interleaved = grads[0].new_empty(world_size, sum(shard_sizes), dtype=communication_dtype)
        torch._chunk_cat(grads, 0, world_size, out=interleaved)
        shards = interleaved[dist.get_rank(self.dp_process_group)]
        dist.reduce_scatter_single(shards, interleaved.view(-1), group=self.dp_process_group)
        return list(shards.div_(world_size).split(shard_sizes))

    def _get_norm_groups(self) -> list[Tensor]:
        """One pass and one collective. DeepSpeed's copies every gradient to fp64."""
        if self.offload_optimizer:
            return super()._get_norm_groups()
        grads = self.grad_partitions_flat_buffer
        row_count, remainder = divmod(len(grads), _NORM_ROW_SIZE)
        rows, last_row = grads.split([len(grads) - remainder, remainder])
        norms = torch.cat([rows.view(row_count, _NORM_ROW_SIZE).norm(dim=1), last_row.norm()[None]])
        squared_norm = norms.double().square().sum()
        dist.all_reduce(squared_norm, group=self.dp_process_group)
        return [squared_norm.sqrt()]

    def _prepare_fp32_grad_for_sub_group(self, sub_group_id: int) -> None:
        """A view, where DeepSpeed's makes a copy: a sub-group's gradients are adjacent in one fp32 buffer."""
        weights = self.fp32_partitioned_groups_flat[sub_group_id]
        weights.grad = self.averaged_gradients[sub_group_id][0].as_strided(weights.shape, (1,))
