"""Tensors inside nested batches, arguments and outputs."""

import builtins
import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

_ATOMS = (Tensor, str, bytes, int, float, type(None), type, types.ModuleType, nn.Module)
FROZEN_DICTS: tuple[type, ...] = (builtins.frozendict,) if hasattr(builtins, "frozendict") else ()
"""Empty before Python 3.15."""


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()


def named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in sequences, mappings and dataclasses, each with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield path, value
    elif not isinstance(value, _ATOMS):
        indexed = isinstance(value, list | tuple | Mapping)
        for key, child in _children(value):
            yield from named_tensors(child, f"{path}[{key!r}]" if indexed else f"{path}.{key}")


def leaves_of(value: Any) -> Iterator[Any]:
    children = () if isinstance(value, _ATOMS) else list(_children(value))
    if not children:
        yield value
    for _, child in children:
        yield from leaves_of(child)


def floats_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, _ATOMS):
        return []
    return [tensor for _, child in _children(value) for tensor in tensors_in(child)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with its tensors replaced. A container in which nothing changes keeps its identity."""
    return _mapped(function, value)[0]


def _mapped(function: Callable[[Tensor], Any], value: Any) -> tuple[Any, bool]:
    """Maps the tensors, and says whether any changed, since Dynamo cannot compare containers by identity."""
    if isinstance(value, Tensor):
        new = function(value)
        return new, new is not value
    changed = {}
    for key, old in () if isinstance(value, _ATOMS) else _children(value):
        new, has_changed = _mapped(function, old)
        if has_changed:
            changed[key] = new
    if not changed:
        return value, False
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items), True
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)({**value, **changed}), True  # type: ignore[call-arg]
    result = value.copy() if type(value) in (dict, list) else copy.copy(value)
    for key, new in changed.items():
        if isinstance(result, list | MutableMapping):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result, True


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)
