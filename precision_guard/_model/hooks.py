"""Module and gradient hooks that cannot break a run, and that one object removes.

    with Hooks(attempt) as hooks:
        hooks.after_forward(layer, print)
        model(x)

While any are open, the method through which torch calls every module is wrapped. Hooks on a layer would be copied and
pickled with it, and would take a fused layer off its fast path. torch's global hooks come too late to promote the
module that is being called, and miss its keyword arguments. For a compiled graph, `GraphInterpreter` runs the hooks.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from precision_guard import _torch_internals as internals
from precision_guard._model.boundary import Boundary

# torch frees the nodes that Python has touched by recursion, and some 30,000 in a chain overflow its stack.
MAX_GRADIENT_HOOKS = 8192
_lock = threading.Lock()
_open: tuple["Hooks", ...] = ()
_wrapped_call: Any = None
_is_wrapped = False


class _Unrecorded(threading.local):
    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


unrecorded = _Unrecorded()
"""Keeps the guard's own work inside a pass off the tape. That work must write to none of the pass's tensors."""


@torch.compiler.disable
def run_pre_hooks(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    for hooks in _open:
        for hook in hooks.before_any:
            hook(module)
        for hook in hooks.before.get(id(module), ()):
            hooks.call(hook, args, kwargs)


@torch.compiler.disable
def run_post_hooks(module: nn.Module, output: Any) -> None:
    for hooks in _open:
        for hook in hooks.after.get(id(module), ()):
            hooks.call(hook, output)


def _hooked_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _wrapped_call(module, *args, **kwargs)
    output = None
    run_pre_hooks(module, args, kwargs)
    try:
        output = _wrapped_call(module, *args, **kwargs)
        return output
    finally:
        run_post_hooks(module, output)


internals.never_compile(_hooked_call.__code__)


def _set_open(hooks: "Hooks", is_open: bool) -> None:
    """Wraps torch's method for the first, and unwraps it after the last, unless someone has wrapped it since."""
    global _open, _wrapped_call, _is_wrapped
    with _lock:
        _open = (*(other for other in _open if other is not hooks), *[hooks] * is_open)
        current = getattr(nn.Module, internals.MODULE_CALL)
        if _open and not _is_wrapped:
            _wrapped_call, _is_wrapped = current, True
            setattr(nn.Module, internals.MODULE_CALL, _hooked_call)
        elif not _open and current is _hooked_call:
            _is_wrapped = False
            setattr(nn.Module, internals.MODULE_CALL, _wrapped_call)


@contextmanager
def unwrapped_module_call() -> Iterator[None]:
    """Enter it around a compilation. Dynamo would guard on the wrapper, and compile again once that is gone."""
    is_ours = getattr(nn.Module, internals.MODULE_CALL) is _hooked_call
    if is_ours:
        setattr(nn.Module, internals.MODULE_CALL, _wrapped_call)
    try:
        yield
    finally:
        if is_ours:
            setattr(nn.Module, internals.MODULE_CALL, _hooked_call)


class Hooks:
    """A set of hooks. They run between `open` and `remove`, and their failures go to `attempt`."""

    def __init__(self, attempt: Boundary) -> None:
        self._attempt = attempt
        self.before_any: list[Callable[[nn.Module], None]] = []
        """These get each module that is called, before torch looks its `forward` up. They must not raise."""
        self.before: dict[int, list[Callable[..., None]]] = defaultdict(list)
        self.after: dict[int, list[Callable[..., None]]] = defaultdict(list)
        self._handles: list[RemovableHandle] = []
        self._gradient_hooks = 0

    def open(self) -> "Hooks":
        _set_open(self, True)
        return self

    def remove(self, *_: object) -> None:
        _set_open(self, False)
        while self._handles:
            self._handles.pop().remove()
        self.before.clear()
        self.after.clear()

    __enter__, __exit__ = open, remove

    @torch.compiler.disable
    def call(self, hook: Callable[..., None], *args: Any) -> None:
        if self in _open and not internals.in_function_transform():
            with self._attempt, internals.without_function_modes(), unrecorded:
                hook(*args)

    def before_forward(self, module: nn.Module, hook: Callable[[Any, Any], None]) -> None:
        """`hook` gets the arguments and the keyword arguments, before the module's own hooks do."""
        self.before[id(module)].append(hook)

    def after_forward(self, module: nn.Module, hook: Callable[[Any], None]) -> None:
        """`hook` gets the output after the module's own hooks, or `None` after an exception."""
        self.after[id(module)].append(hook)

    def has_room_for(self, count: int) -> bool:
        return self._gradient_hooks + count <= MAX_GRADIENT_HOOKS

    def before_node(self, node: Node, hook: Callable[[], None]) -> None:
        self._gradient_hooks += 1
        self._handles.append(node.register_prehook(lambda _: self.call(hook)))

    def after_node(self, node: Node, hook: Callable[[tuple[Tensor | None, ...]], None]) -> None:
        """`hook` gets the gradients that the node has computed."""
        self._handles.append(node.register_hook(lambda gradients, _: self.call(hook, gradients)))

    def on_gradient(self, tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
        if not (tensor.requires_grad and self.has_room_for(1)):
            return
        self._gradient_hooks += 1
        seen = False

        def direct(gradient: Tensor | None) -> None:
            nonlocal seen
            seen = True
            if gradient is not None:
                self.call(hook, gradient.detach() if gradient.requires_grad else gradient)

        self._handles.append(tensor.register_hook(direct))
        # An in-place change to a view, such as a ReLU after a Linear, drops the view's hooks but not its base's.
        base = internals.view_base(tensor)
        if base is None or base.grad_fn is None or tensor.is_nested or base.numel() != tensor.numel():
            return
        if base.is_contiguous() and tensor.is_contiguous():
            shape = tensor.shape

            def through_base(gradient: Tensor | None) -> None:
                if not seen and gradient is not None:
                    self.call(hook, gradient.detach().reshape(shape))

            self._handles.append(base.register_hook(through_base))


# Seeing each torch call of eager code, beside `torch.compile`.


class Interceptor(TorchFunctionMode):
    """Compiled code passes through unseen, unless `intercept_traced` says otherwise."""

    is_probe = True
    """False for a mode that changes results, and that compiled code must therefore have too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return self.intercept_traced(func, args, kwargs or {})
        return self._eagerly(func, args, kwargs or {})

    @torch.compiler.disable
    def _eagerly(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.intercept(func, args, kwargs)

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def intercept_traced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


# Between two graphs, Dynamo would compile the handler as a function of its own, and then reuse it for another `func`.
internals.never_compile(Interceptor.__torch_function__.__code__)


class _SuspendedProbes(threading.local):
    modes: tuple[Interceptor, ...] = ()
    is_in_compiled_code = False


suspended_probes = _SuspendedProbes()


def _is_probe(mode: object) -> bool:
    return isinstance(mode, Interceptor) and mode.is_probe


def suspend_probe_modes() -> Callable[[], None]:
    """Call it on entering compiled code, which Dynamo would compile again for each stack of function modes.

    Returns the function that resumes them.
    """
    modes, outer = internals.get_function_modes(), dict(vars(suspended_probes))
    suspended_probes.modes += tuple(filter(_is_probe, modes))
    suspended_probes.is_in_compiled_code = True
    internals.set_function_modes([mode for mode in modes if not _is_probe(mode)])

    def resume() -> None:
        internals.set_function_modes(modes)
        vars(suspended_probes).clear()
        vars(suspended_probes).update(outer)

    return resume


@contextmanager
def resumed_probe_modes(*, keeps_others: bool) -> Iterator[None]:
    """Enter it around an eager run of a compiled graph."""
    modes = internals.get_function_modes()
    internals.set_function_modes([*(modes if keeps_others else ()), *suspended_probes.modes])
    try:
        yield
    finally:
        internals.set_function_modes(modes)
