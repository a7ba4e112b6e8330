"""One guard, or one directory, for several runs."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from precision_guard import PrecisionGuard
from precision_guard._cli import main
from tests.training import FIRST, LOUD, SGD, Evaluated, Task, assert_identical, batches, fit, loader, make_trainer


def reset_weights(task):
    task.load_state_dict(Task().state_dict())
    return task


@pytest.mark.parametrize("get_next_model", [lambda _: Task(), reset_weights], ids=["new object", "reset weights"])
@pytest.mark.parametrize("transfer", [lambda guard: guard, copy.deepcopy], ids=["same guard", "copy"])
def test_next_fold_starts_without_cures_of_previous_one(get_next_model, transfer):
    first = fit(Task(), batches(loud=[LOUD]), guard := PrecisionGuard(policy={"net.4": "fp32"})).model
    guard = transfer(guard)
    second = fit(get_next_model(first), batches(), guard).state
    assert (guard.policy, guard.incidents) == ({"net.4": "fp32"}, [])
    assert_identical(second, fit(Task(), batches(), PrecisionGuard(policy={"net.4": "fp32"})).state)


@pytest.mark.parametrize("get_next_model", [lambda task: task, copy.deepcopy], ids=["same object", "copy"])
def test_further_training_of_same_weights_keeps_cures(get_next_model):
    first = fit(Task(), batches(loud=[LOUD]), guard := PrecisionGuard()).model
    first.net[4].weight.data.add_(1e-5)
    fit(get_next_model(first), batches(loud=[LOUD]), guard)
    assert (guard.policy, len(guard.incidents)) == (FIRST, 1)


def test_evaluation_of_earlier_checkpoint_keeps_cures():
    fit(Evaluated(), batches(loud=[LOUD]), guard := PrecisionGuard())
    make_trainer(guard).test(Evaluated(), loader(batches()))
    assert (guard.policy, len(guard.incidents)) == (FIRST, 1)


def test_loop_on_new_model_starts_at_first_step():
    guard = PrecisionGuard()
    for data in (batches(loud=[LOUD]), batches()):
        model = Task().net
        with guard.loop(model, SGD(model.parameters()), precision="bf16-mixed") as loop:
            for batch in data:
                loop.backward(lambda batch, model=model: model(batch[0]).float().square().mean(), batch)
                loop.step()
    assert guard.state_dict()["loop"]["steps"] == 8


def fit_with_bad_batch(*callbacks, **arguments):
    data = batches()
    data[2][0][0, 0] = torch.nan
    fit(Task(), data, PrecisionGuard(), *callbacks, **arguments)
    assert main(["report", ".", "--check"]) == 1
    return Path("incidents.jsonl").read_text()


def test_healthy_rerun_in_same_directory_passes_check():
    log = fit_with_bad_batch()
    fit(Task(), batches(), PrecisionGuard())
    assert (main(["report", ".", "--check"]), Path("incidents.earlier-1.jsonl").read_text()) == (0, log)


def test_resumed_run_keeps_its_incident_log():
    log = fit_with_bad_batch(ModelCheckpoint(".", "last"), enable_checkpointing=True)
    fit(Task(), batches(), PrecisionGuard(), ckpt_path="last.ckpt", max_epochs=2)
    assert Path("incidents.jsonl").read_text() == log
