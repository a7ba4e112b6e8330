"""Running the user's step for real, once, and checking that its loss and its gradients are finite.

    done = run_pass(run, step)
    if not done.health.ok: ...

The step reports to a `Monitor` while it runs. That decides at once what cannot wait: whether an optimizer that the step
calls itself may update, and how a rank that raises joins the others. All else is in the `Pass` that is returned.
"""

import enum
import gc
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard._diagnosis.loss_scale import HIGH_SCALE
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._engine.decision import cures_drift, cures_overflows, stops_updates
from precision_guard._engine.interface import Observer, Step
from precision_guard._engine.run import Run
from precision_guard._model.boundary import SILENT
from precision_guard._model.hooks import unrecorded
from precision_guard._model.optimizers import weights_of
from precision_guard._model.ranks import ALONE, Ranks
from precision_guard._numerics.finite import all_finite, gradients_of
from precision_guard._numerics.formats import is_cast_error, is_type_error
from precision_guard._policy.policy import ALL_FP32
from precision_guard._probes.health import UNCHECKED, Health, check_results
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.recording import ConstantClamp, Recording
from precision_guard._probes.sample import Plan, Sample
from precision_guard._reporting.incidents import NumericalError
from precision_guard._tape.recording import without_recorders
from precision_guard._torch_internals import (
    collectives_so_far,
    newest_node_number,
    without_autocast,
    without_function_modes,
)


class UnsyncedRankError(Exception):
    """A cast error on a rank that cannot tell the others, since they are inside a collective of the same step."""


class Probes(NamedTuple):
    """What watches a pass. An ordinary step has `None` instead."""

    plan: Plan | None = None
    records: bool = False


class Role(enum.Enum):
    FIRST = enum.auto()
    CURE = enum.auto()
    """It tries a cure, so an exception only means that the cure has failed."""
    AS_IT_WAS = enum.auto()
    """It repeats the first pass, and its updates go ahead whatever its check finds."""
    UNCHECKED = enum.auto()


class Pass(NamedTuple):
    """What a pass gave, and what was seen in it."""

    step: Step
    probes: Probes | None
    ranks: Ranks
    """Those that took the step together. In evaluation that is this rank alone, unless the step talks to others."""
    output: Any
    error: Exception | None
    health: Health
    losses: list[Tensor]
    scale: float
    """The loss scale, which is only read when a check fails."""
    operations: int
    """How many a pass without a loss added to the graph, which tells how far it got."""
    has_updated: bool
    has_held_updates: bool
    """Whether the updates that the step makes itself were left out, until its fault is known."""
    lacks_gradients: bool
    """Whether those of the window's earlier batches could not be copied."""
    had_remainders: bool
    measured: Measurements | None = None
    """On all ranks."""
    recorded: RecordedStep | None = None

    @property
    def can_rewind(self) -> bool:
        step = self.step
        return step.repeatable and step.rollback is not None and not (self.has_updated or self.lacks_gradients)

    @property
    def is_harmful(self) -> bool:
        """Whether it would harm the run without the guard. Only then is a trial worth an item of an iterator."""
        health = self.health
        return health.raised or not (health.finite_gradients or (health.forward_ok and self.scale > 1))

    def reraise_if_failed(self) -> None:
        """Raises on every rank, if the step did on any."""
        if self.health.raised:
            raise self.error or RuntimeError("The step raised on another rank.")

    def checked_tape(self) -> RecordedStep | None:
        """Returns `recorded`. Raises where a tape has failed or is not faithful."""
        if self.ranks.any(self.recorded is None) or self.recorded is None:
            return None
        self.recorded.check_tape()
        return self.recorded


def run_pass(run: Run, step: Step, probes: Probes | None = None, role: Role = Role.FIRST) -> Pass:
    """Runs the step through the loop's wrappers and hooks. An exception that a cure may prevent is returned."""
    run.monitor = monitor = Monitor(run, step, probes, role)
    first_node, output = newest_node_number(), None
    try:
        if probes or run.tracker or run.session.promotions.is_active:
            with ExitStack() as stack:
                monitor.enter_probes(stack)
                output = step.run(monitor)
        else:
            output = step.run(monitor)
    except (NumericalError, UnsyncedRankError):
        raise
    except Exception as error:
        if not monitor.takes(error):
            raise
        output = step.stand_in()
    finally:
        run.monitor = None
    done = Pass(
        step=step,
        probes=probes,
        ranks=monitor.ranks,
        output=output,
        error=monitor.error,
        health=monitor.health,
        losses=monitor.losses,
        scale=monitor.scale,
        operations=0 if monitor.losses else newest_node_number() - first_node,
        has_updated=monitor.has_updated,
        has_held_updates=monitor.is_holding,
        lacks_gradients=monitor.lacks_gradients,
        had_remainders=monitor.has_remainders,
    )
    if probes or step.updates_itself or done.error is not None or run.session.replaying:
        step.note_pass(None if monitor.recording is None else monitor.recording.recorder.tape, is_whole=not done.error)
    return monitor.with_findings(done) if probes else done


class Monitor(Observer):
    """Follows one real pass."""

    error: Exception | None = None
    health: Health = UNCHECKED
    scale = 1.0
    has_updated = is_holding = lacks_gradients = False
    recording: Recording | None = None
    _sample: Sample | None = None
    _scale_tensor: Tensor | None = None
    _recorded_scale = 1.0
    _spoiled: Collection[Optimizer] = ()
    """The optimizers whose gradients were not finite at the check, though the loss was."""

    def __init__(self, run: Run, step: Step, probes: Probes | None, role: Role) -> None:
        self._run = run
        self._step = step
        self._probes = probes
        self._role = role
        self.attempt = run.session.attempt
        self.ranks = run.loop.ranks
        self.losses: list[Tensor] = []
        self.has_remainders = (
            bool(run.wide.weights) and not run.wide.is_stochastic and (step.trains or self.ranks.size == 1)
        )
        self._checks = run.options.fallback is not None and role is not Role.UNCHECKED
        self._may_hold = step.updates_itself and role is not Role.AS_IT_WAS and stops_updates(run.options)
        self.rejoins = self._checks and self.ranks.size > 1 and step.repeatable
        self._clamp = ConstantClamp(run.session.layers) if self.rejoins else None
        self._collectives = collectives_so_far() if self.ranks.size > 1 else 0

    # Probes

    def enter_probes(self, stack: ExitStack) -> None:
        run, session, step = self._run, self._run.session, self._step
        plan, records = self._probes or Probes()
        stack.enter_context(session.conditions(step, is_recorded=records))
        if records:
            with self.attempt:
                session.scaling.make_scale(session.device)
                self._recorded_scale = session.scaling.value()
                recording = session.recording(step)
                stack.enter_context(recording.recorder)
                self.recording = recording
                self.is_recording = True
        if run.tracker is not None and session.takes_function_modes:
            stack.enter_context(run.tracker.during_the_step())
        if plan is not None:
            self._sample = Sample(plan, session.layers, self.attempt, step.raw_batch)
            if self._clamp is not None and session.takes_function_modes:
                stack.enter_context(self._clamp)
            stack.enter_context(self._sample.watching())

    def with_findings(self, done: Pass) -> Pass:
        """Adds to a pass what its probes have found."""
        session, sample = self._run.session, self._sample
        if self.recording is not None:
            recorded = session.recorded(
                done.step,
                self.recording,
                done.ranks,
                output=done.output,
                health=done.health,
                has_loss=bool(done.losses),
                error=done.error,
                refused=() if self._clamp is None else self._clamp.refused,
                scale=self._recorded_scale,
            )
            done = done._replace(recorded=recorded)
        if done.health.raised:
            return done
        has_compiled_code = done.recorded is not None and done.recorded.tape.has_compiled_code
        if done.ranks.any(has_compiled_code):  # Also without a tape, since one rank may record where the others do not.
            session.note_compiled_code()
        if sample is None:
            return done
        return done._replace(
            measured=sample.finish(done.losses[-1] if done.losses else None, self._scale_tensor, done.ranks)
        )

    def recording_paused(self, is_paused: bool = True) -> AbstractContextManager[None]:
        return nullcontext() if self.recording is None else self.recording.recorder.paused(is_paused)

    # Exceptions

    def takes(self, error: Exception) -> bool:
        """Ends a pass that has raised. Returns whether the exception is to be diagnosed, and not passed on."""
        is_cure = self._role is Role.CURE
        if not self._is_recoverable(error):
            return False
        self._free_memory(error)
        if self.ranks.size > 1 and not is_cure:
            if is_cast_error(error):
                raise UnsyncedRankError from error
            return False
        self.error = error
        self._sample = None
        self._run.session.state.shards.note_error()
        self.check([])
        return True

    def _is_recoverable(self, error: Exception) -> bool:
        step, rollback = self._step, self._step.rollback
        if self._role is Role.CURE:
            return not self.has_updated
        can_rewind = step.repeatable and rollback is not None and not (self.has_updated or self.lacks_gradients)
        if isinstance(error, torch.OutOfMemoryError):
            return can_rewind and bool(self._probes or (rollback and rollback.gradients) or self.has_remainders)
        if isinstance(error, StopIteration | MemoryError):
            return False
        if not self._checks:  # Only its tape may be to blame.
            return self._role is Role.FIRST and self._run.options.compares and can_rewind
        if step.name in self._run.all_in_fp32 and not (self._probes or is_type_error(error) or is_cast_error(error)):
            return False  # There is no wider type to try it in.
        # Where the step cannot be tried in fp32, only torch's complaint about a constant is known to be precision's.
        return step.repeatable or is_cast_error(error)

    def _free_memory(self, error: Exception) -> None:
        if self._sample is not None:
            self._sample.abandon()
        if isinstance(error, torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            if self.recording is not None:
                self.recording.recorder.give_up(MemoryError())
            gc.collect()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A rank that raises runs on to join the others' all-reduce: in fp32, clamped, or without probes."""
        if not self.rejoins:
            return function(*args, **kwargs)
        before, session = collectives_so_far(), self._run.session
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not self._is_recoverable(error) or collectives_so_far() != before or self.has_updated:
                raise
            first = error
        if isinstance(first, torch.OutOfMemoryError) and self.has_remainders and self._role is not Role.CURE:
            self._run.wide.drop_remainders()  # There is no second try, and the other ranks follow.
        self._free_memory(first)
        self.error = first
        self.is_holding = self._may_hold
        with session.repeating(), torch.compiler.set_stance("force_eager"), without_recorders(), SILENT:
            if isinstance(first, torch.OutOfMemoryError):
                return function(*args, **kwargs)
            if is_cast_error(first) and self._clamp is not None:
                with self._clamp:
                    return function(*args, **kwargs)
            with session.promotions.trying(ALL_FP32):
                return session.promotions.call(function, *args, **kwargs)
        raise first

    # Gradients and updates

    def keep_gradients(self) -> None:
        run, step, rollback = self._run, self._step, self._step.rollback
        if rollback is None or rollback.gradients is not None or self.lacks_gradients or run.window.dropped:
            return
        may_repeat = cures_overflows(run.options) or cures_drift(run.options) or self._may_hold or self._probes
        if step.repeatable and may_repeat:
            self.lacks_gradients = True
            if not run.is_short_of_memory or not gradients_of(step.parameters):
                with self.attempt:
                    rollback.keep_gradients(step.parameters)
                    self.lacks_gradients = False

    @property
    def may_be_mended(self) -> bool:
        return self.is_holding and bool(self._spoiled)

    def holds(self, optimizer: Optimizer) -> bool:
        """Returns whether this update is left out. It is not where the step's own code has mended the gradients."""
        if optimizer in self._spoiled:
            self.is_holding = not self._has_finite_gradients(optimizer)
            self._spoiled = [other for other in self._spoiled if self.is_holding or other is not optimizer]
            self.health = self.health._replace(finite_gradients=not self.is_holding)
        return self.is_holding

    def may_update(self, optimizer: Optimizer) -> bool:
        is_held = self.holds(optimizer)
        self.has_updated |= not is_held
        return not is_held

    def _has_finite_gradients(self, optimizer: Optimizer) -> bool:
        with without_function_modes(), without_autocast(), unrecorded:
            return not self.ranks.any(not all_finite(gradients_of(weights_of(optimizer))))

    # The check

    def check(self, results: Sequence[Tensor]) -> None:
        if self.error is None and self._clamp is not None and self._clamp.refused:
            self.error = self._clamp.refused[0].error
        # Under manual optimization this is inside the step's autocast, which refuses the other 16-bit type.
        with without_function_modes(), without_autocast(), unrecorded if self._probes else nullcontext():
            if self.recording is not None:
                self.recording.add_results(results)
            if self._step.trains:
                self._check_training(results)
            else:
                self._check_evaluation(results if self._checks else ())

    def _check_evaluation(self, results: Sequence[Tensor]) -> None:
        if self.ranks.size > 1 and collectives_so_far() == self._collectives:
            self.ranks = ALONE
        self.health = check_results(results, self.attempt)._replace(raised=self.error is not None).on_all(self.ranks)

    def _check_training(self, losses: Sequence[Tensor]) -> None:
        run, step, scaling = self._run, self._step, self._run.session.scaling
        self.losses += map(Tensor.detach, losses)
        if self._sample is not None:
            with self.attempt:
                self._scale_tensor = scaling.for_a_sample()
                if step.ends_window():
                    self._sample.note_gradient_norms(are_shards=run.loop.shards_gradients)
        if not self._checks:
            self.health = Health(raised=self.error is not None)
            return
        # Without a loss there was no backward pass. In a spoiled window, the gradients say nothing about this batch.
        parameters = step.parameters if losses and not (run.window.nonfinite or run.window.dropped) else []
        found, earlier = run.session.check(losses, parameters, self.error is not None, self.ranks), self.health
        self.health = found if earlier is UNCHECKED else earlier.then(found)
        if found.ok:
            return
        # What follows a first failure, in a step with several backward passes, may only be its effect.
        if earlier.ok or (earlier.forward_ok and self.scale > HIGH_SCALE):
            self.scale = scaling.value()
        if self._may_hold:
            self._hold_updates()

    def _hold_updates(self) -> None:
        found, was_holding = self.health, self.is_holding
        is_left_to_scaler = found.forward_ok and self.scale > 1
        self.is_holding |= (found.raised or not found.finite_gradients) and not is_left_to_scaler
        may_be_mended = found.forward_ok and not (was_holding or self._run.session.scaling.is_on)
        self._spoiled = [o for o in self._step.optimizers if may_be_mended and not self._has_finite_gradients(o)]
