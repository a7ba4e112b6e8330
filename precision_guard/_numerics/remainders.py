"""fp32 values as 16-bit ones: with a remainder that makes them exact again, or rounded stochastically.

A bf16 number is the upper half of an fp32 one, so its remainder is the lower half, as an int16. fp16 has another
range, and its remainder is the difference, in fp32.

A remainder never moves a value by more than half a step of its type. So code that knows nothing of remainders may
write to the 16-bit tensor, and a value that it leaves as it is keeps its digits.

The functions work in place on flat buffers, and allocate nothing. `bits` are fp32 values viewed as int32, and `spare`
is an int32 buffer of the same length.
"""

import math

import torch
from torch import Tensor

REMAINDER_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
NOISE_PERIOD = 2**16
# The golden section of the period, and odd: its multiples take every value, and neighbours lie far apart.
_NOISE_STRIDE = 25033


def _constant(value: int) -> Tensor:
    """torch would wrap a Python number on every call."""
    return torch.tensor(value, dtype=torch.int32, device="cpu")


HALF_A_STEP = _constant(0x8000)
_BITS_OF_ONE = _constant(0x3F800000)
_HALF_WIDTH = _constant(16)
# The bits of an fp32 mantissa that fp16 lacks.
_BEYOND_FP16 = 0x1FFF


def join_bf16(bits: Tensor, remainders: Tensor, spare: Tensor) -> None:
    """Add the remainders, which have been cast to int32, to the bf16 values that are finite and not zero.

    Other code may have written a zero or an infinity, and the patterns beside those are NaNs or finite numbers. A CPU
    can look for such a result without a sync, which is less work than masking: the sum of squares is then not finite.
    """
    values = bits.view(torch.float32)
    if bits.is_cpu:
        bits.add_(remainders)
        if math.isfinite(values.dot(values)):
            return
        bits.sub_(remainders)
    torch.div(values, values, out=spare.view(torch.float32))  # It is NaN for the values that take no remainder.
    bits.addcmul_(remainders, spare.eq_(_BITS_OF_ONE))


def round_to_bf16(bits: Tensor, offset: Tensor) -> None:
    """Leave the 16-bit patterns in `bits`. Before this, their cast to int16 gives the remainders.

    An offset of `HALF_A_STEP` rounds to the nearest value, and one from the `noise_table` stochastically.
    """
    _add_to_magnitudes(bits, offset).bitwise_right_shift_(_HALF_WIDTH)


def _add_to_magnitudes(bits: Tensor, offset: Tensor) -> Tensor:
    if not bits.is_cpu:  # CUDA's NaN is the largest pattern, and would wrap around to zero.
        bits.clamp_(max=0x7FFF0000)
    return bits.add_(offset)


def join_fp16(wide: Tensor, remainders: Tensor, spare: Tensor) -> None:
    """Adds remainders to their values, but not those that cannot belong there any more. It uses `remainders` up."""
    count = len(wide)
    exact = remainders.add_(wide)
    nearest = spare.view(torch.float16)[:count]
    is_current = spare.view(torch.bool)[-count:]
    torch.eq(nearest.copy_(exact), wide, out=is_current)
    torch.where(is_current, exact, wide, out=wide)


def split_fp16(wide: Tensor, remainders: Tensor, spare: Tensor) -> None:
    """Fill `remainders` with what a cast to fp16 will leave out."""
    torch.sub(wide, spare.view(torch.float16)[: len(wide)].copy_(wide), out=remainders)


def round_to_fp16(bits: Tensor, noise: Tensor, spare: Tensor) -> None:
    """Round stochastically, to fp32 values that fp16 holds."""
    _add_to_magnitudes(bits, torch.bitwise_and(noise, _BEYOND_FP16, out=spare)).bitwise_and_(~_BEYOND_FP16)


def noise_table(count: int, device: torch.device) -> Tensor:
    """The noise for `count` elements begins at any of its first `NOISE_PERIOD` places.

    Over those places each element meets every 16-bit number once, so its mean after rounding is its value.
    """
    places = torch.arange(NOISE_PERIOD + count, dtype=torch.int32, device=device).bitwise_and_(NOISE_PERIOD - 1)
    return places.mul_(_NOISE_STRIDE).bitwise_and_(NOISE_PERIOD - 1)
