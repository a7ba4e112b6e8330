"""Higher-order operators, kernels that refuse fp32 and quantized layers do not stop the rest of a check or a cure."""

from functools import partial

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import (
    FIRST,
    LOUD,
    SGD,
    Evaluated,
    Layer,
    Task,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    loader,
    make_trainer,
    stored_parts,
)


def branch(x):
    return torch.cond(x[0, 0] > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


def recur(x):
    """Its backward pass is traced while the step runs."""
    from torch._higher_order_ops.scan import scan

    return scan(lambda carry, row: (carry / 2 + row, carry + row), torch.zeros(16), x.float())[1]


def traced(x):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda x: x.sin(), tracing_mode="fake")(x.detach())(x)


def attend(x):
    from torch.nn.attention.flex_attention import flex_attention

    heads = x.detach()[None, None]  # It has no backward pass on a CPU.
    return x + flex_attention(heads, heads, heads, score_mod=lambda score, b, h, q, k: score - (q - k).abs())[0, 0]


@torch.library.custom_op("precision_guard_tests::flash", mutates_args=())
def flash(x: torch.Tensor) -> torch.Tensor:
    assert x.element_size() == 2, "this kernel takes only 16 bits"
    return x * 2


flash.register_autograd(lambda ctx, gradient: flash(gradient))


def quantized(make):
    torchao = pytest.importorskip("torchao")
    layer = nn.Linear(16, 256, bias=False)
    return nn.Sequential(make(torchao, layer) or layer, nn.Linear(256, 16))


def nf4(torchao, layer):
    from torchao.quantization import to_nf4

    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 16, 16), requires_grad=False)


def int8(torchao, layer):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(layer.requires_grad_(False), Int8WeightOnlyConfig())


def float8(torchao, layer):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(layer, config=Float8LinearConfig(emulate=True))


QUANTIZED = [
    pytest.param(partial(quantized, f), id=f.__name__, marks=pytest.mark.integration) for f in (nf4, int8, float8)
]
LAYERS = [
    *(pytest.param(partial(Layer, f), id=f.__name__) for f in (branch, attend, recur)),
    pytest.param(partial(Layer, traced), id="traced"),
    pytest.param(lambda: nn.Sequential(nn.Linear(16, 16), Layer(flash)), id="flash"),
    *QUANTIZED,
]


def task(make, beside=nn.Identity):
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), make(), beside(), nn.Linear(16, 1)), SGD)


@pytest.mark.parametrize("make", LAYERS)
def test_a_healthy_run_is_checked(make, console):
    run = assert_untouched(partial(task, make), batches(12), precision="bf16-mixed")
    assert (run.model.calls, 0 < run.trainer.callback_metrics["precision/gradient_error"] < 0.1) == (12, True)
    is_quantized = make in [parameter.values[0] for parameter in QUANTIZED]
    assert ["quantization itself" in message for message in console()] == [True] * is_quantized


@pytest.mark.parametrize("make", LAYERS)
def test_an_overflow_beside_it_is_cured(make):
    model, guard = task(make), PrecisionGuard()
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    before = [part.clone() for weight in frozen for part in stored_parts(weight)]
    fit(model, batches(5, loud=[LOUD]), guard)
    assert (guard.policy, [incident.kind for incident in guard.incidents]) == (FIRST, ["forward_overflow"])
    assert_identical([part for weight in frozen for part in stored_parts(weight)], before)


@pytest.mark.parametrize("make", LAYERS)
def test_rounding_beside_it_is_cured(make):
    guard = PrecisionGuard()
    shift = partial(Layer, lambda x: (x.bfloat16() + 1000) - 1000)
    fit(task(make, shift), batches(3), guard, precision="bf16-mixed")
    assert guard.policy == {"net.3": "fp32"}


def test_an_overflow_inside_a_fused_layer_is_cured():
    guard, model = PrecisionGuard(), Evaluated(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    data = [(900 * x, y) for x, y in batches(1, shape=(4, 5, 8))]
    (plain,), (cured,) = (make_trainer(*c, precision="16-true").predict(model, loader(data)) for c in ([], [guard]))
    assert (bool(plain.isfinite().all()), bool(cured.isfinite().all())) == (False, True)
    assert [incident.kind for incident in guard.incidents] == ["forward_overflow"]


@pytest.mark.integration
def test_fp8_error_is_not_blamed_on_bf16():
    float8 = pytest.importorskip("torchao.float8")

    def create_model():
        layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
        config = float8.Float8LinearConfig(emulate=True)
        return float8.convert_to_float8_training(nn.Sequential(*layers, nn.Linear(64, 16)), config=config)

    generator = torch.Generator().manual_seed(0)
    data = [(x, torch.randn(32, 16, generator=generator)) for x, _ in batches(8, shape=(32, 64))]
    run = assert_untouched(lambda: Task(create_model, SGD), data, precision="bf16-mixed")
    assert run.trainer.callback_metrics["precision/gradient_error"] > 0.1
