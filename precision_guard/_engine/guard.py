"""The engine as an adapter sees it.

For each batch, the adapter calls `train` with a step. It steps an optimizer through `update`, and then calls
`close_window`. Where `updates.tracking` gives a context, the first two run inside it. Evaluation steps go to
`evaluate`, and `end_evaluation` follows their loop.
"""

import math
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch.optim import Optimizer

from precision_guard._cures.updates.accumulation import PLAIN_BATCHES, release
from precision_guard._diagnosis.faults import Fault, Unknown, counted
from precision_guard._diagnosis.weights import scaler_refuses
from precision_guard._engine.decision import Situation, stops_updates
from precision_guard._engine.examiner import Examiner
from precision_guard._engine.interface import Step, TrainingLoop
from precision_guard._engine.lost_updates import AccumulationWatch, UpdateWatch
from precision_guard._engine.optimizer_casts import OptimizerCasts
from precision_guard._engine.passes import Role, run_pass
from precision_guard._engine.response import Responder
from precision_guard._engine.run import Run, Window
from precision_guard._engine.transaction import Transaction
from precision_guard._engine.update import Updater
from precision_guard._model.lineage import Lineage, WeightSample, sample_weights
from precision_guard._model.ranks import ALONE
from precision_guard._numerics.formats import is_type_error
from precision_guard._options import Options
from precision_guard._policy.policy import ALL_FP32, NO_CURES
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.sample import Plan, Sample
from precision_guard._probes.schedule import SAMPLED_BATCHES
from precision_guard._reporting import journal
from precision_guard._reporting.console import Console
from precision_guard._reporting.incidents import NumericalError
from precision_guard._reporting.publishing import Publisher
from precision_guard._reporting.record import Record
from precision_guard._torch_internals import without_mode

# Seconds between summaries, while the run has no new incident.
_SUMMARY_INTERVAL = 30.0


class Guard:
    """Guards one fit, one evaluation or one `loop`. The record outlives it."""

    def __init__(self, loop: TrainingLoop, options: Options, record: Record, console: Console, folder: str) -> None:
        """Raises `ValueError` for a glob that matches nothing."""
        self._run = run = Run(loop, options, record, console, folder)
        self.session = session = run.session
        self._responder = run.wide.listener = Responder(run)
        self.updater = Updater(run, self._responder)
        self._casts = OptimizerCasts(run, self._responder)
        self.updates = UpdateWatch(run, self._responder)
        self._accumulation = AccumulationWatch(run, self._responder)
        self._training = Examiner(run, trains=True)
        self._evaluation = Examiner(run, trains=False)
        self._examiners: dict[Hashable, Examiner] = {None: self._training}
        """Of training, by the kind of step. `_training` is that of the latest."""
        logs, own_folder = (loop.logs, folder) if run.files else ((), None)
        self._publisher = Publisher(
            logs, options, record, run.coverage, run.schedule, session.layers, session.low_dtype, console, own_folder
        )
        self._initial_weights: WeightSample = {}
        self._in_fp32: set[str] = set()
        self._has_started = self._is_uneven = False
        self._compares = options.compares and session.uses_16_bits
        self._failed_windows = 0
        self._known_incidents = self._summarized_incidents = record.incident_count
        self._summarized_at = -math.inf

    def start(self, *, trains: bool = True, has_resumed: bool = False) -> None:
        """Call before each loop or epoch. Raises `ValueError` if the user's policy names what the model lacks."""
        run, is_first = self._run, not self._has_started
        self.session.refresh()  # Pruning and the like add buffers between epochs.
        if is_first:
            self._begin_run(trains=trains)
        if run.options.fallback:
            if is_first or has_resumed:  # Later, a promoted layer may have been removed.
                run.policy.check_names(run.console)
            if trains:
                run.wide.attach(run.loop.optimizers)
            run.wide.is_stochastic |= run.record.rounds_stochastically
            run.policy.apply()
            if trains and is_first and run.files is not None:
                run.files.begin_run()
        elif run.record.policy:
            run.policy.drop_all(run.console)
        if trains and self._compares:
            run.schedule.last_step = run.loop.planned_steps() - 1
            self._accumulation.check_reduction()
        if trains and is_first and scaler_refuses(run.loop.scaler, run.loop.optimizers):
            run.console.scaler_will_refuse()
        self._has_started = True

    def _begin_run(self, *, trains: bool) -> None:
        """Keeps what earlier runs found on another model from passing for this one's."""
        run, is_new_model = self._run, False
        with run.attempt:
            self._initial_weights = sample_weights(run.loop.module)
            is_new_model = run.record.lineage is not None and not run.record.lineage.is_continued_by(run.loop.module)
        if trains and run.loop.ranks.any(is_new_model):
            run.record.reset(run.options.fallback.policy if run.options.fallback else NO_CURES)
            self._known_incidents = self._summarized_incidents = 0
        is_continued = run.record.incidents or run.record.loop or run.loop.log_step
        if trains and run.files is not None and not is_continued:
            run.files.set_incident_log_aside()

    def allow_uneven_steps(self) -> None:
        """Stops starting collectives, since from now on a rank may run out of batches before the others."""
        run = self._run
        if not self._is_uneven:
            self._is_uneven = True
            run.loop.ranks = ALONE
            run.wide.ranks = ALONE
            run.console.ranks_are_uneven()

    def train(self, step: Step) -> Any:
        """Runs one batch of training, and returns what the loop expects of it."""
        run, window, log_step = self._run, self._run.window, self._run.loop.log_step
        if step.kind not in self._examiners:
            self._examiners[step.kind] = Examiner(run, trains=True)
        self._training = examiner = self._examiners[step.kind]
        if not run.policy.trains:
            run.policy.switch_to(training=True)
        if step.updates_itself and run.wide.weights:  # It may go past `update`.
            run.wide.attach(run.loop.optimizers)
        is_due, window.is_compared = run.schedule.what_is_due(log_step)
        if is_due:
            self._begin_sample(log_step)
        if is_due or self.updates.has_narrow_weights:
            self.updates.begin_step(log_step, is_sampled=is_due)
        window.batches += step.is_new_batch
        self._accumulation.batches += step.is_new_batch
        is_sampled = is_due and window.batches <= SAMPLED_BATCHES
        is_long = step.is_new_batch and self._accumulation.batches > PLAIN_BATCHES
        with (
            nullcontext() if run.tracker is None else without_mode(run.tracker),
            self._accumulation.watching() if is_long else nullcontext(),
        ):
            if self._is_uneven:
                return self._train_unevenly(step)
            began, times = time.perf_counter(), run.coverage.times
            output = Transaction(run, self._responder, self.updater, examiner, step).execute(is_sampled=is_sampled)
        if is_due or window.is_compared or window.eventful:
            times.checked_batches += 1
            times.checked_seconds += time.perf_counter() - began
        else:
            times.plain_batches += 1
            times.plain_seconds += time.perf_counter() - began
        if is_due and not is_sampled and step.ends_window():
            self.note_gradient_norms()
        if examiner.visible.undiagnosed is not None and not examiner.visible.steps_to_record:
            self._report_undiagnosed(examiner)
        return output

    def _begin_sample(self, log_step: int) -> None:
        run = self._run
        # A lease ends only on a sample, which also shows an overflow that hides behind a finite result.
        if not run.window.batches and run.schedule.is_on_interval(log_step) and run.policy.end_leases(log_step):
            self._training.silent.ask_for_reference()
        if run.schedule.reference_due(log_step):
            self.updater.clipping.arm()
            self._casts.passed.clear()

    def _train_unevenly(self, step: Step) -> Any:
        """Runs a step on which the ranks agree only in the gradient that they have reduced."""
        run = self._run
        run.schedule.next_plan(run.loop.log_step)
        if stops_updates(run.options) and not run.session.scaling.is_on:
            fault = Fault("unknown", Unknown("ranks with uneven inputs cannot make one together"))
            self.updater.drop_unless_finite(partial(self._responder.respond, fault, Situation(damaging=True)))
        return self._run_unchecked(step)

    def _run_unchecked(self, step: Step) -> Any:
        done = run_pass(self._run, step, role=Role.UNCHECKED)
        if done.error is not None:
            raise done.error
        return done.output

    @property
    def may_be_skipped(self) -> bool:
        """Whether the window's gradients are not known to be finite."""
        return self._run.window.nonfinite or self._run.options.fallback is None or self._is_uneven

    def is_dropped(self, *, is_last_chance: bool) -> bool:
        """Returns whether the open window is dropped.

        `is_last_chance` says that nothing can mend its gradients later.
        """
        if is_last_chance:
            self.updater.judge_gradients()
        return self._run.window.dropped

    def note_backward(self) -> None:
        """Call as soon as a real backward pass ends, where hooks of the user's follow it."""
        if self.updater.clipping.armed and self._run.monitor is not None:  # A trial has no monitor.
            with self._run.attempt:
                self.updater.clipping.note_backward()

    def update(
        self,
        optimizer: Optimizer,
        apply: Callable[[Callable[[], Any]], Any],
        closure: Callable[[], Any],
        *,
        updates_scale: bool = True,
    ) -> Any:
        """`apply` steps the optimizer and the scaler, after it has called the closure that it is given.

        Of several optimizers that share a scaler, only the last `updates_scale`.
        """
        run, updates = self._run, self.updater.updates
        if run.wide.weights:
            run.wide.attach(run.loop.optimizers)
        if optimizer in self._casts.passed and not self.updates.has_narrow_weights:
            result = self.updater.update(optimizer, apply, closure, updates_scale=updates_scale)
        else:
            with ExitStack() as stack:
                if optimizer not in self._casts.passed and not self._is_uneven:
                    stack.enter_context(self._casts.watching(optimizer))
                if self.updates.has_narrow_weights:
                    closure = partial(self._follow_after, closure, optimizer, stack)
                result = self.updater.update(optimizer, apply, closure, updates_scale=updates_scale)
                if self.updater.updates > updates:
                    self.updates.note_update(optimizer)
        if self._accumulation.batches > PLAIN_BATCHES:
            release(run.wide.weights)
        self._accumulation.batches = 0
        return result

    def note_skipped_update(self) -> None:
        """Call where a loop that scales the loss without a scaler has skipped an update."""
        self._run.record.scaler_skips += 1

    def _follow_after(self, closure: Callable[[], Any], optimizer: Optimizer, stack: ExitStack) -> Any:
        """Runs the closure, and then follows the update. Only the closure shows which weights have a gradient."""
        loss = closure()
        stack.enter_context(self.updates.following_update(optimizer))
        return loss

    def note_gradient_norms(self) -> None:
        """Call after a window's last batch, where that was not sampled or not known to be the last."""
        run = self._run
        if run.window.measured is not None and run.window.measured.has_ranges:
            plan = Plan(low_dtype=self.session.low_dtype, weights=run.schedule.measured)
            sample = Sample(plan, self.session.layers, run.attempt)
            sample.note_gradient_norms(are_shards=run.loop.shards_gradients)
            run.window.add(sample.finish(None, run.session.scaling.for_a_sample(), run.loop.ranks))

    def close_window(self) -> Window:
        run = self._run
        if self.updater.has_bad_gradients:
            self.updater.end_window()
        if self.updates.has_narrow_weights:
            self.updates.end_window()
        window = run.window
        run.window = Window()
        run.coverage.steps += 1
        if not window.incurable:
            self._responder.incurable_steps = 0
        self._failed_windows += window.dropped or window.nonfinite
        if window.dropped:
            run.record.dropped_steps += 1
            window.restore_buffers(self.session.state.buffers(), self.session.promotions.accumulators.exact_values)
            self.session.state.shards.clear()
        if window.loss is not None:
            self._publisher.losses.add(run.loop.log_step, window.loss)
            if self._compares and not window.dropped:
                self._training.silent.note_loss(window.loss)
        elif window.measured is not None and window.measured.loss and not window.dropped:
            self._publisher.losses.add(run.loop.log_step, window.measured.loss / run.loop.ranks.size)
        if window.measured is not None or window.eventful or window.nonfinite:
            self._publish(run.loop.log_step, window.measured)
        has_news = run.record.incident_count != self._summarized_incidents
        if has_news or time.monotonic() - self._summarized_at > _SUMMARY_INTERVAL:
            self._summarize(has_ended=False)
        return window

    def evaluate(self, step: Step) -> Any:
        run, is_known = self._run, step.name in self._in_fp32
        run.policy.switch_to(training=False)
        if not is_known:
            try:
                with without_mode(run.tracker):
                    return Transaction(run, self._responder, self.updater, self._evaluation, step).execute()
            except (RuntimeError, TypeError) as error:
                # Code that only evaluation runs may not take the types that a promotion hands on, as NumPy no bf16.
                is_promotions = is_type_error(error) and run.policy.current and not isinstance(error, NumericalError)
                if not (is_promotions and step.repeatable and step.rollback is not None):
                    raise
                step.rollback.rewind()
            finally:
                self._responder.saver.forget()
        with self.session.promotions.trying(ALL_FP32), nullcontext() if is_known else self.session.repeating():
            output = self._run_unchecked(step)
        self._in_fp32.add(step.name)
        run.console.evaluates_in_fp32(step.name)
        return output

    def end_evaluation(self, *, publish: bool) -> None:
        self._report_undiagnosed(self._evaluation)
        self._evaluation.end_loop()
        self._responder.share()
        self._run.policy.switch_to(training=True)
        if publish and self._run.window.eventful:
            self._publish(self._run.loop.log_step, None)

    def end_training(self) -> None:
        for examiner in self._examiners.values():
            self._report_undiagnosed(examiner)
        self.publish_last()

    def _report_undiagnosed(self, examiner: Examiner) -> None:
        """Reports a fault that did not show again while the steps after it were recorded."""
        situation = examiner.visible.undiagnosed
        examiner.visible.undiagnosed = None
        if situation is not None:
            self._responder.respond(Fault("unknown", Unknown()), situation)

    def publish_last(self) -> None:
        self._publish(max(0, self._run.loop.log_step - 1), None, final=True)

    def _publish(self, step: int, measured: Measurements | None, *, final: bool = False) -> None:
        run = self._run
        with run.console.attempt:
            scale, skips = run.session.scaling.read()
            run.record.scaler_skips += skips
            if run.session.scaling.is_on and run.session.scaling.is_collapsing(scale):
                run.console.scale_collapses(run.loop.when.step, scale, run.record.scaler_skips)
            run.loop.show(self._publisher.publish(step, measured, scale, run.loop.ranks.size))
            self._publisher.refresh(step, final=final)

    def _summarize(self, *, has_ended: bool) -> None:
        run = self._run
        self._summarized_at = time.monotonic()
        self._summarized_incidents = run.record.incident_count
        if run.files is not None:
            with run.console.attempt:
                run.files.write_summary(self._publisher.summary(has_ended=has_ended))

    def store(self) -> None:
        """Bring the record up to date before it is saved."""
        record, wide = self._run.record, self._run.wide
        record.buffers |= self.session.promotions.accumulators.encode_buffers()
        record.rounds_stochastically |= wide.is_stochastic

    def close(self, *, trained: bool) -> None:
        run = self._run
        self.store()
        if self._has_started and (trained or (run.record.lineage is None and run.record.incidents)):
            with run.attempt:
                run.record.lineage = Lineage.trace(run.loop.module, self._initial_weights)
        self.session.promotions.apply(NO_CURES)
        self.updater.remove_hooks()
        run.wide.close()
        self._summarize(has_ended=True)
        self._publisher.upload(final=True)
        made_no_update = bool(self._failed_windows) and not self.updater.updates
        policy_path = run.files.policy_path if run.files else None
        # Compiled calls are not counted, and other ranks may have called what this one did not.
        is_counted = not self.session.is_compiled and run.loop.ranks.size == 1
        in_force = run.record.in_training if trained else run.record.policy
        summary = journal.summary(
            run.record,
            run.coverage,
            policy_path,
            found=run.policy.found,
            never_called=self.session.promotions.never_called(in_force) if is_counted else [],
            made_no_update=made_no_update,
        )
        if summary and (trained or run.record.incident_count > self._known_incidents):
            run.console.say(summary)
        elif trained and run.coverage.steps:
            with run.console.attempt:
                found = self._publisher.summary(has_ended=True)
                sentences = [f"{found.verdict}, after {counted(found.steps, 'step')}", *found.notes]
                run.console.inform(f"{'. '.join(sentences)}.")


# For a training loop that the guard can watch, but not steer.


def only_monitoring(options: Options, reason: str, console: Console) -> Options:
    """Raises `ValueError` for a policy, which would not be in force."""
    if options.fallback and options.fallback.policy:
        raise ValueError(
            f"`policy` cannot be applied, since {reason}. Leave it out, or train with DDP."
            " To promote layers here, call `precision_guard.promote(model, policy)` before training."
        )
    if options.fallback or options.drift:
        console.only_monitors(reason, measures_ranges=options.ranges is not None)
    return Options(ranges=options.ranges, dirpath=options.dirpath)
