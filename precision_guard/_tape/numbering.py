"""Giving each storage of a pass its number on the tape, and keeping the inputs as they were first read."""

import weakref
from collections.abc import Container
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from precision_guard import _torch_internals as internals
from precision_guard._model.memory import HostMemoryBudget, offloaded
from precision_guard._tape.gathering import ShardedWeights
from precision_guard._tape.tape import Input, Opaque, Tape, Value, View, whole_storage

# Bytes. A smaller copy is made without a look at the host's memory.
_SMALL = 2**20


def has_storage(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_quantized or internals.is_symbolic_zero(tensor))


def address_of(tensor: Tensor) -> int:
    """Identifies a dense tensor's storage for as long as that lives."""
    return id(tensor.untyped_storage())


def _owner(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if has_storage(tensor) else tensor


class Numbering:
    """Numbers the storages of a pass. It holds them weakly, so the pass frees its activations as it always does."""

    def __init__(self, tape: Tape, unchanged: Container[int] | None, sharded: ShardedWeights | None) -> None:
        """`unchanged` has the addresses of the inputs that need no copy. With `None`, only a write calls for one."""
        self._tape = tape
        self._unchanged = unchanged
        self._sharded = sharded
        self._numbers: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._volatile = WeakIdKeyDictionary()
        self._workspaces: set[int] = set()
        self._next = count()
        self._host_memory = HostMemoryBudget()

    def _number_of(self, owner: Any) -> int | None:
        known = self._numbers.get(id(owner))
        return known[1] if known is not None and known[0]() is owner else None

    def number_of(self, tensor: Tensor) -> int | None:
        return self._number_of(_owner(tensor))

    def _add(self, owner: Any) -> int:
        number = next(self._next)
        self._numbers[id(owner)] = weakref.ref(owner), number
        return number

    def _value(self, tensor: Tensor, owner: Any, number: int) -> Value:
        if owner is tensor or number in self._workspaces:
            return Opaque(number)
        dtype = tensor.dtype
        is_conjugate = dtype.is_complex and tensor.is_conj()
        return View(number, dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()), is_conjugate)

    def of_operand(self, tensor: Tensor) -> Value:
        owner, base = _owner(tensor), internals.view_base(tensor)
        weight = tensor if base is None else base
        if internals.is_partitioned(weight) and self.is_result(tensor):  # ZeRO-3 has just put it together.
            self.before_unrecorded_write(tensor)
        if (number := self._number_of(owner)) is None:
            number = self._add(owner)
            self._tape.inputs[number] = found = Input(tensor.detach(), tensor.device, id(owner))
            if self._sharded is not None and isinstance(weight, nn.Parameter) and owner is not tensor:
                found.gather = self._sharded.source_of(weight)
            if found.gather is not None:
                found.values = whole_storage(found.values).to("meta")
                found.is_copy = True
            elif owner in self._volatile or (self._unchanged is not None and id(owner) not in self._unchanged):
                self._copy(found)
        if number in self._tape.inputs and isinstance(weight, nn.Parameter):
            self._tape.inputs[number].weight = "trained" if weight.requires_grad else "frozen"
        return self._value(tensor, owner, number)

    def of_result(self, tensor: Tensor, *, is_workspace: bool = False) -> Value | None:
        """`None` where it lies on a storage that the tape knows."""
        owner = _owner(tensor)
        if self._number_of(owner) is not None:
            return None
        number = self._add(owner)
        if is_workspace:
            self._workspaces.add(number)
        return self._value(tensor, owner, number)

    def is_result(self, tensor: Tensor) -> bool:
        number = self.number_of(tensor)
        return number is not None and number not in self._tape.inputs

    def has_just_arrived(self, tensor: Tensor) -> bool:
        """Returns whether it is no weight, was written off the tape, as by a collective, and has not been read."""
        is_unread = _owner(tensor) in self._volatile and self.number_of(tensor) is None
        return is_unread and not isinstance(tensor, nn.Parameter)

    def of_constant(self, tensor: Tensor) -> Value:
        """A copy, which a replay takes as it is."""
        copy = offloaded(tensor)
        number = next(self._next)
        self._tape.inputs[number] = Input(copy, tensor.device, None, is_copy=True)
        return self._value(copy, None, number)

    def before_write(self, number: int) -> None:
        if (found := self._tape.inputs.get(number)) is not None and not found.is_copy:
            self._copy(found)

    def before_unrecorded_write(self, tensor: Tensor) -> None:
        """Makes a tensor another input from now on.

        That is copied when it is read, since FSDP frees such memory unseen.
        """
        self.forget_storage(tensor)
        self._volatile[_owner(tensor)] = True

    def forget_storage(self, tensor: Tensor) -> None:
        owner = _owner(tensor)
        if (number := self._number_of(owner)) is not None:
            self.before_write(number)
            del self._numbers[id(owner)]

    def _copy(self, found: Input) -> None:
        values = whole_storage(found.values) if has_storage(found.values) else found.values
        is_large = has_storage(values) and values.nbytes > _SMALL
        if is_large and not self._host_memory.take(values.nbytes, is_pinned=values.is_cuda):
            raise MemoryError("the host has no room for a copy of what the step overwrites")
        found.values = offloaded(values)
        found.is_copy = True
