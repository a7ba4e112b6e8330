"""An object that raises when it is inspected must not affect the rollback of any other object."""

import types
import typing
import weakref

import pytest
from torch import nn

from tests.training import FIRST, LOUD, Task, assert_cured, batches

GLOBAL_OBJECT = None


class UnboundProxy:
    def __getattribute__(self, name):
        raise RuntimeError("no target is bound")


class UnsizedList(list):
    def __len__(self):
        raise NotImplementedError


FACTORIES = {
    "TypeVar": lambda: typing.TypeVar("T"),
    "unbound proxy": UnboundProxy,
    "dead weak proxy": lambda: weakref.proxy(nn.Identity()),
    "list without a length": UnsizedList,
}


class CountingTask(Task):
    def __init__(self, uninspectable):
        super().__init__()
        vars(self)["attribute"] = uninspectable
        self.progress = types.SimpleNamespace(neighbor=uninspectable, step_count=0)

    def training_step(self, batch, batch_idx):
        self.progress.step_count += GLOBAL_OBJECT is not self
        return super().training_step(batch, batch_idx) / self.progress.step_count


@pytest.mark.parametrize("create", FACTORIES.values(), ids=FACTORIES)
def test_step_is_repeated_exactly_beside_uninspectable_object(create, monkeypatch, console):
    monkeypatch.setitem(globals(), "GLOBAL_OBJECT", create())
    assert_cured(lambda: CountingTask(create()), batches(loud=[LOUD]), FIRST)
    assert [message for message in console() if "failed" in message] == []
