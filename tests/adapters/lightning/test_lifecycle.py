import contextlib
import copy
import json
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner

from precision_guard import PrecisionGuard, apply_policy
from tests.training import (
    DEVICE,
    FIRST,
    LOUD,
    Evaluated,
    PolicyFrom,
    Task,
    assert_cured,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    is_finite,
    loader,
    make_trainer,
    net,
)


@pytest.fixture
def checkpoint():
    """From the middle of an epoch, after a cure."""
    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=5)
    fit(Evaluated(), batches(loud=[LOUD]), PrecisionGuard(), saving, enable_checkpointing=True)
    return "saved/step=5.ckpt"


def test_a_resumed_policy_is_in_force_from_the_first_batch(checkpoint):
    guard, loud = PrecisionGuard(policy={"net.4": "bf16", "net.0": "bf16"}), batches(loud=range(8))
    run = fit(Evaluated(), loud, guard, validation=loud[:2], ckpt_path=checkpoint)
    assert (guard.policy, guard.incidents) == ({"net.0": "fp32", "net.4": "bf16"}, [])
    assert run.trainer.callback_metrics["val_loss"].isfinite()
    assert run.trainer.callback_metrics["precision/replayed_steps"] == 1


def test_a_resumed_run_equals_one_with_the_policy_and_no_guard(checkpoint):
    model, data = Task(), batches(loud=[1])
    with apply_policy(model, checkpoint):
        plain = fit(model, data, ckpt_path=checkpoint)
    assert_identical(fit(Task(), data, PrecisionGuard(), ckpt_path=checkpoint).state, plain.state)


def test_the_policy_of_a_checkpoint_is_used_in_evaluation(checkpoint):
    guard = PrecisionGuard(on_overflow="raise")
    (result,) = make_trainer(guard).test(Evaluated(), loader(batches(2, loud=[0])), ckpt_path=checkpoint, verbose=False)
    assert result["test_loss"] < torch.inf
    assert guard.policy == FIRST


def test_a_checkpoint_holds_primitives_only(checkpoint):
    state = torch.load(checkpoint, weights_only=True)["callbacks"]["PrecisionGuard"]
    assert state == json.loads(json.dumps(state))
    counters = {"scaler_skips": 0, "dropped_steps": 0, "replayed_steps": 1}
    assert state == {"version": 1, "policy": FIRST, "leases": {"net.0": [LOUD + 100, 100]}} | counters
    assert PrecisionGuard(policy=checkpoint).policy == FIRST


def test_a_checkpoint_saved_without_the_guard_resumes_with_it():
    fit(Task(), batches()).trainer.save_checkpoint("plain.ckpt")
    assert_untouched(Task, batches(), ckpt_path="plain.ckpt", max_epochs=2)
    assert_cured(Task, batches(loud=[LOUD]), FIRST, at=8 + LOUD, ckpt_path="plain.ckpt", max_epochs=2)
    with pytest.raises(ValueError, match="holds no policy"):
        PrecisionGuard(policy="plain.ckpt")


def test_the_policy_file_starts_the_next_run():
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard(dirpath="first"))
    guard = PrecisionGuard(policy=Path("first/policy.json"), dirpath="second")
    assert_cured(Task, batches(loud=[LOUD]), FIRST, at=0, guard=guard)
    assert guard.incidents == []
    assert Path("second/policy.json").read_text() == Path("first/policy.json").read_text()


class Late(Task):
    def __init__(self):
        super().__init__(lambda: None)

    def configure_model(self):
        self.net = self.net or net()


def test_a_model_built_in_configure_model():
    assert_untouched(Late, batches(), guard=PrecisionGuard(layers="net.0", shadow_layers="Linear"))
    assert_cured(Late, batches(loud=[LOUD]), FIRST)


@pytest.mark.parametrize("loud", [[], [LOUD]])
def test_the_learning_rate_finder(loud):
    class Tunable(Task):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    def tuned(*callbacks):
        model, trainer = Tunable(), make_trainer(*callbacks)
        finder = Tuner(trainer).lr_find(model, loader(batches(30)), num_training=25, max_lr=1e4, update_attr=False)
        trainer.fit(model, loader(batches(loud=loud)))
        return model, torch.tensor(finder.results["loss"]).nan_to_num()

    guard = PrecisionGuard()
    (model, curve), (plain, plain_curve) = tuned(guard), tuned()
    assert torch.equal(curve, plain_curve)
    assert [incident.step for incident in guard.incidents] == loud
    assert is_finite(model)
    if not loud:
        assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("loud", [[], [LOUD]])
def test_fit_called_twice(loud):
    def twice(callback, context):
        model, trainer = Task(), make_trainer(callback)
        trainer.fit(model, loader(batches(loud=loud)))
        trainer.fit_loop.max_epochs = 2
        with context(model):
            trainer.fit(model, loader(batches(loud=loud)))
        return model.state_dict()

    guard, policy = PrecisionGuard(), FIRST if loud else {}
    expected = twice(PolicyFrom(LOUD, policy), lambda model: apply_policy(model, policy))
    assert_identical(twice(guard, contextlib.nullcontext), expected)
    assert len(guard.incidents) == len(loud)


def averages():
    found = [lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)]]
    return found + ([lambda: [pl.callbacks.WeightAveraging()]] if hasattr(pl.callbacks, "WeightAveraging") else [])


@pytest.mark.parametrize("callbacks", averages())
def test_weight_averaging(callbacks):
    assert_untouched(Task, batches(5), callbacks=callbacks, max_epochs=3)
    assert_cured(Task, batches(5, loud=[LOUD]), FIRST, callbacks=callbacks, max_epochs=3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_promoted_model_is_promoted_and_has_its_own_weights(duplicate):
    model, (x, _) = Task(), batches(1, loud=[0])[0]
    with apply_policy(model, FIRST):
        twin = duplicate(model)
    twin.net[0].weight.data *= 2
    expected = F.linear(x, twin.net[0].weight, twin.net[0].bias)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(twin.net[0](x), expected)
        assert not model.net[0](x).isfinite().all()


def test_the_pytorch_lightning_namespace():
    class Standalone(pytorch_lightning.LightningModule):
        loss, configure_optimizers = Task.loss, Task.configure_optimizers

        def __init__(self):
            super().__init__()
            task = Task()
            self.net, self.optimizer = task.net, task.optimizer

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    for loud in ([], [LOUD]):
        guard, model = PrecisionGuard(), Standalone()
        plugin = pytorch_lightning.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, 256.0))
        trainer = pytorch_lightning.Trainer(
            accelerator=DEVICE, devices=1, max_epochs=1, plugins=[plugin], callbacks=[guard]
        )
        trainer.fit(model, loader(batches(loud=loud)))
        assert guard.policy == (FIRST if loud else {})
        assert_identical(
            model.state_dict(), fit(Task(), batches(loud=loud), *[PrecisionGuard() for _ in loud]).state["model"]
        )
