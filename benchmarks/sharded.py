"""Peak memory of a rank, and step time, under DeepSpeed and FSDP2, against an unguarded run's.

    PYTHONPATH=. python benchmarks/sharded.py

Two CPU ranks train in the Trainer of transformers. Memory is the peak resident size during a step, above that before
the model was made, so it needs Linux. On a CPU it includes what the guard would keep on a GPU's host.
"""

import gc
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn

from precision_guard import PrecisionGuard
from tests.adapters.sharded.engines import in_transformers, start_rank

WIDTH, STEPS = 512, 12
# Steps 0 and 4 are compared with fp32.
ORDINARY = slice(6, None)


class Block(nn.Sequential):
    pass


class Model(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            Block(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(blocks)
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for block in self.blocks:
            x = x + 0.1 * block(x)
        return {"loss": x.float().square().mean()}


def megabytes(key: str) -> float:
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


class Costs(transformers.TrainerCallback):
    def __init__(self) -> None:
        gc.collect()
        self.before = megabytes("VmRSS")
        self.peaks: list[float] = []
        self.times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter() - self.start)
        self.peaks.append(megabytes("VmHWM") - self.before)


def run_rank(rank: int, port: int, engine: str, blocks: int, is_guarded: bool, results: Any) -> None:
    start_rank(rank, 2, port)
    rows = [{"x": x} for x in torch.randn(4 * STEPS, 4, WIDTH)]
    sizes = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 2**20)
    buckets = {"zero_optimization": {"stage": int(engine[-1]), "stage3_max_reuse_distance": 0, **sizes}}
    for size in (1, blocks):  # The first run loads all code.
        costs = Costs()
        guard = PrecisionGuard() if is_guarded else None
        in_transformers(engine, Model(size), rows, guard, callbacks=[costs], config=buckets, learning_rate=1e-4)
    if rank == 0:
        results.put((max(costs.peaks[ORDINARY]), max(costs.peaks), statistics.median(costs.times[ORDINARY])))


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave the resident size.
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    print(
        "| engine | parameters | unguarded peak | ordinary step | compared step | time of an ordinary step |\n"
        + "|---" * 6
        + "|"
    )
    for engine in ("fsdp2", "zero2", "zero3"):
        for blocks in (8, 80):
            for is_guarded in (False, True):
                arguments = (LightningEnvironment().main_port, engine, blocks, is_guarded, results)
                torch.multiprocessing.spawn(run_rank, arguments, nprocs=2)
            (peak, _, seconds), (ordinary, compared, guarded) = results.get(), results.get()
            ratios = " | ".join(f"{ratio:.2f}" for ratio in (ordinary / peak, compared / peak, guarded / seconds))
            print(f"| {engine} | {blocks * WIDTH**2 / 1e6:.0f}M | {peak:.0f} MB | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
