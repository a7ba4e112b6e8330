"""The Triton kernels of TRL and of Liger."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.kernels.models import BF16, loses_digits
from tests.reporting.test_overview import drawn  # noqa: F401
from tests.training import DEVICE, SGD, Layer, Task, assert_cured, assert_identical, assert_untouched, batches

pytestmark = pytest.mark.integration
tl = pytest.importorskip("triton.language")
pytest.importorskip("accelerate")
from tests.adapters.transformers.test_trainer import in_trl  # noqa: E402
from tests.adapters.transformers.trainers import PolicyFrom, llama, state_after  # noqa: E402


@pytest.fixture
def launches():
    """TRL uses its kernels on a GPU only, and the interpreter has no libdevice. Gives the count of launches."""
    kernels = pytest.importorskip("trl.kernels.chunked_logprob")
    counted = mock.Mock()
    kernels._forward_kernel.add_pre_run_hook(counted)
    with contextlib.ExitStack() as stack:
        stack.callback(kernels._forward_kernel.pre_run_hooks.remove, counted)
        if DEVICE == "cpu":
            for module in ("trl.trainer.utils", "trl.kernels.chunked_logprob"):
                stack.enter_context(mock.patch(f"{module}._use_triton", return_value=True))
            libdevice = types.SimpleNamespace(expm1=lambda x: tl.exp(x) - 1)
            stack.enter_context(mock.patch.object(kernels, "libdevice", libdevice))
        yield counted


def sft(model, guard, *callbacks, **options):
    options |= {"max_steps": 2, "eval_strategy": "no", "use_cpu": DEVICE == "cpu"}
    return state_after(in_trl("SFT", model, guard, *callbacks, **options))


def test_a_healthy_run_on_trls_fused_head_is_compared_and_untouched(launches, console, drawn):  # noqa: F811
    assert_identical(sft(llama(), guard := PrecisionGuard()), sft(llama(), None))
    assert (launches.called, guard.incidents, console()) == (True, [], [])
    sft(llama(), PrecisionGuard(), report_to=["tensorboard"])
    assert (drawn[-1].verdict, "(gradient error 0." in drawn[-1].notes[0]) == ("Healthy: no incidents", True)


def test_a_fault_before_trls_fused_head_is_cured(launches):
    def model():
        faulty = llama()
        faulty.model.norm = nn.Sequential(faulty.model.norm, Layer(lambda x: loses_digits(x.bfloat16())))
        return faulty

    cured = sft(model(), guard := PrecisionGuard())
    assert (launches.called, guard.policy) == (True, {"model.norm.1": "fp32"})
    assert_identical(cured, sft(model(), None, PolicyFrom(1, guard.policy)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fault_in_trls_fused_head_is_cured_though_it_never_calls_the_module(launches, dtype):
    model = llama(dtype)
    model.lm_head.weight.data *= 20
    model.lm_head.bias = nn.Parameter(torch.full((64,), 300.0, dtype=dtype), requires_grad=False)
    sft(model, guard := PrecisionGuard())
    incident = next(incident for incident in guard.incidents if incident.kind == "silent_error")
    assert (incident.action, "chunked_logprob.py" in incident.source) == ("promoted", True)
    assert guard.policy[""].startswith("own-fp32")


class Classifier(Task):
    def __init__(self, function, fused):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 16), Layer(function), nn.Linear(16, 8, bias=False)), SGD)
        liger = pytest.importorskip("liger_kernel.transformers")
        self.fused = fused
        self.criterion = liger.LigerFusedLinearCrossEntropyLoss() if fused else liger.LigerCrossEntropyLoss()

    def loss(self, batch):
        hidden, labels = self.net[:2](batch[0]), batch[0].argmax(1)
        if self.fused:
            return self.criterion(self.net[2].weight, hidden, labels)
        return self.criterion(self.net[2](hidden), labels)


@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_run_on_ligers_cross_entropy_is_compared_and_untouched(fused, console):
    run = assert_untouched(lambda: Classifier(torch.tanh, fused), batches(2), **BF16)
    assert (0 < run.trainer.callback_metrics["precision/gradient_error"] < 0.05, console()) == (True, [])


@pytest.mark.parametrize("fused", [False, True])
def test_a_fault_before_ligers_cross_entropy_is_cured(fused):
    assert_cured(lambda: Classifier(loses_digits, fused), batches(4), {"net.1": "fp32"}, at=2, **BF16)
