"""Following inf and NaN through a replay, from the operation that makes them to where they end.

Each storage that holds such a value is tainted with its origins. For a few operations the tracer also carries what
fp32 would have given, which tells whether a finite result that comes of an overflow is wrong.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._diagnosis.faults import Fault, Kind, LargeConstant, Overflow, Refusal, brief, shared
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._model.layers import WHOLE_STEP
from precision_guard._model.sites import Site
from precision_guard._numerics.finite import all_finite, nonfinite
from precision_guard._numerics.formats import LOW_DTYPES, dtype_of_cast_error, is_cast_error, is_type_error, widened
from precision_guard._numerics.trees import is_dense
from precision_guard._probes.recording import GRADIENT, RESULT, STORED
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.recording import leaves_in
from precision_guard._tape.replay import Change, Widens, call, nothing
from precision_guard._tape.tape import Operation, Output, Tape, Value, View

# Operations for which an overflowed value is followed in fp32. A norm or a similarity takes about five.
FOLLOWED_OPERATIONS = 12
# An element is wrong when it is off by this share of its true value, and by half that share of the tensor's RMS.
WRONG = 0.1
# The factor by which an input may have been scaled on its way from the batch, and still be taken for the same value.
_NEAR = 1000


# Which rows of a batch a fault arose in.


def row_count(batch: Mapping[str, Tensor]) -> int:
    """Returns the length of the batch's first tensor, or 0."""
    return next((len(tensor) for tensor in batch.values() if is_dense(tensor) and tensor.dim()), 0)


def rows_of(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.reshape(len(mask), -1).any(1).nonzero().flatten().tolist())


def possible_rows(mask: Tensor, count: int) -> tuple[tuple[int, ...], ...]:
    """A result may have the batch in its first dimension or its second, or have flattened the two into one."""
    layouts = []
    if count > 1 and mask.dim() and len(mask) % count == 0:
        layouts += [mask.reshape(count, -1), mask.reshape(len(mask) // count, count, -1).transpose(0, 1)]
    if count > 1 and mask.dim() > 1 and mask.shape[1] == count:
        layouts.append(mask.transpose(0, 1))
    return tuple(rows for rows in dict.fromkeys(map(rows_of, layouts)) if len(rows) < count)


def without_rows(step: RecordedStep, rows: tuple[int, ...]) -> dict[int, Change]:
    """Returns the changes to a tape's inputs that put another row of the batch in the places of these."""
    count = row_count(step.batch)
    other = next(row for row in range(count) if row not in rows)
    order = torch.tensor([other if row in rows else row for row in range(count)], device="cpu")
    parts = [t for t in step.batch.values() if type(t) is Tensor and has_storage(t) and t.dim() and len(t) == count]
    changes: dict[int, Change] = {}
    for number, found in step.tape.inputs.items():
        if held := [t for t in parts if address_of(t) == found.address and t.dtype is found.values.dtype]:
            changes[number] = partial(_reordered, held, order)
    return changes


def _reordered(parts: list[Tensor], order: Tensor, storage: Tensor) -> Tensor:
    storage = storage.clone()
    for part in parts:
        if 0 not in part.stride():
            values = storage.as_strided(part.shape, part.stride(), part.storage_offset())
            values.copy_(values[order])
    return storage


# Following inf and NaN through a replay, from the operation that makes them to where they end.


@dataclass(eq=False)
class Origin:
    """An operation that turned finite numbers into inf or NaN."""

    site: Site
    cause: Overflow
    order: int
    wrong: bool = False
    """Whether it led to finite values that are wrong, or had to be repaired."""

    @property
    def is_mask(self) -> bool:
        """Whether it is the lowest value plus a score, or a cast of a very low one."""
        return self.cause.result == -math.inf and self.cause.largest_input >= torch.finfo(self.cause.dtype).max


@dataclass
class _Taint:
    origins: frozenset[Origin]
    finite: bool
    age: int
    end: int = 0
    """How far into the storage it reaches."""
    truth: Tensor | None = None
    """The storage as fp32 would have it, with NaN where that is as the replay has it."""


def _is_followed(value: Value | None) -> bool:
    return isinstance(value, View) and value.dtype.is_floating_point and value.dtype.itemsize > 1 and value.end > 0


def _is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.sum(dtype=torch.float32)) or bool(tensor.isfinite().all())


def _in_order(origins: Collection[Origin]) -> list[Origin]:
    return sorted(origins, key=lambda origin: origin.order)


def _inputs_of(operation: Operation) -> list[Value]:
    """Returns the operands whose values count. Some attention kernels pad their log-sum-exp with +inf."""
    kernel, operands = operation.kernel, list(operation.operands)
    unread = [kernel.argument(name, operation.args, operation.kwargs) for name in ("out", "logsumexp")]
    for value in unread + (operation.args[:1] if kernel.name in ("copy", "fill") and operation.written else []):
        if value in operands:
            operands.remove(value)
    return list(filter(_is_followed, operands))


def _outputs_of(operation: Operation, tensors: Mapping[Value, Tensor], result: Any) -> dict[Any, Tensor]:
    made = [pair for pair in zip(operation.results, leaves_in(result), strict=True) if _is_followed(pair[0])]
    if "attention" in operation.kernel.name and "backward" not in operation.kernel.name:
        made = made[:1]
    return dict(made) or {value: tensors[value] for value in operation.written if _is_followed(value)}


def _fresh(operation: Operation, inputs: list[Tensor], output: Tensor, is_tainted: bool) -> Tensor | None:
    """Returns the non-finite elements that this operation made itself, if any."""
    if any(isinstance(v, float) and not math.isfinite(v) for v in (*operation.args, *operation.kwargs.values())):
        return None
    bad = [tensor for tensor in inputs if not _is_finite(tensor)]
    mask = ~output.isfinite()
    if bad and operation.kernel.is_pointwise:
        mask = reduce(torch.logical_and, (tensor.isfinite().to(mask.device) for tensor in bad), mask)
    elif bad:
        mask = torch.zeros_like(mask)
    if bad and not is_tainted and not any(tensor.isnan().any() for tensor in bad):
        mask |= output.isnan()  # From an intended infinity, such as a row that is all masked.
    return mask if mask.any() else None


class Tracer:
    """Watches one replay.

    Args:
        tape: That of the replay.
        rows: How many the batch has.
        strict: Whether an overflow is wrong once it leads to a NaN, which an `argmax` would hide.
        repairs: Whether a value that is not finite is mended, so that one replay shows the faults behind it.
        harmless: The sites at which fp32 gives such values too.
    """

    def __init__(
        self, tape: Tape, rows: int, *, strict: bool, repairs: bool = False, harmless: Collection[Site] = ()
    ) -> None:
        self.origins: list[Origin] = []
        self.latest: list[Origin] = []
        """The origins of the last value that was not finite."""
        self.first_nan: Site | None = None
        self.behind: dict[str, set[Origin]] = {}
        """For the results and for the gradients, if some are not finite: the origins of those values."""
        self._rows = rows
        self._strict = strict
        self._repairs = repairs
        self._harmless = harmless
        self._taints: dict[int, _Taint] = {}
        self._unseen = {number: found.filled_at for number, found in tape.inputs.items() if found.filled_at}

    def run(self, operation: Operation, tensors: Mapping[Value, Tensor], compute: Callable[[], Any]) -> Any:
        before = {**tensors, **{value: tensors[value].clone() for value in operation.written}}
        result = compute()
        if not operation.kernel.is_empty:
            self._follow(operation, before, _outputs_of(operation, tensors, result))
        return result

    def read(self, output: Output, tensor: Tensor) -> None:
        kind: Any = output.label[0]  # type: ignore[index]
        is_wide = isinstance(output.value, View) and output.value.dtype not in LOW_DTYPES
        if kind == STORED and is_wide and (taint := self._taints.get(output.value.storage)) and not taint.finite:
            for origin in taint.origins:
                origin.wrong |= origin.cause.value is not None and origin.cause.result != -math.inf
        if nonfinite([tensor]) if kind == RESULT else kind == GRADIENT and not all_finite([tensor]):
            self._note_unseen_kernel(output.value, tensor, is_backward=kind == GRADIENT)
            taint = self._taints.get(output.value.storage)
            self.behind.setdefault(kind, set()).update(taint.origins if taint and not taint.finite else ())

    def forget(self, storage: int) -> None:
        self._taints.pop(storage, None)

    def _follow(self, operation: Operation, operands: Mapping[Value, Tensor], outputs: dict[View, Tensor]) -> None:
        inputs = _inputs_of(operation) if operation.kernel.reads_values else []
        for value in inputs:
            self._note_unseen_kernel(value, operands[value], is_backward=operation.is_backward)
        taints = [taint for value in inputs if (taint := self._taints.get(value.storage)) is not None]
        bad = [view for view, output in outputs.items() if not _is_finite(output)]
        if not (bad or taints):
            return
        if self.first_nan is None and any(outputs[view].isnan().any() for view in bad):
            self.first_nan = operation.site
        values = [operands[value] for value in inputs]
        inherited = frozenset(origin for taint in taints if not taint.finite for origin in taint.origins)
        fresh = {view: _fresh(operation, values, outputs[view], bool(inherited)) for view in bad}
        followed = [taint for taint in taints if taint.truth is not None]
        needs_truth = followed or any(mask is not None for mask in fresh.values())
        truths = self._in_fp32(operation, operands) if needs_truth else {}
        age = 1 + min((taint.age for taint in followed), default=0)
        for view, output in outputs.items():
            truth = truths.get(view)
            if view not in fresh:
                self._absorb(view, output, truth, frozenset().union(*(taint.origins for taint in followed)), age)
            elif (mask := fresh[view]) is not None and operation.site not in self._harmless:
                origin = self._originate(operation, values, output, truth, mask)
                self._spread(operation, view, output, truth, inherited | {origin}, 0)
            elif inherited:
                self._spread(operation, view, output, truth, inherited, age)

    def _note_unseen_kernel(self, value: Value, tensor: Tensor, *, is_backward: bool) -> None:
        """Blames a kernel that the tape does not hold for what it gave, unless it may only have passed that on."""
        site = self._unseen.pop(value.storage, None)
        if site is None or site in self._harmless or not isinstance(value, View) or tensor.amax() < math.inf:
            return
        origins = frozenset(origin for origin in self.latest if not origin.is_mask)
        if not origins:
            cause = Overflow(tensor.dtype, is_backward, False, float(tensor.amax()), None, 0.0, 0.0)
            self.origins.append(Origin(site, cause, len(self.origins)))
        self._mark(value, tensor, None, _Taint(origins or frozenset(self.origins[-1:]), False, 0))

    def _in_fp32(self, operation: Operation, operands: Mapping[Value, Tensor]) -> dict[View, Tensor]:
        """Returns what the operation gives on the true values of its operands, where it can be run in fp32."""
        if operation.is_fixed:
            return {}
        wide = {value: self._true_value(value, tensor) for value, tensor in operands.items()}
        try:
            outputs = _outputs_of(operation, wide, call(operation, wide, wide=True))
        except (RuntimeError, TypeError, ValueError, AssertionError):  # The kernel takes 16 bits only.
            return {}
        return {view: tensor.float() for view, tensor in outputs.items() if tensor.shape == view.size}

    def _true_value(self, value: Value, tensor: Tensor) -> Tensor:
        tensor = tensor.to(widened(tensor.dtype), copy=True)
        taint = self._taints.get(value.storage)
        if taint is None or taint.truth is None or not isinstance(value, View):
            return tensor
        taint.truth = _long_enough(taint.truth, value)
        truth = taint.truth.as_strided(value.size, value.stride, value.offset)
        return torch.where(truth.isnan(), tensor, truth).to(tensor.dtype)

    def _originate(
        self, operation: Operation, inputs: list[Tensor], output: Tensor, truth: Tensor | None, mask: Tensor
    ) -> Origin:
        value = None
        if truth is not None and _is_finite(true := truth[mask]):
            value = float(true[true.abs().argmax()])
        extremes = [tensor.nan_to_num(0, 0, 0).abs_().aminmax() for tensor in inputs]
        cause = Overflow(
            dtype=output.dtype,
            backward=operation.is_backward,
            is_cast=operation.kernel.name in ("to_copy", "to", "copy"),
            result=float(output[mask].amax()),
            value=value,
            smallest_input=min((float(smallest) for smallest, _ in extremes), default=0.0),
            largest_input=max((float(largest) for _, largest in extremes), default=0.0),
            possible_rows=() if operation.is_backward else possible_rows(mask, self._rows),
        )
        self.origins.append(Origin(operation.site, cause, order=len(self.origins)))
        return self.origins[-1]

    def _absorb(self, view: View, output: Tensor, truth: Tensor | None, origins: frozenset[Origin], age: int) -> None:
        """Judges a finite result of something that overflowed."""
        if truth is None or not origins:
            return
        truth = torch.where(truth.isfinite(), truth, output.float())
        floor = max(torch.finfo(torch.float16).tiny, WRONG / 2 * float(truth.norm()) / math.sqrt(truth.numel()))
        if not ((output - truth).abs() > (WRONG * truth.abs()).clamp(min=floor)).any():
            return self._mark(view, output, truth, _Taint(origins, True, age))
        for origin in origins:
            # A mask of the lowest value plus a score overflows to -inf, and that is how masks are meant.
            origin.wrong |= origin.cause.result != -math.inf and origin.cause.value is not None
        if self._repairs:
            output.copy_(truth)

    def _spread(
        self,
        operation: Operation,
        view: View,
        output: Tensor,
        truth: Tensor | None,
        origins: frozenset[Origin],
        age: int,
    ) -> None:
        """Taints a result that is not finite, or else repairs it."""
        self.latest = _in_order(origins)
        if self._strict and output.isnan().any():
            for origin in origins:
                origin.wrong |= origin.cause.value is not None and not origin.is_mask
        if self._repairs and not output.amax() < math.inf:
            known = truth if truth is not None and truth.amax() < math.inf else None
            if _repair(output, known):
                for origin in origins:
                    origin.wrong = True
                return self._mark(view, output, None, _Taint(frozenset(), True, 0))
            if known is not None and age and not operation.kernel.is_pointwise and operation.site.module != WHOLE_STEP:
                # Given the true value, this operation would overflow in its turn.
                origins |= {self._originate(operation, [], output, truth, ~output.isfinite())}
            age = 0
        self._mark(view, output, truth, _Taint(origins, False, age))

    def _mark(self, view: View, output: Tensor, truth: Tensor | None, taint: _Taint) -> None:
        old = self._taints.pop(view.storage, None)
        taint.end = view.end
        if old is not None and (view.offset or output.numel() < old.end):  # The rest of the storage keeps what it had.
            origins = old.origins | taint.origins
            finite = old.finite and taint.finite
            taint = _Taint(origins, finite, taint.age, max(old.end, view.end), old.truth)
        if truth is not None and taint.age < FOLLOWED_OPERATIONS and 0 not in view.stride:
            # Only what the overflow changed is followed. Ordinary rounding would add up to a difference of its own.
            agrees = ((output - truth).abs() <= WRONG * truth.abs()) & truth.isfinite() | (output == truth)
            if not agrees.all():
                taint.truth = _long_enough(truth.new_empty(0) if taint.truth is None else taint.truth, view)
                taint.truth.as_strided(view.size, view.stride, view.offset).copy_(truth.masked_fill(agrees, math.nan))
        if not taint.finite or taint.truth is not None:
            self._taints[view.storage] = taint


def _long_enough(truth: Tensor, view: View) -> Tensor:
    return truth if len(truth) >= view.end else torch.cat([truth, truth.new_full((view.end - len(truth),), math.nan)])


def _repair(output: Tensor, truth: Tensor | None) -> bool:
    """Gives a result its true values if they fit its type, or zeros for NaN where there are none."""
    if truth is not None and (truth.to(output.dtype).isfinite() == truth.isfinite()).all():
        output.copy_(truth)
        return True
    if truth is None and output.isnan().any():
        output.nan_to_num_(0, 0, -math.inf)
        return True
    return False


@dataclass(frozen=True)
class Trace:
    """What a traced replay has shown. The first three fields are the same on every rank."""

    faults: list[Fault]
    """The one to blame comes first."""
    finite: bool
    finite_gradients: bool
    origins: list[Origin]
    first: Origin | None
    """The origin of this rank's first fault."""
    first_nan: Site | None
    spoiled: Collection[str]
    """The kinds of this rank's outputs that are not finite."""

    @property
    def in_narrow_type(self) -> bool:
        return self.first is not None and self.first.cause.dtype in LOW_DTYPES


def trace(
    step: RecordedStep, widens: Widens = nothing, changes: Mapping[int, Change] | None = None, **options: Any
) -> Trace:
    """Replays a step under a `Tracer`, which takes the `options`. Without a tape, only the pass's exception shows."""
    tracer = Tracer(step.tape, row_count(step.batch), strict=not step.trained, **options)
    tape = step.tape if step.tape.failure is None else Tape()  # The other ranks' replays may need this one.
    step.replay(lambda *_: None, widens, changes, watch=tracer, tape=tape)
    mine = _faults_in(step, tracer)
    in_results, in_gradients = (step.ranks.any(kind in tracer.behind) for kind in (RESULT, GRADIENT))
    if widens is nothing and not step.is_rescaled:  # The real pass also knows what the tape has missed.
        in_results |= not math.isfinite(step.health.loss) or (step.is_empty and not step.health.raised)
        in_gradients |= not step.health.finite_gradients
    return Trace(
        faults=shared(step.ranks, [_with_large_input(fault, step) for fault, _ in mine]),
        finite=not (in_results or in_gradients),
        finite_gradients=not in_gradients,
        origins=tracer.origins,
        first=mine[0][1] if mine else None,
        first_nan=tracer.first_nan,
        spoiled=tracer.behind.keys(),
    )


def _faults_in(step: RecordedStep, tracer: Tracer) -> list[tuple[Fault, Origin | None]]:
    """Returns this rank's faults, the one to blame first."""
    error = None if isinstance(step.error, torch.OutOfMemoryError | MemoryError) else step.error
    is_refusal = error is not None and not is_cast_error(error)
    ended_early = (error is not None and is_refusal and not is_type_error(error)) or (
        step.is_empty and not step.health.raised
    )
    found: list[tuple[Fault, Origin | None]] = []
    found += [(Fault("cast_error", LargeConstant(one.dtype, one.value), one.site), None) for one in step.refused]
    found += _overflows(tracer, ended_early=ended_early)
    if found or error is None:
        return found
    cause = Refusal(step.low_dtype, brief(error)) if is_refusal else LargeConstant(dtype_of_cast_error(error), None)
    return [(Fault("cast_error", cause, step.error_site), None)]


def _overflows(tracer: Tracer, *, ended_early: bool) -> list[tuple[Fault, Origin | None]]:
    """A pass that `ended_early` raised, or gave no loss."""
    kind: Kind = "forward_overflow" if RESULT in tracer.behind or ended_early else "backward_overflow"
    visible = _in_order(tracer.behind.get(RESULT, tracer.behind.get(GRADIENT, ())))
    if tracer.behind and not visible:  # The trail was lost, in a collective or outside torch.
        visible = [origin for origin in tracer.origins if origin.cause.result != -math.inf][:1]
    if ended_early and not visible:
        visible = [origin for origin in tracer.latest if not origin.is_mask]
    visible = [origin for origin in visible if origin.cause.result != -math.inf] or visible
    hidden = [origin for origin in tracer.origins if origin.wrong and origin not in visible]
    # A hidden overflow that came first is the likelier cause: its zeros are divided by later.
    earlier = [o for o in hidden if visible and o.order < visible[0].order and visible[0].cause.value is None]
    found: list[tuple[Fault, Origin | None]] = [(Fault(kind, o.cause, o.site), o) for o in (*earlier, *visible)]
    return found + [(Fault("silent_error", o.cause, o.site), o) for o in hidden if o not in earlier]


def _with_large_input(fault: Fault, step: RecordedStep) -> Fault:
    """Names the part of the batch that held the value, where an input was too large for the type from the start."""
    cause = fault.cause
    if not isinstance(cause, Overflow) or cause.backward or cause.largest_input <= torch.finfo(cause.dtype).max:
        return fault
    for path, tensor in step.batch.items():
        values = internals.stored_values(step.as_read(tensor).detach())
        if values.numel() and not values.is_complex():
            largest = float(values.float().nan_to_num(0, 0, 0).abs().amax())
            if largest > torch.finfo(cause.dtype).max and _NEAR > largest / cause.largest_input > 1 / _NEAR:
                return replace(fault, large_input=(path, largest))
    return fault
