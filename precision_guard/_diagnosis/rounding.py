"""Rounding in the model that ruins a task."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from precision_guard._diagnosis.blame import blame, lines_that_matter
from precision_guard._diagnosis.detector import ScheduledDetector
from precision_guard._diagnosis.faults import (
    CureSearch,
    Difference,
    DriftCause,
    Explanation,
    Fault,
    RoundedValues,
    call_at,
    listed,
    number,
)
from precision_guard._diagnosis.loss_scale import VanishingGradients
from precision_guard._diagnosis.overflow import HiddenOverflow
from precision_guard._diagnosis.recorded import Deviation, RecordedStep
from precision_guard._diagnosis.reference import LARGE_ERROR, Reference
from precision_guard._model.arithmetic import is_lowered
from precision_guard._model.layers import WHOLE_STEP, ancestors
from precision_guard._model.sites import Site
from precision_guard._numerics.formats import name_of
from precision_guard._policy.policy import NO_TF32, OWN, Policy
from precision_guard._policy.search import Judgement
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.recording import EXIT, RESULT, Outputs
from precision_guard._tape.replay import Change
from precision_guard._tape.tape import Operation, Output, Tape, View

# Healthy leaves mostly drift by less than one epsilon.
LEAF_DRIFT_IN_EPS = 16
# Values that are rounded by this share of their spread are a constant, with nothing left to learn.
_CONSTANT = 0.5
# The share of the error that a cure may leave.
LEFT_WHEN_CURED = 0.1
_LISTED_LINES = 4
# An output that is off by this share is wrong, whatever a cure costs.
_WRONG = 0.5
# Outputs that are looked at, the worst first.
_JUDGED = 3
# An output with fewer elements may be near zero by chance or by design, and must be off by this many epsilons.
_FEW, _LEAST_IN_EPS = 16, 4
# The error that a cure may leave. Evaluation is a small part of a run, so its cures can be thorough.
_LEFT_WHEN_CURED = 0.03


@dataclass(frozen=True)
class Rounding(DriftCause):
    dtype: torch.dtype
    difference: Difference
    sites: tuple[Site, ...] = ()
    """The fewest lines whose rounding matters, the worst first."""
    error_left: float = 0.0
    """Of the gradient, with those lines in fp32."""
    values: RoundedValues | None = None
    """Those that the worst line rounds."""

    def explain(self, fault: Fault, where: str) -> Explanation:
        detail, edit = self.difference.against("fp32"), "compute this in fp32"
        calls = list(map(call_at, {site.source: site for site in reversed(self.sites)}.values()))[::-1]
        if len(calls) == 1:
            detail += f" With that line in fp32, it differs by {self.error_left:.1%}."
        elif calls:
            lines = listed(calls, _LISTED_LINES)
            detail += f" With these lines in fp32, it differs by {self.error_left:.1%}: {lines}."
            edit = "compute these lines in fp32"
        if (values := self.values) is not None:
            amounts = f"of up to {number(values.largest)} by up to {number(values.error)}"
            detail = f"{call_at(fault.site)} rounds values {amounts}. {detail}"
            edit += ", or take out the large offset that these values share" if values.has_offset else ""
        elif calls:
            detail = f"{call_at(fault.site)} rounds its values. {detail}"
        spoiled = "results" if self.difference.output else "gradients"
        return Explanation(f"{name_of(self.dtype)} rounding in {where} spoils the {spoiled}", detail, edit=edit)


def _has_drifting_leaf(measured: Measurements, low_dtype: torch.dtype) -> bool:
    far = LEAF_DRIFT_IN_EPS * torch.finfo(low_dtype).eps
    return any(drift.relative_error > far for drift in measured.drifts.values())


def _is_fault(step: RecordedStep, reference: Reference, difference: Difference, first_loss: float) -> bool:
    """A large error alone is none: a healthy ResNet-50 has one of over 100%."""
    error = difference.error
    if not (error > LARGE_ERROR and reference.matters):
        return False
    if difference.is_grossly_wrong(first_loss) or reference.is_over_floor(error) or reference.is_over_jitter(error):
        return True
    if not difference.is_grossly_wrong():
        return False
    # The loss has fallen to where 16 bits end. Then the task is learned, unless all that was learned is an offset.
    values = blame(step, reference, lines_that_matter(step, reference, LEFT_WHEN_CURED * error)).values
    return values is not None and values.has_offset and values.share_of_spread < _CONSTANT


def _receiver(module: str, policy: Policy) -> str:
    """A promoted module only rounds as it hands its result on. The module that gets it must then keep it wide."""
    return next((name for name in (module, *ancestors(module)) if not policy.covers(name, OWN)), module)


def with_blame(step: RecordedStep, reference: Reference, difference: Difference, allowed: float) -> Fault:
    """Returns the fault with the lines that cause it. `allowed` is the error that a cure may leave."""
    found = blame(step, reference, lines_that_matter(step, reference, allowed))

    def judge(tried: RecordedStep) -> Judgement:
        if not tried.is_sound:
            return Judgement(False, broken=True)
        its_reference, policy = reference.for_another(tried), tried.policy
        left = its_reference.difference(tried.real).error

        def culprits() -> Iterator[str]:
            modules = [line.module or WHOLE_STEP for line in lines_that_matter(tried, its_reference, allowed)]
            yield from (_receiver(m, policy) if policy.width_of(m) == "fp32" else m for m in modules)

        return Judgement(left <= allowed, culprits(), broken=math.isnan(left))

    search = CureSearch(
        start=step.policy,
        modules=[site.module or WHOLE_STEP for site in found.sites] or [WHOLE_STEP],
        judge=judge,
        scale=step.scale,
        range_fault=False,
        switches=frozenset({NO_TF32} if step.ranks.any(is_lowered()) else ()),  # TF32 rounds as much as fp16 does.
    )
    cause = Rounding(step.low_dtype, difference, tuple(found.sites), found.error_left, found.values)
    return Fault("silent_error", cause, next(iter(found.sites), Site(WHOLE_STEP)), search=search)


class WrongGradient(ScheduledDetector):
    """The reference check."""

    def suspects(self, measured: Measurements, low_dtype: torch.dtype) -> bool:
        return measured.uses_16_bits and (self._is_due(measured) or _has_drifting_leaf(measured, low_dtype))

    def confirm(self, step: RecordedStep, measured: Measurements, *, locates: bool = True) -> Fault | None:
        self._note_look(step, measured)
        reference = Reference.of(step)
        difference = reference.difference(step.real)
        step.gradient_error = difference.error
        if not _is_fault(step, reference, difference, self._first_loss):
            return None
        # Rounding is what is left when the causes that have a name of their own are ruled out.
        for other in (HiddenOverflow(), VanishingGradients()):
            if other.suspects(measured, step.low_dtype) and (fault := other.confirm(step, measured)):
                return fault
        if not locates:
            return Fault("silent_error", Rounding(step.low_dtype, difference))
        return with_blame(step, reference, difference, LEFT_WHEN_CURED * difference.error)


# Rounding that spoils what any step stores, or what an evaluation step returns or logs.
#
# Each output is compared with the tape in fp32. One that follows from a choice, such as an `argmax`, differs in a
# healthy model too, whenever a near-tie flips. So it counts only where shaking the weights by far more than 16 bits
# would does not move it.


def _is_choice(operation: Operation) -> bool:
    """Returns whether it makes integers or flags of rounded values. A test for inf or NaN chooses nothing."""
    tests_for_inf = any(isinstance(value, float) and math.isinf(value) for value in operation.args)
    return not (
        tests_for_inf
        or operation.kernel.name in ("isnan", "isinf")
        or len(set(operation.operands)) < len(operation.operands)
    )


def after_choices(tape: Tape) -> set[Hashable]:
    """The labels of the outputs that depend on one."""
    rounded: set[int] = set()
    chosen: set[int] = set()
    for entry in tape.needed:
        if isinstance(entry, Output):
            continue
        operands = {value.storage for value in entry.operands}
        is_rounded = entry.has_16_bits or not rounded.isdisjoint(operands)
        for value in filter(None, (*entry.results, *entry.written)):
            is_float = not isinstance(value, View) or value.dtype.is_floating_point or value.dtype.is_complex
            if is_rounded and is_float:
                rounded.add(value.storage)
            if not chosen.isdisjoint(operands) or (is_rounded and not is_float and _is_choice(entry)):
                chosen.add(value.storage)
    return {entry.label for entry in tape.needed if isinstance(entry, Output) and entry.value.storage in chosen}


def wrong_output(step: RecordedStep, found: Outputs, changes: Mapping[int, Change] | None = None) -> Reference | None:
    """The reference for the worst of the outputs that are at fault. `changes` are as for that."""
    whole = Reference.of(step, changes)
    least = _LEAST_IN_EPS * torch.finfo(step.low_dtype).eps
    given = [] if step.trained else [label for label in whole.true.parts if label[0] in (RESULT, EXIT)]
    deviations = step.deviations(found, whole.true, given + whole.true.stored_labels())
    suspects: list[tuple[Any, Deviation]] = [
        (key, d) for key, d in deviations.items() if LARGE_ERROR < d.share < math.inf
    ]
    suspects = [(label, d) for label, d in suspects if d.elements >= _FEW or d.error > least]
    chosen = set().union(*step.ranks.gather(after_choices(step.tape))) if suspects else set()
    if step.trained:  # One batch decides, so a count that a few ties have moved is no evidence.
        suspects = [(label, d) for label, d in suspects if label not in chosen or d.error > _FEW]
        step.doubtful = next((f"`{label[1][0]}`" for label, _ in suspects if label not in chosen), None)
    has_weights = step.ranks.any(any(value.weight for value in step.tape.inputs.values()))
    for label, deviation in sorted(suspects, key=lambda pair: -pair[1].share)[:_JUDGED]:
        reference, error = whole.of_output(label, deviation.size), deviation.share
        is_plainly_wrong = error > _WRONG and not step.trained
        if label not in chosen and (
            is_plainly_wrong or (deviation.elements >= _FEW and reference.is_over_floor(error))
        ):
            return reference
        if (has_weights or error > _WRONG) and reference.is_over_shaking(error):
            return reference
    return None


class WrongOutput(ScheduledDetector):
    streak = 1
    """A result goes to the user, or may be cached for good, so it cannot wait for two more batches."""
    in_evaluation = True

    def suspects(self, measured: Measurements, low_dtype: torch.dtype) -> bool:
        return measured.uses_16_bits and measured.reference_due

    def confirm(self, step: RecordedStep, measured: Measurements, *, locates: bool = True) -> Fault | None:
        step.is_compared = not step.trained
        if (reference := wrong_output(step, step.real)) is None:
            return None
        difference = reference.difference(step.real)
        allowed = min(_LEFT_WHEN_CURED, LEFT_WHEN_CURED * difference.error)
        return with_blame(step, reference, difference, allowed)
