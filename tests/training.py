"""Small models, real Trainers, and the two comparisons that most tests make."""

import collections
import contextlib
import copy
import linecache
import os
import random
import types
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from precision_guard import PrecisionGuard, apply_policy

# Where the Trainers run, unless a test says otherwise.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
ADAM = partial(torch.optim.AdamW, lr=1e-2)
SGD = partial(torch.optim.SGD, lr=1e-3)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
LOUD = 3
# What cures `net` on a loud batch.
FIRST = {"net.0": "fp32"}


def net():
    """Its first layer overflows on a loud batch, and the BatchNorm behind it brings the values back."""
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(16, 1))


# A rollback reaches the globals of the user's modules, but not into a library, which this passes for.
beyond_rollback = types.ModuleType("library")
beyond_rollback.calls = collections.Counter()


class Task(pl.LightningModule):
    def __init__(self, model=net, optimizer=ADAM):
        super().__init__()
        pl.seed_everything(0, verbose=False)
        self.net, self.optimizer = model(), optimizer
        self.calls = 0

    @property
    @torch.compiler.disable
    def calls(self):
        """The passes so far, extra ones too. They are counted outside the module, where no rollback reaches."""
        return beyond_rollback.calls[id(self)]

    @calls.setter
    @torch.compiler.disable
    def calls(self, count):
        beyond_rollback.calls[id(self)] = count

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Evaluated(Task):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), batch_size=1)

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])


class Gan(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        self.calls += 1
        x, y = batch
        fake = self.net(x)
        losses = (
            lambda: F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(y)).mean(),
            lambda: F.softplus(-self.critic(fake)).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(value := loss())
            optimizer.step()
        self.log("loss", value, on_epoch=True, on_step=False, batch_size=1)

    def configure_optimizers(self):
        return ADAM(self.critic.parameters()), ADAM(self.net.parameters())


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def only_without_modes(x):
    """Under any dispatch mode, torch refuses to construct a subclass from data."""

    class Factor(torch.Tensor):
        pass

    return x * Factor([2.0]).item()


class Chain(nn.Sequential):
    """Dynamo does not start at a `forward` of torch's own."""

    def forward(self, x):
        return super().forward(x)


def around(function, optimizer=SGD):
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), Layer(function), nn.Linear(16, 1)), optimizer)


def batches(count=8, *, loud=(), shape=(16, 8), seed=1):
    """Inputs of a loud batch fit fp16, but their weighted sums do not."""
    x = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))
    y = x[..., :1].clone()
    for index in loud:
        x[index] = x[index].sign() * 60000
    return list(zip(x, y, strict=True))


def loader(data):
    return None if data is None else DataLoader(copy.deepcopy(data), batch_size=None)


def make_trainer(*callbacks, precision="16-mixed", scale=256.0, **arguments):
    arguments = {"accelerator": DEVICE, "devices": 1, "max_epochs": 1} | QUIET | arguments
    if precision == "16-mixed":
        device = arguments["accelerator"]
        arguments["plugins"] = [MixedPrecision(precision, device, torch.amp.GradScaler(device, init_scale=scale))]
    else:
        arguments["precision"] = precision
    return pl.Trainer(callbacks=list(callbacks), **arguments)


class Logs(pl.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_start(self, trainer, *_):
        metrics = trainer.callback_metrics
        self.values.append({name: value.clone() for name, value in metrics.items() if "precision/" not in name})

    on_train_end = on_train_batch_start


class PolicyFrom(pl.Callback):
    """A run that is given a policy from one batch on, without a guard."""

    def __init__(self, batch, policy):
        self.batch, self.policy, self.stack = batch, policy, contextlib.ExitStack()

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.fit_loop.epoch_loop.total_batch_idx == self.batch:
            self.stack.enter_context(apply_policy(module, self.policy))

    def teardown(self, *_, **__):
        self.stack.close()


@dataclass
class Fit:
    model: pl.LightningModule
    trainer: pl.Trainer
    state: dict


def fit(model, data, *callbacks, validation=None, ckpt_path=None, **arguments):
    logs = Logs()
    trainer = make_trainer(*callbacks, logs, **arguments)
    trainer.fit(model, loader(data), loader(validation), ckpt_path=ckpt_path)
    state = {
        "model": model.state_dict(),
        "optimizers": [getattr(o, "optim", o).state_dict()["state"] for o in trainer.optimizers],  # ZeRO's own part.
        "scaler": trainer.precision_plugin.state_dict(),
        "generators": (torch.get_rng_state(), random.random(), np.random.rand()),
        "cuda generator": torch.cuda.get_rng_state() if trainer.strategy.root_device.type == "cuda" else None,
        "logs": logs.values,
        "steps": trainer.global_step,
    }
    return Fit(model, trainer, state)


def stored_parts(quantized):
    return [getattr(quantized, name) for name in quantized.__tensor_flatten__()[0]]


def assert_identical(a, b, path=""):
    if type(a).__module__.startswith("torchao") and isinstance(a, torch.Tensor):
        assert_identical(stored_parts(a), stored_parts(b), path)
    elif isinstance(a, torch.Tensor):
        a, b = (t.full_tensor() if hasattr(t, "full_tensor") else t.to_dense() for t in (a, b))
        assert a.dtype == b.dtype, path
        assert torch.equal(a, b), f"{path} differs by {(a - b).abs().max()}"
    elif isinstance(a, dict):
        assert a.keys() == b.keys(), path
        for key in a:
            assert_identical(a[key], b[key], f"{path}/{key}")
    elif isinstance(a, list | tuple):
        assert_identical(dict(enumerate(a)), dict(enumerate(b)), path)
    else:
        assert a == b, path


def is_finite(model):
    tensors = (getattr(tensor, "_local_tensor", tensor) for tensor in model.state_dict().values())
    return all(tensor.isfinite().all() for tensor in tensors)


def assert_untouched(make_model, data, *, callbacks=list, guard=None, **arguments):
    """A healthy run, sampled on every step, equals an unguarded one."""
    guard = guard or PrecisionGuard(every_n_steps=1)
    plain = fit(make_model(), data, *callbacks(), **arguments)
    guarded = fit(make_model(), data, guard, *callbacks(), **arguments)
    assert (guard.incidents, guard.policy) == ([], {})
    assert_identical(guarded.state, plain.state)
    return guarded


def assert_cured(make_model, data, policy, *, at=LOUD, callbacks=list, guard=None, **arguments):
    """A cured run equals one that had `policy` from batch `at` on."""
    guard = guard or PrecisionGuard()
    guarded = fit(make_model(), data, guard, *callbacks(), **arguments)
    assert guard.policy == policy, (guard.policy, guard.incidents[:2])
    assert is_finite(guarded.model)
    assert_identical(guarded.state, fit(make_model(), data, PolicyFrom(at, policy), *callbacks(), **arguments).state)
    return guard


def line_of(incident):
    """The text of the line that an incident blames."""
    path, _, number = incident.source.rpartition(":")
    return linecache.getline(path, int(number)).strip()


def events(trainer):
    return EventAccumulator(trainer.logger.log_dir, {"scalars": 0, "images": 0, "histograms": 0, "tensors": 0}).Reload()


def scalars(trainer):
    found = events(trainer)
    return {tag: {event.step: event.value for event in found.Scalars(tag)} for tag in found.Tags()["scalars"]}
