"""DDP's wrappers, where the step calls them itself."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from precision_guard import _torch_internals as internals
from precision_guard._model.patches import patched
from precision_guard._rollback.gradients import accumulators
from precision_guard._rollback.snapshot import Saved, SavedDict


def wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    """The one that the model is, or that `torch.compile` has wrapped."""
    inner = internals.children(model).get(internals.COMPILED_CHILD, model)
    return [inner] if isinstance(inner, DistributedDataParallel) else []


def _past(wrapper: DistributedDataParallel, _: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


@contextmanager
def past_wrappers(wrappers: Iterable[DistributedDataParallel]) -> Iterator[None]:
    """Keeps DDP from reducing the gradients of a trial, and from noticing them."""
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(patched(wrapper, forward=partial(_past, wrapper)))
            stack.enter_context(wrapper.no_sync())
            if wrapper.find_unused_parameters:
                _hide_gradients(wrapper, stack)
        yield


def _hide_gradients(wrapper: DistributedDataParallel, stack: ExitStack) -> None:
    """DDP's hook takes a parameter that has a gradient as used in the next step. So each gets its own after that."""
    held: dict[Tensor, Tensor | None] = {}

    def take(parameter: Tensor, gradients: tuple[Tensor | None]) -> tuple[None]:
        total = parameter.grad
        parameter.grad = None
        if (gradient := gradients[0]) is not None:
            own = gradient.clone() if gradient.is_sparse else torch.empty_like(parameter).copy_(gradient)
            total = own if total is None else total + own
        held[parameter] = total
        return (None,)

    def give(parameter: Tensor, *_: Any) -> None:
        parameter.grad = held.pop(parameter)

    for parameter, node in accumulators(wrapper.parameters()).items():
        stack.callback(node.register_prehook(partial(take, parameter)).remove)
        stack.callback(node.register_hook(partial(give, parameter)).remove)


def sync_flags(wrappers: Iterable[nn.Module]) -> list[Saved]:
    """DDP notes on each pass whether the next one begins by sharing the buffers."""
    return [SavedDict(vars(wrapper), ["require_forward_param_sync"]) for wrapper in wrappers]
