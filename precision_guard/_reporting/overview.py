"""What the overview picture says: a verdict, the loss with its incidents, and the few layers that matter."""

import math
import os
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import torch

from precision_guard._diagnosis.blame import LargeError
from precision_guard._diagnosis.faults import call_at, counted, percent
from precision_guard._diagnosis.reference import LARGE_ERROR
from precision_guard._diagnosis.trends import SMALL_HEADROOM, Forecast
from precision_guard._model.layers import contains
from precision_guard._numerics.drift import Drift
from precision_guard._numerics.formats import headroom, name_of
from precision_guard._numerics.ranges import Range
from precision_guard._policy.storage import spelled
from precision_guard._reporting.console import rough_steps
from precision_guard._reporting.record import Record
from precision_guard._reporting.summary import StepTimes, Summary, Tone

# A line that causes less of the error than this is only the largest of many.
_MOST = 0.5
ROWS = 4
MAX_POINTS, MAX_MARKS = 512, 128
# Epsilons of drift from which a layer takes a row from one that has less headroom.
NOTABLE_DRIFT = 4.0
EVALUATION = "evaluation against fp32"


# What was checked in a run, when, and what was left out. A verdict is only as good as this.


@dataclass
class Coverage:
    left_out: dict[str, str]
    """A few words on each check that could not be made."""
    uses_16_bits: bool = True
    comparisons: int = 0
    """The steps whose gradient was compared with fp32."""
    compared_at: int = 0
    gradient_error: float = 0.0
    large_error: LargeError | None = None
    data_jumps: deque[int] = field(default_factory=lambda: deque(maxlen=32))
    """The latest steps at which the loss jumped in fp32 too."""
    largest_gradient_error: float = 0.0
    steps: int = 0
    checks: dict[str, dict[str, int]] = field(default_factory=dict)
    """The `count` and the `last_step` of each kind of check."""
    times: StepTimes = field(default_factory=StepTimes)

    def note_check(self, kind: str, step: int) -> None:
        self.checks[kind] = {"count": self.checks.get(kind, {}).get("count", 0) + 1, "last_step": step}

    def note_comparison(self, step: int, gradient_error: float) -> None:
        self.compared_at = step
        self.gradient_error = gradient_error
        self.largest_gradient_error = max(self.largest_gradient_error, gradient_error)
        self.comparisons += 1
        self.note_check("gradient against fp32", step)

    @property
    def has_large_error(self) -> bool:
        return self.gradient_error > LARGE_ERROR

    def checked(self) -> str | None:
        if not self.comparisons:
            return "Evaluation was compared with fp32" if EVALUATION in self.checks else None
        times = "at" if self.comparisons == 1 else f"{self.comparisons} times, last at"
        text = f"Compared with fp32 {times} step {self.compared_at:,} (gradient error {percent(self.gradient_error)})"
        return f"{text}, and in evaluation" if EVALUATION in self.checks else text

    def not_checked(self) -> str | None:
        return f"Not checked: {'; '.join(self.left_out.values())}" if self.left_out else None

    def where_the_error_is(self) -> str | None:
        if (found := self.large_error) is None or not self.has_large_error:
            return None
        site = replace(found.site, source=found.site.source and os.path.basename(found.site.source))
        text = f"{'Mostly from' if found.share > _MOST else f'Spread out; {found.share:.0%} from'} {call_at(site)}"
        if found.in_fp16 is None:
            return text
        return f"{text}. fp16 would {f'give {percent(found.in_fp16)}' if found.in_fp16 < math.inf else 'overflow'}"

    def sentences(self) -> list[str]:
        return [text for text in (self.checked(), self.where_the_error_is(), self.not_checked()) if text]


# What the overview picture says: a verdict, the loss with its incidents, and the few layers that matter.


@dataclass(frozen=True)
class Row:
    name: str
    note: str
    """Its entry in the policy, or what else singles it out."""
    headroom: float | None
    """The least so far, in bits."""
    drift: float | None
    """The largest so far, in epsilons."""
    tone: Tone


@dataclass(frozen=True)
class Overview:
    step: int
    type_name: str
    tone: Tone
    verdict: str
    detail: str
    notes: tuple[str, ...]
    """What was checked, and what was not."""
    losses: tuple[tuple[int, float], ...]
    marks: Mapping[str, tuple[int, ...]]
    """The steps of the incidents, by action, and under "jump" those at which the loss jumped in fp32 too."""
    rows: tuple[Row, ...]
    prefix: str
    """What the names of all layers begin with, such as `model.`."""


class LossCurve:
    """The losses, in at most `MAX_POINTS`. A point is the highest of its steps, so that no spike is lost."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self._per_point = 1
        self._in_last = 1

    def add(self, step: int, loss: float) -> None:
        points = self.points
        if not math.isfinite(loss):
            return
        if self._in_last < self._per_point:
            self._in_last += 1
            if loss > points[-1][1]:
                points[-1] = (step, loss)
            return
        if len(points) == MAX_POINTS:
            points[:] = [a if a[1] >= b[1] else b for a, b in zip(points[::2], points[1::2], strict=True)]
            self._per_point *= 2
        points.append((step, loss))
        self._in_last = 1


def _shared_prefix(names: Sequence[str]) -> str:
    """Returns the whole parts that all names begin with. A name that is only such a prefix does not end it."""
    paths, prefix = [name.split(".") for name in names], ""
    while len(parts := {path[0] for path in paths}) == 1 and any(len(path) > 1 for path in paths):
        prefix += parts.pop() + "."
        paths = [path[1:] for path in paths if len(path) > 1]
    return prefix


class History:
    """What a run has shown so far. Its size does not grow with the run's length."""

    def __init__(self, record: Record, coverage: Coverage, low_dtype: torch.dtype) -> None:
        self._record = record
        self._coverage = coverage
        self._low_dtype = low_dtype
        self.loss = LossCurve()
        self._amax: dict[str, float] = {}
        self._narrow: set[str] = set()
        self._drift: dict[str, float] = {}
        self._marks: dict[str, list[int]] = {}
        self._earlier = self._marked = self._actions()

    @property
    def is_empty(self) -> bool:
        return not (self.loss.points or self._amax or self._drift)

    def _actions(self) -> Counter[str]:
        actions: Counter[str] = Counter()
        for key, count in self._record.repeats.items():
            actions[str(key[-1])] += count
        return actions

    def add(self, outputs: Mapping[str, Range], drifts: Mapping[str, Drift]) -> None:
        for name, found in outputs.items():
            self._amax[name] = max(self._amax.get(name, 0.0), found.amax)
            if found.narrow:
                self._narrow.add(name)
        for name, drift in drifts.items():
            self._drift[name] = max(self._drift.get(name, 0.0), drift.relative_error)

    def mark_incidents(self, step: int) -> None:
        """An incident's own `step` counts each optimizer, and so may not be on the axis of the curves."""
        actions = self._actions()
        for action in actions - self._marked:
            steps = self._marks.setdefault(action, [])
            steps.append(step)
            if len(steps) > MAX_MARKS:
                width = max(1, 2 * (step - steps[0]) // MAX_MARKS + 1)
                steps[:] = {marked // width: marked for marked in steps}.values()
        self._marked = actions

    def _rows(self, forecast: Forecast | None) -> list[Row]:
        record, eps = self._record, torch.finfo(self._low_dtype).eps
        stopped = [incident.module for incident in record.incidents[-1:] if incident.action == "raised"]
        faulty = [incident.module for incident in record.incidents if incident.action != "promoted"]
        falling = [forecast.layer] if forecast else []
        promoted = sorted(filter(self._is_layer, record.policy), key=lambda name: -self._amax.get(name, 0.0))
        drifting = sorted(self._drift, key=lambda name: -self._drift[name])
        notable = [name for name in drifting[:1] if self._drift[name] >= NOTABLE_DRIFT * eps]
        tight = sorted(self._narrow or self._amax, key=lambda name: (-self._amax[name], name))
        ranked = [*stopped, *falling, *promoted[: ROWS - 1], *faulty, *notable, *tight[:ROWS], *drifting[:ROWS]]
        rows = []
        for name in [name for name in dict.fromkeys(ranked) if name][:ROWS]:
            bits = headroom(self._amax[name], self._low_dtype) if name in self._amax else None
            drift = max((error / eps for inner, error in self._drift.items() if contains(name, inner)), default=None)
            is_tight = bits is not None and bits <= SMALL_HEADROOM
            tone: Tone = "watch" if is_tight or name in notable else "good"
            note = spelled(record.policy).get(name, "")
            if name in falling:
                note = "falling"
            elif name in stopped or (name in faulty and not note):
                note, tone = "fault", "bad"
            rows.append(Row(name, note, bits, drift, tone))
        return rows

    def _is_layer(self, name: str) -> bool:
        """An entry for updates may name a parameter, which has neither headroom nor drift."""
        return name in self._amax or any(incident.module == name for incident in self._record.incidents)

    def _verdict(self, forecast: Forecast | None) -> tuple[Tone, str]:
        actions, incidents = self._actions() - self._earlier, self._record.incidents
        if actions["raised"]:
            return "bad", f"Stopped at step {incidents[-1].step:,}"
        if forecast:
            return "watch", f"Overflow in about {rough_steps(forecast.steps_left)}"
        if actions["dropped"]:
            return "bad", f"{counted(actions['dropped'], 'faulty step')} dropped"
        if actions["warned"]:
            return "watch", f"{counted(actions['warned'], 'fault')} not cured"
        coverage = self._coverage
        known = f"{counted(actions['promoted'], 'fault')} cured" if actions["promoted"] else "No incidents"
        if coverage.uses_16_bits and not coverage.comparisons:
            return "watch", f"{known}, not compared with fp32"
        if coverage.has_large_error:
            return "watch", f"{known}, gradient off by {coverage.gradient_error:.0%}"
        if coverage.left_out:
            return "watch", f"{known}, partly checked"
        return "good", known if actions["promoted"] or not coverage.comparisons else "Healthy: no incidents"

    def _detail(self) -> str:
        record, parts = self._record, []
        if self._actions() - self._earlier and record.incidents:
            last = record.incidents[-1]
            words = {"not_precision": "not from precision", "unknown": "unknown cause"}
            kind = words.get(last.kind, last.kind.replace("_", " "))
            parts.append(f"Latest: {kind} at step {last.step:,}")
        if record.policy:
            resting = len(record.policy) - len(record.in_training)
            parts.append(
                f"{len(record.in_training):,} promoted" + (f" ({resting:,} more in evaluation)" if resting else "")
            )
        if skipped := record.skipped_steps:
            parts.append(f"{counted(skipped, 'step')} skipped")
        return ", ".join(parts) or "No layer promoted, no step skipped"

    def summary(self, forecast: Forecast | None, *, has_ended: bool) -> Summary:
        coverage = self._coverage
        tone, verdict = self._verdict(forecast)
        drifting = max(self._drift, key=self._drift.__getitem__, default=None)
        tight = max(sorted(self._narrow), key=self._amax.__getitem__, default=None)
        least_headroom = None
        if tight is not None:
            least_headroom = {"layer": tight, "bits": headroom(self._amax[tight], self._low_dtype)}
        return Summary(
            verdict=verdict,
            tone=tone,
            has_ended=has_ended,
            written_at=datetime.now().astimezone().isoformat(timespec="seconds"),
            precision=name_of(self._low_dtype) if coverage.uses_16_bits else "fp32",
            steps=coverage.steps,
            checks=dict(coverage.checks),
            left_out=list(coverage.left_out.values()),
            notes=coverage.sentences(),
            gradient_error=coverage.gradient_error if coverage.comparisons else None,
            largest_gradient_error=coverage.largest_gradient_error if coverage.comparisons else None,
            has_large_error=coverage.has_large_error,
            largest_drift=None if drifting is None else {"layer": drifting, "error": self._drift[drifting]},
            least_headroom=least_headroom,
            incidents=dict(self._actions() - self._earlier),
            cures=spelled(self._record.policy),
            time_share=coverage.times.share,
        )

    def overview(self, step: int, forecast: Forecast | None) -> Overview:
        summary = self.summary(forecast, has_ended=False)
        marks: dict[str, Iterable[int]] = {**self._marks, "jump": self._coverage.data_jumps}
        return Overview(
            step=step,
            type_name=summary.precision,
            tone=summary.tone,
            verdict=summary.verdict,
            detail=self._detail(),
            notes=tuple(summary.notes),
            losses=tuple(self.loss.points),
            marks={action: tuple(steps) for action, steps in marks.items() if steps},
            rows=tuple(self._rows(forecast)),
            prefix=_shared_prefix([*self._amax, *self._drift]),
        )
