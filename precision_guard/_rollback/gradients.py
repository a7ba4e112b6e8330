"""The gradients of parameters: keeping those of a window, and setting them aside for an extra pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from precision_guard import _torch_internals as internals
from precision_guard._model.memory import offloaded
from precision_guard._numerics.trees import is_dense
from precision_guard._rollback.snapshot import clones

REMAINDER = "precision_guard_remainder"
"""The attribute in which a 16-bit gradient holds its further digits, while it is accumulated in fp32."""
Places = Callable[[], list[tuple[Any, str]]]
"""Lists the attributes that hold gradients. FSDP2 makes some of its own only in the first pass."""


def gradient_places(parameters: Iterable[Tensor]) -> Places:
    return partial(list, [(parameter, "grad") for parameter in parameters])


def held_in(places: Places) -> dict[tuple[Any, str], Tensor]:
    return {place: gradient for place in places() if (gradient := getattr(*place)) is not None}


def clear(places: Places) -> None:
    for owner, name in places():
        setattr(owner, name, None)


class Gradients:
    """A copy of what an accumulation window holds so far."""

    def __init__(self, places: Places) -> None:
        self._places = places
        held = held_in(places)
        self._copies = dict(zip(held, clones([gradient.detach() for gradient in held.values()]), strict=True))
        rests = {
            place: getattr(gradient, REMAINDER) for place, gradient in held.items() if hasattr(gradient, REMAINDER)
        }
        self._remainders = dict(zip(rests, clones(rests.values()), strict=True))

    def __bool__(self) -> bool:
        return bool(self._copies)

    def restore(self) -> None:
        clear(self._places)
        for place, copy in self._copies.items():
            setattr(*place, copy.clone())
            if place in self._remainders:
                setattr(getattr(*place), REMAINDER, self._remainders[place].clone())


def _is_engines(hook: Any) -> bool:
    """DeepSpeed reduces and frees each gradient in such a hook."""
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.")


@contextmanager
def set_aside(places: Places) -> Iterator[None]:
    """Empties the places, and afterwards gives each the same gradient again, with the same values.

    The user's hooks for the moment after a gradient is accumulated are off meanwhile, since they may step an optimizer.

    A graphed callable hands its static buffer out as the gradient, and a further pass overwrites that. So a gradient
    that shares its memory is copied to the host, unless it is a part of something larger, such as a bucket of DDP's.
    """
    held = held_in(places)
    plain = (g for g in held.values() if type(g) is Tensor and is_dense(g) and g.untyped_storage().nbytes() == g.nbytes)
    copies = [(gradient, offloaded(gradient.detach())) for gradient in plain if internals.shares_storage(gradient)]
    tables = (internals.accumulation_hooks(owner) for owner, _ in places() if isinstance(owner, Tensor))
    hooks = [(table, dict(table)) for table in tables if table]
    try:
        clear(places)
        for table, all_hooks in hooks:
            for key in [key for key, hook in all_hooks.items() if not _is_engines(hook)]:
                del table[key]
        yield
    finally:
        clear(places)
        for place, gradient in held.items():
            setattr(*place, gradient)
        for gradient, copy in copies:
            gradient.data.copy_(copy)
        for table, entries in hooks:
            table.update(entries)


def accumulators(parameters: Iterable[Tensor]) -> dict[Tensor, Node]:
    """Returns autograd's node for each parameter that has one. Hold them, or a checkpointed pass makes new ones."""
    found = {}
    with internals.without_any_modes():
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf and not internals.is_sharded(parameter):
                with suppress(RuntimeError, ValueError, AssertionError):  # A lazy, sparse or inference tensor has none.
                    found[parameter] = get_gradient_edge(parameter).node
    return found


@contextmanager
def before_accumulation(
    parameters: Iterable[Tensor], hook: Callable[[Tensor, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Calls `hook` with a parameter, its `grad`, and the gradient that is about to be added. It may return another."""

    def call(parameter: Tensor, gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        total, gradient = parameter.grad, gradients[0]
        if total is None or gradient is None or torch.is_grad_enabled() or total.dtype is not parameter.dtype:
            return None
        with internals.without_function_modes(), internals.without_autocast():
            replacement = hook(parameter, total, gradient) if is_dense(total) and is_dense(gradient) else None
        return None if replacement is None else (replacement,)

    nodes = accumulators(parameters)
    with ExitStack() as stack:
        for parameter, node in nodes.items():
            stack.callback(node.register_prehook(partial(call, parameter)).remove)
        yield
