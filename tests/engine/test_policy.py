"""Where and for how long a cure is in force."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import (
    FIRST,
    SGD,
    Evaluated,
    PolicyFrom,
    assert_identical,
    batches,
    fit,
    is_finite,
    scalars,
)


class Typed(Evaluated):
    """Notes on which steps its first layer ran in fp32."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)), SGD)
        self.types = {}

    def loss(self, batch):
        hidden = self.net[0](batch[0])
        self.types[self.training, self.global_step] = hidden.dtype
        return (self.net[1:](hidden) - batch[1]).square().mean()

    def wide_steps(self):
        return [step for (trains, step), dtype in self.types.items() if trains and dtype is torch.float32]


def guard(**arguments):
    return PrecisionGuard(every_n_steps=10, shadow_layers=(), **arguments)


def test_the_cure_of_one_odd_batch_ends_and_still_ships(console):
    run = fit(Typed(), batches(130, loud=[3]), odd := guard(), logger=TensorBoardLogger("."))
    assert run.model.wide_steps() == list(range(3, 110))
    assert odd.policy == json.loads(Path(run.trainer.logger.log_dir, "policy.json").read_text())["policy"] == FIRST
    promoted = scalars(run.trainer)["precision/promoted_layers"]
    assert (promoted[100], promoted[110]) == (1, 0)
    assert "Training went on without it" in console()[-1]


def test_a_fault_that_returns_is_cured_again_and_waits_twice_as_long(console):
    run = fit(Typed(), batches(340, loud=[3, 115]), again := guard())
    assert run.model.wide_steps() == [*range(3, 110), *range(115, 320)]
    assert ([incident.step for incident in again.incidents], is_finite(run.model)) == ([3, 115], True)
    assert sum("fp16 overflow" in message for message in console()) == 1


def test_a_cure_that_every_step_needs_changes_no_bit_by_ending():
    data = batches(130, loud=range(3, 130))
    assert_identical(fit(Typed(), data, guard()).state, fit(Typed(), data, PolicyFrom(3, FIRST)).state)


@pytest.mark.parametrize("arguments", [{"policy": FIRST}, {"replay": False}])
def test_a_cure_stays_if_it_was_given_or_its_fault_would_cost_a_step(arguments):
    assert fit(Typed(), batches(130, loud=[0]), guard(**arguments)).model.wide_steps()[-1] == 129


@pytest.mark.parametrize("stop", [1, 2])
def test_a_resumed_run_ends_its_cures_at_the_same_steps(stop):
    class Loud(Typed):
        def on_before_batch_transfer(self, batch, _):
            return batches(1, loud=[0])[0] if self.global_step in (3, 125) else batch

    whole = fit(Loud(), batches(60), guard(), max_epochs=6)
    fit(Loud(), batches(60), guard(), max_epochs=stop).trainer.save_checkpoint("last.ckpt")
    resumed = fit(Loud(), batches(60), guard(), max_epochs=6, ckpt_path="last.ckpt")
    assert resumed.model.wide_steps() == [step for step in whole.model.wide_steps() if step >= 60 * stop]
    assert_identical(resumed.state["model"], whole.state["model"])


def test_a_cure_of_the_sanity_check_stays_in_evaluation():
    arguments = {"validation": batches(2, loud=[0]), "max_epochs": 2}
    run = fit(Typed(), batches(), only := PrecisionGuard(), **arguments)
    assert_identical(run.state["model"], fit(Typed(), batches(), **arguments).state["model"])
    assert (only.policy, run.model.types[False, 16], run.model.wide_steps()) == (FIRST, torch.float32, [])
    assert [("sanity check" in i.message, "Training stays" in i.message) for i in only.incidents] == [(True, True)]
    run.trainer.save_checkpoint("last.ckpt")
    resumed = fit(Typed(), batches(), PrecisionGuard(), **arguments | {"max_epochs": 3}, ckpt_path="last.ckpt")
    assert (resumed.model.types[False, 24], resumed.model.wide_steps()) == (torch.float32, [])
