"""Remainders are saved and loaded with an optimizer's state, and code that walks that state never meets them."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import optim

from precision_guard import PrecisionGuard
from tests.cures.updates.optimizers import ALL, cure, error_of, exact_values, train, weights
from tests.cures.updates.test_weights import Hook, Tuned
from tests.training import assert_identical, batches, fit

ADAMW = partial(optim.AdamW, lr=2e-5)


def own_keys(optimizer):
    return {key for state in optimizer.state.values() for key in state}


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_code_may_log_and_mask_the_state_during_a_fit_after_it_and_once_it_is_resumed(precision):
    def walk(trainer, _):
        for weight, state in trainer.optimizers[0].state.items():
            assert all(value.norm() >= 0 for value in state.values())
            for value in filter(torch.Tensor.dim, state.values()):
                value.mul_(weight != 0)
        keys.update(own_keys(trainer.optimizers[0]))

    keys, run = set(), partial(fit, precision=precision)
    first = run(Tuned(), batches(4), PrecisionGuard(policy=ALL), Hook(None, walk))
    walk(first.trainer, None)
    first.trainer.save_checkpoint("last.ckpt")
    assert "precision_guard.weight.remainder" in torch.load("last.ckpt")["optimizer_states"][0]["state"][0]
    run(Tuned(), batches(4), PrecisionGuard(), Hook(None, walk), ckpt_path="last.ckpt", max_epochs=2)
    assert keys == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("make", [ADAMW, partial(optim.SGD, lr=1e-5)], ids=["AdamW", "no state"])
def test_a_state_that_is_loaded_in_mid_run_brings_its_remainders(make):
    model = weights(torch.bfloat16)
    optimizer = make(model)
    with cure().loop(model, optimizer):
        train(model, optimizer, steps=range(4))
        saved, keys = copy.deepcopy((model.state_dict(), optimizer.state_dict())), own_keys(optimizer)
        train(model, optimizer, steps=range(4, 8))
        first = exact_values(model, optimizer)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        assert own_keys(optimizer) == keys
        train(model, optimizer, steps=range(4, 8))
    assert torch.equal(exact_values(model, optimizer), first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_state_that_is_cleared_starts_anew_and_the_weights_keep_their_digits(dtype):
    class Restarting(optim.AdamW):
        def zero_grad(self, set_to_none=True):
            super().zero_grad(set_to_none)
            if all(state["step"] == 4 for state in self.state.values()):
                self.state.clear()

    make = partial(Restarting, lr=2e-5)
    assert error_of(make, cure(), dtype, steps=range(10), scale=2**-13) < 0.015
    model = weights(dtype)
    train(model, optimizer := make(model), cure(), range(4))
    assert optimizer.state_dict()["state"] == {}  # Without the guard, Adam would not set up a state that has an entry.


def test_a_wrapper_that_shares_the_state_saves_them_too():
    class Sharing(optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner, self.state = inner, inner.state

        def step(self):
            self.inner.step()

    model = weights(torch.bfloat16)
    train(model, optimizer := Sharing(ADAMW(model)), cure())
    assert "precision_guard.weight.remainder" in optimizer.state_dict()["state"][0]
    assert_identical(optimizer.state_dict()["state"], optimizer.inner.state_dict()["state"])


def test_lightnings_wrapper_saves_them_too():
    fitted = fit(Tuned(), batches(2), PrecisionGuard(policy=ALL), precision="bf16-true")
    assert "precision_guard.weight.remainder" in fitted.model.optimizers().state_dict()["state"][0]


def test_they_are_freed_with_their_optimizer():
    model = weights(torch.bfloat16)
    train(model, optimizer := ADAMW(model), cure())
    entry = weakref.ref(optimizer.state_dict()["state"][0]["precision_guard.weight.remainder"])
    assert entry() is not None
    del optimizer
    gc.collect()
    assert entry() is None
