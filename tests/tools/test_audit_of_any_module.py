"""The audit with `compute_loss=`, and with a limit on the absolute error."""

import copy

import pytest
import torch
from torch import nn

from precision_guard import audit, promote
from precision_guard._diagnosis.faults import number
from tests.training import FIRST, Layer, Task, assert_identical, batches


def loss(model, batch):
    return nn.functional.mse_loss(model.net(batch[0]), batch[1])


def test_a_plain_module_gets_the_figures_and_the_cure_of_its_lightning_twin():
    task, data = Task(), batches(4, loud=[1])
    plain = nn.ModuleDict({"net": copy.deepcopy(task.net)})
    before = copy.deepcopy(plain.state_dict())
    options = {"precisions": ["16-mixed", "bf16-mixed"]}
    found, twin = audit(plain, data, compute_loss=loss, **options).rows, audit(task, data, **options).rows
    assert found["bf16-mixed"].gradient_error == twin["bf16-mixed"].gradient_error > 0
    assert (found["16-mixed"].finite, found["16-mixed"].policy) == (False, FIRST)
    assert_identical(plain.state_dict(), before)
    assert all(weight.grad is None for weight in plain.parameters())


def log_probabilities(model, x):
    return model(x).float().log_softmax(-1)


def test_an_absolute_limit_finds_what_a_relative_error_hides():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Layer(torch.tanh), nn.Linear(8, 64))
    model[2].bias.data = torch.linspace(0, 200, 64)
    data = list(torch.randn(4, 16, 8))
    options = {"forward": log_probabilities, "precisions": ["bf16-mixed"]}
    assert audit(model, data, **options).rows["bf16-mixed"].problem is None
    report = audit(model, data, max_absolute_error=0.05, **options)
    row = report.rows["bf16-mixed"]
    assert (row.policy, row.policy_suffices, "absolute error" in str(report)) == ({"2": "fp32"}, True, True)

    def worst(served):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            found = [log_probabilities(served, x) for x in data]
        return max((a - log_probabilities(model, x)).abs().max().item() for a, x in zip(found, data, strict=True))

    assert row.absolute_error == pytest.approx(worst(model))
    assert row.cured_absolute_error == pytest.approx(worst(promote(copy.deepcopy(model), row.policy)))
    assert row.cured_absolute_error < 0.05 < row.absolute_error
    assert f"largest absolute error is then {number(row.cured_absolute_error)}." in report.reason


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"compute_loss": lambda batch: 0}, "gets a copy of the model"),
        ({"compute_loss": lambda model, batch: loss(Task(), batch)}, "gave no gradient"),
        ({"compute_loss": loss, "forward": loss}, "either `compute_loss`"),
        ({"max_absolute_error": 0.1}, "Pass a `forward=`"),
        ({"max_absolute_error": 0, "forward": loss}, "positive number"),
        ({"max_absolute_error": 0.1, "max_gradient_error": 0.1, "forward": loss}, "one limit"),
    ],
)
def test_wrong_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        audit(Task(), batches(4), **arguments)
