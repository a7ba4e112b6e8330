"""Imitations of CUDA's kernels, for the simulated device. Each has a habit that was read from torch's source."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten
misuses = []
"""The calls that a GPU would have answered with garbage."""
_order = torch.Generator()


def _attend(given):
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    bias = None if given.get("attn_bias") is None else given["attn_bias"].float()
    return F.scaled_dot_product_attention(query, key, value, bias, is_causal=bool(given.get("is_causal")))


def _check_type(name, given):
    if given["query"].dtype is torch.float32 and "flash" in name:
        raise RuntimeError("FlashAttention only supports fp16 and bf16")
    if given["query"].dtype is torch.float32 and "cudnn" in name:
        misuses.append(name)


def _attention(name, given):
    _check_type(name, given)
    query, nothing = given["query"], lambda: torch.zeros((), dtype=torch.int64)
    output, sums = _attend(given).to(query.dtype), torch.zeros(query.shape[:-1])
    if "efficient" in name:
        return output, F.pad(sums, (0, 3), value=torch.inf), nothing(), nothing()
    return output, sums, nothing(), nothing(), 1, 1, nothing(), nothing(), query.new_zeros(0)


def _attention_backward(name, given):
    _check_type(name, given)
    query, key, value, gradient = (given[name].float() for name in ("query", "key", "value", next(iter(given))))
    weights = _attend(given | {"value": torch.eye(key.shape[-2]).expand(*key.shape[:-1], -1)})
    for_weights = gradient @ value.mT
    for_scores = torch._softmax_backward_data(for_weights, weights, -1, torch.float32) / query.shape[-1] ** 0.5
    found = [part.to(given["query"].dtype) for part in (for_scores @ key, for_scores.mT @ query, weights.mT @ gradient)]
    return (*found, None) if "efficient" in name else tuple(found)


def _dropout(_, given):
    """Its mask depends on the type, the layout and the alignment."""
    x, share = given["input"], given["p"]
    shift = x.element_size() + x.is_contiguous() + x.storage_offset() % 4
    mask = torch.rand(x.shape).roll(shift) > share
    return x * mask / (1 - share), mask


def _index_add(_, given):
    """Atomic additions round after each row, in another order on each call."""
    total, index = given["self"].clone(), given["index"]
    order = torch.randperm(len(index), generator=_order)
    for column in order[index[order].argsort(stable=True)].view(len(total), -1).t():
        total += given["source"][column]
    return total


def _batch_norm(_, given):
    return *torch.native_batch_norm(*given.values()), torch.zeros(given["input"].element_size(), dtype=torch.uint8)


def _batch_norm_backward(name, given):
    if len(given["reserveSpace"]) != given["input"].element_size():
        misuses.append(name)
    names = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    return aten.native_batch_norm_backward(*map(given.get, names), True, given["epsilon"], [True] * 3)


def _grouped_mm(_, given):
    """It takes only bf16, and leaves the rows behind the last group as it found them."""
    rows, matrices, ends = given["self"], given["mat2"], given["offs"].tolist()
    if rows.dtype is not torch.bfloat16:
        raise RuntimeError("Expected mat_a to be BFloat16")
    result = rows.new_full((len(rows), matrices.shape[-1]), torch.nan)
    for start, end, matrix in zip([0, *ends], ends, matrices, strict=False):
        result[start:end] = rows[start:end] @ matrix
    return result


KERNELS = {
    "native_dropout": _dropout,
    "index_add": _index_add,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_grouped_mm": _grouped_mm,
}
for _kind in ("flash", "efficient", "cudnn"):
    KERNELS[f"_scaled_dot_product_{_kind}_attention"] = _attention
    KERNELS[f"_scaled_dot_product_{_kind}_attention_backward"] = _attention_backward


def run(operator, args, kwargs):
    """Runs an operator on host tensors, as CUDA would."""
    name = operator.overloadpacket.__name__
    names = [argument.name for argument in operator._schema.arguments]
    return KERNELS[name](name, dict(zip(names, args, strict=False)) | kwargs)
