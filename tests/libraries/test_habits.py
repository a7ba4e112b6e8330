"""Libraries and devices that cannot run here, imitated from their source."""

import contextlib
import subprocess
import sys
import textwrap
import types
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from precision_guard import PrecisionGuard, apply_policy
from precision_guard._diagnosis.weights import scaler_refuses
from precision_guard._model.arithmetic import exact_fp32
from tests.diagnosis.test_outputs import TIMES, Clock
from tests.training import SGD, Layer, Task, assert_identical, batches, fit, loader, make_trainer


def test_a_gradient_in_a_graphs_static_buffer_survives_an_extra_pass():
    static = torch.zeros(1)

    class Graphed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, bias: x + bias.to(x.dtype))
        backward = staticmethod(lambda ctx, gradient: (gradient, static.copy_(gradient.sum(0)).detach()))

    class Model(Task):
        def loss(self, batch):
            hidden = self.net[0](batch[0] * 300)
            hidden = hidden / hidden.square().sum(1, keepdim=True).sqrt()  # It overflows, and comes out zero.
            return (Graphed.apply(hidden[:, :1], self.net[4].bias) - batch[1]).square().mean()

    guarded = fit(Model(optimizer=SGD), batches(2), guard := PrecisionGuard(on_overflow="warn"))
    assert guarded.model.calls > 2
    assert {incident.action for incident in guard.incidents} == {"warned"}
    assert_identical(guarded.state["model"], fit(Model(optimizer=SGD), batches(2)).state["model"])


@pytest.mark.parametrize(("name", "attribute"), [("32-true", "dtype"), ("transformer-engine", "weights_dtype")])
def test_a_plugin_that_casts_the_batch(name, attribute):
    class Casting(Precision):
        precision = name

        def convert_module(self, module):
            return module.bfloat16()

        def convert_input(self, data):
            return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, data)

    setattr(Casting, attribute, torch.bfloat16)
    guard = PrecisionGuard(policy={"": "fp32"})
    make_trainer(guard, precision=None, plugins=[Casting()]).predict(Clock(), loader(TIMES))
    assert ["damages batch" in incident.message for incident in guard.incidents] == [True]


@pytest.mark.parametrize("name", ["autocast", "fp8_autocast"])
def test_fp8_is_off_in_a_promoted_module(name, monkeypatch):
    states = [True]

    @contextlib.contextmanager
    def fp8_autocast(enabled):
        states.append(enabled)
        yield
        states.pop()

    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", types.SimpleNamespace(**{name: fp8_autocast}))
    model = nn.Sequential(*(Layer(lambda seen: [*seen, states[-1]]) for _ in range(2)))
    with apply_policy(model, {"0": "fp32"}):
        assert model([]) == [False, True]


@pytest.mark.parametrize("is_cuda", [False, True])
def test_only_cudas_scaler_refuses_bf16_weights(is_cuda):
    weight = mock.Mock(dtype=torch.bfloat16, requires_grad=True, is_cuda=is_cuda)
    optimizer = types.SimpleNamespace(param_groups=[{"params": [weight]}])
    assert scaler_refuses(torch.amp.GradScaler("cpu"), [optimizer]) is is_cuda


def test_a_switch_that_inherits_its_precision_still_does_after_a_check():
    torch.backends.mkldnn.matmul.fp32_precision, torch.backends.mkldnn.fp32_precision = "none", "bf16"
    try:
        with exact_fp32():
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.fp32_precision = "none"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_check_needs_no_frexp_which_mps_lacks(console):
    class WithoutFrexp(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert "frexp" not in func.__name__
            return func(*args, **kwargs or {})

    class Frozen(Clock):
        def predict_step(self, t, batch_idx):
            return super().predict_step(t, batch_idx) > 0.1

    with WithoutFrexp():
        make_trainer(PrecisionGuard(), precision="bf16-mixed").predict(Frozen().requires_grad_(False), loader(TIMES))
    assert not any("failed" in message for message in console())


@pytest.mark.slow
def test_comparison_leaves_initial_cudnn_precision_unchanged():
    """No setter restores that initial value, so it needs a process of its own."""
    script = """
        import torch
        from precision_guard._model import arithmetic

        def read_precisions():
            with torch.backends.flags(fp32_precision="ieee"):
                inherited = torch.backends.cudnn.conv.fp32_precision
            return inherited, torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32

        expected = read_precisions()
        torch.cuda.is_initialized = lambda: True
        with arithmetic.exact_fp32():
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert read_precisions() == expected
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_user_code_can_read_cudnn_flags_while_tf32_is_off(monkeypatch):
    def read_flag(_):
        with torch.backends.cudnn.flags(enabled=False):
            pass
        return torch.backends.cudnn.allow_tf32

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with apply_policy(model := Layer(read_flag), {"": "fp32+no-tf32"}):
        assert model(None) is False
    assert torch.backends.cudnn.allow_tf32
