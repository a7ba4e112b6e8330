"""Plain fp32 arithmetic, which a replay runs in the place of a kernel that is tied to its recorded type.

Flash attention refuses fp32, and cuDNN's reads it as fp16. One seed gives dropout another mask in each type and layout.
cuDNN's batch norm hands its backward pass a workspace that depends on the type. Each function here gets the kernel's
arguments in fp32, by name, and a function that runs the kernel as recorded, for its mask or its workspace.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

Arguments = Mapping[str, Any]
AsRecorded = Callable[[], tuple[Any, ...]]
# Attention scores that are held at a time.
_SCORES = 2**24


def _dropout(given: Arguments, as_recorded: AsRecorded) -> tuple[Any, ...]:
    _, mask = as_recorded()
    factor = 1 if given["train"] is False or given["p"] == 1 else 1 / (1 - given["p"])
    return given["input"] * mask * factor, mask


def _batch_norm(given: Arguments, as_recorded: AsRecorded) -> tuple[Any, ...]:
    recorded = as_recorded()
    results = torch.native_batch_norm(*given.values())
    return (*results, recorded[3]) if given["training"] else (results[0], *recorded[1:])


def _batch_norm_backward(given: Arguments, _: AsRecorded) -> tuple[Any, ...]:
    names = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    return torch.ops.aten.native_batch_norm_backward(*map(given.get, names), True, given["epsilon"], [True] * 3)


class _Attention:
    def __init__(self, given: Arguments, *, aligns_last: bool) -> None:
        """If it `aligns_last`, the last query of a causal mask sees all keys. Otherwise the first sees one."""
        self.query = given["query"]
        heads, length, width = self.query.shape[-3:]
        self.key = given["key"].repeat_interleave(heads // given["key"].shape[-3], -3)
        self.value = given["value"].repeat_interleave(heads // given["value"].shape[-3], -3)
        self.scale = 1 / math.sqrt(width) if given.get("scale") is None else given["scale"]
        self.shape = (*self.query.shape[:-1], self.key.shape[-2])
        self.bias = given.get("attn_bias", given.get("attn_mask"))
        self._is_causal = given.get("is_causal")
        self._ahead = self.shape[-1] - length if aligns_last else 0

    def blocks(self) -> Iterator[tuple[Any, Tensor]]:
        """Yields the index of some queries, and their weights for all keys."""
        count = max(1, _SCORES * self.shape[-2] // math.prod(self.shape))
        for start in range(0, self.shape[-2], count):
            rows = (..., slice(start, start + count), slice(None))
            scores = self.query[rows] @ self.key.mT * self.scale
            if self.bias is not None:
                scores += self.bias.expand(self.shape)[rows]
            if self._is_causal:
                later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(start + self._ahead + 1)
                scores.masked_fill_(later, -math.inf)
            yield rows, scores.softmax(-1).masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)


def _attention(given: Arguments, as_recorded: AsRecorded, *, aligns_last: bool) -> tuple[Any, ...]:
    attention = _Attention(given, aligns_last=aligns_last)
    return torch.cat([weights @ attention.value for _, weights in attention.blocks()], -2), *as_recorded()[1:]


def _attention_backward(given: Arguments, _: AsRecorded, *, aligns_last: bool) -> tuple[Any, ...]:
    attention = _Attention(given, aligns_last=aligns_last)
    gradient = next(iter(given.values()))
    for_query, for_key, for_value = map(torch.zeros_like, (attention.query, attention.key, attention.value))
    wanted = given.get("grad_input_mask")
    for_bias = gradient.new_zeros(attention.shape) if wanted and wanted[3] else None
    for rows, weights in attention.blocks():
        for_value += weights.mT @ gradient[rows]
        for_weights = gradient[rows] @ attention.value.mT
        for_scores = weights * (for_weights - (weights * for_weights).sum(-1, keepdim=True))
        for_query[rows] = for_scores @ attention.key * attention.scale
        for_key += for_scores.mT @ attention.query[rows] * attention.scale
        if for_bias is not None:
            for_bias[rows] = for_scores
    for_key = for_key.unflatten(-3, (given["key"].shape[-3], -1)).sum(-3)
    for_value = for_value.unflatten(-3, (given["value"].shape[-3], -1)).sum(-3)
    if wanted is None:
        return for_query, for_key, for_value
    return for_query, for_key, for_value, None if for_bias is None else for_bias.sum_to_size(attention.bias.shape)


PLAIN: dict[str, Callable[[Arguments, AsRecorded], tuple[Any, ...]]] = {
    "native_dropout": _dropout,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
}
"""By the name of the kernel that each replaces."""
for _kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"):
    _aligns_last = _kind == "flash_attention"
    PLAIN[f"scaled_dot_product_{_kind}"] = partial(_attention, aligns_last=_aligns_last)
    PLAIN[f"scaled_dot_product_{_kind}_backward"] = partial(_attention_backward, aligns_last=_aligns_last)
