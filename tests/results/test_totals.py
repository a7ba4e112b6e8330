"""Sums that grow from batch to batch."""

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import SGD, Evaluated, assert_untouched, batches, fit, line_of

BF16 = {"precision": "bf16-mixed", "num_sanity_val_steps": 0}


def in_place(self, term):
    self.total += term.sum()


def anew(self, term):
    self.total = (self.total + term.sum().float()).to(term.dtype)


def in_a_dict(self, term):
    self.totals["all"] = self.totals.get("all", 0) + term.sum()


def by_class(self, term):
    if "all" not in self.totals:
        self.totals["all"] = term.new_zeros(2)
    self.totals["all"].index_add_(0, torch.tensor([1], device=term.device), term)


def in_a_slot(self, term):
    self.totals.setdefault("all", term.new_zeros(2))[1] += term.sum()


class Summing(Evaluated):
    def __init__(self, add, *, trains=False, period=10_000):
        super().__init__(lambda: nn.Linear(8, 1), SGD)
        self.add, self.trains, self.period = add, trains, period
        self.errors = []
        self.start()

    def start(self):
        self.total, self.totals, self.exact = 0.0, {}, 0.0

    def note(self, batch, batch_idx):
        if batch_idx % self.period == 0:
            self.start()
        self.add(self, term := self.net(batch[0])[0].detach().sigmoid())
        self.exact += term.item()
        self.errors.append(abs(float(self.totals["all"].sum() if self.totals else self.total) / self.exact - 1))

    def training_step(self, batch, batch_idx):
        if self.trains:
            self.note(batch, batch_idx)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.note(batch, batch_idx)


@pytest.mark.parametrize("add", [in_place, in_a_dict, by_class, in_a_slot])
@pytest.mark.parametrize("trains", [True, False])
def test_a_total_is_never_wrong_by_a_hundredth(add, trains):
    data, validation = (batches(160), None) if trains else (batches(1), batches(160))
    arguments = BF16 | {"validation": validation, "max_epochs": 2}
    assert max(fit(Summing(add, trains=trains), data, **arguments).model.errors) > 0.015
    model = fit(Summing(add, trains=trains), data, guard := PrecisionGuard(), **arguments).model
    (incident,) = guard.incidents
    assert (max(model.errors) < 0.01, len(model.errors), incident.kind) == (True, 320, "lost_updates")
    assert "self.total" in line_of(incident)


def test_a_total_that_is_cast_back_by_hand_is_cured_too():
    model = fit(Summing(anew), batches(1), PrecisionGuard(), validation=batches(300), **BF16).model
    assert max(model.errors) < 0.01


def test_an_fp16_total_is_cured_later():
    model = fit(Summing(in_place), batches(1), guard := PrecisionGuard(), validation=batches(300)).model
    assert (max(model.errors) < 0.01, [incident.batch_idx for incident in guard.incidents]) == (True, [128])


def test_the_cure_holds_in_another_run():
    guard = PrecisionGuard(policy={"": "fp32-total(total)"})
    model = fit(Summing(in_place), batches(1), guard, validation=batches(100), **BF16).model
    assert (max(model.errors) < 1e-4, guard.incidents) == (True, [])


@pytest.mark.parametrize("trains", [True, False])
def test_a_total_that_starts_anew_after_a_few_terms_is_left_alone(trains, console):
    assert_untouched(lambda: Summing(in_place, trains=trains, period=9), batches(20), validation=batches(20), **BF16)
    assert console() == []


def test_a_sum_with_a_constant_is_no_total(console):
    def beside(self, term):
        self.total = self.totals.setdefault("all", term.new_full((), 50)) + term.sum()

    assert_untouched(lambda: Summing(beside, trains=True), batches(20), **BF16)
    assert console() == []


def test_a_layer_that_reads_its_total_is_promoted_with_it():
    class Centering(nn.Module):
        total, count = 0, 0

        def forward(self, x):
            self.total, self.count = self.total + x.detach().abs().mean(0), self.count + 1
            return x - self.total / self.count

    model = Evaluated(lambda: nn.Sequential(Centering(), nn.Linear(8, 1)), SGD)
    fit(model, batches(400), guard := PrecisionGuard(), precision="bf16-true")
    assert (guard.policy["net.0"], "" in guard.policy) == ("own-fp32+fp32-total(total)", False)
    assert (model.net[0].total / 400 - (2 / torch.pi) ** 0.5).abs().max() < 0.03


def compute_term(batch):
    return (batch[0].abs().mean(0) / 4 + 0.75).bfloat16()


def compute_exact_total(data):
    return sum(compute_term(batch).double() for batch in data)


def assert_close_to_exact(total, data):
    assert total.dtype is torch.bfloat16
    assert ((total.cpu() - compute_exact_total(data)) / compute_exact_total(data)).abs().max() < 0.015


class Accumulating(Evaluated):
    """`total` is a row of `table`. It is a buffer or a plain attribute."""

    def __init__(self, is_buffer=True, add=torch.Tensor.add_):
        super().__init__(lambda: nn.Linear(8, 1), SGD)
        self.add, self.table = add, torch.zeros(3, 8, dtype=torch.bfloat16)
        (self.register_buffer if is_buffer else self.__setattr__)("total", self.table[1])
        self.observed = set()

    def training_step(self, batch, batch_idx):
        self.total = self.add(self.total, compute_term(batch))
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        self.observed.add((id(self.total), self.total.dtype, self.total.data_ptr()))
        self.product = self.total @ torch.eye(8, dtype=torch.bfloat16)


@pytest.mark.parametrize("is_buffer", [True, False])
def test_total_keeps_its_dtype_storage_and_identity_between_steps(is_buffer):
    model = Accumulating(is_buffer)
    expected = {(id(model.total), torch.bfloat16, model.total.data_ptr())}
    fit(model, data := batches(400), guard := PrecisionGuard(), **BF16)
    assert (model.observed, len(guard.incidents)) == (expected, 1)
    assert_close_to_exact(model.table[1], data)
    assert not model.table[::2].any()


@pytest.mark.parametrize("is_buffer", [True, False])
def test_total_that_each_step_replaces_stays_in_bf16(is_buffer):
    model = fit(Accumulating(is_buffer, torch.add), data := batches(400), PrecisionGuard(), **BF16).model
    assert {dtype for _, dtype, _ in model.observed} == {torch.bfloat16}
    assert_close_to_exact(model.total, data)


@pytest.mark.parametrize("is_buffer", [True, False])
@pytest.mark.parametrize("resets_in_place", [True, False])
def test_total_that_each_epoch_resets_keeps_its_cure(is_buffer, resets_in_place):
    class Resetting(Accumulating):
        def on_train_epoch_start(self):
            self.total = self.total.zero_() if resets_in_place else torch.zeros_like(self.total)

    model = fit(Resetting(is_buffer), data := batches(300), PrecisionGuard(), max_epochs=2, **BF16).model
    assert_close_to_exact(model.total, data)


def test_view_that_step_reads_sees_the_new_total():
    class Reading(Accumulating):
        def loss(self, batch):
            assert torch.equal(self.table[1], self.total)
            return super().loss(batch)

    fit(Reading(), batches(40), guard := PrecisionGuard(), **BF16)
    assert [incident.kind for incident in guard.incidents] == ["lost_updates"]


def test_view_that_step_keeps_follows_the_total():
    class Keeping(Accumulating):
        def training_step(self, batch, batch_idx):
            if batch_idx == 30:
                self.view = self.total[2:4]
            return super().training_step(batch, batch_idx)

    model = fit(Keeping(), batches(40), guard := PrecisionGuard(), **BF16).model
    assert (len(guard.incidents), model.view.data_ptr()) == (1, model.total[2:4].data_ptr())


def test_step_may_reset_total_through_view_outside_the_model():
    class Resetting(Accumulating):
        def loss(self, batch):
            if self.global_step == 30:
                view.zero_()
            return super().loss(batch)

    view = (model := Resetting()).total.detach()
    fit(model, data := batches(40), guard := PrecisionGuard(), **BF16)
    assert len(guard.incidents) == 1
    assert_close_to_exact(model.total, data[31:])


@pytest.mark.parametrize("hook", ["on_before_zero_grad", "on_before_backward", "on_after_backward"])
def test_hook_inside_step_may_mix_total_with_bf16(hook):
    def compute_mean(self, *_):
        if self.global_step == 30:
            self.mean.lerp_(self.total, 1.0)
            self.projection = self.total @ torch.eye(8, dtype=torch.bfloat16)

    model = type("Mixing", (Accumulating,), {hook: compute_mean})()
    model.mean = torch.zeros(8, dtype=torch.bfloat16)
    fit(model, data := batches(40), guard := PrecisionGuard(), **BF16)
    assert len(guard.incidents) == 1
    assert_close_to_exact(model.mean, data[:31])
    assert_close_to_exact(model.projection.bfloat16(), data[:31])


@pytest.mark.parametrize("window", [1, 2])
def test_dropped_window_leaves_total_and_its_digits_unchanged(window):
    data = batches(300)
    data[201][1][0] = torch.nan
    kept = data[: 202 - window] + data[202:]
    arguments = BF16 | {"accumulate_grad_batches": window}
    fit(Accumulating(), data, guard := PrecisionGuard(), **arguments)
    fit(Accumulating(), kept, baseline := PrecisionGuard(), **arguments)
    assert guard.state_dict()["buffers"] == baseline.state_dict()["buffers"]


def test_averaged_model_accepts_cured_buffer():
    class Averaging(Accumulating):
        def on_train_batch_end(self, *_):
            average.update_parameters(self)

    model = Averaging()
    average = torch.optim.swa_utils.AveragedModel(Averaging(), use_buffers=True)
    fit(model, batches(40), guard := PrecisionGuard(), **BF16)
    assert (bool(guard.policy), average.module.total.dtype, int(average.n_averaged)) == (True, torch.bfloat16, 40)
