"""The memory of the host and of the device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_guard._numerics.trees import is_dense
from precision_guard._torch_internals import view_base

# For each version of control groups: its controller, the file of its limit, and what counts that cannot be dropped.
_VERSIONS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
# The rest is for fragments, and for a longer batch.
_SHARE_OF_ROOM = 0.75
# Elements. A smaller tensor is not worth a transfer.
_SMALL = 1024
# Bytes that are moved between two looks at the host's memory, and the share of its free memory that a pass leaves.
_BETWEEN_LOOKS, _LEFT_FREE = 2**26, 0.25


# How much memory is left. Linux does not refuse a process that takes more than the host has: it kills it.


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _left_in_groups(root: Path) -> Iterator[int]:
    """Containers and schedulers set their limits so, on the process's own group or on one above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        (limit, used) = _VERSIONS[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # It is not mounted, or has no limit.
                counts = _numbers(folder / "memory.stat")
                yield int((folder / limit).read_text()) - sum(counts.get(key, 0) for key in used)


def free_bytes(root: Path = Path("/")) -> float:
    """Infinite on a system that does not tell."""
    free = math.inf
    with suppress(OSError, LookupError, ValueError):
        free = 1024 * _numbers(root / "proc/meminfo")["MemAvailable:"]
        free = min([free, *_left_in_groups(root)])
    return free


def has_room_for(count: int, device: torch.device) -> bool:
    """Whether that many bytes can be held for good, beside the largest step so far. Other devices must be tried."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
        return count <= _SHARE_OF_ROOM * (torch.cuda.mem_get_info(device)[0] + unused)
    return device.type != "cpu" or count <= _SHARE_OF_ROOM * free_bytes()


def get_spare_bytes(device: torch.device, expected_bytes: int = 0) -> int:
    """Returns what a check between two passes may keep on an accelerator, which is half of its unallocated memory.

    A device that does not report its memory is tried with twice the `expected_bytes`.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        limit = torch.cuda.get_per_process_memory_fraction(device.index) * total
        usable = min(free + torch.cuda.memory_reserved(device), limit)
        return max(0, int(usable - torch.cuda.memory_allocated(device))) // 2
    try:
        torch.empty(2 * expected_bytes, dtype=torch.uint8, device=device)
    except RuntimeError:  # Not every backend raises `OutOfMemoryError`.
        return 0
    return expected_bytes


# Keeping on the host what the guard holds, where a device's memory is nearly full already.


class _Moved(NamedTuple):
    """A saved tensor's values, and where and how it was laid out."""

    values: Tensor
    device: torch.device
    strides: tuple[int, ...]


def is_worth_moving(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_cpu and is_dense(tensor) and tensor.numel() > _SMALL


def offloaded(tensor: Tensor) -> Tensor:
    """A copy that costs CUDA no sync. Read it only through `.to(device)`, which waits for it."""
    if not is_worth_moving(tensor):
        return tensor.clone()
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


class HostMemoryBudget:
    """Other ranks fill the same memory at the same time, so it is read again as the pass goes on."""

    def __init__(self) -> None:
        self._reserve: float | None = None
        self._granted = 0

    def take(self, size: int, *, is_pinned: bool = False) -> bool:
        """`offloaded` pins a copy of a CUDA tensor, and torch rounds a pinned block up to a power of two."""
        size = 1 << (size - 1).bit_length() if is_pinned else size
        if size > self._granted:
            free = free_bytes()
            self._reserve = _LEFT_FREE * free if self._reserve is None else self._reserve
            if free - size - _BETWEEN_LOOKS < self._reserve:
                return False
            self._granted = size + _BETWEEN_LOOKS
        self._granted -= size
        return True


def saved_on_the_host(
    device: torch.device, weights: Sequence[Tensor], resident_bytes: int = 0
) -> AbstractContextManager[Any]:
    """Offloads what an extra pass saves for its backward pass, beyond the first `resident_bytes`.

    What the host has no room for stays on the device, where running out of memory ends only the pass.
    """
    if device.type == "cpu":
        return nullcontext()
    resident = set(map(id, weights))
    room = HostMemoryBudget()

    def pack(tensor: Tensor) -> Tensor | _Moved:
        nonlocal resident_bytes
        stays = not is_worth_moving(tensor) or id(view_base(tensor)) in resident or 0 in tensor.stride()
        resident_bytes -= 0 if stays else tensor.nbytes
        if stays or resident_bytes >= 0 or not room.take(tensor.nbytes):
            return tensor.detach()
        return _Moved(tensor.detach().to("cpu"), tensor.device, tensor.stride())

    def unpack(packed: Tensor | _Moved) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        values, home, strides = packed
        # The copy has closed any gaps, and a kernel may need them: attention's backward pass wants its padded mask.
        return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=home).copy_(values)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
