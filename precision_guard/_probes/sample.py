"""All the measurements of one sampled batch, with one copy to the host."""

import math
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._model.boundary import Boundary
from precision_guard._model.hooks import Hooks, Interceptor
from precision_guard._model.layers import Layers, parameters_of
from precision_guard._model.ranks import Ranks
from precision_guard._numerics.finite import HostTransfer, norms
from precision_guard._numerics.ranges import (
    EXPONENT_BINS,
    PendingRange,
    Range,
    RangeBatch,
    count_exponents,
    stride_for,
)
from precision_guard._numerics.trees import floats_in, is_dense
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.shadows import Shadows
from precision_guard._tape.listening import listening
from precision_guard._torch_internals import in_backward, is_sharded, stored_values

ALL_LAYERS = "all layers"
# Elements that each tensor gives to the histogram of all layers.
_POOLED = 256
# Outputs of one layer whose gradients are measured in a step, so that a recurrent cell leaves hooks for the others.
_GRADIENTS_OF_ONE = 1024


# Range statistics of layer outputs and of their gradients.


class _Output(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    names: list[str]
    """The layers that returned it: a container often hands on what its last layer gave."""


def _count(counts: dict[str, Tensor], label: tuple[str, str | None], rows: Tensor) -> None:
    """Counts exponents. As a method it would make a cycle, which keeps a whole sample until the next collection."""
    quantity, name = label
    parts = {ALL_LAYERS: rows[:, :: stride_for(rows.shape[1], _POOLED)]} | ({name: rows} if name else {})
    for owner, part in parts.items():
        tag = f"{quantity}_exponents/{owner}"
        if tag not in counts:
            counts[tag] = torch.zeros(EXPONENT_BINS, dtype=torch.int32, device=rows.device)
        if rows.device == counts[tag].device:
            count_exponents(part.reshape(-1), counts[tag])


class RangeProbe:
    """Reduces each tensor on its device inside the hook, and keeps none."""

    def __init__(self, low_dtype: torch.dtype, transfer: HostTransfer, histograms: Collection[str] | None) -> None:
        """`histograms` names the layers that get their own, beside the pooled ones. `None` makes none at all."""
        self._transfer = transfer
        self._histograms = histograms or ()
        self._calls: dict[str, int] = {}
        self._activations: list[tuple[list[str], PendingRange]] = []
        self._gradients: list[tuple[list[str], PendingRange]] = []
        self._latest: _Output | None = None
        self._counts: dict[str, Tensor] = {}
        self._batch = RangeBatch(low_dtype, transfer, None if histograms is None else partial(_count, self._counts))
        self._entries: dict[str, int] = {}

    def attach(self, hooks: Hooks, layers: Layers, names: Collection[str]) -> None:
        for name in names:
            hooks.after_forward(layers.modules[name], partial(self._on_output, hooks, name))

    def _on_output(self, hooks: Hooks, name: str, output: Any) -> None:
        tensors = floats_in(output)
        for tensor in tensors if len(tensors) == 1 else {id(t): t for t in tensors}.values():
            version, latest = internals.version(tensor), self._latest
            is_handed_on = latest is not None and latest.tensor() is tensor and latest.version == version >= 0
            if latest is not None and is_handed_on and name not in self._histograms:
                latest.names.append(name)
                continue
            values = stored_values(tensor.detach())
            if not values.numel():
                continue
            names = [name]
            self._latest = _Output(weakref.ref(tensor), version, names)
            # Activation checkpointing repeats the forward pass, and only one of the two gets gradients.
            if not in_backward():
                self._activations.append((names, self._reduce("activation", name, values)))
            calls = self._calls[name] = self._calls.get(name, 0) + 1
            if calls <= _GRADIENTS_OF_ONE:
                hooks.on_gradient(tensor, partial(self._on_gradient, names))

    def _on_gradient(self, names: list[str], gradient: Tensor) -> None:
        values = stored_values(gradient)
        if values.numel():
            self._gradients.append((names, self._reduce("gradient", names[0], values)))

    def _reduce(self, quantity: str, name: str, values: Tensor) -> PendingRange:
        return self._batch.add(values, (quantity, name if name in self._histograms else None))

    def close(self) -> None:
        self._batch.flush()
        self._entries = {tag: self._transfer.add(counts) for tag, counts in self._counts.items()}

    def read_into(self, measured: Measurements) -> None:
        for pairs, ranges in ((self._activations, measured.activations), (self._gradients, measured.gradients)):
            for names, pending in pairs:
                found: Range = pending.read(self._transfer)
                for name in names:
                    ranges[name] = ranges[name] | found if name in ranges else found
        measured.exponents = {tag: np.array(self._transfer[entry]) for tag, entry in self._entries.items()}


# A cheap sign of an overflow in a single operation, which module hooks cannot see.


class OperationWatch(Interceptor):
    """Notes whether any fp16 result is inf or NaN."""

    def __init__(self, transfer: HostTransfer, hooks: Hooks) -> None:
        super().__init__()
        self._transfer = transfer
        self._hooks = hooks
        self._maxima: list[int] = []

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if type(result) is Tensor and result.dtype is torch.float16:
            self._hooks.call(self._note, func, result)
        return result

    def _note(self, func: Any, result: Tensor) -> None:
        # The maximum shows +inf and NaN, and passes over the -inf of a mask. An empty tensor holds anything.
        if is_dense(result) and not result.is_meta and result.numel() and "empty" not in getattr(func, "__name__", ""):
            self._maxima.append(self._transfer.add(result.detach().amax()))

    def read_into(self, measured: Measurements) -> None:
        measured.overflowed = any(not self._transfer.scalar(entry) < math.inf for entry in self._maxima)


# All the measurements of one sampled batch, with one copy to the host.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What to measure. Layers go by name."""

    low_dtype: torch.dtype
    ranges: Collection[str] = ()
    logs_ranges: bool = False
    weights: Collection[str] = ()
    histograms: Collection[str] | None = None
    picked_shadows: Collection[str] = ()
    named_shadows: Collection[str] = ()
    operations: bool = False
    reference: bool = False
    """Whether the reference check is due."""
    buffers_were_cast: bool = False
    uses_16_bits: bool = False
    """Whether that is known beforehand. A model may also autocast by itself."""
    given_up: set[str] = field(default_factory=set)


class Sample:
    """Run the forward and the backward pass inside `watching`, then `finish`."""

    def __init__(self, plan: Plan, layers: Layers, attempt: Boundary, raw_batch: Any = None) -> None:
        """`raw_batch` is the batch before a `*-true` precision cast it."""
        self._was_cast = plan.buffers_were_cast or any(
            tensor.dtype != plan.low_dtype for tensor in floats_in(raw_batch)
        )
        self._plan = plan
        self._layers = layers
        self._attempt = attempt
        self._transfer = HostTransfer()
        self._hooks = Hooks(attempt)
        self._ranges = RangeProbe(plan.low_dtype, self._transfer, plan.histograms)
        self._shadows = Shadows(layers, self._transfer, attempt, plan.given_up)
        self._operations = OperationWatch(self._transfer, self._hooks)
        self._watches_operations = plan.operations and self._layers.takes_function_modes
        self._weights: dict[int, tuple[list[str], int, bool]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._hooks as hooks, listening():
            hooks.call(self._ranges.attach, hooks, self._layers, self._plan.ranges)
            hooks.call(self._shadows.attach, hooks, self._plan.picked_shadows, self._plan.named_shadows)
            try:
                with self._operations if self._watches_operations else nullcontext():
                    yield
            finally:
                self._shadows.end_open_calls(hooks)

    def abandon(self) -> None:
        """Stop measuring, and free what is held."""
        self._hooks.remove()
        self._shadows.abandon()
        self._ranges = RangeProbe(self._plan.low_dtype, self._transfer, None)

    def note_gradient_norms(self, *, are_shards: bool) -> None:
        """Note the norms of the weight gradients, still scaled."""
        owners: dict[int, tuple[Tensor, list[str]]] = {}
        for name in self._plan.weights:
            for parameter in parameters_of(self._layers.modules[name]):
                if id(parameter) in owners:
                    owners[id(parameter)][1].append(name)
                elif parameter.grad is not None:
                    owners[id(parameter)] = (parameter.grad, [name])
        with self._attempt:
            with torch.no_grad():
                found = norms([stored_values(g.coalesce() if g.is_sparse else g) for g, _ in owners.values()])
            for (key, (gradient, names)), norm in zip(owners.items(), found, strict=True):
                self._weights[key] = (names, self._transfer.add(norm), are_shards or is_sharded(gradient))

    def finish(self, loss: Tensor | None, scale: Tensor | None, ranks: Ranks) -> Measurements:
        """The measurements of all ranks."""
        transfer, measured = (
            self._transfer,
            Measurements(has_ranges=self._plan.logs_ranges, was_cast=self._was_cast),
        )
        with self._attempt:
            self._shadows.close()
        with self._attempt:
            self._ranges.close()
            entries = [
                None if value is None else transfer.add(stored_values(value.detach()).sum()) for value in (loss, scale)
            ]
            transfer.fetch()
            measured.loss = 0.0 if entries[0] is None else transfer.scalar(entries[0])
            measured.scale = 1.0 if entries[1] is None else transfer.scalar(entries[1]) or 1.0
            for probe in (self._ranges, self._shadows, self._operations):
                probe.read_into(measured)
            measured.overflowed |= self._plan.operations and not self._watches_operations  # Only a tape can tell.
            measured.reference_due = self._plan.reference
            has_drift = any(drift.error_squared for drift in measured.drifts.values())
            measured.uses_16_bits = self._plan.uses_16_bits or has_drift
            squares = measured.weight_gradient_squares
            for names, entry, sharded in self._weights.values():
                norm = transfer.scalar(entry) / measured.scale
                for name in names:
                    squares[name] = squares.get(name, 0.0) + norm * norm / (1 if sharded else ranks.size)
        return reduce(or_, ranks.gather(measured))
