"""Modules with every kind of state, against twins that no guard has run again."""

import array
import collections
import functools
import io
import math
import queue
import random
import threading
import types

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import (
    DEVICE,
    FIRST,
    LOUD,
    SGD,
    PolicyFrom,
    Task,
    assert_cured,
    assert_identical,
    assert_untouched,
    batches,
    beyond_rollback,
    fit,
    is_finite,
    loader,
    make_trainer,
)


def counted(box, value):
    box[0] += 1
    return box[0]


def in_place(tensor, value):
    return tensor.data.mul_(0.5).add_(value).sum().item()


def in_array(values, value):
    values += value
    return values.sum()


def grown(add):
    def use(items, value):
        add(items, value)
        return len(items) + sum(items.values() if isinstance(items, dict) else items)

    return use


def rotated(items, value):
    items.append(value)
    return items.pop(0) + items[len(items) // 2]


# For each kind of state: how it is made, and how a step changes it and gets a number from it.
STATES = {
    "counter": (lambda: [0], counted),
    "list": (list, grown(list.append)),
    "long list": (lambda: [0.0] * 20_000, grown(list.append)),
    "long queue": (lambda: list(np.linspace(0, 1, 20_000)), rotated),
    "deque": (lambda: collections.deque(maxlen=3), grown(collections.deque.append)),
    "set": (set, grown(set.add)),
    "array": (lambda: array.array("d"), grown(array.array.append)),
    "dict": (collections.Counter, grown(lambda items, value: items.update({len(items) // 2: value}))),
    "tensor": (lambda: torch.zeros(3), in_place),
    "large tensor": (lambda: torch.zeros(2**21), in_place),
    "frozen weight": (
        lambda: nn.Linear(2, 2).requires_grad_(False),
        lambda layer, value: in_place(layer.weight, value),
    ),
    "untrained weight": (lambda: nn.Linear(2, 2), lambda layer, value: in_place(layer.bias, value)),
    "numpy": (lambda: np.zeros(3), in_array),
    "torch generator": (lambda: torch.Generator().manual_seed(1), lambda g, _: torch.rand(1, generator=g).item()),
    "numpy generator": (lambda: np.random.default_rng(1), lambda generator, _: generator.random()),
    "old numpy generator": (lambda: np.random.RandomState(1), lambda generator, _: generator.randn()),
    "python generator": (lambda: random.Random(1), lambda generator, _: generator.gauss(0, 1)),
}


class Slotted:
    __slots__ = ("state",)

    def __init__(self, state):
        self.state = state

    def get(self):
        return self.state


# For each way to hold it: how it is wrapped, and how it is reached.
HOLDERS = {
    "attribute": (lambda state: state, lambda held: held),
    "dict": (lambda state: {"a": [state]}, lambda held: held["a"][0]),
    "tuple": (lambda state: (state,), lambda held: held[0]),
    "object": (lambda state: types.SimpleNamespace(state=state), lambda held: held.state),
    "slots": (Slotted, lambda held: held.state),
    "method": (lambda state: Slotted(state).get, lambda held: held()),
    "closure": (lambda state: lambda: state, lambda held: held()),
    "partial": (lambda state: functools.partial(lambda kept: kept, state), lambda held: held()),
}


class Stateful(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.steps = mix, 0
        for index, (state, holder) in enumerate(mix):
            setattr(self, f"held_{index}", HOLDERS[holder][0](STATES[state][0]()))

    def read(self, value):
        self.steps += 1
        held = (HOLDERS[holder][1](getattr(self, f"held_{index}")) for index, (_, holder) in enumerate(self.mix))
        return [self.steps, *(STATES[state][1](item, value) for (state, _), item in zip(self.mix, held, strict=True))]

    def forward(self, x):
        return x + sum(self.read(x.detach().float().mean().item())) % 0.25


def stateful(mix):
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), Stateful(mix), nn.Linear(16, 1)), SGD)


def assert_twins(mix, data, guard, twin_callbacks, **arguments):
    guarded, twin = fit(stateful(mix), data, guard, **arguments), fit(stateful(mix), data, *twin_callbacks, **arguments)
    assert_identical(guarded.state, twin.state)
    assert guarded.model.net[2].read(0.5) == twin.model.net[2].read(0.5)
    return guarded


mixes = st.lists(st.tuples(st.sampled_from(list(STATES)), st.sampled_from(list(HOLDERS))), min_size=1, max_size=5)


@settings(max_examples=10)
@given(mixes, st.sampled_from(["16-mixed", "bf16-true"]))
def test_a_healthy_run_equals_its_twin(mix, precision):
    guard = PrecisionGuard(every_n_steps=2)
    run = assert_twins(mix, batches(4), guard, [], precision=precision)
    assert run.model.net[2].steps == 4 + 1
    assert {incident.kind for incident in guard.incidents} <= {"lost_updates"}


@settings(max_examples=25)
@given(mixes, st.integers(1, 3))
def test_a_cured_run_equals_its_twin(mix, at):
    guard = PrecisionGuard()
    assert_twins(mix, batches(5, loud=[at]), guard, [PolicyFrom(at, FIRST)])
    assert (guard.policy, "not exact" in guard.incidents[0].message) == (FIRST, False)


@pytest.mark.parametrize("state", STATES)
def test_a_dropped_step_leaves_no_nan_in_any_state(state):
    data = batches(4)
    data[2][0][0, 0] = math.nan
    guard = PrecisionGuard()
    assert math.isfinite(sum(fit(stateful([(state, "object")]), data, guard).model.net[2].read(0.5)))
    assert [incident.step for incident in guard.incidents] == [2]


def test_a_write_that_no_snapshot_foresaw_is_called_inexact_once():
    class Late(Task):
        def __init__(self):
            super().__init__()
            self.table = torch.zeros(2**22)

        def loss(self, batch):
            if self.global_step >= LOUD:
                self.table.data[0] += 1
            return super().loss(batch)

    guard = PrecisionGuard()
    assert fit(Late(), batches(LOUD + 1, loud=[LOUD]), guard).model.table[0] == 2
    assert "not exact: the step changes a Tensor" in guard.incidents[0].message


class Recorder:
    def __init__(self):
        self.lock, self.values = threading.Lock(), []

    def add(self, value):
        self.values.append(value)
        return len(self.values)


STREAMS = {
    "generator": (lambda: (index for index in range(99)), next),
    "bound method": (lambda: iter(range(99)).__next__, lambda take: take()),
    "in a tuple": (lambda: (iter(range(99)),), lambda held: next(held[0])),
    "in a dict": (lambda: {"rows": iter(range(99))}, lambda held: next(held["rows"])),
    "file": (io.StringIO, lambda file: print(1, file=file) or file.tell()),
    "queue": (queue.Queue, lambda items: items.put(1) or items.qsize()),
    "shared with threads": (Recorder, lambda recorder: recorder.add(1)),
}


class Streaming(Task):
    def __init__(self, name):
        super().__init__(optimizer=functools.partial(torch.optim.SGD, lr=0.1))
        self.name, self.stream = name, STREAMS[name][0]()

    def loss(self, batch):
        return super().loss(batch) * (1 + 0.01 * STREAMS[self.name][1](self.stream))


@pytest.mark.parametrize("name", STREAMS)
def test_a_step_that_uses_a_stream_is_checked_and_not_run_again(name, console):
    run = assert_untouched(lambda: Streaming(name), batches(3), precision="bf16-true")
    assert ("precision/gradient_error" in run.trainer.callback_metrics, console()) == (True, [])


def test_a_stream_that_the_step_leaves_alone_is_no_obstacle(console):
    model, guard = Task(), PrecisionGuard()
    model.rows = iter(range(9))
    fit(model, batches(loud=[LOUD]), guard)
    assert (next(model.rows), guard.policy, "not exact" in console()[0]) == (0, FIRST, False)


def test_an_overflow_beside_a_stream_is_cured_and_called_inexact():
    guard = PrecisionGuard()
    assert is_finite(fit(Streaming("generator"), batches(loud=[LOUD]), guard).model)
    assert (guard.policy, "not exact if the step used a generator" in guard.incidents[0].message) == (FIRST, True)


def test_what_a_step_does_only_in_its_first_pass_is_kept():
    guard = PrecisionGuard(every_n_steps=2)

    class Counting(Task):
        def __init__(self):
            super().__init__()
            self.once, self.always, self.seen, self.total = 0, 0, [], torch.zeros(())

        def training_step(self, batch, batch_idx):
            self.always += 1
            if not guard.replaying:
                self.once += 1
                self.total += 1
                self.seen.append(batch_idx)
            return super().training_step(batch, batch_idx)

    model = fit(Counting(), batches(loud=[LOUD]), guard).model
    assert (model.once, model.always, model.total, model.seen, guard.policy) == (8, 8, 8, list(range(8)), FIRST)


def test_a_datamodule_and_a_callback_that_the_step_changes():
    class Data(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.taken = 0

        def train_dataloader(self):
            return loader(batches(loud=[LOUD]))

    class Taking(Task):
        def loss(self, batch):
            self.trainer.datamodule.taken += 1
            return super().loss(batch)

    make_trainer(PrecisionGuard(every_n_steps=1)).fit(Taking(), datamodule=(data := Data()))
    assert data.taken == 8


def test_a_layer_that_is_added_during_the_run_is_guarded_too():
    class Growing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.net.insert(1, nn.BatchNorm1d(16, device=self.device))

    assert_cured(Growing, batches(loud=[LOUD]), FIRST)


@pytest.mark.parametrize("every_n_steps", [1, 100])
def test_a_layer_that_is_renamed_during_the_run_keeps_its_new_name(every_n_steps):
    class Renaming(Task):
        def __init__(self):
            super().__init__()
            self.spare = nn.ModuleDict({"old": nn.Linear(1, 1)})

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.spare["new"] = self.spare.pop("old")

    assert_cured(Renaming, batches(loud=[LOUD]), FIRST, guard=PrecisionGuard(every_n_steps=every_n_steps))


def test_an_optimizer_that_steps_inside_the_backward_pass_is_not_stepped_again():
    class Eager(Task):
        def on_train_start(self):
            self.net[4].bias.register_post_accumulate_grad_hook(
                lambda bias: beyond_rollback.log.append(bias.grad.item())
            )

    log = beyond_rollback.log = []
    assert fit(Eager(optimizer=SGD), batches(2, loud=[1]), PrecisionGuard(on_overflow="skip")).model.calls > 2
    assert len(log) == 2


def test_a_large_constant_is_not_copied_on_an_ordinary_step():
    class Sizes(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 1:
                profiler.start()

        def on_train_end(self, *_):
            profiler.stop()

    model, profiler = Task(), torch.profiler.profile(profile_memory=True)
    model.register_buffer("table", torch.ones(2**22))
    model.data = [torch.ones(2**22)]
    fit(model, batches(4), PrecisionGuard(every_n_steps=2), Sizes())
    assert 0 < max(event.cpu_memory_usage + event.device_memory_usage for event in profiler.events()) < 2**22


class InnerOptimizer(Task):
    def __init__(self):
        super().__init__()
        self.probe = nn.Linear(8, 1)
        self.inner = torch.optim.Adam(self.probe.parameters())

    def loss(self, batch):
        with torch.autocast(DEVICE, enabled=False):
            self.inner.zero_grad()
            self.probe(batch[0].tanh()).square().mean().backward()
            self.inner.step()
        return super().loss(batch)

    def configure_optimizers(self):
        return self.optimizer(self.net.parameters())


class OwnLearningRate(Task):
    def loss(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        return super().loss(batch)


class OwnScheduler(Task):
    def loss(self, batch):
        self.scheduler.step()
        return super().loss(batch)

    def configure_optimizers(self):
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := super().configure_optimizers(), 0.9)
        return optimizer


class Toggling(Task):
    def loss(self, batch):
        self.net[1].train(not self.net[1].training or self.global_step == LOUD)
        self.net[4].bias.requires_grad_(not self.net[4].bias.requires_grad)
        return super().loss(batch)


@pytest.mark.parametrize("model", [InnerOptimizer, OwnLearningRate, OwnScheduler, Toggling])
def test_a_step_that_changes_how_it_is_trained(model):
    assert_untouched(model, batches())
    assert "not exact" not in assert_cured(model, batches(loud=[LOUD]), FIRST).incidents[0].message


class Mirrored(dict):
    """Each key is an attribute too, and so may hide a method."""

    def __init__(self, **entries):
        super().__init__(entries)
        vars(self).update(entries)


class OwnAttributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class OrderedMirrored(Mirrored, collections.OrderedDict):
    pass


@pytest.mark.parametrize("kind", [Mirrored, OwnAttributes, OrderedMirrored])
def test_a_dict_whose_keys_hide_its_methods(kind, console):
    class Configured(Task):
        def __init__(self):
            super().__init__()
            self.settings, self.unused = kind(values=[1], items=2, keys=3, copy=4, steps=0), iter(range(3))

        def loss(self, batch):
            self.settings["steps"] += 1
            return super().loss(batch) * self.settings["steps"] / 8

    assert_untouched(Configured, batches())
    assert console() == []
    assert_cured(Configured, batches(loud=[LOUD]), FIRST)


def test_arrays_are_writable_after_an_extra_pass():
    model, whole = Task(), np.ones(16)
    model.arrays = [whole, whole[:8], torch.ones(16).numpy()]
    fit(model, batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, [array.flags.writeable for array in model.arrays]) == (FIRST, [True] * 3)
