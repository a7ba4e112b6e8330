"""A healthy run executes the user's code once, and is checked all the same."""

import collections
import copy
import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import (
    Evaluated,
    Gan,
    Layer,
    Task,
    around,
    assert_untouched,
    batches,
    fit,
    loader,
    make_trainer,
)

CALLS = collections.Counter()


@pytest.fixture(autouse=True)
def _no_calls():
    CALLS.clear()


def counted(x):
    CALLS["layer"] += 1
    return x.tanh()


def logged(run, name):
    return float(run.trainer.callback_metrics[f"precision/{name}"])


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true", "16-true"])
@pytest.mark.parametrize("options", [{}, {"replay": False}, {"shadow_layers": ["net"]}])
def test_neither_the_step_nor_a_layer_runs_again(precision, options, console):
    guard = PrecisionGuard(every_n_steps=1, **options)
    run = fit(around(counted, partial(torch.optim.SGD, lr=0.1)), batches(3), guard, precision=precision)
    assert (run.model.calls, CALLS["layer"], console()) == (3, 3, [])
    assert 0 < logged(run, "gradient_error") < 0.05
    assert 0 < logged(run, "max_drift") < 0.05


def test_skips_of_the_scaler_at_a_low_scale(console):
    class Steep(Task):
        def loss(self, batch):
            return 2000 * super().loss(batch)

    run = assert_untouched(partial(Steep, optimizer=partial(torch.optim.SGD, lr=1e-6)), batches(12), scale=1024.0)
    assert (run.model.calls, run.state["scaler"]["scale"] <= 256) == (12, True)
    assert not [message for message in console() if "left out" in message or "cannot" in message]


def test_manual_optimization_with_two_updates(console):
    run = assert_untouched(Gan, batches(3), precision="bf16-mixed")
    assert (run.model.calls, console()) == (3, [])
    assert 0 < logged(run, "gradient_error") < 0.3


def test_a_closure_of_manual_optimization_is_recorded():
    class Closing(Task):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            def closure():
                self.zero_grad()
                self.manual_backward(self.loss(batch))

            self.optimizers().step(closure=closure)

    run = assert_untouched(lambda: Closing(lambda: nn.Linear(8, 1)), batches(2), precision="bf16-mixed")
    assert 0 < logged(run, "gradient_error") < 0.05


def test_a_step_that_fetches_its_own_batches():
    class Fetching(Task):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    run = assert_untouched(lambda: Fetching(lambda: nn.Linear(8, 1)), batches(3), precision="bf16-mixed")
    assert 0 < logged(run, "gradient_error") < 0.05


def test_attention_in_eval_mode_keeps_its_fused_kernel(console):
    def layers():
        frozen = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
        return nn.Sequential(frozen, Layer(counted), nn.Linear(8, 1))

    run = assert_untouched(lambda: Task(layers), batches(3, shape=(2, 4, 8)), precision="bf16-mixed")
    assert (run.model.calls, CALLS["layer"], console()) == (3, 6, [])
    assert logged(run, "gradient_error") > 0


def test_a_layer_that_the_step_copies_or_pickles_holds_nothing_of_the_guards():
    class Saving(Task):
        def loss(self, batch):
            torch.save(self.net, io.BytesIO())
            vars(self)["target"] = copy.deepcopy(self.net)
            return super().loss(batch)

    target = assert_untouched(Saving, batches(2)).model.target
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in target.modules())


def test_a_layer_that_raises_leaves_no_mode_behind():
    def refusing(x):
        raise KeyError

    class Forgiving(Task):
        def loss(self, batch):
            with pytest.raises(KeyError):
                self.net[1](batch[0])
            return F.mse_loss(self.net[0](batch[0]), batch[1])

    assert_untouched(lambda: Forgiving(lambda: nn.ModuleList([nn.Linear(8, 1), Layer(refusing)])), batches(2))
    assert (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()) == (0, 0)


def test_a_cumulative_product_in_a_shadowed_layer():
    assert_untouched(lambda: around(lambda x: x.sigmoid().cumprod(-1)), batches(3), precision="bf16-mixed")


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_predictions_with_missing_values(precision):
    class Masked(Evaluated):
        def predict_step(self, batch, batch_idx):
            self.calls += 1
            return self.net(batch[0]).float().index_fill(0, torch.tensor(0, device=self.device), math.nan)

    guard, model = PrecisionGuard(), Masked()
    make_trainer(guard, precision=precision).predict(model, loader(batches(20)))
    assert (model.calls, guard.incidents) == (20, [])
