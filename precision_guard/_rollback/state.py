"""Saving a model's state before every step, cheaply enough to leave on.

An ordinary step saves what the user's own modules hold directly, the buffers, and which value each global and class
attribute has. A sampled step saves all that the model reaches. Whatever else that step is seen to change is learned,
and saved on every step from then on.
"""

import enum
import operator
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from precision_guard import _torch_internals as internals
from precision_guard._model.layers import is_fsdp
from precision_guard._numerics.finite import all_finite
from precision_guard._numerics.trees import is_dense
from precision_guard._rollback.shards import Fsdp2, Shards
from precision_guard._rollback.snapshot import (
    Saved,
    SavedArray,
    SavedDict,
    SavedItems,
    SavedTensor,
    Snapshot,
    copy_values,
    has_type,
)
from precision_guard._rollback.user_code import UserCode, get_cells, read_code
from precision_guard._rollback.walk import (
    LONG,
    Place,
    Reach,
    Walk,
    attributes_of,
    describe,
    is_shared_memory,
    is_torchs,
    may_hold_state,
)

# Bytes that are copied on an ordinary step and on the first, of tensors that no step has been seen to write to.
ALLOWANCE, _FIRST_ALLOWANCE = 2**23, 2**26
# Bytes of large arrays that are copied on the first step. More would cost too much on each step that writes to them.
_ARRAY_ALLOWANCE = 2**27
# What a tensor that is no buffer counts for at least, which bounds their number.
_LEAST_COST = 2**18


class Depth(enum.Enum):
    ORDINARY = enum.auto()
    SAMPLED = enum.auto()
    FIRST = enum.auto()
    """As `SAMPLED`, with more copies, since nothing is known about the step yet."""


class SavedModel(NamedTuple):
    contents: Snapshot
    generators: Snapshot
    """Those that the model holds. A dropped step leaves them where it took them."""
    streams: list[tuple[Any, Place | None]]


def _size(value: Any) -> int:
    return 0 if is_lazy(value) else (internals.stored_values(value) if isinstance(value, Tensor) else value).nbytes


def _within(allowance: int, values: Iterable[Any], *, least: int = 0, largest: int | None = None) -> set[int]:
    """Returns the ids of the first of these tensors or arrays that fit, where each counts for `least` bytes or more."""
    chosen = set()
    largest = largest or allowance // 2
    for value in values:
        if (cost := max(_size(value), least)) <= min(allowance, largest):
            chosen.add(id(value))
            allowance -= cost
    return chosen


def _is_nan(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_floating_point() and value.element_size() > 1 and is_dense(value) and bool(value.isnan().any())
    is_float = has_type(value, (float, np.floating)) or (type(value) is np.ndarray and value.dtype.kind == "f")
    return is_float and bool(np.isnan(value).any())


def _runs_on_cudnn(rnn: nn.Module) -> bool:
    return torch.backends.cudnn.enabled and any(weight.is_cuda for weight in rnn.parameters())


class ModelState:
    """Knows where a model keeps its state. `others` hold state of the step's too, as a DataModule does."""

    def __init__(
        self, model: nn.Module, others: Sequence[Any] = (), shards: Shards | None = None, callbacks: Sequence[Any] = ()
    ) -> None:
        """FSDP2's `shards` need not be given, since they show in the model. The code of `callbacks` is not read."""
        self._callbacks = list(filter(may_hold_state, callbacks))
        self._model = model
        self._given_shards = shards
        self._others = [other for other in others if other is not None]
        self._code: dict[Any, UserCode] = {}
        self._classes: dict[type, None] = {}
        self._places: dict[tuple[int, str | None], Place] = {}
        """The attributes under which a step has changed something."""
        self._written: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The tensors and arrays that a step has written to."""
        self._rebound: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """The tensors to which a step has given other memory."""
        self._reordered: set[int] = set()
        """The long containers to which a step has done more than add."""
        self.batch_allowance: float = ALLOWANCE
        """The size up to which a batch's tensors are copied, until a step writes to a larger one."""
        self.refresh()

    def refresh(self) -> None:
        """Takes in the modules and the buffers that have come and gone."""
        self.modules: list[nn.Module] = list(self._model.modules())
        parents = (m for m in self.modules if len(internals.children(m)) or not is_torchs(m) or hasattr(m, "__len__"))
        self._structure = [SavedDict(table) for m in parents if type(table := internals.children(m)) is dict]
        self._tables = [saved.target for saved in self._structure]
        self._names = [name for table in self._tables for name in table]
        self._children = [child for table in self._tables for child in table.values()]
        self._metrics = [module for module in self.modules if isinstance(module, Metric)]
        # torch's own layers keep no state outside their buffers, unless a sampled step shows otherwise.
        self._custom = [m for m in self.modules if not is_torchs(m) or isinstance(m, LazyModuleMixin)]
        self._buffer_tables = [table for module in self.modules if len(table := internals.own_buffers(module))]
        sharded = list(filter(is_fsdp, self.modules))
        self.is_sharded = bool(sharded or self._given_shards)
        self.shards = self._given_shards or (Fsdp2(sharded) if sharded else Shards())
        classes = dict.fromkeys(map(type, (*self._custom, *self._others)))
        if classes.keys() != self._classes.keys():
            self._classes = classes
            self._code[None] = read_code(classes, type(self._model))
        self._collect_owners()

    def _collect_owners(self) -> None:
        self._result_owners = [*self._others, *chain.from_iterable(code.owners for code in self._code.values())]
        closures = (closure for code in self._code.values() for closure in code.closures)
        self._outside = [*self._result_owners, *closures, *self._callbacks]
        self._has_lazy_imports = any(code.lazy_imports for code in self._code.values())

    def _follow_resolved_imports(self) -> None:
        for key, code in self._code.items():
            if code.has_resolved_import():
                self._code[key] = code.reread()
                self._collect_owners()

    def add_function(self, function: Any) -> Hashable:
        """Makes a function part of the step, and so its globals too. Returns a key for its code."""
        while isinstance(function, partial):
            function = function.func
        code: Any = getattr(function, "__code__", type(function))
        if code not in self._code:
            definition = function if hasattr(function, "__code__") else code
            self._code[code] = read_code([definition], definition)
            self._collect_owners()
        closures = self._code[code].closures
        if closures and closures[0].code is code:  # A loop may define it anew for each step.
            closures[0].cells = get_cells(function)
        return code

    def is_outdated(self) -> bool:
        """Returns whether modules have been added, removed, renamed or replaced."""
        names = list(chain.from_iterable(self._tables))
        children = chain.from_iterable(map(dict.values, self._tables))
        return names != self._names or not all(map(operator.is_, children, self._children))

    def buffers(self) -> list[Tensor]:
        return [buffer for table in self._buffer_tables for _, buffer in table.items() if buffer is not None]

    # Saving

    def save(self, depth: Depth, optimizers: Sequence[Any] = ()) -> SavedModel:
        """Saves the state. The loop's `optimizers` are passed over."""
        if self._has_lazy_imports:
            self._follow_resolved_imports()
        walk = Walk(optimizers, self._reordered, not self.is_sharded)
        if depth is not Depth.ORDINARY:
            walk.add(Reach.ALL if depth is Depth.FIRST else Reach.MODULES, owners=[self._model, *self._outside])
        else:
            if self._places or self._written or self._rebound:
                self._add_learned(walk)
            if self._buffer_tables:
                walk.containers += [SavedDict(table) for table in self._buffer_tables if isinstance(table, dict)]
                walk.add(Reach.OWN, values=[(buffer, None) for buffer in self.buffers()])
            walk.add(Reach.OWN, owners=self._custom)
            walk.containers += map(attributes_of, self._outside)  # They hold mostly data and settings.
        contents = Snapshot([*self._structure, *walk.containers, *walk.tensors])
        if walk.tensors:
            self._copy_tensors(walk.tensors, depth)
        if walk.arrays:
            contents += self._copies_of_arrays(walk.arrays, depth)
        return SavedModel(contents, walk.generators, walk.streams)

    def _add_learned(self, walk: Walk) -> None:
        values: list[tuple[Any, Place | None]] = []
        for place in self._places.values():
            walk.containers.append(owner := attributes_of(place.owner))
            values.append((owner.entries.get(place.name), place))
        values += [(value, None) for value in (*self._written.values(), *self._rebound.values())]
        walk.add(Reach.OBJECTS, values=values)

    def _copy_tensors(self, found: list[SavedTensor], depth: Depth) -> None:
        """Copies those that a step may write to, as far as the allowance goes."""
        allowance = _FIRST_ALLOWANCE if depth is Depth.FIRST else ALLOWANCE
        states = (getattr(metric, name) for metric in self._metrics for name in internals.metric_state_names(metric))
        buffers = self.buffers()
        chosen = {*self._written, *map(id, states), *_within(allowance, buffers)}
        others = (saved.target for saved in found if id(saved.target) not in chosen)
        constants = (t for t in others if is_lazy(t) or not (t.requires_grad or is_shared_memory(t)))
        chosen |= _within(allowance, constants, least=_LEAST_COST)
        copy_values([saved for saved in found if id(saved.target) in chosen])
        if depth is Depth.FIRST:  # A buffer of floats can be spoiled for good, however large it is.
            large = {id(buffer) for buffer in buffers if buffer.is_floating_point() and type(buffer) is Tensor} - chosen
            for saved in found:
                if id(saved.target) in large:
                    saved.copy = saved.data.to("cpu", copy=True)

    def _copies_of_arrays(self, found: list[tuple[np.ndarray, Place | None]], depth: Depth) -> list[Saved]:
        own = [array for array, _ in found if array.flags.writeable and not is_shared_memory(array)]
        allowance = (_FIRST_ALLOWANCE if depth is Depth.FIRST else ALLOWANCE) // 2
        chosen = {*self._written, *_within(allowance, own, least=_LEAST_COST, largest=allowance)}
        if depth is Depth.FIRST:  # A few large arrays may be a replay buffer. Many are a data set.
            large = (array for array in own if id(array) not in chosen)
            chosen |= _within(_ARRAY_ALLOWANCE, large, least=_ARRAY_ALLOWANCE // 8, largest=_ARRAY_ALLOWANCE)
        copies: list[Saved] = []
        for array, place in found:
            if id(array) in chosen:
                copies.append(SavedArray(array))
                copies[-1].place = place
        return copies

    # Learning

    def learn(self, saved: Iterable[Saved], optimizers: Sequence[Any]) -> None:
        """Saves from now on whatever has changed among these objects, which were saved before a step."""
        near = Walk(optimizers, self._reordered, not self.is_sharded).add(Reach.OWN, owners=self._custom).containers
        near += [*self._structure, *map(attributes_of, self._outside)]
        near += [SavedDict(table) for table in self._buffer_tables if isinstance(table, dict)]
        always_saved = {one.key for one in near}
        for one in saved:
            if isinstance(one, SavedTensor):
                if one.is_written():
                    self._written[id(one.target)] = one.target
                elif one.is_rebound() and not one.was_lazy:
                    self._rebound[id(one.target)] = one.target
            elif not one.has_changed():
                continue
            elif isinstance(one, SavedArray):
                self._written[id(one.target)] = one.target
            elif one.key not in always_saved and one.place is not None:
                self._places[id(one.place.owner), one.place.name] = one.place
            is_long = isinstance(one, SavedDict | SavedItems) and isinstance(one.target, dict | list | set | deque)
            if is_long and len(one.target) > LONG and not one.has_only_grown():  # type: ignore[attr-defined]
                self._reordered.add(id(one.target))

    def forget_lost_places(self, reached: Iterable[Saved]) -> None:
        """Forgets the places whose owners the model no longer reaches, so that they can be freed."""
        owners = {id(one.place.owner) for one in reached if one.place is not None}
        self._places = {key: place for key, place in self._places.items() if key[0] in owners}

    # Questions

    def stream_in_use(self, streams: Iterable[tuple[Any, Place | None]], step: str) -> str | None:
        """Names one of these iterators, files and queues that the method `step` may use, since its code mentions it."""
        for stream, place in streams:
            if place is None or any(code.mentions(place.name, step) for code in self._code.values()):
                return describe(type(stream), place)
            if isinstance(place.owner, nn.Module) and type(place.owner) not in self._code[None].owners:
                return describe(type(stream), place)  # The code of a library's module has not been read.
        return None

    def has_hidden_generator(self) -> bool:
        """Returns whether cuDNN draws an RNN's dropout. Each call moves that state, and nothing can put it back."""
        dropping = (m for m in self.modules if isinstance(m, nn.RNNBase) and m.training and m.dropout)
        return any(map(_runs_on_cudnn, dropping))

    def held_tensors(self, optimizers: Sequence[Any]) -> list[tuple[Tensor, Place]]:
        """Returns the tensors that the step's code may have stored: no weights, and nothing of torch's own layers."""
        walk = Walk(optimizers, self._reordered, False).add(Reach.MODULES, owners=[self._model, *self._result_owners])
        found = ((saved.target, saved.place) for saved in walk.tensors if saved.nbytes and saved.place is not None)
        return [(tensor, place) for tensor, place in found if not is_torchs(place.owner)]

    def find_nan_holders(self, optimizers: Sequence[Any]) -> list[str]:
        """Names the objects that the step can reach and that hold a NaN, weights aside."""
        walk = Walk(optimizers, self._reordered, False).add(Reach.MODULES, owners=[self._model, *self._outside])
        names = []
        for saved in walk.containers:
            if isinstance(saved, SavedDict):
                for key in (key for key, value in saved.entries.items() if _is_nan(value)):
                    is_owner = saved.place is not None and saved.place.name is None
                    place = Place(saved.place.owner, key) if is_owner else saved.place
                    names.append(describe(float if is_owner else saved.kind or type(saved.target), place))
            elif isinstance(saved, SavedItems) and any(map(_is_nan, saved.items)):
                names.append(describe(type(saved.target), saved.place))
        tensors = [(saved.data, saved.place) for saved in walk.tensors if saved.nbytes]
        names += (describe(type(values), place) for values, place in (*tensors, *walk.arrays) if _is_nan(values))
        return list(dict.fromkeys(names))

    def is_poisoned(self, saved: Iterable[SavedTensor]) -> bool:
        """Returns whether a buffer or a weight that was finite no longer is."""
        copies = {id(one.target): one.copy for one in saved if one.copy is not None}
        written = [p for p in self._model.parameters() if id(p) in copies or id(p) in self._rebound]
        for tensor in (*self.buffers(), *written):
            if not is_lazy(tensor) and tensor.is_floating_point() and not all_finite([tensor]):
                copy = copies.get(id(tensor))
                # Without a copy it is new, and only a NaN tells it from a mask.
                if all_finite([copy]) if copy is not None else bool(internals.stored_values(tensor).isnan().any()):
                    return True
        return False

    def metric_values(self) -> dict[Hashable, Tensor]:
        """Returns the metrics' sums and counts, and the newest item of each list, under a key that has its index."""
        found: dict[Hashable, Any] = {}
        for metric in self._metrics:
            for name in internals.metric_state_names(metric):
                if not isinstance(state := getattr(metric, name), list):
                    found[id(metric), name] = state
                elif state:
                    found[id(metric), name, len(state)] = state[-1]
        return {key: state for key, state in found.items() if isinstance(state, Tensor)}
