"""Running an elementwise operation on 16-bit tensors in fp32, a slice at a time.

Each slice is widened into reused buffers, computed there, and narrowed again. Small tensors share a slice. So the
scratch memory is bounded, and on a CPU it stays in the cache.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_guard._numerics import remainders
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._numerics.remainders import NOISE_PERIOD
from precision_guard._torch_internals import foreach_copy

Shapes = tuple[torch.Size, ...]
"""Of the pieces that share a slice."""
_REMAINDERS, _SPARE, _FIRST_OPERAND = range(3)
# A slice is this share of the weights, which keeps the buffers under a byte a weight. In elements, it is at least
# `_SMALL_SLICE`, below which Python's work outweighs the kernels', and at most what suits the device: on a CPU, what
# a thread's cache holds, and elsewhere what makes a kernel take longer than its launch.
_SHARE, _SMALL_SLICE, _THREADS_SLICE, _LARGEST_SLICE = 1 / 32, 2**16, 2**18, 2**22
# On a full device, a slice shrinks down to this.
_SMALLEST_SLICE = 2**8


# The buffers in which a slice is computed, and the way of 16-bit tensors into them and out again.


class _Filled(NamedTuple):
    """The part of a buffer that one slice fills."""

    flat: Tensor
    pieces: list[Tensor]


class Scratch:
    """The buffers on one device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.noise = remainders.noise_table(size, device)
        self._buffers: list[Tensor] = []
        self._views: dict[Hashable, _Filled] = {}

    def reserve(self, operands: int) -> None:
        while len(self._buffers) < _FIRST_OPERAND + operands:
            self._buffers.append(torch.empty(self.size, dtype=torch.float32, device=self.noise.device))

    def view(self, index: int, dtype: torch.dtype, shapes: Shapes) -> _Filled:
        """Views are kept, since most slices are alike."""
        if (found := self._views.get(key := (index, dtype, shapes))) is None:
            sizes = [shape.numel() for shape in shapes]
            flat = self._buffers[index].view(dtype)[: sum(sizes)]
            found = self._views[key] = _Filled(flat, list(map(Tensor.view, flat.split_with_sizes(sizes), shapes)))
        return found

    def flat(self, index: int, dtype: torch.dtype, like: _Filled) -> Tensor:
        return self.view(index, dtype, (like.flat.shape,)).flat


class Column:
    """Takes one 16-bit argument of an operation through its buffer, slice after slice.

    The tensors of a slice come with a remainder each, or with none.
    """

    def __init__(self, scratch: Scratch, index: int, noise_start: int | None) -> None:
        """Rounds to the nearest value, if it has neither remainders nor a `noise_start`."""
        self._scratch = scratch
        self._index = _FIRST_OPERAND + index
        self._noise_start = noise_start

    def widen(self, tensors: Sequence[Tensor], rests: Sequence[Tensor], shapes: Shapes) -> list[Tensor]:
        scratch = self._scratch
        wide = scratch.view(self._index, torch.float32, shapes)
        foreach_copy(wide.pieces, tensors)
        if rests:
            is_bf16 = tensors[0].dtype is torch.bfloat16
            dtype, join = (torch.int32, remainders.join_bf16) if is_bf16 else (torch.float32, remainders.join_fp16)
            rest = scratch.view(_REMAINDERS, dtype, shapes)
            foreach_copy(rest.pieces, rests)
            join(scratch.flat(self._index, dtype, wide), rest.flat, scratch.flat(_SPARE, torch.int32, wide))
        return wide.pieces

    def narrow(self, tensors: Sequence[Tensor], rests: Sequence[Tensor], shapes: Shapes) -> None:
        if not rests and self._noise_start is None:
            foreach_copy(tensors, self._scratch.view(self._index, torch.float32, shapes).pieces)
        elif tensors[0].dtype is torch.bfloat16:
            self._narrow_bf16(tensors, rests, shapes)
        else:
            self._narrow_fp16(tensors, rests, shapes)

    def _narrow_bf16(self, tensors: Sequence[Tensor], rests: Sequence[Tensor], shapes: Shapes) -> None:
        bits = self._scratch.view(self._index, torch.int32, shapes)
        if rests:
            foreach_copy(rests, bits.pieces)
        remainders.round_to_bf16(bits.flat, remainders.HALF_A_STEP if rests else self._next_noise(bits))
        foreach_copy([tensor.view(torch.int16) for tensor in tensors], bits.pieces)

    def _narrow_fp16(self, tensors: Sequence[Tensor], rests: Sequence[Tensor], shapes: Shapes) -> None:
        scratch = self._scratch
        wide = scratch.view(self._index, torch.float32, shapes)
        spare = scratch.flat(_SPARE, torch.int32, wide)
        if rests:
            rest = scratch.view(_REMAINDERS, torch.float32, shapes)
            remainders.split_fp16(wide.flat, rest.flat, spare)
            foreach_copy(rests, rest.pieces)
        else:
            remainders.round_to_fp16(scratch.flat(self._index, torch.int32, wide), self._next_noise(wide), spare)
        foreach_copy(tensors, wide.pieces)

    def _next_noise(self, filled: _Filled) -> Tensor:
        """Returns noise from where the last slice's ended,
        so that an element's does not depend on the size of the slices.
        """
        assert self._noise_start is not None
        start, end = self._noise_start, self._noise_start + filled.flat.numel()
        self._noise_start = end % remainders.NOISE_PERIOD
        return self._scratch.noise[start:end]


# Running an elementwise operation on 16-bit tensors in fp32, a slice at a time.


class Operand(NamedTuple):
    """A tensor that is sliced. If it has 16 bits and neither way to keep more, it is rounded to the nearest value."""

    tensor: Tensor
    remainder: Tensor | None = None
    """Of the same shape."""
    is_stochastic: bool = False


Row = Sequence[Any]
"""The arguments of one call: operands of one shape, and values that each slice gets as they are."""
Compute = Callable[[list[Sequence[Any]]], object]
"""It gets a list for each place in the rows, with an item for each piece of a row that the slice holds."""


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _cut(tensors: Sequence[Tensor], size: int) -> Iterable[Sequence[Tensor]]:
    """Matching views of tensors of one shape, with at most `size` elements each."""
    first = tensors[0]
    if first.numel() <= size:
        return [tensors]
    if all(tensor.is_contiguous() for tensor in tensors):
        sizes = [min(size, first.numel() - start) for start in range(0, first.numel(), size)]
        return zip(*(tensor.view(-1).split_with_sizes(sizes) for tensor in tensors), strict=True)
    if count := size // first[0].numel():
        return zip(*(tensor.split(count) for tensor in tensors), strict=True)
    return chain.from_iterable(_cut(rows, size) for rows in zip(*tensors, strict=True))


class _Piece(NamedTuple):
    row: Row
    views: Sequence[Tensor]
    """Of the row's operands, each followed by its remainder if it has one."""


def _slices(rows: list[Row], size: int) -> Iterator[list[_Piece]]:
    pieces: list[_Piece] = []
    filled = 0
    for row in rows:
        tensors = [t for value in row if isinstance(value, Operand) for t in value[:2] if t is not None]
        if not tensors[0].is_contiguous():
            order = memory_order(tensors[0])
            tensors = [tensor.permute(order) for tensor in tensors]
        for views in _cut(tensors, size):
            if filled + (count := views[0].numel()) > size:
                yield pieces
                pieces, filled = [], 0
            pieces.append(_Piece(row, views))
            filled += count
    yield pieces


def _kind(value: Any) -> Hashable:
    if not isinstance(value, Operand):
        return None
    return value.tensor.device, value.tensor.dtype, value.remainder is None, value.is_stochastic


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Operand) and value.tensor.dtype in LOW_DTYPES


def _run_slice(compute: Compute, pieces: list[_Piece], narrow: dict[int, Column], written: Container[int]) -> None:
    rows, views = zip(*pieces, strict=True)
    shapes = tuple(some[0].shape for some in views)
    remaining = zip(*views, strict=True)
    columns: list[Sequence[Any]] = list(zip(*rows, strict=True))
    to_store = []
    for place, first in enumerate(rows[0]):
        if isinstance(first, Operand):
            columns[place] = tensors = next(remaining)
            rests = () if first.remainder is None else next(remaining)
            if place in narrow:
                columns[place] = narrow[place].widen(tensors, rests, shapes)
                if place in written:
                    to_store.append((narrow[place], tensors, rests))
    compute(columns)
    for operands, tensors, rests in to_store:
        operands.narrow(tensors, rests, shapes)


class Slicer:
    """Runs elementwise operations in fp32, in buffers that it keeps.

    Results do not depend on the size of the slices.
    """

    def __init__(self, elements: int, seed: str) -> None:
        """`elements` counts the weights that it works on. The same `seed` gives the same stochastic rounding."""
        self._elements = elements
        self._random = random.Random(seed)
        self._limit = _LARGEST_SLICE
        self._scratch: dict[torch.device, Scratch] = {}

    def _size(self, device: torch.device) -> int:
        largest = min(self._limit, _THREADS_SLICE * torch.get_num_threads() if device.type == "cpu" else self._limit)
        size = min(max(int(self._elements * _SHARE), _SMALL_SLICE), 2 * self._elements, largest)
        return 1 << max(size, _SMALLEST_SLICE).bit_length() - 1

    def shrink(self) -> bool:
        """Free the buffers, and make the next ones smaller. Returns whether they could still shrink."""
        self._scratch.clear()
        if self._limit <= _SMALLEST_SLICE:
            return False
        self._limit //= 2
        return True

    def reset(self) -> None:
        """Undo `shrink`, after memory was freed elsewhere."""
        self._limit = _LARGEST_SLICE

    def run(self, compute: Compute, rows: Sequence[Row], written: Container[int] = ()) -> None:
        """Store the operands at the `written` places again. If memory runs out, it does before anything is written."""
        groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in rows:
            groups[tuple(map(_kind, row))].append(row)
        scratches = [self._scratch_for(alike[0]) for alike in groups.values()]
        for alike, scratch in zip(groups.values(), scratches, strict=True):
            narrow = {place: value for place, value in enumerate(alike[0]) if _is_narrow(value)}
            columns = {
                place: Column(scratch, index, self._random.randrange(NOISE_PERIOD) if value.is_stochastic else None)
                for index, (place, value) in enumerate(narrow.items())
            }
            for pieces in _slices(alike, scratch.size):
                _run_slice(compute, pieces, columns, written)

    def _scratch_for(self, row: Row) -> Scratch:
        device = next(value.tensor.device for value in row if isinstance(value, Operand))
        if device not in self._scratch:
            self._scratch[device] = Scratch(self._size(device), device)
        self._scratch[device].reserve(sum(map(_is_narrow, row)))
        return self._scratch[device]

    def copy(self, target: Operand, source: Operand) -> None:
        self.run(lambda columns: foreach_copy(*columns), [(target, source)], {0})

    def widened(self, source: Operand) -> Tensor:
        wide = torch.empty_like(source.tensor, dtype=torch.float32)
        self.copy(Operand(wide), source)
        return wide
