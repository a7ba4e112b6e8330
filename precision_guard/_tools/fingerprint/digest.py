"""Tensors reduced to a hash, a norm and a few projections, alike on every device.

Stored records depend on every constant and step here. A change needs a new format version.
"""

import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from precision_guard._numerics.finite import HostTransfer
from precision_guard._numerics.formats import DTYPES, name_of, widest_float
from precision_guard._torch_internals import stored_values

# Three projections put 95% of estimates between a third and twice the truth, in 12 bytes.
PROJECTIONS = 3
# The type of a digest that is only a hash.
EXACT = "exact"
# Elements. Tensors are reduced in rows of this length, so the tables of coefficients stay small.
_ROW = 2**16
# Rows widened to 64 bits at a time: 32 MB.
_ROWS = 64
_WORDS = {1: torch.uint8, 2: torch.int16}


class Digest(NamedTuple):
    """`numbers` is the L2 norm of the finite values, negated if there are others, then the projections."""

    type: str
    hash: int
    numbers: Sequence[float] = ()


def distance(a: Digest, b: Digest) -> float:
    """An estimate of the L2 norm of the difference between two digests' tensors."""
    (norm_a, *ours) = a.numbers
    (norm_b, *theirs) = b.numbers
    # The norms give a lower bound, which is exact for a change of scale.
    return max(abs(abs(norm_a) - abs(norm_b)), math.dist(ours, theirs) / math.sqrt(PROJECTIONS))


def relative_distance(pairs: Sequence[tuple[Digest, Digest]]) -> float | None:
    """`distance` over the larger norm, for the pairs taken together. None where there is no such number."""
    if not pairs or any(not (a.numbers and b.numbers) or is_finite(a) != is_finite(b) for a, b in pairs):
        return None
    norm = math.hypot(*(max(abs(a.numbers[0]), abs(b.numbers[0])) for a, b in pairs))
    return math.hypot(*(distance(a, b) for a, b in pairs if a.hash != b.hash)) / norm if norm else 0.0


def is_finite(digest: Digest) -> bool:
    return not digest.numbers or math.copysign(1, digest.numbers[0]) > 0


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Odd multipliers for the hash, and coefficients of mean 0 and variance 1. No library's generator is involved."""
    stream = hashlib.shake_128(b"precision-guard fingerprint 1").digest(2 * _ROW * (1 + PROJECTIONS) * 8)
    words = np.frombuffer(stream, "<i8").reshape(2 * _ROW, 1 + PROJECTIONS)
    uniform = words[:, 1:] / 2.0**63
    # Away from zero, so that every element counts; not just 1 and -1, so that no swap of two elements cancels.
    coefficients = (uniform + np.copysign(0.5, uniform)) / math.sqrt(13 / 12)
    return torch.from_numpy(words[:, 0] | 1).to(device), torch.from_numpy(coefficients).to(device)


def _blocks(flat: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """Matrices that cover a long vector, each with the table rows that weigh its rows."""
    for index, block in enumerate(flat.split(_ROW * _ROWS)):
        rows = -(-len(block) // _ROW)
        first = index * _ROWS % _ROW
        yield torch.nn.functional.pad(block, (0, -len(block) % _ROW)).view(rows, _ROW), slice(first, first + rows)


def _hash(flat: Tensor) -> Tensor:
    """The top half of a sum of products modulo 2**64, which no order of summation changes."""
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    odd = _tables(flat.device)[0]
    if len(words) <= _ROW:
        return (words * odd[: len(words)]).sum() >> 32
    parts = [((block * odd[:_ROW]).sum(1) * odd[_ROW:][rows]).sum() for block, rows in _blocks(words)]
    return torch.stack(parts).sum() >> 32


def _measure(flat: Tensor, offset: int) -> Tensor:
    """The sum, which shows any inf or NaN; then the squared norm and the projections of the finite values."""
    table = _tables(flat.device)[1]

    def reduce(block: Tensor, rows: slice | None) -> Tensor:
        wide = block.double()
        finite = wide.nan_to_num(0.0, 0.0, 0.0)
        projections = finite @ table[offset : offset + block.shape[-1]]
        projections = projections if rows is None else (projections * table[rows]).sum(0)
        return torch.cat([torch.stack([wide.sum(), torch.linalg.vector_norm(finite).square()]), projections])

    if len(flat) <= _ROW:
        return reduce(flat, None)
    return torch.stack([reduce(block, rows) for block, rows in _blocks(flat)]).sum(0)


class PendingDigest:
    """The digest of some tensors, under way on their device. `result` works once the transfer is fetched."""

    def __init__(
        self, transfer: HostTransfer, tensors: Sequence[Tensor], *, measure: bool = True, salt: int = 0
    ) -> None:
        self._transfer = transfer
        self._salt = salt
        self._hashes: list[int] = []
        self._measures: list[int] = []
        types = []
        for tensor in tensors:
            values = stored_values(tensor.detach())
            if values.is_complex():
                values = torch.view_as_real(values.resolve_conj())
            if widest_float(values.device) is not torch.float64:
                values = values.cpu()
            flat = values.resolve_neg().reshape(-1)
            flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
            # The shape picks the coefficients, so the same values in another shape are far away.
            place = zlib.crc32(repr((len(self._hashes), tuple(values.shape))).encode())
            self._salt = zlib.crc32(f"{place} {name_of(flat.dtype)}".encode(), self._salt)
            self._hashes.append(transfer.add(_hash(flat)))
            if measure and flat.dtype in DTYPES.values():
                self._measures.append(transfer.add(_measure(flat, place % _ROW)))
                types.append(flat.dtype)
        self._type = name_of(max(types, key=lambda dtype: torch.finfo(dtype).eps)) if types else EXACT

    def result(self) -> Digest:
        code = zlib.crc32(repr([int(self._transfer.scalar(entry)) for entry in self._hashes]).encode(), self._salt)
        if not self._measures:
            return Digest(EXACT, code)
        total, squares, *projections = map(sum, zip(*(self._transfer[entry] for entry in self._measures), strict=True))
        return Digest(self._type, code, [math.sqrt(squares) * (1 if math.isfinite(total) else -1), *projections])
