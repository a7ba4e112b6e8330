"""Finding updates that round away, under a guard with no arguments."""

import copy
import importlib
from functools import partial

import optimi
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import LinearLR, OneCycleLR

from precision_guard import PrecisionGuard
from tests.cures.updates.optimizers import Handwritten, error_of, exact_values, stochastic, train, unseen, weights
from tests.training import DEVICE, Task, assert_identical, batches, fit

run = partial(fit, precision="bf16-true")


def wide():
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.Linear(64, 1))


def found(guard):
    return [(incident.step, incident.action) for incident in guard.incidents]


def assert_left_alone(make_model, steps=8):
    guard = PrecisionGuard()
    guarded = run(make_model(), batches(steps), guard)
    assert guard.incidents == []
    assert_identical(guarded.state, run(make_model(), batches(steps)).state)


class Warming(Task):
    def __init__(self, peak, how):
        super().__init__(wide, partial(torch.optim.AdamW, lr=peak))
        self.peak, self.how = peak, how

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.how == "by hand":
            return optimizer
        if self.how == "linear":
            scheduler = LinearLR(optimizer, 1e-6, total_iters=5000)
        else:
            scheduler = OneCycleLR(optimizer, self.peak, total_steps=5000, div_factor=1000, cycle_momentum=False)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        if self.how == "by hand":
            optimizer.param_groups[0]["lr"] = self.peak * self.global_step / 5000


@pytest.mark.parametrize("how", ["linear", "one cycle", "by hand"])
def test_a_warm_up_is_judged_at_once_by_its_peak(how):
    run(Warming(1e-5, how), batches(3), guard := PrecisionGuard())
    assert (found(guard), set(guard.policy)) == ([(1, "promoted")], {"net.0", "net.2", "net.3"})
    assert_left_alone(partial(Warming, 1e-2, how))


def test_a_model_that_loses_most_of_its_updates_is_cured_though_no_tensor_is_stuck():
    make = partial(Handwritten, write=lambda weight, step, _: weight.add_(step), lr=5e-5)
    shapes = partial(weights, shapes=[(48, 96)])
    assert error_of(make, guard := PrecisionGuard(), make_weights=shapes, after=5) < 0.01
    assert (found(guard), "100%" in guard.incidents[0].message) == ([(3, "promoted")], False)


def test_a_bias_whose_gradient_is_only_rounding_noise_is_no_fault():
    assert_left_alone(partial(Task, optimizer=partial(torch.optim.SGD, lr=0.1)))


def test_a_single_number_that_is_stuck():
    class Tempered(Task):
        def __init__(self):
            super().__init__(lambda: nn.Linear(8, 1, bias=False), partial(torch.optim.Adam, lr=2e-3))
            self.temperature = nn.Parameter(torch.tensor(2.66))

        def loss(self, batch):
            return super().loss(batch) * self.temperature

    model = run(Tempered(), batches(40), guard := PrecisionGuard()).model
    assert (guard.policy[""], model.temperature < 2.62) == ("fp32-updates(temperature)", True)


class HalfSilent(Task):
    """Half of the inputs are always zero, so only a decay moves their weights."""

    def __init__(self, optimizer):
        super().__init__(lambda: nn.Linear(8, 4, bias=False), optimizer)

    def loss(self, batch):
        return (self.net(batch[0] * (torch.arange(8, device=self.device) < 4)) - 3 * batch[1]).square().mean()

    def silent_size(self):
        return self.net.weight[:, 4:].float().abs().sum().item()


DECAYS = {
    "default": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.07),
    "foreach": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.07, foreach=True),
    "fused": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.07, fused=True),
    "one write": partial(Handwritten, write=lambda w, step, _: w.copy_(w.float() * 0.9986 + step), lr=0.02),
}


@pytest.mark.parametrize("name", DECAYS)
def test_a_weight_decay_that_is_lost_beside_steps_that_land(name):
    guard, model = PrecisionGuard(), partial(HalfSilent, DECAYS[name])
    start, exact = model().silent_size(), fit(model(), batches(60), precision="32-true").model.silent_size()
    shrunk = [
        (start - run(model(), batches(60), *more).model.silent_size()) / (start - exact) for more in ([], [guard])
    ]
    assert shrunk == [pytest.approx(0, abs=0.03), pytest.approx(0.95, abs=0.05)]
    assert (found(guard), "as a weight decay does" in guard.incidents[0].message) == ([(3, "promoted")], True)


def test_a_lost_operation_of_another_form():
    def with_a_pull(weight, step, _):
        weight.add_(step).lerp_(torch.full_like(weight, -0.05), 8e-4)

    model = weights(torch.bfloat16, [(48, 96)])
    model[0].data.abs_().add_(0.25)
    train(model, Handwritten(model, with_a_pull, lr=0.01), guard := PrecisionGuard(), range(5))
    assert [(i.action, i.op) for i in guard.incidents] == [("promoted", "lerp")]


def test_a_slight_decay_is_no_fault_even_where_it_is_all_that_moves_most_rows():
    class Embedding(Task):
        def __init__(self):
            super().__init__(lambda: nn.Embedding(5000, 8), partial(torch.optim.AdamW, lr=0.03))

        def loss(self, batch):
            return (self.net.weight[7:9].sum(0) * batch[0]).square().mean()

    assert_left_alone(Embedding)


def test_a_decay_in_a_hook_is_reported_and_not_called_cured():
    class Decaying(HalfSilent):
        def on_train_batch_end(self, *_):
            self.net.weight.data.mul_(0.9986)

    run(Decaying(partial(torch.optim.Adam, lr=0.02)), batches(20), guard := PrecisionGuard())
    assert (found(guard), guard.policy) == ([(3, "warned")], {})
    assert "outside the optimizer's step" in guard.incidents[0].message


class WithFrozen(Task):
    def __init__(self, touch):
        super().__init__(lambda: nn.Linear(8, 1), partial(torch.optim.Adam, lr=0.02))
        self.base, self.touch = nn.Linear(32, 32).requires_grad_(False), touch
        self.twin = copy.deepcopy(self.base)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.touch(self, batch_idx)


def test_a_frozen_weight_that_rounding_moves():
    def merge_and_unmerge(module, index):
        adapter = torch.randn(32, 32, generator=torch.Generator().manual_seed(index)).to(module.base.weight) / 10
        module.base.weight.add_(adapter).sub_(adapter)

    run(WithFrozen(merge_and_unmerge), batches(), guard := PrecisionGuard())
    assert [(i.module, i.action, "rounding alone moves" in i.message) for i in guard.incidents] == [
        ("base", "warned", True)
    ]


def test_the_average_of_a_frozen_weight_loses_nothing():
    assert_left_alone(partial(WithFrozen, lambda m, _: m.twin.weight.mul_(0.999).add_(m.base.weight, alpha=0.001)))


class Thawing(Task):
    def __init__(self):
        super().__init__(wide, partial(torch.optim.AdamW, lr=1e-5))

    def on_train_epoch_start(self):
        self.net[:3].requires_grad_(self.current_epoch > 0)


def test_a_layer_that_is_thawed_late_is_looked_at_then_and_a_resumed_run_agrees():
    guard, saving = PrecisionGuard(), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = run(Thawing(), batches(10), guard, saving, max_epochs=2, enable_checkpointing=True)
    assert (found(guard), set(guard.policy)) == ([(3, "promoted"), (10, "promoted")], {"net.0", "net.2", "net.3"})
    resumed = run(Thawing(), batches(10), PrecisionGuard(), max_epochs=2, ckpt_path="epoch=0.ckpt")
    assert_identical(resumed.state["optimizers"], whole.state["optimizers"])


def dithered(weight, step, _):
    spacing = 2.0 ** (weight.float().abs().log2().floor() - 7)
    weight.copy_(weight.float() + step + (torch.rand_like(spacing) - 0.5) * spacing)


def with_a_remainder(weight, step, state):
    exact = weight.float() + state.get("rest", 0) + step
    state["rest"] = (exact - weight.copy_(exact)).to(weight.dtype)


def hidden(write):
    """An optimizer whose arithmetic is compiled."""

    class Hidden(Handwritten):
        def __init__(self, weights, lr=2e-5):
            super().__init__(weights, torch.compile(write, backend="aot_eager"), lr)

    return Hidden


def library(module, name, **options):
    return lambda weights: getattr(importlib.import_module(module), name)(weights, 2e-5, **options)


integration = partial(pytest.param, marks=pytest.mark.integration)
COMPENSATING = [
    pytest.param(partial(optimi.AdamW, lr=2e-5, kahan_sum=True), id="optimi"),
    pytest.param(partial(optimi.Lion, lr=2e-5, kahan_sum=True, foreach=True), id="optimi, foreach"),
    *(pytest.param(partial(Handwritten, write=w), id=w.__name__) for w in (stochastic, dithered, with_a_remainder)),
    *(pytest.param(hidden(write), id=f"compiled {write.__name__}") for write in (stochastic, with_a_remainder)),
    integration(library("torchao.optim", "AdamW8bit", bf16_stochastic_round=True), id="torchao"),
]


@pytest.mark.parametrize("make", COMPENSATING)
def test_an_optimizer_that_compensates_is_left_alone(make, console):
    ends = []
    for guard in (None, PrecisionGuard(every_n_steps=2)):
        torch.manual_seed(0)
        model = weights(torch.bfloat16)
        train(model, optimizer := make(list(model)), guard)
        ends.append(exact_values(model, optimizer))
    assert (guard.incidents, console(), torch.equal(*ends)) == ([], [], True)


LOSING = [
    pytest.param(hidden(lambda weight, step, _: weight.add_(step)), id="compiled"),
    pytest.param(partial(Handwritten, write=lambda w, step, _: torch.add(w, step, out=w)), id="out"),
    pytest.param(partial(Handwritten, write=lambda w, step, _: w.__setitem__(..., w + step)), id="setitem"),
    pytest.param(partial(Handwritten, write=lambda w, step, _: w.add_(step[..., :1])), id="broadcast"),
    pytest.param(partial(torch.optim.SGD, lr=1e-6, momentum=0.9, weight_decay=0.1), id="coupled decay"),
    pytest.param(partial(torch.optim.Adafactor, lr=2e-4), id="adafactor"),
    integration(library("torchao.optim", "AdamW8bit"), id="torchao"),
    integration(library("bitsandbytes.optim", "AdamW8bit"), id="bitsandbytes"),
]


@pytest.mark.parametrize("make", LOSING)
def test_an_optimizer_that_loses_its_updates_is_cured_after_two(make):
    assert error_of(make, guard := PrecisionGuard(), after=3) < 0.01
    assert found(guard) == [(1, "promoted")]


def test_an_optimizer_that_cannot_be_judged_is_said_to_be_so_once(console):
    model = weights(torch.bfloat16)
    train(model, Handwritten(model, unseen), guard := PrecisionGuard(every_n_steps=2))
    assert (guard.incidents, ["Handwritten are not checked" in message for message in console()]) == ([], [True])


def test_a_healthy_run_is_followed_for_one_step_of_a_sample():
    class Counting(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if torch.overrides.has_torch_function((torch.zeros(1, device=DEVICE),)):
                followed.append(batch_idx)

    followed = []
    run(Counting(wide, partial(torch.optim.Adam, lr=0.02)), batches(24), PrecisionGuard(every_n_steps=20))
    assert followed == [1, 17, 21]


SELECTIONS = {
    "clamp": lambda weight, step, _: weight.copy_((weight + step).clamp(-5, 5)),
    "where": lambda weight, step, _: weight.copy_(torch.where(step.isnan(), weight, weight + step)),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_an_update_that_passes_through_a_selection(name):
    make = partial(Handwritten, write=SELECTIONS[name])
    assert error_of(make, guard := PrecisionGuard(), after=5) < 0.01
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [("lost_updates", "promoted")]
    assert_left_alone(lambda: Task(wide, partial(make, lr=1e-2)))


def test_a_weight_that_never_trains_does_not_keep_the_look_open():
    class Unused(Task):
        def on_before_optimizer_step(self, _):
            if torch.overrides.has_torch_function((torch.zeros(1, device=DEVICE),)):
                followed.append(self.global_step)

    followed, model = [], Unused(wide, partial(torch.optim.Adam, lr=0.02))
    model.unused, model.frozen = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    run(model, batches(24), PrecisionGuard(every_n_steps=20))
    assert followed == [1, 17, 21]


class Late(Task):
    """Its second head is first used in step 12."""

    def __init__(self):
        super().__init__(wide, partial(torch.optim.AdamW, lr=1e-5))
        self.second = nn.Linear(8, 64)

    def loss(self, batch):
        return super().loss(batch) + (self.second(batch[0]).square().mean() if self.global_step >= 12 else 0)


def test_a_resumed_run_waits_for_the_same_weights():
    guard, saving = PrecisionGuard(), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = run(Late(), batches(8), guard, saving, max_epochs=2, enable_checkpointing=True)
    assert (found(guard), "second" in guard.policy) == ([(1, "promoted"), (12, "promoted")], True)
    resumed = run(Late(), batches(8), PrecisionGuard(), max_epochs=2, ckpt_path="epoch=0.ckpt")
    assert_identical(resumed.state["optimizers"], whole.state["optimizers"])


def test_a_cure_that_the_loop_goes_past_leaves_the_policy():
    class SavedStep(Task):
        def configure_optimizers(self):
            self.take_step = (optimizer := super().configure_optimizers()).step
            return optimizer

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.take_step()

    (model := SavedStep(wide, partial(torch.optim.AdamW, lr=1e-5))).automatic_optimization = False
    run(model, batches(), guard := PrecisionGuard())
    assert [incident.action for incident in guard.incidents[:2]] == ["promoted", "warned"]
    assert (guard.policy, "cannot reach 6" in guard.incidents[1].message) == ({}, True)


def test_slow_weights_in_a_hook_are_reported_since_they_undo_the_cure():
    class Slow(Task):
        def on_train_start(self):
            self.slow = [weight.detach().clone() for weight in self.parameters()]

        def on_train_batch_end(self, *_):
            for weight, slow in zip(self.parameters(), self.slow, strict=True) if self.global_step % 5 == 0 else ():
                weight.data.copy_(slow.lerp_(weight.data, 0.5))

    run(Slow(wide, partial(torch.optim.AdamW, lr=2e-5)), batches(20), guard := PrecisionGuard())
    assert found(guard)[:2] == [(1, "promoted"), (4, "warned")]
    assert "rounded again" in guard.incidents[1].message
    assert "outside the optimizer's step" in guard.incidents[1].message


def test_a_weight_whose_decay_in_a_hook_was_reported_is_still_cured_later():
    class Decaying(HalfSilent):
        def on_train_batch_end(self, *_):
            self.net.weight.data.mul_(0.9986)
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.02 if self.global_step < 10 else 1e-5

    run(Decaying(partial(torch.optim.Adam, lr=0.02)), batches(22), guard := PrecisionGuard())
    assert found(guard) == [(3, "warned"), (19, "promoted")]
