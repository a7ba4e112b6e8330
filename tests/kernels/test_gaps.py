"""Steps that compute in NumPy, a C++ extension or a custom operator."""

import linecache
import re
from unittest import mock

import numpy as np
import pytest
import torch

from precision_guard import PrecisionGuard
from precision_guard._model.hooks import unrecorded
from tests.kernels.models import BF16, assert_compared_and_untouched, assert_cured_beside, loses_digits, task
from tests.training import Gan, Layer, assert_cured, assert_untouched, batches


def from_numpy(x):
    return torch.from_numpy(2 * x.float().cpu().numpy()).to(x)


def in_numpy(x):
    wide = x.to("cpu", torch.float32, copy=True)
    wide.numpy()[:] *= 2
    return wide.to(x)


def extension(make):
    """As C++ code does, it writes where no mode looks."""

    def fill(x):
        result = make(x)
        with unrecorded:
            torch.mul(x, 2, out=result)
        return result

    return fill


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, double):
        ctx.double = double
        return double(x.detach())

    @staticmethod
    def backward(ctx, gradient):
        return ctx.double(gradient), None


def doubling(double):
    return lambda x: Doubling.apply(x, double)


# Each way, with a part of the line that is named, and the steps that pass before a tape has found it.
WAYS = {
    "from NumPy": (from_numpy, "from_numpy", 0),
    "in NumPy": (in_numpy, ".numpy()", 1),
    "into an empty tensor": (extension(torch.empty_like), "make(x)", 0),
    "into zeros": (extension(torch.zeros_like), "make(x)", 1),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_rest_of_a_step_is_compared_and_the_line_is_named_once(way, console):
    double, text, _ = WAYS[way]
    assert_compared_and_untouched(doubling(double))
    (message,) = console()
    assert text in linecache.getline(__file__, int(re.search(r"test_gaps\.py:(\d+)", message)[1]))


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_beside_a_gap_is_cured(way):
    double, _, delay = WAYS[way]
    assert_cured_beside(doubling(double), at=2 + delay)


def test_an_error_that_comes_only_of_a_gaps_fixed_result_is_refuted_by_the_real_step():
    def cancelling(x):
        large = x + 300
        return x + (large - Doubling.apply(large, from_numpy) / 2).detach()

    model = assert_untouched(lambda: task(torch.tanh, cancelling), batches(12), **BF16).model
    assert model.calls > 12


def test_an_array_that_the_step_did_not_compute_is_no_gap(console):
    def masked(x):
        return x * torch.from_numpy(np.ones(16)).to(x)

    assert_compared_and_untouched(masked)
    assert console() == []


def test_a_gap_in_a_step_that_has_updated_is_said_to_end_the_comparison(console):
    def model():
        gan = Gan()
        gan.net.append(Layer(doubling(from_numpy)))
        return gan

    assert_untouched(model, batches(3), **BF16)
    assert ["cannot be compared with fp32" in message and "test_gaps.py" in message for message in console()] == [True]


def test_a_write_that_no_checksum_shows_is_said_once_and_concludes_nothing(console):
    def reverse(x):
        result = x.clone()
        with unrecorded:
            result.copy_(x.flip(1))
        return result

    run = assert_untouched(lambda: task(loses_digits, doubling(reverse)), batches(4), **BF16)
    assert "precision/gradient_error" not in run.trainer.callback_metrics
    assert ["cannot be compared with fp32" in message for message in console()] == [True]


def test_the_replay_of_a_cuda_graph_is_named(console):
    def graphed(x):
        torch.cuda.CUDAGraph.replay(None)
        return x

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda _: None):  # noqa: PT008 (a mock is no method)
        assert_compared_and_untouched(graphed)
    assert [f"test_gaps.py:{graphed.__code__.co_firstlineno + 1}." in message for message in console()] == [True]


@torch.library.custom_op("kernels::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float, offset: float) -> torch.Tensor:
    return torch.from_numpy(x.float().cpu().numpy() * factor + offset).to(x)


scaled.register_autograd(
    lambda ctx, gradient: (gradient * ctx.factor, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


def test_a_custom_operator_is_replayed_whatever_it_computes_in(console):
    assert_compared_and_untouched(lambda x: scaled(x, 2.0, 0.0))
    assert console() == []


@pytest.mark.parametrize(
    ("function", "precision", "at"),
    [
        (lambda x: scaled(x, 1e6, 0.0) / 1e6, "16-mixed", 0),
        (lambda x: scaled(x, 1.0, 300.0).float() - 300, "bf16-mixed", 2),
    ],
)
def test_a_fault_inside_a_custom_operator_is_blamed_on_it(function, precision, at):
    guard = PrecisionGuard()
    assert_cured(
        lambda: task(torch.tanh, function), batches(4), {"net.3": "fp32"}, at=at, guard=guard, precision=precision
    )
    assert guard.incidents[0].op.startswith("scaled")
