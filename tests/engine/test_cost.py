"""What the guard costs, in the terms that do not depend on the machine."""

import collections
import math
import weakref
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import PrecisionGuard, RangeMonitor
from precision_guard._probes.sample import Sample
from tests.training import Task, batches, fit, scalars

TO_THE_HOST = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__")


def deep(blocks):
    layers = lambda: [layer for _ in range(blocks) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())]  # noqa: E731
    return Task(lambda: nn.Sequential(*layers(), nn.Linear(8, 1)), partial(torch.optim.SGD, lr=1e-3))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_host_syncs_do_not_grow_with_the_layers(precision, monkeypatch):
    calls = []
    for name in TO_THE_HOST:
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *a, original=original, **k: calls.append(1) or original(*a, **k))

    class Counting(pl.Callback):
        def __init__(self):
            self.counts = collections.Counter()

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.counts[batch_idx - 1] = len(calls)
            calls.clear()

    def added(blocks):
        plain, guarded, arguments = Counting(), Counting(), {"precision": precision, "scale": 16.0}
        fit(deep(blocks), batches(5), plain, logger=TensorBoardLogger("."), **arguments)
        fit(
            deep(blocks),
            batches(5),
            guarded,
            PrecisionGuard(every_n_steps=3),
            logger=TensorBoardLogger("."),
            **arguments,
        )
        return [guarded.counts[step] - plain.counts[step] for step in (1, 2, 3)]

    assert added(2) == added(20) == [1, 1, 3 if precision == "16-mixed" else 2]


def test_a_sample_costs_no_more_with_a_longer_window():
    def added(window):
        with mock.patch.object(Sample, "watching", autospec=True, side_effect=Sample.watching) as samples:
            run = fit(
                deep(1),
                batches(window),
                PrecisionGuard(),
                logger=TensorBoardLogger("."),
                accumulate_grad_batches=window,
            )
        return samples.call_count, {tag for tag in scalars(run.trainer) if "/" in tag}

    assert added(8) == added(256)
    assert added(8)[1] == added(2)[1]


def test_an_extra_pass_leaves_no_hook_on_a_weight():
    """torch keeps calling an emptied table of hooks, on every later backward pass."""
    model = fit(deep(1), batches(1, loud=[0]), PrecisionGuard()).model
    assert model.calls > 1
    assert {(p._post_accumulate_grad_hooks, p._backward_hooks) for p in model.parameters()} == {(None, None)}


def test_statistics_keep_no_activation():
    class Freeing(Task):
        def loss(self, batch):
            with torch.no_grad():
                self.kept.append(weakref.ref(self.net[0](batch[0]).untyped_storage())())
            return super().loss(batch)

    model = Freeing()
    model.kept = []
    fit(model, batches(2), RangeMonitor(every_n_steps=1), logger=TensorBoardLogger("."))
    assert model.kept == [None, None]


@pytest.mark.parametrize(("value", "runs"), [(6e4, 3), (math.nan, 2)])
def test_a_faulty_step_runs_at_most_three_times(value, runs):
    data = batches(4)
    data[3][0].sign_().mul_(value)
    guard = PrecisionGuard()
    assert (fit(Task(), data, guard).model.calls, len(guard.incidents)) == (3 + runs, 1)
