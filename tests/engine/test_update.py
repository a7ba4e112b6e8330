"""Gradients that are not finite are judged after the user's hooks, and bad data does not end a run."""

import math
import os
import stat
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import NumericalError, PrecisionGuard
from tests.adapters.loop.loops import on_device, parts
from tests.training import Task, assert_identical, assert_untouched, batches, fit, is_finite

BF16 = {"precision": "bf16-mixed"}


def mend(module):
    for parameter in module.parameters():
        parameter.grad.nan_to_num_(0, 1e5, -1e5)


def root_of_zero(weight):
    """It is finite, and its gradient is not."""
    return (weight - weight.detach()).square().sum().sqrt()


class Spoiled(Task):
    mends = range(100)

    def loss(self, batch):
        return super().loss(batch) + root_of_zero(self.net[4].bias)


class InTheHook(Spoiled):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step in self.mends:
            mend(self)


class InTheClipping(Spoiled):
    def configure_gradient_clipping(self, optimizer, **_):
        mend(self)


class AfterTheClosure(Spoiled):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        if batch_idx in self.mends:
            mend(self)
        optimizer.optimizer.step()


class Manual(Spoiled):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.after_backward()
        self.optimizers().step()

    def after_backward(self):
        mend(self)


class ManualInTheHook(Manual, InTheHook):
    def after_backward(self):
        pass


@pytest.mark.parametrize("kind", [InTheHook, InTheClipping, AfterTheClosure, Manual, ManualInTheHook])
@pytest.mark.parametrize("arguments", [{}, {"on_overflow": "raise"}, {"replay": False}])
def test_gradients_that_the_user_mends(kind, arguments, console):
    run = assert_untouched(kind, batches(), guard=PrecisionGuard(**arguments), **BF16)
    assert is_finite(run.model)
    assert console() == []


def test_mended_gradients_are_diagnosed_once():
    calls = [fit(InTheHook(), batches(count), PrecisionGuard(), **BF16).model.calls - count for count in (2, 30)]
    assert calls[0] == calls[1] > 0


def test_gradients_that_are_mended_after_a_whole_window():
    assert_untouched(InTheHook, batches(), accumulate_grad_batches=4, **BF16)


@pytest.mark.parametrize("kind", [InTheHook, AfterTheClosure, ManualInTheHook])
def test_a_step_that_the_hook_leaves_spoiled_is_dropped(kind):
    model = kind()
    model.mends = [0, 1, 3, 4]
    fit(model, batches(5), guard := PrecisionGuard(), **BF16)
    assert is_finite(model)
    assert [(incident.batch_idx, incident.action) for incident in guard.incidents] == [(2, "dropped")]


def test_a_hook_that_raises_over_spoiled_gradients_does_not_end_the_run():
    class Strict(Spoiled):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 1.0, error_if_nonfinite=True)

    fit(Strict(), batches(2), guard := PrecisionGuard(), **BF16)
    assert [incident.action for incident in guard.incidents] == ["dropped"] * 2


def test_gradients_that_are_mended_in_a_loop():
    def train(backward, step, model):
        for batch in on_device(batches()):
            backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]) + root_of_zero(model[4].bias), batch)
            mend(model)
            step()
        return model.state_dict()

    model, optimizer = parts()
    plain = train(lambda loss, batch: loss(batch).backward(), lambda: (optimizer.step(), optimizer.zero_grad()), model)
    model, optimizer = parts()
    with (guard := PrecisionGuard()).loop(model, optimizer) as loop:
        assert_identical(train(loop.backward, loop.step, model), plain)
    assert guard.incidents == []


def with_nans(count, bad):
    data = batches(count)
    for index in bad:
        data[index][0][0, 0] = math.nan
    return data


def test_a_stretch_of_bad_data_stops_a_run_only_on_request():
    run = fit(Task(), with_nans(50, range(2, 45)), guard := PrecisionGuard())
    assert (run.trainer.global_step, len(guard.incidents), is_finite(run.model)) == (50, 43, True)
    with pytest.raises(NumericalError, match="20 steps in a row"):
        fit(Task(), with_nans(50, range(2, 45)), PrecisionGuard(patience=20))


def test_a_run_that_has_never_trained_stops_and_writes_no_batch():
    with pytest.raises(NumericalError, match=r"(?s)20 steps in a row.*save_steps=1") as caught:
        fit(Task(), with_nans(25, range(25)), PrecisionGuard())
    assert (caught.value.incident.saved_step, list(Path().glob("*.pt"))) == (None, [])


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("guard", [partial(PrecisionGuard, on_overflow="raise"), partial(PrecisionGuard, save_steps=1)])
def test_only_its_owner_can_read_a_saved_step(guard):
    with pytest.raises(NumericalError) as caught:
        fit(Task(), with_nans(25, range(25)), guard())
    assert stat.S_IMODE(os.stat(caught.value.incident.saved_step).st_mode) == 0o600
    assert torch.load(caught.value.incident.saved_step)["batch"][0].isnan().any()
