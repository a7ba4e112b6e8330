import math
import re

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import PrecisionGuard
from precision_guard._diagnosis.trends import Forecaster
from precision_guard._numerics.ranges import Range
from tests.training import SGD, Task, assert_identical, batches, fit, scalars


def forecasts(bits_at, steps, every, *, layers=1, noise=0.0, narrow=True, seed=0):
    """By step, for layers whose headroom is `bits_at(step)`."""
    names, generator, found = list(map(str, range(layers))), np.random.default_rng(seed), {}
    forecaster = Forecaster(names, torch.float16)
    for step in range(0, steps, every):
        amax = 65504 / 2 ** (bits_at(step) + noise * generator.standard_normal(layers))
        forecaster.add(step, {name: Range(value, narrow=narrow) for name, value in zip(names, amax, strict=True)})
        if forecaster.current:
            found[step] = forecaster.current
    return found


@pytest.mark.parametrize("every", [1, 10, 100, 200])
@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_a_bit_in_100_steps_is_announced_100_to_700_steps_ahead(every, noise):
    step, forecast = min(forecasts(lambda step: 14 - step / 100, 1400, every, noise=noise).items())
    assert 100 <= 1400 - step <= 700
    assert forecast.steps_left == pytest.approx(1400 - step, rel=0.35)


@pytest.mark.parametrize("level", [4.5, 7, 12])
def test_a_fall_that_begins_late_is_announced(level):
    end = 5000 + int(100 * level)
    assert 100 <= end - min(forecasts(lambda step: level - max(0, step - 5000) / 100, end, 100)) <= 700


def test_a_slow_fall_shows_under_frequent_samples():
    assert 6000 - min(forecasts(lambda step: 6 - step / 1000, 6000, 1, noise=0.05)) >= 1000


@pytest.mark.parametrize("every", [1, 10, 100])
@pytest.mark.parametrize(
    "bits_at",
    [
        lambda step: 1.0,
        lambda step: 8.0 if step < 150 else 2.0,
        lambda step: 2 + 10 * math.exp(-step / 10),
        lambda step: 30 - step / 2000,
        lambda step: 1 + step / 100,
    ],
    ids=["level", "jump", "settling", "ample", "rising"],
)
def test_what_is_no_steady_fall_to_zero_has_no_forecast(bits_at, every):
    assert forecasts(bits_at, 200 * every, every, noise=0.02) == {}


@pytest.mark.parametrize("noise", [0.1, 0.3, 0.6])
def test_noise_in_many_low_layers_has_no_forecast(noise):
    assert forecasts(lambda step: 3.0, 50_000, 100, layers=100, noise=noise) == {}


def test_an_output_in_fp32_has_no_forecast():
    assert forecasts(lambda step: 14 - step / 100, 1400, 100, narrow=False) == {}


class Gain(nn.Linear):
    gain = 1.0

    def forward(self, x):
        y = super().forward(x)
        return y / y.detach().abs().max() * self.gain


class Growing(Task):
    """`net.0.0` loses a bit every 10 steps, until step 100."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Sequential(Gain(8, 16), nn.Dropout(0.1)), nn.LayerNorm(16)), SGD)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[0][0].gain = 65504 / 2 ** (12 - min(batch_idx, 100) / 10)

    def loss(self, batch):
        return self.net(batch[0])[:, :1].sub(batch[1]).square().mean()


def test_a_run_warns_once_of_the_layer_and_changes_nothing(console):
    guard, data = PrecisionGuard(every_n_steps=10), batches(160)
    run = fit(Growing(), data, guard, logger=TensorBoardLogger("."), scale=4096.0)
    (message,) = console()
    step, left = map(int, re.search(r"step (\d+): `net.0.0` will overflow fp16 in about (\d+) steps", message).groups())
    assert step + left == pytest.approx(120, abs=5)
    logged = scalars(run.trainer)["precision/steps_to_overflow"]
    assert (min(logged), logged[100]) == (step, pytest.approx(20, abs=3))
    assert max(logged) < 150
    assert run.trainer.callback_metrics["precision/steps_to_overflow"] == math.inf
    assert (guard.incidents, guard.policy) == ([], {})
    assert_identical(run.state, fit(Growing(), data, scale=4096.0).state)
