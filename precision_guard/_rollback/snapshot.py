"""The contents of many objects at one moment, as a flat list.

    snapshot = Snapshot([SavedDict(settings), *with_copies(tensors), GlobalGenerators(device)])
    ...
    snapshot.restore()

There is one class for each kind of object. `restore` puts the contents back into the same objects, and can be called
many times.
"""

import pickle
import random
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from precision_guard import _torch_internals as internals
from precision_guard._numerics.trees import is_dense

_MISSING = object()
# CUDA's foreach kernels lack some of the others, such as uint16.
_FOREACH_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.bool})
Changes = dict[Hashable, tuple[Any, Callable[[], None]]]
"""For each part of an object that has changed: what it holds now, and a function that gives it that again later."""


class Installed:
    """Marks an attribute that the guard has put on a module. A rollback leaves it alone."""


class Saved(ABC):
    """The contents of one object."""

    target: Any
    place: Any = None
    """Where a walk found the object."""
    kind: type | None = None
    """The class of the object whose `__dict__` the target is."""

    @abstractmethod
    def restore(self) -> None: ...

    @abstractmethod
    def has_changed(self) -> bool: ...

    @property
    def key(self) -> Hashable:
        """Equal for all that save the same part of the same object."""
        return id(self.target), type(self)

    def can_restore(self) -> bool:
        """Returns False where too little was saved to undo what has happened since."""
        return True

    def again(self) -> "Saved":
        """Saves the same object as it is now."""
        return type(self)(self.target)  # type: ignore[call-arg]

    def changes(self) -> Changes:
        return {None: (self.target, self.again().restore)} if self.has_changed() else {}


def has_type(value: Any, classes: Any) -> bool:
    """Like `isinstance`, but it never reads `value.__class__`, on which a proxy may raise or resolve its target."""
    return issubclass(type(value), classes)


def _are_same(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _base_of(mapping: dict[Any, Any]) -> Any:
    """Returns the built-in class. A subclass's own methods may refuse or convert, and its keys may hide them."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


class SavedDict(Saved):
    """The entries of a dict, such as an object's `__dict__`, or only those under some `names`."""

    def __init__(self, target: Any, names: Collection[str] | None = None) -> None:
        self.target = target
        self._names = names
        self.entries = self._read()

    def _read(self) -> dict[Any, Any]:
        target = self.target
        if self._names is not None:
            names = list(filter(target.__contains__, self._names))
            return dict(zip(names, map(target.__getitem__, names), strict=True))
        if type(target) is dict:
            return target.copy()
        return dict(OrderedDict.items(target) if isinstance(target, OrderedDict) else dict.items(target))

    def _set(self, key: Any, value: Any) -> None:
        base = _base_of(self.target)
        if value is not _MISSING:
            base.__setitem__(self.target, key, value)
        elif base.__contains__(self.target, key):
            base.__delitem__(self.target, key)

    def _differing(self, now: dict[Any, Any]) -> list[Any]:
        pairs = ((key, self.entries.get(key, _MISSING), now.get(key, _MISSING)) for key in self.entries | now)
        return [key for key, a, b in pairs if a is not b and not (has_type(a, Installed) or has_type(b, Installed))]

    def again(self) -> "SavedDict":
        return type(self)(self.target, self._names)

    def has_changed(self) -> bool:
        now = self._read()
        return not (_are_same(now.values(), self.entries.values()) and _are_same(now, self.entries))

    def has_only_grown(self) -> bool:
        return _are_same(list(islice(self._read().values(), len(self.entries))), self.entries.values())

    def changes(self) -> Changes:
        now = self._read()
        keys = self._differing(now) if self.has_changed() else []
        return {key: (now.get(key), partial(self._set, key, now.get(key, _MISSING))) for key in keys}

    def restore(self) -> None:
        if self.has_changed():
            for key in self._differing(self._read()):
                self._set(key, self.entries.get(key, _MISSING))
            self._restore_order()

    def _restore_order(self) -> None:
        """Touches as few keys as it can, since another thread may be reading."""
        now = self._read()
        order = [key for key in self.entries if key in now]
        first = next((index for index, (a, b) in enumerate(zip(now, order, strict=False)) if a is not b), len(order))
        for key in order[first:]:
            self._set(key, _MISSING)
            self._set(key, now[key])


class SavedFields(SavedDict):
    """Attributes that no `__dict__` holds: slots, the content of a closure's cell, or an object's `__class__`.

    Without `names`, the target is a class, and all its attributes are saved.
    """

    def _read(self) -> dict[Any, Any]:
        if self._names is None:
            return vars(self.target).copy()
        found = {}
        for name in self._names:
            with suppress(AttributeError, ValueError):  # It is not set.
                found[name] = object.__getattribute__(self.target, name)
        return found

    def _set(self, key: Any, value: Any) -> None:
        base: Any = type if self._names is None else object
        if value is not _MISSING:
            base.__setattr__(self.target, key, value)
        elif key in self._read():
            base.__delattr__(self.target, key)

    def _restore_order(self) -> None:
        pass


class SavedCells(SavedDict):
    """The variables of a closure. The target maps their names to their cells."""

    def _read(self) -> dict[Any, Any]:
        values = {}
        for name, cell in self.target.items():
            with suppress(ValueError):  # It is not bound.
                values[name] = cell.cell_contents
        return values

    def _set(self, key: Any, value: Any) -> None:
        if value is _MISSING:
            del self.target[key].cell_contents
        else:
            self.target[key].cell_contents = value

    def _restore_order(self) -> None:
        pass


class SavedItems(Saved):
    """The items of a list, a set, a deque or an array of Python's."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.items = list(target)

    def has_changed(self) -> bool:
        if isinstance(self.target, list | deque | set):
            return not _are_same(self.target, self.items)
        return list(self.target) != self.items

    def has_only_grown(self) -> bool:
        return _are_same(list(islice(self.target, len(self.items))), self.items)

    def restore(self) -> None:
        target = self.target
        if not self.has_changed():
            return
        if isinstance(target, list):
            list.__setitem__(target, slice(None), self.items)
        elif isinstance(target, set):
            target.intersection_update(self.items)
            target.update(self.items)
        else:
            if isinstance(target, deque):
                target.clear()
            else:
                del target[:]
            target.extend(self.items)


class SavedLength(Saved):
    """The length of a container that is too long to be copied on every step. It undoes only what is appended."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self._length = len(target)
        self._last = None if isinstance(target, set) else next(reversed(target))

    @property
    def key(self) -> Hashable:
        return id(self.target), SavedDict if isinstance(self.target, dict) else SavedItems

    def again(self) -> Saved:
        return SavedDict(self.target) if isinstance(self.target, dict) else SavedItems(self.target)

    def has_changed(self) -> bool:
        return len(self.target) != self._length or not self.can_restore()

    def can_restore(self) -> bool:
        added = len(self.target) - self._length
        if added < 0 or isinstance(self.target, set):
            return added == 0
        return next(islice(reversed(self.target), added, None)) is self._last

    def restore(self) -> None:
        for _ in range(len(self.target) - self._length) if self.can_restore() else ():
            if isinstance(self.target, dict):
                self.target.popitem()
            else:
                self.target.pop()


class SavedGenerator(Saved):
    """The state of a generator of random numbers, be it torch's, NumPy's or Python's."""

    def __init__(self, target: Any) -> None:
        self.target = target.bit_generator if isinstance(target, np.random.Generator) else target
        self._state = self._read()

    def _read(self) -> Any:
        if isinstance(self.target, np.random.BitGenerator):
            return self.target.state
        if isinstance(self.target, np.random.RandomState):
            return self.target.get_state(legacy=False)
        return self.target.getstate() if isinstance(self.target, random.Random) else self.target.get_state()

    def has_changed(self) -> bool:
        if isinstance(self._state, Tensor):
            return not torch.equal(self._read(), self._state)
        return pickle.dumps(self._read()) != pickle.dumps(self._state)

    def restore(self) -> None:
        if isinstance(self.target, np.random.BitGenerator):
            self.target.state = self._state
        elif isinstance(self.target, random.Random):
            self.target.setstate(self._state)
        else:
            self.target.set_state(self._state)


class GlobalGenerators(Saved):
    """The states of torch's generators, on the host and on one device, and of Python's and NumPy's."""

    def __init__(self, device: torch.device) -> None:
        self.target = device
        self._torch = torch.default_generator.get_state()
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)

    def has_changed(self) -> bool:
        """Always true: restoring them costs no more than a look would."""
        return True

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        if self._accelerator is not None:
            module = torch.get_device_module(self.target)
            # Setting CUDA's state reseeds the dropout of cuDNN's RNNs, so it is left alone unless it has moved.
            if not torch.equal(module.get_rng_state(self.target), self._accelerator):
                module.set_rng_state(self._accelerator, self.target)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


class SavedArray(Saved):
    def __init__(self, target: np.ndarray) -> None:
        self.target = target
        self._copy = target.copy()

    def has_changed(self) -> bool:
        return self.target.tobytes() != self._copy.tobytes()

    def restore(self) -> None:
        if self.target.shape == self._copy.shape and self.has_changed():
            self.target[...] = self._copy


class SavedTensor(Saved):
    """A tensor's memory, and its values once it has a `copy`.

    Without one, it undoes only an assignment to `.data`, such as a lazy parameter's first.
    """

    copy: Tensor | None = None
    is_overwritten = False
    """Whether a tape has seen a write to it. Its version misses one through `.data`."""

    def __init__(self, target: Tensor) -> None:
        self.target = target
        self.was_lazy = type(target) is not Tensor and is_lazy(target)
        self._class = type(target)
        self._requires_grad = target.requires_grad
        self._version = internals.version(target)
        with internals.without_function_modes():  # A lazy tensor refuses to be looked at.
            self.data: Tensor = target.data.as_subclass(Tensor) if self.was_lazy else target.data
        is_plain = type(self.data) is Tensor and self.data.layout is torch.strided and not self.data.is_nested
        self.nbytes = self.data.nbytes if is_plain else 0
        """Zero where it has no storage of its own."""

    def again(self) -> "SavedTensor":
        saved = SavedTensor(self.target)
        if (self.copy is not None or self.was_lazy) and not saved.was_lazy:
            saved.copy = self.target.detach().to(
                self.target.device if self.copy is None else self.copy.device, copy=True
            )
        return saved

    @property
    def address(self) -> int | None:
        """Identifies its storage, as a tape does."""
        return id(self.data.untyped_storage()) if self.nbytes and not internals.is_symbolic_zero(self.data) else None

    def is_rebound(self) -> bool:
        """Returns whether it has other memory, or has been frozen or thawed."""
        if type(self.target) is not self._class or self.target.requires_grad != self._requires_grad:
            return True
        return not is_lazy(self.target) and self._has_moved()

    def _has_moved(self) -> bool:
        now, then = self.target.data, self.data
        if not is_dense(now) or type(now) is not Tensor:
            return False
        return (now.data_ptr(), now.shape, now.dtype) != (then.data_ptr(), then.shape, then.dtype)

    def is_written(self) -> bool:
        """Returns whether it is known to have been written to. That needs no host sync."""
        return self.is_overwritten or (not self.was_lazy and internals.version(self.target) != self._version)

    def can_restore(self) -> bool:
        return self.copy is not None or not self.is_written()

    def has_changed(self) -> bool:
        if self.is_rebound():
            return True
        if self.copy is None or not is_dense(self.copy):
            return False
        now = self.target.detach()
        then = self.copy.to(self.target.device)
        return not bool(((now == then) | (now.isnan() & then.isnan())).all())

    def restore(self) -> None:
        tensor = self.target
        if self.copy is None and not self.is_rebound():
            return
        with torch.inference_mode(self.data.is_inference()), torch.no_grad():
            if type(tensor) is not self._class or (not is_lazy(tensor) and self._has_moved()):
                tensor.data = self.data
                tensor.__class__ = self._class
            if tensor.requires_grad != self._requires_grad and tensor.is_leaf:
                tensor.requires_grad = self._requires_grad
            if self.copy is None:
                return
            if not is_dense(tensor):
                tensor.copy_(self.copy)
            elif not is_expanded(tensor):  # That cannot have been written to.
                tensor.data.copy_(self.copy)


def is_expanded(tensor: Tensor) -> bool:
    return 0 in (stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def clones(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copies detached tensors. On an accelerator that takes one kernel for each type."""
    copies = []
    groups: dict[tuple[torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
    for tensor in tensors:
        if not tensor.is_cpu and tensor.dtype in _FOREACH_DTYPES and type(tensor) is Tensor and is_dense(tensor):
            copies.append(torch.empty_like(tensor))
            groups.setdefault((tensor.dtype, tensor.device), []).append((copies[-1], tensor))
        else:
            copies.append(tensor.clone())
    for group in groups.values():
        internals.foreach_copy([copy for copy, _ in group], [tensor for _, tensor in group])
    return copies


def copy_values(saved: Iterable[SavedTensor]) -> None:
    """Gives each its `copy`."""
    filled, values = [], []
    for one in saved:
        if not one.was_lazy:
            filled.append(one)
            values.append(one.data)
    for one, copy in zip(filled, clones(values), strict=True):
        one.copy = copy


def with_copies(tensors: Iterable[Tensor]) -> list[SavedTensor]:
    saved = list(map(SavedTensor, tensors))
    copy_values(saved)
    return saved


class Snapshot(list[Saved]):
    """Saved objects. Where one is saved twice, the later copy counts."""

    def tensors(self) -> list[SavedTensor]:
        return [saved for saved in self if isinstance(saved, SavedTensor)]

    def again(self) -> "Snapshot":
        """Saves the same objects as they are now."""
        return Snapshot(saved.again() for saved in self)

    def restore(self) -> None:
        for saved in self:
            saved.restore()
