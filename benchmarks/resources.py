"""Memory, growth over a long run, and the passes that a cure takes.

python benchmarks/resources.py
"""

import gc
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from models import WORKLOADS, Classifier, transformer
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader

from precision_guard import PrecisionGuard
from precision_guard._diagnosis import recorded


def fit(module: LightningModule, batches: list[Any], *callbacks: Callback, **arguments: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=TensorBoardLogger(folder),
            callbacks=list(callbacks),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **(arguments if "plugins" in arguments else {"precision": "bf16-mixed", **arguments}),
        )
        trainer.fit(module, DataLoader(batches, batch_size=None))


class Marks(Callback):
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        with record_function(f"step {trainer.global_step}"):
            pass


@contextmanager
def peaks() -> Iterator[dict[int, int]]:
    """Fills in the peak of live tensor bytes in each optimizer step, from the allocator's own events."""
    found: dict[int, int] = {}
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield found
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    step = -1
    for event, live in zip(
        events, accumulate(e.nbytes() if e.name() == "[memory]" else 0 for e in events), strict=True
    ):
        step = int(event.name().split()[1]) if event.name().startswith("step ") else step
        found[step] = max(found.get(step, 0), live)


def peak_bytes(name: str, guarded: bool, *, spoiled: bool = False, window: int = 1) -> dict[int, int]:
    gc.collect()
    with peaks() as found:
        seed_everything(0, verbose=False)
        module = Classifier(WORKLOADS[name].model())
        if spoiled:  # One step that is NaN in any precision, so that it is traced in full.
            module.net.register_forward_hook(lambda _, __, y: y * (torch.nan if module.global_step == 2 else 1))
        batches = [WORKLOADS[name].batch()] * 4 * window
        fit(module, batches, Marks(), *[PrecisionGuard(every_n_steps=3)] * guarded, accumulate_grad_batches=window)
    return found


def memory() -> None:
    print("Peak tensor bytes, over an unguarded run's")
    print(f"  {'':12}{'ordinary':>10}{'sampled':>10}{'first':>10}{'accumulating':>14}{'diagnosis':>11}")
    for name in ("transformer", "convnet", "tiny"):
        plain, guarded = peak_bytes(name, False), peak_bytes(name, True)
        window = peak_bytes(name, True, window=2)[2] / peak_bytes(name, False, window=2)[2]
        diagnosis = peak_bytes(name, True, spoiled=True)[2] / plain[2]
        ratios = "".join(f"{guarded[step] / plain[step]:10.3f}" for step in (2, 3, 0))
        print(f"  {name:12}{ratios}{window:14.3f}{diagnosis:11.3f}", flush=True)


class Census(Callback):
    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % 2000 == 5 and batch_idx > 2000:
            gc.collect()
            tensors = sum(type(item) is Tensor for item in gc.get_objects())
            print(f"  step {batch_idx:6}: {tensors} tensors, {sys.getallocatedblocks()} blocks of Python's heap")


def growth() -> None:
    print("\nLive memory over a long run, sampled every 10 steps")
    fit(Classifier(transformer(1, 16)), [WORKLOADS["tiny"].batch()] * 10010, PrecisionGuard(every_n_steps=10), Census())


class Residual(nn.Module):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.linear, self.gain = nn.Linear(16, 16), 1e6 if faulty else 1.0
        self.linear.weight.data *= self.gain

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.01 * self.linear(x) / self.gain


def cures() -> None:
    print("\nCuring a step of 500 layers")
    for faulty in (1, 10, 50):
        seed_everything(0, verbose=False)
        module, guard = (
            Classifier(nn.Sequential(*(Residual(i % (500 // faulty) == 3) for i in range(500)))),
            PrecisionGuard(),
        )
        fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        began = time.perf_counter()
        with mock.patch.object(nn.Sequential, "forward", autospec=True, side_effect=nn.Sequential.forward) as forward:
            fit(module, [(torch.randn(8, 16), torch.randint(16, (8,)))], guard, plugins=[fp16])
        seconds, passes = time.perf_counter() - began, forward.call_count - 1
        print(f"  {faulty:2} faulty: {len(guard.policy):2} promoted, {passes} more passes, {seconds:.1f} s")


class Shifting(nn.Linear):
    def __init__(self, shift: float) -> None:
        super().__init__(16, 16)
        self.shift = shift

    def forward(self, x: Tensor) -> Tensor:
        return x + ((0.01 * super().forward(x) + self.shift) - self.shift) * (100 if self.shift else 1)


def searches() -> None:
    print("\nFinding one layer whose rounding spoils the gradients")
    for count in (50, 500, 5000):
        seed_everything(0, verbose=False)
        layers = (Shifting(10 * (index == count // 3)) for index in range(count))
        module, guard = Classifier(nn.Sequential(*layers)), PrecisionGuard()
        began = time.perf_counter()
        with mock.patch.object(recorded, "replay", wraps=recorded.replay) as replays:
            fit(module, [(torch.randn(8, 16), torch.randint(16, (8,)))] * 3, guard)
        seconds = time.perf_counter() - began
        print(f"  {count:4} layers: {guard.policy}, {replays.call_count} replays, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    memory()
    cures()
    searches()
    growth()
