"""How much of a 16-bit type's range a tensor uses."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_guard._numerics.finite import HostTransfer

# Elements behind an underflow share or a histogram. Smaller tensors are counted in full.
SUBSAMPLE = 4096
EXPONENT_BINS = 256
FP32_BIAS = 127
# Elements reduced at a time. A sum of small integers makes a wider copy of them on CUDA, so this bounds the memory.
_CHUNK = 2**24
# Elements of subsamples that may wait. Beside larger tensors, up to a quarter of the largest may.
_LEAST_ROOM = 2**13
# The host has room to spare, and every flush costs it some fifteen calls for each size.
_HOST_ROOM = 2**18
OnRows = Callable[[Any, Tensor], None]


class Range(NamedTuple):
    """Statistics of one or more tensors. `amax` is the largest finite magnitude."""

    amax: float = 0.0
    elements: int = 0
    nonfinite: int = 0
    underflowing: float = 0.0
    """Elements that are not zero and lie below the 16-bit type's smallest normal value."""
    narrow: bool = False
    """Whether the values are held in that type."""

    def __or__(self, other: "Range") -> "Range":
        return Range(
            max(self.amax, other.amax),
            self.elements + other.elements,
            self.nonfinite + other.nonfinite,
            self.underflowing + other.underflowing,
            self.narrow or other.narrow,
        )

    @property
    def underflow(self) -> float:
        return self.underflowing / max(1, self.elements)


@dataclass(frozen=True)
class _Layout:
    integer: torch.dtype
    width: int
    mantissa: int

    @cached_property
    def bias(self) -> int:
        return 2 ** (self.width - self.mantissa - 2) - 1

    def decode(self, bits: int) -> float:
        exponent = bits >> self.mantissa
        fraction = bits & ((1 << self.mantissa) - 1)
        return math.ldexp(fraction + (bool(exponent) << self.mantissa), max(exponent, 1) - self.bias - self.mantissa)

    def encode(self, power_of_two: float) -> int:
        return max(0, int(math.log2(power_of_two)) + self.bias) << self.mantissa


_LAYOUTS = {
    torch.float16: _Layout(torch.int16, 16, 10),
    torch.bfloat16: _Layout(torch.int16, 16, 7),
    torch.float32: _Layout(torch.int32, 32, 23),
}


@cache
def _constants(dtype: torch.dtype, low_dtype: torch.dtype) -> tuple[Tensor, ...]:
    # As tensors, because wrapping a Python number doubles the cost of an operation on a small tensor.
    layout = _LAYOUTS[dtype]
    one = 2**layout.mantissa
    values = (2 ** (layout.width - 1) - 1, one, one + layout.encode(torch.finfo(low_dtype).tiny), layout.width - 1)
    with torch.inference_mode(False):
        return tuple(torch.tensor(value, dtype=layout.integer, device="cpu") for value in values)


def subsample(tensor: Tensor, size: int = SUBSAMPLE) -> Tensor:
    """Takes at most `size` evenly spaced elements. The stride shares no factor with the shape, to favour no channel."""
    count = tensor.numel()
    if count <= size:
        return tensor.reshape(-1)
    if tensor.is_contiguous():
        return tensor.view(-1)[:: stride_for(count, size)]
    if tensor.device.type == "mps":  # It has no `take`, which needs no whole copy.
        return tensor.reshape(-1)[:: stride_for(count, size)]
    return tensor.take(torch.arange(0, count, stride_for(count, size), device=tensor.device))


def stride_for(count: int, size: int) -> int:
    stride = -(-count // size)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


def _bits(tensor: Tensor, low_dtype: torch.dtype) -> Tensor:
    """Magnitudes order as their bits do. Adding one to the exponent wraps inf and NaN, and only those, to negative
    numbers. That makes every reduction an integer one, which is several times faster than `isfinite`."""
    unsigned, one, _, _ = _constants(tensor.dtype, low_dtype)
    return (tensor.view(_LAYOUTS[tensor.dtype].integer) & unsigned).add_(one)


def _extremes(bits: Tensor, sign: Tensor) -> list[Tensor]:
    """Returns each row's largest finite pattern, and minus the number of others. It uses `bits` up."""
    return [bits.amax(-1), bits.bitwise_right_shift_(sign).sum(-1, dtype=torch.int32)]


@dataclass(slots=True)
class PendingRange:
    """A `Range` that is read after the transfer is fetched."""

    dtype: torch.dtype
    elements: int
    narrow: bool
    counted: int
    row: int = 0
    entries: tuple[int, ...] = ()
    """Of its group's rows: the underflowing elements, and the two extremes."""
    chunks: list[list[int]] = field(default_factory=list)
    """The two extremes of each part of a tensor that is too large for a row."""

    def read(self, transfer: HostTransfer) -> Range:
        underflowing, largest, nonfinite = [transfer[entry][self.row] for entry in self.entries]
        if self.chunks:
            largest = max(transfer.scalar(top) for top, _ in self.chunks)
            nonfinite = sum(transfer.scalar(count) for _, count in self.chunks)
        layout = _LAYOUTS[self.dtype]
        amax = layout.decode(max(0, int(largest) - (1 << layout.mantissa)))
        return Range(amax, self.elements, -int(nonfinite), underflowing * self.elements / self.counted, self.narrow)


class RangeBatch:
    """Keeps a subsample of each tensor for a while, so that those of one shape are reduced by the same few kernels."""

    def __init__(self, low_dtype: torch.dtype, transfer: HostTransfer, on_rows: OnRows | None = None) -> None:
        """`on_rows` gets each group's label and its subsamples, one to a row."""
        self._low_dtype = low_dtype
        self._transfer = transfer
        self._on_rows = on_rows
        self._groups: dict[tuple[Hashable, ...], list[tuple[PendingRange, Tensor]]] = defaultdict(list)
        self._waiting = 0
        self._room = _LEAST_ROOM

    def add(self, tensor: Tensor, label: Hashable = None) -> PendingRange:
        is_narrow = tensor.dtype == self._low_dtype
        tensor = tensor if tensor.dtype in _LAYOUTS else tensor.float()
        count = tensor.numel()
        some = (tensor if count <= SUBSAMPLE else subsample(tensor)).clone()
        pending = PendingRange(tensor.dtype, count, is_narrow, some.numel())
        if count > SUBSAMPLE:
            sign = _constants(tensor.dtype, self._low_dtype)[3]
            for chunk in _chunks(tensor):
                extremes = _extremes(_bits(chunk, self._low_dtype).reshape(-1), sign)
                pending.chunks.append([self._transfer.add(extreme) for extreme in extremes])
            self._room = max(self._room, min(count // 4, _CHUNK))
        self._groups[label, tensor.dtype, tensor.device, some.shape].append((pending, some))
        self._waiting += pending.counted
        if self._waiting >= self._room and not (tensor.is_cpu and self._waiting < _HOST_ROOM):
            self.flush()
        return pending

    def flush(self) -> None:
        groups = self._groups
        self._groups = defaultdict(list)
        self._waiting = 0
        for (label, *_), members in groups.items():
            rows = torch.stack([some for _, some in members]).reshape(len(members), -1)
            _, one, normal, sign = _constants(rows.dtype, self._low_dtype)
            bits = _bits(rows, self._low_dtype)
            underflowing = ((bits > one) & (bits < normal)).sum(-1, dtype=torch.int32)
            entries = tuple(map(self._transfer.add, (underflowing, *_extremes(bits, sign))))
            for row, (pending, _) in enumerate(members):
                pending.row = row
                pending.entries = entries
            if self._on_rows is not None:
                self._on_rows(label, rows)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most `_CHUNK` elements."""
    if tensor.numel() <= _CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(1, _CHUNK * len(tensor) // tensor.numel())):
            yield from _chunks(part)


def count_exponents(tensor: Tensor, counts: Tensor) -> None:
    """Add a flat tensor to `counts`, by fp32 exponent field: bin 0 is zero, and the last bin is inf and NaN."""
    exponents = (tensor.float().view(torch.int32) >> 23).bitwise_and_(EXPONENT_BINS - 1)
    counts.scatter_(0, exponents.long(), 1, reduce="add")
