import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import (
    DEVICE,
    FIRST,
    LOUD,
    Task,
    assert_cured,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    is_finite,
)


class Root(nn.Module):
    def forward(self, x):
        return (x * x + 1e-9).sqrt()


def rooted():
    return nn.Sequential(nn.Linear(8, 16, bias=False), Root(), nn.Dropout(0.1), nn.Linear(16, 1))


@pytest.mark.parametrize("clip", [None, 0.1])
def test_accumulation_is_untouched(clip):
    assert_untouched(Task, batches(10), accumulate_grad_batches=3, gradient_clip_val=clip, scale=2.0**19)


@pytest.mark.parametrize("at", [3, 4, 5])
def test_a_forward_fault_in_any_micro_batch_keeps_the_others_gradients(at):
    assert_cured(Task, batches(9, loud=[at]), FIRST, at=at, accumulate_grad_batches=3, gradient_clip_val=0.1)


@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_backward_fault_in_any_micro_batch_keeps_the_others_gradients(at):
    data = [(x.abs() + 1, y) for x, y in batches(6)]
    data[at][0][0] = 0

    def model():
        task = Task(rooted)
        task.net[0].weight.data.abs_()
        return task

    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "scale": 1.0}
    guard = assert_cured(model, data, {"net.1": "fp32"}, at=at, **options)
    assert guard.incidents[0].kind == "backward_overflow"


@pytest.mark.parametrize("replay", [True, False])
def test_a_backward_fault_is_left_to_the_scaler_once_and_cured_when_it_returns(replay):
    data, model, guard = [(x.abs() + 1, y) for x, y in batches(12)], Task(rooted), PrecisionGuard(replay=replay)
    model.net[0].weight.data.abs_()
    data[6][0][0] = data[9][0][0] = 0
    run = fit(model, data, guard)
    assert [(i.kind, i.step) for i in guard.incidents] == [("backward_overflow", 9)]
    assert (guard.policy, run.state["scaler"]["scale"]) == ({"net.1": "fp32"}, 128)


@pytest.mark.parametrize("at", [3, 4, 5])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_drop_discards_the_whole_window(at, precision):
    data = batches(6)
    data[at][0][0, 0] = math.nan
    guard, arguments = PrecisionGuard(), {"accumulate_grad_batches": 3, "precision": precision}
    run, shorter = fit(Task(), data, guard, **arguments), fit(Task(), data[:3], **arguments)
    assert_identical(
        [run.state["model"], run.state["optimizers"]], [shorter.state["model"], shorter.state["optimizers"]]
    )
    assert (len(guard.incidents), run.trainer.callback_metrics["precision/skipped_steps"]) == (1, 1)


class Partly(Task):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.net[4].bias.requires_grad_(False)


class Skipping(Task):
    def training_step(self, batch, batch_idx):
        return None if batch_idx in (0, 2, 5) else super().training_step(batch, batch_idx)


class Sparse(Task):
    def __init__(self):
        super().__init__(optimizer=partial(torch.optim.SGD, lr=0.01))
        self.table = nn.Embedding(20, 1, sparse=True)

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.net(x) + self.table(torch.arange(16) % 5), y)


OPTIMIZED = {
    "fused": lambda: Task(optimizer=partial(torch.optim.AdamW, lr=1e-2, fused=True)),
    "foreach": lambda: Task(optimizer=partial(torch.optim.AdamW, lr=1e-2, foreach=True)),
    "sparse": Sparse,
    "frozen and unused": Partly,
    "returns None": Skipping,
}


@pytest.mark.parametrize("model", OPTIMIZED.values(), ids=OPTIMIZED)
def test_optimizers_are_untouched(model, console):
    assert_untouched(model, batches(), scale=2.0**18)
    assert len(console()) == 1  # The count of the scaler's skips, and no failed probe.


@pytest.mark.parametrize("model", OPTIMIZED.values(), ids=OPTIMIZED)
def test_optimizers_are_cured(model):
    assert_cured(model, batches(loud=[LOUD]), FIRST)


class Inside(Task):
    """Autocasts by itself, since Lightning refuses LBFGS beside a scaler."""

    def __init__(self):
        super().__init__(optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=3))

    def loss(self, batch):
        with torch.autocast(DEVICE, torch.float16):
            return super().loss(batch)


def test_a_closure_based_optimizer_is_untouched():
    assert assert_untouched(Inside, batches(), precision="32-true").model.calls > 8


def test_a_closure_based_optimizer_is_cured():
    assert_cured(Inside, batches(loud=[LOUD]), FIRST, precision="32-true")


def test_a_drop_in_a_later_evaluation_undoes_the_earlier_ones():
    class Late(Inside):
        def training_step(self, batch, batch_idx):
            moved = batch_idx == 2 and not torch.equal(self.net[0].weight, self.before)
            return super().training_step(batch, batch_idx) * (math.nan if moved else 1)

        def on_train_batch_start(self, *_):
            self.before = self.net[0].weight.detach().clone()

    run = fit(Late(), batches(3), PrecisionGuard(), precision="32-true")
    assert_identical(run.state["model"], fit(Late(), batches(3)[:2], precision="32-true").state["model"])


def test_an_fp16_update_is_inspected_after_an_incident_in_a_later_evaluation():
    class Twice(torch.optim.SGD):
        def step(self, closure):
            closure()
            self.param_groups[0]["is_second"] = True
            closure()
            self.param_groups[0]["is_second"] = False
            super().step()

    class Late(Task):
        def training_step(self, batch, batch_idx):
            (x, y), group = batch, self.trainer.optimizers[0].param_groups[0]
            if batch_idx == 3:
                group["lr"], y = 6e4, y + 5
                x = x.sign() * 6e4 if group["is_second"] else x
            return self.loss((x, y))

    def normed():
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))

    guard = PrecisionGuard(shadow_layers=())
    assert is_finite(fit(Late(normed, partial(Twice, lr=1e-3)), batches(4), guard, precision="16-true").model)
    assert (guard.incidents[-1].step, guard.incidents[-1].action) == (3, "dropped")


def test_a_group_that_the_step_adds_is_checked_at_once():
    class Growing(Task):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.extra = False, nn.Parameter(torch.zeros(()))

        def configure_optimizers(self):
            return self.optimizer(self.net.parameters())

        def training_step(self, batch, batch_idx):
            optimizer, loss = self.optimizers(), self.loss(batch)
            if batch_idx == 3:
                if len(optimizer.param_groups) == 1:
                    optimizer.add_param_group({"params": [self.extra]})
                loss = loss + self.extra.sqrt()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    guard = PrecisionGuard()
    assert is_finite(fit(Growing(), batches(4), guard, precision="bf16-mixed").model)
    assert [(incident.step, incident.action) for incident in guard.incidents] == [(3, "dropped")]
