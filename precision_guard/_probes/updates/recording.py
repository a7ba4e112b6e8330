"""Elementwise calls, recorded on a few elements of their tensors and repeated on the host in float64.

ElementLog a call costs the device two small kernels, however many tensors it has, and reading them all costs one copy.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from precision_guard._model.boundary import Boundary
from precision_guard._numerics.ranges import subsample
from precision_guard._numerics.trees import tensors_in
from precision_guard._probes.updates.losses import rounded
from precision_guard._rollback.gradients import before_accumulation

# Elements of each tensor that are followed.
FOLLOWED = 1024
# A tensor with fewer followed gradients than this is judged only together with the other small ones.
_ENOUGH_ELEMENTS = 16


@dataclass(eq=False, slots=True)
class Value:
    """The followed elements of one tensor at one moment. They can be read after `ElementLog.replay`."""

    is_scalar: bool
    earlier: "Value | None" = None
    """What the last recorded call left in that tensor."""
    real: np.ndarray = None  # type: ignore[assignment]
    computed: np.ndarray | None = None
    """What float64 gives, where it is the result of a call that could be repeated."""

    @property
    def exact(self) -> np.ndarray:
        if self.computed is not None:
            return self.computed
        if self.earlier is None or self.earlier.computed is None:
            return self.real
        # Code that is not recorded, such as a clamp, may have written some elements since.
        return np.where(self.real == self.earlier.real, self.earlier.computed, self.real)


@dataclass(slots=True)
class Call:
    function: Callable[..., Any] | None
    """`None` for a copy, whose arguments are its sources."""
    args: Sequence[Any]
    kwargs: dict[str, Any]
    """Both have a `Value` in the place of each tensor."""
    results: Sequence[Value] = ()

    def repeat(self) -> None:
        if self.function is None:
            found = [source.exact for source in self.args]
        else:
            args = _on_host(self.args, torch.float64)
            # A fused kernel reads its loss scale as fp32.
            result = self.function(*args, **{key: _on_host(v, torch.float32) for key, v in self.kwargs.items()})
            found = [
                tensor.reshape(-1).double().numpy() for tensor in tensors_in(args[0] if result is None else result)
            ]
        for value, computed in zip(self.results, found, strict=True):
            value.computed = computed if computed.shape == value.real.shape else None


def _on_host(argument: Any, scalar_type: torch.dtype) -> Any:
    if isinstance(argument, list | tuple):
        return [_on_host(item, scalar_type) for item in argument]
    if not isinstance(argument, Value):
        return argument
    tensor = torch.from_numpy(argument.exact.copy())
    return tensor.reshape(()).to(scalar_type) if argument.is_scalar else tensor


class ElementLog:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._parts: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        self._values: dict[tuple[torch.device, torch.dtype], list[tuple[Value, int]]] = defaultdict(list)

    def take(self, tensors: Sequence[Tensor]) -> list[Value]:
        """Copy the followed elements of dense, unsharded tensors as they are now."""
        values = [Value(is_scalar=not tensor.dim()) for tensor in tensors]
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[Value, Tensor]]] = defaultdict(list)
        for value, tensor in zip(values, tensors, strict=True):
            groups[tensor.device, tensor.dtype].append((value, subsample(tensor.detach(), FOLLOWED)))
        for kind, group in groups.items():
            self._parts[kind].append(torch.cat([part for _, part in group]))
            self._values[kind] += ((value, part.numel()) for value, part in group)
        return values

    def _fetch(self) -> None:
        for device in {device for device, _ in self._parts}:
            kinds = [kind for kind in self._parts if kind[0] == device]
            joined = torch.cat([torch.cat(self._parts[kind]).float() for kind in kinds]).cpu().double().numpy()
            start = 0
            for value, count in (entry for kind in kinds for entry in self._values[kind]):
                value.real = joined[start : start + count]
                start = start + count

    def replay(self) -> None:
        self._fetch()
        for call in self.calls:
            with suppress(RuntimeError, ValueError, TypeError):  # Its results then count as exact.
                call.repeat()


# How much of a micro-batch's gradient is rounded away when it is added to a 16-bit total.


class _Rounding(NamedTuple):
    error: float
    gradient: float
    """Both are magnitudes, summed over the followed elements."""
    name: str


class AccumulationProbe:
    def __init__(self, weights: Mapping[str, Tensor], attempt: Boundary) -> None:
        self._weights = weights
        self._attempt = attempt
        self._recording = ElementLog()
        self._seen: dict[Tensor, list[Value]] = {}

    def watching(self) -> AbstractContextManager[None]:
        return before_accumulation(self._weights.values(), self._note)

    def _note(self, weight: Tensor, total: Tensor, gradient: Tensor) -> None:
        with self._attempt:
            self._seen[weight] = self._recording.take([total, gradient])

    @np.errstate(all="ignore")
    def worst(self) -> tuple[float, str] | None:
        """The largest rounding error, as a share of the gradient that was added, and its weight."""
        self._recording.replay()
        found: list[_Rounding] = []
        small: list[_Rounding] = []
        for name, weight in self._weights.items():
            if weight in self._seen:
                total, gradient = (value.real for value in self._seen[weight])
                error = np.abs(rounded(total + gradient, weight.dtype) - total - gradient).sum()
                rounding = _Rounding(float(error), float(np.abs(gradient).sum()), name)
                (found if np.count_nonzero(gradient) >= _ENOUGH_ELEMENTS else small).append(rounding)
        if small:
            found.append(_Rounding(sum(r.error for r in small), sum(r.gradient for r in small), max(small).name))
        return max(((r.error / r.gradient, r.name) for r in found if np.isfinite(r.error) and r.gradient), default=None)
