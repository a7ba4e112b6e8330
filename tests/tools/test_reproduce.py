"""Where and when a fault arose, and running its step again."""

import dataclasses
import itertools
import json
import math
import os
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import NumericalError, PrecisionGuard, reproduce
from tests.adapters.loop.loops import parts, train
from tests.diagnosis.test_reference_check import difference
from tests.training import (
    FIRST,
    LOUD,
    Evaluated,
    Gan,
    Layer,
    Task,
    around,
    assert_cured,
    assert_identical,
    batches,
    fit,
    loader,
    make_trainer,
)


def test_an_incident_says_where_and_when():
    class Late(Task):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.current_epoch == 1 and self.trainer.fit_loop.epoch_loop.batch_idx == 4:
                batch[0][[2, 9], 0] = math.nan
            return batch

    guard, began = PrecisionGuard(), time.time()
    fit(Late(), batches(), guard, max_epochs=2, accumulate_grad_batches=2)
    (incident,) = guard.incidents
    assert (incident.step, incident.epoch, incident.batch_idx, incident.rank, incident.rows) == (6, 1, 5, None, [2, 9])
    assert began < incident.time < time.time()
    assert "[epoch 1, batch 5, rows 2, 9, 20" in incident.message
    assert json.loads(Path("incidents.jsonl").read_text()) == {"version": 1, **dataclasses.asdict(incident)}
    assert incident in {incident}


LAYOUTS = {
    "batch first": (lambda x: x, [2]),
    "sequence first": (lambda x: x.transpose(0, 1).contiguous(), [2]),
    "shuffled": (lambda x: x.flip(0), None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_rows_of_an_overflow_are_checked_before_they_are_given(layout):
    function, rows = LAYOUTS[layout]
    guard, data = PrecisionGuard(), batches(1, shape=(4, 4, 8))
    data[0][0][2, 0] = data[0][0][2, 0].sign() * 60000
    model = Task(lambda: nn.Sequential(Layer(function), nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 1)))
    fit(model, data, guard)
    assert [incident.rows for incident in guard.incidents] == [rows]


def stopped(model, data, **arguments):
    with pytest.raises(NumericalError) as caught:
        fit(model, data, PrecisionGuard(on_overflow="raise", on_drift="raise"), **arguments)
    return caught.value.incident


def same_fault(a, b):
    fields = ("step", "batch_idx", "kind", "module", "op", "source", "rows", "saved_step")
    return all(getattr(a, name) == getattr(b, name) for name in fields)


@pytest.mark.parametrize("model", [Task, Gan])
def test_a_stop_saves_its_step_and_it_runs_again(model):
    incident = stopped(model(), batches(loud=[LOUD]))
    saved, before = torch.load(incident.saved_step, weights_only=True), fit(model(), batches()[:LOUD]).state["model"]
    assert_identical(saved["batch"], batches(loud=[LOUD])[LOUD])
    assert_identical(dict(sorted((saved["weights"] | saved["buffers"]).items())), dict(sorted(before.items())))
    fresh, state = model(), torch.get_rng_state()
    assert same_fault(reproduce(incident.saved_step, fresh), incident)
    assert torch.equal(state, torch.get_rng_state())
    assert_identical(fresh.state_dict(), model().state_dict())
    assert vars(fresh).keys() == vars(model()).keys()


def test_mended_code_gives_no_incident():
    class Mended(Task):
        def loss(self, batch):
            return super().loss((batch[0].clamp(-10, 10), batch[1]))

    assert reproduce(stopped(Task(), batches(loud=[LOUD])).saved_step, Mended()) is None


def test_a_fault_that_hangs_on_a_random_draw_recurs():
    def rarely(x):
        return x * 1e6 / 1e6 if torch.rand(()) < 0.1 else x

    incident = stopped(around(rarely), batches(60))
    assert all(same_fault(reproduce(incident.saved_step, around(rarely)), incident) for _ in range(3))


def test_a_silent_fault_and_an_evaluation_run_again():
    incident = stopped(around(difference), batches(), precision="bf16-mixed")
    assert same_fault(reproduce(incident.saved_step, around(difference)), incident)
    assert reproduce(incident.saved_step, around(lambda x: x)) is None
    with pytest.raises(NumericalError) as caught:
        make_trainer(PrecisionGuard(on_overflow="raise")).test(Evaluated(), loader(batches(3, loud=[1])))
    assert same_fault(reproduce(caught.value.incident.saved_step, Evaluated()), caught.value.incident)


def test_patience_and_a_damaged_update_save_their_steps_too():
    data = batches()
    data[1][0][0, 0] = math.nan
    with pytest.raises(NumericalError) as caught:
        fit(Task(), data, PrecisionGuard(patience=1, save_steps=1))
    assert reproduce(caught.value.incident.saved_step, Task()).rows == [0]
    with pytest.raises(ValueError, match="after the backward pass"):
        reproduce(stopped(Task(), batches(), precision="16-true").saved_step, Task())


def test_save_steps_saves_the_first_incidents_and_changes_nothing():
    guard = assert_cured(Task, batches(loud=[LOUD]), FIRST, guard=PrecisionGuard(save_steps=1))
    assert reproduce(guard.incidents[0].saved_step, Task()).module == "net.0"
    guard = PrecisionGuard(save_steps=2, on_overflow="skip")
    fit(Task(), batches(loud=[LOUD, 4, 5]), guard)
    assert [i.saved_step and Path(i.saved_step).name for i in guard.incidents] == ["step-3-v1.pt", "step-4.pt", None]


def test_a_step_of_a_plain_loop():
    guard, (model, optimizer) = PrecisionGuard(save_steps=1), parts()
    with guard.loop(model, optimizer, precision="16-mixed") as loop:
        train(loop, model, batches(loud=[LOUD]))
    path = guard.incidents[0].saved_step
    assert reproduce(path, model, compute_loss=lambda batch: F.mse_loss(model(batch[0]), batch[1])).module == "0"
    with pytest.raises(ValueError, match="compute_loss="):
        reproduce(path, model)


def test_a_full_disk_only_warns(monkeypatch, console):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert stopped(Task(), batches(loud=[LOUD])).saved_step is None
    assert (os.listdir(), "No space left" in console()[0]) == (["incidents.jsonl"], True)


def test_a_wrong_file_is_named():
    path = stopped(Task(), batches(loud=[LOUD])).saved_step
    whole = Path(path).read_bytes()
    at = whole.index(batches(loud=[LOUD])[LOUD][0].numpy().tobytes())
    Path("cut.pt").write_bytes(whole[: len(whole) // 2])
    Path("flipped.pt").write_bytes(whole[:at] + b"\x01" + whole[at + 1 :])
    torch.save({"state_dict": {}}, "other.pt")
    for name, text in (("cut", "damaged"), ("flipped", "damaged"), ("other", "no saved step"), ("gone", "Cannot read")):
        with pytest.raises(ValueError, match=text):
            reproduce(f"{name}.pt", Task())
    with pytest.raises(ValueError, match="another model"):
        reproduce(path, around(torch.tanh))


def test_the_summary_counts_faults_of_one_kind_together(console):
    data = batches()
    data[1][0][0, 0], data[2][1][0, 0] = math.nan, math.inf
    fit(Task(), data, PrecisionGuard())
    assert [line for line in console()[-1].splitlines() if " x " in line] == ["  2 x not_precision: dropped"]


def test_mended_code_that_uses_an_iterator():
    class Mended(Task):
        def __init__(self):
            super().__init__()
            self.gains = itertools.repeat(1e-3)

        def loss(self, batch):
            return super().loss((batch[0].float() * next(self.gains), batch[1]))

    assert reproduce(stopped(Task(), batches(loud=[LOUD])).saved_step, Mended()) is None


@pytest.mark.parametrize("ending", ["raises", "returns no loss"])
def test_a_step_that_an_overflow_ends_early(ending):
    class Checking(Task):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            assert ending != "raises" or loss.isfinite()
            return loss if loss.isfinite() else None

    incident = stopped(Checking(), batches(loud=[LOUD]))
    assert (incident.kind, incident.module) == ("forward_overflow", "net.0")
    assert same_fault(reproduce(incident.saved_step, Checking()), incident)


def test_an_error_of_the_changed_code_passes_through():
    class Broken(Task):
        def loss(self, batch):
            raise KeyError("mistyped")

    with pytest.raises(KeyError, match="mistyped"):
        reproduce(stopped(Task(), batches(loud=[LOUD])).saved_step, Broken())
