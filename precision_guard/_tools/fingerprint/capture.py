"""Watching one training step of a plain `nn.Module`."""

import dataclasses
import random
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from precision_guard import _torch_internals as internals
from precision_guard._adapters.lightning.internals import is_wholly_compiled
from precision_guard._model.boundary import SILENT
from precision_guard._model.hooks import Hooks
from precision_guard._model.layers import WHOLE_STEP, Layers, contains, unwrapped
from precision_guard._numerics.finite import HostTransfer
from precision_guard._numerics.trees import named_tensors
from precision_guard._tools.fingerprint.digest import PendingDigest
from precision_guard._tools.fingerprint.record import Entry, Position
from precision_guard._torch_internals import in_backward

# Levels of nesting. Deeper than any batch, and the end of a cycle.
_DEEPEST = 8


def parameters_by_module(root: nn.Module) -> dict[str, list[Tensor]]:
    found: dict[str, list[Tensor]] = defaultdict(list)
    for name, parameter in root.named_parameters():
        if not nn.parameter.is_lazy(parameter):
            found[unwrapped(name).rpartition(".")[0].partition(".parametrizations.")[0]].append(parameter)
    return dict(found)


def _contents(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, arrays, numbers and strings of a batch."""
    if isinstance(value, Tensor | np.ndarray | np.generic | str | bytes | int | float):
        yield value
    elif depth < _DEEPEST and not callable(value):
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        elif not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", ())
        for item in [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value:
            yield from _contents(item, depth + 1)


def _recorded_layers(layers: Layers) -> dict[nn.Module, str]:
    """Returns the layers whose calls a record holds. Of a compiled one, that is at most its wrapper."""
    if is_wholly_compiled(layers.root):
        return {}
    closed, found = [], {layers.modules[name]: name for name in layers.names}
    for name, module in layers.root.named_modules():
        # In eval mode, an encoder layer may compute in one kernel, without calling its children.
        fused = isinstance(module, nn.TransformerEncoderLayer) and not module.training
        if (
            fused
            or getattr(module, internals.COMPILED_CALL, None)
            or internals.COMPILED_CHILD in internals.children(module)
        ):
            closed += list(module.modules())
            if internals.COMPILED_CHILD in internals.children(module):
                closed.remove(module)
                found[module] = unwrapped(name)
    closed += [module for module in found if isinstance(module, torch.jit.ScriptModule)]
    shut = set(closed)
    return {module: name for module, name in found.items() if module not in shut}


@dataclasses.dataclass
class _Crossing:
    """A tensor that passed between modules. Its gradient is the work of the module that took it in last."""

    tensor: "weakref.ref[Tensor]"
    version: int
    taker: str = WHOLE_STEP
    detail: str = ""
    gradient: PendingDigest | None = None


class Capture:
    """Digests each tensor that enters or leaves a layer once, under the name of the module whose code made it.

    Args:
        run: Calls a function with arguments, unless the step is being repeated, and deals with its failure.
    """

    def __init__(self, root: nn.Module, device: torch.device, run: Callable[..., None]) -> None:
        self.layers = Layers(root)
        self.parameters = parameters_by_module(root)
        self.stepped = False
        self._device = device
        self._run = run
        self._transfer = HostTransfer()
        self._entries: list[tuple[Position, PendingDigest]] = []
        self._hooks = Hooks(SILENT)
        self._removals: list[Callable[[], Any]] = []
        self._open = [WHOLE_STEP]
        self._seen: dict[int, _Crossing] = {}
        self._trail: list[str | _Crossing] = []
        self._called: set[str] = set()
        self._trained: set[str] = set()
        self._in_loss_backward = False
        self._own = [v for m in root.modules() for v in vars(m).values() if isinstance(v, torch.Generator)]
        self._states = self._generator_states()

    def attach(self) -> None:
        for module, name in _recorded_layers(self.layers).items():
            self._hooks.before_forward(module, partial(self._in_forward, self._enter, name))
            self._hooks.after_forward(module, partial(self._in_forward, self._leave, name))
        self._hooks.open()

    def _in_forward(self, function: Callable[..., None], *args: Any) -> None:
        if not in_backward():  # Activation checkpointing calls layers a second time.
            self._run(function, *args)

    def detach(self) -> None:
        self._hooks.remove()
        while self._removals:
            self._removals.pop()()

    def batch(self, batch: Any) -> None:
        tensors, salt = [], 0
        for item in _contents(batch):
            if isinstance(item, Tensor):
                tensors.append(item)
                self._seen[id(item)] = _Crossing(weakref.ref(item), internals.version(item))
            elif isinstance(item, np.ndarray | np.generic):
                salt = zlib.crc32(repr(item.tolist()).encode() if item.dtype.hasobject else item.tobytes(), salt)
            else:
                salt = zlib.crc32(ascii(item).encode(), salt)
        self._add(Position("batch", None, "floats"), [t for t in tensors if t.is_floating_point()])
        others = PendingDigest(self._transfer, [t for t in tensors if not t.is_floating_point()], salt=salt)
        self._entries.append((Position("batch", None, "other values"), others))

    def loss(self, loss: Tensor) -> None:
        self._draws(WHOLE_STEP)
        self._cross(WHOLE_STEP, "the loss", loss)
        self._in_loss_backward = True

    def gradients(self) -> None:
        """Add the backward pass, in the order in which it ran."""
        # A shared layer's gradient is complete at its first call; that of a module never called, at the end.
        trail = {id(item) if isinstance(item, _Crossing) else item: item for item in self._trail}
        for item in [*reversed(trail.values()), *(name for name in reversed(self.parameters) if name not in trail)]:
            if isinstance(item, _Crossing):
                if item.gradient is not None:
                    self._entries.append((Position("backward", item.taker, item.detail), item.gradient))
                    item.gradient = None
            elif found := [p.grad for p in self.parameters.get(item, ()) if p.grad is not None]:
                self._add(Position("gradient", item, "its gradient"), found)
                self._trained.add(item)
        self._in_loss_backward = False

    def weights(self) -> None:
        self.stepped = False
        self._draws(None)
        self.parameters = parameters_by_module(self.layers.root)
        for name, parameters in self.parameters.items():
            self._add(Position("weights", name, "its weights"), parameters)
        for name, module in self.layers.modules.items():
            if not len(internals.own_buffers(module)):
                continue
            transient = internals.unsaved_buffers(module)
            kept = [b for key, b in module.named_buffers(recurse=False) if key not in transient]
            kept = [b for b in kept if not nn.parameter.is_lazy(b)]
            self._add(Position("weights", name, "its buffers"), [b for b in kept if b.is_floating_point()])
            self._add(Position("weights", name, "its integer buffers"), [b for b in kept if not b.is_floating_point()])

    def unobserved(self) -> list[str]:
        """The layers that got a gradient though no hook saw them run."""
        # MultiheadAttention counts as a leaf: it reads the weights of its child and never calls it.
        leaves = dict.fromkeys(self.layers.leaves)
        unseen = self._trained - self._called
        return [name for name in leaves if name in unseen and name.rpartition(".")[0] not in leaves]

    def result(self) -> list[Entry]:
        self._transfer.fetch()
        return [(place, pending.result()) for place, pending in self._entries]

    def _add(self, place: Position, tensors: list[Tensor]) -> None:
        if tensors:
            self._entries.append((place, PendingDigest(self._transfer, tensors)))

    def _enter(self, name: str, args: Any, kwargs: Any) -> None:
        if self.stepped:  # Manual optimization, or a closure that the optimizer calls again.
            self.weights()
        caller = self._open[-1]
        self._draws(caller)
        for path, tensor in [*named_tensors(args), *named_tensors(dict(sorted(kwargs.items())))]:
            self._cross(caller, f"the input{path} that it gives {name}", tensor).taker = name
        if floats := [value for value in (*args, *kwargs.values()) if type(value) is float]:
            numbers = torch.tensor(floats, dtype=torch.float64, device="cpu")
            self._add(Position("output", caller, f"the numbers that it gives {name}"), [numbers])
        self._open.append(name)
        self._called.add(name)
        self._trail.append(name)

    def _leave(self, name: str, output: Any) -> None:
        if self._open[-1] != name:
            return
        self._draws(name)
        self._open.pop()
        for path, tensor in named_tensors(output):
            crossing = self._cross(name, f"its output{path}", tensor)
            if contains(name, crossing.taker):
                crossing.taker = self._open[-1]

    def _cross(self, maker: str, detail: str, tensor: Tensor) -> _Crossing:
        known = self._seen.get(id(tensor))
        if known is not None and known.tensor() is tensor and known.version == internals.version(tensor):
            return known
        crossing = self._seen[id(tensor)] = _Crossing(
            weakref.ref(tensor), internals.version(tensor), maker, f"{maker}: {detail}"
        )
        self._add(Position("output", maker, detail), [tensor])
        if tensor.grad_fn is not None:
            self._trail.append(crossing)
            self._removals.append(tensor.register_hook(partial(self._run, self._arrive, crossing)).remove)
        return crossing

    def _arrive(self, crossing: _Crossing, gradient: Tensor | None) -> None:
        if self._in_loss_backward and gradient is not None:
            crossing.gradient = PendingDigest(self._transfer, [gradient], measure=False)

    def _draws(self, module: str | None) -> None:
        """Note the generators that have moved since the last look. One that nobody uses explains nothing."""
        before = self._states
        self._states = self._generator_states()
        if moved := [(old, new) for old, new in zip(before, self._states, strict=True) if old != new]:
            states = PendingDigest(self._transfer, [], salt=zlib.crc32(repr(moved).encode()))
            self._entries.append((Position("draw", module, ""), states))

    def _generator_states(self) -> list[int]:
        states = [generator.get_state() for generator in (torch.default_generator, *self._own)]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        numpy: Any = np.random.get_state(legacy=False)
        arrays: list[Any] = [*(state.numpy() for state in states), *numpy["state"].values(), numpy["gauss"]]
        _, python, gauss = random.getstate()
        return [hash((python, gauss or 0)), *(zlib.crc32(np.asarray(array).tobytes()) for array in arrays)]
