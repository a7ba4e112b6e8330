"""A function mode that follows the arithmetic from a 16-bit weight back into it, and judges each write.

A value that does not come from the weight, such as an fp32 master copy, loses nothing. Nor does one that passes through
anything but arithmetic or a selection, as the bits of stochastic rounding do.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from precision_guard._cures.updates.weights import WideUpdates
from precision_guard._model.hooks import Interceptor
from precision_guard._model.layers import Layers
from precision_guard._model.optimizers import owners
from precision_guard._model.sites import Site, current_site, is_in_optimizer, op_name
from precision_guard._numerics.trees import tensors_in
from precision_guard._probes.updates.losses import Update, Write, Writer, WrittenBy, is_any_like, measure
from precision_guard._probes.updates.recording import Call, ElementLog, Value
from precision_guard._probes.updates.rehearsal import Sampled, rehearse
from precision_guard._torch_internals import sparse_indices, stored_values, without_autocast, without_function_modes

_FUSED = frozenset({"fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad"})
_ARITHMETIC = _FUSED | {"add", "sub", "mul", "div", "neg", "addcmul", "addcdiv", "lerp", "iadd", "isub", "imul", "idiv"}
_CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "clone"})
# Each writes its last tensor into its first. `set` is an assignment to `.data`.
_ASSIGNMENTS = frozenset({"copy", "set", "setitem"})
_FOLLOWED_CALLS = _ARITHMETIC | _CASTS | _ASSIGNMENTS
# They hand most elements on as they are. `Value.exact` tells the others apart.
_SELECTIONS = frozenset({"where", "clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "nan_to_num"})
_DRAWS = frozenset({"rand", "rand_like", "randint", "randint_like", "uniform", "random"})
_NOISE = ""
"""The origin of a random draw. A weight that is dithered with one loses nothing on average."""


@dataclass(slots=True)
class _Content:
    """What is known of the values in a tensor."""

    origins: frozenset[str]
    """The weights that they were computed from."""
    weight: str | None = None
    """The weight that the tensor is."""
    value: Value | None = None
    writer: Writer | None = None


class _Written(NamedTuple):
    before: Value
    after: Value
    writer: Writer


class _Pending(NamedTuple):
    """A call whose arguments are recorded. Their values and contents go by the id of each tensor."""

    call: Call
    rows: list[list[Tensor]]
    values: dict[int, Value]
    contents: dict[int, _Content]


@dataclass
class Findings:
    updates: dict[WrittenBy, Update] = field(default_factory=dict)
    moved: set[str] = field(default_factory=set)
    """The weights that their optimizer meant to move."""
    settled: set[str] = field(default_factory=set)
    """Weights that need no further look, since their optimizer compensates or cannot be judged."""
    unjudged: dict[Optimizer, Exception] = field(default_factory=dict)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.numel(), tensor.dtype


def _without_out(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "out"}


def _rows(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[list[Tensor]]:
    """The tensors that each of a call's results is computed from."""
    if name in _FUSED or op_name(func).startswith("foreach_"):
        lists = [value for value in args if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor)]
        return list(map(list, zip(*lists, strict=True)))
    if name in _CASTS:
        return [[args[0]]]
    if name == "setitem":
        return [[args[0], args[2]]] if args[2].shape == args[0].shape else []
    if name == "set" and func.__self__.__name__ != "data":
        return []
    return [tensors_in((args, _without_out(kwargs)))]


def _replaced(argument: Any, values: Mapping[int, Value]) -> Any:
    if isinstance(argument, list | tuple):
        return [_replaced(item, values) for item in argument]
    return values[id(argument)] if isinstance(argument, Tensor) else argument


class UpdateTracker(Interceptor):
    """Follows the updates of one step. Weights are known by their memory, since code reaches them through `.data`."""

    def __init__(self, weights: Mapping[str, Tensor], layers: Layers, wide: WideUpdates) -> None:
        """Follows these weights, but not what `wide` does to those that it cures."""
        super().__init__()
        self._layers = layers
        self._wide = wide
        self._in_step = False
        self._cured = {name for name, weight in weights.items() if weight in wide.weights}
        self._weights = {name: weight for name, weight in weights.items() if stored_values(weight).numel()}
        self._sizes = {stored_values(weight).numel() for weight in self._weights.values()}
        self._recording = ElementLog()
        self._contents: WeakKeyDictionary[UntypedStorage, dict[Any, _Content]] = WeakKeyDictionary()
        self._writes: dict[WrittenBy, list[_Written]] = defaultdict(list)
        self._overwritten: set[WrittenBy] = set()
        self._stepped: set[str] = set()
        """The weights whose optimizer's step was followed."""
        self._losing: dict[str, bool] = {}
        """Whether that step computed the weight from itself, without noise, so that it can lose anything."""
        self._unseen: dict[Optimizer, dict[str, list[Value]]] = {}
        for name, weight in self._weights.items():
            with suppress(RuntimeError):  # A quantized tensor has no memory of its own.
                self._enter(weight, _Content(frozenset([name]), name))

    @contextmanager
    def during_the_step(self) -> Iterator[None]:
        """Enter this instead around the step's own code, to tell its updates from those of a hook."""
        self._in_step = True
        try:
            with self:
                yield
        finally:
            self._in_step = False

    def _enter(self, tensor: Tensor, content: _Content) -> None:
        local = stored_values(tensor)
        self._contents.setdefault(local.untyped_storage(), {})[_place(local)] = content

    def _find(self, tensor: Tensor) -> _Content | None:
        if (local := stored_values(tensor)).numel() not in self._sizes:
            return None
        content = self._contents.get(local.untyped_storage(), {}).get(_place(local))
        is_cured_now = self._wide.is_updating and not self._in_step and content and content.weight in self._cured
        return None if is_cured_now else content

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, pending = op_name(func).removeprefix("foreach_"), None
        if func is Tensor.add_ and len(args) == 2 and isinstance(args[1], Tensor) and args[1].is_sparse:
            with suppress(Exception), without_function_modes():
                self._follow_rows(args[0], args[1], kwargs)
        elif name in _FOLLOWED_CALLS:
            with suppress(Exception), without_function_modes():  # A tensor without memory is no weight.
                pending = self._begin(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if name in _DRAWS:
            with suppress(Exception), without_function_modes():
                self._enter(result, _Content(frozenset([_NOISE])))
        elif name in _SELECTIONS:
            with suppress(Exception), without_function_modes():
                self._hand_on(tensors_in(args), result)
        elif pending is not None and not (name in _CASTS and result is args[0]):
            with suppress(Exception), without_function_modes():
                self._finish(name, pending, tensors_in(args[0] if result is None or name in _FUSED else result))
        return result

    def _follow_rows(self, weight: Tensor, step: Tensor, kwargs: dict[str, Any]) -> None:
        """Follow a sparse addition on a dense copy of the rows that it touches."""
        if (content := self._find(weight)) is not None and content.weight is not None and stored_values(step).numel():
            rows = weight.detach()[tuple(sparse_indices(step))]
            self._sizes.add(rows.numel())
            self._enter(rows, _Content(content.origins, content.weight))
            self.intercept(Tensor.add_, (rows, stored_values(step)), kwargs)

    def _hand_on(self, operands: list[Tensor], result: Tensor) -> None:
        computed = (content for content in map(self._find, operands) if content and content.weight is None)
        if self._find(result) is None and (content := next(computed, None)):
            self._enter(result, content)

    def _is_followed(self, name: str, rows: list[list[Tensor]]) -> bool:
        """Whether a call computes from a weight, element by element, and outside autograd."""
        tensors = [tensor for row in rows for tensor in row]
        if torch.is_grad_enabled() and name != "set" and any(tensor.requires_grad for tensor in tensors):
            return False
        if any(tensor.layout is not torch.strided for tensor in tensors):
            return False
        return any(self._find(t) and t.numel() == max(map(Tensor.numel, row)) for row in rows for t in row)

    def _begin(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> _Pending | None:
        if not self._is_followed(name, rows := _rows(func, name, args, kwargs)):
            return None
        tensors = {id(tensor): tensor for tensor in tensors_in((args, kwargs) if name in _ARITHMETIC else rows)}
        local = [stored_values(tensor) for tensor in tensors.values()]
        if len(rows) == 1:  # Some may be broadcast.
            shape = max(local, key=Tensor.numel).shape
            local = [tensor.expand(shape) if tensor.dim() else tensor for tensor in local]
        values = dict(zip(tensors, self._recording.take(local), strict=True))
        contents = {key: content for key, tensor in tensors.items() if (content := self._find(tensor))}
        for key, content in contents.items():
            values[key].earlier = content.value
        if name in _ARITHMETIC:
            options = {key: _replaced(value, values) for key, value in _without_out(kwargs).items()}
            return _Pending(Call(func, _replaced(args, values), options), rows, values, contents)
        return _Pending(Call(None, [values[id(row[-1])] for row in rows], {}), rows, values, contents)

    def _finish(self, name: str, pending: _Pending, results: list[Tensor]) -> None:
        call, rows, values, contents = pending
        call.results = self._recording.take([stored_values(tensor) for tensor in results])
        self._recording.calls.append(call)
        site = current_site(self._layers, name, Site())
        writer = Writer(site, "optimizer" if is_in_optimizer() else "step" if self._in_step else "hook")
        for row, tensor, value in zip(rows, results, call.results, strict=True):
            sources = map(id, row if name in _ARITHMETIC else row[-1:])
            origins = frozenset().union(*(contents[source].origins for source in sources if source in contents))
            if (weight := contents[id(tensor)].weight if id(tensor) in contents else None) is not None:
                self._note(weight, origins, _Written(values[id(tensor)], value, writer), row)
                origins = origins - {_NOISE} | {weight}
            self._enter(tensor, _Content(origins, weight, value, writer))

    def _note(self, name: str, origins: frozenset[str], written: _Written, row: list[Tensor]) -> None:
        key = WrittenBy(name, written.writer.place == "optimizer")
        if name in origins and _NOISE not in origins:
            self._writes[key].append(written)
        else:
            self._overwritten.add(key)
        # A kernel that cannot be followed may come after a decay that can.
        if key.by_optimizer and len({stored_values(tensor).data_ptr() for tensor in row}) > 1:
            self._stepped.add(name)
            if name in origins:
                self._losing[name] = self._losing.get(name, True) and _NOISE not in origins

    def _can_lose(self, key: WrittenBy) -> bool:
        """An optimizer's update counts also where a projection, say, overwrites the weight afterwards."""
        return self._losing.get(key.name, False) if key.by_optimizer else key not in self._overwritten

    def note_step(self, optimizer: Optimizer) -> None:
        """Call after an optimizer has stepped, while the gradients are still there."""
        names = {weight: name for name, weight in self._weights.items() if name not in self._cured}
        found: dict[Optimizer, dict[str, list[Tensor]]] = defaultdict(dict)
        for weight, owner in owners(optimizer).items():
            if weight in names and weight.grad is not None and not weight.grad.is_sparse:
                found[owner][names[weight]] = [stored_values(weight), stored_values(weight.grad)]
        for owner, pairs in found.items():
            if self._stepped.isdisjoint(pairs):
                with without_function_modes():
                    values = iter(self._recording.take(tensors_in(pairs)))
                self._unseen[owner] = {name: [next(values), next(values)] for name in pairs}

    def findings(self, growth: Callable[[Tensor], float] = lambda _: 1.0) -> Findings:
        """Call after leaving the mode. `growth` is as for `losses.measure`."""
        found = Findings()
        with without_autocast(), np.errstate(all="ignore"):
            self._recording.replay()
            survivors = defaultdict(list)
            for content in (content for contents in self._contents.values() for content in contents.values()):
                for origin in content.origins if content.weight is None else ():
                    survivors[origin].append(content)
            for key, written in self._writes.items():
                if self._can_lose(key) and not _is_kept(written[-1], survivors[key.name]):
                    found.updates[key] = self._measure(key, written, growth)
            for optimizer, sampled in self._unseen.items():
                self._rehearse(optimizer, sampled, growth, found)
        found.updates = {key: update for key, update in found.updates.items() if update.steps}
        own = {key.name: update for key, update in found.updates.items() if key.by_optimizer}
        idle = {name for name, update in own.items() if not (update.elements or update.dropped)}
        found.moved = (self._stepped | own.keys()) - idle
        return found

    def _measure(self, key: WrittenBy, written: list[_Written], growth: Callable[[Tensor], float]) -> Update:
        weight, before = self._weights[key.name], written[0].before.real
        alike = (one for one in written if one.before.real.shape == before.shape)  # Sparse ones touch other rows.
        writes = [Write(b.exact - a.exact, b.real - a.real, writer) for a, b, writer in alike]
        update = measure(stored_values(weight), before, writes, growth=growth(weight))
        is_bypassed = key.by_optimizer and key.name in self._cured and not self._wide.has_reached(weight)
        return replace(update, is_past_the_cure=is_bypassed)

    def _rehearse(
        self, optimizer: Optimizer, sampled: dict[str, list[Value]], growth: Callable[[Tensor], float], found: Findings
    ) -> None:
        samples = {self._weights[name]: Sampled(*(value.real for value in pair)) for name, pair in sampled.items()}
        try:
            updates = rehearse(optimizer, samples, growth)
        except Exception as error:
            updates = None
            found.unjudged[optimizer] = error
        if updates is None:
            found.settled.update(sampled)
        else:
            found.updates.update(zip((WrittenBy(name, True) for name in sampled), updates.values(), strict=True))


def _is_kept(last: _Written, survivors: list[_Content]) -> bool:
    """Whether the code that wrote a weight has kept what it misses, as Kahan summation and a new master copy do."""
    weight = last.after
    for survivor in survivors:
        value, is_alike = survivor.value, survivor.writer is not None and survivor.writer.place == last.writer.place
        if value is None or not is_alike or value.real.shape != weight.real.shape or (value.real == weight.real).all():
            continue
        if is_any_like([value.real - value.exact, value.real - weight.real], weight.exact - weight.real):
            return True
    return False
