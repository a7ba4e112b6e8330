"""The ways out of a step whose cure fails on the real pass."""

from functools import partial

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import LOUD, SGD, Layer, Task, assert_identical, batches, fit


class Picky(Task):
    """A hook that no trial runs refuses whatever is promoted."""

    def __init__(self, function):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 16), Layer(self.noted), nn.Linear(16, 1)), SGD)
        self.function = function

    def noted(self, x):
        self.dtype_seen = x.dtype
        return self.function(x)

    def on_after_backward(self):
        assert self.dtype_seen is not torch.float32


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_finite_step_is_run_again_as_it_was(accumulate):
    model, guard = partial(Picky, lambda x: (x + 1000) - 1000), PrecisionGuard()
    arguments = {"precision": "bf16-mixed", "accumulate_grad_batches": accumulate}
    assert_identical(fit(model(), batches(), guard, **arguments).state, fit(model(), batches(), **arguments).state)
    assert ({(i.kind, i.action) for i in guard.incidents}, guard.policy) == ({("silent_error", "warned")}, {})


def test_a_step_that_is_not_finite_is_dropped():
    model, guard = partial(Picky, lambda x: (x * 100).sin()), PrecisionGuard()
    data = batches(LOUD + 1)
    data[LOUD][0].mul_(3000)
    assert_identical(fit(model(), data, guard).state["model"], fit(model(), data[:LOUD]).state["model"])
    assert ([(i.kind, i.action) for i in guard.incidents], guard.policy) == ([("forward_overflow", "dropped")], {})
