"""Optimizers that compute in fp16 by themselves, for weights of a wider type.

An overflow there zeroes an update or ruins the weights, and the loss does not show it. So such an optimizer's update is
checked like a step, taken back if it overflows, and made again in fp32. bf16 has the range of fp32, and is left alone.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from precision_guard import _torch_internals as internals
from precision_guard._diagnosis.faults import Cause, Explanation, Fault, call_at
from precision_guard._engine.decision import Decision, Situation, decide
from precision_guard._engine.response import Responder
from precision_guard._engine.run import Run
from precision_guard._model.boundary import Boundary
from precision_guard._model.layers import WHOLE_STEP
from precision_guard._model.memory import HostMemoryBudget, has_room_for, offloaded
from precision_guard._model.optimizers import StepPatch, owners, weights_of
from precision_guard._model.sites import Site, current_site
from precision_guard._numerics.finite import all_finite
from precision_guard._numerics.trees import floats_in, leaves_of, tensors_in
from precision_guard._policy.policy import FP32_OPTIMIZER, Entry, Policy
from precision_guard._reporting.incidents import Fate
from precision_guard._rollback.snapshot import GlobalGenerators
from precision_guard._rollback.walk import Reach, Walk, is_torchs
from precision_guard._tape.listener import get_written_tensors
from precision_guard._tape.listening import compiled_calls, listening
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.tape import Kernel, kernel_of, whole_storage

_CURE = Policy({WHOLE_STEP: Entry(switches=frozenset({FP32_OPTIMIZER}))})
# An update writes the weights, the gradients and about two tensors of state.
_COPIES_OF_WEIGHTS = 4
# They do not read their first argument, which may be uninitialized.
_OVERWRITING = ("copy", "fill", "zero", "foreach_copy", "foreach_zero")


@dataclass(frozen=True)
class OptimizerOverflow(Cause):
    optimizer: str

    def explain(self, fault: Fault, where: str) -> Explanation:
        return Explanation(
            f"fp16 overflow in {self.optimizer}.step()",
            f"The optimizer casts to fp16 by itself, and {call_at(fault.site)} gave inf or NaN there.",
            edit="compute this in fp32 or bf16",
        )


class _Widening(internals.WatchingMode):
    """Gives fp32 wherever fp16 is asked for."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kernel_of(function).computes:
            args = [_without_fp16(value) for value in args]
            kwargs = {name: _without_fp16(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _without_fp16(argument: Any) -> Any:
    return torch.float32 if argument is torch.float16 else argument


def _has_nonfinite_operand(kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> Tensor | bool:
    """An operation that only passes an infinity on has not overflowed. A state may start at `inf` on purpose."""
    operands = list(leaves_of((args, kwargs)))
    if any(isinstance(operand, float) and not math.isfinite(operand) for operand in operands):
        return True
    is_fp16 = any(getattr(operand, "dtype", operand) is torch.float16 for operand in operands)
    if not (is_fp16 and kernel.computes and kernel.reads_values):
        return False
    read = floats_in(args[1:] if kernel.name in _OVERWRITING else args)
    flags = [~tensor.isfinite().all() for tensor in read if has_storage(tensor)]
    return reduce(operator.or_, flags, False)


class _CheckedUpdate(internals.WatchingMode):
    """Notes whether each result in fp16 is finite, and keeps all that is overwritten."""

    def __init__(self, optimizer: Optimizer, run: Run) -> None:
        super().__init__()
        self._layers = run.session.layers
        self._attempt = Boundary(self._give_up)
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._checks: list[tuple[Tensor, Site]] = []
        self._host_memory = HostMemoryBudget()
        self._stays = False
        self.can_restore = True
        with self._attempt:
            size = sum(internals.stored_values(weight).nbytes for weight in weights_of(optimizer))
            self._stays = run.loop.device.type == "cuda" and has_room_for(_COPIES_OF_WEIGHTS * size, run.loop.device)
            walk = Walk().add(Reach.OBJECTS, values=[(optimizer, None)])
            self._saved = [*walk.containers, *walk.tensors, *walk.generators, GlobalGenerators(run.loop.device)]

    def _give_up(self, _: Exception) -> None:
        self.can_restore = False
        self._copies.clear()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and internals.has_wrappers(types):
            return NotImplemented
        kernel, kwargs = kernel_of(function), kwargs or {}
        written = get_written_tensors(kernel, args, kwargs) if kernel.computes else []
        for tensor in written if self.can_restore else ():
            with self._attempt:
                self._keep(tensor)
        has_nonfinite_operand: Tensor | bool = False
        with self._attempt:
            has_nonfinite_operand = _has_nonfinite_operand(kernel, args, kwargs)
        result = function(*args, **kwargs)
        with self._attempt:
            if not kernel.may_alias:
                self._made.update(tensor.untyped_storage() for tensor in tensors_in(result) if has_storage(tensor))
            for tensor in floats_in(written or result) if kernel.computes and not kernel.is_empty else ():
                if tensor.dtype is torch.float16 and not kernel.is_collective:
                    is_expected = tensor.isfinite().all() | has_nonfinite_operand
                    self._checks.append((is_expected, current_site(self._layers, kernel.name, Site())))
        return result

    def _keep(self, tensor: Tensor) -> None:
        if (address := address_of(tensor)) not in self._copies and tensor.untyped_storage() not in self._made:
            values = whole_storage(tensor.detach())
            if not (self._stays or self._host_memory.take(values.nbytes, is_pinned=values.is_cuda)):
                raise MemoryError
            self._copies[address] = values, values.clone() if self._stays else offloaded(values)

    @property
    def uses_fp16(self) -> bool:
        return bool(self._checks)

    def first_overflow(self) -> Site | None:
        flags = [flag.to(self._checks[0][0].device) for flag, _ in self._checks]
        are_finite = torch.stack(flags).tolist() if flags else []
        return next(
            (site for is_finite, (_, site) in zip(are_finite, self._checks, strict=True) if not is_finite), None
        )

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()
        for values, copy in self._copies.values():
            values.copy_(copy.to(values.device))


def _after_closure(
    step: Callable[..., Any], args: Any, kwargs: dict[str, Any], enter: Callable[[ExitStack], None]
) -> Any:
    """Calls an optimizer's `step`. `enter` gets a stack for what follows each call of the closure."""
    closure: Any = args[0] if args else kwargs.get("closure")

    def call_closure(*inner_args: Any, **inner_kwargs: Any) -> Any:
        stack.close()
        loss = closure(*inner_args, **inner_kwargs)
        enter(stack)
        return loss

    with ExitStack() as stack:
        if not callable(closure):
            enter(stack)
            return step(*args, **kwargs)
        return step(call_closure, *args[1:], **kwargs) if args else step(**kwargs | {"closure": call_closure})


class OptimizerCasts:
    """Watches the first update of each optimizer that is not torch's, a few later ones, and all that use fp16."""

    def __init__(self, run: Run, responder: Responder) -> None:
        self._run = run
        self._responder = responder
        self._uses_fp16: dict[Optimizer, bool] = {}
        self.passed: set[Optimizer] = set()
        """Those whose updates need no watching until this is cleared."""

    @contextmanager
    def watching(self, optimizer: Optimizer) -> Iterator[None]:
        run = self._run
        has_fp16_weights = any(weight.dtype is torch.float16 for weight in weights_of(optimizer))
        is_wanted = run.options.fallback is not None and not (has_fp16_weights or run.wide.weights)
        is_wanted &= not run.session.state.shards.has_master_weights
        inner = [one for one in dict.fromkeys(owners(optimizer).values()) if is_wanted and not is_torchs(one)]
        patches = [StepPatch(one, partial(self._step, one)) for one in inner]
        try:
            yield
        finally:
            for patch in patches:
                patch.remove()
        if not any(self._uses_fp16.get(one, True) for one in inner):
            self.passed.add(optimizer)

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run, updates = self._run, []
        if _CURE | run.policy.current == run.policy.current:
            return _after_closure(step, args, kwargs, partial(_widen, optimizer))

        def check(stack: ExitStack) -> None:
            stack.enter_context(listening())
            updates.append(stack.enter_context(_CheckedUpdate(optimizer, run)))
            stack.callback(_note_compiled_code, updates[-1], compiled_calls.value)

        result = _after_closure(step, args, kwargs, check)
        site = next(filter(None, (update.first_overflow() for update in updates)), None)
        mine = (any(update.uses_fp16 for update in updates), site, len(updates) == 1 and updates[0].can_restore)
        uses_fp16, sites, can_restore = zip(*run.loop.ranks.gather(mine), strict=True)
        self._uses_fp16[optimizer] = any(uses_fp16) or self._uses_fp16.get(optimizer, False)
        if (site := next(filter(None, sites), None)) is not None and not run.window.nonfinite:
            fault = Fault("backward_overflow", OptimizerOverflow(type(optimizer).__name__), site)
            again = partial(_after_closure, step, [lambda: result], {}, partial(_widen, optimizer))
            self._respond(fault, optimizer, updates[0].restore if all(can_restore) else None, again)
        return result

    def _respond(
        self, fault: Fault, optimizer: Optimizer, restore: Callable[[], None] | None, again: Callable[[], Any]
    ) -> None:
        run = self._run
        fault = replace(fault, cure=run.policy.current | _CURE)
        situation = Situation(repeatable=restore is not None, damaging=restore is not None)
        decision = decide(fault, run.options, situation)
        if decision is Decision.REPEAT and restore is not None:
            restore()
            again()
            if not run.loop.ranks.any(not all_finite(weights_of(optimizer))):
                return self._responder.promote(fault, Fate.UPDATE_REPEATED)
            fault, decision = replace(fault, cure=None, failed_cure=fault.cure), Decision.DROP
        self._responder.carry_out(decision, fault, situation, restore)


def _note_compiled_code(update: _CheckedUpdate, calls_before: int) -> None:
    update.can_restore &= compiled_calls.value == calls_before


def _widen(optimizer: Optimizer, stack: ExitStack) -> None:
    for tensor in floats_in(list(optimizer.state.values())):
        if tensor.dtype is torch.float16:
            tensor.data = tensor.data.float()
    stack.enter_context(_Widening())
