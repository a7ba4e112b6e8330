"""A model with a silent fault in its first layer, and a place for another kernel behind it."""

import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import SGD, Layer, Task, assert_cured, assert_untouched, batches

BF16 = {"precision": "bf16-mixed"}


def loses_digits(x):
    return x + 300 - 300


def task(first, second):
    layers = lambda: (nn.Linear(8, 16), Layer(first), nn.Linear(16, 16), Layer(second), nn.Linear(16, 1))  # noqa: E731
    return Task(lambda: nn.Sequential(*layers()), SGD)


def assert_compared_and_untouched(function, **arguments):
    run = assert_untouched(lambda: task(torch.tanh, function), batches(4), **BF16 | arguments)
    assert 0 < run.trainer.callback_metrics["precision/gradient_error"] < 0.05
    return run


def assert_cured_beside(function, *, at=2):
    guard = PrecisionGuard()
    return assert_cured(lambda: task(loses_digits, function), batches(6), {"net.1": "fp32"}, at=at, guard=guard, **BF16)
