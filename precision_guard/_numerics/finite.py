"""The check that runs on every step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._numerics.formats import LOW_DTYPES, widest_float
from precision_guard._numerics.trees import leaves_of, tensors_in
from precision_guard._torch_internals import stored_values

# Elements. Below this, a call from Python costs more than copying the tensor into one buffer with others.
_SMALL = 2**12
# Tensors in such a buffer, which bounds its memory.
_JOINED = 64


# Many small results on the device, and one copy to the host.


class HostTransfer:
    """Collects scalars and short vectors. After `fetch`, `transfer[entry]` gives their values."""

    def __init__(self) -> None:
        self._pending: dict[tuple[torch.device, torch.dtype, torch.Size], list[tuple[int, Tensor]]] = defaultdict(list)
        self._values: list[list[float]] = []

    def add(self, tensor: Tensor) -> int:
        entry = len(self._values)
        self._values.append([])
        self._pending[tensor.device, tensor.dtype, tensor.shape].append((entry, tensor))
        return entry

    def fetch(self) -> None:
        if not self._pending:
            return
        device = next(iter(self._pending))[0]
        groups = list(self._pending.values())
        self._pending.clear()
        stacks = [torch.stack([tensor for _, tensor in group]).flatten() for group in groups]
        values = torch.cat([stack.to(device, widest_float(device)) for stack in stacks]).tolist()
        start = 0
        for group in groups:
            size = group[0][1].numel()
            for entry, _ in group:
                self._values[entry] = values[start : start + size]
                start += size

    def __getitem__(self, entry: int) -> list[float]:
        return self._values[entry]

    def scalar(self, entry: int) -> float:
        return self._values[entry][0]


# The check that runs on every step.


def checksums(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Real scalars that are finite only if every element is. They need no host sync.

    They can also overflow on finite values past 1e19, so `all_finite` has the last word.
    """
    dense = []
    for tensor in tensors:
        dense.append(tensor if type(tensor) is Tensor and not tensor.is_sparse else stored_values(tensor.detach()))
    if device.type != "cpu":
        return [norm.to(device) for norm in norms(dense)]
    large: list[Tensor] = []
    small: list[Tensor] = []
    for tensor in dense:
        (large if tensor.numel() > _SMALL else small).append(tensor)
    sums = list(map(_sum, large))
    for start in range(0, len(small), _JOINED):
        sums.append(_sum(internals.flatten(small[start : start + _JOINED])))
    return sums


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            gradients.append(gradient)
    return gradients


def checksum(tensors: list[Tensor], device: torch.device) -> Tensor:
    """The `checksums` as one fp32 scalar."""
    sums = checksums(tensors, device)
    return torch.stack(sums).sum().float() if sums else torch.zeros((), dtype=torch.float32, device=device)


def _sum(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float16:
        return tensor.sum(dtype=torch.float32)
    return tensor.sum().abs() if tensor.is_complex() else tensor.sum()


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """L2 norms in at least fp32. A device takes one kernel for each type: for a mixed list, it takes one a tensor."""
    kinds = [(tensor.device, tensor.dtype) for tensor in tensors]
    groups = defaultdict(list)
    for kind, tensor in zip(kinds, tensors, strict=True):
        groups[kind].append(tensor)
    found = {kind: iter(_norms_of_one_kind(alike)) for kind, alike in groups.items()}
    return [next(found[kind]) for kind in kinds]


def _norms_of_one_kind(tensors: list[Tensor]) -> Sequence[Tensor]:
    is_narrow = tensors[0].dtype in LOW_DTYPES
    if not (is_narrow and tensors[0].is_cpu):
        return internals.foreach_norm(tensors, 2, torch.float32 if is_narrow else None)
    # A CPU makes an fp32 copy of each. Results that were allocated between those would keep the heap from reusing them.
    results = torch.empty(len(tensors), dtype=torch.float32, device="cpu").unbind()
    for tensor, result in zip(tensors, results, strict=True):
        torch.linalg.vector_norm(tensor.detach(), dtype=torch.float32, out=result)
    return results


def all_finite(tensors: Iterable[Tensor]) -> bool:
    flags = [stored_values(tensor.detach()).isfinite().all() for tensor in tensors]
    return not flags or bool(torch.stack([flag.to(flags[0].device) for flag in flags]).all())


def nonfinite(values: Sequence[Tensor]) -> list[Tensor]:
    """The results that hold NaN or inf. Outside a scalar, -inf is an ordinary mask."""
    values = [local for value in values if (local := stored_values(value.detach())).numel()]
    values = [value for value in values if value.is_floating_point()]
    transfer, entries = HostTransfer(), []
    for value in values:
        value = value.float() if value.element_size() == 1 else value  # fp8 has no reductions.
        entries.append(transfer.add(value.abs().amax() if value.numel() == 1 else value.amax()))
    transfer.fetch()
    return [value for value, entry in zip(values, entries, strict=True) if not transfer.scalar(entry) < math.inf]


def _is_bad(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
        leaf = np.ma.filled(leaf, 0).max(initial=0)
    return isinstance(leaf, float | np.floating) and not leaf < math.inf


def returned(output: Any) -> list[Tensor]:
    """A step's tensors, and a stand-in for NaN or inf among the numbers and arrays that it returns."""
    stand_ins = [torch.tensor(math.nan)] if any(map(_is_bad, leaves_of(output))) else []
    return tensors_in(output) + stand_ins
