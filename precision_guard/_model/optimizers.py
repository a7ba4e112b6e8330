"""Optimizers as people bring them: wrapped, combined, and with a scheduler's mark on `step`."""

from collections.abc import Callable, Iterator
from functools import wraps
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_MARK = "precision_guard_patch"


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _held_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    for name, value in vars(optimizer).items():
        if name == "state":
            continue
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Optimizer))


def nested(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer and all that it wraps, the outer ones first."""
    found = [optimizer]
    for outer in found:
        found += [inner for inner in dict.fromkeys(_held_optimizers(outer)) if inner not in found]
    return found


def owners(optimizer: Optimizer) -> dict[Tensor, Optimizer]:
    """Returns the innermost optimizer of each weight that this process updates. That one holds its state."""
    # A `ZeroRedundancyOptimizer` lists all weights, and leaves most of them to the other ranks.
    whole = (one for one in nested(optimizer) if not hasattr(one, "consolidate_state_dict"))
    return {weight: one for one in whole for weight in weights_of(one)}


class StepPatch:
    """Sends the calls of one optimizer's `step` through `wrapper`, which gets the original and then the arguments.

    A scheduler that is made meanwhile wraps `step` too, and needs a bound method for that. Its wrapper must outlive
    this one, which then stays beneath it and only passes calls on.
    """

    def __init__(self, optimizer: Optimizer, wrapper: Callable[..., Any]) -> None:
        self._optimizer = optimizer
        self._replaced = vars(optimizer).get("step")
        self._wrapper: Callable[..., Any] | None = wrapper
        original = optimizer.step

        @wraps(getattr(original, "__func__", original))
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._wrapper is None else self._wrapper(original, *args, **kwargs)

        vars(step)[_MARK] = self
        self._method = vars(optimizer)["step"] = MethodType(step, optimizer)

    def remove(self) -> None:
        """Patches may be removed in any order."""
        self._wrapper = None
        attributes = vars(self._optimizer)
        while top := getattr(attributes.get("step"), _MARK, None):
            # A scheduler's wrapper has a copy of the mark.
            if top._wrapper is not None or top._method is not attributes["step"]:
                return
            if top._replaced is None:
                del attributes["step"]
            else:
                attributes["step"] = top._replaced
