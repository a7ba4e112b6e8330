"""Trainers on the simulated device, and what each of their steps costs."""

import contextlib
import gc
import math

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests import training
from tests.accelerator.device import DEVICE, meter


class Accelerator(pl.accelerators.Accelerator):
    setup_device = teardown = lambda *_: None
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda _: [DEVICE])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "sim")


def make_trainer(*callbacks, precision="16-mixed", scale=256.0, **arguments):
    if precision.endswith("mixed"):
        scaler = torch.amp.GradScaler("sim", init_scale=scale) if precision == "16-mixed" else None
        arguments["plugins"] = [MixedPrecision(precision, "sim", scaler)]
    else:
        arguments["precision"] = precision
    arguments = training.QUIET | {"max_epochs": 1} | arguments
    return pl.Trainer(strategy=SingleDeviceStrategy(DEVICE, Accelerator()), callbacks=list(callbacks), **arguments)


training.make_trainer = make_trainer


class Costs(pl.Callback):
    """For each step: its kernels, its syncs, and its peak bytes above those before the fit."""

    def __init__(self):
        gc.collect()
        self.kernels, self.syncs, self.peaks, self.before = [], [], [], meter.bytes

    def on_train_batch_start(self, *_):
        meter.kernels.clear()
        meter.syncs, meter.peak = 0, meter.bytes

    def on_train_batch_end(self, *_):
        self.kernels.append(meter.kernels.total())
        self.syncs.append(meter.syncs)
        self.peaks.append(meter.peak - self.before)


@contextlib.contextmanager
def limited_memory(byte_count):
    """Leaves the device `byte_count` bytes beyond those that are allocated now."""
    gc.collect()
    meter.limit = meter.bytes + byte_count
    try:
        yield
    finally:
        meter.limit = math.inf
