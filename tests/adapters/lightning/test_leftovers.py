"""The guard leaves nothing in the user's objects, and takes the modules and checkpoints that Lightning takes."""

import copy
import io
import pickle
import threading

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from precision_guard import DriftMonitor, OverflowFallback, PrecisionGuard, RangeMonitor
from tests.training import FIRST, LOUD, Task, assert_cured, batches, fit, loader, make_trainer


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(batches(loud=[LOUD]))


class Copying(pl.Callback):
    copies = 0

    def copy(self, trainer, module, *_):
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert twin.state_dict().keys() == module.state_dict().keys()
        type(self).copies += 1

    on_train_start = on_train_batch_start = on_after_backward = on_train_epoch_end = copy


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_module_that_reaches_its_trainer_can_be_copied_during_a_fit(precision):
    model, guard, Copying.copies = Task(), PrecisionGuard(policy={"net.4": "fp32+fp32-updates"}), 0
    model.data = Data()
    make_trainer(Copying(), guard, precision=precision).fit(model, datamodule=model.data)
    assert Copying.copies >= 18


@pytest.mark.parametrize("kind", [PrecisionGuard, OverflowFallback, RangeMonitor, DriftMonitor])
def test_a_pickled_guard_needs_only_its_own_class(kind):
    fit(Task(), batches(loud=[LOUD]), guard := kind())
    torch.save(guard, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([kind]):
        twin = torch.load(file, weights_only=True)
    assert (twin.policy, twin.incidents, twin.state_dict()) == (guard.policy, guard.incidents, guard.state_dict())


def test_no_thread_is_started():
    class Counting(pl.Callback):
        def on_train_batch_end(self, *_):
            assert set(threading.enumerate()) <= before

    before = set(threading.enumerate())
    fit(Task(), batches(loud=[LOUD]), guard := PrecisionGuard(), Counting(), logger=CSVLogger("."))
    assert guard.policy == FIRST


def test_steps_that_are_switched_off_with_none():
    class OnlyTrained(Task):
        validation_step = test_step = None

    assert_cured(OnlyTrained, batches(loud=[LOUD]), {"": "fp32"}, guard=PrecisionGuard(scope="model", fallback="fp32"))


def test_a_resumed_cure_of_a_layer_that_is_gone_is_dropped(console):
    class Renamed(Task):
        strict_loading = False

        def __init__(self):
            super().__init__()
            self.body = self.net
            del self.net

        def loss(self, batch):
            return self.body(batch[0]).square().mean()

    fit(Task(), batches(loud=[LOUD]), PrecisionGuard()).trainer.save_checkpoint("last.ckpt")
    run = fit(Renamed(), batches(), guard := PrecisionGuard(), ckpt_path="last.ckpt", max_epochs=2)
    assert (run.trainer.global_step, guard.policy) == (16, {})
    assert sum("is dropped. The policy names 'net.0'" in message for message in console()) == 1
    with pytest.raises(ValueError, match="no module of this model"):
        fit(Renamed(), batches(), PrecisionGuard(policy="last.ckpt"))
