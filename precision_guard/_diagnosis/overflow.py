"""Diagnosing a step that overflowed, in the open or behind a finite result."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from precision_guard._diagnosis import faults
from precision_guard._diagnosis.detector import Detector
from precision_guard._diagnosis.faults import CureSearch, Fault, brief, shared
from precision_guard._diagnosis.recorded import RecordedStep, Trial
from precision_guard._diagnosis.tracer import Origin, Trace, row_count, rows_of, trace, without_rows
from precision_guard._model.layers import WHOLE_STEP, Layers
from precision_guard._model.sites import Site, site_of_error
from precision_guard._numerics.finite import all_finite
from precision_guard._numerics.formats import LOW_DTYPES, dtype_of_cast_error, is_cast_error
from precision_guard._policy.policy import ALL_FP32, Policy
from precision_guard._policy.search import Judgement
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.recording import RESULT
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.replay import everything
from precision_guard._torch_internals import stored_values

# Leaf drift that suggests an overflow inside the layer. Healthy leaves reach 43 epsilons, and such faults start at 181.
HIDDEN_DRIFT_IN_EPS = 100
# A loss that has grown to this many times its first value is diverging.
DIVERGED = 100.0
# No healthy network holds a value this large.
_ABSURD = 1e12


def diagnose(step: RecordedStep, trial: Trial, recent_losses: Sequence[float] = ()) -> Fault:
    """Finds the fault of a pass that raised, or whose results or gradients are not finite.

    The step runs again only where its tape is not finite in fp32 either, since real fp32 may take another branch.
    """
    found = trace(step)
    if step.is_sound and not found.faults:
        return Fault("unknown", faults.NotReproduced())
    if step.health.raised and not _has_large_constant(step):  # Some code raises under any tape.
        return in_the_data(step, found) or Fault("unknown", faults.Unknown(brief(step.error)))
    has_tape = not step.ranks.any(step.tape.failure is not None)
    widened = trace(step, everything)
    if not (has_tape and widened.finite):
        in_data = in_the_data(step, found)
        if in_data and has_tape and not step.ranks.any(any(not origin.is_mask for origin in found.origins)):
            return replace(in_data, only_in_loss=widened.finite_gradients and bool(step.trained))
        in_fp32 = trial(ALL_FP32, step.scale)
        # Some kernels refuse fp32. Bad data is still bad.
        if other := in_data if in_fp32.health.raised else _not_from_precision(in_fp32, recent_losses):
            return other
    in_gradients = step.health.forward_ok and not step.health.finite_gradients
    unlocated = Fault("backward_overflow" if in_gradients else "forward_overflow", faults.Unlocated(), Site(WHOLE_STEP))
    return with_search(step, found.faults or [unlocated], recent_losses)


def diagnose_early_end(trial: Trial, policy: Policy) -> Fault | None:
    """Finds the fault of a step that raised, or gave no loss. `None` unless it does so again, and does not in fp32."""
    if not trial(ALL_FP32, 1.0).is_sound:
        return None
    step = trial(policy, 1.0)
    found = [] if step.is_sound else trace(step).faults
    return with_search(step, found) if found else None


def of_cast_error(error: BaseException, layers: Layers) -> Fault:
    return Fault("cast_error", faults.LargeConstant(dtype_of_cast_error(error), None), site_of_error(error, layers))


def _not_from_precision(in_fp32: RecordedStep, recent_losses: Sequence[float]) -> Fault | None:
    """Returns the fault of a pass in fp32, unless that is finite or still computes the value in 16 bits."""
    found = trace(in_fp32)
    growth = loss_growth(recent_losses, in_fp32.health.loss)
    if found.finite or in_fp32.is_empty or (growth <= DIVERGED and in_fp32.ranks.any(found.in_narrow_type)):
        return None
    return explain(in_fp32, found, growth)


def of_other_cause(step: RecordedStep, recent_losses: Sequence[float]) -> Fault | None:
    """Returns the fault of a step that is not finite, where its tape alone shows that precision has no part in it."""
    found = trace(step)
    if not step.trained and not step.ranks.any(bool(found.origins) or found.first_nan is not None):
        return Fault("not_precision", faults.Unlocated())
    if step.ranks.any(any(origin.cause.value is not None and not origin.is_mask for origin in found.origins)):
        return None
    in_fp32 = trace(step, everything)
    if in_fp32.finite or step.ranks.any(in_fp32.in_narrow_type):
        return None
    return explain(step, in_fp32, loss_growth(recent_losses, math.nan))


def with_search(step: RecordedStep, found: list[Fault], recent_losses: Sequence[float] = ()) -> Fault:
    """Returns the first of a step's faults, with the search for a cure of them all."""
    search = CureSearch(
        start=step.policy,
        modules=[fault.site.module or WHOLE_STEP for fault in found],
        judge=partial(_judge, step.scale, step.health.raised and not _has_large_constant(step)),
        scale=step.scale,
        range_fault=True,
        explain_failure=None if step.is_sound else partial(_explain_failure, recent_losses),
    )
    return replace(found[0], rows=_rows(step, found[0]), search=search)


def without_tape(fault: Fault, policy: Policy) -> Fault:
    """Returns a fault that was found in a step which cannot run again, with the search for its cure."""
    modules = [fault.site.module or WHOLE_STEP]
    search = CureSearch(start=policy, modules=modules, judge=partial(_judge, 1.0, False), scale=1.0, range_fault=True)
    return replace(fault, search=search)


def _judge(scale: float, blames_errors: bool, tried: RecordedStep) -> Judgement:
    """Finds a pass cured if nothing overflows in it at that loss scale, not even behind a finite result.

    An exception means that the promotion does not fit, unless it `blames_errors`, since the fault was one.
    """
    tried = tried.at_scale(scale)
    found = trace(tried)
    if tried.health.raised and not (found.faults and (blames_errors or _has_large_constant(tried))):
        return Judgement(False, broken=True)
    is_known = tried.is_sound or (tried.health.forward_ok and not tried.is_empty and _can_rescale(tried))
    return Judgement(is_known and found.finite and not found.faults, _culprits(tried, found))


def _has_large_constant(step: RecordedStep) -> bool:
    return step.ranks.any(step.error is not None and is_cast_error(step.error))


def _can_rescale(tried: RecordedStep) -> bool:
    return tried.is_rescaled and not tried.ranks.any(tried.tape.failure is not None)


def _culprits(tried: RecordedStep, found: Trace) -> Iterator[str]:
    """The first overflow hides the others, so a replay that repairs it looks past it."""
    yield from (fault.site.module or WHOLE_STEP for fault in found.faults)
    if not found.finite:
        harmless = {origin.site for origin in trace(tried, everything).origins}
        yield from (fault.site.module or WHOLE_STEP for fault in trace(tried, repairs=True, harmless=harmless).faults)


def _explain_failure(recent_losses: Sequence[float], fault: Fault, in_fp32: RecordedStep) -> Fault:
    if in_fp32.health.raised:
        return replace(fault, kind="unknown", fp32_error=brief(in_fp32.error))
    return _not_from_precision(in_fp32, recent_losses) or replace(fault, needs_wider_weights=not in_fp32.is_sound)


def _rows(step: RecordedStep, fault: Fault) -> tuple[int, ...] | None:
    """Returns the rows of the batch without which the operation no longer overflows."""
    is_mine = fault.rank in (None, step.ranks.rank)
    for rows in fault.cause.possible_rows if isinstance(fault.cause, faults.Overflow) else ():
        origins = trace(step, changes=without_rows(step, rows) if is_mine else None).origins
        if not step.ranks.any(is_mine and any(origin.site == fault.site for origin in origins)):
            return rows
    return None


class HiddenOverflow(Detector):
    """Finds an overflow that a later operation turns into a finite and wrong result."""

    in_evaluation = True

    def suspects(self, measured: Measurements, low_dtype: torch.dtype) -> bool:
        far = HIDDEN_DRIFT_IN_EPS * torch.finfo(low_dtype).eps
        has_drift = any(drift.relative_error > far for drift in measured.drifts.values())
        return measured.overflowed or (has_drift and low_dtype is torch.float16)  # bf16 ends where fp32 does.

    def confirm(self, step: RecordedStep, measured: Measurements, *, locates: bool = True) -> Fault | None:
        step = step.at_scale(min(step.scale, 1.0))  # What overflows only at a higher scale is the scaler's business.
        found = trace(step).faults
        return with_search(step, found) if found and found[0].kind == "silent_error" else None


# Naming the cause of a step that no promotion makes finite.


def loss_growth(recent: Sequence[float], now: float) -> float:
    """Returns how many times the loss has grown over its median, which neither one small nor one large loss moves."""
    losses = list(recent)
    if len(losses) < 2 or not (usual := statistics.median(losses)):
        return 1.0
    was_rising = losses[-1] > 2 * statistics.median(losses[:-1])  # Otherwise `now` may be one odd batch.
    return max(losses[-1], abs(now) if was_rising and math.isfinite(now) else 0.0) / usual


def explain(step: RecordedStep, in_fp32: Trace, growth: float) -> Fault:
    """Returns the fault of a step that is not finite in fp32 either."""
    fault = _in_this_batch(step, in_fp32, has_other_cause=in_fp32.first is not None)
    fault = fault or (_in_the_weights(step, in_fp32) if in_fp32.first is None else _of_operation(in_fp32.first, growth))
    only_in_loss = in_fp32.finite_gradients and bool(step.trained)
    # Sharded gradients carry one rank's NaN to all, so a rank with a nonfinite loss speaks first.
    for speaks in (RESULT in in_fp32.spoiled, bool(in_fp32.spoiled), True):
        if found := shared(step.ranks, [fault] if fault and speaks else []):
            return replace(found[0], only_in_loss=only_in_loss)
    return Fault("not_precision", faults.Unlocated(), only_in_loss=only_in_loss)


def in_the_data(step: RecordedStep, traced: Trace) -> Fault | None:
    """Returns the fault of a batch that is not finite, on any rank that this has spoiled."""
    is_spoiled = bool(traced.spoiled) or step.tape.failure is not None or step.error is not None
    mine = _in_this_batch(step, traced, has_other_cause=True) if is_spoiled else None
    return next(iter(shared(step.ranks, [mine] if mine else [])), None)


def _in_this_batch(step: RecordedStep, traced: Trace, *, has_other_cause: bool) -> Fault | None:
    batch = {path: step.as_read(tensor) for path, tensor in step.batch.items()}
    return in_batch(batch, step.raw_batch, traced.first_nan, has_other_cause=has_other_cause)


def in_batch(
    batch: Mapping[str, Tensor], raw: Mapping[str, Tensor], first_nan: Site | None, *, has_other_cause: bool
) -> Fault | None:
    """`raw` is the batch before a `*-true` precision cast it."""
    site = replace(first_nan or Site(), module=None)
    for path, tensor in batch.items():
        if not tensor.is_floating_point() or all_finite([tensor]):
            continue
        values = stored_values(tensor)
        is_by_row = values is tensor and tensor.dim() and len(tensor) == row_count(batch)
        is_bad = values.isnan() if values.isnan().any() else values.isinf()
        rows = rows_of(is_bad) if is_by_row else None
        if tensor.dtype in LOW_DTYPES and path in raw and all_finite([raw[path]]):
            cause = faults.BatchOverflow(path, tensor.dtype, float(raw[path].abs().max()))
            return Fault("forward_overflow", cause, replace(site, op="to"), rows=rows)
        nans = int(values.isnan().sum())
        # -inf in a batch may be a mask, and is blamed only for want of another cause.
        if nans or not has_other_cause or not all_finite([values.clamp(min=0)]):
            count = nans or int(values.isinf().sum())
            return Fault(
                "not_precision", faults.BadBatch(path, count, values.numel(), is_nan=bool(nans)), site, rows=rows
            )
    return None


def _in_the_weights(step: RecordedStep, traced: Trace) -> Fault | None:
    read = {found.address for found in step.tape.inputs.values()}
    for name, module in step.layers.modules.items():
        # A buffer that the pass did not read is one that it has made.
        buffers = [
            (key, b) for key, b in module.named_buffers(recurse=False) if has_storage(b) and address_of(b) in read
        ]
        for key, tensor in (*module.named_parameters(recurse=False), *buffers):
            values = stored_values(step.as_read(tensor.data))
            if tensor.is_floating_point() and not all_finite([values.clamp(min=0)]):
                site = replace(traced.first_nan or Site(), module=name)
                return Fault("not_precision", faults.BadWeight(f"{name}.{key}".lstrip("."), tensor.dtype), site)
    return None


def _of_operation(origin: Origin, growth: float) -> Fault:
    has_grown = growth > DIVERGED
    if has_grown or origin.cause.largest_input > _ABSURD:
        cause = faults.Divergence(origin.cause, growth if has_grown else None)
        return Fault("not_precision", cause, replace(origin.site, module=None))
    return Fault("not_precision", faults.OutOfDomain(origin.cause), origin.site)
