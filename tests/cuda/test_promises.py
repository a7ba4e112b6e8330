import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard, audit
from tests.cuda.test_kernels import needs_ampere
from tests.training import LOUD, Task, assert_cured, assert_untouched, batches, fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_a_healthy_run_is_untouched():
    assert_untouched(Task, batches(), accelerator="cuda", scale=2.0**19)


def test_a_cured_step_is_exact():
    assert_cured(Task, batches(loud=[LOUD]), {"net.0": "fp32"}, accelerator="cuda", accumulate_grad_batches=2)


def test_dropout_inside_a_shadow_draws_the_same_mask():
    guard = PrecisionGuard(shadow_layers="net")
    assert fit(Task(), batches(1), guard, accelerator="cuda").trainer.callback_metrics["precision/max_drift"] < 0.02


@needs_ampere
def test_the_audit_tells_tf32_from_ordinary_differences():
    module = Task(lambda: nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 1))).cuda()
    assert audit(module, batches(), precisions=["32-true"], against_cpu=True).device_error < 1e-4
    if torch.cuda.get_device_capability() >= (8, 0):
        torch.set_float32_matmul_precision("high")
        try:
            assert audit(module, batches(), precisions=["32-true"]).rows["32-true"].gradient_error > 1e-5
        finally:
            torch.set_float32_matmul_precision("highest")


def test_attention_with_dropout_is_no_fault():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.TransformerEncoderLayer(8, 1, 16, batch_first=True), nn.Linear(8, 1)

        def forward(self, x):
            return self.head(self.layer(x))

    for precision in ("16-mixed", "bf16-mixed"):
        assert_untouched(lambda: Task(Attending), batches(4, shape=(4, 5, 8)), accelerator="cuda", precision=precision)


def test_lost_updates_are_cured():
    guard, model = PrecisionGuard(), Task(optimizer=lambda p: torch.optim.AdamW(p, 5e-4, fused=True))
    fit(model, batches(60), guard, accelerator="cuda", precision="bf16-true")
    assert (model.net[1].weight != 1).any()
