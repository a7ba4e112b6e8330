"""Step time of the guard and its peers, over that of an unguarded run.

    python benchmarks/overhead.py [--periods N] [--workloads NAME ...] [--variants NAME ...]

Each variant is a real `Trainer.fit` in a process of its own. They take short turns on one core, so that the
machine's noise falls on all alike, and times are totalled over whole periods of the guard's schedule.
"""

import argparse
import ctypes
import gc
import logging
import multiprocessing
import os
import platform
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from statistics import mean
from typing import Any

import torch
from emulation import emulate_bf16, lacks_bf16
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from models import WORKLOADS, Classifier, Data, Everyday

from precision_guard import OverflowFallback, PrecisionGuard, RangeMonitor

# A period holds ten samples and one reference check.
START, SAMPLE, PERIOD = 20, 100, 1000
# These do the same work on every step, so a few steps tell their cost.
STEADY, STEADY_STEPS = ("RangeMonitor(every_n_steps=1)", "DebugUnderflowOverflow", "detect_anomaly"), 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Steps of a turn. A turn ends with a sync, so on a GPU it must be long enough for the host to run ahead of the device.
TURN = 10 if DEVICE == "cuda" else 1


class TransformersDetector(Callback):
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        from transformers.debug_utils import DebugUnderflowOverflow

        # It keys a dict by module, so it must not see a metric, whose hash changes with its state.
        DebugUnderflowOverflow(module.net)


VARIANTS: dict[str, Callable[[], dict[str, Any]]] = {
    "unguarded": dict,
    "unguarded again": dict,
    "PrecisionGuard()": lambda: {"callbacks": [PrecisionGuard()]},
    "OverflowFallback()": lambda: {"callbacks": [OverflowFallback()]},
    "RangeMonitor(every_n_steps=1)": lambda: {"callbacks": [RangeMonitor(every_n_steps=1)]},
    "DebugUnderflowOverflow": lambda: {"callbacks": [TransformersDetector()]},
    "detect_anomaly": lambda: {"detect_anomaly": True},
}


class Turns(Callback):
    """Reports the seconds of each step of a turn, and waits for the next. All of the loop counts, logging too."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.marks: list[Any] = []

    def mark(self) -> None:
        if DEVICE == "cuda":
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    def seconds(self) -> list[float]:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
            return [start.elapsed_time(end) / 1000 for start, end in pairwise(self.marks)]
        return [end - start for start, end in pairwise(self.marks)]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % TURN == 0:
            for logger in trainer.loggers:
                # The event file is written by a thread, whose time must not fall into another variant's turn.
                logger.experiment._get_file_writer().event_writer._async_writer._byte_queue.join()  # type: ignore[attr-defined]
            self.mark()
            self.pipe.send(self.seconds())
            self.pipe.recv()
            self.marks.clear()
        self.mark()


def is_emulated(workload: str) -> bool:
    return WORKLOADS[workload].is_wide and lacks_bf16()


def train(workload: str, variant: str, steps: int, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    if sys.platform == "linux":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        if platform.libc_ver()[0] == "glibc":  # A heap that keeps its pages: M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
            ctypes.CDLL(None).mallopt(-1, 2**31 - 1), ctypes.CDLL(None).mallopt(-3, 2**25)
    if is_emulated(workload):
        emulate_bf16()
    seed_everything(0, verbose=False)
    work = WORKLOADS[workload]
    module, batches = (Everyday if work.is_everyday else Classifier)(work.model()), [work.batch() for _ in range(64)]
    data = Data([batches[step % 64] for step in range(steps + 1)])
    arguments = VARIANTS[variant]()
    gc.freeze()  # Or a collection walks all that was imported, in whichever run it happens to fall.
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator=DEVICE,
            devices=1,
            precision="bf16-mixed",
            max_epochs=1,
            logger=TensorBoardLogger(folder),
            callbacks=[Turns(pipe), *arguments.pop("callbacks", [])],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **arguments,
        )
        trainer.fit(module, data if work.is_everyday else data.train_dataloader())


def race(workload: str, variants: list[str], steps: int) -> dict[str, list[float]]:
    """The seconds of each step."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    lengths = {variant: START + STEADY_STEPS if variant in STEADY else steps for variant in variants}
    for variant in variants:
        pipes[variant], theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(workload, variant, lengths[variant], theirs)))
        processes[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    order = random.Random(0)
    for step in range(0, steps, TURN):
        running = [variant for variant in variants if step < lengths[variant]]
        for variant in order.sample(running, len(running)):
            pipes[variant].send(None)
            times[variant].extend(pipes[variant].recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(None)
        process.join()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--periods", type=float, default=1, help=f"periods of {PERIOD} steps")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=list(WORKLOADS),
        default=["transformer", "convnet", "tiny", "everyday", "large-batch"],
    )
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    arguments = parser.parse_args()
    variants = list(dict.fromkeys(["unguarded", "unguarded again", *arguments.variants]))
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'one CPU thread'}")
    for workload in arguments.workloads:
        times = race(workload, variants, START + TURN * round(PERIOD * arguments.periods / TURN))
        base = times["unguarded"]
        step = sum(base[START:]) / len(base[START:])
        name = f"{workload} (bf16 products emulated)" if is_emulated(workload) else workload
        print(
            f"\n| {name}, {1000 * step:.1f} ms a step | ratio | sampled steps | reference check | first {START} steps |"
        )
        print("|---|---|---|---|---|")
        for variant in variants[1:]:
            found = times[variant]
            ratio = sum(found[START:]) / sum(base[START : len(found)])
            samples = [index for index in range(SAMPLE, len(found), SAMPLE) if index % PERIOD]
            sampled = f"{sum(found[i] for i in samples) / sum(base[i] for i in samples):.2f}" if samples else ""
            check = f"{mean(found[PERIOD::PERIOD]) - step:+.2f} s" if len(found) > PERIOD else ""
            start = sum(found[:START]) - sum(base[:START])
            print(f"| {variant} | {ratio:.3f} | {sampled} | {check} | {start:+.2f} s |", flush=True)


if __name__ == "__main__":
    main()
