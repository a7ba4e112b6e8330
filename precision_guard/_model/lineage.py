"""Telling whether a model continues the one that an earlier run trained, or starts anew, as in the next fold."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_guard import _torch_internals as internals
from precision_guard._model.layers import unwrapped
from precision_guard._numerics.ranges import subsample

# Trained tensors that are sampled, and elements of each.
_TENSOR_COUNT, _ELEMENT_COUNT = 16, 32
WeightSample = dict[str, list[float]]
"""A few elements of a few weights, by their names."""


def _get_readable_weights(model: nn.Module) -> dict[str, Tensor]:
    named = ((unwrapped(name), weight) for name, weight in model.named_parameters() if not is_lazy(weight))
    return {name: w for name, w in named if internals.is_plain(internals.stored_values(w)) and not w.is_meta}


@torch.no_grad()
def sample_weights(model: nn.Module, names: Iterable[str] | None = None) -> WeightSample:
    """Without `names`, it takes trained weights from all over the model."""
    weights = _get_readable_weights(model)
    if names is None:
        trained = [name for name, weight in weights.items() if weight.requires_grad and weight.is_floating_point()]
        names = trained[:: max(1, math.ceil(len(trained) / _TENSOR_COUNT))]
    present = (name for name in names if name in weights)
    return {name: subsample(internals.stored_values(weights[name]), _ELEMENT_COUNT).tolist() for name in present}


def _compute_distance(first: WeightSample, second: WeightSample) -> float:
    """It is infinite between models whose names or sizes differ."""
    if first.keys() != second.keys() or any(len(first[name]) != len(second[name]) for name in first):
        return math.inf
    return math.hypot(*(math.dist(first[name], second[name]) for name in first))


class Lineage(NamedTuple):
    """Where a run has left its model."""

    final_sample: WeightSample
    tolerance: float
    """Half the distance from where the run began. A model that is reset to its initial weights is further."""

    @classmethod
    def trace(cls, model: nn.Module, initial_sample: WeightSample) -> "Lineage":
        final_sample = sample_weights(model, initial_sample)
        distance = _compute_distance(initial_sample, final_sample)
        return cls(final_sample, distance / 2 if math.isfinite(distance) else 0.0)

    def is_continued_by(self, model: nn.Module) -> bool:
        return _compute_distance(self.final_sample, sample_weights(model, self.final_sample)) <= self.tolerance
