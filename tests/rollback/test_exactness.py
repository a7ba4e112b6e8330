"""A repeated step changes everything once, wherever the state lives, and erases nothing that others wrote."""

import copy
import csv
import functools
import importlib
import io
import math
import queue
import signal
import threading
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import FIRST, LOUD, Task, assert_cured, batches, beyond_rollback, fit, scalars

STEPS, SEEN = 0, []


def count_step():
    global STEPS
    STEPS += 1
    return STEPS


class Counted(Task):
    steps = 0

    def __init__(self, count):
        global STEPS
        super().__init__()
        self.count, STEPS, Counted.steps, SEEN[:] = count, 0, 0, []

    def in_a_global(self):
        return count_step()

    def in_a_global_list(self):
        SEEN.append(None)
        return len(SEEN)

    def on_the_class(self):
        type(self).steps += 1
        return self.steps

    def loss(self, batch):
        return super().loss(batch) * getattr(self, self.count)() / 8


@pytest.mark.parametrize("count", ["in_a_global", "in_a_global_list", "on_the_class"])
def test_a_count_outside_the_module_advances_once(count):
    guard = assert_cured(lambda: Counted(count), batches(loud=[LOUD]), FIRST)
    assert "not exact" not in guard.incidents[0].message


@pytest.mark.parametrize("in_place", [False, True])
def test_a_momentum_encoder_moves_once(in_place):
    class Moco(Task):
        def __init__(self):
            super().__init__()
            self.key = copy.deepcopy(self.net[4]).requires_grad_(False)
            self.nested = {"far": [[{"away": nn.Parameter(torch.zeros(3))}]]}

        def loss(self, batch):
            away = self.nested["far"][0][0]["away"]
            for query, key in [*zip(self.net[4].parameters(), self.key.parameters(), strict=True), (away + 1, away)]:
                if in_place:
                    key.data.lerp_(query.data, 0.1)
                else:
                    key.data = key.data * 0.9 + query.data * 0.1
            return super().loss(batch) * (1 + self.key.weight.sum() + away.detach().sum())

    assert_cured(Moco, batches(loud=[LOUD]), FIRST)


def test_a_large_array_that_every_step_adds_to():
    class Tallying(Task):
        def __init__(self):
            super().__init__()
            self.tally = np.zeros(2**22, "float32")

        def loss(self, batch):
            self.tally[-1] += 1
            return super().loss(batch) * float(self.tally[-1]) / 8

    assert_cured(Tallying, batches(loud=[LOUD]), FIRST)


def test_an_inexact_cure_names_the_object():
    class Late(Task):
        def __init__(self):
            super().__init__()
            self.table = torch.zeros(2**22)

        def loss(self, batch):
            if self.global_step == LOUD:
                self.table.add_(1)
            return super().loss(batch)

    fit(Late(), batches(loud=[LOUD]), guard := PrecisionGuard())
    assert "not exact: the step changes a Tensor in `Late.table`" in guard.incidents[0].message


@pytest.mark.parametrize("in_pass", range(3))
@pytest.mark.parametrize("writer", ["signal", "thread"])
def test_what_others_write_during_any_pass_is_kept(writer, in_pass):
    class Flagged(pl.Callback):
        is_asked = False

    def ask(*_):
        flagged.is_asked = model.is_asked = True

    class Interrupted(Task):
        is_asked = False

        def loss(self, batch):
            if self.calls == LOUD + 1 + in_pass:
                beyond_rollback.write()
            return super().loss(batch)

    def from_a_thread():
        (thread := threading.Thread(target=ask)).start()
        thread.join()

    beyond_rollback.write = from_a_thread if writer == "thread" else lambda: signal.raise_signal(signal.SIGINT)
    model, flagged, before = Interrupted(), Flagged(), signal.signal(signal.SIGINT, ask)
    try:
        fit(model, batches(LOUD + 1, loud=[LOUD]), flagged, guard := PrecisionGuard())
    finally:
        signal.signal(signal.SIGINT, before)
    assert (guard.policy, model.is_asked, flagged.is_asked) == (FIRST, True, True)
    assert "not exact" not in guard.incidents[0].message


def test_a_trial_reaches_no_logger():
    class Direct(Task):
        def loss(self, batch):
            assert isinstance(self.loggers[1], TensorBoardLogger)
            self.logger.log_metrics({"mine": 1}, step=self.global_step)
            self.loggers[1].experiment.add_scalar("pass", 1, self.calls)
            return super().loss(batch)

    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    run = fit(Direct(), batches(LOUD + 1, loud=[LOUD]), PrecisionGuard(), logger=loggers)
    rows = csv.DictReader(Path(loggers[0].log_dir, "metrics.csv").read_text().splitlines())
    assert [int(row["step"]) for row in rows if row["mine"]] == [0, 1, 2, LOUD, LOUD]
    run.trainer.loggers = loggers[1:]
    assert list(scalars(run.trainer)["pass"]) == [1, 2, 3, 4, run.model.calls]


class Slotted:
    __slots__ = ("count",)


class Noting(Task):
    """From step `start` on, it counts in a place that no earlier step has touched."""

    def __init__(self, holder, start):
        super().__init__()
        self.holder, self.start = holder, start
        self.slots, self.table = Slotted(), dict.fromkeys(range(20_000))
        if "count" in vars(Noting):
            del Noting.count

    def loss(self, batch):
        if self.global_step < self.start:
            return super().loss(batch)
        if self.holder == "long dict":
            self.table[len(self.table)] = None
            return super().loss(batch) * (len(self.table) - 20_000)
        owner = self.slots if self.holder == "slots" else Noting
        owner.count = getattr(owner, "count", 0) + 1
        return super().loss(batch) * owner.count


@pytest.mark.parametrize(("holder", "start"), [("slots", 0), ("class", LOUD), ("long dict", LOUD)])
def test_an_entry_that_the_faulty_step_makes_is_made_once(holder, start):
    guard = assert_cured(lambda: Noting(holder, start), batches(loud=[LOUD]), FIRST)
    assert "not exact" not in guard.incidents[0].message


def test_a_helper_that_no_sampled_step_was_seen_to_change_is_named_and_then_saved():
    guard, data = PrecisionGuard(), batches(LOUD + 2, loud=[LOUD])
    data[LOUD + 1][0][0, 0] = math.nan
    model = fit(Noting("slots", LOUD), data, guard).model
    named = ["not exact: the step changes a Slotted in `Noting.slots`" in i.message for i in guard.incidents]
    assert (named, model.slots.count) == ([True, False], 2)


@pytest.mark.parametrize("stream", ["queue", "file"])
def test_a_stream_that_the_step_writes_to_is_named(stream):
    class Writing(Task):
        def loss(self, batch):
            self.out.put(1) if stream == "queue" else self.out.write("1")
            return super().loss(batch)

    model, guard = Writing(), PrecisionGuard()
    model.out = queue.Queue() if stream == "queue" else io.StringIO()
    original = model.out
    fit(model, batches(loud=[LOUD]), guard)
    assert (guard.policy, model.out is original) == (FIRST, True)
    assert "`Writing.out`" in guard.incidents[0].message


def test_a_cached_property_that_the_faulty_step_fills():
    class Cached(Task):
        @functools.cached_property
        def offsets(self):
            return torch.linspace(0, 1, 8, device=self.device)

        def loss(self, batch):
            return super().loss((batch[0] - self.offsets, batch[1]))

    assert_cured(Cached, batches(loud=[0]), FIRST, at=0)


@pytest.mark.parametrize("name", ["Strategy", "Logger", "Trainer"])
def test_an_object_of_the_users_is_rolled_back_whatever_its_class_is_called(name):
    class Counting(Task):
        def loss(self, batch):
            self.helper.steps += 1
            return super().loss(batch)

    (model := Counting()).helper = type(name, (), {"steps": 0})()
    fit(model, batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (model.helper.steps, guard.policy) == (8, FIRST)


class Filming(Task):
    """Each batch comes with a large tensor, which the steps in `writing` halve in place."""

    def __init__(self, writing=()):
        super().__init__()
        self.writing = writing

    def on_before_batch_transfer(self, batch, _):
        return *batch, torch.ones(3 * 2**20)

    def loss(self, batch):
        video = batch[2].div_(2) if self.global_step in self.writing else batch[2]
        return super().loss(batch[:2]) * video[0]


def test_a_large_batch_that_no_step_writes_to_is_not_copied():
    class Profiled(Filming):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx in (2, 3):
                (profile.start if batch_idx == 2 else profile.stop)()

    profile = torch.profiler.profile(profile_memory=True)
    fit(Profiled(), batches(4), PrecisionGuard())
    large = [event.name for event in profile.events() if event.cpu_memory_usage >= 3 * 2**22]
    assert ("aten::ones" in large, "aten::clone" in large) == (True, False)


@pytest.mark.parametrize("writing", [(), range(8)])
def test_a_step_with_a_large_batch_is_cured_exactly(writing):
    guard = assert_cured(lambda: Filming(writing), batches(loud=[LOUD]), FIRST)
    assert "not exact" not in guard.incidents[0].message


def test_a_large_batch_that_only_the_faulty_step_writes_to_is_named():
    fit(Filming([LOUD]), batches(loud=[LOUD]), guard := PrecisionGuard())
    assert "not exact: the step changes a Tensor" in guard.incidents[0].message


INSTALLED = """
from tests.training import Task

STEPS = 0


class Counting(Task):
    def loss(self, batch):
        global STEPS
        STEPS += 1
        return super().loss(batch)
"""


def test_the_globals_of_a_project_that_was_installed_are_rolled_back(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/installed_project.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    project = importlib.import_module("installed_project")
    fit(project.Counting(), batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (project.STEPS, guard.policy) == (8, FIRST)
