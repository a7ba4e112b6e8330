"""A model's modules, under the names that its author gave them."""

import difflib
from collections.abc import Container, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain, count

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from precision_guard import _torch_internals as internals

WHOLE_STEP = ""
OUTSIDE = "@"
"""Begins the name of a model that the step calls, and that is no part of the guarded one, as in `@Teacher.head`."""
# Layers that hand their input on, at most rescaled or reshaped.
PASS_THROUGH = (nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in internals.WRAPPED_CHILDREN)


def is_outside(name: str) -> bool:
    return name.startswith(OUTSIDE)


def contains(outer: str, inner: str) -> bool:
    return outer in (WHOLE_STEP, inner) or inner.startswith(outer + ".")


def ancestors(name: str) -> Iterator[str]:
    """The enclosing modules, innermost first, down to the whole step."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard") and hasattr(type(module), "unshard")


def _walk(module: nn.Module, name: str, skipped: Container[int] = ()) -> Iterator[tuple[str, nn.Module]]:
    if id(module) in skipped or (name and isinstance(module, Metric | MetricCollection)):
        return
    yield name, module
    if isinstance(module, torch.jit.ScriptModule):  # Python never calls its children.
        return
    for key, child in internals.children(module).items():
        if child is not None and key != "parametrizations":
            inner = name if key in internals.WRAPPED_CHILDREN else f"{name}.{key}".removeprefix(".")
            yield from _walk(child, inner, skipped)


def parameters_of(module: nn.Module) -> list[Tensor]:
    """Returns what `module.parameters()` gives, but faster, since it makes no names."""
    found: dict[int, Tensor] = {}
    pending, seen = [module], set()
    while pending:
        if (module := pending.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            for parameter in internals.own_parameters(module).values():
                if parameter is not None:
                    found[id(parameter)] = parameter
            if children := internals.children(module):
                pending += reversed(list(children.values()))
    return list(found.values())


class Layers:
    """The modules that compute, by name. A name points at the module inside any wrapper of torch's."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.refresh()

    def refresh(self) -> None:
        for cached in ("names", "leaves"):
            vars(self).pop(cached, None)
        self.modules: dict[str, nn.Module] = {}
        self._names: dict[int, str] = {}
        for name, module in _walk(self.root, WHOLE_STEP):
            self.modules[name] = module
            self._names.setdefault(id(module), name)
        self._fused = [module for module in self.modules.values() if isinstance(module, _FUSED)]
        self.outside: dict[str, nn.Module] = {}
        """The other models that a step has called. `modules` has their layers too, and `names` does not."""
        self._known = dict.fromkeys(map(id, self.root.modules()), WHOLE_STEP)
        """For each module, in a metric or a parametrization too, the model that it is in."""

    def model_of(self, module: nn.Module) -> str | None:
        """`WHOLE_STEP` for the guarded one, a key of `outside`, or `None`."""
        return self._known.get(id(module))

    def is_new_model(self, module: nn.Module) -> bool:
        """Whether it has weights of its own, unlike a loss function or a wrapper of a model that is known."""
        unknown = (inner for _, inner in _walk(module, OUTSIDE, self._known))
        return any(weight is not None for inner in unknown for weight in internals.own_parameters(inner).values())

    def add_outside(self, model: nn.Module) -> list[str]:
        """Name it by its class. Returns the names of its modules, its own first."""
        first = OUTSIDE + type(model).__name__
        name = next(n for n in chain([first], (f"{first}#{number}" for number in count(2))) if n not in self.outside)
        found = dict(_walk(model, name, self._known))
        self.outside[name] = model
        self.modules.update(found)
        self._names = {id(module): inner for inner, module in reversed(found.items())} | self._names
        self._known = dict.fromkeys(map(id, model.modules()), name) | self._known
        return list(found)

    def remove_outside(self, name: str) -> None:
        del self.outside[name]
        for inner in [inner for inner in self.modules if contains(name, inner)]:
            self._names.pop(id(self.modules.pop(inner)), None)
        self._known = {key: model for key, model in self._known.items() if model != name}

    @property
    def takes_function_modes(self) -> bool:
        """False where one would change the arithmetic: it turns attention in eval mode off its fused path."""
        return all(module.training for module in self._fused)

    def name_of(self, module: object) -> str | None:
        return self._names.get(id(module))

    def is_callable(self, name: str) -> bool:
        """False for containers such as `ModuleList`."""
        module = self.modules[name]
        return isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward

    @cached_property
    def names(self) -> list[str]:
        """Every callable submodule, once: a shared one goes by its first name."""
        first = (name for name, module in self.modules.items() if name and self.name_of(module) == name)
        return [name for name in first if self.is_callable(name) and not is_outside(name)]

    @cached_property
    def leaves(self) -> list[str]:
        parents = {name.rpartition(".")[0] for name in self.modules}
        # MultiheadAttention reads the weights of its child and never calls it.
        return [n for n in self.names if n not in parents or isinstance(self.modules[n], nn.MultiheadAttention)]

    def has_weighted_children(self, name: str) -> bool:
        """Whether it calls layers with weights, which would be the cost of promoting it whole."""
        module = self.modules[name]
        if name in self.leaves or isinstance(module, torch.jit.ScriptModule):
            return False
        return any(True for child in module.children() for _ in child.parameters())

    def share(self, names: Iterable[str]) -> float:
        """The share of the model's parameters that these modules hold."""
        held = {id(p): internals.whole_size(p) for name in names for p in self.modules[name].parameters()}
        return sum(held.values()) / max(1, sum(map(internals.whole_size, self.root.parameters())))

    def match(self, globs: Iterable[str], argument: str) -> list[str]:
        """The layers whose name or class name fits a glob. A container that is never called stands for its items."""
        found: set[str | None] = set()
        for glob in globs:
            matches = [
                name
                for name, module in self.modules.items()
                if name and (name == glob or fnmatchcase(name, glob) or fnmatchcase(type(module).__name__, glob))
            ]
            if not matches:
                raise ValueError(f"`{argument}`: {glob!r} matches no module name or class name. {self.suggest(glob)}")
            for name in matches:
                module = self.modules[name]
                found.update(map(self.name_of, [module] if self.is_callable(name) else module.children()))
        return [name for name in self.names if name in found]

    def suggest(self, wrong: str) -> str:
        known = [name for name in self.modules if name] + sorted({type(m).__name__ for m in self.modules.values()})
        near = difflib.get_close_matches(wrong, known, n=3, cutoff=0.5)
        return f"Did you mean {' or '.join(map(repr, near))}?" if near else f"The model has {known[:5]} and so on."


# Weights that are stored in fewer than 16 bits, as torchao and bitsandbytes store them.


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it only stands for other tensors. Copying or casting it may quantize its values again."""
    return type(tensor) is not Tensor and not (internals.is_plain(tensor) or internals.is_sharded(tensor))


def has_quantized_weights(module: nn.Module) -> bool:
    return any(is_wrapper(weight) or weight.element_size() == 1 for weight in parameters_of(module))
