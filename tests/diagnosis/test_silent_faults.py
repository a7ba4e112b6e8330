"""Faults behind a finite loss. The line to be blamed ends in `# fault`."""

import copy
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import DriftMonitor, NumericalError, OverflowFallback, PrecisionGuard
from tests.training import Layer, Task, around, assert_cured, assert_identical, batches, fit, is_finite, line_of

watchful = partial(PrecisionGuard, every_n_steps=1)


def blame(guard):
    incident = guard.incidents[0]
    assert line_of(incident).endswith("# fault"), incident
    return incident.kind, incident.module, incident.op


def variance(x):
    x = 400 * x
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred * centred).mean(-1, keepdim=True).sqrt()  # fault


def one_loud_row(x):
    x = x * x.new_tensor([3000.0] + [1.0] * 15)[:, None]
    return x * (x * x).mean(-1, keepdim=True).rsqrt().detach()  # fault


def clamped(x):
    return (x * 1e5).nan_to_num() / 1e5  # fault


def length(x):
    x = x.tanh() * 3e4
    return x / x.detach().abs().sum(-1, keepdim=True)  # fault


HIDDEN = [
    (variance, "16-mixed", "mul"),
    (one_loud_row, "16-mixed", "mul"),
    (clamped, "16-mixed", "mul"),
    (length, "16-true", "sum"),
]


@pytest.mark.parametrize(("function", "precision", "op"), HIDDEN, ids=[fault[0].__name__ for fault in HIDDEN])
@pytest.mark.parametrize("callback", [PrecisionGuard, OverflowFallback])
def test_a_hidden_overflow_is_cured_by_default(function, precision, op, callback):
    guard = callback()
    assert_cured(lambda: around(function), batches(3), {"net.1": "fp32"}, at=0, guard=guard, precision=precision)
    assert blame(guard) == ("silent_error", "net.1", op)


def test_a_hidden_overflow_in_the_step_itself():
    class Ratio(Task):
        def loss(self, batch):
            side = 300 + self.net(batch[0])
            return (1 - 1e4 / (side * side).detach() * side / 300).mean()  # fault

    guard = PrecisionGuard()
    fit(Ratio(), batches(2), guard)
    assert blame(guard) == ("silent_error", "", "mul")


def test_a_monitor_reports_a_hidden_overflow_and_leaves_it():
    monitor = DriftMonitor()
    assert_identical(fit(around(one_loud_row), batches(), monitor).state, fit(around(one_loud_row), batches()).state)
    assert [(i.kind, i.action) for i in monitor.incidents] == [("silent_error", "warned")]
    with pytest.raises(NumericalError, match="hidden fp16 overflow"):
        fit(around(one_loud_row), batches(), DriftMonitor(on_drift="raise"))


class Clock(nn.Module):
    def forward(self, delay, start):
        return start.to(delay) + delay  # fault


class Arrival(Task):
    def __init__(self):
        super().__init__(lambda: nn.Linear(8, 1), partial(torch.optim.SGD, lr=0.2))
        self.clock = Clock()

    def loss(self, batch):
        x, y = batch
        start = 128 + 2 * torch.arange(16)[:, None]
        return F.mse_loss(self.clock(self.net(x), start), start + 0.3 * y)


class ArrivalInTheStep(Arrival):
    def loss(self, batch):
        x, y = batch
        arrival = self.net(x) + 200  # fault
        return F.mse_loss(arrival, 200 + 0.3 * y)


class Positions(nn.Module):
    def forward(self, index, like):
        return index.to(like.dtype).sin()  # fault


class Wave(Task):
    def __init__(self):
        super().__init__(lambda: nn.ModuleList([nn.Linear(8, 1), nn.Linear(1, 1)]), partial(torch.optim.SGD, lr=0.2))
        self.positions = Positions()

    def loss(self, batch):
        index = (2000 + 300 * batch[1]).long()
        hidden = self.net[0](batch[0])
        return F.mse_loss(self.net[1](self.positions(index, hidden)) + hidden, index.sin())


class NearHundred(Task):
    def __init__(self):
        super().__init__(lambda: nn.Linear(8, 1), partial(torch.optim.SGD, lr=0.2))
        self.net.bias.data.fill_(100)

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), 100 + batch[1])  # fault


class Standardise(nn.Module):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / (((x * x).mean(-1, keepdim=True) - mean * mean).abs() + 1e-3).sqrt()  # fault


def test_a_layer_that_amplifies_rounding_is_blamed_and_not_the_one_before_it():
    guard, model = watchful(), Task(lambda: nn.Sequential(nn.Linear(8, 16), Standardise(), nn.Linear(16, 1)))
    model.net[0].bias.data += 20
    fit(model, batches(30), guard, precision="bf16-mixed")
    assert (blame(guard), guard.policy) == (("silent_error", "net.1", "mul"), {"net.1": "fp32"})


ROUNDING = [
    (Arrival, "clock", "add"),
    (ArrivalInTheStep, "", "add"),
    (Wave, "positions", "to"),
    (NearHundred, "net", "linear"),
]


@pytest.mark.parametrize(("model", "module", "op"), ROUNDING)
def test_rounding_that_ruins_the_task_is_cured_on_request(model, module, op):
    guard, data = watchful(), batches(40)
    cured, plain = fit(model(), data, guard, precision="bf16-mixed"), fit(model(), data, precision="bf16-mixed")
    assert blame(guard) == ("silent_error", module, op)
    assert guard.policy == {module: "fp32" if module else "own-fp32"}
    assert cured.trainer.callback_metrics["loss_step"] < plain.trainer.callback_metrics["loss_step"] / 10


def test_under_warn_rounding_is_reported_with_its_cure(console):
    guard, data = PrecisionGuard(every_n_steps=10, on_drift="warn"), batches(40)
    run = fit(Arrival(), data, guard, precision="bf16-mixed")
    assert_identical(run.state, fit(Arrival(), data, precision="bf16-mixed").state)
    assert (guard.policy, guard.incidents[0].action) == ({}, "warned")
    assert "PrecisionGuard(policy={'clock': 'fp32'})" in console()[0]
    with pytest.raises(NumericalError, match="clock"):
        fit(Arrival(), data, PrecisionGuard(every_n_steps=10, on_drift="raise"), precision="bf16-mixed")


def test_without_shadows_no_step_is_repeated():
    guard = watchful(shadow_layers=())
    assert (fit(Arrival(), batches(20), guard, precision="bf16-mixed").model.calls, guard.incidents) == (20, [])


class Nanometres(Task):
    def __init__(self, eps=1e-30):
        layers = lambda: nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 1))  # noqa: E731
        super().__init__(layers, partial(torch.optim.Adam, lr=1e-2, eps=eps))

    def loss(self, batch):
        return 1e-14 * F.mse_loss(self.net(batch[0]), batch[1])  # fault


class FaintBranch(Task):
    def __init__(self):
        super().__init__(lambda: nn.Linear(8, 1), partial(torch.optim.Adam, lr=1e-2, eps=1e-15))
        self.side = nn.Linear(8, 1)

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.net(x), y) + 1e-11 * F.mse_loss(self.side(x), y)  # fault


@pytest.mark.parametrize(
    ("model", "module", "cure"), [(Nanometres, "net.4", ["net.4", "net.2", "net.0"]), (FaintBranch, "side", ["side"])]
)
def test_vanishing_gradients_are_cured_on_request(model, module, cure):
    guard = watchful()
    cured, exact = fit(model(), batches(20), guard), fit(model(), batches(20), precision="32-true")
    assert blame(guard) == ("underflow", module, "linear")
    assert set(cure) <= set(guard.policy)
    torch.testing.assert_close(cured.state["model"], exact.state["model"], rtol=0, atol=0.02)


def test_gradients_that_fp32_would_not_act_on_either_are_no_fault():
    guard = watchful()
    fit(Nanometres(eps=1e-8), batches(), guard)
    assert guard.incidents == []


class Gains(Task):
    def __init__(self, optimizer):
        super().__init__(lambda: nn.Sequential(nn.GroupNorm(1, 8), nn.Linear(8, 1)), optimizer)
        self.net[1].weight.data *= 0.01

    def configure_optimizers(self):  # fault
        return self.optimizer(self.parameters())


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_updates_that_round_away_are_reported_once(kind, precision):
    guard = PrecisionGuard(every_n_steps=5, on_drift="warn")
    model = partial(Gains, partial(torch.optim.Adam, lr=1e-4, eps=1e-3, **kind))
    run = fit(model(), batches(15), guard, precision=precision)
    assert_identical(run.state, fit(model(), batches(15), precision=precision).state)
    assert blame(guard) == ("lost_updates", "net.0", "Adam.step")
    assert len(guard.incidents) == 1
    assert "100% of that is lost" in guard.incidents[0].message
    assert "bf16-mixed" in guard.incidents[0].message


def in_place(average, weight):
    average.mul_(0.999).add_(weight, alpha=0.001)  # fault


def through_data(average, weight):
    average.data = 0.999 * average.data + 0.001 * weight.data  # fault


def copied(average, weight):
    average.copy_(0.999 * average.float() + 0.001 * weight.float())  # fault


def all_at_once(average, weight):
    torch._foreach_lerp_([average], [weight], 0.001)  # fault


@pytest.mark.parametrize("update", [in_place, through_data, copied, all_at_once])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_zero_grad"])
def test_an_average_that_cannot_move(update, hook):
    class Averaged(Task):
        def __init__(self):
            super().__init__(lambda: nn.Linear(8, 1, bias=False), partial(torch.optim.SGD, lr=0.1))
            self.slow = copy.deepcopy(self.net).requires_grad_(False)
            self.slow.weight.fill_(0.75)

    setattr(Averaged, hook, torch.no_grad()(lambda self, *_: update(self.slow.weight, self.net.weight)))
    guard = PrecisionGuard()
    fit(Averaged(), batches(), guard, precision="bf16-true")
    assert blame(guard)[:2] == ("lost_updates", "slow")


def test_an_average_that_a_callback_keeps():
    class Average(pl.Callback):
        def on_fit_start(self, trainer, module):
            self.weights = [torch.full_like(module.net.weight, 0.75)]

        def on_train_batch_end(self, trainer, module, *_):
            in_place(self.weights[0], module.net.weight.detach())

    guard = PrecisionGuard()
    fit(
        Task(lambda: nn.Linear(8, 1), partial(torch.optim.SGD, lr=0.1)),
        batches(),
        guard,
        Average(),
        precision="bf16-true",
    )
    assert blame(guard) == ("lost_updates", None, "mul")


class MasterWeights(torch.optim.SGD):
    def apply(self, weight, state):
        master = state.setdefault("master", weight.float()) if "master" not in state else state["master"]
        weight.copy_(master.add_(weight.grad.sign(), alpha=-1e-4))

    def step(self, closure):
        closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                self.apply(weight, self.state[weight])


class Kahan(MasterWeights):
    def apply(self, weight, state):
        rest = state.setdefault("rest", torch.zeros_like(weight)).add_(weight.grad.sign(), alpha=-1e-4)
        before = weight.clone()
        rest.add_(before.sub_(weight.add_(rest)))


@pytest.mark.parametrize("optimizer", [MasterWeights, Kahan])
def test_an_optimizer_that_keeps_the_remainder_loses_nothing(optimizer):
    guard = PrecisionGuard(every_n_steps=1)
    fit(Gains(optimizer), batches(12), guard, precision="bf16-true")
    assert guard.incidents == []


def test_a_warm_up_to_a_rate_that_lands_is_no_fault():
    class Warming(Task):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 1e-6, total_iters=10000), "interval": "step"}
            ]

    guard = PrecisionGuard()
    fit(Warming(), batches(), guard, precision="bf16-true")
    assert guard.incidents == []


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("eps", [1e-8, 1e-7, 1e-6])
@pytest.mark.parametrize("precision", ["16-true", "32-true"])
def test_an_epsilon_too_small_for_fp16_is_reported_before_it_harms(optimizer, eps, precision):
    class Halved(Gains):
        def loss(self, batch):
            return 0.01 * super().loss([tensor.half() for tensor in batch])

    guard, model = PrecisionGuard(on_overflow="skip"), Halved(partial(optimizer, lr=1e-2, eps=eps)).half()
    before = copy.deepcopy(model.state_dict())
    fit(model, batches(1), guard, precision=precision)
    assert blame(guard) == ("underflow", None, f"{optimizer.__name__}.step")
    assert_identical(model.state_dict(), before)
    assert is_finite(model)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_the_part_of_a_batch_that_its_cast_damages_is_named_and_read_uncast(precision):
    class Seasonal(Task):
        def loss(self, batch):
            phase = batch["day"].float().sin().to(batch["x"].dtype)
            return F.mse_loss(self.net(torch.cat([batch["x"], phase], -1)), batch["y"])

    data = [
        {"x": x[:, 1:], "day": (day := 9000 + 300 * y), "y": day.sin() + 0.1 * x[:, 1:2].square()}
        for x, y in batches(30, shape=(64, 8))
    ]
    guard = watchful()
    run = fit(Seasonal(lambda: nn.Linear(8, 1), partial(torch.optim.SGD, lr=0.3)), data, guard, precision=precision)
    incident = next(incident for incident in guard.incidents if incident.kind == "silent_error")
    assert (incident.module, incident.action, guard.policy) == (None, "promoted", {"": "own-fp32+uncast-batch"})
    assert "damages batch['day']" in incident.message
    assert run.trainer.callback_metrics["loss_step"] < 0.05


def test_only_the_layer_that_reads_a_damaged_input_is_promoted_and_the_policy_holds_in_another_run():
    def model():
        return Task(lambda: nn.Sequential(Layer(torch.sin), nn.Linear(1, 1)), partial(torch.optim.SGD, lr=0.3))

    data = [(day := 9000 + 300 * y, day.sin()) for _, y in batches(30, shape=(64, 8))]
    assert fit(model(), data, precision="bf16-true").trainer.callback_metrics["loss_step"] > 0.3
    found = PrecisionGuard()
    for make in (lambda: found, lambda: PrecisionGuard(policy=found.policy)):
        run = fit(model(), data, guard := make(), precision="bf16-true")
        assert (guard.policy["net.0"], "" in guard.policy) == ("fp32+uncast-batch", False)
        assert run.trainer.callback_metrics["loss_step"] < 1e-3
    assert not [incident for incident in guard.incidents if incident.kind == "silent_error"]


def test_a_cast_that_ruins_the_loss_is_named_though_jitter_moves_the_gradient_as_far():
    def layers():
        return nn.Sequential(nn.Linear(1, 16), nn.BatchNorm1d(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

    data, guard = [(2020 + y, y.sin()) for _, y in batches(140, shape=(64, 1))], PrecisionGuard()
    fit(Task(layers, partial(torch.optim.AdamW, lr=3e-3)), data, guard, precision="bf16-true")
    assert any("damages batch[0]" in incident.message for incident in guard.incidents)


def test_the_cast_of_a_task_that_is_fitted_exactly_is_no_fault():
    guard, model = PrecisionGuard(every_n_steps=10), Task(lambda: nn.Linear(8, 1), partial(torch.optim.SGD, lr=0.2))
    run = fit(model, batches(140, shape=(64, 8)), guard, precision="bf16-true")
    assert run.trainer.callback_metrics["loss_step"] < 1e-4
    assert not any("damages" in incident.message for incident in guard.incidents)
