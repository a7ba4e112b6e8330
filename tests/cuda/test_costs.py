"""Memory and host syncs, as CUDA itself counts them."""

import contextlib
import gc
import warnings
from functools import partial

import lightning.pytorch as pl
import pytest
import torch

from precision_guard import PrecisionGuard
from tests import device_models
from tests.training import FIRST, LOUD, assert_identical, batches, fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
deep = partial(device_models.deep, width=256)


class Peaks(pl.Callback):
    def __init__(self):
        gc.collect()
        torch.cuda.empty_cache()
        self.allocated = []

    def on_train_start(self, *_):
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, *_):
        self.allocated.append(torch.cuda.max_memory_allocated())
        self.reserved = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()


@contextlib.contextmanager
def limited_memory(byte_count):
    torch.cuda.set_per_process_memory_fraction(byte_count / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("rows", [2**14, 10 * 2**14])
@pytest.mark.parametrize(("precision", "loud"), [("16-mixed", [LOUD]), ("bf16-mixed", []), ("bf16-true", [])])
def test_every_check_fits_in_a_tenth_more_memory(rows, precision, loud, console):
    arguments, guard = {"accelerator": "cuda", "precision": precision}, PrecisionGuard(every_n_steps=2)
    fit(deep(rows), batches(2), plain := Peaks(), **arguments)
    with limited_memory(1.1 * plain.reserved):
        fit(deep(rows), batches(4, loud=loud), guard, Peaks(), **arguments)
    assert guard.policy == (FIRST if loud else {})
    assert not [message for message in console() if "failed" in message or "memory" in message]


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_run_that_only_just_fits_is_untouched(window, precision):
    arguments = {"accelerator": "cuda", "precision": precision, "accumulate_grad_batches": window}
    plain = fit(deep(2**15), batches(4), peaks := Peaks(), **arguments)
    with limited_memory(peaks.reserved + 2**20):
        guarded = fit(deep(2**15), batches(4), PrecisionGuard(every_n_steps=1), Peaks(), **arguments)
    assert_identical(guarded.state, plain.state)


def syncs(*callbacks, **arguments):
    """Of each step."""
    counts = []

    class Counter(pl.Callback):
        def on_train_batch_end(self, *_):
            counts.append([f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)])
            caught.clear()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fit(deep(1024), batches(3), *callbacks, Counter(), accelerator="cuda", logger=True, **arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return counts


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_an_ordinary_step_takes_one_more_sync_and_a_sampled_one_two(precision):
    """With a scaler, a sampled step also reads the scale and its skips."""
    plain, guarded = syncs(precision=precision), syncs(PrecisionGuard(every_n_steps=2), precision=precision)
    assert [len(guarded[step]) - len(plain[step]) for step in (1, 2)] == [1, 3 if precision == "16-mixed" else 2], (
        plain[1:],
        guarded[1:],
    )
