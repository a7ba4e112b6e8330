"""The drift measures as torchmetrics metrics.

Each takes `update(preds, target)`, where `preds` is the 16-bit result and `target` its reference, and accumulates as
if all updates were one tensor. Elements where both hold the same infinity, or both NaN, count as equal.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from precision_guard._numerics.drift import TERMS, Drift, drift_terms

__all__ = ["SQNR", "CosineDistance", "MaxAbsoluteError", "RelativeL2Error", "SignedBias"]


class _DriftMetric(Metric):
    is_differentiable = False
    full_state_update = False
    higher_is_better: bool | None = False
    _measure: str
    sums: Tensor
    largest: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        dtype = torch.float32 if torch.backends.mps.is_available() else torch.float64  # It could not be moved there.
        self.add_state("sums", torch.zeros(TERMS - 1, dtype=dtype), dist_reduce_fx="sum")
        self.add_state("largest", torch.zeros((), dtype=dtype), dist_reduce_fx="max")

    def update(self, preds: Tensor, target: Tensor) -> None:
        if preds.shape != target.shape:
            raise ValueError(
                f"`preds` and `target` need one shape, got {tuple(preds.shape)} and {tuple(target.shape)}."
            )
        terms = drift_terms(preds, target)
        self.sums = self.sums + terms[:-1]
        self.largest = torch.maximum(self.largest, terms[-1])

    def compute(self) -> Tensor:
        drift = Drift.of([*self.sums.tolist(), self.largest.item()])
        return self.sums.new_tensor(getattr(drift, self._measure))


class RelativeL2Error(_DriftMetric):
    """`norm(preds - target) / norm(target)`."""

    _measure = "relative_error"


class MaxAbsoluteError(_DriftMetric):
    """`max(abs(preds - target))`."""

    _measure = "max_absolute_error"


class CosineDistance(_DriftMetric):
    """One minus the cosine of the angle between the flattened tensors. It is 1 where they have no angle."""

    _measure = "cosine_distance"


class SQNR(_DriftMetric):
    """The signal-to-quantization-noise ratio in decibels: `20 log10(norm(target) / norm(preds - target))`."""

    higher_is_better = True
    _measure = "sqnr"


class SignedBias(_DriftMetric):
    """`sum(preds - target) / sum(abs(target))`: near zero where errors cancel."""

    higher_is_better = None
    _measure = "signed_bias"
