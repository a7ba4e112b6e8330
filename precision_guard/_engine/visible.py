"""Finding the fault of a step that raised, is not finite, or gave no loss.

Many such steps are harmless: a scaler's ordinary skip, a mean over nothing, a batch that the user leaves out. So the
user's code runs again only where a tape cannot tell. A step that may not run again is diagnosed on its tape alone, and
if it has none, the next steps are recorded in wait for the same fault.
"""

from collections import deque
from dataclasses import replace
from functools import partial

import torch

from precision_guard._diagnosis import overflow
from precision_guard._diagnosis.faults import Fault, Pending, Unknown, Unlocated, brief, shared
from precision_guard._diagnosis.loss_scale import HIGH_SCALE, masses_in_trials, masses_on_tape, scale_to_cure_at
from precision_guard._diagnosis.recorded import RecordedStep, Trial
from precision_guard._diagnosis.tracer import trace
from precision_guard._engine.decision import Situation, cures_overflows
from precision_guard._engine.passes import Pass
from precision_guard._engine.run import Run
from precision_guard._model.boundary import SILENT, Boundary
from precision_guard._model.layers import WHOLE_STEP
from precision_guard._model.ranks import ALONE
from precision_guard._model.sites import Site
from precision_guard._numerics.formats import LOW_DTYPES, is_cast_error
from precision_guard._numerics.trees import named_tensors
from precision_guard._policy.policy import NO_CURES
from precision_guard._probes.schedule import Backoff
from precision_guard._rollback.rollback import Unrepeatable

# Losses against which a divergence is measured.
_REMEMBERED_LOSSES = 100
# Places that are told apart, at which a step returns no loss.
_WAYS_TO_END = 8
# Steps that are recorded after a skip of the scaler, or after a fault without a tape. That doubles for as long as the
# scale goes on falling, or the fault does not show in them.
_FIRST_WATCH, _LONGEST_WATCH = 4, 64
# Steps that are recorded at most, in wait for the next that is NaN or returns no loss, as it may by design.
_WATCH_FOR_NEXT = 16


class VisibleFaults:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._session = run.session
        self.steps_to_record = 0
        self.undiagnosed: Situation | None = None
        """That of a fault without a tape, while the next steps are recorded."""
        self._watch = Backoff(_FIRST_WATCH, _LONGEST_WATCH)
        self._losses: deque[float] = deque(maxlen=_REMEMBERED_LOSSES)
        self._skipped_at = 0.0
        self._in_a_row: Backoff | None = None
        """Spaces out the looks at faulty or empty steps that follow each other."""
        self._last_fault: Fault | None = None
        self._harmless: Fault | None = None
        self._harmless_steps = Backoff()
        self._mended: Fault | None = None
        self._empty_steps: dict[int | None, Backoff] = {}

    def note_cure(self) -> None:
        self._in_a_row = None
        self._empty_steps.clear()

    def note_mended(self, fault: Fault, is_mended: bool) -> None:
        """Notes whether the user's hooks mend bad gradients. While they do, those are not diagnosed again."""
        self._mended = replace(fault, rows=None) if is_mended else None
        if is_mended:
            self.undiagnosed = None
            self.steps_to_record = 0

    def end_loop(self) -> None:
        self._in_a_row = self._harmless = None
        self._harmless_steps.reset()
        self.steps_to_record = 0

    def find(self, done: Pass) -> Fault | None:
        """Returns `None` for a sound step, one that the scaler will skip, and an exception that fp32 raises too."""
        health, step = done.health, done.step
        if health.ok and done.losses:
            self._in_a_row = None
            self._losses.append(abs(health.loss))
            return None
        if self._run.options.fallback is None:
            return None
        if health.ok:
            return self._diagnose_empty_step(done) if step.trains and step.repeatable else None
        if health.raised and step.repeatable and done.ranks.any(not (done.error is None or is_cast_error(done.error))):
            return self._diagnose_early_end(done)
        if health.forward_ok and done.scale > 1:
            return None if done.scale > HIGH_SCALE else self._diagnose_scaler_skip(done)
        if health.forward_ok and self._mended is not None:
            return self._mended
        if health.finite_gradients and not health.raised:
            return self._diagnose_results(done)
        return self._diagnose_by_trial(done) if step.repeatable else self._diagnose_on_tape(done)

    def _trial(self, done: Pass) -> Trial:
        return partial(self._session.trial, done.step, ranks=done.ranks, is_needed=done.is_harmful)

    def _is_due_in_a_row(self, first: int = 1) -> bool:
        self._in_a_row = self._in_a_row or Backoff(first)
        return self._in_a_row.is_due()

    def _diagnose_scaler_skip(self, done: Pass) -> Fault | None:
        """Diagnoses a step that the scaler will skip, since only its gradients overflowed.

        That takes no second pass.
        """
        is_falling = done.scale < self._skipped_at
        self._skipped_at = done.scale
        is_repeatable, scale = done.step.repeatable, None
        with self._run.attempt, done.ranks.together():
            if (step := done.checked_tape()) is None:
                if not is_falling:
                    self._watch.reset()
                self.steps_to_record = self._watch.next_wait()
                return None
            if step.gap is not None or step.scale_tensor is None:  # Its tape cannot change the scale.
                return self._diagnose_by_trial(done) if is_repeatable and is_falling else None
            if (scale := scale_to_cure_at(step.scale, masses_on_tape(step))) is None:
                return None
            if not is_repeatable:
                return self._for_next_step(step.at_scale(scale))
        return self._diagnose_by_trial(done, scale) if is_repeatable and (scale or is_falling) else None

    def _diagnose_results(self, done: Pass) -> Fault | None:
        """Diagnoses a step of which only the results are not finite. It runs again only if precision may be why.

        Once that has been found harmless, it is examined less and less often.
        """
        fault, is_due = None, self._harmless is None or self._harmless_steps.left == 1
        if self._harmless is not None and not is_due and done.ranks.any(done.recorded is None):
            fault = replace(self._harmless, rows=None)
        else:
            with SILENT, done.ranks.together():  # Running it again will tell.
                if (done.step.repeatable or not done.step.trains) and (step := done.checked_tape()) is not None:
                    fault = overflow.of_other_cause(step, self._losses)
            fault = fault or (self._diagnose_by_trial(done) if done.step.repeatable else self._diagnose_on_tape(done))
            if fault is None or fault.is_from_precision or isinstance(fault.cause, Pending):
                return fault
        self._harmless = fault
        self._harmless_steps.is_due()
        self.steps_to_record = _WATCH_FOR_NEXT if self._harmless_steps.left == 1 else 0
        is_placeholder = isinstance(fault.cause, Unlocated)  # No operation made it: the step returns a literal NaN.
        return fault if done.step.trains or (is_due and not is_placeholder) else None

    def _diagnose_empty_step(self, done: Pass) -> Fault | None:
        """Diagnoses a step that returned no loss, by design or because that was not finite.

        Of those that got equally far, or come in a row, the 1st, 2nd, 4th and so on are looked at.
        """
        way = done.operations if done.operations in self._empty_steps or len(self._empty_steps) < _WAYS_TO_END else None
        is_new = way not in self._empty_steps
        is_due = self._empty_steps.setdefault(way, Backoff()).is_due()
        is_due |= self._is_due_in_a_row(first=4) and way != 0
        if not done.ranks.any(done.recorded is None):
            self.steps_to_record = 0
            return self._diagnose_early_end(done) if self._has_overflowed(done) else None
        if not done.ranks.any(is_due):
            return None
        if done.ranks.any(is_new and way != 0):
            return self._diagnose_early_end(done)
        self.steps_to_record = _WATCH_FOR_NEXT
        return None

    def _has_overflowed(self, done: Pass) -> bool:
        """Returns whether a 16-bit operation of a recorded step gave inf or NaN, or the tape cannot tell."""
        with SILENT, done.ranks.together():
            step = done.checked_tape()
            origins = [] if step is None else trace(step).origins
            return done.ranks.any(any(o.cause.dtype in LOW_DTYPES and not o.is_mask for o in origins))
        return True

    def _diagnose_early_end(self, done: Pass) -> Fault | None:
        """Diagnoses a step that raised, or that returned no loss."""
        policy, trial = self._session.promotions.policy, self._trial(done)
        with SILENT if done.health.raised else self._run.attempt, done.ranks.together():
            # An evaluation that only a promotion upsets must not cost the training its speed.
            if not done.step.trains and policy and not trial(NO_CURES, 1.0).health.raised:
                return None
            return overflow.diagnose_early_end(trial, policy)
        return None

    def _diagnose_by_trial(self, done: Pass, scale: float | None = None) -> Fault | None:
        """Runs the step again under the tape. Its gradients must be finite at the loss `scale`, where that is known."""
        run = self._run
        step = done.step
        policy = self._session.promotions.policy
        trial = self._trial(done)
        is_due = self._is_due_in_a_row()
        if not (is_due or step.trains) and done.error is None and done.ranks.size == 1:
            return None
        may_be_the_scale = done.health.forward_ok and self._session.scaling.skips_overflows
        errors: list[Exception] = []
        with Boundary(errors.append), done.ranks.together():
            if scale is None and may_be_the_scale:
                scale = scale_to_cure_at(done.scale, masses_in_trials(trial, policy))
            if scale is None and may_be_the_scale:
                return None
            if self._last_fault is not None and step.trains and not (is_due or cures_overflows(run.options)):
                return replace(self._last_fault, rows=None)  # Its rows were another batch's.
            fault = overflow.diagnose(trial(policy, min(scale or 1.0, done.scale)), trial, self._losses)
            self._last_fault = replace(fault, search=None)
            return fault
        run.console.check_left_out(error := errors.pop())
        if may_be_the_scale:
            return None
        if isinstance(error, Unrepeatable):
            step.repeatable = False
            return self._diagnose_on_tape(done)
        return Fault("unknown", Unknown(brief(error)))

    def _diagnose_on_tape(self, done: Pass) -> Fault | None:
        """Diagnoses a step that may not run again."""
        run, session, step = self._run, self._session, done.step
        if done.error is not None:
            return self._without_tape(overflow.of_cast_error(done.error, session.layers))
        has_failed = True
        with run.attempt, done.ranks.together():
            if (recorded := done.checked_tape()) is not None:
                other = overflow.of_other_cause(recorded, self._losses)
                if fault := other or self._for_next_step(recorded.at_scale(min(recorded.scale, 1.0))):
                    self.undiagnosed = None
                    return fault
            has_failed = False
        if has_failed and self.undiagnosed is not None and session.low_dtype is torch.float16 and session.uses_16_bits:
            # It has come again, and no tape shows where. Only the data can still be ruled out.
            batch, raw = (dict(named_tensors(value, "batch")) for value in (step.batch, step.raw_batch))
            in_data = overflow.in_batch(batch, raw, None, has_other_cause=True)
            found = shared(done.ranks, [in_data] if in_data else [])
            return self._without_tape(found[0] if found else Fault("forward_overflow", Unlocated(), Site(WHOLE_STEP)))
        is_harmless = step.trains and done.health.finite_gradients
        if self.undiagnosed is None:
            when = replace(run.loop.when, batch_idx=None)
            self.undiagnosed = Situation(
                trains=step.trains, damaging=not is_harmless, ranks=ALONE, when=when, is_past=True
            )
            self.steps_to_record = max(self.steps_to_record, self._watch.next_wait())
        return Fault("unknown", Pending())

    def _for_next_step(self, step: RecordedStep) -> Fault | None:
        """Diagnoses a step that runs once.

        Only the next batch can tell whether its cure is enough, so that is recorded.
        """
        if not (found := trace(step).faults):
            return None
        self.undiagnosed = None
        self.steps_to_record = 1
        return overflow.with_search(step, found)

    def _without_tape(self, fault: Fault) -> Fault:
        self.undiagnosed = None
        if fault.site.module is None:
            return fault
        self.steps_to_record = 1
        return overflow.without_tape(fault, self._session.promotions.policy)
