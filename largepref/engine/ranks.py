"""The processes of a job, and the few things that they do together outside DeepSpeed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from largepref.errors import RunError, UserError

_PATIENCE = timedelta(days=2)
_OTHER_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
)


class Ranks:
    """Joins the launcher's process group, or makes a group of one. The group lasts as long as the process."""

    def __init__(self, timeout: float) -> None:
        accelerator = get_accelerator()
        _adopt_mpi_or_slurm()
        local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))  # DeepSpeed reads it even for one process
        self.device = torch.device(accelerator.device_name(local_rank))
        if self.device.type == "cpu":
            _share_cores()
        elif local_rank < accelerator.device_count():
            accelerator.set_device(local_rank)
        else:
            raise UserError(f"more ranks were launched than this machine's {accelerator.device_count()} devices")
        if not dist.is_initialized():
            _join_group(accelerator.communication_backend_name(), self.device, timeout)
        # A private switch. Left on, a CPU run compiles a shared-memory op for half a minute and litters /dev/shm.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_backend=accelerator.communication_backend_name())
        # Also private. The copy of the group that DeepSpeed would make for itself would not have our time-out.
        deepspeed.utils.groups._WORLD_GROUP = _group(timedelta(seconds=timeout))
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_first = self.rank == 0
        # For waits that may outlast a step's time-out, such as one rank tokenising or hashing 70B weights.
        self._patient = _group(_PATIENCE)

    def sum(self, values: Tensor) -> Tensor:
        values = values.to(self.device)
        dist.all_reduce(values)
        return values.cpu()

    def max(self, value: float) -> float:
        values = torch.tensor(value, device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.item()

    def any(self, condition: bool) -> bool:
        """Within a step's time-out."""
        return bool(self.max(float(condition)))

    def gather[T](self, value: T, *, patient: bool = True) -> list[T]:
        """Every rank's value, on every rank: however long they take, or else within a step's time-out."""
        values = [value] * self.size
        dist.all_gather_object(values, value, self._patient if patient else None)
        return values

    def interleaved[T](self, mine: list[T]) -> list[T]:
        """All of a list, of which each rank has `[rank::size]`."""
        shares = self.gather(mine)
        return [shares[place % self.size][place // self.size] for place in range(sum(map(len, shares)))]

    def all(self, condition: bool) -> bool:
        return not self.any(not condition)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails with a message on any rank, all ranks fail with it, so that none is left waiting."""
        failure = None
        try:
            yield
        except RunError as error:
            failure = error
        except OSError as error:  # a full disk, above all
            failure = RunError(str(error))
        for rank, other in enumerate(self.gather(failure)):
            if other:
                raise failure or type(other)(f"{other} (on rank {rank})")

    def from_first[T](self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone, and give all ranks its result."""
        with self.failing_together():
            result: list[Any] = [work() if self.is_first else None]
        dist.broadcast_object_list(result, 0, self._patient)
        return result[0]


@contextmanager
def joined(timeout: float) -> Iterator[Ranks]:
    """A LOCAL_RANK left behind would make the caller's other libraries look for a launcher."""
    launched = "LOCAL_RANK" in os.environ
    try:
        yield Ranks(timeout)
    finally:
        if not launched and "WORLD_SIZE" not in os.environ:
            os.environ.pop("LOCAL_RANK", None)


def _join_group(backend: str, device: torch.device, timeout: float) -> None:
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    try:
        dist.init_process_group(
            backend,
            timeout=timedelta(seconds=timeout),
            device_id=None if device.type == "cpu" else device,
            **({} if "WORLD_SIZE" in os.environ else alone),
        )
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        port = os.environ["MASTER_PORT"]
        raise UserError(f"another job has port {port}; give the launcher another, with --master_port") from None


@cache
def _group(timeout: timedelta) -> Any:
    return dist.new_group(timeout=timeout)


def _adopt_mpi_or_slurm() -> None:
    """Under mpirun or srun, each process would otherwise take itself for a whole job."""
    for names in _OTHER_LAUNCHERS:
        if "WORLD_SIZE" not in os.environ and int(os.environ.get(names[0], 1)) > 1:
            if "MASTER_ADDR" not in os.environ:
                raise UserError(f"{names[0]} shows several ranks: set MASTER_ADDR to the first one's machine")
            os.environ.setdefault("MASTER_PORT", "29500")
            for ours, theirs in zip(("WORLD_SIZE", "RANK", "LOCAL_RANK"), names, strict=True):
                os.environ[ours] = os.environ[theirs]


def neighbours() -> int:
    """The ranks on this machine."""
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _share_cores() -> None:
    """Ranks that each start a thread for every core slow each other down many times over."""
    if neighbours() > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, (os.process_cpu_count() or 1) // neighbours()))
