"""Carrying out a decision, and telling the user."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from precision_guard._cures.updates.weights import Listener
from precision_guard._diagnosis import faults
from precision_guard._diagnosis.faults import (
    BadBatch,
    BadWeight,
    BatchOverflow,
    Divergence,
    Fault,
    NoRoom,
    Pending,
    Unlocated,
    Unreachable,
    UnrestoredNan,
)
from precision_guard._diagnosis.overflow import of_cast_error
from precision_guard._engine.decision import Decision, Situation, decide, may_raise, wants_cure
from precision_guard._engine.interface import Step
from precision_guard._engine.run import Run, Term
from precision_guard._model.layers import WHOLE_STEP, unwrapped
from precision_guard._model.ranks import ALONE, Ranks
from precision_guard._policy.policy import Entry, Policy
from precision_guard._policy.storage import spelled
from precision_guard._reporting import files
from precision_guard._reporting.incidents import Fate, Handling, NumericalError, When
from precision_guard._rollback.walk import detached_copy
from precision_guard._torch_internals import is_partitioned, is_sharded

# These arise after the backward pass, so running the step again does not show them.
_AFTER_THE_STEP = (
    faults.SmallEpsilon,
    faults.UpdateOverflow,
    faults.LostUpdates,
    faults.ClippedWhileScaled,
    faults.BufferOverflow,
    faults.NoRoom,
)
# Incurable steps in a row that end a run by default: where it cannot recover, and where the cause may be in the data.
_PATIENCE, _LONG_PATIENCE = 20, 1000
_NOW = Situation()


# Saving the step in which a fault arose, as it was when it began.


def _on_the_cpu(tensor: Tensor) -> Tensor:
    whole: Any = tensor.detach()
    return (whole.full_tensor() if is_sharded(whole) else whole).to("cpu", copy=True)


class StepSaver:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.may_save = bool(run.options.save_steps) or may_raise(run.options)
        self._latest: tuple[Step, Policy] | None = None
        self.count = 0

    def note_step(self, step: Step) -> None:
        """Keeps a step until the next one, since lost updates show only after their window."""
        if self.may_save:
            self._latest = step, self._run.session.promotions.policy

    def forget(self) -> None:
        self._latest = None

    def with_saved_step(self, fault: Fault, ranks: Ranks) -> Fault:
        """Saves the latest step. All of `ranks` must call it."""
        if self._latest is None or isinstance(fault.cause, faults.Pending) or fault.saved_step is not None:
            return fault
        self.count += 1
        folder = self._run.journal.folder or self._run.options.dirpath or os.getcwd()
        return replace(fault, saved_step=self._save(fault, self._run.loop.when, folder, ranks))

    def _save(self, fault: Fault, when: When, folder: str, ranks: Ranks) -> str | None:
        """Returns the path, or `None` after a warning."""
        path = None
        try:
            with ranks.together():
                content = self._content(fault, when, ranks)
                if ranks.rank == 0:
                    stage = "" if when.stage is None else f"-{when.stage.replace(' ', '-')}"
                    path = files.write(folder, f"step-{when.step}{stage}", content)
                return ranks.gather(path)[0]
        except Exception as error:
            self._run.console.once("saved step", f"the step could not be saved in {folder} ({error}).")
            return None

    def _content(self, fault: Fault, when: When, ranks: Ranks) -> dict[str, Any]:
        assert self._latest is not None
        (step, policy) = self._latest
        loop = self._run.loop
        session = self._run.session
        if ranks.size < loop.ranks.size and any(map(is_sharded, loop.module.parameters())):
            raise RuntimeError("its weights are sharded, and the other ranks cannot be reached")
        if any(map(is_partitioned, loop.module.parameters())):
            raise RuntimeError("under ZeRO-3 no rank has the weights")
        if step.rollback is None:
            raise RuntimeError("the state before the step could not be saved")
        with step.rollback.aside(()):
            sample = {
                "batch": detached_copy(step.batch, _on_the_cpu),
                "raw_batch": detached_copy(step.raw_batch, _on_the_cpu),
                "generators": files.generator_states(loop.device),
            }
            groups = {"weights": loop.module.named_parameters(), "buffers": loop.module.named_buffers()}
            tensors = {
                group: {unwrapped(name): _on_the_cpu(tensor) for name, tensor in named if not is_lazy(tensor)}
                for group, named in groups.items()
            }
        faulty_rank = (fault.rank or 0) if ranks.size > 1 else 0
        return {
            **ranks.gather(sample if ranks.rank == faulty_rank else {})[faulty_rank],
            **tensors,
            "uncast_buffers": dict(loop.uncast_buffers),
            "in_eval_mode": [name for name, layer in session.layers.modules.items() if not layer.training],
            "policy": spelled(policy),
            "precision": loop.precision,
            "scale": float(loop.scaler.get_scale()) if loop.scaler is not None else 1.0,
            "method": step.name,
            "arguments": list(step.arguments),
            "when": {"step": when.step, "stage": when.stage, "batch_idx": when.batch_idx, "epoch": when.epoch},
            "is_in_the_step": not isinstance(fault.cause, _AFTER_THE_STEP),
        }


# Carrying out a decision, and telling the user.


class Responder(Listener):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._loop = run.loop
        self.saver = StepSaver(run)
        self.last_incident: int | None = None
        """Its `log_step`."""
        self.incurable_steps = 0
        """In a row."""
        self._first_incurable_cause: faults.Cause | None = None
        self._unshared: list[tuple[Fault, Handling, When]] = []

    def respond(self, fault: Fault, situation: Situation = _NOW, undo: Callable[[], None] | None = None) -> Decision:
        """Decides on a fault that arises outside a step's transaction, and so is never repeated,
        and carries that out.
        """
        decision = decide(fault, self._run.options, replace(situation, repeatable=False))
        self.carry_out(decision, fault, situation, undo)
        return decision

    def carry_out(
        self, decision: Decision, fault: Fault, situation: Situation, undo: Callable[[], None] | None
    ) -> None:
        """Any decision but `REPEAT`. `undo` takes back what the fault did."""
        if undo is not None and not decision.keeps_step:
            undo()
        dropped = decision in (Decision.DROP, Decision.SKIP, Decision.DROP_AND_PROMOTE)
        fate = Fate.CLAMPED if decision is Decision.CLAMP else Fate.KEPT
        if fault.only_in_loss and situation.trains and not situation.damaging:
            fate = Fate.HARMLESS
        if dropped:
            fate = Fate.DROPPED if situation.trains else Fate.LOGS_DROPPED
        if dropped and situation.trains and not situation.is_past:
            self._run.window.dropped = self._run.window.eventful = True
        if decision is Decision.RAISE:
            self._stop(
                fault,
                Handling("raised"),
                situation,
                saves=not self._loop.shares_folder or bool(self._run.options.dirpath),
            )
        elif decision.promotes_for_next_step:
            self.promote(self.with_saved_step(fault, situation.ranks), fate, replace(situation, missed=None))
        elif decision is Decision.DROP and not situation.is_past:
            self._give_up(fault, situation)
        elif not isinstance(fault.cause, Pending):
            is_uncured = not dropped and wants_cure(fault, self._run.options)
            self._report(fault, Handling("dropped" if dropped else "warned", fate, is_uncured=is_uncured), situation)

    def carry_out_later(
        self, step: Step, decision: Decision, fault: Fault, situation: Situation, undo: Callable[[], None] | None
    ) -> None:
        """Carries out a decision on a step that later ones of its window may have followed."""
        self.saver.note_step(step)
        self.carry_out(decision, fault, situation, undo)

    def promote(self, fault: Fault, fate: Fate, situation: Situation = _NOW, *, is_leased: bool = False) -> None:
        assert fault.cure is not None
        term = Term.EVALUATION if not situation.trains else Term.LEASED if is_leased else Term.PERMANENT
        known = self._run.record.policy
        promoted = self._run.policy.promote(fault.cure, self._loop.log_step, term)
        extra_bytes = self._run.wide.extra_bytes() if fault.cure.has_updates else 0
        handling = Handling("promoted", fate, promoted, missed=situation.missed, extra_bytes=extra_bytes)
        is_known = known == self._run.record.policy and fate.repeated
        self._report(fault, replace(handling, is_known=is_known), situation)

    def on_no_room(self, extra_bytes: int) -> None:
        self._report(Fault("lost_updates", NoRoom(extra_bytes)), Handling("promoted"))

    def on_unreachable(self, optimizer: Optimizer, count: int) -> None:
        self._run.policy.apply()
        self._report(Fault("lost_updates", Unreachable(type(optimizer).__name__, count)), Handling("warned"))

    def stop_alone(self, error: BaseException | None) -> NoReturn:
        """Stops the run over a cast error, on a rank that cannot reach the others."""
        assert error is not None
        session = self._run.session
        fault, policy = of_cast_error(error, session.layers), session.promotions.policy
        rung = session.ladder.next_step(policy, [fault.site.module or WHOLE_STEP], range_fault=True)
        fault = replace(fault, rank=self._loop.ranks.rank, cure=policy | rung)
        self._stop(fault, Handling("raised", Fate.UNSYNCED), Situation(ranks=ALONE))

    def _stop(self, fault: Fault, handling: Handling, situation: Situation, *, saves: bool = False) -> NoReturn:
        """A saved step holds training data, so it is written only where the user has asked for it or for the stop."""
        ranks = situation.ranks or self._loop.ranks
        when = situation.when or self._loop.when
        if saves or self._run.options.save_steps:
            fault = self.saver.with_saved_step(fault, ranks)
        raise NumericalError(self._run.journal.enter(fault, handling, _timed(when, ranks)))

    def with_saved_step(self, fault: Fault, ranks: Ranks | None) -> Fault:
        """Saves the latest step, while `save_steps` allows it."""
        ranks = ranks or self._loop.ranks
        # Ranks must count alike, so one that evaluates by itself saves only for a stop.
        if self.saver.count >= self._run.options.save_steps or ranks.size < self._loop.ranks.size:
            return fault
        return self.saver.with_saved_step(fault, ranks)

    def _patience(self, fault: Fault) -> float:
        fallback = self._run.options.fallback
        if fallback is not None and fallback.patience is not None:
            return fallback.patience
        has_trained = self._loop.log_step >= self.incurable_steps
        if not has_trained or isinstance(fault.cause, Divergence | BadWeight | UnrestoredNan):
            return _PATIENCE
        return math.inf if isinstance(fault.cause, BadBatch | BatchOverflow) else _LONG_PATIENCE

    def _give_up(self, fault: Fault, situation: Situation) -> None:
        run = self._run
        self.incurable_steps += not run.window.incurable
        run.window.incurable = True
        if self.incurable_steps == 1:
            self._first_incurable_cause = fault.cause
        elif isinstance(fault.cause, Unlocated) and self.incurable_steps >= _PATIENCE:
            fault = self._with_nan_holders(fault, situation.ranks or self._loop.ranks)
        taken_back = isinstance(fault.cause, Divergence) and run.policy.take_back(self._loop.log_step)
        if self.incurable_steps >= self._patience(fault):
            self._stop(fault, Handling("raised", taken_back=taken_back, patience=self.incurable_steps), situation)
        self._report(
            fault, Handling("dropped", Fate.DROPPED, taken_back=taken_back, missed=situation.missed), situation
        )

    def _with_nan_holders(self, fault: Fault, ranks: Ranks) -> Fault:
        """Blames stored state for a NaN that no operation made, if some holds one, or another fault came first."""
        holders: list[str] = []
        with self._run.attempt:
            holders = self._run.session.state.find_nan_holders(self._loop.optimizers)
        holders = list(dict.fromkeys(name for names in ranks.gather(holders) for name in names))
        if not holders and isinstance(self._first_incurable_cause, Unlocated):
            return fault
        return replace(fault, cause=UnrestoredNan(tuple(holders)))

    def _report(self, fault: Fault, handling: Handling, situation: Situation = _NOW) -> None:
        """Enters an incident. In a distributed evaluation, that waits for `share`."""
        everyone, when = self._loop.ranks, situation.when or self._loop.when
        is_shared = situation.ranks is None or everyone.size == 1 or when.stage is None
        ranks = everyone if is_shared else situation.ranks or everyone
        fault = fault if situation.is_past or handling.promoted else self.with_saved_step(fault, ranks)
        when = _timed(when, ranks)
        if is_shared:
            self._enter(fault, handling, when)
        elif ranks.size == 1:
            self._unshared.append((replace(fault, rank=everyone.rank), handling, when))
        elif everyone.rank == 0:
            self._unshared.append((fault, handling, when))

    def _enter(self, fault: Fault, handling: Handling, when: When) -> None:
        self._run.window.eventful = True
        self.last_incident = self._loop.log_step
        self._run.journal.enter(fault, handling, when)

    def share(self) -> None:
        """Shares cures and incidents after an evaluation, in which each rank may have had and cured its own batches."""
        if self._loop.ranks.size == 1:
            return
        mine = self._unshared
        self._unshared = []
        everyone = self._loop.ranks.gather((self._run.record.policy, mine))
        self._run.policy.add_for_evaluation(Policy.union(policy for policy, _ in everyone))
        told: set[tuple[str, Entry]] = set()
        for fault, handling, when in (report for _, reports in everyone for report in reports):
            if not handling.promoted or not told.issuperset(handling.promoted.items()):
                told.update(handling.promoted.items())
                self._enter(fault, handling, when)


def _timed(when: When, ranks: Ranks) -> When:
    return replace(when, time=ranks.gather(time.time())[0])
