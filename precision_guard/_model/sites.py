"""Which module and which line of the user's code a Python stack is in."""

import ast
import contextlib
import importlib.util
import inspect
import linecache
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from precision_guard import _torch_internals as internals
from precision_guard._model.layers import WHOLE_STEP, Layers

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_utilities", "torchmetrics")
_PACKAGES = ("torch", "triton", "precision_guard", *_LIGHTNING)
_SPECS = filter(None, map(importlib.util.find_spec, _PACKAGES))
_LIBRARIES = (*(os.path.dirname(spec.origin or "") + os.sep for spec in _SPECS), contextlib.__file__)
# Code that only hands a call on to its kernel: the guard's modes, and torch's machinery for them.
_RELAYS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.join(os.path.dirname(torch.__file__), name) for name in internals.RELAYING_FILES),
)
# The functions through which a training loop calls the user's hooks. An adapter adds its own.
HOOK_CALLERS: set[str] = set()
_REFLECTED = {"radd": "add", "rsub": "sub", "rmul": "mul", "rdiv": "div", "rtruediv": "div", "rpow": "pow"}


class Line(NamedTuple):
    """A line of source, as one module runs it."""

    module: str | None
    source: str | None


@dataclass(frozen=True)
class Site:
    """A place in a step."""

    module: str | None = None
    op: str | None = None
    source: str | None = None

    @property
    def line(self) -> Line:
        return Line(self.module, self.source)


_NOWHERE, _THE_STEP = Site(), Site(WHOLE_STEP)
# Autograd's nodes. So many are safe to free by recursion.
_SHORT_GRAPH = 4096


def step_boundary[T](function: Callable[..., T], *args: Any) -> T:
    """Call `function`. The code that led here is no part of the step, and is never blamed."""
    return function(*args)


def call_at_site[T](modules: Sequence[object], source: str | None, function: Callable[..., T], *args: Any) -> T:
    """Calls `function` as if the stack had these `modules`, outermost first, and this `source` line."""
    return function(*args)


def op_name(function: Any) -> str:
    name = getattr(function, "__name__", "").strip("_")
    return _REFLECTED.get(name, name)


def _is_boundary(code: CodeType) -> bool:
    return code.co_name == internals.BACKWARD_CALL or code.co_name in HOOK_CALLERS or code is step_boundary.__code__


def is_in_optimizer() -> bool:
    """Whether an optimizer's `step` or one of its hooks is running. What its closure runs does not count."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if _is_boundary(frame.f_code):
            break
        if frame.f_code.co_name in ("step", "wrapper") and isinstance(frame.f_locals.get("self"), Optimizer):
            return True
    return False


def _site(frames: Iterable[tuple[FrameType, int | None]], layers: Layers, op: str | None, outside: Site) -> Site:
    """Finds the site in a stack. Each frame comes with its line, or with `None` where it is still running."""
    module = source = None
    for frame, line in frames:
        code = frame.f_code
        if not is_library(code.co_filename):
            source = source or f"{code.co_filename}:{line or frame.f_lineno}"
        elif _is_boundary(code):
            break
        elif code is call_at_site.__code__:
            source = source or frame.f_locals["source"]
            names = map(layers.name_of, reversed(frame.f_locals["modules"]))
            module = next((name for name in (module, *names) if name is not None), None)
        if module is None and code.co_name in ("forward", internals.MODULE_CALL):
            module = layers.name_of(frame.f_locals.get("self"))
        if module is not None and source is not None:
            break
    return Site(outside.module if module is None else module, op, source or outside.source)


@cache
def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def _running_frames() -> Iterator[tuple[FrameType, None]]:
    """`traceback.walk_stack` would work out the line of each."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame, None


def current_site(layers: Layers, op: str | None, outside: Site | None = None) -> Site:
    """`outside` fills in what the stack does not tell."""
    return _site(_running_frames(), layers, op, outside or _THE_STEP)


def _free_without_recursion(node: Any) -> None:
    """torch frees the nodes that Python has touched by recursion, and some 30,000 in a chain overflow its stack.

    Python defers the freeing of deeply nested lists. So the last reference to the following nodes is put into one.
    """
    node.metadata.setdefault("precision_guard.following", [following for following, _ in node.next_functions])


class SiteFinder:
    """Gives each operation of one pass its site. One of the backward pass belongs to its forward operation."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._nodes: dict[int, dict[int, Site]] = {}
        """By a node's number, and then by its thread: each thread numbers its nodes from zero."""
        self._touched = count()

    def find(self, op: str) -> Site:
        node = internals.running_node()
        forward = None if node is None else self._site_of(internals.node_number(node))
        if node is not None and next(self._touched) > _SHORT_GRAPH:
            _free_without_recursion(node)
        if forward is not None and not torch.is_grad_enabled():
            here = current_site(self._layers, op, _NOWHERE)
            # Otherwise checkpointing is repeating a forward pass, in which a custom function turns gradients off.
            if here.module is None:
                return forward if here.source is None else Site(forward.module, op, here.source)
        site = current_site(self._layers, op, forward)
        # Autograd numbers a node just before the operation that it belongs to reaches a dispatch mode.
        self._nodes.setdefault(internals.newest_node_number(), {}).setdefault(threading.get_ident(), site)
        return site

    def _site_of(self, number: int) -> Site | None:
        """A device's thread runs nodes of its own only where it has started a backward pass, as checkpointing does."""
        sites = self._nodes.get(number, {})
        if len(sites) < 2:
            return next(iter(sites.values()), None)
        is_own = any(frame.f_code.co_name == internals.BACKWARD_CALL for frame, _ in _running_frames())
        return next((site for thread, site in sites.items() if (thread == threading.get_ident()) is is_own), None)


def site_of_error(error: BaseException, layers: Layers) -> Site:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    callers = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_RELAYS)]
    return _site(frames, layers, _failed_call(callers[-1]) if callers else None, Site(WHOLE_STEP))


def _failed_call(frame: Any) -> str | None:
    """The name of the function that a frame was calling."""
    if frame.colno is None:
        return None
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(frame.filename))))
    except SyntaxError:
        return None
    for node in nodes:
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (frame.end_lineno, frame.end_colno):
            return getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    return None
