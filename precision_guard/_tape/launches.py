"""A launch of a Triton kernel, as an operation that a tape can hold and replay.

Triton is never imported here. A kernel takes its types from its pointers, so fp32 buffers make it compute in fp32.
Which buffers it writes is read from its source.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_guard import _torch_internals as internals
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.tape import Kernel, whole_storage

# Triton's functions that write through a pointer, by the start of their names.
_STORES = ("store", "atomic_", "scatter", "inline_asm")
# Triton's names of the 16-bit types.
_LOW_TYPES = ("fp16", "bf16")
# Triton's `num_stages` on CUDA, for a launch that gives none.
_DEFAULT_STAGE_COUNT = 3


class Effects(NamedTuple):
    """What a kernel's source shows."""

    written: frozenset[str]
    """The parameters through which it may write."""
    calls: frozenset[str]
    """The names of all that it calls, also in other kernels."""


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _pointers_in(node: ast.AST, aliases: Mapping[str, set[str]]) -> set[str]:
    """Returns the parameters that an expression may point into."""
    if isinstance(node, ast.Name):
        return aliases.get(node.id, set())
    if (isinstance(node, ast.Call) and _name_of(node) == "load") or getattr(node, "attr", None) == "dtype":
        return set()
    return set().union(*(_pointers_in(child, aliases) for child in ast.iter_child_nodes(node)))


def _aliases_in(tree: ast.AST, parameters: Sequence[str]) -> dict[str, set[str]]:
    """Returns, for each variable, the parameters that it may point into."""
    aliases: dict[str, set[str]] = defaultdict(set, {name: {name} for name in parameters})
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)]
    known = 0
    while known != (known := sum(map(len, aliases.values()))):
        for assignment in assignments:
            pointers = set() if assignment.value is None else _pointers_in(assignment.value, aliases)
            for node in ast.walk(assignment):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    aliases[node.id] |= pointers
    return aliases


def _callee(call: ast.Call, scope: Mapping[str, Any]) -> Any:
    """Returns the Python function behind a call of another kernel, or `None`."""
    first, *attributes = ast.unparse(call.func).split(".")
    found = reduce(lambda owner, name: getattr(owner, name, None), [*attributes, "fn"], scope.get(first))
    return found if inspect.isfunction(found) else None


def _get_parameter_names(function: Any, count: int) -> list[str]:
    """Returns the parameter that each of `count` positional arguments goes to. A `*args` takes all the last ones."""
    specification = inspect.getfullargspec(function)
    return [*specification.args, *[specification.varargs or ""] * count][:count]


@cache
def effects_of(function: Any, callers: tuple[Any, ...] = ()) -> Effects:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    aliases = _aliases_in(tree, list(inspect.signature(function).parameters))
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    targets: list[ast.AST] = []
    calls: set[str] = set()
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name, callee = _name_of(call), _callee(call, scope)
        calls.add(name)
        if callee is not None and callee not in (function, *callers):
            inner = effects_of(callee, (function, *callers))
            given = [*zip(_get_parameter_names(callee, len(call.args)), call.args, strict=True)]
            given += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
            is_unpacked = bool(inner.written) and any(isinstance(argument, ast.Starred) for argument in call.args)
            targets += [value for parameter, value in given if is_unpacked or parameter in inner.written]
            calls |= inner.calls
        elif name.startswith(_STORES) or (isinstance(call.func, ast.Name) and name in aliases):
            targets.append(call)  # The latter is a kernel that came as an argument.
    written = set().union(*(_pointers_in(target, aliases) for target in targets))
    return Effects(frozenset(written), frozenset(calls))


class _Pointer(NamedTuple):
    """A tensor argument, as a window on one of a launch's buffers."""

    buffer: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class NotReplayable(Exception):
    """A launch reaches memory in a way that a replay cannot redirect."""


class Launch:
    """Launches a kernel again, on other buffers. It holds no tensor."""

    def __init__(self, run: Callable[..., Any], grid: Any) -> None:
        self._run = run
        self.grid = grid
        self.arguments: dict[int | str, Any] = {}
        """By position, or by keyword."""
        self.dtypes: list[torch.dtype] = []
        """Of its buffers, as recorded."""

    def first_grid(self, arguments: Any) -> Any:
        """Is the grid of the real launch. A function may hold tensors, and may answer otherwise later."""
        self.grid = self.grid(arguments) if callable(self.grid) else self.grid
        return self.grid

    def __call__(self, read: list[Tensor], written: list[Tensor]) -> list[Tensor]:
        buffers = [*written, *read]
        is_wide = [buffer.dtype for buffer in buffers] != self.dtypes
        arguments = {key: _restored(value, buffers, is_wide) for key, value in self.arguments.items()}
        args = [arguments[index] for index in sorted(key for key in arguments if isinstance(key, int))]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        with torch.cuda.device_of(buffers[0]):
            self._launch_with_fitting_stages(args, kwargs)
        return []

    def _launch_with_fitting_stages(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Tiles in fp32 need twice the shared memory, so a pipeline that was tuned for 16 bits may not fit."""
        while True:
            try:
                self._run(*args, grid=self.grid, warmup=False, **kwargs)
                return
            except Exception as error:
                stage_count = kwargs.get("num_stages") or _DEFAULT_STAGE_COUNT
                if type(error).__name__ != "OutOfResources" or stage_count <= 1:
                    raise
                kwargs["num_stages"] = stage_count - 1


def _restored(argument: Any, buffers: list[Tensor], is_wide: bool) -> Any:
    if isinstance(argument, _Pointer):
        buffer = buffers[argument.buffer]
        return buffer.as_strided(argument.size, argument.stride, buffer.storage_offset() + argument.offset)
    if type(argument) is tuple:
        return tuple(_restored(item, buffers, is_wide) for item in argument)
    is_low_type = type(argument).__module__.startswith("triton") and getattr(argument, "name", None) in _LOW_TYPES
    return type(argument)("fp32") if is_wide and is_low_type else argument


def _described(argument: Any, buffers: dict[Any, tuple[int, Tensor]]) -> Any:
    """Returns an argument with pointers in the place of its tensors, whose memory it adds to the `buffers`.

    A kernel may reach past a tensor, and on a GPU that would end the process. So a buffer is a whole storage, except
    for a weight, which may share one with the whole model.
    """
    if isinstance(argument, Tensor) and internals.is_plain(argument) and has_storage(argument):
        is_weight = isinstance(argument, nn.Parameter)
        key = id(argument) if is_weight else (address_of(argument), argument.dtype)
        index, buffer = buffers.setdefault(key, (len(buffers), argument if is_weight else whole_storage(argument)))
        offset = int(argument.storage_offset() - buffer.storage_offset())
        return _Pointer(index, argument.shape, argument.stride(), offset)
    if type(argument) is tuple:
        return tuple(_described(item, buffers) for item in argument)
    if isinstance(argument, tuple | list) or hasattr(argument, "data_ptr") or hasattr(argument, "base"):
        raise NotReplayable  # It is a descriptor of a tensor, or may hold one.
    return argument


def describe(launch: Launch, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Kernel, list[list[Tensor]]]:
    """Gives a launch its arguments. Returns its kernel, the buffers that it only reads, and those that it writes."""
    effects = effects_of(function)
    if "pointer_type" in effects.calls:
        raise NotReplayable
    buffers: dict[Any, tuple[int, Tensor]] = {}
    given: dict[int | str, Any] = dict(enumerate(args)) | kwargs
    names = _get_parameter_names(function, len(args))
    written_keys = [key for key in given if (names[key] if isinstance(key, int) else key) in effects.written]
    launch.arguments = {key: _described(given[key], buffers) for key in written_keys}
    written = len(buffers)
    launch.arguments |= {key: _described(value, buffers) for key, value in given.items() if key not in written_keys}
    tensors = [buffer for _, buffer in buffers.values()]
    launch.dtypes = [tensor.dtype for tensor in tensors]
    kernel = Kernel(
        launch,
        function.__name__,
        arguments=("read", "written"),
        written=("written",),
        is_foreign=True,
        is_product="dot" in effects.calls,
        may_alias=False,
    )
    return kernel, [tensors[written:], tensors[:written]]
