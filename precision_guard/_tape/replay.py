"""Computing a tape's operations again, each as it was recorded or in fp32.

Rounding belongs to the operation that makes a 16-bit value. So one that stays in 16 bits takes its operands as they
come, and rounds its result. A product rounds its operands too, as it does on the hardware. What cannot be widened runs
as it was recorded: a random draw, a sparse tensor, a higher-order operator, or a kernel that is tied to its type.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._model.arithmetic import default_dtype
from precision_guard._model.hooks import unrecorded
from precision_guard._model.memory import HostMemoryBudget, get_spare_bytes, is_worth_moving, offloaded
from precision_guard._numerics.formats import LOW_DTYPES, widened
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.plain_kernels import PLAIN
from precision_guard._tape.recording import leaves_in
from precision_guard._tape.tape import Input, Opaque, Operation, Output, Tape, Value, View, whole_storage, with_type

Change = Callable[[Tensor], Tensor]
"""Gets an input's storage as a vector, and returns another one in its place. That may be fp32 for 16 bits."""
# The share of the real pass's live activations that a replay keeps even on a full device. One operation's tensors come
# on top.
_RESIDENT = 0.25


# The memory of one replay.
#
# A storage is held in its recorded type until an operation in fp32 writes to it. The replay knows when each is next
# used, so it frees one after its last use. fp32 activations take twice the room of the real ones. On an accelerator
# that lacks it, those that are needed last wait on the host.


def _size(value: Value | None) -> int:
    return value.end * value.dtype.itemsize if isinstance(value, View) else 0


class Lifetimes:
    """When the entries of a tape use each storage."""

    def __init__(self, entries: Sequence[Operation | Output]) -> None:
        self.entries = entries
        self.next_uses: list[dict[int, int | None]] = []
        """For each entry, the storages that it touches, with the position of the next entry that does."""
        later: dict[int, int] = {}
        for position in reversed(range(len(entries))):
            entry = entries[position]
            values = entry.operands if isinstance(entry, Output) else (*entry.operands, *entry.results)
            uses = {value.storage: later.get(value.storage) for value in values if value is not None}
            self.next_uses.append(uses)
            later.update(dict.fromkeys(uses, position))
        self.next_uses.reverse()

    def peak(self) -> int:
        """The most bytes that the results of operations hold at once, in their recorded types."""
        sizes: dict[int, int] = defaultdict(int)
        now = most = 0
        for entry, uses in zip(self.entries, self.next_uses, strict=True):
            for value in filter(None, entry.results) if isinstance(entry, Operation) else ():
                sizes[value.storage] = _size(value)
                now += sizes[value.storage]
            most = max(most, now)
            now -= sum(sizes[number] for number, position in uses.items() if position is None)
        return most


def _window(base: Tensor, view: View, offset: int) -> Tensor:
    tensor = base.as_strided(view.size, view.stride, offset)
    return tensor if tensor.is_conj() is view.is_conjugate else tensor.conj()


def _type_for(view: View, wide: bool) -> torch.dtype:
    return torch.float32 if wide and view.dtype in LOW_DTYPES else view.dtype


def _values_of(found: Input) -> Tensor:
    if found.gather is None:
        return found.values.to(found.device, non_blocking=True)
    values = found.gather()
    return torch.nn.functional.pad(values, (0, len(found.values) - len(values)))


def _get_resident_limit(tape: Tape, lifetimes: Lifetimes) -> float | None:
    """Returns the bytes that a replay may keep on its accelerator, or `None` if it has none."""
    inputs = [found for found in tape.inputs.values() if found.device.type != "cpu"]
    if not inputs:
        return None
    peak = lifetimes.peak()
    fp32_bytes = 2 * peak + sum(4 * found.values.numel() for found in inputs if has_storage(found.values))
    return max(_RESIDENT * peak, get_spare_bytes(inputs[0].device, fp32_bytes))


class Storages:
    def __init__(self, tape: Tape, lifetimes: Lifetimes, changes: Mapping[int, Change]) -> None:
        self._inputs = tape.inputs
        self._lifetimes = lifetimes
        self._changes = changes
        self._held: dict[int, Tensor] = {}
        """Some tensor on each storage."""
        self._results: dict[int, tuple[View, Tensor]] = {}
        """Those that are still held as an operation gave them, which is how most are read."""
        self._borrowed: set[int] = set()
        """Those that are the real ones, or the tape's own copies."""
        self._widened: dict[int, torch.dtype] = {}
        """The recorded types of those that are held in fp32."""
        self._offloaded: dict[int, torch.device] = {}
        self._resident: dict[int, tuple[int, int]] = {}
        """The size and the next use of those that could be offloaded."""
        self._queue: list[tuple[int, int]] = []
        self._resident_bytes = 0
        self._host_memory = HostMemoryBudget()
        self._budget = _get_resident_limit(tape, lifetimes)

    def _fetch(self, value: Value) -> Tensor:
        number = value.storage
        if number not in self._held:
            found = self._inputs[number]
            self._held[number] = _values_of(found)
            if self._held[number] is found.values:
                self._borrowed.add(number)
            if number in self._changes:
                self.replace(number, self._changes[number](whole_storage(self._held[number])), found.values.dtype)
        elif number in self._offloaded:
            self._held[number] = self._held[number].to(self._offloaded.pop(number), non_blocking=True)
        base = self._held[number]
        if isinstance(value, View) and self._widened.get(number, base.dtype) is not value.dtype:
            # The same bits are read as another type.
            self._results.pop(number, None)
            flat = whole_storage(base).to(self._widened.pop(number, base.dtype))
            usable = flat.nbytes // value.dtype.itemsize * value.dtype.itemsize
            base = self._held[number] = flat.view(torch.uint8)[:usable].view(value.dtype)
        return base

    def replace(self, number: int, tensor: Tensor, recorded: torch.dtype) -> None:
        self._held[number] = tensor
        self._results.pop(number, None)
        self._borrowed.discard(number)
        if tensor.dtype is recorded:
            self._widened.pop(number, None)
        else:
            self._widened[number] = recorded

    def is_widened(self, value: Value) -> bool:
        if value.storage in self._changes:
            self._fetch(value)
        return value.storage in self._widened

    def read(self, value: Value, *, wide: bool | None = None) -> Tensor:
        """A 16-bit value in fp32, in its recorded type, or as it is held. A converted one is a copy."""
        made, tensor = self._results.get(value.storage, (None, None))
        if made == value and tensor is not None and (wide is None or tensor.dtype is _type_for(made, wide)):
            return tensor
        base = self._fetch(value)
        if isinstance(value, Opaque):
            return base
        dtype = base.dtype if wide is None or value.dtype not in LOW_DTYPES else _type_for(value, wide)
        tensor = _window(base, value, value.offset)
        return tensor if dtype is base.dtype else with_type(tensor, dtype)

    def is_real(self, value: Value) -> bool:
        self._fetch(value)
        return value.storage in self._borrowed

    def prepare_write(self, value: Value, *, wide: bool) -> None:
        """Makes its storage the replay's own, and long and wide enough."""
        base, number = self._fetch(value), value.storage
        if isinstance(value, Opaque):
            if number in self._borrowed:
                self.replace(number, base.clone(), base.dtype)
            return
        flat = whole_storage(base)
        dtype = torch.float32 if wide and value.dtype in LOW_DTYPES else base.dtype
        if len(flat) < value.end:
            self.replace(number, torch.cat([flat, flat.new_zeros(value.end - len(flat))]).to(dtype), value.dtype)
        elif number in self._borrowed or dtype is not base.dtype:
            self.replace(number, flat.to(dtype, copy=True), value.dtype)

    def add_result(self, value: Value, tensor: Tensor, *, is_shared: bool) -> None:
        """`is_shared` says that it may lie on the storage of an operand."""
        if isinstance(value, Opaque):
            self._held[value.storage] = tensor.clone() if is_shared else tensor
            return
        if tensor.shape != value.size:
            raise RuntimeError(f"a replayed operation gave the shape {tuple(tensor.shape)}, not {tuple(value.size)}")
        is_wide = tensor.dtype is torch.float32 and value.dtype in LOW_DTYPES
        dtype = torch.float32 if is_wide else value.dtype
        is_in_place = tensor.stride() == value.stride and tensor.storage_offset() == value.offset
        if tensor.dtype is dtype and is_in_place and not is_shared:
            self.replace(value.storage, tensor, value.dtype)
            if not dtype.is_complex:  # It may be a lazy conjugate.
                self._results[value.storage] = (value, tensor)
            return
        flat = torch.zeros(value.end, dtype=dtype, device=tensor.device)
        # A dimension without a stride has one element to write.
        first = tuple(slice(None if step else 1) for step in value.stride)
        _window(flat, value, value.offset)[first].copy_(tensor[first])
        self.replace(value.storage, flat, value.dtype)

    def end_entry(self, position: int) -> None:
        for number, next_use in self._lifetimes.next_uses[position].items():
            if self._budget is not None:
                self._resident_bytes -= self._resident.pop(number, (0, 0))[0]
            if next_use is None:
                self._held.pop(number, None)
                self._results.pop(number, None)
            elif self._budget is not None and number not in self._borrowed:
                self._note_resident(number, next_use)
        while self._budget is not None and self._resident_bytes > self._budget and self._queue:
            key, number = heapq.heappop(self._queue)
            if number in self._resident and self._resident[number][1] == -key > position + 1:
                self._offload(number)

    def _note_resident(self, number: int, next_use: int) -> None:
        if (tensor := self._held.get(number)) is not None and has_storage(tensor) and is_worth_moving(tensor):
            self._resident[number] = tensor.untyped_storage().nbytes(), next_use
            self._resident_bytes += self._resident[number][0]
            heapq.heappush(self._queue, (-next_use, number))

    def _offload(self, number: int) -> None:
        """Moves a storage to the host. Without room there it stays, and running out of memory ends only the replay."""
        size, _ = self._resident.pop(number)
        self._resident_bytes -= size
        if self._host_memory.take(size, is_pinned=self._held[number].is_cuda):
            self._results.pop(number, None)
            self._offloaded[number] = self._held[number].device
            self._held[number] = offloaded(whole_storage(self._held[number]))


# Computing a tape's operations again, each as it was recorded or in fp32.


Widens = Callable[[Operation], bool]
RoundResult = Callable[[Operation, Tensor], Tensor]
_DEFAULTS = (*LOW_DTYPES, torch.float32, torch.float64)
_lifetimes: WeakKeyDictionary[Tape, Lifetimes] = WeakKeyDictionary()


class Watch(Protocol):
    """Sees all that a replay does."""

    def run(self, operation: Operation, tensors: Mapping[Value, Tensor], compute: Callable[[], Any]) -> Any:
        """Calls `compute`, which runs the operation on these operands, and returns its result."""

    def read(self, output: Output, tensor: Tensor) -> None: ...

    def forget(self, storage: int) -> None:
        """Is called after a storage's last use."""


def nothing(_: Operation) -> bool:
    return False


def everything(_: Operation) -> bool:
    return True


def replay(
    tape: Tape,
    on_output: Callable[[Hashable, Tensor], None],
    widens: Widens = nothing,
    *,
    changes: Mapping[int, Change] | None = None,
    watch: Watch | None = None,
    rounding: RoundResult | None = None,
) -> None:
    """Replays a tape. That runs none of the user's code but custom operators, and writes to none of the user's tensors.

    Args:
        tape: Of a pass that has ended.
        on_output: Gets each output's label and value. It must copy what it keeps.
        widens: Says which operations run in fp32.
        changes: Other values for some inputs, by their numbers.
        watch: Runs each operation, those that lead to no output too.
        rounding: Gets each 16-bit result that was computed in fp32, and rounds it in another way.
    """
    if tape.failure is not None:
        raise tape.failure
    if tape not in _lifetimes:
        _lifetimes[tape] = Lifetimes(tape.needed)
    lifetimes = _lifetimes[tape] if watch is None else Lifetimes(tape.entries)
    storages = Storages(tape, lifetimes, changes or {})
    operations = _Operations(storages, watch, rounding)
    # No operand asks for a gradient. But an RNN keeps what its backward pass needs only while gradients are on.
    with unrecorded, internals.without_function_modes(), internals.without_autocast(), torch.enable_grad():
        for position, entry in enumerate(lifetimes.entries):
            if isinstance(entry, Output):
                on_output(entry.label, storages.read(entry.value))
                if watch is not None:
                    watch.read(entry, storages.read(entry.value))
            else:
                operations.run(entry, widens)
            storages.end_entry(position)
            for number, next_use in lifetimes.next_uses[position].items() if watch is not None else ():
                if watch is not None and next_use is None:
                    watch.forget(number)


def _identity(tensor: Tensor) -> int:
    return address_of(tensor) if has_storage(tensor) else id(tensor)


def _with_values(argument: Any, tensors: Mapping[Value, Tensor], wide: bool) -> Any:
    kind = type(argument)
    if kind is View or kind is Opaque:
        return tensors[argument]
    if kind is list or kind is tuple:
        return kind([_with_values(item, tensors, wide) for item in argument])
    return widened(argument) if wide and kind is torch.dtype else argument


class _Operations:
    def __init__(self, storages: Storages, watch: Watch | None, rounding: RoundResult | None) -> None:
        self._storages = storages
        self._watch = watch
        self._rounding = rounding

    def run(self, operation: Operation, widens: Widens) -> None:
        kernel = operation.kernel
        if not operation.has_16_bits or operation.is_fixed:
            return self._compute(operation, wide=False)
        is_widened = widens(operation)
        has_wide_operands = any(map(self._storages.is_widened, operation.operands))
        if is_widened and kernel.only_moves and not has_wide_operands:
            return self._compute(operation, wide=False)
        if is_widened or (has_wide_operands and not kernel.is_product):
            try:
                return self._compute(operation, wide=True, rounds=not is_widened)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception:  # The kernel refuses fp32.
                operation.is_fixed = kernel.is_foreign  # Triton would compile it again for each replay.
        return self._compute(operation, wide=False)

    def _compute(self, operation: Operation, *, wide: bool, rounds: bool = False) -> None:
        storages, kernel = self._storages, operation.kernel
        for value in operation.written:
            storages.prepare_write(value, wide=wide)
        tensors = {value: storages.read(value, wide=wide) for value in operation.operands + operation.written}
        if kernel.is_foreign:  # It may write to more than it declares.
            tensors |= {v: t.clone() for v, t in tensors.items() if has_storage(t) and storages.is_real(v)}
        compute = partial(call, operation, tensors, wide=wide)
        result = compute() if self._watch is None else self._watch.run(operation, tensors, compute)
        if kernel.is_empty:  # Code that the tape cannot see may have filled it. Junk would pass for an error.
            result.zero_()
        for value in operation.written:
            if isinstance(value, View) and storages.is_widened(value) and (rounds or not wide):
                storages.read(value).copy_(tensors[value].to(value.dtype))
            elif self._rounds_otherwise(value, tensors[value]):
                tensors[value].copy_(self._rounded(operation, tensors[value]))
        addresses = set(map(_identity, tensors.values())) if kernel.may_alias else ()
        for made, tensor in zip(operation.results, leaves_in(result), strict=True):
            if made is not None:
                tensor = tensor.to(made.dtype) if rounds and isinstance(made, View) else tensor
                if self._rounding is not None and self._rounds_otherwise(made, tensor):
                    tensor = self._rounded(operation, tensor)
                storages.add_result(made, tensor, is_shared=kernel.may_alias and _identity(tensor) in addresses)

    def _rounds_otherwise(self, value: Value, tensor: Tensor) -> bool:
        is_narrow = self._rounding is not None and isinstance(value, View) and value.dtype in LOW_DTYPES
        return is_narrow and tensor.dtype is torch.float32

    def _rounded(self, operation: Operation, tensor: Tensor) -> Tensor:
        return tensor if self._rounding is None else self._rounding(operation, tensor)


def call(operation: Operation, tensors: Mapping[Value, Tensor], *, wide: bool) -> Any:
    """Runs an operation on these operands, with the random numbers that it drew. If `wide`, they are in fp32."""
    kernel, default = operation.kernel, _default_dtype(operation, wide)
    args = [_with_values(argument, tensors, wide) for argument in operation.args]
    kwargs = operation.kwargs and {name: _with_values(one, tensors, wide) for name, one in operation.kwargs.items()}
    if wide and "half_to_float" in kernel.arguments:
        args[kernel.arguments.index("half_to_float")] = False
    if wide and not kernel.is_foreign and kernel.name in PLAIN:
        given = dict(zip(kernel.arguments, args, strict=False)) | kwargs
        return PLAIN[kernel.name](given, partial(_as_recorded, operation, tensors))
    if operation.draws is None and operation.autocast is None and default is None:
        return kernel.function(*args, **kwargs)
    with ExitStack() as stack:
        if default is not None:
            stack.enter_context(default_dtype(default))
        if operation.autocast is not None and not wide:
            stack.enter_context(torch.autocast(*operation.autocast))
        if operation.draws is not None:
            stack.enter_context(operation.draws.again())
        return kernel.function(*args, **kwargs)


def _default_dtype(operation: Operation, wide: bool) -> torch.dtype | None:
    """Returns what torch's default type must be set to, for an operation that makes floats without being given any."""
    for value in operation.operands:
        if type(value) is Opaque or value.dtype.is_floating_point:  # type: ignore[union-attr]
            return None
    result = operation.results[0] if operation.results else None
    if not isinstance(result, View) or result.dtype not in _DEFAULTS or operation.kwargs.get("dtype") is not None:
        return None
    needed = widened(result.dtype) if wide else result.dtype
    return None if needed is torch.get_default_dtype() else needed


def _as_recorded(operation: Operation, tensors: Mapping[Value, Tensor]) -> Any:
    """Runs an operation on copies of widened operands, in their recorded types."""
    narrow: dict[Value, Tensor] = {
        value: with_type(tensor, value.dtype)
        for value, tensor in tensors.items()
        if isinstance(value, View) and (tensor.dtype is not value.dtype or value in operation.written)
    }
    return call(operation, {**tensors, **narrow}, wide=False)
