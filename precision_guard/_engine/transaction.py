"""One step under guard.

`Transaction.execute` is the way of a healthy step: save, run, look, commit. `Transaction._respond` is the way of a
faulty one: find the cure, go back, run under the cure, and commit that pass. What no cure mends is kept or dropped.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from precision_guard._diagnosis.faults import BadWeight, Divergence, DriftCause, Fault, OutOfDomain, shared
from precision_guard._diagnosis.reference import LARGE_ERROR
from precision_guard._engine.decision import Decision, Situation, cures_overflows, decide, stops_updates, wants_cure
from precision_guard._engine.examiner import Examiner
from precision_guard._engine.interface import Step
from precision_guard._engine.passes import Pass, Probes, Role, UnsyncedRankError, run_pass
from precision_guard._engine.response import Responder
from precision_guard._engine.run import Run
from precision_guard._engine.update import Updater
from precision_guard._model.boundary import SILENT
from precision_guard._policy.policy import ALL_FP32, Policy
from precision_guard._probes.recording import GRADIENT, Outputs, left_behind
from precision_guard._reporting.incidents import Fate
from precision_guard._rollback.rollback import Unrepeatable
from precision_guard._rollback.state import Depth


@dataclass(slots=True)
class Transaction:
    run: Run
    responder: Responder
    updater: Updater
    examiner: Examiner
    step: Step

    def execute(self, *, is_sampled: bool = False) -> Any:
        """Runs the step, and returns what the loop expects of it."""
        run, step, examiner = self.run, self.step, self.examiner
        probes, done = self._save(is_sampled), None
        try:
            done = run_pass(run, step, probes)
            if done.health.raised:
                done = self._after_exception(done)
            if step.rollback is not None and step.rollback.depth is not Depth.ORDINARY:
                examiner.learn(done)
            fault = examiner.visible.find(done)
            if fault is None and (done.probes or done.health.raised or done.has_held_updates):
                done, fault = self._look_closer(done)
            return self._commit(done) if fault is None else self._respond(done, fault)
        except UnsyncedRankError as error:
            self.responder.stop_alone(error.__cause__)
        except (KeyboardInterrupt, SystemExit):
            # A checkpoint may be written on the way out, and must not hold what a faulty step left.
            if done is not None and not done.health.ok and stops_updates(run.options):
                step.discard()
            raise
        finally:
            if step.rollback is not None and step.rollback.is_in_use:
                with run.attempt:
                    step.rollback.finish()
            if run.session.layers.outside:
                run.session.promotions.end_step()

    def _save(self, is_sampled: bool) -> Probes | None:
        """Saves the state, and returns what watches the step. A step that could not be saved runs all the same."""
        run, step, probes = self.run, self.step, None
        with run.attempt:
            if run.session.state.is_outdated():
                run.session.refresh()
            probes, depth = self.examiner.choose_probes(step, is_sampled)
            if run.options.fallback is not None or (step.repeatable and probes):
                step.rollback = run.session.save(step, depth)
                if step.trains and run.window.first_state is None:
                    run.window.first_state = step.rollback.model
        if self.responder.saver.may_save:
            self.responder.saver.note_step(step)
        return probes

    def _commit(self, done: Pass) -> Any:
        if self.step.trains:
            window, health = self.run.window, done.health
            if done.measured is not None:
                window.add(done.measured)
            if done.losses and self.run.options.fallback is not None:
                window.loss = (window.loss or 0.0) + health.loss
            window.nonfinite |= not health.finite_gradients
            if not health.finite_buffers and health.forward_ok:
                buffers = self.run.session.narrow_buffers
                for fault in shared(done.ranks, buffers.overflowed())[:1]:
                    self.responder.respond(fault, Situation(), buffers.clamp)
        return done.output

    # A step that is sampled, or that has raised

    def _again(self, probes: Probes | None = None, role: Role = Role.FIRST) -> Pass:
        """Goes back to the step's start, and runs it in the place of the last pass."""
        assert self.step.rollback is not None
        self.step.rollback.rewind()
        with self.run.session.repeating():
            return run_pass(self.run, self.step, probes, role)

    def _after_exception(self, done: Pass) -> Pass:
        """Runs a step again that ran out of memory, without what the guard held."""
        run, rollback = self.run, self.step.rollback
        if rollback is None or not done.ranks.any(isinstance(done.error, torch.OutOfMemoryError)):
            return done
        held_more = bool(done.probes or rollback.gradients)
        if done.had_remainders and (done.ranks.size > 1 or not held_more):
            self.responder.on_no_room(run.wide.drop_remainders())
        elif done.ranks.any(held_more):
            run.console.no_room()
        else:
            raise done.error or torch.OutOfMemoryError("The step ran out of memory on another rank.")
        if done.error is not None:
            done.error.__traceback__ = None  # It may hold tensors.
        run.is_short_of_memory |= bool(rollback.gradients)
        rollback.rewind()
        rollback.gradients = None
        with run.session.repeating():
            done = run_pass(run, self.step)
        return self._after_exception(done) if done.health.raised else done

    def _look_closer(self, done: Pass) -> tuple[Pass, Fault | None]:
        """Looks for a silent fault in a step that has no visible one. Also returns the pass that counts."""
        if done.health.raised and (unwatched := self._without_probes(done)) is not None:
            if (fault := self.examiner.visible.find(unwatched)) is not None:
                return unwatched, fault
            done = unwatched
        done.reraise_if_failed()
        if done.has_held_updates:
            done = self._as_it_was(done)
        return done, self.examiner.silent.find(done) if done.probes else None

    def _without_probes(self, first: Pass) -> Pass | None:
        """Some code raises under any dispatch mode. Returns a pass without probes, if they are why the step raised.

        An error that came only once, as a signal handler's does, is kept.
        """
        session, raises_again = self.run.session, False
        if first.probes and not first.ranks.any(not first.can_rewind):
            with SILENT, first.ranks.together():
                raises_again = session.trial(self.step, session.promotions.policy, ranks=first.ranks).health.raised
        if not raises_again or (done := self._again()).health.raised:
            return None
        self.examiner.stop_watching(first)
        return done

    # A faulty step

    def _respond(self, first: Pass, fault: Fault) -> Any:
        situation = self._situation(first, fault)
        is_undone = False
        if fault.least_change is not None and situation.repeatable:
            fault = self._with_cure(first, fault)
            is_undone = fault.cure is not None and self.step.repeatable
            if is_undone and self._is_refuted(first, fault):
                self.examiner.silent.refuted.add(fault.site.line)
                return self._commit(self._as_it_was(first))
        proposal = self._proposal_to_try(first, fault, situation)
        if proposal is not None and (cured := self._try_for_real(fault, proposal)) is not None:
            fault = self.responder.with_saved_step(replace(fault, cure=proposal, search=None), first.ranks)
            return self._promote(first, cured, fault, situation)
        is_undone |= proposal is not None
        fault = self._with_cure(first, fault)
        situation = replace(situation, repeatable=situation.repeatable and self.step.repeatable)
        decision = decide(fault, self.run.options, situation)
        if decision is Decision.REPEAT:
            fault = self.responder.with_saved_step(fault, first.ranks)  # The repeat may move the weights.
            assert fault.cure is not None
            # A trial is eager and has no hooks of the loop's, so the real step may need more.
            whole = self.run.session.promotions.policy | (fault.cure | ALL_FP32).simplified()
            for policy in [fault.cure] if fault.cure.is_whole else [fault.cure, whole]:
                if self._is_sound(cured := self._under(policy)):
                    return self._promote(first, cured, replace(fault, cure=policy), situation)
            fault = replace(fault, cure=None, failed_cure=fault.cure)
            decision = situation.without_cure
            is_undone = True
        return self._keep_or_drop(first, fault, self._with_missed(situation), decision, is_undone=is_undone)

    def _situation(self, done: Pass, fault: Fault) -> Situation:
        run, step, rollback = self.run, self.step, self.step.rollback
        # A scaler skips gradients that overflow only at its scale.
        gradients_ok = done.health.finite_gradients or (fault.only_in_loss and run.session.scaling.is_on)
        is_poisoned = False
        if step.trains and not done.health.ok and gradients_ok and rollback is not None:
            with run.attempt:
                is_poisoned = rollback.is_poisoned()
        poisoned, can_rewind = zip(*done.ranks.gather((is_poisoned, done.can_rewind)), strict=True)
        return Situation(
            trains=step.trains,
            repeatable=all(can_rewind),
            damaging=done.health.raised or not gradients_ok or any(poisoned),
            ranks=done.ranks,
            when=run.loop.when,
        )

    def _with_missed(self, situation: Situation) -> Situation:
        """Adds what the rollback could not put back on any rank."""
        missed = None
        with self.run.attempt:
            missed = None if self.step.rollback is None else self.step.rollback.missed()
        assert situation.ranks is not None
        return replace(situation, missed=next(filter(None, situation.ranks.gather(missed)), None))

    def _is_refuted(self, first: Pass, fault: Fault) -> bool:
        """Returns whether the real step gives much the same under a cure, so that only its tape has the fault.

        That is a tape with the eager operations of compiled code, or one with gaps.
        """
        step, recorded = self.step, first.recorded
        if step.rollback is None or recorded is None or fault.cure is None:
            return False
        uncured = self._left_behind()
        step.rollback.rewind()
        earlier = left_behind(() if step.rollback.gradients is None else step.parameters, (), recorded.layers)
        cured = self._under(fault.cure, records=not step.trains)
        with self.run.attempt, first.ranks.together():
            if step.trains and cured.health.ok and first.ranks.any(bool(uncured.of_kind(GRADIENT))):
                before, after = uncured - earlier, self._left_behind() - earlier
                if recorded.distance(before, after) > (fault.least_change or 0):
                    return False
                labels = [label for label in after.parts if label[0] != GRADIENT and label in before.parts]
            elif not step.trains and cured.recorded is not None:
                before, after = recorded.real, cured.recorded.real
                labels = [label for label in after.parts if label in before.parts]
            else:
                return False
            return not any(found.share > LARGE_ERROR for found in recorded.deviations(before, after, labels).values())
        return False

    def _left_behind(self) -> Outputs:
        session = self.run.session
        return left_behind(self.step.parameters, session.state.held_tensors(self.step.optimizers), session.layers)

    def _proposal_to_try(self, first: Pass, fault: Fault, situation: Situation) -> Policy | None:
        """Returns the cure that the tape proposes, if it is safe to run the real step under it without a trial.

        That is so where the pass can be recorded and taken back, and leaves no rank waiting if it fails. A cure of
        several modules needs trials anyway, to see which of them it can do without.
        """
        session, step = self.run.session, self.step
        if fault.search is None or not (situation.repeatable and wants_cure(fault, self.run.options)):
            return None
        if first.ranks.size > 1 or session.is_compiled or step.updates_itself or len(set(fault.search.modules)) > 1:
            return None
        with SILENT:
            if first.is_harmful or (step.rollback is not None and step.rollback.stream() is None):
                return fault.search.proposal(session.ladder)
        return None

    def _try_for_real(self, fault: Fault, proposal: Policy) -> Pass | None:
        """Returns the pass under a proposal, if that has cured the fault."""
        assert fault.search is not None
        done = self._under(proposal, records=True)
        with SILENT:  # A trial will tell.
            if self._is_sound(done) and done.recorded is not None and fault.search.judge(done.recorded).cured:
                return done
        return None

    def _with_cure(self, first: Pass, fault: Fault) -> Fault:
        """Searches for the least policy that cures a trial. A step that runs only once gets the next rung, untried."""
        run, step, search = self.run, self.step, fault.search
        if search is None:
            return fault
        fault, ladder = replace(fault, search=None), run.session.ladder
        is_wanted = isinstance(fault.cause, DriftCause) or cures_overflows(run.options) or not run.journal.knows(fault)
        if step.repeatable and not is_wanted:  # It would only be printed, and has been.
            return fault
        if step.repeatable:
            trial = partial(run.session.trial, step, ranks=first.ranks, is_needed=first.is_harmful)
            with run.attempt:
                try:
                    with first.ranks.together():
                        return search.run(fault, ladder, trial)
                except Unrepeatable:
                    step.repeatable = False
        return replace(fault, cure=search.proposal(ladder))

    def _under(self, policy: Policy, *, records: bool = False) -> Pass:
        """Runs the real step under a cure, which is taken off again."""
        run = self.run
        plan = run.schedule.next_plan(run.loop.log_step, forced=True) if self.step.trains else None
        with run.session.promotions.trying(policy):
            done = self._again(Probes(plan, records) if plan or records else None, Role.CURE)
            return self._as_it_was(done) if done.has_held_updates and _is_skipped(done) else done

    def _is_sound(self, done: Pass) -> bool:
        has_result = bool(done.losses) or not self.step.trains or self.step.updates_itself
        return (done.health.ok and has_result) or _is_skipped(done) or done.ranks.any(done.has_updated)

    def _promote(self, first: Pass, cured: Pass, fault: Fault, situation: Situation) -> Any:
        """Makes the cure hold from now on, and commits the pass that ran under it."""
        situation = self._with_missed(situation)
        fate = Fate.SKIPPED_BY_SCALER if _is_skipped(cured) else Fate.APPLIED
        if not self.step.trains:
            fate = Fate.EVALUATED
        elif self.run.window.dropped:
            fate = Fate.WINDOW_DROPPED
        self.responder.promote(fault, fate, situation, is_leased=self._may_return(first, fault, situation))
        self.examiner.note_cure(fault)
        return self._commit(cured)

    def _may_return(self, first: Pass, fault: Fault, situation: Situation) -> bool:
        """Returns whether the fault, if it came again, would show at once, and be cured as exactly and as cheaply."""
        session = self.run.session
        is_plain = fault.kind == "forward_overflow" or (fault.kind == "backward_overflow" and not session.scaling.is_on)
        shows = is_plain and not first.health.ok and not first.health.raised and self.step.trains
        return shows and not (self.step.updates_itself or situation.missed or session.is_compiled)

    def _keep_or_drop(
        self, first: Pass, fault: Fault, situation: Situation, decision: Decision, *, is_undone: bool
    ) -> Any:
        """`is_undone` says that later passes have replaced what the first computed."""
        step, health = self.step, first.health
        if self.run.doubtful_state and isinstance(fault.cause, Divergence | OutOfDomain | BadWeight):
            fault = replace(fault, kind="unknown", doubtful_state=self.run.doubtful_state)
        only_gradients = health.forward_ok and not health.finite_gradients
        if only_gradients and not (decision.keeps_step or fault.is_from_precision or step.updates_itself or is_undone):
            return self._drop_unless_repaired(first, fault, situation, decision)
        self.responder.carry_out(decision, fault, situation, step.discard)
        if decision.promotes_for_next_step:
            self.examiner.note_cure(fault)
        if not decision.keeps_step:
            self.run.window.add(first.measured if step.trains else None)
            return first.output
        if decision is Decision.WARN:
            first.reraise_if_failed()
        is_stale = is_undone or (first.has_held_updates and situation.repeatable)
        return self._commit(self._as_it_was(first) if is_stale else first)

    def _drop_unless_repaired(self, first: Pass, fault: Fault, situation: Situation, decision: Decision) -> Any:
        """Some programs replace bad gradients before the update, so the verdict comes just before that.

        If later batches run until then, only the gradients are dropped.
        """
        undo = self.step.discard if self.step.ends_window() else None
        drop = partial(self.responder.carry_out_later, self.step, decision, fault, situation, undo)
        self.updater.drop_unless_finite(drop, partial(self.examiner.visible.note_mended, fault))
        return self._commit(first)

    def _as_it_was(self, first: Pass) -> Pass:
        """Runs a step again unchanged, after its updates were held back or its cure failed."""
        if not self.step.repeatable or first.has_updated or self.step.rollback is None:
            return first
        self.run.window.add(first.measured if self.step.trains else None)
        return self._again(role=Role.AS_IT_WAS)


def _is_skipped(done: Pass) -> bool:
    """A cure is searched for at a low loss scale. What overflows at the real one is the scaler's to skip."""
    return done.health.forward_ok and not done.health.finite_gradients and done.scale > 1
