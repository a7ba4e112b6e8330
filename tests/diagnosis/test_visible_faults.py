"""Faults that show as a NaN or an exception. The line to be blamed ends in `# fault`."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import NumericalError, PrecisionGuard
from tests.training import LOUD, SGD, Layer, Task, around, batches, fit, is_finite, line_of


def attention(x):
    scores = (200 * x) @ (200 * x).T  # fault
    return (scores / 4e4).softmax(-1) @ x


def residual(x):
    big = x + 40000
    total = big + big  # fault
    return total / 80000


def softmax_by_hand(x):
    weights = (8 * x).exp()  # fault
    return weights / weights.sum(-1, keepdim=True)


def lost_epsilon(x):
    silent = x * (torch.arange(16, device=x.device) > 0)
    return (silent.abs() + 1e-9).log() / 20  # fault


def masked_row(x):
    mask = torch.zeros(16, 16, device=x.device)
    mask[0] = -1e9
    return (x + mask.to(x.dtype)).softmax(-1)  # fault


def own_cast(x):
    return (1e5 * x.float()).half().float() / 1e5  # fault


def fill(x):
    return x.masked_fill(x < 0, -1e20).softmax(-1)  # fault


def full(x):
    return torch.maximum(x, torch.full_like(x, -1e6))  # fault


def distance(x):
    return ((x - x[:1]).square().sum(-1, keepdim=True).to(x.dtype) + 1e-12).sqrt() + x  # fault


def unused_branch(x):
    grown = (10 * x).exp()  # fault
    return torch.where(x > 0.5, x, grown.log1p() / 10)


FAULTS = [
    (attention, "16-mixed", "forward_overflow", "matmul"),
    (residual, "16-mixed", "forward_overflow", "add"),
    (softmax_by_hand, "16-true", "forward_overflow", "exp"),
    (lost_epsilon, "16-true", "forward_overflow", "log"),
    (masked_row, "16-mixed", "forward_overflow", "to"),
    (own_cast, "32-true", "forward_overflow", "half"),
    (fill, "16-mixed", "cast_error", "masked_fill"),
    (full, "16-true", "cast_error", "full_like"),
    (distance, "16-mixed", "backward_overflow", "sqrt"),
    (unused_branch, "16-true", "backward_overflow", "exp"),
]


@pytest.mark.parametrize(("function", "precision", "kind", "op"), FAULTS, ids=[fault[0].__name__ for fault in FAULTS])
def test_a_fault_in_a_layer_is_named_and_cured(function, precision, kind, op):
    guard = PrecisionGuard()
    run = fit(around(function), batches(), guard, precision=precision)
    (incident,) = guard.incidents
    assert (incident.kind, incident.module, incident.op) == (kind, "net.1", op)
    assert line_of(incident).endswith("# fault")
    assert guard.policy == {"net.1": "fp32"}
    assert is_finite(run.model)
    assert run.trainer.callback_metrics["loss_epoch"].isfinite()


def test_the_message_gives_the_value_that_did_not_fit():
    guard, model = PrecisionGuard(), around(residual)
    with torch.no_grad():
        model.net[0].weight.zero_(), model.net[0].bias.zero_()
    fit(model, batches(1), guard)
    title, detail, action, remedy = guard.incidents[0].message.splitlines()
    assert title == "precision-guard: step 0: fp16 overflow in net.1 (Layer)"
    assert detail.endswith(" gave 8e4, and fp16 ends at 65504.")
    assert action == "  Now running this layer in fp32 (1 of 3 layers). The step was repeated and applied."
    assert "fp32" in remedy


@pytest.mark.parametrize(("fallback", "wide"), [("auto", "own-fp32"), ("fp32", "own-fp32"), ("bf16", "bf16")])
def test_a_fault_in_the_step_itself(fallback, wide):
    class Area(Task):
        def loss(self, batch):
            side = 500 * self.net(batch[0]).sigmoid()
            return (side * side).mean() / 1e5  # fault

    guard = PrecisionGuard(fallback=fallback)
    fit(Area(), batches(), guard)
    assert (guard.incidents[0].module, guard.incidents[0].op, guard.policy) == ("", "mul", {"": wide})
    assert line_of(guard.incidents[0]).endswith("# fault")


def test_under_true_precision_the_promotion_grows_until_its_output_fits():
    def model():
        inner = nn.Sequential(Layer(lambda x: 1e5 * x.float().half()), Layer(lambda x: x / 1e5))
        return nn.Sequential(nn.Linear(8, 16), inner, nn.Linear(16, 1))

    guard = PrecisionGuard()
    fit(Task(model, SGD), batches(), guard, precision="16-true")
    assert (guard.incidents[0].module, guard.policy) == ("net.1.0", {"net.1": "fp32"})


def test_a_large_module_waits_until_the_whole_step_has_been_tried_in_bf16():
    def model():
        return nn.Sequential(nn.Linear(8, 16), Layer(lambda x: 1e5 * x), Layer(lambda x: x / 1e5), nn.Linear(16, 1))

    for fallback, policy in (("auto", {"": "bf16"}), ("fp32", {"net": "fp32"})):
        guard = PrecisionGuard(fallback=fallback, shadow_layers=())
        fit(Task(model, SGD), batches(), guard, precision="16-true")
        assert guard.policy == policy


def test_a_rung_that_raises_is_left_for_the_next():
    class Scatter(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Layer(residual)

        def forward(self, x):
            return x.index_add(0, torch.arange(16), self.inner(x))

    guard = PrecisionGuard()
    fit(Task(lambda: nn.Sequential(nn.Linear(8, 16), Scatter(), nn.Linear(16, 1))), batches(), guard)
    assert guard.policy == {"net.1": "fp32"}


@pytest.mark.parametrize("function", [residual, distance, fill])
@pytest.mark.parametrize("faulty", [1, 12])
def test_many_faulty_layers_take_only_a_few_passes(function, faulty):
    def model():
        block = lambda x: function(x).tanh() + x  # noqa: E731
        layers = [Layer(block if index % 3 == 0 and index < 3 * faulty else torch.tanh) for index in range(40)]
        return nn.Sequential(nn.Linear(8, 16), *layers, nn.Linear(16, 16), nn.Linear(16, 1))

    guard, task = PrecisionGuard(), Task(model)
    # A promoted layer hands on fp32, so each layer is given 16 bits again, as by a Linear.
    for layer in task.net[1:41]:
        layer.register_forward_pre_hook(lambda _, args: args[0].half())
    fit(task, batches(1), guard, scale=1.0)
    assert guard.policy == {f"net.{1 + 3 * index}": "fp32" for index in range(faulty)}
    assert task.calls <= 8


def test_a_harmless_infinity_is_not_blamed():
    def masked(x):
        lowest = torch.full_like(x, torch.finfo(x.dtype).min)
        places = torch.arange(16, device=x.device)
        scores = torch.where(places < 4, lowest + lowest, x).masked_fill(places == 9, -math.inf)
        return scores.softmax(-1)

    guard, model = (
        PrecisionGuard(),
        lambda: nn.Sequential(nn.Linear(8, 16), Layer(masked), Layer(residual), nn.Linear(16, 1)),
    )
    fit(Task(model), batches(2), guard)
    assert (guard.incidents[0].module, guard.policy) == ("net.2", {"net.2": "fp32"})


def test_a_scale_that_fits_only_by_losing_the_gradient_is_no_cure():
    def steep(x):
        return x.detach() + (1e-4 * x - 1e-4 * x.detach()) * 1e-3

    class Lopsided(Task):
        def loss(self, batch):
            return 3e4 * self.net(batch[0]).float().mean(0).sum() * 16

    guard = PrecisionGuard()
    model = lambda: nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 4), Layer(lambda x: steep(steep(x))), nn.Linear(4, 1))  # noqa: E731
    fit(
        Lopsided(model, partial(torch.optim.Adam, lr=1e-3, eps=1e-20)),
        [(x / 100, y) for x, y in batches(2)],
        guard,
        scale=1024.0,
    )
    assert guard.incidents[0].kind == "backward_overflow"


def only_incident(model, data, **arguments):
    guard = PrecisionGuard()
    assert is_finite(fit(model, data, guard, **arguments).model)
    assert guard.policy == {}
    (incident,) = guard.incidents
    assert incident.action == "dropped"
    return incident


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_data_is_named_by_its_place_in_the_batch(value):
    class Keyed(Task):
        def loss(self, batch):
            return F.mse_loss(self.net(batch["inputs"]), batch["labels"][0])  # fault

    data = [{"inputs": x, "labels": [y]} for x, y in batches()]
    data[LOUD]["labels"][0][2] = value
    incident = only_incident(Keyed(), data)
    assert (incident.kind, incident.module) == ("not_precision", None)
    assert "batch['labels'][0] is not finite\n  1 of its 16 values" in incident.message
    assert line_of(incident).endswith("# fault")


def test_a_domain_error_is_not_precision():
    def log(x):
        return (x.abs() * (x.sum() < 100)).add(x.sum() < 100).log()  # fault

    data = batches()
    model = around(log)
    model.net[0].weight.data.abs_()
    data[LOUD][0].fill_(5)
    incident = only_incident(model, data)
    assert (incident.kind, incident.module, incident.op) == ("not_precision", "net.1", "log")
    assert line_of(incident).endswith("# fault")


def test_a_batch_that_does_not_fit_its_cast():
    data = batches()
    data[LOUD][0][0, 0] = 1e6
    incident = only_incident(Task(optimizer=partial(SGD, lr=0.1)), data, precision="16-true")
    assert (incident.kind, incident.module) == ("forward_overflow", None)
    assert "batch[0] does not fit fp16\n  It holds 1e6" in incident.message


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "16-true"])
def test_divergence_is_not_precision_and_promotes_nothing_for_good(precision, console):
    guard = PrecisionGuard()
    model = Task(lambda: nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1)), partial(torch.optim.SGD, lr=2))
    with pytest.raises(NumericalError, match="diverges"):
        fit(model, batches(80), guard, precision=precision)
    assert (guard.policy, is_finite(model)) == ({}, True)


def test_a_collapsing_scale_is_reported_once(console):
    fit(around(distance), batches(14), PrecisionGuard(on_overflow="warn"))
    assert sum("loss scale is collapsing" in message for message in console()) == 1
    assert "14 steps skipped by the loss scaler" in console()[-1]
