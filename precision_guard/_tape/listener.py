"""The dispatch mode that receives each kernel of a pass, from the dispatcher or from `listening`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._numerics.trees import tensors_in
from precision_guard._tape.tape import Kernel, kernel_of


class Listener(internals.WatchingMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if internals.in_symbolic_trace():
            return function(*args, **kwargs)
        if types and internals.has_wrappers(types):
            return NotImplemented  # A sharded or quantized tensor comes back as operations on its plain parts.
        kernel = kernel_of(function)
        is_whole = internals.arrives_whole(function)
        autocast = _callers_autocast(args, kwargs) if is_whole or kernel.uses_autocast else None
        compute = partial(function, *args, **kwargs)
        if is_whole or autocast is not None:
            compute = partial(_as_without_modes, compute, function if is_whole else None, autocast)
        with internals.without_function_modes():
            if args and isinstance(args[0], Tensor) and args[0].dtype.is_complex:
                compute = partial(internals.call_with_lazy_conjugates, compute)
            return self.record(kernel, args, kwargs, compute, autocast)

    def record(
        self,
        kernel: Kernel,
        args: Any,
        kwargs: dict[str, Any],
        compute: Callable[[], Any],
        autocast: tuple[str, torch.dtype] | None = None,
    ) -> Any:
        """Returns the result of `compute`, which runs the kernel."""
        raise NotImplementedError

    def note_unseen(self, results: Sequence[Tensor] = ()) -> None:
        """Is called where the pass runs kernels of which nothing is known but, at most, their `results`."""

    def link_results(self, pairs: Sequence[tuple[Tensor, Tensor]], *, is_random: bool) -> None:
        """Is called with each new tensor that a compiled graph returned, and its counterpart from an eager run.

        `is_random` says that the graph draws random numbers, which the two runs draw differently.
        """


def get_written_tensors(kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [tensor for name in kernel.written for tensor in tensors_in(kernel.argument(name, args, kwargs))]


def get_device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    devices = [tensor.device for tensor in tensors_in(args)]
    return torch.device(kwargs.get("device") or next((d for d in devices if d.type != "cpu"), "cpu"))


def _callers_autocast(args: Any, kwargs: dict[str, Any]) -> tuple[str, torch.dtype] | None:
    device = get_device(args, kwargs).type
    dtype = internals.callers_autocast(device)
    return None if dtype is None else (device, dtype)


def _as_without_modes(compute: Callable[[], Any], composite: Any, autocast: Any) -> Any:
    """Runs a kernel so that the operators which it calls compute as they do without a dispatch mode."""
    with torch.autocast(*autocast) if composite is None else internals.as_called(composite):
        return compute()
