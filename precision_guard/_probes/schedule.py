"""Which steps are sampled, and which layers in each."""

import math

import torch
from torch import nn

from precision_guard._model.layers import PASS_THROUGH, Layers
from precision_guard._options import Options
from precision_guard._probes.sample import Plan

# A sample shadows this many picked layers, or this share of them if that is more. The others wait their turn.
SHADOWS_AT_ONCE, SHADOWED_SHARE = 4, 1 / 32
# The first sample shadows this many, so that a small model has all its curves from the start.
_FIRST_SHADOWS = 32
# Samples closer than this many steps share one set of histograms, once the run is this old.
HISTOGRAM_INTERVAL, _YOUNG = 50, 20
# The micro-batches of a window that are sampled: its first few.
SAMPLED_BATCHES = 4
# Samples between reference checks. Strict fp32 costs several steps on a GPU.
REFERENCE_INTERVAL = 10
# It is also made at these ages of a run, in steps, and each time that the age doubles while its error is large.
_EARLY_CHECKS = (4, 16, 128)
# And on the last step of a run of this age or more, since that model is the one that ships.
_LAST_CHECK_FROM = 32
# Before the second sample, updates are also followed at this step and its doubles. Adam's first steps are its largest.
_FIRST_EARLY_LOOK = 16
# These move values without computing new ones.
_EXACT = (nn.Embedding, *PASS_THROUGH)


# Doing something less and less often, while its cause keeps coming back.


class Backoff:
    """A wait that doubles each time, from `first` up to `longest`."""

    def __init__(self, first: int = 1, longest: float = math.inf) -> None:
        self._first = first
        self._longest = longest
        self.reset()

    def reset(self) -> None:
        self._wait = self._first
        self.left = self._first
        """The events until one is due, with that one."""

    def next_wait(self) -> int:
        wait = self._wait
        self._wait = int(min(2 * wait, self._longest))
        return wait

    def is_due(self) -> bool:
        """Counts an event. With a first wait of 1, the 1st, 2nd, 4th, 8th and so on are due."""
        self.left -= 1
        if self.left:
            return False
        self.left = self.next_wait()
        return True


# Which steps are sampled, and which layers in each.


def _without(layers: Layers, names: list[str], exclude: tuple[str, ...]) -> list[str]:
    excluded = set(layers.match(exclude, "exclude"))
    return [name for name in names if name not in excluded]


class Schedule:
    def __init__(
        self, options: Options, layers: Layers, low_dtype: torch.dtype, *, histograms: bool, uses_16_bits: bool
    ) -> None:
        """Raises `ValueError` for a glob that matches nothing."""
        self._layers = layers
        self._uses_16_bits = uses_16_bits
        self._options = options
        self._low_dtype = low_dtype
        self._histograms = histograms
        ranges, drift = options.ranges, options.drift
        self.measured: list[str] = []
        self.picked: list[str] = []
        self.named: list[str] = []
        self._leaves: list[str] = []
        if ranges is not None:
            chosen = layers.names if ranges.layers is None else layers.match(ranges.layers, "layers")
            self.measured = _without(layers, chosen, ranges.exclude)
        if drift is not None:
            self._leaves = _without(layers, layers.leaves, drift.exclude)
            if drift.shadow_layers is None:
                self.picked = [name for name in self._leaves if type(layers.modules[name]) not in _EXACT]
            else:
                self.named = _without(layers, layers.match(drift.shadow_layers, "shadow_layers"), drift.exclude)
        self._intervals = {part.every_n_steps for part in (ranges, drift, options.fallback) if part is not None}
        self._first: int | None = None
        self._histogram_step = -math.inf
        self._turn = 0
        self._given_up: set[str] = set()
        self._further_check: int | None = None
        self.last_step = math.inf

    def ranges_due(self, step: int) -> bool:
        return self._due(step, self._options.ranges)

    def _due(self, step: int, part: object) -> bool:
        every = getattr(part, "every_n_steps", None)
        return every is not None and (self._first in (None, step) or step % every == 0)

    def drift_due(self, step: int) -> bool:
        return self._due(step, self._options.drift) and self._options.compares

    def reference_due(self, step: int) -> bool:
        drift = self._options.drift
        return (
            self.drift_due(step)
            and drift is not None
            and (self._first in (None, step) or step % (REFERENCE_INTERVAL * drift.every_n_steps) == 0)
        )

    def what_is_due(self, step: int) -> tuple[bool, bool]:
        """Returns whether a step is sampled, and whether the reference check is made on it ahead of its interval."""
        is_sampled = self._first in (None, step) or 0 in map(step.__mod__, self._intervals)
        is_early = step == self._further_check or (self._first is not None and step - self._first in _EARLY_CHECKS)
        is_last = step == self.last_step and step - (self._first or 0) >= _LAST_CHECK_FROM
        return is_sampled, (is_early or is_last) and self._uses_16_bits and self._options.compares

    def note_large_error(self, step: int) -> None:
        """Brings the next check forward, after an error that was no fault but may grow into one."""
        age = step - (self._first or 0)
        if age >= _EARLY_CHECKS[0] and (self._further_check is None or self._further_check <= step):
            self._further_check = step + age

    def evaluation_plan(self, batch_idx: int | None, *, forced: bool) -> Plan | None:
        """Returns a plan that looks for overflows, which only fp16 has."""
        part = self._options.drift or self._options.fallback
        if part is None or not (self._uses_16_bits and self._low_dtype is torch.float16):
            return None
        if self._options.drift is not None and not self._options.compares:
            return None
        is_due = batch_idx is not None and batch_idx % part.every_n_steps == 0
        return Plan(low_dtype=self._low_dtype, operations=True) if is_due or forced else None

    def outputs_due(self, batch_idx: int, steps_since: float) -> bool:
        """Whether an evaluation batch is compared with fp32. `steps_since` counts from the last loop that had one."""
        drift = self._options.drift
        if drift is None or not (self._uses_16_bits and self._options.compares):
            return False
        if batch_idx:
            return batch_idx % (REFERENCE_INTERVAL * drift.every_n_steps) == 0
        return steps_since >= drift.every_n_steps

    def updates_due(self, step: int) -> bool:
        """Whether updates are followed after this step, wherever the run began."""
        if self._options.drift is None:
            return False
        every = self._options.drift.every_n_steps
        return step % every == 0 or (_FIRST_EARLY_LOOK <= step < every and step.bit_count() == 1)

    def is_sampled(self, step: int) -> bool:
        """Returns whether any part samples the step."""
        return self.what_is_due(step)[0]

    def is_on_interval(self, step: int) -> bool:
        """Whether it is sampled wherever the run began."""
        return any(step % interval == 0 for interval in self._intervals)

    def _present(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self._layers.modules]

    def next_plan(self, step: int, *, forced: bool = False) -> Plan | None:
        """`forced` asks for the ranges of a step that is not due."""
        options = self._options
        self._first = step if self._first is None else self._first
        if not (forced or self.is_sampled(step)):
            return None
        ranges = self.ranges_due(step) or (forced and options.ranges is not None)
        drift = self.drift_due(step)
        operations = drift or (options.drift is None and self._due(step, options.fallback))
        operations = operations and self._low_dtype is torch.float16
        if not (ranges or drift or operations):
            return None
        measured = self._present(self.measured) if ranges else []
        # Vanishing gradients show in the ranges of the leaves.
        leaves = self._present(self._leaves) if drift and self._low_dtype is torch.float16 else []
        histograms = None
        if ranges and self._histograms and (step < _YOUNG or not 0 < step - self._histogram_step < HISTOGRAM_INTERVAL):
            self._histogram_step = step
            histograms = set(measured) if options.ranges and options.ranges.layers is not None else set()
        return Plan(
            low_dtype=self._low_dtype,
            ranges=dict.fromkeys([*measured, *leaves]),
            logs_ranges=ranges,
            weights=measured,
            histograms=histograms,
            picked_shadows=self._present(self._next_shadows(step)) if drift else (),
            named_shadows=self._present(self.named) if drift else (),
            operations=operations,
            reference=self.reference_due(step),
            uses_16_bits=self._uses_16_bits,
            given_up=self._given_up,
        )

    def _next_shadows(self, step: int) -> list[str]:
        count = max(
            _FIRST_SHADOWS if step == self._first else SHADOWS_AT_ONCE, round(SHADOWED_SHARE * len(self.picked))
        )
        names = (self.picked[self._turn :] + self.picked[: self._turn])[:count]
        self._turn = (self._turn + len(names)) % max(1, len(self.picked))
        return [name for name in names if name not in self._given_up]
