"""What a step's writes to one 16-bit tensor lose, from the followed elements."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard._model.sites import Site

# An operation is dropped when it loses this share of what it should do. Its size says whether that matters.
_DROPPED = 0.9
# A move below this share of a value leaves an fp32 one as it is, too.
_FP32_RESOLUTION = 2.0**-24
# Elements that shrink by the same factor, to this relative tolerance, are only decaying. Neighbouring 16-bit values
# differ by 5e-4 or more, so steps of one size do not look like that.
_SAME_FACTOR = 1e-4
# Where nothing names its peak, a warm-up is taken to go on for this many steps.
_STEPS_AHEAD = 100


@dataclass(frozen=True)
class Writer:
    site: Site = field(default_factory=Site)
    place: Literal["optimizer", "step", "hook"] = "hook"


class WrittenBy(NamedTuple):
    """A tensor, and whether its optimizer's writes are meant or those of all other code. The two are judged apart."""

    name: str
    by_optimizer: bool


class Write(NamedTuple):
    """One operation's effect on the followed elements."""

    intended: np.ndarray
    applied: np.ndarray
    writer: Writer


@dataclass(frozen=True)
class Update:
    """Magnitudes, summed over a tensor's elements and over steps. Elements that only decay are left out of them."""

    intended: float = 0.0
    applied: float = 0.0
    """Counted in the intended direction."""
    steps: int = 0
    elements: int = 0
    """How many followed elements were meant to move."""
    writer: Writer = field(default_factory=Writer)
    """Of the largest operation."""
    dropped: float = 0.0
    """A smaller operation that is lost on every step, such as a weight decay, as a share of the tensor."""
    dropped_by: Writer = field(default_factory=Writer)
    strayed: float = 0.0
    """The share of the elements that moved where fp32 ones stand still."""
    garbled: float = 0.0
    """The share of the elements that were meant to move and did, in a step whose change was mostly rounding."""
    is_past_the_cure: bool = False
    """Whether an optimizer wrote a cured weight, and the cure has never run on it."""

    def __add__(self, other: "Update") -> "Update":
        if not (self.steps and other.steps):
            return self if self.steps else other
        least_dropped = min(self, other, key=lambda update: update.dropped)
        return Update(
            intended=self.intended + other.intended,
            applied=self.applied + other.applied,
            steps=self.steps + other.steps,
            elements=self.elements + other.elements,
            writer=self.writer,
            dropped=least_dropped.dropped,
            dropped_by=least_dropped.dropped_by,
            strayed=max(self.strayed, other.strayed),
            garbled=max(self.garbled, other.garbled),
            is_past_the_cure=self.is_past_the_cure or other.is_past_the_cure,
        )

    def with_rank(self, other: "Update") -> "Update":
        """Add the same steps as another rank saw them."""
        return replace(self + other, steps=max(self.steps, other.steps))

    @property
    def lost(self) -> float:
        return min(1.0, max(0.0, 1 - self.applied / self.intended)) if self.intended else 0.0


def _size(values: np.ndarray) -> float:
    return float(np.abs(values).sum())


def _landed(intended: np.ndarray, applied: np.ndarray) -> float:
    """The real move's projection on the exact one. Stochastic rounding gives the whole move, on average."""
    return float((applied * np.sign(intended)).sum())


def rounded(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    return torch.from_numpy(values).to(dtype).double().numpy()


def is_any_like(candidates: Iterable[np.ndarray], missing: np.ndarray) -> bool:
    """Whether one of them makes up for what a weight misses, with either sign."""
    return any(_size(sign * found - missing) < _size(missing) / 2 for found in candidates for sign in (1, -1))


def only_decaying(before: np.ndarray, intended: np.ndarray) -> np.ndarray:
    """The elements that a weight decay alone moves, such as the unused rows of an embedding."""
    factors = np.divide(-intended, before, out=np.zeros_like(before), where=before != 0)
    if not (shrinking := np.sort(factors[factors > 0])).size:
        return factors > 0
    neighbours = np.searchsorted(shrinking, shrinking * (1 + _SAME_FACTOR)) - np.arange(shrinking.size)
    commonest = shrinking[neighbours.argmax()]
    found = (factors >= commonest) & (factors <= commonest * (1 + _SAME_FACTOR))
    return found & (np.unique(np.abs(before[found])).size > 1)


def _largest_dropped(parts: Iterable[Write]) -> tuple[float, Writer]:
    sizes = ((_size(part.intended), part) for part in parts)
    dropped = [
        (size, part.writer) for size, part in sizes if _landed(part.intended, part.applied) < (1 - _DROPPED) * size
    ]
    return max(dropped, key=lambda found: found[0], default=(0.0, Writer()))


def measure(
    tensor: torch.Tensor,
    before: np.ndarray,
    writes: Sequence[Write],
    *,
    growth: float = 1.0,
    decaying: np.ndarray | None = None,
) -> Update:
    """Measures what the writes lose.

    In a warm-up the step will grow by `growth`, and what would land then is not lost.
    """
    intended = np.sum([write.intended for write in writes], axis=0)
    applied = np.sum([write.applied for write in writes], axis=0)
    if not (np.isfinite(intended).all() and np.isfinite(applied).all()):
        return Update()
    intended[np.abs(intended) * growth < _FP32_RESOLUTION * np.abs(before)] = 0
    decaying = only_decaying(before, intended) if decaying is None else decaying
    *smaller, largest = sorted(writes, key=lambda write: _size(write.intended))
    # Beside an optimizer's update, even the largest write of other code is a small part.
    parts = smaller if largest.writer.place == "optimizer" else writes
    dropped, dropped_by = _largest_dropped([*parts, Write(intended * decaying, applied, largest.writer)])
    main = intended * ~decaying
    landed = _landed(main, applied)
    if growth > 1:
        landed = max(landed, _landed(main, rounded(before + growth * main, tensor.dtype) - before) / growth)
    is_moved = (intended != 0) & (applied != 0)
    scale = tensor.numel() / before.size
    return Update(
        intended=scale * _size(main),
        applied=scale * landed,
        steps=1,
        elements=int(np.count_nonzero(main)),
        writer=largest.writer,
        # Two operations that are both lost may cancel, as they do in the average of a frozen weight.
        dropped=min(dropped, _size(intended - applied)) / (_size(before) or 1),
        dropped_by=dropped_by,
        strayed=float(((intended == 0) & (applied != 0)).mean()),
        garbled=float(is_moved.mean()) if _size(applied - intended) > _size(intended) / 2 else 0.0,
    )


# How far a warm-up will take each weight's learning rate.


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float | Tensor) else 0.0


def _peak_rate(group: Mapping[str, Any], optimizer: Optimizer) -> Any:
    """Schedulers note it in the group. Code that sets the rate by hand mostly gives it to the optimizer first."""
    return group.get("max_lr", group.get("initial_lr", getattr(optimizer, "defaults", {}).get("lr")))


class Rates:
    def __init__(self) -> None:
        self._earlier: dict[Tensor, tuple[float, float]] = {}
        self._latest: dict[Tensor, tuple[float, float]] = {}
        self._step: int | None = None

    def read(self, optimizers: Iterable[Optimizer]) -> None:
        """The last reading of a step counts."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                rates = _number(group.get("lr")), _number(_peak_rate(group, optimizer))
                self._latest.update(dict.fromkeys(group["params"], rates))

    def begin(self, step: int, optimizers: Iterable[Optimizer]) -> None:
        if step != self._step:
            self._step = step
            self._earlier = self._latest
            self._latest = {}
            self.read(optimizers)

    def growth(self, weight: Tensor) -> float:
        """The factor from the latest step's rate to the peak, or 1 where the rate is not rising."""
        rate, peak = self._latest.get(weight, (0.0, 0.0))
        if (rise := rate - self._earlier.get(weight, (rate,))[0]) <= 0:
            return 1.0
        return (peak if peak >= rate else rate + _STEPS_AHEAD * rise) / rate
