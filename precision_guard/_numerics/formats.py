"""What fp16, bf16 and fp32 can hold."""

import math
import re
from typing import Any, Literal

import torch

LOW_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
Precision = Literal["32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]
PRECISIONS = {
    "32-true": torch.float32,
    "16-mixed": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
    "64-true": torch.float64,
}
_TYPE_WORDS = re.compile("dtype|scalar ?type|BFloat16|Half|float16", re.IGNORECASE)


def name_of(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype).removeprefix("torch."))


def widened(argument: Any) -> Any:
    """fp32 in place of a 16-bit type. Any other argument of an operation stays as it is."""
    return torch.float32 if isinstance(argument, torch.dtype) and argument in LOW_DTYPES else argument


def headroom(amax: float, dtype: torch.dtype) -> float:
    """Bits between `amax` and the type's largest value. Zero counts as the type's smallest subnormal."""
    info = torch.finfo(dtype)
    return math.log2(info.max) - math.log2(max(amax, info.tiny * info.eps))


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return True


def bf16_is_wider(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype is torch.float16 and has_bf16(device)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_cast_error(error: BaseException) -> bool:
    """Whether torch refused a constant because it does not fit a 16-bit type."""
    text = str(error)
    return isinstance(error, RuntimeError) and "without overflow" in text and ("Half" in text or "BFloat16" in text)


def dtype_of_cast_error(error: BaseException) -> torch.dtype:
    return torch.float16 if "Half" in str(error) else torch.bfloat16


def is_type_error(error: BaseException) -> bool:
    """Whether it speaks of a tensor's type, and so is no complaint about a value."""
    return isinstance(error, RuntimeError | TypeError) and _TYPE_WORDS.search(str(error)) is not None
