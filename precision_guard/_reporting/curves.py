"""The scalars that every logger gets."""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, zip_longest

import torch

from precision_guard._model.layers import PASS_THROUGH, Layers, ancestors
from precision_guard._numerics.formats import DTYPES, headroom
from precision_guard._numerics.ranges import Range
from precision_guard._policy.policy import Policy
from precision_guard._probes.measurements import Measurements

_MEASURES = ("relative_error", "max_absolute_error", "cosine_distance", "sqnr", "signed_bias")
# After the first sample, a layer earns a curve by being among this many worst.
_NEWCOMERS = 3
# For each quantity that the dashboard charts by layer, the sign that makes its worst value the largest.
_CHARTED = {"activation_headroom": -1, "drift_relative_error": 1, "gradient_headroom": -1, "gradient_underflow": 1}
_CHARTS = 4
_UNMEASURED = Range()
# An output within this factor of an earlier value is that value. A dropout of a half doubles what it keeps.
_SAME = 2.1


class WorstCurves:
    """The few curves of each quantity that deserve a chart."""

    def __init__(self) -> None:
        self._worst: dict[str, dict[str, float]] = {quantity: {} for quantity in _CHARTED}

    def add(self, scalars: Mapping[str, float], origins: Collection[str]) -> None:
        """Ranges count only for `origins`, since the containers around a layer repeat its curves."""
        for tag, value in scalars.items():
            quantity, _, name = tag.partition("/")
            if quantity not in _CHARTED or (quantity != "drift_relative_error" and name not in origins):
                continue
            worst = self._worst[quantity]
            worst[name] = max(worst.get(name, -math.inf), _CHARTED[quantity] * value)

    def layers(self) -> dict[str, list[str]]:
        return {
            quantity: sorted(worst, key=worst.__getitem__, reverse=True)[:_CHARTS]
            for quantity, worst in self._worst.items()
        }


class Selection:
    """The layers that have curves. A third of the room is kept for layers that turn bad later."""

    def __init__(self, named: Collection[str] | None, room: int) -> None:
        self.names = dict.fromkeys(named or ())
        self._room = room if named is None else 0

    def admit(self, worst_first: Iterable[str]) -> None:
        ranked = list(dict.fromkeys(worst_first))
        if len(self.names.keys() | ranked) > self._room:
            ranked = ranked[: _NEWCOMERS if self.names else math.ceil(self._room * 2 / 3)]
        for name in ranked:
            if len(self.names) < self._room:
                self.names[name] = None


def _by_danger(measured: Measurements, names: Collection[str], arising: Collection[str]) -> Iterable[str]:
    """Orders layers by danger: in turn, two for their large outputs and one for its vanishing gradient."""
    outputs = {name: found for name, found in measured.activations.items() if name in names}
    large = sorted(outputs, key=lambda name: (name not in arising, not outputs[name].nonfinite, -outputs[name].amax))
    underflowing = sorted(outputs, key=lambda name: -measured.gradients.get(name, _UNMEASURED).underflow)
    return filter(None, chain.from_iterable(zip_longest(large[::2], large[1::2], underflowing)))


def range_scalars(
    measured: Measurements,
    low_dtype: torch.dtype,
    names: Collection[str],
    arising: Collection[str],
    selection: Selection,
) -> dict[str, float]:
    selection.admit(_by_danger(measured, names, arising))
    scalars: dict[str, float] = {}
    for name in selection.names:
        for quantity, ranges, scale in (
            ("activation", measured.activations, 1.0),
            ("gradient", measured.gradients, measured.scale),
        ):
            if (found := ranges.get(name)) is not None:
                scalars[f"{quantity}_amax/{name}"] = found.amax / scale
                scalars[f"{quantity}_headroom/{name}"] = headroom(found.amax, low_dtype)
                scalars[f"{quantity}_underflow/{name}"] = found.underflow
                scalars[f"{quantity}_nonfinite/{name}"] = float(found.nonfinite)
        if name in measured.weight_gradient_squares:
            scalars[f"weight_gradient_norm/{name}"] = math.sqrt(measured.weight_gradient_squares[name])
    return scalars


def drift_scalars(measured: Measurements, selection: Selection) -> dict[str, float]:
    drifts = measured.drifts
    selection.admit(sorted(drifts, key=lambda name: -drifts[name].relative_error))
    scalars: dict[str, float] = {}
    for name in selection.names:
        if name in drifts:
            scalars |= {f"drift_{measure}/{name}": getattr(drifts[name], measure) for measure in _MEASURES}
            if not drifts[name].error_squared:
                del scalars[f"drift_sqnr/{name}"]
        if name in measured.gradient_drifts:
            scalars[f"drift_gradient_relative_error/{name}"] = measured.gradient_drifts[name].relative_error
    return scalars


def least_headroom(measured: Measurements, low_dtype: torch.dtype, names: Collection[str], policy: Policy) -> float:
    """Returns the least headroom of the 16-bit outputs. Without any, all count, a promoted one with its wider range."""
    outputs = {name: found for name, found in measured.activations.items() if name in names}
    if narrow := [found.amax for found in outputs.values() if found.narrow]:
        return headroom(max(narrow), low_dtype)
    rooms = []
    for name, found in outputs.items():
        wide = policy.width_of(name)
        rooms.append(headroom(found.amax, low_dtype if wide is None else DTYPES[wide]))
    return min(rooms, default=headroom(0.0, low_dtype))


def least_headrooms(
    measured: Measurements, low_dtype: torch.dtype, names: Collection[str], policy: Policy
) -> dict[str, float]:
    """Returns the least headroom as the model runs, and as if the promoted layers' outputs were held in 16 bits."""
    held = least_headroom(measured, low_dtype, names, policy)
    amax = 0.0
    promoted = policy.promotions
    for name, found in measured.activations.items() if promoted else ():
        if found.amax > amax and name in names and any(outer in promoted for outer in (name, *ancestors(name))):
            amax = found.amax
    return {"min_headroom": held, "min_headroom_unpromoted": min(held, headroom(amax, low_dtype))}


# Telling the layer where a large value arises from the containers, activations and dropouts that pass it on.
#
# Only outputs are measured, so a layer's input is taken to be the output before it, in the order of the forward pass.


class Origins:
    def __init__(self, layers: Layers, names: Collection[str], *, chosen: bool) -> None:
        """Layers that the user has `chosen` all stand for themselves."""
        self._names = set(names)
        modules = {} if chosen else {name: layers.modules[name] for name in names}
        self._movers = {name for name, module in modules.items() if isinstance(module, PASS_THROUGH)}
        weighted = {name for name in layers.leaves if any(True for _ in layers.modules[name].parameters())}
        self._carriers = modules.keys() - weighted

    def trace(self, outputs: Mapping[str, Range], promoted: Collection[str]) -> dict[str, str]:
        """Returns, for each layer, the one whose output it hands on, which may be itself."""
        origins: dict[str, str] = {}
        earlier: list[tuple[str, float]] = []
        for name, found in outputs.items():
            if name not in self._names:
                continue
            origin = name
            if name in self._carriers and name not in promoted:
                prefix, closest = name + ".", _SAME
                # A container may hand on the output of any layer inside it, or its own input.
                for other, level in reversed(earlier):
                    ratio = max(level / found.amax, found.amax / level) if level and found.amax else _SAME
                    if ratio < closest:
                        origin, closest = origins[other], ratio
                    if not other.startswith(prefix):
                        break
            origins[name] = origin
            earlier.append((name, outputs[origin].amax))
        return origins

    def arising(
        self, outputs: Mapping[str, Range], origins: Mapping[str, str], promoted: Collection[str]
    ) -> dict[str, Range]:
        """The outputs that are new values. One that a dropout shows first was computed by the code around it."""
        found: dict[str, Range] = {}
        has_narrow = any(output.narrow for output in outputs.values())
        for name, origin in origins.items():
            # As a residual stream is under autocast: large, but in no danger.
            is_carried_in_fp32 = has_narrow and name in self._carriers and not outputs[name].narrow
            if name != origin or (is_carried_in_fp32 and name not in promoted):
                continue
            owner = self.owner(name)
            if owner not in found or outputs[name].amax > found[owner].amax:
                found[owner] = outputs[name]
        return found

    def owner(self, name: str) -> str:
        parent = name.rpartition(".")[0]
        return parent if name in self._movers and parent in self._names else name
