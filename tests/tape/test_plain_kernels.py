"""Plain attention against torch's own, through the arguments of each kernel that it stands in for."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from precision_guard._tape.plain_kernels import PLAIN
from precision_guard._tape.tape import kernel_of, with_type

ATTENTION = [name for name in PLAIN if "attention" in name and not name.endswith("backward")]


def call(name, **values):
    names = kernel_of(getattr(torch.ops.aten, f"_{name}").default).arguments
    return PLAIN[name]({key: values.get(key.strip("_")) for key in names}, lambda: (None, "the rest"))


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "heads", "scale"), [(7, 4, None), (5, 2, 0.7)])
def test_attention_in_blocks(name, is_causal, queries, heads, scale):
    torch.manual_seed(0)
    shapes = [(2, 4, queries, 8), (2, heads, 7, 8), (2, heads, 7, 8), (2, 1, queries, 7)]
    query, key, value, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    is_flash = name.endswith("flash_attention")  # It takes no bias, and aligns its mask at the last query.
    seen = torch.ones(queries, 7, dtype=torch.bool).tril(7 if not is_causal else 7 - queries if is_flash else 0)
    if not is_flash:
        bias.data[0, 0, 1] = -math.inf
    mask = (bias.nan_to_num(0, 0, 0) * 0 if is_flash else bias).masked_fill(~seen, -math.inf)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    gradients = torch.autograd.grad(expected, inputs, gradient := torch.randn_like(expected))
    given = {"query": query, "key": key, "value": value, "attn_bias": bias, "attn_mask": bias}
    given |= {"is_causal": is_causal, "scale": scale, "grad_out": gradient, "grad_input_mask": [True] * 4}
    with torch.no_grad(), mock.patch("precision_guard._tape.plain_kernels._SCORES", 2 * 4 * 7 * 3):
        (output, rest), found = call(name, **given), call(f"{name}_backward", **given)
    assert (rest, len(found)) == ("the rest", 4 if "efficient" in name else 3)
    torch.testing.assert_close((output, *found), (expected, *gradients[: len(found)]))


def test_every_fused_attention_and_cudnn_rnn_has_plain_arithmetic_or_keeps_its_type():
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_")]
    wanted = [name.partition(".") for name in names if "_attention" in name or name.startswith("_cudnn_rnn")]
    kernels = [kernel_of(getattr(getattr(torch.ops.aten, name), overload or "default")) for name, _, overload in wanted]
    handed_fp32 = {kernel.name for kernel in kernels if not (kernel.keeps_type or kernel.name in PLAIN)}
    # These are made of other operators, or check the type themselves.
    assert {name for name in handed_fp32 if not ("math" in name or "multi_head" in name or "triton" in name)} == set()


def test_a_converted_tensor_keeps_its_layout():
    values = torch.arange(200.0).bfloat16()[35:].as_strided((3, 5), (20, 2))
    wide = with_type(values, torch.float32)
    assert (wide.stride(), wide.storage_offset(), wide.tolist()) == ((20, 2), 3, values.tolist())
