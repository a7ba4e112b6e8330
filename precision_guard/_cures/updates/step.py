"""One call of an optimizer's `step`, with its cured weights updated in fp32."""

import inspect
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from precision_guard import _torch_internals as internals
from precision_guard._cures.updates import remainders
from precision_guard._cures.updates.operations import Ledger, Span, WideOperations, is_gapless
from precision_guard._cures.updates.remainders import kept_by
from precision_guard._cures.updates.slices import Operand, Slicer
from precision_guard._model.optimizers import nested, owners
from precision_guard._model.patches import patched
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._numerics.trees import tensors_in
from precision_guard._torch_internals import stored_values

_ADAM_STEPS = {inspect.unwrap(Adam.step), inspect.unwrap(AdamW.step)}
# Averages over some ten steps, for which bf16 has digits enough. One over a thousand would stop decaying.
_SHORT_AVERAGES = ("exp_avg", "momentum_buffer")


# Faster ways through two families of optimizers. The results are those of widening each of their operations.


def is_torchs_adam(optimizer: Optimizer) -> bool:
    return inspect.unwrap(type(optimizer).step) in _ADAM_STEPS


def fused_adam(
    optimizer: Optimizer, cured: Container[Tensor], collect: Callable[..., Any], group: dict[str, Any], *args: Any
) -> Any:
    """Wraps the method in which Adam collects a group's tensors, and takes the cured weights out of its lists.

    They get torch's fused kernel instead. That is one operation to widen, where Adam's default has seven.
    """
    result = collect(group, *args)
    lists = [value for value in args if isinstance(value, list)]
    is_special = any(group.get(option) for option in ("fused", "capturable", "differentiable"))
    chosen = [weight in cured and internals.has_fused_kernels(weight.device) for weight in lists[0]]
    if is_special or not any(chosen):
        return result
    for device in dict.fromkeys(weight.device for weight in lists[0]):
        here = [is_cured and weight.device == device for weight, is_cured in zip(lists[0], chosen, strict=True)]
        if any(here):
            with internals.without_function_modes():
                _update(optimizer, group, *([item for item, wanted in zip(items, here) if wanted] for items in lists))  # noqa: B905
    for items in lists:  # The list for `amsgrad` may be empty.
        items[:] = [item for item, is_cured in zip(items, chosen, strict=False) if not is_cured]
    return result


def _update(optimizer: Optimizer, group: dict[str, Any], *lists: list[Tensor]) -> None:
    *tensors, steps = lists
    internals.foreach_add(steps, 1)
    device = tensors[0][0].device
    counts = torch.stack(steps).to(device, torch.float32, non_blocking=not tensors[0][0].is_cpu)
    is_decoupled = group.get("decoupled_weight_decay", isinstance(optimizer, AdamW))
    internals.fused_adam(is_decoupled)(
        *([internals.stored_values(tensor) for tensor in column] for column in tensors),
        list(counts),
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=float(group["weight_decay"]),
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def is_torchaos(owner: Any) -> bool:
    """Returns whether it is torchao's. Those call `torch.compile` on a function that updates one weight in place.

    Run eagerly, that function takes five times as long. So it is given fp32 copies, and counts as one operation.
    """
    return getattr(owner, "__module__", "").startswith("torchao.optim.")


# One call of an optimizer's `step`, with its cured weights updated in fp32.


class Cure(Protocol):
    """What lasts from one update to the next. The closure may change it."""

    weights: dict[Tensor, None]
    is_stochastic: bool

    def drop_remainders(self) -> int: ...


class WideStep:
    """A weight keeps a remainder, or else is rounded stochastically.

    In bf16, the long averages of its state are rounded stochastically, which keeps them moving at no cost in memory.
    In fp16 they would underflow, so there they keep remainders too.
    """

    def __init__(self, optimizer: Optimizer, cure: Cure, seed: str, *, may_drop_remainders: bool) -> None:
        self._optimizer = optimizer
        self._cure = cure
        self._may_drop_remainders = may_drop_remainders
        self._slicer = Slicer(sum(stored_values(weight).numel() for weight in cure.weights), seed)
        self._ledger = Ledger()
        self._stack = ExitStack()
        self._operations = WideOperations(
            self._ledger, self._slicer, on_weight=self._enter_state, make_room=self._drop_remainders
        )
        self._owners: dict[Tensor, Optimizer] = {}
        self._spans: dict[Tensor, Span] = {}
        self._state_sizes: dict[Tensor, int] = {}
        self.reached = self._operations.reached
        """The weights that an operation in fp32 has moved."""
        self.dropped_bytes: int | None = None
        """Set where it had to give the remainders up."""

    @property
    def updated(self) -> Container[Tensor]:
        """The cured weights that had a gradient."""
        return self._owners

    def run(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and callable(args[0]):
            args = (partial(self._call_closure, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": partial(self._call_closure, kwargs["closure"])}
        else:
            self._begin()
        try:
            result = step(*args, **kwargs)
        finally:
            self._stack.close()
            del self._operations  # It refers back to this object, which holds the buffers.
        self._end()
        if self._ledger.has_temporaries():
            self._round_kept_temporaries()
        return result

    def _call_closure(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The forward and the backward pass are no part of the update."""
        self._stack.close()
        self._end()
        loss = closure(*args, **kwargs)
        self._begin()
        return loss

    def _state(self, weight: Tensor) -> remainders.State:
        """Asking the optimizer's `defaultdict` would add an entry."""
        return self._owners[weight].state.get(weight, {})

    def _entries(self, weight: Tensor) -> remainders.Entries:
        return kept_by(self._owners[weight]).entries.setdefault(weight, {})

    def _begin(self) -> None:
        # A function mode would see each of the many small calls in here, and make them several times slower.
        with torch.no_grad(), internals.without_function_modes():
            found = owners(self._optimizer).items()
            cured = ((w, owner) for w, owner in found if w in self._cure.weights and w.dtype in LOW_DTYPES)
            self._owners = {weight: owner for weight, owner in cured if weight.grad is not None}
            for weight in self._owners:
                self._enter(weight)
        self._widen()

    def _widen(self) -> None:
        optimizers = set(self._owners.values())
        for optimizer in filter(is_torchs_adam, optimizers):
            collect = partial(fused_adam, optimizer, self._spans)
            self._stack.enter_context(patched(optimizer, **{internals.COLLECT_GROUP: collect}))
        if any(is_torchaos(kind) for optimizer in optimizers for kind in type(optimizer).__mro__):
            self._stack.enter_context(patched(torch, compile=self._compile))
        # A dispatch mode cannot look into compiled code, and Dynamo would give up for good on code that it met there.
        self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        self._stack.enter_context(self._operations)

    def _compile(self, compile: Callable[..., Any], function: Any, **options: Any) -> Any:
        def call(*args: Any) -> Any:
            self._stack.close()
            try:
                compiled = compile(function, **options)
                if self._ledger.find(stored_values(args[0])) is None:
                    return compiled(*args)
                return self._operations.on_wide_copies(lambda wide: compiled(*wide), args, tensors_in(args))
            finally:
                self._widen()

        return call if is_torchaos(function) else compile(function, **options)

    def _enter(self, weight: Tensor) -> None:
        local = stored_values(weight)
        span = Span(weight=weight, spreads=True, is_stochastic=self._cure.is_stochastic)
        if not is_gapless(local):
            return
        if remainders.has_entries(self._state(weight)):  # Not every `load_state_dict` calls hooks.
            kept_by(self._owners[weight]).take_from(self._owners[weight])
        if not self._cure.is_stochastic:
            span.remainder = remainders.remainder_in(self._entry_for(weight), weight.dtype)
        if self._ledger.add(local, span) is None:
            self.reached.add(weight)  # This rank's shard is empty.
        self._spans[weight] = span
        if self._keeps_state(weight) and weight.grad is not None and not weight.grad.is_sparse:
            self._ledger.add(stored_values(weight.grad), Span(spreads=True))  # Its square may underflow.
        self._state_sizes.pop(weight, None)
        self._enter_state(weight)

    def _entry_for(self, weight: Tensor) -> Tensor:
        entries = self._entries(weight)
        if len(entries) > 1 and not self._state(weight):  # The state was reset, and its remainders go with it.
            for key in entries.keys() - {remainders.key_of(remainders.WEIGHT)}:
                del entries[key]
        if (entry := remainders.entry_for(weight, remainders.WEIGHT, entries)) is None:
            entry = entries[remainders.key_of(remainders.WEIGHT)] = remainders.new_entry(weight)
        return entry

    def _keeps_state(self, weight: Tensor) -> bool:
        return remainders.keeps_state(weight) and not self._cure.is_stochastic

    def _enter_state(self, weight: Tensor) -> None:
        """Enters the optimizer's state in the ledger.

        It is called during the update too, which may set the state up.
        """
        state = self._state(weight)
        if self._state_sizes.get(weight) == len(state):
            return
        for name, tensor in remainders.state_tensors(weight, state):
            local = stored_values(tensor)
            if self._ledger.find(local) is not None:
                continue
            if not self._keeps_state(weight):
                is_long = weight.dtype is torch.bfloat16 and name not in _SHORT_AVERAGES
                self._ledger.add(local, Span(is_stochastic=is_long))
            elif is_gapless(local) and (entry := remainders.entry_for(tensor, name, self._entries(weight))) is not None:
                self._ledger.add(local, Span(remainder=remainders.remainder_in(entry, tensor.dtype), spreads=True))
        self._state_sizes[weight] = len(state)

    def _end(self) -> None:
        with torch.no_grad(), internals.without_function_modes():
            for weight, span in self._spans.items():
                self._keep_digits(weight, span)
        self._spans.clear()

    def _keep_digits(self, weight: Tensor, span: Span) -> None:
        """Keeps the digits of the tensors that the optimizer made in this update, or put in the place of others."""
        local = stored_values(weight)
        if (found := self._ledger.find(local)) is not span and found is not None and found.remainder is not None:
            self._slicer.copy(Operand(local, span.remainder, span.is_stochastic), found.operand(local))
            found.is_temporary = False
            self.reached.add(weight)
        if not self._state(weight) and weight in self.reached:
            kept_by(self._owners[weight]).stateless.add(weight)
        if self._keeps_state(weight):
            self._store_state(weight, self._entries(weight))

    @torch.no_grad()
    def _round_kept_temporaries(self) -> None:
        """Round stochastically what the optimizer has computed from the weights and keeps, as Lookahead's slow ones.

        At their nearest values, they would pull the weights back to where they were in every later update.
        """
        for optimizer in nested(self._optimizer):
            for local in map(stored_values, tensors_in(vars(optimizer))):
                span = self._ledger.find(local) if internals.is_plain(local) else None
                if span is not None and span.is_temporary and (exact := span.operand(local)).remainder is not None:
                    self._slicer.copy(Operand(local, is_stochastic=True), exact)
                    exact.remainder.zero_()  # The tensor may be held in another place too.

    def _store_state(self, weight: Tensor, entries: remainders.Entries) -> None:
        for name, tensor in remainders.state_tensors(weight, self._state(weight)):
            local = stored_values(tensor)
            if (span := self._ledger.find(local)) is None or span.remainder is None or not is_gapless(local):
                continue
            span.is_temporary = False
            if (entry := remainders.entry_for(tensor, name, entries)) is None:
                entry = entries[remainders.key_of(name)] = remainders.new_entry(tensor)
            if (kept := remainders.remainder_in(entry, tensor.dtype)).data_ptr() != span.remainder.data_ptr():
                self._slicer.copy(Operand(local, kept), span.operand(local))

    def _drop_remainders(self) -> bool:
        if self._cure.is_stochastic or not self._may_drop_remainders:
            return False
        self.dropped_bytes = self._cure.drop_remainders()
        self._ledger.drop_remainders()
        self._slicer.reset()
        return True
