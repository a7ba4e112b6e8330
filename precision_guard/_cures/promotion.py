"""Running part of a model in a wider type, without changing its parameters or its `state_dict`."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from precision_guard._cures.accumulators import Accumulators
from precision_guard._cures.stand_ins import InsideAutocast, Keeper, Promoted, Regions, StandIn, Unpromoted
from precision_guard._cures.updates.names import named_in
from precision_guard._cures.widening import SlotFinder
from precision_guard._model.boundary import SILENT, Boundary
from precision_guard._model.hooks import Hooks
from precision_guard._model.layers import WHOLE_STEP, Layers, ancestors, contains, is_outside
from precision_guard._numerics.formats import DTYPES
from precision_guard._policy.matching import Twin, find_twins, with_twins, without_outside_twins
from precision_guard._policy.policy import NO_CURES, OWN, SWITCHES, TOTAL_SWITCH, Policy
from precision_guard._torch_internals import accelerated_forward, compiling_backward_without_autocast

STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


def device_of(module: nn.Module) -> torch.device:
    tensor = next(chain(module.parameters(), module.buffers()), None)
    return getattr(module, "device", torch.get_default_device()) if tensor is None else tensor.device


def _promoted_in(stand_ins: Iterable[StandIn]) -> set[str]:
    return {one.origin.name for one in stand_ins if isinstance(one.origin, Promoted) and one.origin.calls}


class Promotions:
    """Keeps a model in line with a policy. Change it only between steps, never between forward and backward.

    Under a guard, the policy also reaches the other models that a step calls, and each twin of a promoted module.
    """

    def __init__(
        self, layers: Layers, device: torch.device, attempt: Boundary = SILENT, *, is_guarded: bool = True
    ) -> None:
        self.layers = layers
        self.device = device
        self._is_guarded = is_guarded
        self.policy = NO_CURES
        self.is_active = False
        """Whether the policy has any entry."""
        self._attempt = attempt
        """Entered around the search for other models and twins, whose failure must not end a run."""
        self.installed: list[StandIn] = []
        self._whole: StandIn | None = None
        self._switches: list[tuple[str, nn.Module]] = []
        self.accumulators = Accumulators(layers)
        self._regions = Regions(device.type, None)
        self._twins: list[Twin] | None = None
        self._called: set[str] = set()
        """The models that the current pass has called."""
        self._has_found_model = True
        self._has_run: set[str] = set()
        """The modules that have run promoted, under earlier policies."""

    def refresh(self) -> None:
        """Take in the layers that have come and gone."""
        with self.trying(NO_CURES):
            self.layers.refresh()
            self._twins = None

    def with_twins(self, policy: Policy) -> Policy:
        if not (self._is_guarded and policy.promotions):
            return policy
        if self._twins is None:
            self._twins = []
            with self._attempt:
                self._twins = find_twins(self.layers)
        return with_twins(policy, self._twins)

    def to_store(self, policy: Policy) -> Policy:
        """Returns the policy with the twins inside the model, and without those outside it."""
        return without_outside_twins(self.with_twins(policy), self._twins or [])

    def apply(self, policy: Policy) -> None:
        if policy is self.policy or policy == self.policy:
            return
        self._remove(self.installed)
        self.policy = policy
        self.is_active = bool(policy)
        self._whole = None
        whole = DTYPES.get(self.with_twins(policy).width_of(WHOLE_STEP) or "")
        self._regions = Regions(self.device.type, whole, is_guarded=self._is_guarded)
        self._regions.is_exact = policy.is_exact
        self._regions.reads_uncast_batch = policy.reads_uncast_batch
        present = (name for name in policy if name in self.layers.modules)
        words = [(word, name) for name in present for word in sorted(policy[name].switches)]
        self._switches = [(word, self.layers.modules[name]) for word, name in words if word in SWITCHES]
        totals = ((name, TOTAL_SWITCH.fullmatch(word)) for word, name in words)
        paths = [f"{name}.{total[1]}".removeprefix(".") for name, total in totals if total]
        paths += [path for path, _, is_nudged in named_in(policy, self.layers) if is_nudged]
        self.accumulators.total_paths = paths
        self._promote(self.layers.modules)

    def _remove(self, stand_ins: list[StandIn]) -> None:
        self._has_run |= _promoted_in(stand_ins)
        for stand_in in reversed(stand_ins):
            stand_in.remove()
        self.installed = [stand_in for stand_in in self.installed if not stand_in.origin.is_removed]

    def _promote(self, names: Iterable[str]) -> None:
        """Give these modules the stand-ins that the policy calls for."""
        if not (policy := self.with_twins(self.policy)).promotions:
            return
        root_methods = [method for method in STEP_METHODS if callable(getattr(type(self.layers.root), method, None))]
        owners = [name for name, wide in policy.promotions.items() if wide == OWN]
        find_slots = SlotFinder()
        for name in names:
            module, wide = self.layers.modules[name], policy.width_of(name)
            methods = ["forward"] if self.layers.is_callable(name) else []
            is_own = name in owners and wide != "fp32"
            make: Callable[[str], StandIn]
            if wide is not None or is_own:
                dtype = torch.float32 if is_own else DTYPES[wide or ""]
                make = partial(
                    Promoted,
                    module,
                    name=name,
                    dtype=dtype,
                    named=name in policy.promotions,
                    regions=self._regions,
                    own=is_own,
                    slots=find_slots(module, own=is_own),
                )
                if name == WHOLE_STEP:
                    self._whole = make("step")
                    methods = methods + root_methods
            elif any(contains(owner, name) for owner in owners) and next(module.parameters(), None) is not None:
                make = partial(Unpromoted, module, regions=self._regions)
            else:
                continue
            for method in methods:
                self._install(make(method))

    def _install(self, stand_in: StandIn) -> None:
        module, added = stand_in.module, [stand_in]
        if stand_in.method == "forward":
            if isinstance(stand_in, Promoted) and (found := accelerated_forward(module)):
                added = [InsideAutocast(stand_in, *found)]
            if not isinstance(module, torch.jit.ScriptModule):
                added.append(Keeper(stand_in))
        for one in added:
            one.install()
        self.installed += added

    def never_called(self, policy: Policy) -> list[str]:
        """Returns the promotions that no eager call has gone through, as where other code only reads a weight."""
        has_run = self._has_run | _promoted_in(self.installed)
        enclosing = {outer for name in has_run for outer in ancestors(name)}
        return [name for name in policy.promotions if name and name not in has_run and name not in enclosing]

    def _note_call(self, thread: int, module: nn.Module) -> None:
        if threading.get_ident() != thread:
            return
        if (model := self.layers.model_of(module)) is None:
            with self._attempt:
                model = self._add_outside(module) if self.layers.is_new_model(module) else None
        if model:
            self._called.add(model)

    def _add_outside(self, model: nn.Module) -> str:
        """Adds another model.

        It replaces those of its class that this pass has not called: a step may make them anew.
        """
        for name, known in list(self.layers.outside.items()):
            if type(known) is type(model) and name not in self._called:
                self._remove_outside(name)
        names = self.layers.add_outside(model)
        self._has_found_model = True
        self._twins = None
        self._promote(names)
        return names[0]

    def _remove_outside(self, name: str) -> None:
        self._remove([stand_in for stand_in in self.installed if self.layers.model_of(stand_in.module) == name])
        self.layers.remove_outside(name)
        self._twins = None

    def _lacks_model(self) -> bool:
        return any(is_outside(name) and name not in self.layers.modules for name in self.policy.promotions)

    def end_step(self) -> None:
        """Other models are held only for their promotions, so that their owner can free them."""
        if not self.policy.promotions:
            for name in list(self.layers.outside):
                self._remove_outside(name)

    @contextmanager
    def conditions(self, *, is_recorded: bool = False, may_compile: bool = True) -> Iterator[None]:
        """Enter around the forward and the backward pass. No stand-in is at hand in the second.

        Looking for other models wraps every module call in the process. So it is done only on a recorded pass, on the
        pass after one that found a model, which the step may create anew, and while the policy names a missing one.
        """
        finds_models = is_recorded or (bool(self.policy.promotions) and (self._has_found_model or self._lacks_model()))
        self._has_found_model = False
        self._called.clear()
        for keeper in self.installed:  # The step may call `forward` itself.
            if isinstance(keeper, Keeper):
                keeper.renew()
        with ExitStack() as stack:
            if self._is_guarded and finds_models:
                hooks = stack.enter_context(Hooks(self._attempt))
                hooks.before_any.append(partial(self._note_call, threading.get_ident()))
            if self.policy.promotions and may_compile:
                stack.enter_context(compiling_backward_without_autocast())
            for word, module in self._switches:
                stack.enter_context(SWITCHES[word](module))
            if self.accumulators:
                stack.enter_context(self.accumulators.upcast())
            yield

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a function that is no method of the model as the step itself."""
        return function(*args, **kwargs) if self._whole is None else self._whole.run(function, args, kwargs)

    @contextmanager
    def trying(self, policy: Policy, *, writes_weights: bool = True) -> Iterator[None]:
        before = self.policy
        self.apply(policy)
        regions = self._regions
        self._regions.writes_weights = writes_weights
        try:
            yield
        finally:
            regions.writes_weights = True
            self.apply(before)
