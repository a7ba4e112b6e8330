import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import (
    DEVICE,
    FIRST,
    LOUD,
    SGD,
    Gan,
    Layer,
    Task,
    assert_cured,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    is_finite,
)


class Manual(Task):
    def __init__(self, *args, window=1):
        super().__init__(*args)
        self.automatic_optimization, self.window = False, window

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        with torch.autocast(DEVICE, enabled=False):
            self.manual_backward(loss / self.window)
        if (batch_idx + 1) % self.window == 0:
            self.update()

    def update(self):
        self.optimizers().step()
        self.optimizers().zero_grad()


class Scheduled(Manual):
    def update(self):
        super().update()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        parts = [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.9, 0.5)]
        return [optimizer], [torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [2])]


class PastLightning(Manual):
    """Unscales, clips and steps by itself."""

    def update(self):
        optimizer, scaler = self.optimizers(use_pl_optimizer=False), self.trainer.precision_plugin.scaler
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


class Closure(Manual):
    def training_step(self, batch, batch_idx):
        self.toggle_optimizer(optimizer := self.optimizers())
        optimizer.zero_grad()
        optimizer.step(lambda: self.manual_backward(self.loss(batch)))
        self.untoggle_optimizer(optimizer)


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("loud", [[], [0], [4]])
def test_it_ends_where_automatic_optimization_does(loud, window):
    data, guards = batches(9, loud=loud), (PrecisionGuard(), PrecisionGuard())
    manual = fit(Manual(window=window), data, guards[0]).state
    automatic = fit(Task(), data, guards[1], accumulate_grad_batches=window).state
    for part in ("model", "optimizers", "scaler", "steps"):
        assert_identical(manual[part], automatic[part])
    assert guards[0].policy == guards[1].policy == (FIRST if loud else {})


@pytest.mark.parametrize("model", [Gan, Scheduled, PastLightning, Closure])
def test_a_healthy_run_is_untouched(model):
    assert_untouched(model, batches(), scale=2.0**19)


def test_a_skip_at_a_low_scale_is_examined_and_still_the_scalers():
    class Steep(Scheduled):
        def loss(self, batch):
            return 2**12 * super().loss(batch)

    assert assert_untouched(Steep, batches(), scale=2.0**8).trainer.precision_plugin.scaler.get_scale() < 2**6


@pytest.mark.parametrize("model", [Gan, Scheduled, PastLightning, Closure])
def test_a_fault_before_the_first_update_is_repeated_exactly(model):
    (incident,) = assert_cured(model, batches(loud=[LOUD]), FIRST).incidents
    assert "repeated and applied" in incident.message


def layered(function):
    return lambda: nn.Sequential(nn.Linear(8, 16), Layer(function), nn.Linear(16, 1))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: ((x * (x > 0)) ** 2 + 1e-9).sqrt() + x, "backward_overflow"),
        (lambda x: x.masked_fill(x < -0.5, -1e9).softmax(-1), "cast_error"),
    ],
)
def test_other_faults_are_repeated_exactly(function, kind):
    guard = assert_cured(lambda: Closure(layered(function), SGD), batches(), {"net.1": "fp32"}, at=0)
    assert [incident.kind for incident in guard.incidents] == [kind]


def test_a_fault_after_an_update_is_diagnosed_at_once():
    class TwoHalves(Gan):
        def training_step(self, batch, batch_idx):
            losses = (lambda: self.critic(batch[1]).square().mean(), lambda: F.mse_loss(self.net(batch[0]), batch[1]))
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    guard = PrecisionGuard()
    run = fit(TwoHalves(), batches(loud=range(LOUD, 8)), guard)
    (incident,) = guard.incidents
    assert (incident.step, incident.module, incident.action) == (2 * LOUD, "net.0", "promoted")
    assert "holds from the next batch on" in incident.message
    assert is_finite(run.model)
    assert run.trainer.callback_metrics["precision/skipped_steps"] == 1


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_bad_data_is_named_at_once_and_changes_nothing(precision):
    guard, data = PrecisionGuard(), batches(4)
    data[3][0][0, 0] = math.nan
    run = fit(Gan(), data, guard, precision=precision)
    assert_identical(run.state["model"], fit(Gan(), data[:3], precision=precision).state["model"])
    assert [(i.kind, i.action, "batch[0]" in i.message) for i in guard.incidents] == [
        ("not_precision", "dropped", True)
    ]


def test_a_silent_fault_is_found():
    class Faint(Manual):
        def loss(self, batch):
            return 1e-14 * super().loss(batch)

    guard = PrecisionGuard()
    fit(Faint(lambda: nn.Linear(8, 1), lambda p: torch.optim.Adam(p, eps=1e-30)), batches(), guard)
    assert ([incident.kind for incident in guard.incidents], guard.policy) == (["underflow"], {"net": "fp32"})
