import copy
import dataclasses
import gc
import math
import pickle
import random
import weakref
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from precision_guard import DriftMonitor, NumericalError, OverflowFallback, PrecisionGuard, RangeMonitor
from tests.training import (
    DEVICE,
    FIRST,
    LOUD,
    SGD,
    Task,
    assert_cured,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    is_finite,
    line_of,
    loader,
    make_trainer,
)


class Busy(Task):
    """Uses every source of randomness, changes its batch in place, and keeps several kinds of state."""

    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()
        self.seen = torchmetrics.CatMetric(nan_strategy="ignore")
        self.generator = torch.Generator().manual_seed(5)
        self.carried = None
        self.register_buffer("count", torch.zeros(()))

    def loss(self, batch):
        x, y = batch
        y.add_(0.01 * (random.random() + np.random.rand() + torch.rand(1, generator=self.generator).item()))
        self.count += 1
        prediction = self.net(x).float() + (0 if self.carried is None else 0.1 * self.carried)
        self.carried = prediction.detach().mean()
        self.error(prediction, y)
        self.seen.update(y[0])
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log("seen", self.seen.compute().numel() * 1.0)
        # The floor keeps a lucky batch from looking like a fall of the loss, which brings a reference check forward.
        return 1 + F.mse_loss(prediction.to(y.dtype), y)


def with_nan(data, *indices):
    for index in indices:
        data[index][0][2, 5] = math.nan
    return data


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true", "64-true"])
def test_a_healthy_run_is_bit_identical_and_silent(precision, console, tmp_path):
    run = assert_untouched(Busy, batches(), precision=precision)
    assert run.model.calls == 8
    assert console() == []
    assert [path.name for path in tmp_path.iterdir()] == ["precision-summary.json"]


def test_the_scalers_own_skips_are_healthy_and_counted(console):
    run = assert_untouched(Busy, batches(12), scale=2.0**22)
    skips = 22 - math.log2(run.trainer.precision_plugin.scaler.get_scale())
    assert skips >= 3
    assert run.trainer.callback_metrics["precision/skipped_steps"] == skips
    (counts, checked), *more = (message.splitlines() for message in console())
    assert (counts, more) == (f"precision-guard: 0 incidents, {skips:.0f} steps skipped by the loss scaler.", [])
    assert checked.startswith("  Compared with fp32")


def test_a_skip_at_a_high_scale_takes_no_second_pass():
    assert assert_untouched(Task, batches(), scale=2.0**22, guard=OverflowFallback()).model.calls == 8


def test_a_momentum_encoder_is_not_updated_by_the_check_of_a_skipped_step():
    class Momentum(Task):
        def __init__(self):
            super().__init__()
            self.slow = nn.Parameter(torch.zeros(16, 8), requires_grad=False)

        def loss(self, batch):
            self.slow.data = 0.9 * self.slow.data + 0.1 * self.net[0].weight.data
            return 2**10 * super().loss(batch)

    assert assert_untouched(Momentum, batches(), scale=2.0**10).model.calls == 8


@pytest.mark.parametrize("every_n_steps", [1, 100])
def test_a_cured_step_is_exact(every_n_steps):
    guard = assert_cured(Busy, batches(loud=[LOUD]), FIRST, guard=PrecisionGuard(every_n_steps=every_n_steps))
    (incident,) = guard.incidents
    assert (incident.step, incident.kind, incident.action) == (LOUD, "forward_overflow", "promoted")
    assert (incident.module, incident.op) == ("net.0", "linear")
    assert "self.net(x)" in line_of(incident)


def test_a_promotion_is_the_layer_in_fp32_and_nothing_else():
    class ByHand(Task):
        def loss(self, batch):
            with torch.autocast(DEVICE, torch.float16, enabled=self.global_step < LOUD):
                hidden = self.net[0](batch[0])
            return F.mse_loss(self.net[1:](hidden), batch[1])

    data = batches(loud=[LOUD])
    assert_identical(fit(Task(), data, PrecisionGuard()).state, fit(ByHand(), data).state)


def test_a_cure_that_fails_on_the_real_step_is_taken_back_and_nothing_is_applied():
    class Sabotaged(Task):
        def on_after_backward(self):
            if self.global_step == LOUD:
                self.net[4].weight.grad.fill_(math.nan)

    guard, data = PrecisionGuard(), batches(LOUD + 1, loud=[LOUD])
    run = fit(Sabotaged(), data, guard, scale=1.0)
    assert (guard.policy, [i.action for i in guard.incidents]) == ({}, ["dropped"])
    assert_identical(run.state["model"], fit(Task(), data[:LOUD], scale=1.0).state["model"])


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true"])
def test_a_drop_leaves_everything_as_it_was(precision):
    class Scheduled(Task):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 100), "interval": "step"}]

    guard, data = PrecisionGuard(), with_nan(batches(4), 3)
    run, shorter = fit(Scheduled(), data, guard, precision=precision), fit(Scheduled(), data[:3], precision=precision)
    for part in ("model", "optimizers", "scaler"):
        assert_identical(run.state[part], shorter.state[part])
    assert run.trainer.callback_metrics["loss_epoch"] == shorter.trainer.callback_metrics["loss_epoch"]
    assert run.trainer.global_step == run.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 4
    assert [(i.kind, i.module, i.action) for i in guard.incidents] == [("not_precision", None, "dropped")]


def test_skip_drops_the_step_and_prints_the_cure():
    guard, data = PrecisionGuard(on_overflow="skip"), batches(LOUD + 1, loud=[LOUD])
    assert_identical(fit(Task(), data, guard).state["model"], fit(Task(), data[:LOUD]).state["model"])
    assert guard.policy == {}
    assert guard.incidents[0].action == "dropped"
    assert "PrecisionGuard(policy={'net.0': 'fp32'})" in guard.incidents[0].message


def test_warn_changes_nothing():
    guard, data = PrecisionGuard(on_overflow="warn"), batches(loud=[LOUD])
    warned, plain = fit(Task(), data, guard), fit(Task(), data)
    assert not is_finite(plain.model)
    torch.testing.assert_close(warned.state, plain.state, rtol=0, atol=0, equal_nan=True)
    assert [(i.module, i.action) for i in guard.incidents] == [("net.0", "warned")]


def test_raise_stops_with_the_incident_and_clean_weights():
    guard, model = PrecisionGuard(on_overflow="raise"), Task()
    with pytest.raises(NumericalError, match=r"net\.0") as caught:
        fit(model, batches(loud=[LOUD]), guard)
    assert pickle.loads(pickle.dumps(caught.value)).incident == guard.incidents[0]
    assert is_finite(model)


def test_patience_counts_incurable_steps_in_a_row():
    fit(Task(), with_nan(batches(), 1, 2, 4, 5), PrecisionGuard(patience=3))
    with pytest.raises(NumericalError, match="3 steps in a row") as caught:
        fit(Task(), with_nan(batches(), 2, 3, 4), PrecisionGuard(patience=3))
    assert caught.value.incident.step == 4


@pytest.mark.parametrize(
    ("arguments", "policy"),
    [
        ({"fallback": "bf16"}, {"net.0": "bf16"}),
        ({"fallback": "fp32"}, FIRST),
        ({"scope": "model"}, {"": "bf16"}),
        ({"scope": "model", "fallback": "fp32"}, {"": "fp32"}),
    ],
)
def test_fallback_and_scope_choose_the_rung(arguments, policy):
    assert_cured(Task, batches(loud=[LOUD]), policy, guard=PrecisionGuard(**arguments))


def test_a_bf16_run_falls_back_to_fp32():
    class Log(nn.Module):
        def forward(self, x):
            return -(1 - (x.clamp(max=0) * 1e-3 - 1e-4).exp()).log()

    guard = PrecisionGuard(fallback="bf16")
    model = lambda: nn.Sequential(nn.Linear(8, 1), Log())  # noqa: E731
    assert_cured(lambda: Task(model), batches(), {"net.1": "fp32"}, at=0, guard=guard, precision="bf16-mixed")


def test_the_parts_together_are_the_guard():
    data, parts = batches(loud=[LOUD]), [RangeMonitor(every_n_steps=2), DriftMonitor(), OverflowFallback()]
    together, whole = fit(Task(), data, *parts), fit(Task(), data, PrecisionGuard())
    assert_identical(together.state, whole.state)
    assert together.trainer.callback_metrics.keys() == whole.trainer.callback_metrics.keys()
    assert parts[0].policy == parts[2].policy == FIRST
    assert_cured(Task, data, FIRST, guard=OverflowFallback())


@pytest.mark.parametrize("monitor", [RangeMonitor, DriftMonitor])
def test_a_monitor_never_changes_even_a_sick_run(monitor):
    data = batches(loud=[LOUD])
    watched, plain = fit(Task(), data, monitor(every_n_steps=1)), fit(Task(), data)
    torch.testing.assert_close(watched.state, plain.state, rtol=0, atol=0, equal_nan=True)


def test_replaying_lets_a_step_skip_its_side_effects():
    guard, seen = PrecisionGuard(), []

    class Counting(Task):
        def training_step(self, batch, batch_idx):
            if not guard.replaying:
                seen.append(batch_idx)
            return super().training_step(batch, batch_idx)

    assert fit(Counting(), batches(loud=[LOUD]), guard).model.calls > 8
    assert seen == list(range(8))


def leftovers(model, trainer):
    loop = trainer.fit_loop
    owners = [trainer.strategy, trainer.precision_plugin, loop, loop.epoch_loop, loop.epoch_loop.automatic_optimization]
    wrapped = [
        name
        for owner in (*owners, *model.modules())
        for name in vars(owner)
        if callable(getattr(type(owner), name, None))
    ]
    hooks = [hook for m in model.modules() for hook in (*m._forward_hooks, *m._forward_pre_hooks)]
    hooks += [call for call in [nn.Module._call_impl] if not call.__module__.startswith("torch.")]
    return wrapped + hooks + torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_another_exception_passes_through_and_nothing_is_left(precision, replay):
    failure = RuntimeError("the user's own")

    class Failing(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 2:
                raise failure
            return loss

    model = Failing(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    keys = list(model.state_dict())
    trainer = make_trainer(PrecisionGuard(every_n_steps=1, policy=FIRST, replay=replay), precision=precision)
    with pytest.raises(RuntimeError) as caught:
        trainer.fit(model, loader(batches()))
    assert caught.value is failure
    assert leftovers(model, trainer) == []
    assert list(model.state_dict()) == keys


def test_nothing_is_left_after_a_cure_and_the_guard_can_be_copied():
    guard = PrecisionGuard()
    run = fit(Task(), batches(loud=[LOUD]), guard)
    assert leftovers(run.model, run.trainer) == []
    assert pickle.loads(pickle.dumps(guard)).policy == copy.deepcopy(guard).policy == FIRST


def test_a_probe_that_fails_warns_once_and_changes_nothing(console):
    with mock.patch("precision_guard._probes.shadows.TapedCall.pairs", side_effect=TypeError("cannot be copied")):
        assert_untouched(lambda: Task(lambda: nn.Linear(8, 1), SGD), batches())
    (message,) = console()
    assert "cannot be copied" in message


def test_a_promotion_that_runs_out_of_memory_is_taken_back():
    class Hungry(nn.Linear):
        def forward(self, x):
            if not torch.is_autocast_enabled(x.device.type):
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(x)

    model = lambda: nn.Sequential(Hungry(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))  # noqa: E731
    assert_cured(lambda: Task(model), batches(loud=[LOUD]), {"": "bf16"}, guard=PrecisionGuard(shadow_layers=()))


def test_a_cure_whose_replay_raises_is_taken_back():
    class Picky(Task):
        def on_after_backward(self):
            assert "forward" not in vars(self.net[0]), "this hook takes no promoted layer"

    guard = PrecisionGuard()
    assert is_finite(fit(Picky(), batches(loud=[LOUD]), guard).model)
    assert (guard.policy, [i.action for i in guard.incidents]) == ({}, ["dropped"])


@pytest.mark.parametrize("replay", [True, False])
def test_a_cure_outlives_an_unrelated_fault(replay):
    class Unlucky(Task):
        def loss(self, batch):
            is_inside = torch.tensor(float(self.global_step < 8))
            return super().loss(batch) * (1e-4 if self.global_step == 0 else 1) * (1 + is_inside.log())

    guard = PrecisionGuard(replay=replay)
    fit(Unlucky(), batches(10, loud=range(2, 7)), guard)
    assert guard.policy == FIRST
    assert (guard.incidents[-1].op, "diverge" in guard.incidents[-1].message) == ("log", False)


def test_a_batch_is_freed_without_the_garbage_collector():
    alive = []

    class Watch(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            assert all(reference() is None for reference in alive[:-1])
            alive.append(weakref.ref(batch[0]))

    class Copying(Task):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [tensor.clone() for tensor in batch]

    gc.disable()
    try:
        fit(Copying(), batches(), PrecisionGuard(every_n_steps=2), Watch())
    finally:
        gc.enable()
    assert len(alive) == 8


def test_a_sample_leaves_nothing_to_the_garbage_collector():
    left = []

    class Collector(pl.Callback):
        def on_train_batch_start(self, *_):
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL)

        def on_train_batch_end(self, *_):
            gc.collect()
            gc.set_debug(0)
            left.extend(type(item) for item in gc.garbage if type(item).__module__.startswith("precision_guard"))
            gc.garbage.clear()

    try:
        fit(Task(), batches(2), PrecisionGuard(every_n_steps=1), Collector(), logger=True)
    finally:
        gc.set_debug(0)
    assert left == []


def test_a_step_that_cannot_run_twice_leaves_its_skips_to_the_scaler(console):
    class Once(Task):
        def training_step(self, batch, batch_idx):
            if self.calls > batch_idx:
                raise torch.OutOfMemoryError("out of memory")
            return 2**12 * super().training_step(batch, batch_idx)  # So that low scales overflow, which are examined.

    assert_untouched(Once, batches(), scale=2.0**10)
    assert not [message for message in console() if "out of memory" in message]
    guard = PrecisionGuard()
    assert is_finite(fit(Once(), batches(loud=[LOUD]), guard).model)
    assert [(i.kind, i.action) for i in guard.incidents] == [("unknown", "dropped")]


class Recurrent(nn.Module):
    """Keeps state in an attribute that it makes as it goes, in a frozen parameter, and in a late buffer."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.register_buffer("queue", torch.zeros(2**15, 16))
        self.outputs = []

    def forward(self, x):
        x = F.layer_norm(x, (16,)) + 0.1 * getattr(self, "hidden", 0) - self.mean + 0.01 * len(self.outputs)
        self.hidden = x.detach()
        self.outputs.append({"mean": self.hidden.mean()})
        self.mean.data = 0.5 * self.mean.data + 0.5 * self.hidden.mean(0)
        if len(self.outputs) > LOUD:
            self.queue.data[:16] += self.hidden
        return x


def recurrent():
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), Recurrent(), nn.Linear(16, 1)))


@pytest.mark.parametrize("at", [0, LOUD])
def test_state_outside_buffers_is_rolled_back(at):
    assert_untouched(recurrent, batches(), scale=2.0**20)
    assert_cured(recurrent, batches(loud=[at]), FIRST, at=at)


def test_a_batch_with_slots_is_rolled_back():
    @dataclasses.dataclass(slots=True)
    class Batch:
        x: torch.Tensor
        y: torch.Tensor

    class Shifting(Task):
        def loss(self, batch):
            batch.x.add_(1)
            batch.y = batch.y + 1
            return super().loss((batch.x, batch.y))

    assert_cured(Shifting, [Batch(*pair) for pair in batches(loud=[LOUD])], FIRST)


def test_a_lazy_norm_is_not_poisoned_by_its_first_batch():
    model = Task(lambda: nn.Sequential(nn.Linear(8, 16), nn.LazyBatchNorm1d(), nn.Linear(16, 1)))
    assert is_finite(fit(model, batches(loud=[0]), PrecisionGuard()).model)
    assert model.net[1].num_batches_tracked == 8


def test_a_cure_in_the_step_that_initialises_lazy_layers_is_exact():
    model = lambda: nn.Sequential(nn.Linear(8, 16), nn.LazyBatchNorm1d(), nn.LazyLinear(1))  # noqa: E731
    assert_cured(lambda: Task(model), batches(loud=[0]), FIRST, at=0)


@pytest.mark.parametrize("loudness", [3000, 60000])
def test_an_fp16_running_variance_that_overflows_is_reported_and_kept_finite(loudness):
    guard, data = PrecisionGuard(shadow_layers=()), batches()
    data[LOUD][0].sign_().mul_(loudness)
    assert is_finite(fit(Task(optimizer=lambda p: torch.optim.SGD(p, lr=0.01)), data, guard, precision="16-true").model)
    assert any(i.module == "net.1" and "running_var" in i.message for i in guard.incidents)
