"""Finding the state that an object can reach: through attributes, containers, slots, closures and helper objects.

A walk goes breadth first, so that its limits cut off what is furthest away. It saves each container as it passes, and
only lists the tensors and arrays, since copying those is a matter of cost. Each object is noted with its `Place`: the
attribute under which it was found. A message names it by that, and later steps find it there again.
"""

import array
import copy
import enum
import functools
import io
import math
import queue
import random
import socket
import threading
import types
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader
from torchmetrics import Metric

from precision_guard import _torch_internals as internals
from precision_guard._model.layers import is_wrapper
from precision_guard._numerics.trees import FROZEN_DICTS, is_dense
from precision_guard._rollback.snapshot import (
    Installed,
    Saved,
    SavedArray,
    SavedCells,
    SavedDict,
    SavedFields,
    SavedGenerator,
    SavedItems,
    SavedLength,
    SavedTensor,
    Snapshot,
    copy_values,
    has_type,
)
from precision_guard._rollback.user_code import Closure, Globals

# A container with more items, such as a data set, is followed only at its two ends.
_FOLLOWED_ITEMS = 1024
# Beyond what the owners hold directly, a walk ends after this many objects.
_OBJECTS = 20_000
# Of a longer container, only the length is saved: on an ordinary step, and on one that saves all that it reaches.
LONG, _VERY_LONG = 2**14, 2**18


class Kind(enum.Enum):
    FIXED = enum.auto()
    """It cannot change, or it is not the model's to change."""
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    MODULE = enum.auto()
    CONTAINER = enum.auto()
    TUPLE = enum.auto()
    FROZEN_MAPPING = enum.auto()
    CALLABLE = enum.auto()
    OBJECT = enum.auto()
    STREAM = enum.auto()
    """An iterator, a file, a queue or the like. What is taken from it or put into it cannot be undone."""


class Reach(enum.Enum):
    """How far a walk goes from where it starts."""

    OWN = enum.auto()
    """To the containers, tensors and arrays that are held there directly."""
    OBJECTS = enum.auto()
    """To all that those reach, but not into modules."""
    MODULES = enum.auto()
    ALL = enum.auto()
    """To a module's class and its empty tables of hooks too. Each has a dozen, which few steps but the first fill."""


_INTO_MODULES = (Reach.MODULES, Reach.ALL)
_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_OWN_KINDS = (Kind.TENSOR, Kind.CONTAINER, Kind.ARRAY, Kind.GENERATOR)
_FIXED = (
    str,
    bytes,
    int,
    float,
    complex,
    type,
    types.ModuleType,
    enum.Enum,
    np.generic,
    random.SystemRandom,
    DataLoader,
    Installed,
)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_STREAMS = (Iterator, io.IOBase, socket.socket, queue.Queue, queue.SimpleQueue, threading.Thread)
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event, threading.Thread)
_KINDS = (
    (nn.Module, Kind.MODULE),
    (_FIXED, Kind.FIXED),
    ((dict, list, set, deque, bytearray, array.array), Kind.CONTAINER),
    (Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    (_GENERATORS, Kind.GENERATOR),
    ((tuple, frozenset), Kind.TUPLE),
    ((*FROZEN_DICTS, types.MappingProxyType), Kind.FROZEN_MAPPING),
    (_CALLABLES, Kind.CALLABLE),
    (_STREAMS, Kind.STREAM),
)
# The machinery around a model. It has its own ways of being rolled back, or none is wanted.
_MACHINERY = ["lightning", "pytorch_lightning", "precision_guard", "logging", "pathlib", "torch.distributed"]
_MACHINERY += [
    "accelerate",
    "deepspeed",
    "datasets",
    "tokenizers",
    "transformers.trainer_callback",
    "transformers.trainer_utils",
]
# A subclass of one of these is machinery too, wherever it is defined.
_MACHINERY_BASES = frozenset({"Trainer", "Fabric", "Logger", "Strategy", "Precision", "TrainingArguments"})
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers", "logging")


def _is_machinery_base(kind: type) -> bool:
    return kind.__name__ in _MACHINERY_BASES and str(kind.__module__).startswith(_FRAMEWORKS)


@functools.lru_cache(maxsize=4096)
def _kind_of(kind: type) -> Kind:
    package = str(kind.__module__)
    if found := next((found for classes, found in _KINDS if issubclass(kind, classes)), None):
        return found
    if package.startswith(("multiprocessing.", "concurrent.", "sqlite3")):
        return Kind.STREAM
    is_machinery = any(package == name or package.startswith((f"{name}.", "torch._")) for name in _MACHINERY)
    if is_machinery or any(map(_is_machinery_base, kind.__mro__)):
        return Kind.FIXED
    has_state = kind.__dictoffset__ or getattr(kind, "__slots__", None) or kind is types.CellType
    return Kind.OBJECT if has_state else Kind.FIXED


@functools.lru_cache(maxsize=4096)
def _slots_of(kind: type) -> list[str]:
    if kind is types.CellType:
        return ["cell_contents"]
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType) and name[:2] != "__"]


def _is_shared_with_threads(value: Any) -> bool:
    attributes = dict.values(vars(value)) if type(value).__dictoffset__ else ()
    return any(has_type(attribute, _LOCKS) for attribute in attributes)


def may_hold_state(callback: Any) -> bool:
    """False for the callbacks of Lightning, of transformers and of this package, and for subclasses of the guard."""
    is_guard = any(base.__module__.startswith("precision_guard.") for base in type(callback).__mro__)
    is_builtin = type(callback).__module__.startswith(_FRAMEWORKS)
    return not (is_guard or is_builtin) and _kind_of(type(callback)) is Kind.OBJECT  # type: ignore[arg-type]


def is_torchs(owner: Any) -> bool:
    return type(owner).__module__.startswith("torch.")


def is_shared_memory(value: Any) -> bool:
    """Returns whether another process, such as a loader's worker, may write to this tensor or array at any time."""
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.is_cpu and is_dense(value) and value.is_shared()
    return not isinstance(value, np.ndarray)


class Place(NamedTuple):
    """An attribute of a module, of a class or of a DataModule, or a global. Without a name, the owner itself."""

    owner: Any
    name: str | None = None


def describe(kind: type, place: Place | None) -> str:
    """Names an object, as in "Tensor in `Model.table`"."""
    if place is None or place.name is None:
        return kind.__name__
    if isinstance(place.owner, Globals | Closure):
        return f"{kind.__name__} in `{place.name}`"
    owner = place.owner if isinstance(place.owner, type) else type(place.owner)
    return f"{kind.__name__} in `{owner.__name__}.{place.name}`"


class Walk:
    """Finds objects, each once over all calls, and holds what it has found.

    Args:
        skipped: Objects that it passes over.
        saved_whole: The ids of containers that are saved whole, however long they are.
        saves_weights: False under FSDP, which swaps and frees the weights as it goes.
    """

    def __init__(
        self, skipped: Iterable[Any] = (), saved_whole: Container[int] = (), saves_weights: bool = True
    ) -> None:
        self.containers = Snapshot()
        self.generators = Snapshot()
        self.tensors: list[SavedTensor] = []
        """They have no copies yet."""
        self.arrays: list[tuple[np.ndarray, Place | None]] = []
        self.streams: list[tuple[Any, Place | None]] = []
        self.modules: list[nn.Module] = []
        """Those that it has met, and not entered."""
        self._seen = set(map(id, skipped))
        self._saved_whole = saved_whole
        self._saves_weights = saves_weights
        self._pending: deque[tuple[Any, Place | None]] = deque()

    def add(
        self, reach: Reach, *, owners: Iterable[Any] = (), values: Iterable[tuple[Any, Place | None]] = ()
    ) -> "Walk":
        """Walks from these `values`, and from each attribute of these `owners`, which is a place of its own."""
        pending, seen = self._pending, self._seen
        pending += values
        for owner in owners:
            self._enter_owner(owner, reach)
        room = _OBJECTS + len(pending)
        while pending and room:
            value, place = pending.popleft()
            kind = _kind_of(type(value))  # type: ignore[arg-type]
            if kind is not Kind.FIXED and id(value) not in seen and (reach is not Reach.OWN or kind in _OWN_KINDS):
                try:
                    self._enter(value, kind, place, reach)
                except (MemoryError, torch.OutOfMemoryError):
                    raise
                except Exception:  # Inspection runs foreign code, such as a proxy's. Only that object stays unsaved.
                    continue
                room -= 1
        pending.clear()
        return self

    def _enter(self, value: Any, kind: Kind, place: Place | None, reach: Reach) -> None:
        held: Any = ()
        if kind is not Kind.MODULE:
            self._seen.add(id(value))
        if kind is Kind.TENSOR:
            is_left_alone = isinstance(value, nn.Parameter) and (not self._saves_weights or is_wrapper(value))
            if not (is_left_alone or value.is_meta or (type(value) is not Tensor and internals.is_sharded(value))):
                self.tensors.append(saved := SavedTensor(value))
                saved.place = place
        elif kind is Kind.CONTAINER:
            longest = _VERY_LONG if reach in _INTO_MODULES else LONG
            is_long = len(value) > longest and id(value) not in self._saved_whole
            is_dict = isinstance(value, dict)
            self.containers.append((SavedLength if is_long else SavedDict if is_dict else SavedItems)(value))
            self.containers[-1].place = place
            held = dict.values(value) if is_dict else value
            if reach is not Reach.OWN and type(value).__dictoffset__ and vars(value) is not value:
                self._enter_object(value, place)
        elif kind is Kind.TUPLE:
            held = value
        elif kind is Kind.FROZEN_MAPPING:
            held = value.values()
        elif kind is Kind.CALLABLE:
            held = _bound_to(value)
        elif kind is Kind.MODULE and reach in _INTO_MODULES:
            self._enter_owner(value, reach)
        elif kind is Kind.MODULE:
            self.modules.append(value)
        elif kind is Kind.ARRAY:
            self.arrays.append((value, place))
        elif kind is Kind.GENERATOR:
            self._save(self.generators, SavedGenerator(value), place)
        elif kind is Kind.STREAM or _is_shared_with_threads(value):
            self.streams.append((value, place))
        else:
            self._enter_object(value, place)
        if reach is not Reach.OWN:
            for item in held if len(held) <= _FOLLOWED_ITEMS else _ends(held):
                if type(item) not in _ATOMS:
                    self._pending.append((item, place))

    @staticmethod
    def _save(snapshot: Snapshot, saved: Saved, place: Place | None) -> None:
        saved.place = place
        snapshot.append(saved)

    def _enter_object(self, value: Any, place: Place | None) -> None:
        parts = [SavedDict(vars(value))] if type(value).__dictoffset__ else []
        if slots := _slots_of(type(value)):  # type: ignore[arg-type]
            parts.append(SavedFields(value, slots))
        for part in parts:
            self._save(self.containers, part, place)
            part.kind = type(value)
            self._pending += [(item, place) for item in part.entries.values() if type(item) not in _ATOMS]

    def _enter_owner(self, owner: Any, reach: Reach) -> None:
        if id(owner) in self._seen:
            return
        self._seen.add(id(owner))
        saved = attributes_of(owner)
        saved.place = Place(owner)
        self.containers.append(saved)
        entries = saved.entries
        names: Iterable[str] = sorted(entries.keys() - internals.MODULE_KEYS)
        if reach is Reach.OWN and isinstance(owner, Metric):  # The rest is torchmetrics' machinery.
            names = internals.metric_state_names(owner)
        for name in names:
            if type(value := entries[name]) not in _ATOMS and not name.endswith("__"):
                self._pending.append((value, Place(owner, name)))
        # The first call of a lazy module changes its class, and removes its hooks.
        if (reach is Reach.ALL and isinstance(owner, nn.Module)) or isinstance(owner, LazyModuleMixin):
            self._save(self.containers, SavedFields(owner, ["__class__"]), Place(owner))
            self._enter_tables(owner, internals.MODULE_TABLES, reach)
        elif reach is Reach.MODULES and isinstance(owner, nn.Module):
            self._enter_tables(owner, filter(entries.get, internals.MODULE_TABLES), reach)
        elif entries.get(internals.PARAMETERS):
            self._enter_tables(owner, [internals.PARAMETERS], reach)

    def _enter_tables(self, module: Any, names: Iterable[str], reach: Reach) -> None:
        """Enters the tables of a module's weights, buffers, children and hooks. Only hooks count towards the limit."""
        for name in names:
            if name == internals.PARAMETERS and not self._saves_weights:
                continue
            table = getattr(module, name, {})
            if isinstance(table, dict):  # TorchScript has a stand-in for it.
                self._save(self.containers, SavedDict(table), Place(module, name))
            for key, item in table.items():
                kind, place = _kind_of(type(item)), Place(module, key if isinstance(key, str) else name)  # type: ignore[arg-type]
                if kind in (Kind.TENSOR, Kind.MODULE):
                    if id(item) not in self._seen:
                        self._enter(item, kind, place, reach)
                elif kind is not Kind.FIXED:  # A hook may be any object.
                    self._pending.append((item, place))


def attributes_of(owner: Any) -> SavedDict:
    """Saves the attributes of an object or a class, some globals, or a closure's variables."""
    if isinstance(owner, Closure):
        return SavedCells(owner.cells)
    if isinstance(owner, Globals):
        return SavedDict(owner.namespace, owner.names)
    return SavedFields(owner) if isinstance(owner, type) else SavedDict(vars(owner))


def _ends(items: Any) -> list[Any]:
    return [*islice(items, 1), *(() if isinstance(items, set | frozenset) else islice(reversed(items), 1))]


def _bound_to(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return (function.func, *function.args, *function.keywords.values())
    return (function.__self__,) if hasattr(function, "__self__") else function.__closure__ or ()


def snapshot_of(value: Any, *, largest: float = math.inf) -> Snapshot:
    """Saves all that `value` reaches, with copies of its arrays and of its tensors of up to `largest` bytes."""
    walk = Walk().add(Reach.ALL, values=[(value, None)])
    small = []
    for saved in walk.tensors:
        if saved.nbytes <= largest:
            small.append(saved)
    copy_values(small)
    snapshot = Snapshot([*walk.containers, *walk.tensors, *walk.generators])
    for values, _ in walk.arrays:
        if values.flags.writeable:
            snapshot.append(SavedArray(values))
    return snapshot


def detached_copy(value: Any, function: Callable[[Tensor], Tensor] = lambda tensor: tensor.detach().clone()) -> Any:
    """Makes a deep copy in which `function` copies and detaches the tensors, those in a key-value cache too."""
    walk = Walk().add(Reach.OBJECTS, values=[(value, None)])
    memo: dict[int, Any] = {id(module): module for module in walk.modules}
    memo |= {id(saved.target): function(saved.target) for saved in walk.tensors}
    return copy.deepcopy(value, memo)
