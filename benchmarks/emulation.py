"""bf16 products at the speed of fp32 ones, for a CPU without bf16 instructions.

torch's own fallback is over ten times slower than fp32. A step that slow would hide any cost of the guard's.
"""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
_library = torch.library.Library("aten", "IMPL")


def lacks_bf16() -> bool:
    # oneDNN also claims bf16 for plain AVX-512, where it is slower than fp32.
    is_imitated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return not torch.cuda.is_available() and (is_imitated or not torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _through_fp32(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype is not torch.bfloat16:
        return kernel.call_boxed(keys, *args, **kwargs)
    result = kernel.call_boxed(keys, *tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


def emulate_bf16() -> None:
    """For the rest of the process. Like the instructions, it sums in fp32 and rounds once."""
    for name in PRODUCTS:
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        _library.impl(name, partial(_through_fp32, kernel), "CPU", with_keyset=True)
