import math

import pytest
import torch

from precision_guard._numerics.finite import HostTransfer
from precision_guard._tools.fingerprint.digest import PendingDigest, is_finite, relative_distance


def digest(*tensors):
    transfer = HostTransfer()
    pending = PendingDigest(transfer, tensors)
    transfer.fetch()
    return pending.result()


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 1000, 200_001])
def test_the_last_bit_of_the_last_element_changes_the_hash(dtype, size):
    x = normal(size).to(dtype)
    y = x.clone()
    y[-1] = torch.nextafter(y[-1], torch.tensor(9, dtype=dtype))
    assert digest(x) == digest(x.clone())
    assert digest(x).hash != digest(y).hash


@pytest.mark.parametrize("shape", [(4, 8), (4, 2**16), (70, 2**16)])
def test_swapped_rows_are_far_apart_though_the_norms_agree(shape):
    x = normal(*shape)
    y = x.clone()
    y[0], y[-1] = x[-1], x[0]
    ours, theirs = digest(x), digest(y)
    assert ours.numbers[0] == pytest.approx(x.double().norm().item())
    assert ours.hash != theirs.hash
    assert 0.2 < relative_distance([(ours, theirs)]) / ((x - y).norm() / x.norm()) < 3


def test_most_estimates_are_between_a_third_and_twice_the_truth():
    x, ratios = normal(500).double(), []
    for seed in range(1, 401):
        error = 1e-9 * normal(500, seed=seed).double()
        ratios.append(relative_distance([(digest(x), digest(x + error))]) / (error.norm() / x.norm()).item())
    assert sum(1 / 3 < ratio < 2 for ratio in ratios) > 0.92 * len(ratios)


def test_the_memory_layout_does_not_matter_and_the_shape_does():
    x = normal(2, 3, 4, 5)
    assert digest(x) == digest(x.to(memory_format=torch.channels_last))
    assert digest(x.flatten()[::2]) == digest(x.flatten()[::2].clone())
    assert relative_distance([(digest(x), digest(x.view(6, 20)))]) > 0.1


def test_non_finite_values_are_flagged_and_the_rest_is_measured():
    masked = digest(torch.tensor([3.0, -math.inf, 4.0, math.nan]))
    assert masked.numbers[0] == -5
    assert not is_finite(digest(torch.tensor([math.nan])))
    assert relative_distance([(masked, digest(torch.tensor([3.0, 0, 4.0, 0])))]) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x > 0,
        lambda x: (9 * x).long(),
        lambda x: x.sum(),
        lambda x: x[:1].expand(5, 4),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.to_sparse(),
        lambda x: x.to(torch.float8_e4m3fn),
    ],
)
def test_unusual_tensors_are_told_apart(make):
    assert digest(make(normal(4, 4))) == digest(make(normal(4, 4)))
    assert digest(make(normal(4, 4))).hash != digest(make(normal(4, 4, seed=1))).hash


def test_an_empty_tensor_has_norm_zero():
    assert list(digest(torch.empty(0, 3)).numbers) == [0, 0, 0, 0]


def test_digests_of_version_1_never_change():
    short, long = digest(torch.arange(6.0).view(2, 3)), digest(torch.arange(100_000.0))
    assert (short.hash, long.hash) == (82896011, 1230918262)
    assert short.numbers == pytest.approx([7.41619849, -5.42552556, 7.97241647, -6.49034766])
    assert long.numbers == pytest.approx([18257281.7, 5731738.74, -77013.3697, 12567247.1])
