"""The last stop before an optimizer changes the weights: a window that was dropped gets no further."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from precision_guard._diagnosis.faults import ClippedWhileScaled, Fault
from precision_guard._diagnosis.weights import UpdateBackup, configured_at, eps_is_at_risk, has_fp16_weights
from precision_guard._engine.decision import Decision, Situation, cures_overflows, decide
from precision_guard._engine.response import Responder
from precision_guard._engine.run import RECENT_STEPS, Run
from precision_guard._model.optimizers import owners, weights_of
from precision_guard._model.sites import Site
from precision_guard._numerics.finite import all_finite, gradients_of, norms
from precision_guard._reporting.incidents import Fate
from precision_guard._torch_internals import has_unscaled, stored_values

# Such a clip shrinks a gradient by the loss scale times its true norm over the limit. That is taken to be at least this
# share of the scale, and this factor, which neither a mean over micro-batches nor a clip at a scaled limit reaches.
_SHARE_OF_SCALE, _LEAST_SHRINK = 1 / 64, 8


# Gradients that are clipped before they are unscaled.


def _norm(optimizer: Optimizer) -> Tensor:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    found = norms([stored_values(gradient.detach()) for gradient in gradients])
    return torch.stack([norm.to(found[0].device) for norm in found]).norm() if found else torch.zeros(())


class ClippingWatch:
    """Compares each optimizer's gradients after the backward pass and before its step, once each time it is armed."""

    def __init__(self, run: Run) -> None:
        self._loop = run.loop
        self._layers = run.session.layers
        self._console = run.console
        self.armed: dict[Optimizer, Tensor | None] = {}
        """The optimizers, each with the norm of its gradients after the backward pass."""
        self._has_found = False

    def arm(self) -> None:
        if self._loop.scaler is not None and self._loop.scaler.is_enabled() and not self._has_found:
            self.armed = dict.fromkeys(self._loop.optimizers)

    def note_backward(self) -> None:
        for optimizer in self.armed:
            self.armed[optimizer] = _norm(optimizer)

    def examine(self, optimizer: Optimizer) -> Fault | None:
        """Every rank must call it. It stays armed through a step that the scaler will skip."""
        scaler, before = self._loop.scaler, self.armed[optimizer]
        mine = (0.0, 0.0)
        with self._console.attempt:
            if before is not None and not has_unscaled(scaler, optimizer):
                mine = (float(before), float(_norm(optimizer)))
        then, now = map(sum, zip(*self._loop.ranks.gather(mine), strict=True))
        if not math.isfinite(then + now):
            return None
        del self.armed[optimizer]
        scale = float(scaler.get_scale())
        if not (now > 0 and then / now >= max(_LEAST_SHRINK, _SHARE_OF_SCALE * scale)):
            return None
        self._has_found = True
        self.armed = {}
        site = Site(None, f"{type(optimizer).__name__}.step", configured_at(self._layers))
        return Fault("underflow", ClippedWhileScaled(scale, then / now), site)


# The last stop before an optimizer changes the weights: a window that was dropped gets no further.


class _NoUpdate(Exception):
    """Leaves `optimizer.step` and the scaler at once.

    There is no other clean way: the scaler fails on gradients that are all `None`, and AdamW moves weights on zeros.
    """


class _PendingVerdict(NamedTuple):
    """What to do with gradients that are not finite, once the user's hooks can no longer mend them."""

    drop: Callable[[], object]
    on_verdict: Callable[[bool], object]


class Updater:
    def __init__(self, run: Run, responder: Responder) -> None:
        self._run = run
        self._responder = responder
        self.clipping = ClippingWatch(run)
        self.has_bad_gradients = False
        """Whether this window has had any whose verdict was put off."""
        self.updates = 0
        self._verdict: _PendingVerdict | None = None
        self._hooks: list[RemovableHandle] = []
        self._is_updating = False
        self._holds_fp16: dict[tuple[Optimizer, int], bool] = {}
        self._reevaluates: set[int] = set()

    def drop_unless_finite(self, drop: Callable[[], object], on_verdict: Callable[[bool], object] = bool) -> None:
        """Calls `drop` just before the update, if the gradients are not finite by then."""
        self.has_bad_gradients = True
        self._verdict = self._verdict or _PendingVerdict(drop, on_verdict)
        if not self._hooks:  # Code that goes past the loop's wrapper of its optimizer must not get them either.
            innermost = {owner for optimizer in self._run.loop.optimizers for owner in owners(optimizer).values()}
            self._hooks = [optimizer.register_step_pre_hook(self._before_bare_step) for optimizer in innermost]

    def _before_bare_step(self, *_: Any) -> None:
        if not self._is_updating:
            self.judge_gradients()

    def judge_gradients(self) -> None:
        """Call once no hook can mend them any more."""
        verdict = self._verdict
        self._verdict = None
        loop = self._run.loop
        window = self._run.window
        if verdict is None:
            return
        gradients = gradients_of(weight for optimizer in loop.optimizers for weight in weights_of(optimizer))
        gradients += self._run.session.state.shards.gradients()
        window.nonfinite = loop.ranks.any(not all_finite(gradients))
        verdict.on_verdict(not window.nonfinite)
        if window.nonfinite and not window.dropped:
            for optimizer in loop.optimizers:
                optimizer.zero_grad(set_to_none=True)
            verdict.drop()

    def end_window(self) -> None:
        self.has_bad_gradients = False
        self.remove_hooks()
        self.judge_gradients()

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _stop_if_spoiled(self, optimizer: Optimizer) -> None:
        self.judge_gradients()
        monitor = self._run.monitor
        if self._run.window.dropped or (monitor is not None and monitor.holds(optimizer)):
            raise _NoUpdate

    def update(
        self,
        optimizer: Optimizer,
        apply: Callable[[Callable[[], Any]], Any],
        closure: Callable[[], Any],
        *,
        updates_scale: bool,
    ) -> Any:
        """See `Guard.update`."""
        run, window, calls = self._run, self._run.window, 0
        backup: UpdateBackup | None = None
        scale: Tensor | None = None
        is_fragile, patches = False, ExitStack()

        def checked() -> Any:
            nonlocal backup, scale, calls, is_fragile
            loss = closure()
            calls = calls + 1
            if self._verdict is not None or window.dropped or run.monitor is not None:
                may_be_mended = self._verdict is not None or (run.monitor is not None and run.monitor.may_be_mended)
                stop = partial(self._stop_if_spoiled, optimizer)
                if window.dropped or not (may_be_mended and run.loop.after_gradient_hooks(stop, patches)):
                    stop()
            is_fragile = run.options.fallback is not None and self._is_fragile(optimizer)
            # An optimizer that evaluates the loss again has moved the weights by the time that goes wrong.
            reevaluates = isinstance(optimizer, LBFGS) or id(optimizer) in self._reevaluates
            if calls > 1:
                self._reevaluates.add(id(optimizer))
            elif is_fragile or (reevaluates and run.options.fallback is not None):
                with run.attempt:
                    backup = UpdateBackup(optimizer)
            if optimizer in self.clipping.armed and (fault := self.clipping.examine(optimizer)):
                self._responder.respond(fault)
            if run.session.scaling.is_on:
                scale = run.session.scaling.copy_of_scale()
            return loss

        self._is_updating = True
        try:
            result = apply(checked)
        except _NoUpdate:
            if backup is not None:
                backup.restore()
            if window.dropped:
                optimizer.zero_grad(set_to_none=True)
            return None
        finally:
            self._is_updating = False
            patches.close()
        if scale is not None and updates_scale:
            run.session.scaling.stepped(scale)
        if is_fragile and not window.nonfinite:
            self._inspect(optimizer, backup)
        window.applied = not window.dropped
        self.updates += window.applied and not window.nonfinite
        return result

    def _is_fragile(self, optimizer: Optimizer) -> bool:
        """Whether finite gradients may still destroy the weights."""
        key = (optimizer, len(optimizer.param_groups))
        if key not in self._holds_fp16:  # Frozen weights count, since they may be thawed.
            self._holds_fp16[key] = any(weight.dtype is torch.float16 for weight in weights_of(optimizer))
        if not self._holds_fp16[key] or self._run.session.state.shards.has_master_weights:
            return False
        last = self._responder.last_incident
        is_recent = last is not None and self._run.loop.log_step - last < RECENT_STEPS
        return eps_is_at_risk(optimizer, self._run.wide.exact_weights) or (is_recent and has_fp16_weights(optimizer))

    def _is_damaged(self, backup: UpdateBackup | None) -> bool:
        loop = self._run.loop
        damage = torch.zeros((), dtype=torch.float32, device=loop.device)
        with self._run.console.attempt:
            damage = damage if backup is None else backup.damage(loop.device)
        return bool(loop.ranks.total(damage))

    def _inspect(self, optimizer: Optimizer, backup: UpdateBackup | None) -> None:
        """Takes back an update that has destroyed fp16 weights, where every rank can, and makes it again in fp32."""
        run, ranks = self._run, self._run.loop.ranks
        if not self._is_damaged(backup) or ranks.any(backup is None) or backup is None:
            return
        fault = ranks.gather(backup.fault(run.session.layers, run.wide))[0]
        situation = Situation(repeatable=not run.wide.is_stochastic, damaging=True)
        decision = decide(fault, run.options, situation)
        if decision is Decision.REPEAT and self._cures(optimizer, backup, fault):
            self._responder.promote(fault, Fate.UPDATE_REPEATED)
        elif cures_overflows(run.options):
            self._responder.carry_out(Decision.DROP, replace(fault, cure=None), situation, backup.restore)
        else:
            self._responder.carry_out(decision, fault, situation, backup.restore)

    def _cures(self, optimizer: Optimizer, backup: UpdateBackup, fault: Fault) -> bool:
        assert fault.cure is not None
        wide, policy = self._run.wide, self._run.policy.current
        backup.restore()
        wide.apply(policy | fault.cure, {})
        optimizer.step(lambda: None)  # type: ignore[arg-type, return-value]
        if not wide.is_stochastic and not self._is_damaged(backup):
            return True
        wide.apply(policy, {})
        return False
