import itertools
import warnings

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from precision_guard._model.optimizers import StepPatch, owners
from tests.training import Gan, assert_identical, batches, fit


def sgd():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_leave_nothing_in_whichever_order_they_are_removed(order):
    optimizer, calls = sgd(), []
    patches = [StepPatch(optimizer, lambda step, n=n: calls.append(n) or step()) for n in range(3)]
    for count, index in enumerate(order, 1):
        patches[index].remove()
        calls.clear()
        optimizer.step()
        assert calls == sorted(order[count:], reverse=True)
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_scheduler_keeps_its_wrapper(is_late):
    optimizer, calls = sgd(), []
    early = None if is_late else torch.optim.lr_scheduler.StepLR(optimizer, 1)
    patch = StepPatch(optimizer, lambda step: calls.append(1) or step())
    scheduler = early or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    patch.remove()
    optimizer.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert calls == [1]


def test_a_manual_step_may_make_a_scheduler():
    class Scheduling(Gan):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                torch.optim.lr_scheduler.ConstantLR(self.trainer.optimizers[1], 0.5)
            super().training_step(batch, batch_idx)

    assert_identical(fit(Scheduling(), batches(4), PrecisionGuard()).state, fit(Scheduling(), batches(4)).state)


def test_a_weight_belongs_to_the_innermost_optimizer_that_has_it():
    first, second, outer = sgd(), sgd(), sgd()
    outer.param_groups += first.param_groups + second.param_groups
    outer.parts, first.parent = {"first": first}, outer
    first.others = [second]
    assert list(owners(outer).values()) == [outer, first, second]
