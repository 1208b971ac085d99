"""How much memory a rank has used, and has left."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from largepref.engine.ranks import neighbours

_CGROUP = Path("/sys/fs/cgroup")


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    # Not getrusage, whose peak includes that of the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def whole_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else _get_host_bytes()[1] // neighbours()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return _get_host_bytes()[0] // neighbours()


def _get_host_bytes() -> tuple[int, int]:
    """Free and total, within a container's limit."""
    host = psutil.virtual_memory()
    limit_file = _CGROUP / "memory.max"
    if not limit_file.exists() or not (limit := limit_file.read_text().strip()).isdecimal():
        return host.available, host.total
    usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    unreclaimable = int(usage["anon"]) + int(usage["shmem"])
    return min(host.available, int(limit) - unreclaimable), min(host.total, int(limit))


class MemoryMeter:
    """Measures the tensors that one block of code allocates on a device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.peak_bytes = 0  # over what is still allocated when the block ends
        self.watched_bytes = 0  # the most that a call of a watched function has left allocated
        self._counter = _AllocationCounter()

    @contextmanager
    def measure(self) -> Iterator[None]:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            yield
            self.peak_bytes = torch.cuda.max_memory_allocated(self.device) - self._get_allocated_bytes()
            torch.cuda.reset_peak_memory_stats(self.device)  # so that the logged peak is training's own
            return
        # Compiled code allocates where no dispatch mode sees it, and needs no more than eager code does.
        with torch.compiler.set_stance("force_eager"), self._counter:
            yield
        self.peak_bytes = self._counter.peak_bytes - self._get_allocated_bytes()

    def watch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            start_bytes = self._get_allocated_bytes()
            try:
                return function(*args, **kwargs)
            finally:  # activation checkpointing ends a recomputation with an exception
                self.watched_bytes = max(self.watched_bytes, self._get_allocated_bytes() - start_bytes)

        return watched

    def _get_allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else self._counter.live_bytes


class _AllocationCounter(TorchDispatchMode):
    """torch's CPU allocator has no statistics, and resident memory hides the blocks that malloc reuses."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_storages = _get_storages((args, kwargs))
        for address, storage in _get_storages(result).items():
            if address not in input_storages:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, byte_count: int) -> None:
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _get_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (leaf.untyped_storage() for leaf in torch.utils._pytree.tree_leaves(values) if torch.is_tensor(leaf))
    return {storage.data_ptr(): storage for storage in storages}
