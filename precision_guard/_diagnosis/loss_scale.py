"""Gradients that do not fit fp16 at the loss scale: they round to zero, or they overflow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from precision_guard._diagnosis.detector import Detector
from precision_guard._diagnosis.faults import CureSearch, DriftCause, Explanation, Fault, call_at, number
from precision_guard._diagnosis.recorded import RecordedStep, Trial
from precision_guard._model.layers import contains
from precision_guard._model.sites import Site
from precision_guard._policy.policy import ALL_FP32, Policy
from precision_guard._policy.search import Judgement
from precision_guard._probes.measurements import Measurements
from precision_guard._tape.replay import everything, nothing
from precision_guard._torch_internals import whole_size

# Shares of the fp32 gradient's L1 mass. Rounding noise leaves the mass alone, so healthy runs lose under a tenth.
LOST_IN_MODEL = 0.5
LOST_IN_LAYER = 0.9
LOST_WHEN_CURED = 0.1
# At this loss scale and above, the gradients of ordinary models lose nothing that matters to underflow.
AMPLE_SCALE = 256.0
# Above this scale, non-finite gradients are left to the scaler unexamined. A real fault brings the scale down to here.
HIGH_SCALE = 1024.0
Masses = Callable[[float, bool], list[float] | None]
"""The L1 norm of each gradient at a scale, as the step runs or in fp32. `None` where they are not finite."""


# Gradients that round to zero although the loss is scaled.


@dataclass(frozen=True)
class Underflow(DriftCause):
    scale: float
    lost: float
    size: float
    """Of the gradient, per weight."""
    in_layer: bool
    """Otherwise the figures are the whole model's."""

    def explain(self, fault: Fault, where: str) -> Explanation:
        scaled = f", even at a loss scale of {self.scale:g}" if self.scale != 1 else ""
        owner = "layer" if self.in_layer else "model"
        return Explanation(
            f"gradients round to zero in {where}",
            f"The gradient that enters {call_at(fault.site)} is below fp16's range{scaled}. {self.lost:.0%} of the"
            f" {owner}'s weight gradient, about {number(self.size)} per weight, is lost.",
            edit="scale the loss or the targets up, or use bf16",
        )


def _underflowing(measured: Measurements, low_dtype: torch.dtype) -> list[str]:
    """The layers whose whole output gradient is below fp16's normal range, in the order of the backward pass."""
    if low_dtype is not torch.float16:
        return []
    tiny = torch.finfo(low_dtype).tiny
    return [name for name, found in measured.gradients.items() if found.narrow and found.amax < tiny]


def least_gradient(optimizers: Sequence[torch.optim.Optimizer]) -> Callable[[Tensor], float]:
    """Returns a function that gives the mean gradient below which the optimizer would not move a parameter in fp32."""
    groups = {id(p): group for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}

    def least(parameter: Tensor) -> float:
        group = groups.get(id(parameter), {})
        if isinstance(eps := group.get("eps"), float):
            return eps / 10
        # A step of 1e-9 is below fp32's spacing at 0.01.
        return 1e-9 / float(group["lr"]) if group.get("lr") else float("inf")

    return least


def _last_site(step: RecordedStep, module: str) -> Site:
    forward = (operation.site for operation in reversed(step.tape.operations) if not operation.is_backward)
    return step.ranks.gather(next((site for site in forward if site.module == module), Site(module)))[0]


def _confirm(step: RecordedStep, underflowing: Sequence[str]) -> Fault | None:
    layers, least = step.layers, least_gradient(step.optimizers)
    if (actual := step.masses()) is None or (true := step.masses(everything)) is None:
        return None
    units = [whole_size(p) * step.scale * step.ranks.size for p in step.trained]
    material = [i for i, p in enumerate(step.trained) if true[i] > least(p) * units[i]]
    leaves = [
        name for name in underflowing if not any(other != name and contains(name, other) for other in underflowing)
    ]
    held = {name: {id(p) for p in layers.modules[name].parameters()} for name in leaves}
    own = {name: [i for i in material if id(step.trained[i]) in held[name]] for name in leaves}

    def lost(found: list[float], indices: list[int], exact: list[float] = true) -> float:
        whole = sum(exact[i] for i in indices)
        return 1 - sum(found[i] for i in indices) / whole if whole else 0.0

    starved = [name for name in leaves if lost(actual, own[name]) > LOST_IN_LAYER]
    if not starved and lost(actual, material) <= LOST_IN_MODEL:
        return None
    culprit = next((name for name in leaves if lost(actual, own[name]) > LOST_IN_MODEL), leaves[0])

    def judge(tried: RecordedStep) -> Judgement:
        # In other types it may have drawn other random numbers, so it is compared with its own tape in fp32.
        if not tried.is_sound or (found := tried.masses()) is None or (exact := tried.masses(everything)) is None:
            return Judgement(False, broken=True)
        groups = [material, *(own[name] for name in starved)]
        return Judgement(all(abs(lost(found, indices, exact)) < LOST_WHEN_CURED for indices in groups), leaves)

    search = CureSearch(start=step.policy, modules=leaves, judge=judge, scale=step.scale, range_fault=True)
    indices = own[culprit] if culprit in starved else material
    size = sum(true[i] for i in indices) / sum(units[i] for i in indices)
    cause = Underflow(step.scale, lost(actual, indices), size, in_layer=culprit in starved)
    return Fault("underflow", cause, _last_site(step, culprit), search=search)


class VanishingGradients(Detector):
    def suspects(self, measured: Measurements, low_dtype: torch.dtype) -> bool:
        return bool(_underflowing(measured, low_dtype))

    def confirm(self, step: RecordedStep, measured: Measurements, *, locates: bool = True) -> Fault | None:
        return _confirm(step, _underflowing(measured, step.low_dtype))


# Gradients that overflow under a loss scale: an ordinary skip of the scaler, or a fault.


def masses_on_tape(step: RecordedStep) -> Masses:
    return lambda scale, wide: step.at_scale(scale).masses(everything if wide else nothing)


def masses_in_trials(trial: Trial, policy: Policy) -> Masses:
    """Measures by trials, for a step whose tape cannot be replayed at another scale."""

    def masses(scale: float, wide: bool) -> list[float] | None:
        tried = trial(ALL_FP32 if wide else policy, scale)
        if tried.health.raised and not wide:  # Nothing is known then, and most such steps are the scaler's.
            raise tried.error or RuntimeError("a repeated step raised on another rank")
        return tried.masses() if tried.is_sound else None

    return masses


def scale_to_cure_at(scale: float, masses_at: Masses) -> float | None:
    """Returns the scale at which gradients that overflow at `scale` need a cure, or `None` if a lower one is enough."""
    if scale <= 1:
        return scale
    low, high = 1.0, max(1.0, min(scale / 2, AMPLE_SCALE))
    if masses_at(high, False) is not None:
        return None
    if high == 1 or (masses := masses_at(1.0, False)) is None:
        return 1.0
    while low < (middle := 2.0 ** round(math.log2(low * high) / 2)) < high:
        if (found := masses_at(middle, False)) is not None:
            low, masses = middle, found
        else:
            high = middle
    if (true_masses := masses_at(low, True)) is None:
        return None
    # Each weight counts alike, since the one that overflows would outweigh all others.
    kept = [min(1.0, mass / true) for mass, true in zip(masses, true_masses, strict=True) if true]
    return min(scale, AMPLE_SCALE) if kept and 1 - sum(kept) / len(kept) > LOST_IN_MODEL else None
