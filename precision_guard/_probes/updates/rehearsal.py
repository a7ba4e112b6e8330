"""Judging an optimizer whose arithmetic cannot be followed, since it is compiled or has kernels of its own.

A new optimizer of its class takes one step on the host, on small stand-ins of the weights: once in 16 bits, and once in
fp32. Nothing of the real one is touched. A first step is larger than later ones, so this errs towards silence.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard._model.sites import Site
from precision_guard._numerics.trees import floats_in, map_tensors
from precision_guard._probes.updates.losses import Update, Write, Writer, is_any_like, measure, rounded
from precision_guard._rollback.snapshot import GlobalGenerators
from precision_guard._torch_internals import stored_values

# Of a stand-in for a matrix. It has elements enough for stochastic rounding to move some.
_SHAPE = (64, 32)


class Sampled(NamedTuple):
    weight: np.ndarray
    gradient: np.ndarray


class _Result(NamedTuple):
    weight: np.ndarray
    state: list[np.ndarray]


def _filled(values: np.ndarray) -> np.ndarray:
    return np.resize(values, np.prod(_SHAPE))


def _stand_in(weight: Tensor, sampled: Sampled, dtype: torch.dtype | None) -> Tensor:
    shape = _SHAPE if weight.dim() > 1 else (-1,)
    values, gradient = (torch.from_numpy(_filled(part)).to(dtype or weight.dtype).view(shape) for part in sampled)
    stand_in = torch.nn.Parameter(values)
    stand_in.grad = gradient
    return stand_in


def _like(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor], growth: Callable[[Tensor], float]) -> Optimizer:
    def options(source: Mapping[str, Any]) -> dict[str, Any]:
        return copy.deepcopy(map_tensors(Tensor.cpu, {key: source[key] for key in optimizer.defaults if key in source}))

    groups: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        if weights := [weight for weight in group["params"] if weight in stand_ins]:
            groups.append(options(group) | {"params": [stand_ins[weight] for weight in weights]})
            groups[-1]["lr"] *= growth(weights[0])
    accepted = inspect.signature(type(optimizer)).parameters
    arguments: Any = {key: value for key, value in options(optimizer.defaults).items() if key in accepted}
    found = type(optimizer)(groups, **arguments)
    # Some arguments, such as whether to round stochastically, are kept as attributes.
    vars(found).update({key: value for key, value in vars(optimizer).items() if key in accepted and _is_plain(value)})
    return found


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.detach().double().reshape(-1).numpy()


def _step(
    optimizer: Optimizer,
    samples: Mapping[Tensor, Sampled],
    growth: Callable[[Tensor], float],
    dtype: torch.dtype | None,
) -> list[_Result]:
    stand_ins = {weight: _stand_in(weight, sampled, dtype) for weight, sampled in samples.items()}
    generators = GlobalGenerators(torch.device("cpu"))
    try:
        other = _like(optimizer, stand_ins, growth)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            inspect.unwrap(type(other).step)(other, lambda: None)  # Past the hooks that all optimizers have.
    finally:
        generators.restore()
    return [
        _Result(_flat(weight), [_flat(t) for t in floats_in(other.state.get(weight)) if t.shape == weight.shape])
        for weight in stand_ins.values()
    ]


def _compensates(before: np.ndarray, narrow: _Result, exact: np.ndarray, dtype: torch.dtype) -> bool:
    """Whether it rounds stochastically, or keeps a remainder or a master copy."""
    is_far_too_small = rounded(before + 2 * (exact - before), dtype) == before
    kept = (values - offset for values in narrow.state for offset in (0, narrow.weight))
    return bool((narrow.weight != before)[is_far_too_small].any()) or is_any_like(kept, exact - narrow.weight)


def rehearse(
    optimizer: Optimizer, samples: Mapping[Tensor, Sampled], growth: Callable[[Tensor], float]
) -> dict[Tensor, Update] | None:
    """`None` for an optimizer that compensates. It raises whatever one does that cannot be made or stepped so."""
    narrow, wide = (_step(optimizer, samples, growth, dtype) for dtype in (None, torch.float32))
    writer, updates = Writer(Site(op="step"), "optimizer"), {}
    for (weight, sampled), real, (exact, _) in zip(samples.items(), narrow, wide, strict=True):
        before = _filled(sampled.weight)
        if _compensates(before, real, exact, weight.dtype):
            return None
        count = len(sampled.weight)
        write = Write((exact - before)[:count], (real.weight - before)[:count], writer)
        updates[weight] = measure(stored_values(weight), sampled.weight, [write], decaying=sampled.gradient == 0)
    return updates
