"""Silent faults in and beside code that Inductor compiles."""

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.kernels.models import BF16, assert_compared_and_untouched, assert_cured_beside, loses_digits, task
from tests.training import SGD, Chain, Layer, Task, assert_cured, assert_untouched, batches, fit

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    torch.compiler.reset()


def compiled(*layers):
    model = Task(lambda: Chain(*(make() for make in layers), nn.Linear(16, 1)), SGD)
    model.net.compile()
    return model


def gate(x):
    return x * x.sigmoid()


@pytest.mark.parametrize("window", [1, 4])
def test_a_fault_that_the_compiler_fuses_away_is_left_alone(window, console):
    def model():
        return compiled(lambda: nn.Linear(8, 16), lambda: Layer(lambda x: loses_digits(x.tanh())))

    run = assert_untouched(model, batches(8), guard=PrecisionGuard(), accumulate_grad_batches=window, **BF16)
    assert (console(), run.model.calls) == ([], 8)
    assert run.trainer.callback_metrics["precision/gradient_error"] < 0.05


def waves(x):
    """Eager code rounds three times, and compiled code only in the product."""
    angles = (x[:, :2] + 200) @ torch.linspace(0.5, 1, 32, device=x.device).view(2, 16)
    return (angles * 1.3 + 0.7).float().sin()


@pytest.mark.parametrize("window", [1, 4])
def test_a_fault_that_the_compiler_rounds_otherwise_is_cured(window):
    def model():
        torch.compiler.reset()
        return compiled(lambda: Layer(waves), lambda: nn.Linear(16, 16))

    assert_cured(model, batches(8), {"net.0": "fp32"}, at=2, accumulate_grad_batches=window, **BF16)


def test_a_healthy_step_that_calls_a_compiled_function_is_compared_and_untouched(console):
    assert_compared_and_untouched(torch.compile(gate))
    assert console() == []


def test_a_fault_beside_a_compiled_function_is_cured():
    assert_cured_beside(torch.compile(gate))


def test_a_compiled_function_without_gradients_is_noticed_too(console):
    large = torch.compile(lambda x: x + 300)

    def cancelling(x):
        return x + (x.detach() + 300 - large(x.detach()))

    assert assert_untouched(lambda: task(torch.tanh, cancelling), batches(3), **BF16).model.calls == 3
    assert console() == []


def test_a_promoted_layer_has_its_backward_pass_in_fp32():
    model = Task(lambda: Chain(nn.Linear(8, 16), nn.Linear(16, 1), Layer(lambda y: y.float() * 1e-12)), SGD)
    model.net.compile()
    gradients = []
    model.net[0].weight.register_post_accumulate_grad_hook(lambda weight: gradients.append(weight.grad.clone()))
    fit(model, batches(1), PrecisionGuard(policy={"net.0": "fp32", "net.1": "fp32"}))
    assert gradients[0].all()
