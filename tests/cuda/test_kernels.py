"""The kernels whose habits `tests/accelerator` imitates, and others that only CUDA has."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

from precision_guard import PrecisionGuard, apply_policy, promote
from tests import training
from tests.device_models import Difference
from tests.kernels.models import BF16, assert_compared_and_untouched, task
from tests.training import FIRST, LOUD, SGD, Chain, Layer, Task, batches, net

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_ampere = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere or later"
)
fit, assert_untouched, assert_cured = (
    partial(function, accelerator="cuda")
    for function in (training.fit, training.assert_untouched, training.assert_cured)
)


def with_layer(layer):
    return Task(lambda: nn.Sequential(nn.Linear(8, 64), layer(), nn.LayerNorm(64), nn.Linear(64, 1)), SGD)


def sequences(count=6, **arguments):
    return batches(count, shape=(4, 5, 8), **arguments)


class Attention(nn.Module):
    def __init__(self, backends, dropout=0.0):
        super().__init__()
        self.backends, self.dropout, self.qkv = backends, dropout, nn.Linear(64, 192)

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        with sdpa_kernel(self.backends):
            return x + F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)[:, 0]


KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_attention_that_draws_its_own_dropout_is_no_fault(kernel, precision):
    attention = partial(Attention, [kernel, SDPBackend.MATH], 0.3)
    assert_untouched(lambda: with_layer(attention), sequences(), precision=precision)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_an_overflow_behind_attention_is_not_blamed_on_it(kernel):
    def model():
        attention = Attention([kernel, SDPBackend.MATH])
        return nn.Sequential(nn.Linear(8, 64), attention, Layer(lambda x: x * 1e6), nn.LayerNorm(64), nn.Linear(64, 1))

    guard = assert_cured(lambda: Task(model, SGD), sequences(), {"net.2": "fp32"}, at=0)
    assert [incident.module for incident in guard.incidents] == ["net.2"]


def test_attention_with_a_bias_that_its_kernel_pads_is_compared_with_fp32(console):
    def attend(x):
        heads, bias = x.unflatten(-1, (4, 16)).transpose(1, 2), x.new_zeros(2, 4, 37, 37)
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(heads, heads, heads, bias).transpose(1, 2).flatten(2)

    run = assert_untouched(lambda: with_layer(partial(Layer, attend)), batches(1, shape=(2, 37, 8)))
    assert console() == []
    assert run.trainer.callback_metrics["precision/gradient_error"] < 0.01


@needs_ampere
def test_a_kernel_that_refuses_fp32_does_not_hide_bad_data():
    guard, data = PrecisionGuard(), sequences()
    data[2][0][0, 0, 0] = math.nan
    fit(with_layer(partial(Attention, SDPBackend.FLASH_ATTENTION)), data, guard)
    assert ["batch[0] is not finite" in incident.message for incident in guard.incidents] == [True]


@needs_ampere
def test_an_overflow_is_cured_beside_a_kernel_that_refuses_fp32():
    def model():
        flash = Attention(SDPBackend.FLASH_ATTENTION)
        return nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), flash, nn.Linear(64, 1))

    assert_cured(lambda: Task(model, SGD), sequences(loud=[LOUD]), FIRST)


class Recurrent(nn.Module):
    def __init__(self, kind, dropout):
        super().__init__()
        self.rnn = kind(64, 64, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_cudnn_rnn_is_untouched(kind, dropout, precision):
    assert_untouched(lambda: with_layer(partial(Recurrent, kind, dropout)), sequences(), precision=precision)


def test_a_cured_step_is_exact_beside_a_cudnn_rnn_unless_that_has_dropout():
    def model(dropout):
        layers = lambda: (nn.Linear(8, 64), nn.LayerNorm(64), Recurrent(nn.LSTM, dropout), nn.Linear(64, 1))  # noqa: E731
        return Task(lambda: nn.Sequential(*layers()), SGD)

    assert_cured(partial(model, 0.0), sequences(loud=[LOUD]), FIRST)
    fit(model(0.3), sequences(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, "not exact" in guard.incidents[0].message) == (FIRST, True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_cudnn_convolutions(layout):
    def model():
        layers = [nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Conv2d(16, 8, 1)]
        return nn.Sequential(*layers, nn.Linear(8, 1)).to(memory_format=layout)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_untouched(lambda: Task(model), batches(4, shape=(4, 8, 8, 8)))
        assert_cured(lambda: Task(model), batches(6, shape=(4, 8, 8, 8), loud=[LOUD]), FIRST)


def test_the_probes_work_where_only_deterministic_kernels_are_allowed(console, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        assert_untouched(Task, batches(3, shape=(4096, 8)), deterministic=True, logger=True)
        assert console() == []
        assert_cured(Task, batches(6, loud=[LOUD]), FIRST, deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)


@needs_ampere
def test_a_cure_of_rounding_holds_under_tf32():
    guard, data = PrecisionGuard(), batches(3, shape=(256, 64))
    torch.set_float32_matmul_precision("high")
    try:
        model, x = fit(Difference(64, 64), data, guard, scale=1.0).model.cuda(), data[0][0].cuda()
        assert guard.policy == {"net.0": "fp32+no-tf32"}
        assert model.first_error(x) > 1
        with apply_policy(model, guard.policy):
            assert model.first_error(x) < 1e-2
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@needs_ampere
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_rounding_in_attention_is_cured(kernel):
    def attend(x, offset):
        heads = x[None, None]
        with sdpa_kernel([kernel] if x.dtype is torch.bfloat16 else [SDPBackend.MATH]):
            return F.scaled_dot_product_attention(3 * heads, heads + offset, heads)[0, 0]

    assert_compared_and_untouched(partial(attend, offset=0), accelerator="cuda")
    fit(task(torch.tanh, partial(attend, offset=300)), batches(3), guard := PrecisionGuard(), **BF16)
    assert guard.policy == {"net.3": "fp32"}


@needs_ampere
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x.repeat(1, 2)[:, 1:17], 0.3),
        lambda x: F.rms_norm(x, (16,), x.new_ones(16)),
        lambda x: torch.mm(x, x.new_ones(16, 16).tril(), out_dtype=torch.float32).detach() / 16 + x,
    ],
    ids=["dropout of a slice", "fused RMS norm", "a product into fp32"],
)
def test_other_kernels_are_compared_and_untouched(function, console):
    assert_compared_and_untouched(function, accelerator="cuda")
    assert console() == []


@needs_ampere
def test_a_sum_by_atomics_is_cured():
    def pool(x):
        index = torch.arange(len(x), device=x.device).repeat_interleave(1024)
        return torch.zeros_like(x).index_add(0, index, x.repeat_interleave(1024, 0)) / 1024

    fit(task(torch.tanh, pool), batches(3), guard := PrecisionGuard(), **BF16)
    assert guard.policy == {"net.3": "fp32"}


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code_and_its_cuda_graphs(mode):
    def model():
        torch.compiler.reset()
        task = Task(lambda: Chain(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.2), nn.Linear(16, 1)))
        task.net.compile(mode=mode)
        return task

    before = counters["stats"]["unique_graphs"]
    assert_untouched(model, batches(6))
    assert counters["stats"]["unique_graphs"] > before
    assert_cured(model, batches(6, loud=[LOUD]), FIRST)


def test_a_promoted_model_can_be_captured_in_a_cuda_graph():
    model, x = promote(net().cuda().eval(), {"0": "fp32", "4": "bf16"}), batches(1, loud=[0])[0][0].cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.autocast("cuda", torch.float16, cache_enabled=False):
        expected = model(x / 16)
        with torch.cuda.graph(graph):
            found = model(x / 16)
    graph.replay()
    assert torch.equal(found, expected)


def test_a_layer_on_a_stream_of_its_own(console):
    class Aside(nn.Linear):
        def __init__(self):
            super().__init__(64, 64)
            self.inner = nn.Linear(64, 64)

        def forward(self, x):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                aside = self.inner(x)
            x = super().forward(x)
            torch.cuda.current_stream().wait_stream(stream)
            return x + aside

    stream = torch.cuda.Stream()
    assert_untouched(lambda: with_layer(Aside), batches(4, shape=(4096, 8)))
    assert console() == []
