"""Blame by experiment, and the rules for a fault. The line to be blamed ends in `# fault`."""

import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import PrecisionGuard
from precision_guard._diagnosis.blame import fewest
from tests.training import SGD, Layer, Task, around, batches, fit, line_of


def search(count, culprits):
    tries = []
    found = fewest(range(count), lambda some: tries.append(1) or culprits <= set(some))
    return set(found), len(tries)


@pytest.mark.parametrize("count", [1, 2, 7, 100, 5000])
def test_a_search_takes_a_logarithmic_number_of_replays(count):
    for culprits in ({0}, {count - 1}, {count // 3, count // 2}, {0, count // 2, count - 1}):
        found, tries = search(count, culprits)
        assert (found, tries <= 8 * math.log2(count) + 8) == (culprits, True)
    many = set(range(0, count, 3))
    found, tries = search(count, many)
    assert (found >= many, tries <= 8 * math.log2(count) + 8) == (True, True)


def cured(model, data=None, **options):
    guard = PrecisionGuard(**options)
    fit(model, data or batches(3), guard, precision="bf16-mixed")
    (incident,) = guard.incidents
    assert (incident.kind, line_of(incident).endswith("# fault")) == ("silent_error", True), incident
    return guard.policy, incident


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4, bias=False).requires_grad_(False)
        self.gate.weight.data = 0.005 * torch.eye(4, 8)

    def forward(self, x):
        logits = self.gate(x)
        shares = logits.float().softmax(-1).to(logits.dtype)  # fault
        return shares.argmax(-1, keepdim=True)


class Routed(Task):
    def __init__(self):
        super().__init__(lambda: nn.Linear(8, 4), SGD)
        self.router = Router()

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]).gather(1, self.router(batch[0])), batch[1])


def test_ties_are_blamed_on_the_cast_that_makes_them():
    policy, incident = cured(Routed(), batches(3, shape=(256, 8)))
    assert (incident.module, incident.op, policy) == ("router", "to", {"router": "own-fp32"})


class Lossy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        shifted = gradient + 8  # fault
        return shifted - 8


def test_a_fault_in_a_custom_backward():
    policy, incident = cured(around(Lossy.apply))
    assert (incident.module, incident.op, policy) == ("net.1", "add", {"net.1": "fp32"})


def shifted(x):
    x = x.bfloat16() + 100  # fault
    return x - 100


def also_shifted(x):
    return (x + 30) - 30


def chain(*functions):
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), *map(Layer, functions), nn.Linear(16, 1)), SGD)


def test_the_message_names_every_line_that_matters_with_the_errors():
    policy, incident = cured(chain(also_shifted, torch.tanh, shifted))
    assert (incident.module, policy) == ("net.3", {"net.1": "fp32", "net.3": "fp32"})
    lines = [str(function.__code__.co_firstlineno + 1) for function in (shifted, also_shifted)]
    listed = re.search(r"With these lines in fp32, it differs by ([\d.]+)%: (.*)", incident.message)
    assert re.findall(r"add\(\) at \S+:(\d+)", listed[2]) == lines
    assert 10 * float(listed[1]) <= float(re.search(r"differs by (\d+)% from", incident.message)[1])
    assert "offset" in incident.message


def test_only_the_module_in_which_a_shared_line_matters_is_promoted():
    def moved(x, by):
        return (x + by) - by  # fault

    policy, _ = cured(chain(*(partial(moved, by=100 if index == 11 else 0) for index in range(20))))
    assert policy == {"net.12": "fp32"}


class Fourier(Task):
    """Moving its frequencies by an epsilon does as much harm as rounding does, so only the floor shows it."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 1)), SGD)
        self.phases = nn.Linear(1, 16, bias=False).requires_grad_(False)

    def loss(self, batch):
        phases = self.phases(1000 * batch[1])  # fault
        return F.mse_loss(self.net(phases.sin()), batch[1])


def test_an_error_far_over_the_floor_with_no_word_of_an_offset():
    policy, incident = cured(Fourier())
    assert (incident.op, policy, "offset" in incident.message) == ("linear", {"phases": "fp32"}, False)


def test_an_error_that_grows_is_found_long_before_the_next_interval():
    class Growing(Task):
        def loss(self, batch):
            level = 200 if self.global_step >= 10 else 0
            return F.mse_loss((self.net(batch[0]) + level) - level, batch[1])  # fault

    _, incident = cured(Growing(lambda: nn.Linear(8, 1), SGD), batches(20))
    assert incident.step == 18


class Iterating(Task):
    def loss(self, batch):
        next(self.rows)
        return super().loss(batch)


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.parametrize(("kind", "options"), [(Iterating, {}), (Manual, {}), (Task, {"replay": False})])
def test_a_step_that_cannot_be_repeated_is_cured_from_the_next_batch_on(kind, options):
    model = kind(lambda: around(shifted).net, SGD)
    model.rows = (row for row in range(9))
    policy, incident = cured(model, batches(5), **options)
    assert (policy, "from the next batch on" in incident.message) == ({"net.1": "fp32"}, True)
    assert next(model.rows) == (5 if kind is Iterating else 0)
    assert model.trainer.callback_metrics["precision/gradient_error"] < 0.05
