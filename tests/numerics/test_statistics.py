"""The statistics and the drift measures against plain fp64 arithmetic."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from precision_guard import metrics
from precision_guard._numerics.finite import HostTransfer, checksum, checksums, gradients_of
from precision_guard._numerics.formats import headroom
from precision_guard._numerics.ranges import EXPONENT_BINS, RangeBatch, count_exponents

EDGES = [0.0, -0.0, 6e-8, 6.1e-5, 2.0**-14, 1e-39, 65504.0, 3e38, math.inf, -math.inf, math.nan]
numbers = st.one_of(st.sampled_from(EDGES), st.floats(width=32), st.floats(-10, 10, width=32))
dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


def range_of(tensor, limit):
    transfer = HostTransfer()
    batch = RangeBatch(limit, transfer)
    pending = batch.add(tensor)
    batch.flush()
    transfer.fetch()
    return pending.read(transfer)


@given(st.lists(numbers, min_size=1, max_size=40), dtypes, st.sampled_from([torch.float16, torch.bfloat16]))
@example([0.0, 0.0], torch.float16, torch.float16)
@example([math.nan], torch.float16, torch.float16)
def test_a_range(values, dtype, limit):
    tensor = torch.tensor(values).to(dtype)
    found, exact = range_of(tensor, limit), np.abs(tensor.double().numpy())
    assert found.amax == exact[np.isfinite(exact)].max(initial=0)
    assert found.nonfinite == (~np.isfinite(exact)).sum()
    assert found.underflow == pytest.approx(((exact > 0) & (exact < torch.finfo(limit).tiny)).mean())
    assert math.isfinite(headroom(found.amax, limit))


def test_the_subsample_favours_no_channel():
    tensor = torch.ones(4096, 64, dtype=torch.float16)
    tensor[:, 0] = 1e-6
    assert range_of(tensor, torch.float16).underflow == pytest.approx(1 / 64, rel=0.05)


@given(st.lists(numbers, max_size=40), dtypes)
def test_exponent_counts(values, dtype):
    tensor, counts = torch.tensor(values).to(dtype), torch.zeros(EXPONENT_BINS, dtype=torch.int32)
    count_exponents(tensor, counts)
    bins = [255 if not math.isfinite(v) else max(0, math.frexp(v)[1] + 126) if v else 0 for v in tensor.tolist()]
    assert counts.tolist() == [bins.count(index) for index in range(EXPONENT_BINS)]


@given(st.lists(st.tuples(st.lists(numbers, max_size=5), dtypes, st.sampled_from([1, 3000, 9000])), max_size=4))
def test_a_finite_checksum_means_finite_tensors(parts):
    tensors = [torch.tensor(values).to(dtype).repeat(times) for values, dtype, times in parts]
    if not all(tensor.isfinite().all() for tensor in tensors):
        assert not checksum(tensors, torch.device("cpu")).isfinite()
    elif all((tensor.abs().float() < 1e18).all() for tensor in tensors):
        assert checksum(tensors, torch.device("cpu")).isfinite()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_a_checksum_misses_no_tensor_of_any_shape(dtype):
    shapes = [(), (3,), (2, 3), (0, 3), (4, 3), (), (2, 3, 4), (100, 100), (5,), (3, 2), *[(2000,)] * 70]
    tensors = [torch.ones(shape, dtype=dtype) for shape in shapes]
    for tensor in filter(torch.numel, tensors):
        tensor.view(-1)[-1] = math.nan
        assert checksum(tensors, torch.device("cpu")).isnan()
        tensor.fill_(1)
    assert checksum(tensors, torch.device("cpu")).isfinite()


def _reshape(parameter):
    parameter.data = torch.ones(2, 5)
    parameter.grad = torch.ones(2, 5)


@pytest.mark.parametrize(
    "change",
    [_reshape, lambda p: setattr(p, "grad", None), lambda p: setattr(p, "grad", p.grad.to_sparse()), lambda p: None],
)
def test_gradients_are_all_checked_after_one_has_changed_its_form(change):
    def sums(parameters):
        return checksums(gradients_of(parameters), torch.device("cpu"))

    parameters = [torch.ones(2, 3, requires_grad=True) for _ in range(3)]
    for parameter in parameters:
        parameter.grad = torch.ones(2, 3)
    assert sum(sums(parameters)) == 18
    change(parameters[0])
    for _ in range(2):
        assert sum(sums(parameters)) == sum(p.grad.sum() for p in parameters if p.grad is not None)


def ratio(top, bottom):
    return top / bottom if bottom else math.copysign(math.inf, top) if top else 0.0


def expected_measures(actual, reference):
    same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
    if not (same | (np.isfinite(actual) & np.isfinite(reference))).all():
        return {"RelativeL2Error": math.inf, "MaxAbsoluteError": math.inf, "SQNR": -math.inf, "CosineDistance": 1.0}
    actual, reference = actual[np.isfinite(reference)], reference[np.isfinite(reference)]
    error, lengths = actual - reference, np.linalg.norm(actual) * np.linalg.norm(reference)
    relative = ratio(np.linalg.norm(error), np.linalg.norm(reference))
    return {
        "RelativeL2Error": relative,
        "MaxAbsoluteError": np.abs(error).max(initial=0),
        "SQNR": -20 * math.log10(relative) if relative else math.inf,
        "CosineDistance": 0.0 if not error.any() else 1 - actual @ reference / lengths if lengths else 1.0,
        "SignedBias": ratio(error.sum(), np.abs(reference).sum()),
    }


@given(st.lists(st.lists(numbers, max_size=8), min_size=1, max_size=3), dtypes, st.sampled_from([1, 1.01, -2, 0]))
@example([[]], torch.float16, 1)
@example([[0.0, 0.0]], torch.float16, 1)
@example([[1e-39, 6e-8], [-math.inf, math.nan]], torch.float16, 1)
def test_the_drift_metrics(updates, dtype, factor):
    references = [torch.tensor(values) for values in updates]
    actuals = [(factor * reference).to(dtype) for reference in references]
    for name, expected in expected_measures(
        torch.cat(actuals).double().numpy(), torch.cat(references).double().numpy()
    ).items():
        metric = getattr(metrics, name)()
        for actual, reference in zip(actuals, references, strict=True):
            metric.update(actual, reference)
        assert metric.compute().item() == pytest.approx(expected, rel=1e-9, abs=1e-7 * (name == "CosineDistance")), name


def test_a_large_tensor_is_compared_in_parts():
    reference = torch.randn(50000, generator=torch.Generator().manual_seed(0))
    expected = expected_measures(reference.half().double().numpy(), reference.double().numpy())
    for name, value in expected.items():
        assert getattr(metrics, name)()(reference.half(), reference).item() == pytest.approx(value, rel=1e-6)


def test_tensors_of_two_shapes_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        metrics.SQNR().update(torch.ones(2), torch.ones(3))


def test_a_large_tensor_is_reduced_in_parts(monkeypatch):
    monkeypatch.setattr("precision_guard._numerics.ranges._CHUNK", 5000)
    tensor = torch.ones(3, 70, 300, dtype=torch.half).transpose(1, 2)
    tensor[2, 299, 69], tensor[0, 5, 5], tensor[1, 7, :4] = -777, math.nan, -math.inf
    found = range_of(tensor, torch.float16)
    assert (found.amax, found.nonfinite, found.elements) == (777, 5, 63000)
