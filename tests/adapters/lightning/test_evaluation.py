import math

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from precision_guard import NumericalError, PrecisionGuard, apply_policy
from tests.training import FIRST, Evaluated, assert_identical, assert_untouched, batches, loader, make_trainer


def normed():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))


class WithMetric(Evaluated):
    def __init__(self):
        super().__init__(normed)
        self.error = torchmetrics.MeanSquaredError()

    def validation_step(self, batch, batch_idx):
        self.error.update(self.net(batch[0]).float(), batch[1])
        self.log("error", self.error)


def evaluate(stage, model, data, *callbacks, **arguments):
    quiet = {} if stage == "predict" else {"verbose": False}
    return getattr(make_trainer(*callbacks, **arguments), stage)(model, loader(data), **quiet)


@pytest.mark.parametrize("inference_mode", [True, False])
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_what_a_step_logs_or_returns_is_cured(stage, inference_mode):
    guard, data, model = PrecisionGuard(), batches(3, loud=[0]), Evaluated(normed)
    found = evaluate(stage, model, data, guard, inference_mode=inference_mode)
    with apply_policy(model, FIRST):
        assert_identical(found, evaluate(stage, model, data, inference_mode=inference_mode))
    assert [(i.kind, i.module, i.op, i.action) for i in guard.incidents] == [
        ("forward_overflow", "net.0", "linear", "promoted")
    ]


def test_a_metric_counts_a_cured_batch_once():
    guard, data = PrecisionGuard(), batches(3, loud=[0, 2])
    assert evaluate("validate", WithMetric(), data, guard) == evaluate(
        "validate", WithMetric(), data, PrecisionGuard(policy=FIRST)
    )
    assert guard.policy == FIRST


def test_validation_inside_a_healthy_fit_is_untouched():
    assert_untouched(WithMetric, batches(), validation=batches(3), val_check_interval=3)


def test_bad_data_is_reported_and_not_hidden_from_the_mean():
    guard, data = PrecisionGuard(), batches(4)
    data[1][0][0, 0] = math.nan
    assert math.isnan(evaluate("validate", Evaluated(), data, guard)[0]["val_loss"])
    assert [(i.kind, i.action) for i in guard.incidents] == [("not_precision", "warned")]


def test_a_mask_in_a_prediction_is_no_fault():
    class Masking(Evaluated):
        def predict_step(self, batch, batch_idx):
            self.calls += 1
            return self.net(batch[0]).masked_fill(batch[1] > 0, -math.inf)

    guard, model = PrecisionGuard(), Masking()
    evaluate("predict", model, batches(3), guard)
    assert (guard.incidents, model.calls) == ([], 3)


def test_a_value_that_is_always_nan_is_reported_a_few_times_and_runs_once():
    class Undefined(Evaluated):
        def predict_step(self, batch, batch_idx):
            self.calls += 1
            return batch[0][:0].mean()

    evaluate("predict", model := Undefined(), batches(100), guard := PrecisionGuard())
    assert (model.calls, 0 < len(guard.incidents) < 10) == (100, True)


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("placeholder", [lambda: math.nan, lambda: np.float32("nan"), lambda: torch.tensor(math.nan)])
@pytest.mark.parametrize("replay", [True, False])
def test_a_literal_nan_is_a_placeholder(placeholder, logs, replay, console):
    class Idle(Evaluated):
        def validation_step(self, batch, batch_idx):
            self.calls += 1
            return self.log("val_loss", placeholder(), batch_size=1) if logs else placeholder()

    guard = PrecisionGuard(on_overflow="raise", replay=replay)
    evaluate("validate", model := Idle(), batches(40), guard, precision="bf16-mixed")
    assert (model.calls, guard.incidents, console()) == (40, [], [])


def test_a_cast_error_is_cured():
    class Filling(Evaluated):
        def predict_step(self, batch, batch_idx):
            return self.net(batch[0]).masked_fill(batch[1] > 0, -1e9)

    guard = PrecisionGuard(fallback="fp32")
    assert [output.min() for output in evaluate("predict", Filling(), batches(2), guard)] == [-1e9, -1e9]
    assert [incident.kind for incident in guard.incidents] == ["cast_error"]


def test_raise_and_skip():
    data = batches(3, loud=[1])
    with pytest.raises(NumericalError, match=r"net\.0"):
        evaluate("test", Evaluated(normed), data, PrecisionGuard(on_overflow="raise"))
    skipped = evaluate("test", Evaluated(normed), data, PrecisionGuard(on_overflow="skip"))
    assert skipped == evaluate("test", Evaluated(normed), data[::2])


def test_without_replay_a_cure_holds_from_the_next_batch():
    guard = PrecisionGuard(replay=False)
    outputs = evaluate("predict", Evaluated(normed), batches(4, loud=range(4)), guard)
    assert [bool(output.isfinite().all()) for output in outputs] == [False, True, True, True]
    assert guard.policy == FIRST


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.tolist, lambda t: {"mean": t.mean().item()}])
def test_results_that_are_no_tensors_are_cured_too(convert):
    class Converting(Evaluated):
        def predict_step(self, batch, batch_idx):
            return convert(self.net(batch[0]).cpu())

    guard = PrecisionGuard()
    evaluate("predict", Converting(normed), batches(3, loud=[2]), guard)
    assert guard.policy == FIRST
    assert "predict batch 2" in guard.incidents[0].message


def test_a_step_that_rejects_a_promoted_type_runs_in_fp32(console):
    class Converting(Evaluated):
        def predict_step(self, batch, batch_idx):
            return self.net(batch[0]).cpu().numpy()

    outputs = evaluate("predict", Converting(), batches(3), PrecisionGuard(policy={"": "bf16"}))
    assert [output.dtype for output in outputs] == ["float32"] * 3
    assert len(console()) == 1
