"""Totals that a step adds to in 16 bits, from batch to batch. In bf16 such a sum stops growing at 256 terms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from precision_guard import _torch_internals as internals
from precision_guard._cures.updates.names import policy_for
from precision_guard._diagnosis.detector import ScheduledDetector
from precision_guard._diagnosis.faults import DriftCause, Explanation, Fault, call_at, number, shared
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._model.layers import WHOLE_STEP
from precision_guard._numerics.formats import LOW_DTYPES, name_of
from precision_guard._policy.policy import OWN, Entry, Policy, total_switch
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.recording import Outputs, Stored
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.tape import Operation, Output, View, whole_storage

# A total is cured once a step of its type is this share of a term. That is after 12 terms in bf16 and 96 in fp16, when
# its error is still under 1%.
_COARSE = 3 / 32
# The share of the terms' size by which they must make the total grow. A balance that swings around zero is no total.
_GROWING = 0.5
# These take a total in fp32 beside a term in 16 bits. The others need the term widened too.
_ADDITIONS = frozenset({"add", "sub", "addcmul", "addcdiv"})
_SCATTERED_ADDITIONS = frozenset({"index_add", "scatter_add", "addmm", "addmv", "addr", "addbmm"})
_COPIES = frozenset({"copy", "to_copy", "to", "clone"})


@dataclass(frozen=True)
class CoarseTotal(DriftCause):
    subject: str
    dtype: torch.dtype
    total: float
    term: float

    def explain(self, fault: Fault, where: str) -> Explanation:
        return Explanation(
            f"the {name_of(self.dtype)} {self.subject} is about to stop growing",
            f"{call_at(fault.site)} adds about {number(self.term)} to {number(self.total)}. Each term will be rounded"
            f" more, and lost once the total is near {number(2 * self.term / torch.finfo(self.dtype).eps)}.",
            edit="keep the total in fp32",
            why_uncured="No module of the model holds it.",
        )


class _Sum(NamedTuple):
    start: int
    """The input that it began as."""
    addition: Operation | None = None


def _sums_in(step: RecordedStep) -> dict[int, _Sum]:
    """Returns the storages that hold a 16-bit input of the step, with only terms added to it."""
    batch = {address_of(tensor) for tensor in step.batch.values() if has_storage(tensor)}
    starts = {
        index
        for index, found in step.tape.inputs.items()
        if found.values.dtype in LOW_DTYPES and not found.weight and found.address not in batch
    }
    sums = {index: _Sum(index) for index in starts}
    for operation in step.tape.operations:
        name = operation.kernel.name
        is_accumulating = name == "index_put" and operation.kernel.argument("accumulate", operation.args, {})
        sources = [sums[value.storage] for value in operation.operands[:2] if value.storage in sums]
        if name == "copy":
            sources = [sums[value.storage] for value in operation.operands[1:2] if value.storage in sums]
        for target in filter(None, (*operation.results, *operation.written)):
            if sources and name in _COPIES:
                sums[target.storage] = sources[0]
            elif sources and (name in _ADDITIONS or name in _SCATTERED_ADDITIONS or is_accumulating):
                sums[target.storage] = _Sum(sources[0].start, operation)
            else:
                sums.pop(target.storage, None)
    return sums


def _is_buffer(step: RecordedStep, stored: Stored) -> bool:
    return stored.module is not None and stored.attribute in internals.own_buffers(step.layers.modules[stored.module])


def _cure(step: RecordedStep, stored: Stored, view: View, addition: Operation) -> Policy | None:
    """Code that casts the total, or needs it in the type of other tensors, is promoted with it."""
    if stored.module is None:
        return None
    if step.trained and _is_buffer(step, stored):  # Checkpoints then keep its digits.
        return step.policy | policy_for([stored.name], step.layers, buffers=True)
    users = [one for one in step.tape.operations if any(value.storage == view.storage for value in one.operands)]
    users = [one for one in users if one is not addition and one.kernel.name not in _COPIES and one.site.source]
    is_cast_back = not addition.written and all(value != view for value in addition.results)
    if is_cast_back or addition.kernel.name not in _ADDITIONS:
        users.append(addition)
    total = Policy({stored.module: Entry(switches=frozenset({total_switch(stored.attribute)}))})
    return step.policy | total | Policy.promoting({one.site.module or WHOLE_STEP: OWN for one in users})


def _coarse_totals(step: RecordedStep, in_fp32: Outputs) -> Iterator[Fault]:
    sums = _sums_in(step)
    for output in (entry for entry in step.tape.entries if isinstance(entry, Output) and entry.label in step.stored):
        view, (start, addition) = output.value, sums.get(output.value.storage, _Sum(0))
        if addition is None or not isinstance(view, View) or view.dtype not in LOW_DTYPES:
            continue
        earlier = step.tape.inputs[start]
        is_replaced = start == view.storage or earlier.address not in step.held
        if not is_replaced or len(values := whole_storage(earlier.values)) < view.end:
            continue
        step.has_total = True
        before = Outputs()
        before.add(output.label, values.as_strided(view.size, view.stride, view.offset))
        old = before.parts[output.label]
        terms = (in_fp32.parts[output.label] - old).nan_to_num(0, 0, 0)
        total, term = float(old[terms != 0].abs().mean()), float(terms[terms != 0].abs().mean())
        is_growing = (terms * old.sign()).sum() > _GROWING * terms.abs().sum()
        if is_growing and torch.finfo(view.dtype).eps * total > _COARSE * term:
            stored = step.stored[output.label]
            cause = CoarseTotal(
                f"{'buffer' if _is_buffer(step, stored) else 'total'} {stored.name}", view.dtype, total, term
            )
            yield Fault("lost_updates", cause, addition.site, _cure(step, stored, view, addition))


class GrowingTotal(ScheduledDetector):
    streak = 1
    in_evaluation = True

    def suspects(self, measured: Measurements, low_dtype: torch.dtype) -> bool:
        return measured.uses_16_bits and measured.reference_due

    def confirm(self, step: RecordedStep, measured: Measurements, *, locates: bool = True) -> Fault | None:
        """Returns the first coarse total, with the cure of all."""
        in_fp32 = step.in_fp32  # All ranks replay together.
        local_faults = list(_coarse_totals(step, in_fp32)) if step.stores_16_bits else []
        faults = shared(step.ranks, local_faults)  # It keeps one for each line, which may add to several totals.
        local_cures = [fault.cure for fault in local_faults if fault.cure is not None]
        cures = [cure for rank_cures in step.ranks.gather(local_cures) for cure in rank_cures]
        curable = [replace(fault, cure=Policy.union(cures)) for fault in faults if fault.cure is not None]
        return next(iter(curable + faults), None)
