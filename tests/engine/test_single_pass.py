import math

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from precision_guard import NumericalError, PrecisionGuard
from tests.training import (
    DEVICE,
    FIRST,
    LOUD,
    Gan,
    Task,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    is_finite,
    line_of,
)


class Fetching(Task):
    def training_step(self, dataloader_iter):
        self.calls += 1
        loss = self.loss([part.to(self.device) for part in next(dataloader_iter)[0]])
        self.log("loss", loss, on_epoch=True, on_step=False, batch_size=1)
        return loss


class Once(Task):
    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.log("loss", loss := self.loss(batch), on_epoch=True, on_step=False, batch_size=1)
        return loss


SETTINGS = [(Gan, False), (Fetching, True), (Once, False)]


@pytest.mark.parametrize(("model", "replay"), SETTINGS)
def test_a_healthy_run_is_untouched_and_measured(model, replay, console):
    run = assert_untouched(model, batches(), guard=PrecisionGuard(every_n_steps=1, replay=replay), scale=2.0**19)
    assert run.model.calls == 8
    assert 0 < run.trainer.callback_metrics["precision/max_drift"] < 0.01
    assert sum("steps cannot be repeated" in message for message in console()) == replay


@pytest.mark.parametrize(("model", "replay"), SETTINGS)
def test_a_fault_is_dropped_then_diagnosed_then_cured(model, replay):
    guard = PrecisionGuard(replay=replay)
    run = fit(model(), batches(loud=range(LOUD, 8)), guard)
    assert (guard.policy, run.model.calls) == ({"net.0": "fp32"}, 8)
    assert [(i.kind, i.module, i.op) for i in guard.incidents] == [("forward_overflow", "net.0", "linear")]
    assert is_finite(run.model)
    assert run.trainer.callback_metrics["loss"].isfinite()
    assert run.model.net[1].num_batches_tracked == 6
    assert run.trainer.callback_metrics["precision/skipped_steps"] == 2


@pytest.mark.parametrize(("model", "replay"), SETTINGS)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_bad_data_leaves_the_weights_as_they_were(model, replay, precision):
    guard, data = PrecisionGuard(replay=replay), batches(4)
    data[3][0][0, 0] = math.nan
    run = fit(model(), data, guard, precision=precision)
    assert_identical(run.state["model"], fit(model(), data[:3], precision=precision).state["model"])
    assert [(i.kind, i.action) for i in guard.incidents] == [("unknown", "dropped")]


def test_a_fault_that_does_not_recur_is_still_reported():
    guard = PrecisionGuard(replay=False)
    assert is_finite(fit(Task(), batches(12, loud=[LOUD]), guard).model)
    assert [(i.step, i.kind, i.module) for i in guard.incidents] == [(LOUD, "unknown", None)]
    with pytest.raises(NumericalError):
        fit(Task(), batches(5, loud=[LOUD]), PrecisionGuard(replay=False, on_overflow="raise"))


class Fill(nn.Module):
    def forward(self, x):
        return x.masked_fill(x < -0.5, -1e9).softmax(-1)


class Root(nn.Module):
    def forward(self, x):
        return ((x * (x > 0)) ** 2 + 1e-9).sqrt() + x


class Norm(nn.Module):
    def forward(self, x):
        return 500 * x * ((500 * x) * (500 * x)).mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize(
    ("layer", "kind", "text"),
    [(Fill, "cast_error", "-1e9"), (Root, "backward_overflow", "sqrt"), (Norm, "silent_error", "rsqrt")],
)
def test_other_kinds_are_cured_for_later_batches(layer, kind, text):
    guard = PrecisionGuard(replay=False)
    run = fit(Task(lambda: nn.Sequential(nn.Linear(8, 16), layer(), nn.Linear(16, 1))), batches(), guard)
    assert (guard.policy, run.model.calls) == ({"net.1": "fp32"}, 8)
    assert [incident.kind for incident in guard.incidents] == [kind]
    assert text in line_of(guard.incidents[0])


@pytest.mark.parametrize("name", ["FSDPStrategy", "XLAStrategy"])
def test_a_strategy_that_is_only_monitored_says_so_in_setup(name, console):
    """Both need an accelerator, so a strategy of the same name stands in."""
    said = []

    class Listening(Task):
        def on_fit_start(self):
            said.extend(console())

    guard, strategy = (
        PrecisionGuard(),
        type(name, (SingleDeviceStrategy,), {})(torch.device(DEVICE, 0) if DEVICE == "cuda" else DEVICE),
    )
    run = fit(Listening(), batches(loud=[LOUD]), guard, strategy=strategy)
    assert len(said) == 1
    assert "are off" in said[0]
    assert (guard.policy, run.model.calls) == ({}, 8)
    assert torch.isfinite(run.trainer.callback_metrics["precision/min_headroom"])


def only_monitored():
    return type("FSDPStrategy", (SingleDeviceStrategy,), {})(torch.device(DEVICE, 0) if DEVICE == "cuda" else DEVICE)


def test_a_policy_that_would_not_be_in_force_is_refused_before_training():
    with pytest.raises(ValueError, match=r"`policy` cannot be applied, since FSDP1.*promote\(model, policy\)"):
        fit(model := Task(), batches(), PrecisionGuard(policy=FIRST), strategy=only_monitored())
    assert model.calls == 0


def test_a_resumed_policy_that_is_not_in_force_is_not_reported(console):
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard()).trainer.save_checkpoint("last.ckpt")
    said, guard = len(console()), PrecisionGuard()
    fit(Task(), batches(), guard, strategy=only_monitored(), ckpt_path="last.ckpt", max_epochs=2)
    assert (guard.policy, ["is dropped" in text for text in console()[said:] if "net.0" in text]) == ({}, [True])
