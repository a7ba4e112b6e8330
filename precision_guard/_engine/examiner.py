"""Choosing what watches each step, and keeping what earlier steps have shown. Training has one, evaluation another."""

import math
from dataclasses import replace

from precision_guard._diagnosis.blame import locate
from precision_guard._diagnosis.detector import Detector, ScheduledDetector
from precision_guard._diagnosis.detectors import detectors
from precision_guard._diagnosis.faults import Fault, brief, outside_torch
from precision_guard._diagnosis.loss_scale import AMPLE_SCALE
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._diagnosis.reference import LARGE_ERROR
from precision_guard._diagnosis.rounding import Rounding
from precision_guard._diagnosis.trends import LossJumps
from precision_guard._engine.interface import Step
from precision_guard._engine.passes import Pass, Probes
from precision_guard._engine.run import Run
from precision_guard._engine.visible import VisibleFaults
from precision_guard._model.layers import has_quantized_weights
from precision_guard._model.sites import Line
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.schedule import Backoff
from precision_guard._reporting.overview import EVALUATION
from precision_guard._rollback.state import Depth
from precision_guard._tape.recording import UnseenWrite

# Where a tape only stands in for the real step, a cure must change that by this share of the tape's error.
_CONFIRMING = 0.25
# A run or an evaluation is compared after so many batches if it stores 16 bits, and then again if those are a total.
_FIRST_LOOK, _LATER_LOOKS = 16, (20, 24, 32, 64, 96, 128, 160, 256)
# A sign that keeps coming, and leads to no cure, is still followed up on one sample in so many.
_LONGEST_PAUSE = 8


# Finding the fault of a step that looks sound.
#
# A sample raises a detector's suspicion, and the tape of that step, or of the next, settles it. None of the user's code
# runs again here. All is decided on values that the ranks share.


class _Suspicion:
    """How far one detector has got."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.evidence: Measurements | None = None
        """Set while the detector should look at the next batch, sampled or not."""
        self.confirmations = 0
        self.signs = Backoff(longest=_LONGEST_PAUSE)

    def drop(self) -> None:
        self.evidence = None
        self.confirmations = 0

    def rest(self) -> None:
        """Ignores the sign for as long as can be, since its fault is known."""
        self.drop()
        self.signs = Backoff(_LONGEST_PAUSE, _LONGEST_PAUSE)


class SilentFaults:
    def __init__(self, run: Run, *, trains: bool) -> None:
        self._run = run
        self._suspicions = [_Suspicion(detector) for detector in detectors(trains=trains, drift=run.options.compares)]
        self._jumps = LossJumps()
        self._jumped_at: int | None = None
        self.wants_tape = False
        """Whether some detector has evidence."""
        self._stores_16_bits = self._has_total = False
        self.refuted: set[Line] = set()
        """The lines that a tape has blamed, and whose cure did not change the real step."""

    def _observe(self, measured: Measurements) -> None:
        for one in self._suspicions:
            if one.detector.suspects(measured, self._run.session.low_dtype):
                is_scheduled = measured.reference_due and isinstance(one.detector, ScheduledDetector)
                if is_scheduled or one.evidence is not None or one.signs.is_due():
                    one.evidence = measured
                    self.wants_tape = True

    def ask_for_reference(self, *, was_cast: bool = False) -> None:
        """Has the next step compared with fp32."""
        was_cast |= bool(self._run.loop.uncast_buffers)
        self._observe(Measurements(reference_due=True, uses_16_bits=self._run.session.uses_16_bits, was_cast=was_cast))

    def may_have_total(self, batches: int | None) -> bool:
        """Returns whether a total may have grown too large, after so many batches."""
        return self._stores_16_bits and (batches == _FIRST_LOOK or (self._has_total and batches in _LATER_LOOKS))

    def note_loss(self, loss: float) -> None:
        """Takes the loss of a whole window."""
        if self._jumps.add(loss):
            self._jumped_at = self._run.loop.log_step
            self.ask_for_reference(was_cast=self._run.session.casts)

    def note_cure(self, fault: Fault) -> None:
        """The model has changed, so old false alarms say nothing about it."""
        self._suspicions = [_Suspicion(one.detector) for one in self._suspicions]
        self.wants_tape = False
        if isinstance(fault.cause, Rounding):  # The next step shows whether it was enough.
            self.ask_for_reference()

    def _give_up(self) -> None:
        self.wants_tape = False
        for one in self._suspicions:
            one.drop()

    def find(self, done: Pass) -> Fault | None:
        run = self._run
        if done.step.trains and run.window.dropped:
            return None
        if done.measured is not None:
            self._observe(done.measured)
        if not self.wants_tape or (done.step.trains and not done.losses):
            return None
        with run.attempt, done.ranks.together():
            return self._on_tape(done)
        self._give_up()
        return None

    def _on_tape(self, done: Pass) -> Fault | None:
        run = self._run
        try:
            step = done.checked_tape()
        except UnseenWrite:
            if run.session.has_unseen_writes:
                raise
            run.session.has_unseen_writes = True
            run.console.left_out["tape"] = "rounding, since the step computes outside torch"
            return None
        if step is None:
            return None  # The next step is recorded.
        if step.gap is not None and done.ranks.any(not done.can_rewind):
            raise UnseenWrite(f"it cannot be repeated, and {outside_torch(step.gap)}")
        if step.gap is not None and not done.health.finite_gradients:
            return None
        if not done.health.finite_gradients:
            step = step.at_scale(min(step.scale, AMPLE_SCALE))
            step.real = step.outputs()
        fault = self._confirmed(step, done)
        self._name_what_is_not_judged(step)
        self._stores_16_bits, self._has_total = map(done.ranks.any, (step.stores_16_bits, step.has_total))
        run.doubtful_state = step.doubtful or run.doubtful_state
        self.wants_tape = any(one.evidence is not None for one in self._suspicions)
        if step.is_compared:
            run.coverage.note_check(EVALUATION, run.loop.log_step)
        if step.gradient_error is not None and not math.isnan(step.gradient_error):
            run.window.add(Measurements(gradient_error=step.gradient_error))
            run.coverage.note_comparison(run.loop.log_step, step.gradient_error)
            if fault is None and step.gradient_error > LARGE_ERROR:
                run.schedule.note_large_error(run.loop.log_step)
            if fault is None and not self.wants_tape:
                self._note_no_fault(step, step.gradient_error)
            self._jumped_at = None
        return fault

    def _name_what_is_not_judged(self, step: RecordedStep) -> None:
        console = self._run.console
        console.left_out.pop("tape", None)
        if step.gap is not None:
            console.passes_over(step.gap)
        if step.ranks.any(step.tape.is_quantized or has_quantized_weights(self._run.loop.module)):
            console.quantization_is_not_judged()
        elif names := step.tape.kept_in_16_bits:
            console.left_out["kernels"] = f"the rounding inside {', '.join(names)}"

    def _note_no_fault(self, step: RecordedStep, gradient_error: float) -> None:
        """Tells the overview what a jump of the loss or a large error came from."""
        coverage, loss = self._run.coverage, step.loss(step.real)
        if self._jumped_at is not None and abs(loss - step.loss(step.in_fp32)) <= LARGE_ERROR * abs(loss):
            coverage.data_jumps.append(self._jumped_at)
        known = LARGE_ERROR if coverage.large_error is None else 2 * coverage.large_error.error
        if gradient_error > known and step.ranks.any(any(log.takes_images for log in self._run.loop.logs)):
            coverage.large_error = locate(step, gradient_error)

    def _confirmed(self, step: RecordedStep, done: Pass) -> Fault | None:
        """Returns the first fault that has now shown on as many batches in a row as its detector wants."""
        for one in self._suspicions:
            if one.evidence is None:
                continue
            is_last_look = one.confirmations + 1 >= one.detector.streak
            if (fault := one.detector.confirm(step, one.evidence, locates=is_last_look)) is None:
                one.drop()
            elif fault.site.line in self.refuted or _is_only_on_tape(step, fault):
                one.rest()
            elif not is_last_look:
                one.confirmations += 1
            else:
                for other in self._suspicions:
                    if other.evidence is not None:
                        other.rest()
                is_stand_in = (step.has_compiled_code or step.gap is not None) and fault.search is not None
                return replace(fault, least_change=_least_change(step)) if is_stand_in else fault
        return None


def _is_only_on_tape(step: RecordedStep, fault: Fault) -> bool:
    """Rounding is measured on the real results. An overflow or an underflow is traced on the tape alone."""
    return fault.search is not None and fault.search.range_fault and step.is_error_fused_away()


def _least_change(step: RecordedStep) -> float:
    error = step.distance(step.real, step.in_fp32) if step.trained else math.inf
    return min(LARGE_ERROR, _CONFIRMING * error)


# Choosing what watches each step, and keeping what earlier steps have shown. Training has one, evaluation another.


class Examiner:
    def __init__(self, run: Run, *, trains: bool) -> None:
        self._run = run
        self.visible = VisibleFaults(run)
        self.silent = SilentFaults(run, trains=trains)
        self._known_steps: set[str] = set()
        self._unwatchable: set[str] = set()
        self._has_cured = False
        self._batches = 0
        self._loops = Backoff()
        self._is_loop_due = self._loops.is_due()
        self._is_compared = False
        self._compared_at = -math.inf

    def choose_probes(self, step: Step, is_sampled: bool) -> tuple[Probes | None, Depth]:
        """Returns what watches a step, and how much is saved before it.

        `is_sampled` is for a training step. Those of an evaluation are sampled by their index.
        """
        run = self._run
        is_watched = self.visible.steps_to_record > 0
        probes = None
        self.visible.steps_to_record -= is_watched
        if step.trains and self._batches <= _LATER_LOOKS[-1]:
            if self.silent.may_have_total(self._batches):
                self.silent.ask_for_reference()
            self._batches += 1
        if not step.trains:
            probes = self._for_evaluation(step, is_watched)
        elif is_sampled or is_watched or self.silent.wants_tape or run.window.is_compared:
            probes = self._for_training(step, is_sampled, is_watched)
        if step.name in self._unwatchable:
            probes = None
        if step.name not in self._known_steps:
            return probes, Depth.FIRST
        return probes, Depth.SAMPLED if probes and (step.trains or probes.records) else Depth.ORDINARY

    def _for_training(self, step: Step, is_sampled: bool, is_watched: bool) -> Probes | None:
        run = self._run
        if not step.is_new_batch:
            return None
        plan = run.schedule.next_plan(run.loop.log_step) if is_sampled else None
        is_first = run.window.batches == 1
        if is_first and run.window.is_compared:
            self.silent.ask_for_reference(was_cast=step.raw_batch is not None)
        # Without a copy of the window's gradients, a batch that ran out of memory could not be run again.
        if run.is_short_of_memory and run.window.first_state is not None:
            return None
        records = is_watched or self.silent.wants_tape
        if plan is None:
            return Probes(records=True) if records else None
        plan = replace(plan, reference=plan.reference and is_first, buffers_were_cast=bool(run.loop.uncast_buffers))
        # The first tape shows what the step overwrites, and a hidden overflow that should not wait for the next step.
        is_new = step.name not in self._known_steps and (plan.operations or run.options.fallback is not None)
        return Probes(plan, records or is_new or (plan.reference and plan.uses_16_bits))

    def _for_evaluation(self, step: Step, is_watched: bool) -> Probes | None:
        run, batch_idx = self._run, self._run.loop.when.batch_idx
        steps_since = math.inf if self._is_loop_due else run.loop.log_step - self._compared_at
        may_have_total = self._is_compared and self.silent.may_have_total(batch_idx)
        if batch_idx is not None and (may_have_total or run.schedule.outputs_due(batch_idx, steps_since)):
            self.silent.ask_for_reference(was_cast=step.raw_batch is not None)
            self._is_compared = True
        # Where one batch has needed a cure, the next may need another.
        plan = run.schedule.evaluation_plan(batch_idx, forced=self._has_cured)
        records = is_watched or self.silent.wants_tape or plan is not None or batch_idx == 0
        return Probes(plan, records) if records else None

    def stop_watching(self, done: Pass) -> None:
        """Leaves a step alone that its probes have made raise."""
        self._unwatchable.add(done.step.name)
        self._run.console.raises_when_watched(done.step.name, brief(done.error))

    def learn(self, done: Pass) -> None:
        """Learns from a step that was saved in depth: what it changed is saved before every step from now on."""
        run, step = self._run, done.step
        assert step.rollback is not None
        with run.attempt:
            step.rollback.learn()
        if not done.health.raised:
            self._known_steps.add(step.name)
        if done.recorded is not None and not run.session.uses_16_bits:
            tape = done.recorded.tape
            if tape.failure is None and not done.health.raised and not tape.has_16_bits:
                run.all_in_fp32.add(step.name)
            else:
                run.all_in_fp32.discard(step.name)

    def note_cure(self, fault: Fault) -> None:
        self._has_cured = True
        self._run.doubtful_state = None
        self.visible.note_cure()
        self.silent.note_cure(fault)

    def end_loop(self) -> None:
        if self._is_compared:
            self._compared_at = self._run.loop.log_step
        self._is_loop_due = self._loops.is_due()
        self._has_cured = self._is_compared = False
        self.visible.end_loop()
