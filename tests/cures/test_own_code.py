"""A module's own code in fp32, with its children left in 16 bits."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_guard import PrecisionGuard, apply_policy
from tests.training import SGD, Task, assert_cured, batches, fit

OWN = {"net.0": "own-fp32"}


class Area(nn.Module):
    def __init__(self, call=nn.Module.__call__):
        super().__init__()
        self.sides, self.gain, self.call = nn.Sequential(nn.Linear(8, 8)), nn.Parameter(torch.ones(8)), call

    def forward(self, x):
        side = 600 * self.call(self.sides, x * self.gain).sigmoid()
        return side * side / 1e5


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
def test_it_equals_the_same_written_by_hand(mixed, compiled):
    torch._dynamo.reset()
    model, x = (Area(), batches(1)[0][0]) if mixed else (Area().half(), batches(1)[0][0].half())
    with torch.autocast("cpu", torch.float16, enabled=mixed):
        side = 600 * model.sides((x.float() * model.gain.float()).to(x.dtype)).float().sigmoid()
        with apply_policy(model, {"": "own-fp32"}):
            found = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(x)
    assert torch.equal(found, (side * side / 1e5).to(x.dtype))


def test_a_child_that_the_module_runs_in_fp32_stays_there():
    def without_autocast(child, x):
        with torch.autocast("cpu", enabled=False):
            return child(x)

    model, x = Area(without_autocast), batches(1)[0][0]
    with apply_policy(model, {"": "own-fp32"}), torch.autocast("cpu", torch.float16):
        found = model(x)
    assert torch.equal(found, model(x))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_is_the_first_rung_and_survives_checkpointing(reentrant, precision):
    def call(child, x):
        return child(x) if reentrant is None else checkpoint(child, x, use_reentrant=reentrant)

    model = lambda: Task(lambda: nn.Sequential(Area(call), nn.Linear(8, 1)), SGD)  # noqa: E731
    guard = assert_cured(model, batches(2), OWN, at=0, precision=precision)
    assert "this module's own code in fp32, and all layers in 16 bits" in guard.incidents[0].message


def test_it_is_stored_as_version_2():
    run = fit(Task(lambda: nn.Sequential(Area(), nn.Linear(8, 1))), batches(2), PrecisionGuard())
    run.trainer.save_checkpoint("last.ckpt")
    assert json.loads(Path("policy.json").read_text()) == {"version": 2, "policy": OWN}
    assert PrecisionGuard(policy="policy.json").policy == PrecisionGuard(policy="last.ckpt").policy == OWN
