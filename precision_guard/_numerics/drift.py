"""How far a tensor is from its reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from precision_guard._numerics.formats import widest_float

# Elements widened at a time, which bounds the memory of a comparison.
_CPU_CHUNK, _DEVICE_CHUNK, _LEAST_CHUNK = 2**15, 2**22, 2**12
TERMS = 6


def drift_terms(actual: Tensor, reference: Tensor) -> Tensor:
    """The fields of a `Drift`, on the device.

    Where both tensors hold the same infinity or both hold NaN, as under a mask, they agree. Any other non-finite
    element is an infinite error.
    """
    actual = actual.detach().reshape(-1)
    reference = reference.detach().reshape(-1)
    if not actual.numel():
        return torch.zeros(TERMS, dtype=widest_float(actual.device), device=actual.device)
    chunk = _CPU_CHUNK if actual.is_cpu else max(_LEAST_CHUNK, min(_DEVICE_CHUNK, actual.numel() // 16))
    rows = [_terms(a, r) for a, r in zip(actual.split(chunk), reference.split(chunk), strict=True)]
    if len(rows) == 1:
        return rows[0]
    terms = torch.stack(rows)
    return torch.cat([terms[:, :-1].sum(0), terms[:, -1:].amax(0)])


def _terms(actual: Tensor, reference: Tensor) -> Tensor:
    dtype = widest_float(actual.device)
    # Huge numbers stand in for NaN and the infinities: equal ones cancel, and the square of any other error is inf.
    huge = torch.finfo(dtype).max
    stand_ins = (huge / 4, huge / 2, -huge / 2)
    reference = reference.to(dtype)
    error = actual.to(dtype).nan_to_num(*stand_ins).sub_(reference.nan_to_num(*stand_ins))
    reference = reference.nan_to_num(0, 0, 0)
    products = (torch.linalg.vecdot(a, b) for a, b in ((error, error), (reference, reference), (error, reference)))
    sums = (*products, error.sum(), torch.linalg.vector_norm(reference, 1))
    return torch.stack([*sums, torch.linalg.vector_norm(error, math.inf)])


def ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.copysign(math.inf, top) if top else 0.0


@dataclass(frozen=True)
class Drift:
    """Sums over `error = actual - reference`, from which every measure follows."""

    error_squared: float = 0.0
    reference_squared: float = 0.0
    error_times_reference: float = 0.0
    error_sum: float = 0.0
    reference_mass: float = 0.0
    max_absolute_error: float = 0.0

    @classmethod
    def of(cls, terms: Sequence[float]) -> "Drift":
        drift = cls(*terms)
        return replace(drift, max_absolute_error=math.inf) if math.isinf(drift.error_squared) else drift

    def __or__(self, other: "Drift") -> "Drift":
        mine = list(vars(self).values())
        theirs = list(vars(other).values())
        sums = [a + b for a, b in zip(mine[:-1], theirs[:-1], strict=True)]
        return Drift.of([*sums, max(mine[-1], theirs[-1])])

    @property
    def relative_error(self) -> float:
        return math.sqrt(ratio(self.error_squared, self.reference_squared))

    @property
    def cosine_distance(self) -> float:
        if not self.error_squared:
            return 0.0
        ee, rr, er = self.error_squared, self.reference_squared, self.error_times_reference
        actual_squared = rr + 2 * er + ee
        if not (rr and math.isfinite(ee)) or actual_squared <= 0:
            return 1.0
        return min(2.0, max(0.0, 1 - (rr + er) / (math.sqrt(rr) * math.sqrt(actual_squared))))

    @property
    def sqnr(self) -> float:
        """The signal-to-noise ratio in decibels. It is infinite where there is no error."""
        return -20 * math.log10(self.relative_error) if self.relative_error else math.inf

    @property
    def signed_bias(self) -> float:
        """The mean error, over the mean magnitude of the reference."""
        return ratio(self.error_sum, self.reference_mass)
