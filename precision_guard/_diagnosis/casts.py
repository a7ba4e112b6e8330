"""What a `*-true` precision damages by casting it: a part of the batch, or a constant buffer."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from precision_guard._cures.updates.names import owner_of
from precision_guard._diagnosis.detector import ScheduledDetector
from precision_guard._diagnosis.faults import CureSearch, Difference, DriftCause, Explanation, Fault, number
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._diagnosis.reference import LARGE_ERROR, Reference
from precision_guard._diagnosis.rounding import LEFT_WHEN_CURED, wrong_output
from precision_guard._model.layers import WHOLE_STEP, unwrapped
from precision_guard._model.sites import Site
from precision_guard._numerics.formats import name_of
from precision_guard._policy.policy import UNCAST_BATCH
from precision_guard._policy.search import Judgement
from precision_guard._probes.measurements import Measurements
from precision_guard._tape.numbering import has_storage
from precision_guard._tape.replay import Change, everything
from precision_guard._tape.tape import whole_storage

# Parts that are tried one by one, at a replay each.
_MAX_PARTS = 16
# Bytes. A larger buffer is data, and is not kept.
_LARGEST = 2**24


@dataclass(frozen=True)
class BatchRounding(DriftCause):
    path: str
    dtype: torch.dtype
    difference: Difference
    largest: float
    error: float

    def explain(self, fault: Fault, where: str) -> Explanation:
        return Explanation(
            f"the cast to {name_of(self.dtype)} damages {self.path}",
            f"`*-true` precision casts every float in a batch, and moves these values, of up to"
            f" {number(self.largest)}, by up to {number(self.error)}."
            f" {self.difference.against('the uncast batch')}",
            "Use mixed precision, or pass this input as integers, or encode it in the dataset.",
            why_uncured="No promotion cures it: the step does not get the tensor as it was cast.",
        )


@dataclass(frozen=True)
class BufferRounding(DriftCause):
    name: str
    others: int
    """Buffers of the same name in other modules."""
    dtype: torch.dtype
    difference: Difference

    def explain(self, fault: Fault, where: str) -> Explanation:
        others = f", and {self.others} more of that name" if self.others else ""
        return Explanation(
            f"the cast to {name_of(self.dtype)} damages the buffer {self.name}{others}",
            f"`*-true` precision casts every buffer. {self.difference.against('the uncast buffer')}",
            "Use mixed precision, or compute these values in fp32 inside `forward`.",
            why_uncured="No promotion cures it, since the digits are lost before the step begins.",
        )


def uncast_buffers(module: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Copies on the host of the buffers that a cast to `dtype` is about to change."""
    found = {}
    for name, buffer in module.named_buffers():
        is_plain = type(buffer) is Tensor and buffer.layout is torch.strided and not buffer.is_meta
        if is_plain and buffer.dtype in (torch.float32, torch.float64) and buffer.nbytes <= _LARGEST:
            values = buffer.detach().to("cpu", torch.float32, copy=True)
            if not torch.equal(values.to(dtype).float(), values):
                found[unwrapped(name)] = values
    return found


def _uncast_inputs(step: RecordedStep, uncast: Mapping[str, Tensor]) -> dict[str, dict[int, Change]]:
    """Returns, for each of these tensors, the changes that give its values back to the inputs that hold its cast."""
    by_size = defaultdict(list)
    for index, found in step.tape.inputs.items():
        if found.values.dtype is step.low_dtype and found.weight is None and has_storage(found.values):
            by_size[len(whole_storage(found.values))].append(index)
    changes: dict[str, dict[int, Change]] = defaultdict(dict)
    for name, tensor in uncast.items():
        if not (by_size.get(tensor.numel()) and has_storage(tensor)):
            continue
        values = whole_storage(tensor.detach().to("cpu", torch.float32, copy=True))
        for index in by_size[tensor.numel()]:
            if torch.equal(whole_storage(step.tape.inputs[index].values).cpu(), values.to(step.low_dtype)):
                changes[name][index] = partial(_moved, values)
    return changes


def _moved(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device, copy=True)


def _is_fault(reference: Reference, difference: Difference, first_loss: float) -> bool:
    error = difference.error
    return error > LARGE_ERROR and (difference.is_grossly_wrong(first_loss) or reference.is_over_jitter(error))


def _confirm(step: RecordedStep, first_loss: float) -> Fault | None:
    low_dtype, batch = step.low_dtype, step.raw_batch.items()
    parts = {path: tensor for path, tensor in batch if tensor.is_floating_point() and tensor.dtype is not low_dtype}
    changes = _uncast_inputs(step, {**parts, **step.uncast_buffers})
    if not (names := next(filter(None, step.ranks.gather(list(changes))), None)):
        return None

    def with_cast(cast: Collection[str]) -> dict[int, Change]:
        rounded = {index for name in cast for index in changes[name]}
        return {n: change for some in changes.values() for n, change in some.items() if n not in rounded}

    reference = Reference.of(step, with_cast(())) if step.trained else wrong_output(step, step.in_fp32, with_cast(()))
    if reference is None:
        return None
    difference = reference.difference(step.in_fp32)
    if step.trained and not _is_fault(reference, difference, first_loss):
        return None
    alike: dict[str, list[str]] = defaultdict(list)
    for name in names:
        alike[name.rpartition(".")[2] if name in step.uncast_buffers else name].append(name)
    groups = list(alike.values())[:_MAX_PARTS]
    name, *others = max(groups, key=lambda group: reference.error(everything, with_cast(group)))
    if name in step.uncast_buffers:
        site = Site((owner_of(name, step.layers) or (None,))[0], "to")
        return Fault("silent_error", BufferRounding(name, len(others), low_dtype, difference), site)
    tensor = parts.get(name, torch.zeros(1))
    error = float((tensor.to(low_dtype).to(tensor.dtype) - tensor).nan_to_num(0, 0, 0).abs().max())
    largest = float(tensor.nan_to_num(0, 0, 0).abs().max())
    cause = BatchRounding(name, low_dtype, difference, largest, error)
    fault = step.ranks.gather(Fault("silent_error", cause, Site(None, "to")))[0]
    return replace(fault, search=_search(step, reference, changes[name], {name: tensor}, difference.error))


def _search(
    step: RecordedStep, reference: Reference, inputs: Collection[int], uncast: Mapping[str, Tensor], error: float
) -> CureSearch:
    """The cure is to promote the modules that read these inputs, and to give them the `uncast` values."""

    def judge(tried: RecordedStep) -> Judgement:
        if not tried.is_sound:
            return Judgement(False, broken=True)
        changes = {n: change for some in _uncast_inputs(tried, uncast).values() for n, change in some.items()}
        left = replace(Reference.of(tried, changes), output=reference.output).distance(tried.real)
        return Judgement(left <= LEFT_WHEN_CURED * error)

    readers = [
        operation.site.module or WHOLE_STEP
        for operation in step.tape.operations
        if any(value.storage in inputs for value in operation.operands)
    ]
    modules = [module for some in step.ranks.gather(readers) for module in some] or [WHOLE_STEP]
    switches = frozenset({UNCAST_BATCH})
    return CureSearch(
        start=step.policy, modules=modules, judge=judge, scale=step.scale, range_fault=False, switches=switches
    )


class HarmfulCast(ScheduledDetector):
    """The reference check cannot see this, since its replay reads the same cast batch and buffers."""

    in_evaluation = True

    def suspects(self, measured: Measurements, low_dtype: torch.dtype) -> bool:
        return measured.was_cast and self._is_due(measured)

    def confirm(self, step: RecordedStep, measured: Measurements, *, locates: bool = True) -> Fault | None:
        self._note_look(step, measured)
        return _confirm(step, self._first_loss)
