"""Handing measurements, counters and pictures to the loggers."""

import math
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import fsspec
import torch

from precision_guard._diagnosis.trends import Forecast, Forecaster
from precision_guard._model.boundary import Boundary
from precision_guard._model.layers import Layers
from precision_guard._numerics.ranges import Range
from precision_guard._options import Options
from precision_guard._policy.policy import NO_CURES
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.schedule import Schedule
from precision_guard._reporting import curves
from precision_guard._reporting.console import Console
from precision_guard._reporting.curves import Origins, Selection, WorstCurves
from precision_guard._reporting.drawing import Picture, draw
from precision_guard._reporting.files import INCIDENTS, OVERVIEW, POLICY, name_to_write, write_file
from precision_guard._reporting.overview import Coverage, History
from precision_guard._reporting.record import Record
from precision_guard._reporting.summary import Summary
from precision_guard._reporting.tensorboard import Dashboard

# Seconds between uploads while a run has new incidents. They do not wait for its end, which a killed job never reaches.
_INTERVAL = 600.0
# TensorBoard opens on the group whose name sorts first.
OVERVIEW_TAG = "0_overview/precision_guard"
# Seconds between overviews. One takes about a tenth of a second.
OVERVIEW_INTERVAL = 120.0
# So many times, an incident or a forecast is drawn without that wait.
_URGENT_OVERVIEWS = 3
_COUNTERS = ("skipped_steps", "replayed_steps", "promoted_layers", "incident_count")


# Handing `policy.json` and `incidents.jsonl` to loggers that take artifacts. A saved step never goes there.


class Uploads:
    def __init__(self, logs: Sequence[Any], record: Record, folder: str | None) -> None:
        self._logs = logs
        self._record = record
        self._folder = folder
        self._uploaded = (record.incident_count, NO_CURES)
        self._uploaded_at = -math.inf

    def refresh(self, *, final: bool) -> None:
        news = (self._record.incident_count, self._record.policy)
        if not self._logs or self._folder is None or news == self._uploaded:
            return
        if final or time.monotonic() - self._uploaded_at > _INTERVAL:
            self._uploaded = news
            self._uploaded_at = time.monotonic()
            self._upload(self._folder)

    def _upload(self, folder: str) -> None:
        filesystem, root = fsspec.core.url_to_fs(folder)
        with tempfile.TemporaryDirectory() as copies:
            for name in (POLICY, INCIDENTS):
                if filesystem.isfile(path := f"{root}/{name_to_write(folder, name)}"):
                    filesystem.get_file(path, os.path.join(copies, name))
            for log in self._logs if os.listdir(copies) else ():
                log.write_files(copies)


# Handing measurements, counters and pictures to the loggers.


class Log(Protocol):
    """One logger."""

    @property
    def is_tensorboard(self) -> bool: ...

    @property
    def takes_images(self) -> bool: ...

    @property
    def takes_files(self) -> bool: ...

    def writer(self) -> Any:
        """The `SummaryWriter` of a logger that has one."""

    def write(self, scalars: dict[str, float], step: int) -> None: ...

    def write_image(self, tag: str, picture: Picture) -> None: ...

    def write_files(self, folder: str) -> None:
        """Uploads the files in this local folder as artifacts."""


class Publisher:
    def __init__(
        self,
        logs: Sequence[Log],
        options: Options,
        record: Record,
        coverage: Coverage,
        schedule: Schedule,
        layers: Layers,
        low_dtype: torch.dtype,
        console: Console,
        folder: str | None,
    ) -> None:
        """Publishes to `logs` and `folder`. On all ranks but the first, there are none."""
        self._logs = logs
        self._options = options
        self._record = record
        self._schedule = schedule
        self._low_dtype = low_dtype
        self._console = console
        ranges, drift = options.ranges, options.drift
        self._measured = set(schedule.measured)
        named = schedule.measured if ranges and ranges.layers is not None else None
        self._range_curves = Selection(named, ranges.max_curves if ranges else 0)
        self._drift_curves = Selection(schedule.named or None, drift.max_curves if drift else 0)
        self._worst_curves = WorstCurves()
        self._dashboards: list[Dashboard] | None = None
        self._counters: tuple[int, ...] = (0, 0, 0, 0)
        self._overflows = self._count_overflows()
        self._origins = Origins(layers, schedule.measured, chosen=named is not None)
        self._forecaster = Forecaster(schedule.measured, low_dtype)
        self._forecast: Forecast | None = None
        self._coverage = coverage
        self._history = History(record, coverage, low_dtype)
        self._image_logs = [log for log in logs if log.takes_images]
        self._folder = folder
        self._uploads = Uploads([log for log in logs if log.takes_files], record, folder)
        self._earlier_incidents = record.incident_count
        self._drawn_at = -math.inf
        self._drawn_news = (self._earlier_incidents, False)
        self._urgent_left = _URGENT_OVERVIEWS
        self.losses = self._history.loss
        self._attempt = Boundary(console.logging_failed)

    def _boards(self) -> list[Dashboard]:
        if self._dashboards is None:
            schedule = self._schedule
            self._dashboards = []
            for writer in (log.writer() for log in self._logs if log.is_tensorboard):
                shadowed = schedule.named or schedule.picked
                self._dashboards.append(Dashboard(writer, self._low_dtype, schedule.measured, shadowed))
        return self._dashboards

    def _count_overflows(self) -> int:
        return sum(count for key, count in self._record.repeats.items() if key[0] == "forward_overflow")

    def publish(self, step: int, measured: Measurements | None, scale: float, ranks: int) -> dict[str, float]:
        """Returns the headline values. Between samples, the counters are logged only when they have changed."""
        record, options = self._record, self._options
        counters = (record.skipped_steps, record.replayed_steps, len(record.in_training), record.incident_count)
        is_sample = measured is not None and (measured.has_ranges or self._schedule.is_sampled(step))
        if not is_sample and counters == self._counters:
            return self._publish_error(step, measured)
        self._counters = counters
        self._history.mark_incidents(step)
        headline = dict(zip(_COUNTERS, map(float, counters), strict=True))
        headline["loss_scale"] = scale
        scalars: dict[str, float] = {}
        arising: dict[str, Range] = {}
        origins: dict[str, str] = {}
        had_forecast = self._forecast is not None
        if measured is not None:
            if options.ranges and measured.has_ranges:
                self._coverage.note_check("ranges", step)
                promoted = record.in_training.promotions
                origins = self._origins.trace(measured.activations, promoted)
                arising = self._origins.arising(measured.activations, origins, promoted)
                headline |= curves.least_headrooms(measured, self._low_dtype, self._measured, record.in_training)
                scalars |= curves.range_scalars(measured, self._low_dtype, self._measured, arising, self._range_curves)
                self._update_forecast(step, measured.activations, origins)
                if self._forecast is not None:
                    headline["steps_to_overflow"] = self._forecast.steps_left
            if measured.gradient_error is not None:
                headline["gradient_error"] = measured.gradient_error
            if options.drift and (self._schedule.drift_due(step) or not options.compares):
                headline["max_drift"] = max((drift.relative_error for drift in measured.drifts.values()), default=0.0)
                headline["loss_drift"] = sum(measured.effects.values()) / ranks
                scalars |= curves.drift_scalars(measured, self._drift_curves)
            if measured.drifts:
                self._coverage.note_check("layers against fp32", step)
            self._history.add(arising, measured.drifts)
        overflows = self._count_overflows()
        if options.ranges and overflows > self._overflows:
            # The value that overflowed may be inside a layer, or in a step that was dropped unmeasured.
            headline["min_headroom_unpromoted"] = min(headline.get("min_headroom_unpromoted", 0.0), 0.0)
        self._overflows = overflows
        headline = {f"precision/{name}": value for name, value in headline.items()}
        for log in self._logs:
            with self._attempt:
                log.write(headline | scalars, step)
        if measured is not None:
            with self._attempt:
                for board in self._boards():
                    board.add(step, measured, arising)
                if self._dashboards:
                    self._worst_curves.add(scalars, {name for name in arising if origins.get(name) == name})
        if had_forecast and self._forecast is None:
            # Not logged, but a callback must not go on reading the last forecast.
            return headline | {"precision/steps_to_overflow": math.inf}
        return headline

    def _publish_error(self, step: int, measured: Measurements | None) -> dict[str, float]:
        if measured is None or measured.gradient_error is None:
            return {}
        headline = {"precision/gradient_error": measured.gradient_error}
        for log in self._logs:
            with self._attempt:
                log.write(headline, step)
        return headline

    def _update_forecast(self, step: int, outputs: Mapping[str, Range], origins: Mapping[str, str]) -> None:
        self._forecaster.add(step, outputs)
        self._forecast = forecast = self._forecaster.current
        if forecast is not None:
            origin = origins.get(forecast.layer)
            if origin is not None and outputs[origin].narrow:
                self._forecast = forecast = replace(forecast, layer=self._origins.owner(origin))
            self._console.overflow_ahead(step, forecast, self._low_dtype)

    def refresh(self, step: int, *, final: bool = False) -> None:
        if self._dashboards is not None or self._record.incidents:
            with self._attempt:
                for board in self._boards():
                    policy = self._record.policy.promotions
                    board.refresh(step, self._record.incidents, policy, self._worst_curves.layers, final=final)
        with self._attempt:
            self._refresh_overview(step, final)
        self.upload(final=final)

    def summary(self, *, has_ended: bool) -> Summary:
        return self._history.summary(self._forecast, has_ended=has_ended)

    def upload(self, *, final: bool) -> None:
        with self._attempt:
            self._uploads.refresh(final=final)

    def _refresh_overview(self, step: int, final: bool) -> None:
        incidents = self._record.incident_count
        is_wanted = bool(self._image_logs) or incidents > self._earlier_incidents
        # An evaluation has nothing to draw, and would replace the picture of the fit before it.
        has_content = final or not self._history.is_empty
        if self._folder is None or not (is_wanted and has_content):
            return
        news = (incidents, self._forecast is not None)
        is_urgent = news != self._drawn_news and self._urgent_left > 0
        if final or is_urgent or time.monotonic() - self._drawn_at > OVERVIEW_INTERVAL:
            self._urgent_left -= is_urgent
            self._drawn_at = time.monotonic()
            self._drawn_news = news
            self._draw_overview(step, self._folder)

    def _draw_overview(self, step: int, folder: str) -> None:
        try:
            picture = draw(self._history.overview(step, self._forecast))
        except Exception as error:
            self._folder = None
            # matplotlib is optional, and only a logger of images shows that the picture is missed.
            if self._image_logs or not isinstance(error, ImportError):
                self._console.logging_failed(error)
            return
        with Boundary(partial(self._console.writing_failed, folder)):
            write_file(folder, name_to_write(folder, OVERVIEW), picture.png)
        for log in self._image_logs:
            with self._attempt:
                log.write_image(OVERVIEW_TAG, picture)
