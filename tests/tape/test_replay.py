"""Replays with some operations in fp32. The expected values are worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard._model.arithmetic import default_dtype
from precision_guard._model.hooks import unrecorded
from precision_guard._tape.replay import everything
from tests.tape.programs import random, recorded, replayed


def result_of(function, *values, widens=everything, **options):
    _, tape = recorded(function, [torch.tensor(value, dtype=torch.bfloat16) for value in values])
    return replayed(tape, widens, **options)["result"].tolist()


def named(*names):
    return lambda operation: operation.kernel.name in names


@pytest.mark.parametrize(("names", "expected"), [((), 0), (("sub",), 0), (("add",), 0.25), (("add", "sub"), 0.25)])
def test_rounding_belongs_to_the_operation_that_makes_the_value(names, expected):
    assert result_of(lambda a: (a + 256) - 256, 0.25, widens=named(*names)) == expected
    assert result_of(lambda a: a.clone().add_(256).sub_(256), 0.25, widens=named(*names)) == expected


def test_a_product_that_stays_in_16_bits_rounds_its_operands():
    def function(a, b):
        return (a + 256) @ b

    assert result_of(function, [[0.25, 0]], [[1], [-1]], widens=named("add")) == [[0]]
    assert result_of(function, [[0.25, 0]], [[1], [-1]], widens=named("add", "mm")) == [[0.25]]


def test_choices_are_made_again():
    assert result_of(lambda a: (a + 256).argmax(), [0, 0.25], widens=named()) == 0
    assert result_of(lambda a: (a + 256).argmax(), [0, 0.25]) == 1


def test_choices_that_decide_a_shape_are_kept():
    assert result_of(lambda a: a[a + 256 > 256], [0.25, 4]) == [4]
    assert result_of(lambda a: (a + 256 > 256).nonzero(), [0.25, 4]) == [[1]]


def test_indices_stay_within_the_range_of_the_real_ones():
    assert result_of(lambda a: ((a + 512) - 512).long(), [1.5, 0, 4, 5]) == [1, 0, 4, 4]


def test_values_made_in_a_16_bit_default_type_are_widened():
    def function(a):
        with default_dtype(torch.bfloat16):
            return torch.arange(257, 258) * 1.0 + torch.full((1,), 257.0) + a

    assert (result_of(function, 0, widens=named()), result_of(function, 0)) == ([512], [514])


def test_an_input_can_be_changed():
    assert result_of(lambda a: a * 2, [1, 2], changes={0: lambda values: values.float() + 2**-10}) == [
        2 + 2**-9,
        4 + 2**-9,
    ]


@pytest.mark.parametrize(
    "drop",
    [lambda a: F.dropout(a, 0.3), lambda a: torch.native_dropout(a, 0.3, True)[0], lambda a: a * torch.rand_like(a)],
)
def test_fp32_gets_the_same_draws(drop):
    found, tape = recorded(drop, [random(256)])
    wide = replayed(tape, everything)["result"]
    assert wide.dtype is torch.float32
    assert not torch.equal(wide, found["result"].float())
    torch.testing.assert_close(wide, found["result"].float(), rtol=0.01, atol=0)


@torch.library.custom_op("precision_guard_tests::narrow_only", mutates_args=())
def narrow_only(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype is torch.bfloat16
    return x * 2


def test_a_kernel_that_refuses_fp32_runs_as_recorded_and_the_rest_is_widened():
    assert result_of(lambda a: (narrow_only((a + 256) - 256) + 256) - 256, 0.25) == 0.5


@torch.library.custom_op("precision_guard_tests::counting", mutates_args=())
def counting(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count += 1
    return x + torch.rand(())


def test_a_custom_operator_leaves_no_trace_of_what_it_does_undeclared():
    count = torch.zeros(())
    found, tape = recorded(lambda a: counting(a, count), [torch.ones(2)])
    state = torch.get_rng_state()
    assert torch.equal(replayed(tape)["result"], found["result"])
    assert (count, torch.equal(torch.get_rng_state(), state)) == (1, True)


def test_an_lstm_is_widened_forward_and_backward():
    layer = nn.LSTM(8, 8).bfloat16()
    _, tape = recorded(lambda a: layer(a)[0], [values := random(5, 2, 8)])
    found = replayed(tape, everything)
    wide = values.detach().float().requires_grad_()
    layer.float()(wide)[0].sum().backward()
    torch.testing.assert_close(found[0], wide.grad)


def test_memory_that_torch_has_not_filled_is_zero():
    """Whatever it held could make a replay look like a fault."""

    def function(a):
        filled = torch.empty(2)
        with unrecorded:
            filled.fill_(3)
        return filled.mul_(2) + a

    torch.use_deterministic_algorithms(True)  # Empty memory is then NaN.
    try:
        assert result_of(function, [1, 1]) == [1, 1]
    finally:
        torch.use_deterministic_algorithms(False)
