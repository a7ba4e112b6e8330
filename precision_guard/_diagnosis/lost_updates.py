"""Which losses in the updates of 16-bit tensors are faults, and the policy that cures them."""

import statistics
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard._cures.updates.names import owner_of, policy_for
from precision_guard._cures.updates.weights import WideUpdates
from precision_guard._diagnosis import faults
from precision_guard._diagnosis.faults import Fault, Holder, Symptom
from precision_guard._diagnosis.weights import configured_at
from precision_guard._model.layers import Layers
from precision_guard._model.optimizers import weights_of
from precision_guard._model.sites import Site
from precision_guard._numerics.formats import name_of
from precision_guard._policy.policy import Policy
from precision_guard._probes.updates.losses import Update, Writer, WrittenBy

# A tensor is stuck when it loses this share of its updates. Healthy runs reach 0.65, and faults start at 0.98.
STUCK = 0.9
# A model that loses this share of all its updates learns at half its pace, though no tensor need be stuck.
SLOWED = 0.5
# Once a run needs the cure, a tensor that loses this share gets it too.
WORTH_CURING = 0.1
# Steps below this share of the usual ones at the same learning rate are noise, as for a bias before a BatchNorm.
_NOISE = 1 / 64
# A dropped operation is a fault once it adds up to this share of the tensor: over the run so far, or the next steps.
_DROPPED_IN_ALL, _NEXT_STEPS = 0.05, 100
# The share of a tensor's elements that must move where fp32 ones stand still, or mostly by rounding.
_STRAYED = 0.01
# Chance can stop a few elements for a few steps. These are the least that a verdict rests on.
_STEPS, _TENSORS_ELEMENTS, _MODELS_ELEMENTS = 3, 8, 256
# A gradient is saturating when adding to it errs by this share. That is after about 200 micro-batches in bf16.
_SATURATED = 0.25


def _steppers(optimizers: Iterable[Optimizer]) -> dict[Tensor, Optimizer]:
    return {weight: optimizer for optimizer in optimizers for weight in weights_of(optimizer)}


def judged_updates(updates: Mapping[WrittenBy, Update], cured: Container[str] = ()) -> dict[str, Update]:
    """Returns one update for each tensor.

    A trained weight's is its optimizer's, whatever else clips, masks or moves it.

    What other code does to such a weight counts only where that is lost, or where its rounding undoes the cure.
    """
    found = {key.name: update for key, update in updates.items() if key.by_optimizer and key.name not in cured}
    for (name, by_optimizer), other in updates.items():
        if by_optimizer:
            continue
        if name in cured:
            found[name] = replace(other, intended=0.0, applied=0.0, strayed=0.0)
        elif name not in found:
            found[name] = replace(other, garbled=0.0)
        elif other.dropped > found[name].dropped:
            found[name] = replace(found[name], dropped=other.dropped, dropped_by=other.dropped_by)
    return found


@dataclass(kw_only=True)
class UpdateVerdict:
    """Judges the updates of a few steps. Tensors go by their names in the model, or by a name of their own."""

    updates: Mapping[str, Update]
    weights: Mapping[str, Tensor]
    layers: Layers
    optimizers: Iterable[Optimizer]
    wide: WideUpdates
    cast_by_precision: bool
    step: int = 0
    is_known_to_need_cure: bool = False
    are_master_weights: bool = False
    """Whether `weights` are a sharding engine's copies of the model's."""

    @cached_property
    def _steppers(self) -> dict[Tensor, Optimizer]:
        return _steppers(self.optimizers)

    @cached_property
    def _trained(self) -> dict[str, Update]:
        return {name: update for name, update in self.updates.items() if update.writer.place == "optimizer"}

    @cached_property
    def _whole(self) -> Update:
        return sum(self._trained.values(), Update())

    @cached_property
    def _is_slowed(self) -> bool:
        return self._whole.lost > SLOWED and self._whole.elements >= _MODELS_ELEMENTS

    def _step_size(self, name: str) -> float:
        return self.updates[name].intended / self.updates[name].steps / self.weights[name].numel()

    @cached_property
    def _only_noise(self) -> set[str]:
        names = {self.weights[name]: name for name in self._trained}
        found: set[str] = set()
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            if sizes := {names[w]: self._step_size(names[w]) for w in group["params"] if w in names}:
                usual = statistics.median(sizes.values())
                found.update(name for name, size in sizes.items() if size < _NOISE * usual)
        return found

    def _is_weight(self, name: str) -> bool:
        return name in self._trained and self._holder(name, self._trained[name].writer) == "weight"

    def _bearable_loss(self, name: str) -> float:
        """A buffer's cure also widens its module's code, so only a weight is cured for less than being stuck."""
        if not self._is_weight(name):
            return STUCK
        if (self.is_known_to_need_cure or self._is_slowed) and self._can_cure(name, self.updates[name].writer):
            return WORTH_CURING
        return SLOWED if self._is_slowed else STUCK

    @cached_property
    def suspects(self) -> dict[str, Symptom]:
        found: dict[str, Symptom] = {}
        for name, update in self.updates.items():
            if update.lost > self._bearable_loss(name) and name not in self._only_noise:
                found[name] = "stuck"
            elif update.dropped * max(self.step, _NEXT_STEPS) > _DROPPED_IN_ALL:
                found[name] = "dropped"
            elif update.strayed >= _STRAYED:
                found[name] = "strayed"
            elif update.garbled >= _STRAYED and name not in self._trained:
                found[name] = "garbled"
        return found

    @cached_property
    def confirmed(self) -> list[str]:
        """The suspects that are certain. Where nearly all of an update is lost, one step is enough."""
        is_plain = self._is_slowed and self._whole.lost > STUCK
        return [name for name in self.suspects if (is_plain and name in self._trained) or self._has_evidence(name)]

    def _has_evidence(self, name: str) -> bool:
        update = self.updates[name]
        if self.suspects[name] == "garbled":  # Such code may run only on every few steps.
            return True
        return update.steps >= _STEPS and (self.suspects[name] != "stuck" or update.elements >= _TENSORS_ELEMENTS)

    def _writer(self, name: str) -> Writer:
        update = self.updates[name]
        return update.dropped_by if self.suspects.get(name) == "dropped" else update.writer

    def _holder(self, name: str, writer: Writer) -> Holder:
        if self.are_master_weights:
            return "master"
        tensor, owner = self.weights[name], owner_of(name, self.layers)
        if tensor.requires_grad and tensor in self._steppers:
            return "weight"
        is_own_code = owner is not None and writer.place == "step" and owner[0] == (writer.site.module or "")
        return "buffer" if is_own_code and not tensor.requires_grad else "average"

    def _can_cure(self, name: str, writer: Writer) -> bool:
        tensor = self.weights[name]
        if (holder := self._holder(name, writer)) != "weight":
            return holder == "buffer"
        is_named = owner_of(name, self.layers) is not None
        return is_named and writer.place == "optimizer" and self.wide.can_reach(tensor, self._steppers[tensor])

    @cached_property
    def cured(self) -> set[str]:
        """The tensors that the cure covers. In a slowed model that is every trained one."""
        weights = filter(self._is_weight, self.updates)
        names = {*self.suspects, *(n for n in weights if self._is_slowed or self.updates[n].lost > WORTH_CURING)}
        return {name for name in names if self._can_cure(name, self._writer(name))}

    def faults(self, names: Collection[str]) -> list[Fault]:
        """Returns one fault for all of these suspects that can be cured, and one for the rest."""
        curable = [name for name in names if name in self.cured]
        others = [name for name in names if name not in self.cured]
        cured = [name for name in self.updates if name in self.cured]
        buffers = [name for name in cured if self._holder(name, self._writer(name)) == "buffer"]
        trained = [name for name in cured if name not in buffers]
        cure = policy_for(trained, self.layers) | policy_for(buffers, self.layers, buffers=True)
        return [self._fault(group, policy) for group, policy in ((curable, cure), (others, None)) if group]

    def spoken_for(self, fault: Fault) -> list[WrittenBy]:
        """The suspects that one of the `faults` stands for."""
        names = (name for name in self.suspects if (name in self.cured) == (fault.cure is not None))
        return [WrittenBy(name, self._writer(name).place == "optimizer") for name in names]

    def _fault(self, names: list[str], cure: Policy | None) -> Fault:
        name = max(names, key=self._harm)
        update = self.updates[name]
        tensor = self.weights[name]
        writer = self._writer(name)
        symptom = self.suspects[name]
        module = (owner_of(name, self.layers) or (None,))[0]
        holder = self._holder(name, writer)
        site = Site(module, writer.site.op, writer.site.source)
        is_optimizers = holder == "weight" and writer.place == "optimizer"
        if is_optimizers and (site.source is None or "-packages" in site.source):
            site = Site(module, f"{type(self._steppers[tensor]).__name__}.step", configured_at(self.layers))
        cause = faults.LostUpdates(
            name=name,
            dtype=tensor.dtype,
            holder=holder,
            symptom=symptom,
            size=self._step_size(name) if symptom == "stuck" else getattr(update, symptom),
            lost=update.lost,
            faulty_tensors=len(names),
            updated_tensors=len(self.updates),
            lost_in_all=sum(self.updates.values(), Update()).lost,
            by_optimizer=is_optimizers,
            cast_by_precision=self.cast_by_precision,
        )
        return Fault("lost_updates", cause, site, cure)

    def _harm(self, name: str) -> tuple[bool, float, float]:
        update = self.updates[name]
        lost = update.intended - update.applied if self.suspects[name] == "stuck" else 0.0
        return update.lost > STUCK, lost, update.dropped * self.weights[name].numel()


def saturated_gradients(
    error: float,
    name: str,
    batches: int,
    weights: Mapping[str, Tensor],
    layers: Layers,
    optimizers: Iterable[Optimizer],
    wide: WideUpdates,
) -> Fault | None:
    """`name` has the largest `error`. The other `weights` follow it within the window, so all of them are cured."""
    if error < _SATURATED:
        return None
    steppers = _steppers(optimizers)
    reached = [key for key, w in weights.items() if w in steppers and wide.can_reach(w, steppers[w])]
    site = Site((owner_of(name, layers) or (None,))[0])
    cause = faults.SaturatedGradients(name, weights[name].dtype, batches, error)
    return Fault("lost_updates", cause, site, policy_for(reached, layers) if name in reached else None)


@dataclass(frozen=True)
class SaturatedShards(faults.DriftCause):
    dtype: torch.dtype
    batches: int
    setting: str

    def explain(self, fault: Fault, where: str) -> faults.Explanation:
        return faults.Explanation(
            f"the sharding engine's {name_of(self.dtype)} gradients saturate",
            f"After {self.batches} micro-batches, much of the next one is rounded away.",
            f"Set {self.setting}, or accumulate fewer and larger batches.",
            why_uncured="The engine has chosen that type before training.",
        )


def saturated_shards(
    before: Mapping[int, Tensor], after: Mapping[int, Tensor], batches: int, setting: str
) -> Fault | None:
    """Takes some elements of an engine's totals, around one micro-batch. An addition errs by a quarter of a step."""
    pairs = [(before[key].float(), after[key].float()) for key in before.keys() & after.keys()]
    if not pairs:
        return None
    dtype = next(iter(before.values())).dtype
    error = torch.finfo(dtype).eps / 4 * sum(float(old.abs().sum()) for old, _ in pairs)
    is_saturated = error > _SATURATED * sum(float((new - old).abs().sum()) for old, new in pairs)
    return Fault("lost_updates", SaturatedShards(dtype, batches, setting)) if is_saturated else None
