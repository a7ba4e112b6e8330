"""The dropout of cuDNN's RNNs, imitated on the CPU. `tests/cuda` has the real one."""

import pytest
import torch
from torch import nn

from precision_guard import NumericalError, PrecisionGuard, reproduce
from tests.training import FIRST, LOUD, SGD, Layer, Task, assert_untouched, batches, fit, is_finite

HIDDEN = torch.Generator()


class Recurrent(nn.RNN):
    def forward(self, x):
        x = super().forward(x)[0]
        return x * (torch.rand(x.shape, generator=HIDDEN) > 0.5).to(x) if self.dropout else x


def model(dropout=0.3):
    HIDDEN.manual_seed(0)
    rnn = lambda: Recurrent(16, 16, num_layers=2, dropout=dropout)  # noqa: E731
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), rnn(), nn.Linear(16, 1)), SGD)


@pytest.fixture(autouse=True)
def _on_cudnn(monkeypatch):
    monkeypatch.setattr("precision_guard._rollback.state._runs_on_cudnn", lambda _: True)


def test_a_healthy_run_is_checked_without_an_extra_pass(console):
    run = assert_untouched(model, batches(4))
    assert run.model.calls == 4
    assert run.trainer.callback_metrics["precision/max_drift"] > 0
    assert ("precision/gradient_error" in run.trainer.callback_metrics, console()) == (True, [])


def test_an_overflow_is_cured_and_said_not_to_be_exact():
    guard = PrecisionGuard()
    assert is_finite(fit(model(), batches(loud=[LOUD]), guard).model)
    assert guard.policy == FIRST
    assert "not exact: the step changes a cuDNN dropout state" in guard.incidents[0].message


def finite(x):
    assert x.isfinite().all()
    return x


def test_an_assertion_behind_an_overflow_is_still_cured():
    guard, asserting = PrecisionGuard(), model()
    asserting.net.append(Layer(finite))
    fit(asserting, batches(loud=[LOUD]), guard)
    assert guard.policy == FIRST


def test_a_stop_still_saves_a_step_that_runs_again():
    with pytest.raises(NumericalError) as caught:
        fit(model(), batches(loud=[LOUD]), PrecisionGuard(on_overflow="raise"))
    assert reproduce(caught.value.incident.saved_step, model()).module == "net.0"
