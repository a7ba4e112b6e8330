"""What a sampled step measured, on the host."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from precision_guard._numerics.drift import Drift
from precision_guard._numerics.ranges import Range


def _united[T](a: dict[Any, T], b: dict[Any, T], combine: Callable[[T, T], T] = operator.or_) -> dict[Any, T]:
    return {**a, **{key: combine(a[key], value) if key in a else value for key, value in b.items()}}


@dataclass
class Measurements:
    """Keyed by layer. `|` unites micro-batches and ranks."""

    activations: dict[str, Range] = field(default_factory=dict)
    gradients: dict[str, Range] = field(default_factory=dict)
    """Of each layer's output, times the loss scale, in the order of the backward pass."""
    weight_gradient_squares: dict[str, float] = field(default_factory=dict)
    """Unscaled. Each rank holds a part, so that the parts add up."""
    drifts: dict[str, Drift] = field(default_factory=dict)
    gradient_drifts: dict[str, Drift] = field(default_factory=dict)
    """Of the gradient that each layer hands back to its inputs."""
    effects: dict[str, float] = field(default_factory=dict)
    """How much the loss would change, to first order, if the layer's output were its fp32 one."""
    exponents: dict[str, np.ndarray] = field(default_factory=dict)
    """Counts by fp32 exponent field, keyed by tag."""
    loss: float = 0.0
    """Summed over the same micro-batches and ranks as `effects`."""
    overflowed: bool = False
    """Whether some fp16 operation gave inf or NaN."""
    has_ranges: bool = False
    """Whether ranges were taken to be logged, and not only to look for vanishing gradients."""
    scale: float = 1.0
    was_cast: bool = False
    uses_16_bits: bool = False
    reference_due: bool = False
    gradient_error: float | None = None

    def __or__(self, other: "Measurements") -> "Measurements":
        return Measurements(
            _united(self.activations, other.activations),
            _united(self.gradients, other.gradients),
            _united(self.weight_gradient_squares, other.weight_gradient_squares, operator.add),
            _united(self.drifts, other.drifts),
            _united(self.gradient_drifts, other.gradient_drifts),
            _united(self.effects, other.effects, operator.add),
            _united(self.exponents, other.exponents, operator.add),
            self.loss + other.loss,
            self.overflowed or other.overflowed,
            self.has_ranges or other.has_ranges,
            other.scale if other.has_ranges or not self.has_ranges else self.scale,
            self.was_cast or other.was_cast,
            self.uses_16_bits or other.uses_16_bits,
            self.reference_due or other.reference_due,
            other.gradient_error if self.gradient_error is None else self.gradient_error,
        )
