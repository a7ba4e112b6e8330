"""Adding a micro-batch's gradients to their 16-bit totals in fp32.

A total stays what autograd, DDP and the optimizer expect, and has a remainder until its window ends.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor

from precision_guard._cures.updates.slices import Operand, Slicer
from precision_guard._numerics.remainders import REMAINDER_DTYPES
from precision_guard._rollback.gradients import REMAINDER, before_accumulation
from precision_guard._torch_internals import foreach_add

# The first this many micro-batches of a window are added as ever. That errs by about 1%, and needs no memory.
PLAIN_BATCHES = 64


def accumulating(weights: Collection[Tensor], seed: str, *, is_stochastic: bool) -> AbstractContextManager[Any]:
    """Accumulates one micro-batch in fp32. Totals without room for a remainder are rounded stochastically."""
    slicer = Slicer(sum(weight.numel() for weight in weights), seed)

    def add(_: Tensor, total: Tensor, gradient: Tensor) -> Tensor | None:
        with suppress(torch.OutOfMemoryError):
            if not (is_stochastic or hasattr(total, REMAINDER)):
                setattr(total, REMAINDER, torch.zeros_like(total, dtype=REMAINDER_DTYPES[total.dtype]))
        remainder = getattr(total, REMAINDER, None)
        try:
            nothing = gradient.new_zeros(()).expand_as(gradient)
            row = (Operand(total, remainder, remainder is None), Operand(gradient))
            slicer.run(lambda columns: foreach_add(*columns), [row], {0})
        except torch.OutOfMemoryError:
            return None
        return nothing

    return before_accumulation(weights, add)


def release(weights: Collection[Tensor]) -> None:
    """Free the remainders of a window that has ended."""
    for weight in weights:
        if weight.grad is not None:
            vars(weight.grad).pop(REMAINDER, None)
