"""Faults that leave the loss right. Each is a small case of our own, after a public report."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import SGD, Evaluated, Task, batches, fit, line_of


def linear():
    return nn.Linear(8, 1)


class Meter:
    def __init__(self):
        self.total, self.count = 0, 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1


class RunningLoss(Task):
    """pytorch/xla, pull 2425: the mean of the losses falls, since their sum stops growing."""

    precision, steps = "bf16-true", 500

    def __init__(self):
        super().__init__(linear, lambda weights: torch.optim.SGD(weights, 0))
        self.meter, self.exact = Meter(), 0.0

    def loss(self, batch):
        self.meter.add((loss := super().loss(batch)).detach())
        self.exact += loss.item()
        return loss

    def error(self):
        return abs(float(self.meter.total) / self.exact - 1)


class Rotary(nn.Module):
    def __init__(self, angles):
        super().__init__()
        self.angles, self.cache = angles, {}
        self.register_buffer("frequencies", 0.5 ** torch.arange(8.0))

    def forward(self, x):
        if "cos" not in self.cache:
            self.cache["cos"] = self.angles(self.frequencies).cos()
        return x * self.cache["cos"][-len(x) :].to(x.dtype)


class CachedTable(Task):
    """nkalyanv99/UNI-D2, pull 6: positions take the type of a buffer, and the table is built once."""

    precision, steps = "bf16-true", 4

    def __init__(self):
        super().__init__(lambda: nn.Sequential(Rotary(self.angles), linear()), SGD)

    @staticmethod
    def angles(frequencies):
        return torch.arange(2048).type_as(frequencies)[:, None] * frequencies

    def error(self):
        exact = (torch.arange(2048.0)[:, None] * 0.5 ** torch.arange(8.0)).cos()
        return float((self.net[0].cache["cos"].float() - exact).norm() / exact.norm())


class TableUnderAutocast(CachedTable):
    """huggingface/diffusers, pull 13922: autocast rounds the product of positions and frequencies."""

    precision = "bf16-mixed"

    @staticmethod
    def angles(frequencies):
        return (torch.arange(2048.0)[:, None] @ frequencies[None]).float()


class NarrowMetric(Evaluated):
    """torchmetrics, issue 1561: the states of a metric are cast with the model."""

    precision, steps, validation = "bf16-true", 1, 400

    def __init__(self):
        super().__init__(linear, SGD)
        self.metric, self.exact = torchmetrics.MeanAbsoluteError().set_dtype(torch.bfloat16), []

    def validation_step(self, batch, batch_idx):
        self.metric.update(found := self.net(batch[0]), batch[1])
        self.exact.append(F.l1_loss(found.float(), batch[1].float()).item())

    def error(self):
        return abs(float(self.metric.compute()) * len(self.exact) / sum(self.exact) - 1)


class Similarity(Task):
    """torchmetrics, issue 1290: under autocast, SSIM takes variances from rounded means. Here in a training step."""

    precision, steps = "bf16-mixed", 4

    def __init__(self):
        super().__init__(linear, SGD)
        self.metric, self.exact = (torchmetrics.image.StructuralSimilarityIndexMeasure(data_range=1.0) for _ in "ab")

    def loss(self, batch):
        first, second = (0.9 + 0.02 * part.repeat(2, 3)[None, None] for part in (batch[0], batch[0].roll(1)))
        self.metric.update(first, second)
        with torch.autocast("cpu", enabled=False):
            self.exact.update(first, second)
        return super().loss(batch)

    def error(self):
        return abs(float(self.metric.compute() / self.exact.compute()) - 1)


class HalfRms(torch.optim.Optimizer):
    def __init__(self, weights, dtype=torch.float16):
        super().__init__(weights, {"lr": 1e-2})
        self.dtype = dtype

    def step(self, closure):
        loss = closure()
        for weight in self.param_groups[0]["params"]:
            gradient, state = weight.grad.to(self.dtype), self.state[weight]
            state["square"] = state.get("square", torch.zeros_like(gradient)).mul_(0.1).add_(gradient.square())
            weight.data.sub_((gradient / (state["square"].sqrt() + 1e-8)).float(), alpha=1e-2)
        return loss


class VanishingEpsilon(Task):
    """optax, issue 1784: an epsilon is zero in fp16, so a weight whose gradient has ended gets 0 / 0."""

    precision, steps = "bf16-mixed", 30

    def __init__(self):
        super().__init__(linear, HalfRms)

    def loss(self, batch):
        return super().loss((batch[0] * (torch.arange(8) >= (self.global_step > 5)), batch[1]))

    def error(self):
        return 0.0 if self.net.weight.isfinite().all() and self.global_step == self.steps else 1.0


CASES = {
    RunningLoss: ({"": "fp32-total(meter)"}, "self.total + value"),
    CachedTable: ({"net.0": "fp32"}, "type_as(frequencies)"),
    TableUnderAutocast: ({"net.0": "fp32"}, "@ frequencies"),
    NarrowMetric: ({"": "fp32-total(metric.sum_abs_error)+fp32-total(metric.total)"}, "self.metric.update"),
    Similarity: ({"": "own-fp32"}, "self.metric.update"),
    VanishingEpsilon: ({"": "fp32-optimizer"}, "gradient / "),
}


def run(case, *guard):
    validation = batches(case.validation) if hasattr(case, "validation") else None
    arguments = {"precision": case.precision, "validation": validation, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    return fit(case(), batches(case.steps), *guard, **arguments).model


@pytest.mark.parametrize("case", CASES)
def test_the_default_cures_it_and_names_its_line(case):
    policy, text = CASES[case]
    assert run(case).error() > 0.1
    guard = PrecisionGuard()
    assert run(case, guard).error() < 0.01
    promotions = {name: cure for name, cure in guard.policy.items() if "updates" not in cure}
    assert (promotions, text in line_of(guard.incidents[0])) == (policy, True)
