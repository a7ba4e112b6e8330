"""Wherever a step keeps its state, a healthy step runs once, and a repeated or dropped one is exact."""

import types

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from precision_guard import NumericalError, PrecisionGuard
from tests.training import FIRST, LOUD, SGD, Chain, Task, assert_identical, batches, beyond_rollback, fit, is_finite

GLOBAL_HISTORY = []


class HistoryCallback(pl.Callback):
    def __init__(self):
        self.history = []


def create_task(location, compiled_part=None):
    """Returns a task whose loss depends on a list that each step appends to, its callback, and that list."""
    closure_history, callback = [], HistoryCallback()
    GLOBAL_HISTORY.clear()
    beyond_rollback.history = []

    class StatefulTask(Task):
        class_history = []  # noqa: RUF012

        def get_history(self):
            match location:
                case "attribute":
                    return self.history
                case "helper":
                    return self.helper.history
                case "class":
                    return type(self).class_history
                case "global":
                    return GLOBAL_HISTORY
                case "closure":
                    return closure_history
                case "callback":
                    return self.trainer.callbacks[-2].history
                case "dataset":
                    return self.trainer.train_dataloader.dataset.history
            return beyond_rollback.history

        def on_train_start(self):
            self.trainer.train_dataloader.dataset.history = []

        def training_step(self, batch, batch_idx):
            loss = self.activation(super().training_step(batch, batch_idx))
            self.get_history().append(loss.item())
            return loss / len(self.get_history()) / (1 + 0 * sum(self.get_history()))

    task = StatefulTask(lambda: Chain(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 1)), SGD)
    task.history, task.helper, task.activation = [], types.SimpleNamespace(history=[]), lambda loss: loss * 2
    if compiled_part == "module":
        task.net.compile(backend="aot_eager")
    elif compiled_part == "function":
        task.activation = torch.compile(task.activation, backend="aot_eager")
    return task, callback


class Batches(list):
    """It takes attributes."""


def train(location, data, *guards, compiled_part=None, **arguments):
    task, callback = create_task(location, compiled_part)
    run = fit(task, Batches(data), *guards, callback, **arguments)
    return run, list(task.get_history())


RESTORED_LOCATIONS = ["attribute", "helper", "class", "global", "closure", "callback"]


@settings(max_examples=30)
@given(
    location=st.sampled_from([*RESTORED_LOCATIONS, "dataset", "library"]),
    compiled_part=st.sampled_from([None, "module", "function"]),
    precision=st.sampled_from(["16-mixed", "bf16-mixed"]),
    every_n_steps=st.integers(1, 3),
    window=st.integers(1, 2),
)
def test_healthy_step_runs_once_for_each_batch(location, compiled_part, precision, every_n_steps, window):
    torch.compiler.reset()
    arguments = {"compiled_part": compiled_part, "precision": precision, "accumulate_grad_batches": window}
    guarded, history = train(location, batches(6), guard := PrecisionGuard(every_n_steps=every_n_steps), **arguments)
    assert (guarded.model.calls, len(history), guard.incidents) == (6, 6, [])
    assert_identical(guarded.state, train(location, batches(6), **arguments)[0].state)


@pytest.mark.parametrize("location", RESTORED_LOCATIONS)
def test_repeated_step_advances_state_once(location):
    _, history = train(location, batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, len(history), "not exact" in guard.incidents[0].message) == (FIRST, 8, False)


def create_batches_with_nan(count, index):
    data = batches(count)
    data[index][0][0, 0] = torch.nan
    return data


@pytest.mark.parametrize("location", RESTORED_LOCATIONS)
def test_dropped_step_leaves_no_nan_in_state(location):
    run, history = train(location, create_batches_with_nan(8, 3), guard := PrecisionGuard(), precision="bf16-mixed")
    assert (len(guard.incidents), len(history), is_finite(run.model)) == (1, 7, True)


def test_closure_of_loss_function_is_restored():
    model, call_count, losses = Task().net, 0, []
    with (guard := PrecisionGuard()).loop(model, SGD(model.parameters()), precision="16-mixed") as loop:
        for batch in batches(loud=[LOUD]):

            def compute_loss(batch):
                nonlocal call_count
                call_count += 1
                losses.append(nn.functional.mse_loss(model(batch[0]), batch[1]))
                return losses[-1] / 1000

            loop.backward(compute_loss, batch)
            loop.step()
    assert (guard.policy, call_count, len(losses)) == ({"0": "fp32"}, 8, 8)


def create_counter():
    count = 0

    def increment():
        nonlocal count
        count += 1
        return count

    return increment


def count_in_default_argument(history=[]):  # noqa: B006
    history.append(None)
    return len(history)


def count_in_attribute():
    count_in_attribute.count += 1
    return count_in_attribute.count


count_in_attribute.count = 0
count_first, count_second = create_counter(), create_counter()


def test_repeated_step_advances_state_of_functions_once():
    class Counting(Task):
        def loss(self, batch):
            self.counts = [count_first(), count_second(), count_in_default_argument(), count_in_attribute()]
            return super().loss(batch)

    run = fit(Counting(), batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, run.model.counts) == (FIRST, [8] * 4)


def test_nan_in_library_state_stops_run():
    with pytest.raises(NumericalError, match=r"NaN that an earlier step stored.*\n.*cannot inspect") as caught:
        train("library", create_batches_with_nan(60, 30), PrecisionGuard(), precision="bf16-mixed")
    assert caught.value.incident.step == 49


@pytest.mark.parametrize("initial_value", [1.0, torch.ones(2**22)], ids=["float", "large tensor"])
def test_nan_in_state_that_was_not_saved_stops_run_and_is_named(initial_value):
    class LateWriter(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx >= 25:
                self.normalizer.mean += 0.1 * loss.item()
            return loss / torch.as_tensor(self.normalizer.mean).mean()

    task = LateWriter()
    task.normalizer = types.SimpleNamespace(mean=initial_value)
    with pytest.raises(NumericalError, match=r"`LateWriter\.normalizer`"):
        fit(task, create_batches_with_nan(60, 30), PrecisionGuard(), precision="bf16-mixed")
