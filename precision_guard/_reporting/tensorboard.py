"""What only TensorBoard can show: a dashboard, heat maps, histograms and the incident table."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from precision_guard import _torch_internals as internals
from precision_guard._model.layers import ancestors
from precision_guard._numerics.formats import headroom, name_of
from precision_guard._numerics.ranges import FP32_BIAS, Range
from precision_guard._probes.measurements import Measurements
from precision_guard._reporting.drawing import Picture
from precision_guard._reporting.incidents import Incident

MAX_ROWS, MAX_COLUMNS = 64, 128
# Marked layers, and worst layers, that share their row with no other.
_MARKED_ALONE, _WORST_ALONE = 12, 6
_ROW, _CELLS_WIDTH, _MARGIN, _TOP, _BOTTOM, _LABEL_LENGTH = 15, 512, 10, 66, 26, 72
# From calm to alarming. Lightness falls along the ramp, so it reads without colour vision too.
_RAMP = np.array([(234, 241, 247), (252, 236, 170), (253, 180, 90), (226, 84, 42), (140, 10, 40)])
_UNMEASURED, _INK = (255, 255, 255), (30, 30, 30)
# Seconds between redraws. The two maps take about a tenth of a second, on the step's time.
REDRAW_INTERVAL = 120.0
TABLE_ROWS = 50

# The curves of one run all have one colour, so each gets a chart of its own, under its name.
_HEALTH = {
    "Incidents so far": "incident_count",
    "Bits left before overflow, without promotions": "min_headroom_unpromoted",
    "Bits left before overflow, with promotions": "min_headroom",
    "Steps without an update": "skipped_steps",
    "Promoted layers": "promoted_layers",
    "Loss scale": "loss_scale",
    "Largest drift of a layer": "max_drift",
    "Drift of the loss": "loss_drift",
}
_WHERE = {
    "activation_headroom": "2. Where? Bits left in a layer's output",
    "drift_relative_error": "3. Where? Drift from fp32",
    "gradient_headroom": "4. Where? Bits left in a layer's gradient",
    "gradient_underflow": "5. Where? Share of gradients that underflow",
}
_NONFINITE = re.compile(r"\b(?:NaN|inf)\b")


# A layers-by-steps picture of bounded size.


@dataclass(frozen=True)
class Scale:
    title: str
    ticks: Sequence[str]
    """One for each colour of the ramp."""
    danger: Callable[[float], float]
    """From a value to its place between 0 and 1."""


def _colours(danger: np.ndarray) -> np.ndarray:
    stops = np.linspace(0, 1, len(_RAMP))
    colours = np.stack([np.interp(np.nan_to_num(danger), stops, channel) for channel in _RAMP.T], -1)
    return np.where(np.isnan(danger)[..., None], _UNMEASURED, colours).astype(np.uint8)


class HeatMap:
    """A picture of layers by steps. Where several share a cell, it shows the worst of them."""

    def __init__(self, scale: Scale, names: Sequence[str]) -> None:
        self._scale = scale
        self._names = list(names)
        self._index = {name: index for index, name in enumerate(names)}
        self._worst = np.full(len(names), -np.inf)
        self._columns: list[np.ndarray] = []
        self._steps: list[int] = []
        self._per_column = 1
        self._in_last = 1
        self.last_step: int | None = None

    def add(self, step: int, values: Mapping[str, float]) -> None:
        danger = np.full(len(self._names), np.nan)
        for name, value in values.items():
            if name in self._index:
                danger[self._index[name]] = self._scale.danger(value)
        if np.isnan(danger).all():
            return
        self._worst = np.fmax(self._worst, danger)
        column = danger.astype(np.float32)
        self.last_step = step
        if self._in_last < self._per_column:
            self._columns[-1] = np.fmax(self._columns[-1], column)
            self._in_last = self._in_last + 1
            return
        if len(self._columns) == MAX_COLUMNS:
            self._columns = list(map(np.fmax, self._columns[::2], self._columns[1::2]))
            self._steps = self._steps[::2]
            self._per_column = 2 * self._per_column
        self._columns.append(column)
        self._steps.append(step)
        self._in_last = 1

    def _rows(self, marked: Mapping[str, str]) -> list[list[int]]:
        """The layers of each row, in the model's order. One that never had a value is left out."""
        shown = np.flatnonzero(self._worst > -np.inf).tolist()
        worst_first = sorted(shown, key=lambda index: -self._worst[index])
        alone = {*[i for i in worst_first if self._names[i] in marked][:_MARKED_ALONE], *worst_first[:_WORST_ALONE]}
        size = math.ceil(len(shown) / MAX_ROWS)
        while True:
            rows: list[list[int]] = []
            for index in shown:
                if not rows or len(rows[-1]) == size or index in alone or rows[-1][0] in alone:
                    rows.append([])
                rows[-1].append(index)
            if len(rows) <= MAX_ROWS:
                return rows
            size += 1

    def labels(self, marked: Mapping[str, str]) -> list[str]:
        return [self._label(row, marked) for row in self._rows(marked)]

    def _label(self, row: Sequence[int], marked: Mapping[str, str]) -> str:
        label = name = self._names[max(row, key=lambda index: self._worst[index])]
        if note := next((marked[outer] for outer in (name, *ancestors(name)) if outer in marked), None):
            label += f" [{note}]"
        if len(row) > 1:
            label += f" (+{len(row) - 1})"
        label = label.replace("\n", " ")
        return label if len(label) <= _LABEL_LENGTH else "..." + label[3 - _LABEL_LENGTH :]

    def draw(self, marked: Mapping[str, str]) -> np.ndarray:
        """Height x width x RGB. `marked` holds a note for some layers."""
        from PIL import Image, ImageDraw, ImageFont

        font: Any = ImageFont.load_default(12)
        layers = np.stack(self._columns, axis=1)
        rows = self._rows(marked)
        labels = self.labels(marked)
        grid = np.stack([np.fmax.reduce(layers[row]) for row in rows])
        left = 2 * _MARGIN + max(40, int(max(map(font.getlength, labels))))
        height = _ROW * len(rows)
        image = Image.new("RGB", (left + _CELLS_WIDTH + 3 * _MARGIN, _TOP + height + _BOTTOM), _UNMEASURED)
        image.paste(
            Image.fromarray(_colours(grid)).resize((_CELLS_WIDTH, height), Image.Resampling.NEAREST), (left, _TOP)
        )
        image.paste(Image.fromarray(_colours(np.linspace(0, 1, _CELLS_WIDTH)[None].repeat(10, 0))), (left, 28))
        pen = ImageDraw.Draw(image)
        pen.text((left, 8), self._scale.title, _INK, font)
        for index, tick in enumerate(self._scale.ticks):
            pen.text((left + _CELLS_WIDTH * index / (len(self._scale.ticks) - 1), 41), tick, _INK, font, "ma")
        for index, label in enumerate(labels):
            y = _TOP + _ROW * index
            pen.text((left - _MARGIN // 2, y + _ROW // 2), label, _INK, font, "rm")
            pen.line((left, y, left + _CELLS_WIDTH, y), _UNMEASURED)
        pen.text((left - _MARGIN // 2, _TOP + height + 6), "step", _INK, font, "ra")
        for index in range(0, len(self._steps), math.ceil(len(self._steps) / 8)):
            x = left + _CELLS_WIDTH * index // len(self._steps)
            pen.line((x, _TOP + height, x, _TOP + height + 5), _INK)
            pen.text((x, _TOP + height + 6), str(self._steps[index]), _INK, font)
        return np.asarray(image)


# What only TensorBoard can show: a dashboard, heat maps, histograms and the incident table.


def layout(layers: Mapping[str, Sequence[str]]) -> dict[str, dict[str, list[Any]]]:
    """`layers` holds the names to chart for each quantity."""
    groups = {"1. Is the run healthy?": {title: f"precision/{name}" for title, name in _HEALTH.items()}}
    for quantity, group in _WHERE.items():
        if layers.get(quantity):
            groups[group] = {name: f"{quantity}/{name}" for name in layers[quantity]}
    return {
        group: {title: ["Multiline", [f"^{re.escape(tag)}$"]] for title, tag in charts.items()}
        for group, charts in groups.items()
    }


def add_picture(writer: Any, tag: str, picture: Picture) -> None:
    """Adds a PNG as it is. `add_image` would encode it again, on the step's time."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    height, width, channels = picture.pixels.shape
    image = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=picture.png)
    internals.event_writer(writer).add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), picture.step)


def add_scalars(writer: Any, scalars: Mapping[str, float], step: int) -> None:
    """Adds scalars as one event. An event for each would cost more than all the measuring."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    summary = Summary()
    for tag, value in scalars.items():
        summary.value.add(tag=tag, simple_value=value)
    internals.event_writer(writer).add_summary(summary, step)


def as_text(value: object) -> str:
    """Escapes text for a cell of a Markdown table. Whatever could be markup becomes a character reference."""
    return "".join(c if c.isalnum() or c in " ,=/" else " " if c == "\n" else f"&#{ord(c)};" for c in str(value))


def table(rows: Sequence[Sequence[Any]]) -> str:
    """The first row is the header."""
    lines = [rows[0], ["---"] * len(rows[0]), *([as_text(cell) for cell in row] for row in rows[1:])]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def incident_table(incidents: Sequence[Incident]) -> str:
    first: dict[tuple[Any, ...], list[Incident]] = {}
    for incident in incidents:
        # Only its message tells a NaN in the data from an inf.
        values = frozenset(_NONFINITE.findall(incident.message))
        key = (incident.kind, incident.module, incident.op, incident.source, incident.action, values)
        first.setdefault(key, []).append(incident)
    shown = [(same[0], len(same)) for same in list(first.values())[-TABLE_ROWS:]]
    rows = [(i.step, times, i.kind, "(the step)" if i.module == "" else i.module or "", i.action) for i, times in shown]
    # The messages go below the table, since TensorBoard squeezes all other columns beside a long one.
    messages = ["  \n".join(map(as_text, map(str.strip, i.message.partition(": ")[2].splitlines()))) for i, _ in shown]
    return "\n\n".join([table([("step", "times", "kind", "module", "action"), *rows]), *messages])


class Dashboard:
    def __init__(self, writer: Any, low_dtype: torch.dtype, measured: Sequence[str], shadowed: Sequence[str]) -> None:
        self._writer = writer
        self._low_dtype = low_dtype
        type_name = name_of(low_dtype)
        eps = torch.finfo(low_dtype).eps
        room = Scale(
            f"Headroom where a value arises, in bits below {type_name}'s largest value",
            ("12+", "9", "6", "3", "0"),
            lambda amax: 1 - headroom(amax, low_dtype) / 12,
        )
        drift = Scale(
            f"Drift of each layer from fp32, in epsilons of {type_name} (under 1 is ordinary rounding)",
            ("0.25", "1", "4", "16", "64+"),
            lambda error: math.log2(max(error / eps, 0.25) / 0.25) / 8,
        )
        self._maps = {"headroom": HeatMap(room, measured), "drift": HeatMap(drift, shadowed)}
        self._drawn_at = -math.inf
        self._stale = False
        self._incidents = 0
        self._layout: dict[str, dict[str, list[Any]]] = {}

    def add(self, step: int, measured: Measurements, arising: Mapping[str, Range]) -> None:
        self._maps["headroom"].add(step, {name: found.amax for name, found in arising.items()})
        self._maps["drift"].add(step, {name: drift.relative_error for name, drift in measured.drifts.items()})
        self._stale = True
        for tag, counts in measured.exponents.items():
            self._histogram(tag, counts, step)

    def refresh(
        self,
        step: int,
        incidents: Sequence[Incident],
        policy: Mapping[str, str],
        charted: Callable[[], Mapping[str, Sequence[str]]],
        *,
        final: bool,
    ) -> None:
        # The first few incidents are shown at once. After those, the table waits like the pictures.
        urgent = self._incidents < min(len(incidents), 10)
        if not (final or urgent or time.monotonic() - self._drawn_at > REDRAW_INTERVAL):
            return
        self._drawn_at = time.monotonic()
        if (wanted := layout(charted())) != self._layout:
            self._layout = wanted
            self._writer.add_custom_scalars(wanted)
        if len(incidents) > self._incidents:
            self._incidents = len(incidents)
            self._writer.add_text("precision/incidents", incident_table(incidents), step)
        if self._stale:
            self._stale = False
            for name, heat_map in self._maps.items():
                if heat_map.last_step is not None:
                    self._writer.add_image(
                        f"precision/{name}", heat_map.draw(policy), heat_map.last_step, dataformats="HWC"
                    )

    def _histogram(self, tag: str, counts: np.ndarray, step: int) -> None:
        """Makes a histogram of log2 of the magnitudes. For fp16, the axis spans the type's whole range."""
        exponents, counts = np.arange(1, len(counts) - 1) - FP32_BIAS, counts[1:-1]
        if not counts.any():
            return
        used = exponents[counts > 0]
        low = int(used[0])
        high = int(used[-1])
        if self._low_dtype is torch.float16:
            low = min(low, -24)
            high = max(high, 15)
        info = torch.finfo(self._low_dtype)
        shown = (exponents >= low) & (exponents <= high)
        limits = f"{name_of(self._low_dtype)} holds {math.log2(info.tiny * info.eps):.0f} to {math.log2(info.max):.0f}"
        self._writer.add_histogram_raw(
            f"{tag} ({limits})",
            min=low,
            max=high + 1,
            num=float(counts.sum()),
            sum=float(counts @ exponents),
            sum_squares=float(counts @ exponents**2),
            bucket_limits=(exponents[shown] + 1.0).tolist(),
            bucket_counts=counts[shown].tolist(),
            global_step=step,
        )
