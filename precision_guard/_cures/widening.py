"""Swapping a module's 16-bit weights for wider copies, for as long as any thread is inside it."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torchmetrics import Metric

from precision_guard import _torch_internals as internals

NARROWER: dict[torch.dtype, tuple[torch.dtype, ...]] = {
    torch.float32: (torch.float16, torch.bfloat16),
    torch.bfloat16: (torch.float16,),
}
_LAZY = (UninitializedParameter, UninitializedBuffer)  # Dynamo cannot trace `is_lazy`.
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Slot(NamedTuple):
    """Where a module keeps a tensor."""

    owner: nn.Module
    store: str
    key: str


def _with_containers(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield child


def _slots_in(owner: nn.Module) -> list[Slot]:
    if isinstance(owner, Metric):
        return []
    return [
        Slot(owner, store, key)
        for store in (internals.PARAMETERS, internals.BUFFERS, "__dict__")
        for key, value in getattr(owner, store).items()
        if isinstance(value, Tensor) and value.is_floating_point()
    ]


def _is_partitioned(slot: Slot) -> bool:
    store = getattr(slot.owner, slot.store)
    return isinstance(store, dict) and internals.is_partitioned(dict.__getitem__(store, slot.key))


class SlotFinder:
    """Looks into each module once, however many of the modules around it are promoted."""

    def __init__(self) -> None:
        self._found: dict[int, list[Slot]] = {}

    def __call__(self, module: nn.Module, *, own: bool) -> list[Slot]:
        """`own` leaves out those of its children."""
        slots, own_ids = [], set(map(id, _with_containers(module)))
        for owner in _with_containers(module) if own else module.modules():
            if id(owner) not in self._found:
                self._found[id(owner)] = _slots_in(owner)
            # ZeRO-3 looks for its weights just before their own module runs, whose stand-in widens them then.
            is_own = id(owner) in own_ids
            slots += [slot for slot in self._found[id(owner)] if is_own or not _is_partitioned(slot)]
        return slots


@dataclass
class Swap:
    slot: Slot
    original: Tensor
    wide: Tensor
    users: int = 1
    current: Any = None
    """What the slot held when the swap ended."""


_swaps: dict[tuple[int, str, torch.dtype], Swap] = {}
_lock = threading.RLock()


def _held(slot: Slot) -> Any:
    store = getattr(slot.owner, slot.store)
    return store[slot.key] if slot.key in store else None  # A ScriptModule's store has no `get`.


def _put(slot: Slot, tensor: Tensor) -> None:
    getattr(slot.owner, slot.store)[slot.key] = tensor


def _open(slot: Slot, dtype: torch.dtype, earlier: dict[Tensor, Tensor]) -> Swap | None:
    original = _held(slot)
    # FSDP gathers a sharded weight just before its module runs, and that module's stand-in widens it then.
    if not isinstance(original, Tensor) or original.dtype not in NARROWER[dtype] or internals.is_sharded(original):
        return None
    if isinstance(original, _LAZY):  # Likewise a lazy one, which has no values before then.
        return None
    if original not in earlier:  # Tied weights share one copy.
        earlier[original] = original.to(dtype)
    _put(slot, earlier[original])
    return Swap(slot, original, earlier[original])


def _close(swap: Swap) -> None:
    swap.current = _held(swap.slot)
    if isinstance(swap.current, Tensor) and swap.current.dtype is swap.wide.dtype:
        _put(swap.slot, swap.original)


def widen(slots: list[Slot], dtype: torch.dtype) -> list[Swap]:
    """Gradients reach the originals. Hand the result to `swap_back`."""
    copies: dict[Tensor, Tensor] = {}
    if torch.compiler.is_compiling():  # The swap is traced, and does not happen when the graph runs.
        opened = [_open(slot, dtype, copies) for slot in slots]
        return [swap for swap in opened if swap is not None]
    swaps: list[Swap] = []
    # With a graph, since a thread that needs gradients may come to share a copy.
    with _lock, torch.inference_mode(False), torch.enable_grad():
        try:
            for slot in slots:
                key = (id(slot.owner), slot.key, dtype)
                if (swap := _swaps.get(key)) is not None and _held(slot) is swap.wide:
                    swap.users += 1
                elif (swap := _open(slot, dtype, copies)) is not None:
                    _swaps[key] = swap
                if swap is not None:
                    swaps.append(swap)
        except BaseException:
            swap_back(swaps)
            raise
    return swaps


def swap_back(swaps: list[Swap]) -> list[Swap]:
    """Puts the originals back, and returns the swaps for `write_back`.

    It allocates nothing, in case memory has run out.
    """
    if torch.compiler.is_compiling():
        for swap in swaps:
            _close(swap)
        return swaps
    with _lock:
        ended = []
        for swap in swaps:
            swap.users -= 1
            if not swap.users:
                _swaps.pop((id(swap.slot.owner), swap.slot.key, swap.wide.dtype), None)
                _close(swap)
                ended.append(swap)
        for owner in {swap.slot.owner for swap in ended if isinstance(swap.slot.owner, nn.RNNBase)}:
            internals.reread_weights(owner)  # It would keep the copies, and their graph, until its next call.
    return ended


def write_back(swaps: list[Swap], *, writes_weights: bool) -> None:
    """Copies what a call wrote to the originals. Without `writes_weights`, it copies only buffers."""
    for swap in swaps:
        original, wide, current = swap.original, swap.wide, swap.current
        if current is not wide:
            if isinstance(current, Tensor) and current.dtype is wide.dtype:
                _put(swap.slot, current.to(original.dtype))
        elif _may_have_changed(swap, writes_weights):
            # Only what changed, since a trip through bf16 rounds an fp16 value.
            is_same = wide == original.to(wide.dtype)
            # `torch.export` would take `.data` for a new constant.
            target = original.detach() if is_exporting() else original.data
            target.copy_(torch.where(is_same, original, wide.detach().to(original.dtype)))


def is_exporting() -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_compiling()
    return torch.compiler.is_exporting()


def _may_have_changed(swap: Swap, writes_weights: bool) -> bool:
    if is_exporting() and not _is_written_in_export(swap):
        return False
    is_expanded = 0 in swap.original.stride()
    return not (swap.original.requires_grad or is_expanded) and (writes_weights or swap.slot.store == internals.BUFFERS)


def _is_written_in_export(swap: Swap) -> bool:
    """An exported graph that writes to its weights is slow, and other runtimes refuse it."""
    if swap.slot.store == internals.PARAMETERS:
        return False
    if swap.slot.key in _RUNNING_STATISTICS:  # Their kernels write without counting a version.
        return swap.slot.owner.training
    return torch.compiler.is_dynamo_compiling() or internals.version(swap.wide) > 0
