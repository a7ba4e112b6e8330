"""Faults that no sign announces, found with the default schedule. The line to be blamed ends in `# fault`."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import DEVICE, SGD, Task, around, assert_identical, assert_untouched, batches, fit, line_of, scalars


def test_the_logged_error_equals_one_worked_out_here():
    def gradient(enabled):
        net = around(torch.tanh).net
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = F.mse_loss(net(data[0][0]), data[0][1])
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(net.parameters()))])

    data = batches(45)
    run = fit(
        around(torch.tanh), data, PrecisionGuard(every_n_steps=2), precision="bf16-mixed", logger=TensorBoardLogger(".")
    )
    logged = scalars(run.trainer)["precision/gradient_error"]
    assert logged[0] == pytest.approx(
        float((gradient(True) - gradient(False)).norm() / gradient(False).norm()), rel=1e-4
    )
    assert (list(logged), run.model.calls) == ([0, 4, 16, 20, 40, 44], 45)


def test_a_gradient_of_which_only_a_part_is_compared_counts_in_full():
    class Uneven(Task):
        def loss(self, batch):
            large, small = self.net
            return large.sum() / 2**10 + small.bfloat16().sum() * (1 + 2**-8)  # bf16 rounds that to 1.

    model = Uneven(lambda: nn.ParameterList([torch.zeros(2**20), torch.zeros(1)]))  # Both gradients have a norm of 1.
    logged = fit(model, batches(1), PrecisionGuard(), precision="bf16-mixed").trainer.callback_metrics
    assert logged["precision/gradient_error"].item() == pytest.approx(2**-8 / math.hypot(1, 1 + 2**-8), rel=1e-4)


def running_sum(x):
    total = torch.zeros_like(x)
    for _ in range(1000):
        total += x.tanh() / 1000  # fault
    return 3 * total


def phase(x):
    angle = (torch.arange(16.0, device=x.device) * 37 + 900).to(x.dtype)  # fault
    return x * angle.float().sin()


def decay(x):
    kept = torch.full_like(x, 1) - torch.linspace(1e-4, 1e-3, 16).to(x)  # fault
    return x * kept.float().log().mul(2000).exp()


def difference(x):
    shifted = x + 100  # fault
    return shifted - 100


@pytest.mark.parametrize(("function", "op"), [(running_sum, "add"), (phase, "to"), (decay, "sub"), (difference, "add")])
def test_rounding_is_found_on_the_first_steps_and_cured(function, op):
    guard = PrecisionGuard()
    fit(around(function), batches(3), guard, precision="bf16-mixed")
    (incident,) = guard.incidents
    assert (incident.kind, incident.module, guard.policy) == ("silent_error", "net.1", {"net.1": "fp32"})
    assert (incident.op.removeprefix("i"), line_of(incident).endswith("# fault")) == (op, True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        return (self.inner(x) + 150) - 150  # fault


def test_rounding_in_a_module_with_children_promotes_only_its_own_code():
    guard = PrecisionGuard()
    fit(Task(lambda: nn.Sequential(Block(), nn.Linear(8, 1)), SGD), batches(3), guard, precision="bf16-mixed")
    assert (guard.policy, line_of(guard.incidents[0]).endswith("# fault")) == ({"net.0": "own-fp32"}, True)


def test_a_loss_that_is_zero_by_construction_is_no_fault():
    class Centred(Task):
        def loss(self, batch):
            score = self.net(batch[0]).float()
            with torch.no_grad(), torch.autocast(DEVICE, enabled=False):
                old = self.net(batch[0])
            return -((score - old).exp() * (batch[1] - batch[1].mean())).mean()

    assert_untouched(lambda: Centred(lambda: nn.Linear(8, 1)), batches(60), precision="bf16-mixed")


def test_a_step_that_reads_state_beyond_a_rollback_is_judged_all_the_same():
    hidden = iter(range(10**6))

    class Unsteady(Task):
        def loss(self, batch):
            return super().loss(batch) * (1 + next(hidden))

    guard = PrecisionGuard()
    fit(Unsteady(lambda: around(difference).net, SGD), batches(4), guard, precision="bf16-mixed")
    assert guard.policy == {"net.1": "fp32"}


class Clipping(Task):
    def __init__(self, clip):
        super().__init__(optimizer=SGD)
        self.automatic_optimization, self.clip = False, clip

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip(self)
        self.optimizers().step()


def by_lightning(task):
    task.clip_gradients(task.optimizers(), 1.0, "norm")


def by_value(task):
    nn.utils.clip_grad_value_(task.parameters(), 0.5)


@pytest.mark.parametrize(("clip", "scale"), [(by_lightning, 2.0**18), (by_value, 2.0**12)])
def test_gradients_that_are_clipped_while_scaled_are_reported(clip, scale):
    guard = PrecisionGuard()
    run = fit(Clipping(clip), batches(), guard, scale=scale)
    assert_identical(run.state, fit(Clipping(clip), batches(), scale=scale).state)
    (incident,) = guard.incidents
    assert (incident.kind, incident.action, "on_before_optimizer_step" in incident.message) == (
        "underflow",
        "warned",
        True,
    )


def test_a_clip_in_a_backward_hook_is_reported_too():
    class Early(Task):
        on_after_backward = by_value

    guard = PrecisionGuard()
    fit(Early(), batches(2), guard, scale=1024.0)
    assert ["still carry the loss scale" in incident.message for incident in guard.incidents] == [True]


def test_clips_that_mind_the_scale_are_no_fault():
    class InTheHook(Clipping):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 0.01)

    def scaled(task):
        nn.utils.clip_grad_norm_(task.parameters(), 0.1 * task.trainer.precision_plugin.scaler.get_scale())

    for model in (partial(InTheHook, lambda _: None), partial(Clipping, scaled)):
        assert_untouched(model, batches(), scale=2.0**14)
