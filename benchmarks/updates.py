"""Updates in fp32 beside the other ways to fine-tune: time, memory, kernel launches and the final loss.

python benchmarks/updates.py
"""

import copy
import gc
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import optimi
import torch
import torchao.optim
from emulation import emulate_bf16, lacks_bf16
from lightning.pytorch import Callback, LightningModule, Trainer
from resources import Marks, peaks
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples.finetune_bf16 import ADAMW, STEPS, FineTune, held_out_loss, train
from precision_guard import PrecisionGuard

SAME = {"lr": 2e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
# By this step, the guard has found the fault and its cure is in place.
SETTLED = 5


def without_room() -> PrecisionGuard:
    """As after the remainders did not fit."""
    guard = PrecisionGuard()
    guard.load_state_dict({"version": 2, "policy": {}, "rounds_stochastically": True})
    return guard


@dataclass(frozen=True)
class Variant:
    optimizer: Callable[..., torch.optim.Optimizer] = ADAMW
    dtype: torch.dtype = torch.bfloat16
    guard: Callable[[], PrecisionGuard] | None = None
    on_accelerator: dict[str, Any] | None = field(default_factory=lambda: {"foreach": True})
    """Arguments of the optimizer there. `None` for one that is compiled, which the simulated device cannot run."""

    def guards(self) -> list[PrecisionGuard]:
        return [self.guard()] if self.guard else []


VARIANTS = {
    "fp32 weights": Variant(dtype=torch.float32),
    "bf16 weights": Variant(),
    "bf16, fused AdamW": Variant(partial(ADAMW, fused=True), on_accelerator={}),
    "bf16, optimi's Kahan AdamW": Variant(partial(optimi.AdamW, kahan_sum=True, **SAME)),
    "bf16, torchao's stochastic AdamW": Variant(
        partial(torchao.optim._AdamW, bf16_stochastic_round=True, **SAME), on_accelerator=None
    ),
    "bf16, PrecisionGuard()": Variant(guard=PrecisionGuard),
    "bf16, the same without room": Variant(guard=without_room),
}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timed(FineTune):
    def configure_gradient_clipping(self, optimizer: Any, gradient_clip_val: Any, **_: Any) -> None:
        """Lightning refuses to clip for a fused optimizer."""
        nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)
        self.update_began = now()


class Meter(Callback):
    def __init__(self) -> None:
        self.updates: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if trainer.global_step > len(self.updates):
            self.updates.append(now() - module.update_began)
            states = trainer.optimizers[0].state_dict()["state"].values()
            held = [value for weight in module.parameters() for value in (weight, weight.grad)]
            held += [value for state in states for value in state.values()]
            self.bytes = sum(value.nbytes for value in held if isinstance(value, Tensor))


def peak_bytes(variant: Variant) -> int:
    """Of a whole step, activations included, from the allocator of the CPU."""
    loaded = Timed(variant.dtype, variant.optimizer)
    gc.collect()
    with peaks() as found:
        train(copy.deepcopy(loaded), SETTLED, Marks(), *variant.guards())
    return found[SETTLED - 1]


def launches(variant: Variant, shapes: list[torch.Size]) -> int | None:
    """Of one update. The simulated device needs a process in which autograd has not run yet."""
    from tests.accelerator.device import DEVICE, meter

    if variant.on_accelerator is None:
        return None
    model = nn.ParameterList(torch.rand(shape).to(DEVICE, variant.dtype) for shape in shapes)
    optimizer = variant.optimizer(model.parameters(), **variant.on_accelerator)
    with variant.guard().loop(model, optimizer) if variant.guard else nullcontext() as loop:
        for _ in range(SETTLED):
            if loop:
                loop.backward(lambda _: sum(weight.sum() for weight in model), None)
            else:
                sum(weight.sum() for weight in model).backward()
            meter.kernels.clear()
            (loop or optimizer).step()
    return meter.kernels.total()


def count_launches(shapes: list[torch.Size]) -> None:
    with multiprocessing.get_context("spawn").Pool(1, logging.disable, [logging.WARNING]) as pool:
        for name, variant in VARIANTS.items():
            print(f"{name:34}{pool.apply(launches, (variant, shapes)) or 'compiled':>9}", flush=True)


def main() -> None:
    start = FineTune(torch.float32)
    shapes, first = [weight.shape for weight in start.parameters()], held_out_loss(start)
    count = sum(shape.numel() for shape in shapes)
    print(
        f"{'':34}{'update':>9}{'bytes at rest':>15}{'at the peak':>13}{'held-out loss':>15}\n{'before':71}{first:15.3f}"
    )
    for name, variant in VARIANTS.items():
        meter = Meter()
        loss = held_out_loss(train(Timed(variant.dtype, variant.optimizer), STEPS, meter, *variant.guards()))
        update, peak = 1000 * statistics.median(meter.updates[SETTLED:]), peak_bytes(variant)
        print(f"{name:34}{update:6.0f} ms{meter.bytes / count:15.1f}{peak / count:13.1f}{loss:15.3f}", flush=True)
    print("\nLaunches of an update on the simulated device")
    count_launches(shapes)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if lacks_bf16():
        emulate_bf16()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
