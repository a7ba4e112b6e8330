"""What recent Python versions bring into a step: lazy imports, immutable batches and forkserver workers."""

import builtins
import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from precision_guard import PrecisionGuard, reproduce
from tests.training import (
    FIRST,
    LOUD,
    Task,
    assert_cured,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    make_trainer,
)

needs_python_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

COUNTER_MODULE = """
count = 0

def increment_count():
    global count
    count += 1
    return count
"""
TASK_MODULE = """
{statement}
lazy import module_that_is_not_installed
from tests.training import Task

class LazyTask(Task):
    first_use = 0

    def training_step(self, batch, batch_idx):
        if batch_idx < 0:
            module_that_is_not_installed.run()
        return super().training_step(batch, batch_idx) / ({call} if batch_idx >= self.first_use else 1)
"""


@pytest.fixture(
    params=[
        ("lazy import lazy_counter", "lazy_counter.increment_count()"),
        ("lazy from lazy_counter import increment_count", "increment_count()"),
    ],
    ids=["module", "name"],
)
def create_lazy_task(request, monkeypatch, tmp_path):
    """Returns a factory of tasks whose lazy import is still unresolved."""
    statement, call = request.param
    Path("lazy_counter.py").write_text(COUNTER_MODULE)
    Path("lazy_task.py").write_text(TASK_MODULE.format(statement=statement, call=call))
    monkeypatch.syspath_prepend(tmp_path)

    def unload_modules():
        for name in ("lazy_counter", "lazy_task"):
            sys.modules.pop(name, None)

    def create_task(first_use=0):
        unload_modules()
        task = importlib.import_module("lazy_task").LazyTask()
        task.first_use = first_use
        return task

    yield create_task
    unload_modules()


@needs_python_3_15
@pytest.mark.parametrize("first_use", [0, LOUD - 1])
def test_global_behind_lazy_import_is_restored(create_lazy_task, first_use):
    guard = assert_cured(lambda: create_lazy_task(first_use), batches(loud=[LOUD]), FIRST)
    assert "not exact" not in guard.incidents[0].message


@needs_python_3_15
def test_incident_names_global_that_faulty_step_imports(create_lazy_task):
    fit(create_lazy_task(first_use=LOUD), batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, "not exact" in guard.incidents[0].message) == (FIRST, True)


@needs_python_3_15
def test_unused_lazy_import_stays_unresolved(create_lazy_task, console):
    fit(create_lazy_task(first_use=100), batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, "lazy_counter" in sys.modules) == (FIRST, False)
    assert [message for message in console() if "failed" in message] == []


class MappingInput(nn.Linear):
    def forward(self, batch):
        assert type(batch) is builtins.frozendict
        return super().forward(batch["x"])


class FrozenBatchTask(Task):
    def __init__(self):
        super().__init__()
        self.net[0] = MappingInput(8, 16)

    def loss(self, batch):
        batch["y"].mul_(0.5)
        return nn.functional.mse_loss(self.net(batch), batch["y"])


def create_frozen_batches(**arguments):
    return [builtins.frozendict(x=x, y=y) for x, y in batches(**arguments)]


@needs_python_3_15
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_healthy_run_with_frozendict_batches_is_identical(precision):
    assert_untouched(FrozenBatchTask, create_frozen_batches(), precision=precision)


@needs_python_3_15
def test_frozendict_batch_is_restored_and_saved():
    guard = assert_cured(FrozenBatchTask, create_frozen_batches(loud=[LOUD]), FIRST, guard=PrecisionGuard(save_steps=1))
    assert reproduce(guard.incidents[0].saved_step, FrozenBatchTask()).module == "net.0"


@needs_python_3_15
def test_promoted_module_upcasts_frozendict_argument():
    guard = PrecisionGuard(policy=builtins.frozendict(FIRST))
    run = fit(FrozenBatchTask(), create_frozen_batches(count=2), guard, precision="bf16-true")
    assert (run.trainer.global_step, guard.policy["net.0"]) == (2, "fp32")


class DatasetWithModel(Dataset):
    """A forkserver worker gets it by pickle, with the model that it references."""

    def __init__(self, model):
        self.model, self.batches = model, batches(loud=[LOUD])

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@pytest.mark.skipif(sys.platform == "win32", reason="needs forkserver")
def test_forkserver_workers_start_while_layer_is_promoted():
    def train(**options):
        task, guard = Task(), PrecisionGuard()
        loader = DataLoader(DatasetWithModel(task), batch_size=None, generator=torch.Generator(), **options)
        make_trainer(guard, max_epochs=2).fit(task, loader)
        return guard.policy, task.state_dict()

    policy, weights = train(num_workers=1, multiprocessing_context="forkserver")
    assert policy == FIRST
    assert_identical(weights, train()[1])
