"""Blame by experiment: the fewest lines that remove a step's error when a replay computes them in fp32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precision_guard._diagnosis.faults import RoundedValues
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._diagnosis.reference import Reference
from precision_guard._model.sites import Line, Site
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._probes.recording import Outputs
from precision_guard._tape.replay import everything
from precision_guard._tape.tape import Operation, Output, Tape, View

# Replays that a search may take, for each doubling of its candidates. A few culprits need fewer.
_REPLAYS = 8
# Lines, or operations of one line, that are tried one by one for which is the worst.
_RANKED = 6
# Elements of a result that are looked at. Values share an offset where that is this many times their spread.
_LOOKED_AT, _OFFSET = 2**16, 8


def fewest[T](candidates: Sequence[T], is_enough: Callable[[list[T]], bool]) -> list[T]:
    """Drops halves, then quarters and so on, while the rest is enough. Many culprits may keep some innocents."""
    kept = list(candidates)
    size = len(candidates)
    tries = _REPLAYS * len(kept).bit_length()
    while size > 1:
        size, start = math.ceil(min(size, len(kept)) / 2), 0
        while start < len(kept) > size and tries:
            rest = kept[:start] + kept[start + size :]
            tries = tries - 1
            kept, start = (rest, start) if is_enough(rest) else (kept, start + size)
    return kept


def halves[T](group: tuple[T, ...]) -> tuple[tuple[T, ...], tuple[T, ...]]:
    return group[: len(group) // 2], group[len(group) // 2 :]


def rounding_operations(step: RecordedStep) -> list[Operation]:
    """Returns those that round their results, and the products, which round their operands."""
    return [
        operation
        for operation in step.tape.operations
        if (_rounded_by(operation) and not operation.kernel.only_moves)
        or (operation.kernel.is_product and operation.has_16_bits)
    ]


def _rounded_by(operation: Operation) -> View | None:
    values = (*operation.results, *operation.written)
    return next((value for value in values if isinstance(value, View) and value.dtype in LOW_DTYPES), None)


def _of_all_ranks[T](step: RecordedStep, mine: list[T]) -> list[T]:
    return list(dict.fromkeys(item for items in step.ranks.gather(list(dict.fromkeys(mine))) for item in items))


def lines_that_matter(step: RecordedStep, reference: Reference, allowed: float) -> list[Line]:
    """Returns the lines with which in fp32 the error is within `allowed`. It tries source lines first, then modules."""
    lines = _of_all_ranks(step, [operation.site.line for operation in rounding_operations(step)])

    def is_enough(chosen: list[Line]) -> bool:
        wide = set(chosen)
        return reference.error(lambda operation: operation.site.line in wide) <= allowed

    def at(sources: list[str | None]) -> list[Line]:
        chosen = set(sources)
        return [line for line in lines if line.source in chosen]

    sources = fewest(list(dict.fromkeys(line.source for line in lines)), lambda some: is_enough(at(some)))
    found = at(sources)
    return found if len(found) == len(sources) else fewest(found, is_enough)


@dataclass(frozen=True)
class Blame:
    sites: list[Site]
    """One for each line, the worst first."""
    error_left: float
    values: RoundedValues | None


def blame(step: RecordedStep, reference: Reference, lines: list[Line]) -> Blame:
    wide = set(lines)
    operations = rounding_operations(step)
    sites = _of_all_ranks(step, [operation.site for operation in operations if operation.site.line in wide])

    def worst[T](candidates: list[T], key: Callable[[Site], T]) -> T:
        """The one that does most harm as the only one in 16 bits."""
        if len(candidates) == 1:
            return candidates[0]
        return max(candidates[:_RANKED], key=lambda one: reference.error(lambda other: key(other.site) != one))

    if not sites:
        return Blame([], 0.0, None)
    line = worst(lines, lambda site: site.line)
    first = worst([site for site in sites if site.line == line], lambda site: site)
    others = {site.line: site for site in reversed(sites) if site.line != line}
    values = _rounded_values(step, [operation for operation in operations if operation.site == first])
    return Blame(
        [first, *reversed(others.values())],
        reference.error(lambda operation: operation.site.line in wide),
        next(filter(None, step.ranks.gather(values)), None),
    )


def _rounded_values(step: RecordedStep, operations: list[Operation]) -> RoundedValues | None:
    """Describes the result that rounding moves furthest, among the last few of these operations."""
    forward = [operation for operation in operations if not operation.is_backward] or operations
    chosen, found = set(forward[-_RANKED:]), []
    entries: list[Operation | Output] = []
    for entry in step.tape.operations:
        entries.append(entry)
        if entry in chosen and (view := _rounded_by(entry)) is not None and view.end:
            entries.append(Output(view.dtype, view))

    def add(dtype: Any, tensor: Tensor) -> None:
        while tensor.numel() > _LOOKED_AT and max(tensor.shape) > 1:
            longest = tensor.shape.index(max(tensor.shape))
            tensor = tensor.narrow(longest, 0, tensor.shape[longest] // 2)
        values = tensor.cpu().float().nan_to_num(0, 0, 0)
        error = (values - values.to(dtype)).nan_to_num(0, 0, 0)
        deviations = (values - values.mean(dim, keepdim=True) for dim in range(values.dim()))
        spread = min(filter(None, (float(deviation.norm()) for deviation in deviations)), default=math.inf)
        has_offset = _OFFSET * spread < float(values.norm())
        share = float(error.norm()) / spread
        found.append(RoundedValues(float(values.abs().max()), float(error.abs().max()), has_offset, share))

    step.replay(add, everything, tape=Tape(entries, step.tape.inputs))
    return max((values for values in found if values.error), key=lambda values: values.error, default=None)


# A large gradient error that no cheap cure removes, and so is no fault: where it arises, and what fp16 gives.


@dataclass(frozen=True)
class LargeError:
    error: float
    site: Site
    """The line of source that causes most of it."""
    share: float
    """Of the squared error, with only that line in 16 bits."""
    in_fp16: float | None
    """With fp16 in the place of bf16, and a loss scale that fits. It is infinite where fp16 would overflow."""


def _as_fp16(operation: Operation, values: Tensor) -> Tensor:
    if not operation.is_backward:
        return values.half().float()
    bits = values.view(torch.int32)  # Only the digits count, since a scaler keeps gradients in range.
    return torch.where(values.isfinite(), ((bits + 2**12) & -(2**13)).view(torch.float32), values)


def locate(step: RecordedStep, error: float) -> LargeError | None:
    """Finds the line that causes most of an error. It takes few replays, since a healthy run pays for them."""
    reference = Reference.of(step)
    mine = {operation.site.source: operation.site for operation in reversed(rounding_operations(step))}
    sites = tuple({source: site for some in step.ranks.gather(mine) for source, site in some.items()}.values())

    def squared_error(narrow: tuple[Site, ...]) -> float:
        sources = {site.source for site in narrow}
        return reference.error(lambda operation: operation.site.source not in sources) ** 2

    part = error**2
    while len(sites) > 1:  # The errors of different lines are independent, so their squares add up.
        first, second = halves(sites)
        half = squared_error(first)
        sites, part = (first, half) if half > part / 2 else (second, part - half)
    if not sites:
        return None
    in_fp16 = None
    if step.low_dtype is torch.bfloat16:
        found = Outputs()
        step.replay(found.add, everything, rounding=_as_fp16)
        in_fp16 = reference.distance(found)
    return LargeError(error, sites[0], min(1.0, squared_error(sites) / error**2), in_fp16)
