"""Gradients that are accumulated over hundreds of micro-batches."""

from functools import partial

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.cures.updates.optimizers import ALL
from tests.training import DEVICE, Task, assert_identical, batches, fit


def total_of(count, guard, dtype=torch.bfloat16, hook=None, device=DEVICE):
    """The gradient that the optimizer gets, over the exact one."""
    weight = nn.Parameter(torch.zeros(64, dtype=dtype, device=device))
    optimizer, seen = torch.optim.SGD([weight], 1e-3), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.cpu().double()))
    if hook:
        weight.register_post_accumulate_grad_hook(hook)
    parts = (1 + torch.rand(count, 64, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    with guard.loop(nn.ParameterList([weight]), optimizer) as loop:
        for part in parts:
            loop.backward(lambda part: (weight * part).sum(), part)
        loop.step()
    return seen[0] / parts.cpu().double().sum(0)


def test_a_total_that_saturates_is_cured_within_its_window():
    assert total_of(1000, PrecisionGuard(on_drift="warn")).max() < 0.5
    guard = PrecisionGuard()
    assert (total_of(1000, guard) - 1).abs().max() < 0.02
    (incident,) = guard.incidents
    assert (incident.kind, incident.action, "saturate" in incident.message) == ("lost_updates", "promoted", True)


def test_under_warn_it_is_reported_once_with_advice():
    total_of(400, guard := PrecisionGuard(on_drift="warn"))
    assert [(i.action, "on_drift='fallback'" in i.message) for i in guard.incidents] == [("warned", True)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cured_total_is_right_to_its_last_digit_and_hooks_still_run(dtype):
    calls = []
    ratio = total_of(600, PrecisionGuard(policy=ALL), dtype, hook=lambda weight: calls.append(1))
    assert ((ratio - 1).abs().max() < torch.finfo(dtype).eps, len(calls)) == (True, 600)


def test_without_room_a_total_is_right_on_average():
    guard = PrecisionGuard()
    guard.load_state_dict({"version": 2, "policy": ALL, "rounds_stochastically": True})
    assert total_of(1000, guard).mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("count", "dtype"), [(130, torch.bfloat16), (600, torch.float16)])
def test_a_window_that_its_type_can_hold_is_left_alone(count, dtype):
    total_of(count, guard := PrecisionGuard(), dtype)
    assert guard.incidents == []


def test_a_micro_batch_that_is_repeated_keeps_the_digits_of_the_total():
    class Stumbling(Task):
        def training_step(self, batch, batch_idx):
            if batch_idx == self.long_batch and not self.guard.replaying:
                raise torch.OutOfMemoryError("this batch is longer")
            return super().training_step(batch, batch_idx)

    def run(long_batch):
        model = Stumbling(optimizer=partial(torch.optim.SGD, lr=0.1))
        model.long_batch, model.guard = long_batch, PrecisionGuard(policy=ALL, shadow_layers=())
        return fit(model, batches(80), model.guard, precision="bf16-true", accumulate_grad_batches=80)

    repeated = run(75)
    assert_identical(repeated.state, run(None).state)
    assert not any(vars(weight.grad) for weight in repeated.model.parameters())
