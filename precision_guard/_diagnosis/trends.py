"""What the course of a run shows: an overflow that is ahead, and a loss that has jumped."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from precision_guard._numerics.ranges import Range
from precision_guard._probes.schedule import Backoff

# Bits of headroom above which no trend is looked for.
SMALL_HEADROOM = 5.0
# Steps of a run without a forecast. Activations grow fast while they settle.
SETTLING_STEPS = 50
# A line is fitted to the last so many samples, and must fall by so many bits over them, and by so many standard
# errors. Noise lines up more easily over few samples, so those must show more.
_WINDOWS = ((32, 1.0, 12), (20, 1.0, 12), (12, 1.0, 10), (8, 2.0, 10), (6, 2.0, 10), (5, 2.0, 12), (4, 2.5, 20))
# The windows are also tried on every 8th and every 64th sample, so that a slow fall shows under frequent sampling.
_STRIDES = (1, 8, 64)
# The share of the variance that the line must explain. A single jump reaches 0.75.
_EXPLAINED = 0.85
# The fall must also be so many times the layer's usual scatter. Among many layers, a few samples of some will line up.
_SCATTERS = 8
# Steps over which the loss and its scatter are averaged, and that must have passed before a jump counts.
_MEMORY = 20
# A jump is this many mean deviations, and this share of the loss.
_DEVIATIONS, _SHARE = 6, 0.25
# Steps in a row. One odd batch is over before a check could see it.
_LASTS = 2
# Steps after a jump in which the next does not count. That doubles while they keep coming, which bounds their cost.
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512


# Which layer will overflow, and when, from the trend of its sampled headroom.


@dataclass(frozen=True)
class Forecast:
    layer: str
    headroom: float
    """In bits, at the latest sample."""
    steps_per_bit: float

    @property
    def steps_left(self) -> float:
        return self.headroom * self.steps_per_bit


def _slopes(steps: np.ndarray, bits: np.ndarray) -> np.ndarray:
    centred = steps - steps.mean()
    return centred @ bits / (centred @ centred)


def _scatter(bits: np.ndarray) -> np.ndarray:
    """Returns each column's scatter around its trend. For normal noise, that is about the standard deviation."""
    bends = np.nan_to_num(np.abs(np.diff(bits, n=2, axis=0)))
    return np.median(bends, axis=0) / 1.65


def _steady_fall(steps: np.ndarray, bits: np.ndarray, least_fall: np.ndarray, least_errors: float) -> np.ndarray:
    """Bits lost per step, for each column of `bits`. It is zero where the column does not fall steadily."""
    slope = _slopes(steps, bits)
    explained = slope**2 * steps.var()
    unexplained = bits.var(axis=0) - explained
    is_large = -slope * (steps[-1] - steps[0]) >= least_fall
    is_straight = explained >= _EXPLAINED * (explained + unexplained)
    is_certain = explained * (len(steps) - 2) >= least_errors**2 * unexplained
    recent = max(2, len(steps) // 3)
    goes_on = _slopes(steps[-recent:], bits[-recent:]) <= 0.6 * slope
    return np.where(is_large & is_straight & is_certain & goes_on, -slope, 0.0)


class Forecaster:
    """Holds at most 96 samples, of one number for each layer."""

    def __init__(self, names: Sequence[str], low_dtype: torch.dtype) -> None:
        self._names = list(names)
        self._largest = torch.finfo(low_dtype).max
        self._tracks: list[deque[tuple[int, np.ndarray]]] = [deque(maxlen=_WINDOWS[0][0]) for _ in _STRIDES]
        self._samples = 0
        self._first_step: int | None = None
        self.current: Forecast | None = None
        """Of the layer that will overflow first."""

    def add(self, step: int, outputs: Mapping[str, Range]) -> None:
        if self._samples and step <= self._tracks[0][-1][0]:
            return
        if self._first_step is None:
            self._first_step = step
        # NaN, for an output that is absent, zero or held in fp32, fails every comparison below.
        ranges = map(outputs.get, self._names)
        amax = np.array([found.amax if found and found.narrow and found.amax else np.nan for found in ranges])
        bits = np.log2(self._largest) - np.log2(amax)
        is_settled = step - self._first_step >= SETTLING_STEPS
        self.current = self._forecast(step, bits) if is_settled else None
        for stride, track in zip(_STRIDES, self._tracks, strict=True):
            if self._samples % stride == 0:
                track.append((step, bits))
        self._samples += 1

    def _forecast(self, step: int, now: np.ndarray) -> Forecast | None:
        low = np.flatnonzero((now >= 0) & (now <= SMALL_HEADROOM))
        if not low.size or self._samples < 3:
            return None
        rates = np.zeros(low.size)
        scatter = _scatter(np.array([values for _, values in self._tracks[0]])[:, low])
        for track in self._tracks:
            samples = [*track, (step, now)]
            steps = np.array([sampled for sampled, _ in samples], dtype=float)
            bits = np.array([values for _, values in samples])[:, low]
            for length, fall, least_errors in _WINDOWS:
                if length > len(samples):
                    continue
                least_fall = np.maximum(fall, _SCATTERS * scatter)
                has_fallen = bits[-length] - bits[-1] >= least_fall / 2
                if not has_fallen.any():
                    continue
                # A level that the layer has been at before, and has come back from, is no news.
                visits = (bits[:-length] <= bits[-1]).sum(axis=0)
                columns = np.flatnonzero(has_fallen & (visits <= 1) & (rates == 0))
                if columns.size:
                    window = bits[-length:, columns]
                    rates[columns] = _steady_fall(steps[-length:], window, least_fall[columns], least_errors)
        falling = np.flatnonzero(rates)
        if not falling.size:
            return None
        first = falling[np.argmin(now[low[falling]] / rates[falling])]
        return Forecast(self._names[low[first]], float(now[low[first]]), float(1 / rates[first]))


# Noticing when the loss jumps and stays up, since a fault may have begun between two samples.


class LossJumps:
    def __init__(self) -> None:
        self._mean = self._deviation = 0.0
        self._steps = self._high_steps = 0
        self._last_jump = self._paused_until = 0
        self._pauses = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)

    def add(self, loss: float) -> bool:
        """Returns whether it has just jumped."""
        if not math.isfinite(loss):
            return False
        self._steps += 1
        is_high = loss - self._mean > max(_DEVIATIONS * self._deviation, _SHARE * abs(self._mean))
        self._high_steps = self._high_steps + 1 if is_high and self._steps > _MEMORY // 2 else 0
        if not 0 < self._high_steps < _LASTS:  # A spike must not hide the jump that it may be the start of.
            weight = 1 / min(self._steps, _MEMORY)
            self._deviation += weight * (abs(loss - self._mean) - self._deviation) if self._steps > 1 else 0
            self._mean += weight * (loss - self._mean)
        if self._high_steps != _LASTS or self._steps < self._paused_until:
            return False
        if self._steps - self._last_jump >= 2 * _LONGEST_PAUSE:
            self._pauses.reset()
        self._last_jump = self._steps
        self._paused_until = self._steps + self._pauses.next_wait()
        return True
