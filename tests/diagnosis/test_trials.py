"""Extra passes and the check of each step must take gradients and losses in every form that autograd does."""

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import DriftMonitor
from tests.training import DEVICE, FIRST, LOUD, Task, assert_cured, assert_untouched, batches, fit, net


class Manual(Task):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def propagate(self, batch):
        self.manual_backward(self.loss(batch))

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.propagate(batch)
        self.optimizers().step()


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.neg_())


def test_a_gradient_that_the_backward_pass_goes_on_to_overwrite():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.shift, self.last = nn.Linear(8, 16), nn.Parameter(torch.zeros(16, 16)), nn.Linear(16, 1)

        def forward(self, x):
            hidden = Reversal.apply(self.first(x))
            return self.last(hidden + self.shift.to(hidden.dtype))

    assert (
        assert_untouched(lambda: Task(Shifted), batches(3)).trainer.callback_metrics["precision/gradient_error"] < 0.01
    )


def test_a_step_that_needs_its_gradients_to_be_laid_out_as_its_weights():
    class Product(nn.Linear):
        def forward(self, x):
            return torch.einsum("bi,oi->bo", x, self.weight) + self.bias

    class Flattening(Manual):
        def propagate(self, batch):
            super().propagate(batch)
            self.norm = torch.cat([p.grad.view(-1) for p in self.parameters()]).norm()

    def layers():
        return nn.Sequential(*net()[:4], Product(16, 16), nn.Linear(16, 1))

    assert_cured(lambda: Flattening(layers), batches(loud=[LOUD]), FIRST)


def test_a_weight_that_was_made_in_inference_mode():
    def model():
        task = Task()
        with torch.inference_mode():
            task.teacher = nn.Linear(8, 1)
        return task

    assert_cured(model, batches(loud=[LOUD]), FIRST)


@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_a_complex_loss():
    class Spectral(Manual):
        def propagate(self, batch):
            spectrum = torch.fft.fft(self.net(batch[0]).float().flatten())
            self.manual_backward(spectrum, gradient=spectrum.detach())

    assert_untouched(Spectral, batches(3), precision="bf16-mixed")


def test_a_bf16_loss_under_fp16_autocast():
    class Narrow(Manual):
        def loss(self, batch):
            return super().loss(batch).bfloat16()

    assert_cured(Narrow, batches(loud=[LOUD]), FIRST)


def test_an_autocast_around_the_fit_does_not_reach_the_fp32_shadows():
    def drift():
        monitor = DriftMonitor(shadow_layers=["net.0"])
        run = fit(Task(), batches(1), monitor, precision="bf16-mixed", logger=TensorBoardLogger("."))
        return run.trainer.callback_metrics["precision/max_drift"]

    with torch.autocast(DEVICE, torch.bfloat16):
        inside = drift()
    assert inside == drift() > 0
