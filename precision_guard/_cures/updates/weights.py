"""Keeps a model's optimizers and buffers in line with the updates that a policy cures."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from precision_guard._cures.accumulators import Accumulators
from precision_guard._cures.updates import remainders
from precision_guard._cures.updates.checkpoints import scatter_remainders
from precision_guard._cures.updates.names import named_in, without_tensors
from precision_guard._cures.updates.remainders import keep, kept_by
from precision_guard._cures.updates.step import WideStep
from precision_guard._model.layers import Layers
from precision_guard._model.memory import has_room_for
from precision_guard._model.optimizers import StepPatch, nested, owners, weights_of
from precision_guard._model.ranks import Ranks
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._policy.policy import NO_CURES, Policy
from precision_guard._torch_internals import is_sharded, stored_values

# A weight that its own first this many updates did not move in fp32 is beyond the cure.
TRIAL_UPDATES = 3
# The 16-bit tensors that Adam keeps for a weight. Room is left for them where the state is not set up yet.
_USUAL_STATE = 2


class Listener:
    """Is told of what a cure could not do, on all ranks and between updates."""

    def on_no_room(self, extra_bytes: int) -> None:
        """The remainders were given up, and the weights are rounded stochastically."""

    def on_unreachable(self, optimizer: Optimizer, count: int) -> None:
        """The policy must be applied again, without what `reachable` leaves out."""


def _has_been_trained(state: remainders.State) -> bool:
    """Most optimizers set their state up in the first update. The others count their steps."""
    return bool(state) and bool(state.get("step", 1))


def _is_time_to_compare(updates: int) -> bool:
    """Returns True after `TRIAL_UPDATES` updates, and whenever their number has doubled."""
    trials, rest = divmod(updates, TRIAL_UPDATES)
    return not rest and trials.bit_count() == 1


class WideUpdates:
    def __init__(self, layers: Layers, accumulators: Accumulators, ranks: Ranks, seed: Callable[[], str]) -> None:
        """`seed` names the step that is under way, in the same way on all ranks and in a resumed run."""
        self._layers = layers
        self.ranks = ranks
        self._seed = seed
        self.listener = Listener()
        self._accumulators = accumulators
        self.weights: dict[Tensor, None] = {}
        """Those that have the cure. Some may be frozen for now."""
        self.is_stochastic = False
        """Whether they have no remainders, for want of memory."""
        self._optimizers: list[Optimizer] = []
        self._patches: dict[Optimizer, StepPatch] = {}
        self._admitted: set[tuple[Optimizer, Tensor]] = set()
        self._misses: dict[Tensor, int] = {}
        """For each admitted weight that no update has moved in fp32 yet, how many have tried."""
        self._updates: Counter[Optimizer] = Counter()
        """Since the optimizer last had a weight admitted."""
        self._policy = NO_CURES
        self._resolved_for: tuple[Any, list[Any]] = (None, [])
        self.is_updating = False
        """Whether the `step` of a patched optimizer is under way."""
        self._unreachable: set[Tensor] = set()

    @property
    def exact_weights(self) -> Mapping[Tensor, None]:
        return {} if self.is_stochastic else self.weights

    def can_reach(self, weight: Tensor, optimizer: Optimizer) -> bool:
        """LBFGS searches along the loss, which a remainder does not change."""
        return weight not in self._unreachable and not isinstance(optimizer, LBFGS)

    def has_reached(self, weight: Tensor) -> bool:
        return weight not in self._misses and any((optimizer, weight) in self._admitted for optimizer in self._patches)

    def reachable(self, policy: Policy) -> Policy:
        return without_tensors(policy, self._unreachable, self._layers) if self._unreachable else policy

    def attach(self, optimizers: Iterable[Optimizer]) -> None:
        """Call before each update too, since training code may replace or cast weights, layers and optimizers."""
        self._optimizers = list(optimizers)
        modules, identities = self._resolved_for
        if modules is not self._layers.modules or identities != self._identities():
            self.apply(self._policy, {})

    def _identities(self) -> list[Any]:
        return [(id(one), [(id(w), w.dtype) for w in weights_of(one)]) for one in self._optimizers]

    def _patch(self) -> None:
        """Patches the optimizers that have a cured weight. A wrapper such as SAM steps its inner one outside `step`."""
        found = (one for optimizer in self._optimizers if self.weights for one in nested(optimizer))
        wanted = [one for one in found if any(weight in self.weights for weight in weights_of(one))]
        for optimizer in [optimizer for optimizer in self._patches if optimizer not in wanted]:
            self._patches.pop(optimizer).remove()
        for optimizer in wanted:
            if optimizer not in self._patches:
                self._patches[optimizer] = StepPatch(optimizer, torch.compiler.disable(partial(self._step, optimizer)))

    def apply(self, policy: Policy, exact_buffers: Mapping[str, str]) -> None:
        self._policy = policy
        self._resolved_for = (self._layers.modules, self._identities())
        optimized = {weight for optimizer in self._optimizers for weight in weights_of(optimizer)}
        weights: dict[Tensor, None] = {}
        buffers: list[str] = []
        for name, tensor, is_nudged in named_in(policy, self._layers):
            if is_nudged and tensor not in optimized and not is_sharded(tensor):
                buffers.append(name)
            elif tensor.dtype in LOW_DTYPES:
                weights[tensor] = None
        self._forget(self.weights.keys() - weights.keys())
        self.weights = weights
        self._accumulators.set_buffers(buffers, exact_buffers)
        self._patch()
        self._keep_remainders(self._optimizers)

    def _keep_remainders(self, optimizers: Iterable[Optimizer]) -> None:
        """Takes loaded remainders out of the optimizers' state, also where the policy is yet to come."""
        for optimizer in optimizers:
            for owner in set(owners(optimizer).values()):
                if optimizer in self._patches or any(map(remainders.has_entries, owner.state.values())):
                    keep(owner, optimizer)

    def _forget(self, weights: Iterable[Tensor]) -> None:
        if weights := set(weights):
            for weight, owner in self._owners():
                if weight in weights:
                    kept_by(owner).entries.pop(weight, None)
            self._misses = {weight: count for weight, count in self._misses.items() if weight not in weights}
            self._admitted = {pair for pair in self._admitted if pair[1] not in weights}

    def _owners(self) -> list[tuple[Tensor, Optimizer]]:
        """The cured weights that this rank trains, each with the optimizer that holds its state."""
        found = (pair for optimizer in self._optimizers for pair in owners(optimizer).items())
        return [(weight, owner) for weight, owner in found if weight in self.weights]

    def extra_bytes(self) -> int:
        """Returns the bytes that the cure holds between steps, on this rank."""
        return self._accumulators.count_extra_bytes() + (0 if self.is_stochastic else self._remainder_bytes())

    def _remainder_bytes(self) -> int:
        return sum(remainders.bytes_kept(w, owner.state.get(w, {})) for w, owner in self._owners() if w.requires_grad)

    def drop_remainders(self) -> int:
        """Round stochastically from now on. Returns the bytes that the remainders needed."""
        self.is_stochastic = True
        for weight, owner in self._owners():
            kept_by(owner).entries.pop(weight, None)
        return self._remainder_bytes()

    def _step(self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_updating:  # Its wrapper has called it.
            return original(*args, **kwargs)
        self._admit(optimizer)
        # Ranks cannot agree inside an update, and would drift apart if one rounded in another way.
        step = WideStep(optimizer, self, self._seed(), may_drop_remainders=self.ranks.size == 1)
        stepped: set[Optimizer] = set()
        self.is_updating = True
        try:
            with register_optimizer_step_post_hook(lambda one, *_: stepped.add(one)):
                result = step.run(original, args, kwargs)
        finally:
            self.is_updating = False
        if step.dropped_bytes is not None:
            self.listener.on_no_room(step.dropped_bytes)
        if stepped:  # A wrapper may have left the update out.
            self._judge(optimizer, step)
        return result

    def _admit(self, optimizer: Optimizer) -> None:
        """Make room for the weights that are new to the cure. All ranks have the same ones, and agree on that."""
        trained = (weight for weight in weights_of(optimizer) if weight.requires_grad and weight in self.weights)
        if not (new := [weight for weight in trained if (optimizer, weight) not in self._admitted]):
            return
        if refused := [weight for weight in new if not self.can_reach(weight, optimizer)]:
            self.give_up(optimizer, refused)
            return
        self._admitted.update((optimizer, weight) for weight in new)
        self._misses |= dict.fromkeys(new, 0)
        self._updates[optimizer] = 0
        self._keep_remainders([optimizer])
        mine = owners(optimizer)
        if any(map(is_sharded, new)):
            scatter_remainders(mine, self.ranks)
        if self.is_stochastic:
            self.drop_remainders()
        elif self.ranks.any(not self._reserve({weight: mine[weight] for weight in new if weight in mine})):
            self.listener.on_no_room(self.drop_remainders())

    @torch.no_grad()
    def _reserve(self, new: Mapping[Tensor, Optimizer]) -> bool:
        """`new` has the owner of each weight. Returns whether there was room for their remainders."""
        states = {weight: owner.state.get(weight, {}) for weight, owner in new.items()}
        entries = {weight: kept_by(owner).entries.setdefault(weight, {}) for weight, owner in new.items()}
        try:
            lacking = [weight for weight in new if not remainders.take_over(weight, states[weight], entries[weight])]
            needed: Counter[torch.device] = Counter()
            for weight in lacking:
                needed[weight.device] += remainders.bytes_kept(weight, states[weight])
            if not all(has_room_for(count, device) for device, count in needed.items()):
                return False
            generator = torch.Generator().manual_seed(zlib.crc32(self._seed().encode()))
            for weight in lacking:
                entry = entries[weight][remainders.key_of(remainders.WEIGHT)] = remainders.new_entry(weight)
                # One that has the cure from its first update on stays equal to an fp32 weight, bit for bit.
                if weight.dtype is torch.bfloat16 and _has_been_trained(states[weight]):
                    remainders.randomize(entry, weight, generator)
            if self.ranks.size > 1:  # They could not agree inside the update, where the state is set up.
                unset = (stored_values(weight) for weight in lacking if not states[weight])
                _held = [torch.empty_like(weight) for weight in unset for _ in range(_USUAL_STATE)]
        except torch.OutOfMemoryError:
            return False
        return True

    def _judge(self, optimizer: Optimizer, step: WideStep) -> None:
        """Give up the weights that the cure does not reach. Ranks compare them less and less often."""
        for weight in [weight for weight in self._misses if weight in step.updated]:
            self._misses[weight] += 1
            if weight in step.reached:
                del self._misses[weight]
        self._updates[optimizer] += 1
        if _is_time_to_compare(self._updates[optimizer]):
            weights = [weight for weight in weights_of(optimizer) if weight in self.weights]
            everyones = self.ranks.gather([self._misses.get(weight, 0) >= TRIAL_UPDATES for weight in weights])
            if beyond := [weight for weight, *flags in zip(weights, *everyones, strict=True) if any(flags)]:
                self.give_up(optimizer, beyond)

    def give_up(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        """Take these weights out of the policy. All ranks must do so."""
        self._unreachable.update(weights)
        self.listener.on_unreachable(optimizer, len(weights))

    def close(self) -> None:
        """The remainders stay with their optimizers. A Trainer has moved the weights to the host by now."""
        for owner in {owner for _, owner in self._owners()}:
            kept_by(owner).follow_weights()
        self._optimizers = []
        self._patch()
