"""Kernel launches, host syncs and peak memory on the simulated accelerator of the tests.

python benchmarks/launches.py
"""

import itertools
import logging
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from overhead import PERIOD, START, TransformersDetector
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from precision_guard import PrecisionGuard
from tests.accelerator.runs import Costs, limited_memory
from tests.accelerator.scenarios import deep
from tests.training import Task, batches, fit


def blocks() -> nn.Module:
    layers = (layer for _ in range(12) for layer in (nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()))
    return nn.Sequential(nn.Linear(8, 8), *layers, nn.Linear(8, 1))


def costs(steps: int, precision: str, *callbacks: object) -> Costs:
    data = [(x, x[:, :1].sign() * x[:, 1:2]) for x, _ in batches(steps)]
    module, found = Task(blocks, partial(torch.optim.AdamW, lr=1e-2, foreach=True)), Costs()
    with tempfile.TemporaryDirectory() as folder:
        fit(module, data, *callbacks, found, precision=precision, logger=TensorBoardLogger(folder))
    return found


def launches() -> None:
    print(f"{'':40}{'launches':>10}{'more syncs':>12}")
    for precision in ("bf16-mixed", "bf16-true"):
        plain = costs(START + 50, precision)
        for name, steps, callback in (
            ("PrecisionGuard()", PERIOD, PrecisionGuard()),
            ("DebugUnderflowOverflow", 50, TransformersDetector()),
        ):
            found = costs(START + steps, precision, callback)
            ratio = mean(found.kernels[START:]) / mean(plain.kernels[START:])
            syncs = mean(found.syncs[START:]) - mean(plain.syncs[START:])
            print(f"{precision:12}{name:28}{ratio:10.3f}{syncs:12.3f}", flush=True)


def memory() -> None:
    print(f"\n{'Peak bytes':26}{'first':>10}{'ordinary':>10}{'sampled':>10}{'diagnosis':>11}")
    for rows, memory_ratio in itertools.product((4096, 40960), (20, 1.1)):
        fit(deep(rows), batches(2), plain := Costs())
        with tempfile.TemporaryDirectory() as directory, limited_memory(memory_ratio * max(plain.peaks)):
            guard = PrecisionGuard(every_n_steps=2, dirpath=directory)
            fit(deep(rows), batches(4, loud=[3]), guard, guarded := Costs())
        ratios = (f"{peak / max(plain.peaks):9.3f}" for peak in guarded.peaks)
        print(f"{rows:6} rows, {memory_ratio:4}x memory", *ratios)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    launches()
    memory()
