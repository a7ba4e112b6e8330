"""Optimizers that compute in 16 bits by themselves."""

from functools import partial

import pytest
import torch
from torch import nn

from precision_guard import NumericalError, PrecisionGuard
from tests.training import Gan, Task, assert_identical, assert_untouched, batches, fit, is_finite, line_of

BF16 = {"precision": "bf16-mixed"}
CURE = {"": "fp32-optimizer"}


class Normalizing(torch.optim.Optimizer):
    """It changes its gradients and its state before it comes to the sum that may overflow."""

    def __init__(self, weights, dtype=torch.float16, wide_from=None):
        super().__init__(weights, {"lr": 1e-2, "count": 0})
        self.dtype, self.wide_from = dtype, wide_from

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        (group,) = self.param_groups
        dtype = torch.float32 if group["count"] >= (self.wide_from or 1e9) else self.dtype
        group["count"] += 1
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            x = weight.grad.lerp_(momentum.lerp_(weight.grad, 0.5), 0.5).add(torch.rand(()) * 1e-3).to(dtype)
            weight.mul_(0.999).sub_((x / x.square().sum().sqrt()).float(), alpha=group["lr"])
        return loss


def task(**options):
    return Task(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), partial(Normalizing, **options))


def loud_at(step, factor):
    return [(x, y * (factor if index == step else 1)) for index, (x, y) in enumerate(batches(8))]


@pytest.mark.parametrize("factor", [3e3, 1e7], ids=["a zero update", "NaN"])
@pytest.mark.parametrize("arguments", [BF16, {"precision": "32-true", "gradient_clip_val": 1e9}], ids=["bf16", "fp32"])
def test_an_overflow_between_samples_is_cured_with_nothing_lost(factor, arguments):
    cured = fit(task(), loud_at(5, factor), guard := PrecisionGuard(), **arguments)
    assert_identical(cured.state, fit(task(wide_from=5), loud_at(5, factor), **arguments).state)
    (incident,) = guard.incidents
    assert (guard.policy, incident.step, "The update was repeated" in incident.message) == (CURE, 5, True)
    assert any(text in line_of(incident) for text in ("square()", ".to(dtype)"))


def test_under_a_scaler_the_gradients_are_unscaled_once():
    data = [(x * (1e-3 if index else 1), y) for index, (x, y) in enumerate(loud_at(5, 3e3))]
    cured = fit(task(), data, guard := PrecisionGuard(), scale=2.0)
    assert guard.policy == CURE
    assert_identical(cured.state, fit(task(wide_from=5), data, scale=2.0).state)


def test_manual_optimization():
    class Manual(Gan):
        def configure_optimizers(self):
            return Normalizing(self.critic.parameters()), Normalizing(self.net.parameters())

        def manual_backward(self, loss):
            super().manual_backward(loss * (1e8 if self.global_step == 4 else 1))

    model = fit(Manual(), batches(4), guard := PrecisionGuard(), **BF16).model
    assert (guard.policy, is_finite(model)) == (CURE, True)


def test_the_cure_can_be_given_and_the_other_reactions_hold():
    given = fit(task(), loud_at(5, 1e7), guard := PrecisionGuard(policy=CURE), **BF16)
    assert (guard.incidents, is_finite(given.model)) == ([], True)
    skipped = fit(task(), loud_at(7, 1e7), guard := PrecisionGuard(on_overflow="skip"), **BF16)
    assert [incident.action for incident in guard.incidents] == ["dropped"]
    assert_identical(skipped.state["model"], fit(task(), loud_at(7, 1e7)[:7], **BF16).state["model"])
    with pytest.raises(NumericalError, match=r"Normalizing\.step"):
        fit(model := task(), loud_at(5, 1e7), PrecisionGuard(on_overflow="raise"), **BF16)
    assert is_finite(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_healthy_one_is_untouched(dtype, console):
    assert_untouched(partial(task, dtype=dtype), batches(4), **BF16)
    assert console() == []


def test_one_in_bf16_is_watched_only_in_its_first_update():
    watched = []

    class Noting(Normalizing):
        def step(self, closure):
            watched.append("step" in vars(self))
            return super().step(closure)

    fit(Task(optimizer=partial(Noting, dtype=torch.bfloat16)), batches(4), PrecisionGuard(), **BF16)
    assert watched == [True, False, False, False]


class TrackingMinimum(torch.optim.Optimizer):
    """SGD that also keeps the smallest magnitude of each gradient element, from its third update on."""

    def __init__(self, weights, create_state):
        super().__init__(weights, {"lr": 1e-2, "eps": 1e-8})
        self.create_state, self.update_count = create_state, 0

    def step(self, closure):
        loss = closure()
        self.update_count += 1
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["minimum"] = state["minimum"].clone() if state else self.create_state(weight)
            if self.update_count > 2:
                torch.minimum(state["minimum"], weight.grad.abs().half(), out=state["minimum"])
            weight.data.sub_(weight.grad, alpha=1e-2)
        return loss


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-true"])
@pytest.mark.parametrize(
    "create_state",
    [
        lambda weight: torch.full_like(weight, torch.inf, dtype=torch.float16),
        lambda weight: torch.empty_like(weight, dtype=torch.float16).fill_(torch.inf),
        lambda weight: torch.full(weight.shape, torch.inf, dtype=torch.float32).half(),
    ],
    ids=["full", "fill", "cast"],
)
def test_state_that_starts_at_infinity_is_no_fault(create_state, precision):
    optimizer = partial(TrackingMinimum, create_state=create_state)
    assert_untouched(lambda: Task(lambda: torch.nn.Linear(8, 1), optimizer), batches(5), precision=precision)
