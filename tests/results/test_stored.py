"""Tensors that a step leaves in the model."""

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import SGD, Evaluated, Layer, Task, assert_cured, assert_untouched, batches, fit, line_of

BF16 = {"precision": "bf16-mixed"}


class Keeping(nn.Linear):
    def __init__(self, statistic):
        super().__init__(8, 8)
        self.statistic = statistic

    def forward(self, x):
        self.kept = self.statistic(x.detach())
        return super().forward(x)


def keeping(statistic):
    return lambda: Task(lambda: nn.Sequential(nn.Linear(8, 8), Keeping(statistic), nn.Linear(8, 1)), SGD)


def variance(x):
    x = x + 30
    return (x * x).mean(0) - x.mean(0) ** 2


def covariance(x):
    x = x[:, :1] + 0.05 * x
    return (x.T @ x).float()


@pytest.mark.parametrize(
    ("statistic", "text", "words"),
    [(variance, "x", "The stored `net.1.kept`"), (covariance, "x.T @ x", "The inverse of the stored `net.1.kept`")],
)
def test_a_spoiled_statistic_is_cured_in_its_own_layer_on_the_first_step(statistic, text, words):
    guard = assert_cured(keeping(statistic), batches(3, shape=(64, 8)), {"net.1": "fp32"}, at=0, **BF16)
    (incident,) = guard.incidents
    assert (incident.kind, text in line_of(incident), words in incident.message) == ("silent_error", True, True)


def test_a_statistic_that_overflows_is_cured():
    statistic = lambda x: (200 * x.T @ (200 * x)).float()  # noqa: E731
    guard = assert_cured(keeping(statistic), batches(3, shape=(64, 8)), {"net.1": "fp32"}, at=0)
    assert "hidden fp16 overflow" in guard.incidents[0].message


def test_a_spoiled_statistic_beside_compiled_code_is_confirmed_by_what_the_real_step_stores():
    def model():
        torch.compiler.reset()
        task = keeping(variance)()
        task.net.compile(backend="aot_eager")
        task.forward = torch.compile(task.forward, backend="aot_eager")
        return task

    fit(model(), batches(3, shape=(64, 8)), guard := PrecisionGuard(), **BF16)
    assert guard.policy == {"net.1": "fp32"}


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: x.bfloat16(),
        lambda x: (x.float() * 8).round() / 8,
        lambda x: x.argmax(1).bincount(minlength=8),
        lambda x: (x @ x.T).float(),
        lambda x: covariance(x).bfloat16(),
        lambda x: (x.T @ x).float() + 64 * torch.eye(8),
        lambda x: (x - x.mean(0)).mean(),
    ],
    ids=["a cache", "a quantization", "counts", "singular", "meant for bf16", "well conditioned", "zero by design"],
)
def test_what_is_only_rounded_is_left_alone(statistic, console):
    assert_untouched(keeping(statistic), batches(4, shape=(64, 8)), **BF16)
    assert console() == []


def test_a_score_that_only_validation_computes_is_cured_in_its_own_layer():
    class Scored(Evaluated):
        def __init__(self):
            super().__init__(lambda: nn.Linear(8, 8), SGD)
            self.score, self.scores = Layer(variance), {"all": []}

        def validation_step(self, batch, batch_idx):
            self.scores["all"].append(self.score(self.net(batch[0])))

    data = [(x, x) for x, _ in batches(2, shape=(64, 8))]
    model = fit(Scored(), data, guard := PrecisionGuard(), validation=data, **BF16).model
    assert (guard.policy, [score.dtype for score in model.scores["all"]]) == ({"score": "fp32"}, [torch.float32] * 4)


def test_a_divergence_from_state_that_16_bits_spoiled_is_not_put_down_to_the_learning_rate():
    class Preconditioned(Task):
        def on_before_optimizer_step(self, optimizer):
            gradient = self.net[1].weight.grad
            gradient.copy_(gradient @ torch.linalg.pinv(self.net[1].kept) * 1e9)

    model = Preconditioned(lambda: nn.Sequential(nn.Linear(8, 8), Keeping(covariance), nn.Linear(8, 1)), SGD)
    fit(model, batches(12, shape=(64, 8)), guard := PrecisionGuard(on_drift="warn"), **BF16)
    last = guard.incidents[-1]
    assert (last.kind, "`net.1.kept`" in last.message, "learning rate" in last.message) == ("unknown", True, False)
