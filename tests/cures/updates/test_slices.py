import math
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from precision_guard._cures.updates import slices
from precision_guard._cures.updates.slices import Operand, Slicer
from precision_guard._numerics.remainders import NOISE_PERIOD, REMAINDER_DTYPES, noise_table, round_to_bf16

DTYPES = [torch.float16, torch.bfloat16]


def split(exact, dtype):
    kept = Operand(torch.empty_like(exact, dtype=dtype), torch.empty_like(exact, dtype=REMAINDER_DTYPES[dtype]))
    Slicer(exact.numel(), "").copy(kept, Operand(exact))
    return kept


def joined(kept):
    return Slicer(kept.tensor.numel(), "").widened(kept)


@given(st.lists(st.floats(2**-40, 2**15, width=32), min_size=1), st.sampled_from(DTYPES))
def test_a_split_value_is_the_nearest_and_joins_again_exactly(values, dtype):
    exact = torch.tensor([*values, *(-value for value in values), 0.0, 1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-23])
    kept = split(exact, dtype)
    assert torch.equal((kept.tensor - exact).abs(), (exact.to(dtype) - exact).abs())
    assert torch.equal(joined(kept), exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_that_are_not_finite_stay_what_they_are(dtype):
    exact, rounded = torch.tensor([math.inf, -math.inf, math.nan, 1.0]), torch.empty(4, dtype=dtype)
    Slicer(4, "").copy(Operand(rounded, is_stochastic=True), Operand(exact))
    for found in (rounded, split(exact, dtype).tensor, joined(split(exact, dtype))):
        torch.testing.assert_close(found.float(), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [0.0, -0.0, 1e-3, -1.0, 300.0])
def test_a_remainder_does_not_move_a_value_that_other_code_wrote(value, dtype):
    kept = split(torch.randn(2000, generator=torch.Generator().manual_seed(0)), dtype)
    kept.tensor.fill_(value)
    assert torch.equal(split(joined(kept), dtype).tensor, kept.tensor)


def assert_rounds_back(weights, remainder):
    again = split(joined(Operand(weights, remainder)), weights.dtype).tensor
    torch.testing.assert_close(again, weights, rtol=0, atol=0, equal_nan=True)


EVERY_PATTERN = torch.arange(-(2**15), 2**15).short()


@given(st.integers(-(2**15), 2**15 - 1))
@example(-(2**15))
@example(2**15 - 1)
def test_every_bf16_weight_with_any_remainder_joins_to_a_value_that_rounds_back_to_it(remainder):
    assert_rounds_back(EVERY_PATTERN.view(torch.bfloat16), torch.full_like(EVERY_PATTERN, remainder))


@given(st.floats(width=32))
def test_every_fp16_weight_does_so_too(remainder):
    assert_rounds_back(EVERY_PATTERN.view(torch.float16), torch.full(EVERY_PATTERN.shape, remainder))


@pytest.mark.parametrize("values", [[math.inf], [-math.inf], [math.inf, -math.inf], [math.nan]])
def test_a_bf16_weight_that_is_not_finite_takes_no_remainder(values):
    weights = torch.tensor(values, dtype=torch.bfloat16)
    for remainder in (-(2**15), -1, 1, 2**15 - 1):
        found = joined(Operand(weights, torch.full(weights.shape, remainder, dtype=torch.int16)))
        torch.testing.assert_close(found, weights.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [1 + 2**-20, -0.3, 2 - 2**-12, 0.0, 1.5])
def test_over_all_of_its_noise_a_value_is_its_own_mean(value):
    bits = torch.full((NOISE_PERIOD,), value).view(torch.int32)
    round_to_bf16(bits, noise_table(0, torch.device("cpu")))
    assert bits.short().view(torch.bfloat16).double().mean() == torch.tensor(value).double()


@pytest.mark.parametrize("dtype", DTYPES)
def test_stochastic_rounding_follows_its_seed_and_not_the_size_of_the_slices(dtype):
    exact = [torch.full(shape, 1.0002) for shape in ((300, 70), (3,), (5000,))]

    def rounded(seed, size):
        targets = [torch.empty_like(tensor, dtype=dtype) for tensor in exact]
        rows = [(Operand(t, is_stochastic=True), Operand(e)) for t, e in zip(targets, exact, strict=True)]
        with mock.patch.object(slices, "_LARGEST_SLICE", size):
            Slicer(2**20, seed).run(lambda columns: torch._foreach_copy_(*columns), rows, {0})
        return torch.cat([target.flatten() for target in targets]).double()

    assert torch.equal(rounded("a", 2**8), rounded("a", 2**14))
    assert not torch.equal(rounded("a", 2**14), rounded("b", 2**14))
    assert rounded("a", 2**14).mean() == pytest.approx(1.0002, abs=5e-6)


LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
]


@given(st.tuples(*[st.integers(1, 20)] * 4), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_tensors_are_sliced_alike_however_they_lie_in_memory(shape, first, second):
    source = second(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    target = first(torch.zeros(shape, dtype=torch.bfloat16))
    with mock.patch.object(slices, "_LARGEST_SLICE", 2**8):
        Slicer(source.numel(), "").copy(Operand(target), Operand(source))
    assert torch.equal(target, source.bfloat16())
