"""Hearing of what torch's dispatcher does not show: Triton's launches, compiled code and CUDA graphs.

Their entry points are wrapped only while something is recorded, so an ordinary step pays nothing.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from precision_guard import _torch_internals as internals
from precision_guard._model.boundary import SILENT
from precision_guard._model.hooks import suspend_probe_modes, unwrapped_module_call
from precision_guard._model.sites import is_in_optimizer
from precision_guard._tape.compiled_graphs import call_observed
from precision_guard._tape.launches import Launch, describe
from precision_guard._tape.listener import Listener


class _Count(threading.local):
    value = 0


compiled_calls = _Count()
"""How often this thread has entered compiled code while anyone was listening."""
_thread_users = _Count()
"""How many `listening` contexts this thread has open."""


@torch.compiler.disable
def _launch(jitted: Any, run: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup or not (listeners := internals.dispatch_modes(Listener)):
        return run(jitted, *args, grid=grid, warmup=warmup, **kwargs)
    launch = Launch(partial(run, jitted), grid)
    compute = partial(run, jitted, *args, grid=launch.first_grid, warmup=False, **kwargs)
    with internals.without_any_modes():
        with SILENT:  # What such a launch writes becomes a gap in the tape.
            kernel, buffers = describe(launch, jitted.fn, args, kwargs)
            for listener in listeners:
                compute = partial(listener.record, kernel, buffers, {}, compute)
        return compute()


def _tune(tuner: Any, bench: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The autotuner's hundreds of launches are no part of the step."""
    with internals.without_any_modes():
        return bench(tuner, *args, **kwargs)


def _replay_graph(graph: Any, replay: Any) -> Any:
    for listener in internals.dispatch_modes(Listener):
        listener.note_unseen()
    return replay(graph)


def _enter_compiled(choose: Any, callback: Any) -> Any:
    chosen = choose(callback)
    # Two frames up is the caller of the compiled code. An eager `cond` or `flex_attention` compiles itself.
    if chosen is not None and not internals.frame(2).f_code.co_filename.startswith(internals.SELF_COMPILING):
        compiled_calls.value += 1
        with SILENT:  # Dynamo then compiles once more.
            if _thread_users.value:
                internals.call_after_compiled_code(internals.frame(1), suspend_probe_modes())
    return chosen


def _compile_frame(compile_frame: Any, /, *args: Any, **kwargs: Any) -> Any:
    with unwrapped_module_call():
        return compile_frame(*args, **kwargs)


def _call_graph(compiled: Callable[..., Any], *args: Any) -> Any:
    caller = internals.frame(2)  # One frame up is the wrapper of `torch.compiler.disable`.
    is_in_step = (_thread_users.value or internals.in_backward()) and not is_in_optimizer()
    if not is_in_step or caller.f_code.co_filename.startswith(internals.SELF_COMPILING):
        return compiled(*args)
    return call_observed(compiled, {"L": dict(caller.f_locals), "G": caller.f_globals}, *args)


def _wrap_graph(namespace: dict[str, Any], name: str) -> None:
    if name.startswith(internals.GRAPH_GLOBAL_PREFIX) and name in namespace and name not in _graphs:
        _graphs[name] = namespace, namespace[name]
        namespace[name] = torch.compiler.disable(partial(_call_graph, namespace[name]))


def _define_global(namespace: dict[str, Any], define: Any, name: str, value: Any) -> Any:
    cleanup = define(namespace, name, value)
    _wrap_graph(namespace, name)
    return cleanup


internals.never_compile(_enter_compiled.__code__)
# For each entry point: its module, its class if it has one, its name, and what gets its calls.
_ENTRY_POINTS: list[tuple[str, str | None, str, Any]] = [
    ("triton.runtime.jit", "JITFunction", "run", _launch),
    ("triton.runtime.interpreter", "InterpretedFunction", "run", _launch),
    ("triton.runtime.autotuner", "Autotuner", internals.TUNE_KERNEL, _tune),
    ("torch.cuda", "CUDAGraph", "replay", _replay_graph),
    (internals.DYNAMO_FRAMES, None, internals.ENTER_COMPILED, _enter_compiled),
    (*internals.DYNAMO_GLOBALS, _define_global),
    (*internals.COMPILE_FRAME, _compile_frame),
]
_lock = threading.Lock()
_users = 0
_originals: list[tuple[Any, str, Any]] = []
_graphs: dict[str, tuple[dict[str, Any], Any]] = {}
"""By the name of its global, the namespace and the function of each compiled graph that is wrapped."""


def _method(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    return lambda owner, /, *args, **kwargs: wrapper(owner, original, *args, **kwargs)


def _wrap() -> None:
    for module, kind, name, wrapper in _ENTRY_POINTS:
        owner = sys.modules.get(module) if kind is None else getattr(sys.modules.get(module), kind, None)
        if (original := getattr(owner, "__dict__", {}).get(name)) is not None:
            _originals.append((owner, name, original))
            setattr(owner, name, partial(wrapper, original) if kind is None else _method(wrapper, original))
    for namespace, name in internals.get_dynamo_globals():
        _wrap_graph(namespace, name)


def _unwrap() -> None:
    while _originals:
        setattr(*_originals.pop())
    while _graphs:
        name, (namespace, compiled) = _graphs.popitem()
        if name in namespace:  # Dynamo deletes it with its code.
            namespace[name] = compiled


@contextmanager
def listening() -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _wrap()
    _thread_users.value += 1
    try:
        yield
    finally:
        _thread_users.value -= 1
        with _lock:
            _users -= 1
            if not _users:
                _unwrap()
