"""Accumulators: 16-bit tensors that each step adds to. They are fp32 during a step, and as the user made them outside.

Between steps, the digits that 16 bits cannot hold are kept beside each tensor. They count only for the elements that
still round to the tensor's value, so other code may reset, reduce or replace it.
"""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from precision_guard import _torch_internals as internals
from precision_guard._model.hooks import Interceptor
from precision_guard._model.layers import Layers
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._numerics.trees import cast_floats, floats_in
from precision_guard._rollback.snapshot import is_expanded
from precision_guard._rollback.walk import Reach, Walk
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.tape import View

Key = tuple[str, int]
"""The path of an attribute from the model, and the index of a tensor among those under it."""


def _round(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A finite sum that is too large for fp16 saturates, as it would without the guard."""
    limit = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-limit, limit), values).to(dtype)


@contextmanager
def _writing_to(tensor: Tensor) -> Iterator[None]:
    with internals.without_any_modes(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def _move_views(tensors: Iterable[Tensor], source: Tensor, target: Tensor) -> None:
    """Moves those of `tensors` that are views of the vector `source` to the same elements of `target`."""
    for tensor in tensors:
        if tensor.dtype is source.dtype and address_of(tensor) == address_of(source):
            offset = target.storage_offset() + tensor.storage_offset() - source.storage_offset()
            tensor.data = target.as_strided(tensor.shape, tensor.stride(), offset)


@contextmanager
def _upcast_storage(
    tensors: list[Tensor], exact_values: Mapping[int, Tensor], find_held_tensors: Callable[[], list[Tensor]]
) -> Iterator[None]:
    """Moves `tensors`, which share a storage, onto one fp32 copy of it, so that they remain views of each other.

    `exact_values` is keyed by the ids of the tensors.
    """
    first, dtype = tensors[0], tensors[0].dtype
    views = [View(0, dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())) for tensor in tensors]
    start = min(view.offset for view in views)
    with _writing_to(first):
        storage = first.data.as_strided([max(view.end for view in views) - start], [1], start)
        initial, upcast = storage.clone(), storage.float()
        _move_views(tensors, storage, upcast)
        for tensor in tensors:
            exact = exact_values.get(id(tensor))
            if exact is not None and exact.numel() == tensor.numel() and not is_expanded(tensor):
                exact = exact.to(tensor.device).reshape(tensor.shape)
                tensor.data.copy_(torch.where(_round(exact, dtype) == tensor, exact, tensor))
    try:
        yield
    finally:
        with _writing_to(first):
            _move_views(tensors, upcast, storage)
            if internals.shares_storage(upcast):  # The step has kept a new view.
                _move_views(find_held_tensors(), upcast, storage)
            # The step may also have written through a view that stayed in 16 bits.
            is_written = storage.view(torch.int16) != initial.view(torch.int16)
            storage.copy_(torch.where(is_written, storage, _round(upcast, dtype)))


class MixedDtypes(Interceptor):
    """Retries an operation that refuses fp32 beside 16 bits, with the dtype of its first operand.

    It is for hooks that run while accumulators are in fp32. A trial skips those, so no other cure reaches them.
    """

    is_probe = False

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            dtypes = [tensor.dtype for tensor in floats_in((args, kwargs))]
            if torch.float32 not in dtypes or set(dtypes).isdisjoint(LOW_DTYPES) or "out" in kwargs:
                raise
        return func(*args[:1], *cast_floats(args[1:], dtypes[0]), **cast_floats(kwargs, dtypes[0]))


class Accumulators:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self.total_paths: list[str] = []
        """The attributes that the policy in force names. All 16-bit tensors under them count, except weights."""
        self._buffer_paths: list[str] = []
        self.exact_values: dict[Key, Tensor] = {}
        """In fp32, as of the last step. No tensor in it is ever written to, so a shallow copy is a snapshot."""

    def __bool__(self) -> bool:
        return bool(self.total_paths or self._buffer_paths)

    def set_buffers(self, paths: Iterable[str], stored: Mapping[str, str]) -> None:
        """Names the buffers and frozen weights that `fp32-updates` covers, and checkpoints keep.

        `stored` is from `encode_buffers`."""
        known_paths, self._buffer_paths = self._buffer_paths, list(paths)
        for path in stored.keys() & (set(self._buffer_paths) - set(known_paths)):
            self.exact_values[path, 0] = torch.from_numpy(np.frombuffer(base64.b64decode(stored[path]), "<f4").copy())

    def encode_buffers(self) -> dict[str, str]:
        """Returns their exact values as text, since a checkpoint's state holds only primitives."""
        paths = (path for path in self._buffer_paths if (path, 0) in self.exact_values)
        arrays = {path: self.exact_values[path, 0].cpu().numpy().astype("<f4") for path in paths}
        return {path: base64.b64encode(array.tobytes()).decode() for path, array in arrays.items()}

    def count_extra_bytes(self) -> int:
        return sum(4 * tensor.numel() for tensor in self.find_tensors().values())

    def _get_attribute(self, path: str) -> Any:
        name = path
        while name not in self._layers.modules:
            name = name.rpartition(".")[0]
        value: Any = self._layers.modules[name]
        for attribute in path.removeprefix(name).removeprefix(".").split("."):
            value = getattr(value, attribute, None)
        return value

    def find_tensors(self) -> dict[Key, Tensor]:
        """Returns the tensors under the named attributes now, of any dtype. A step may have replaced them."""
        tensors = {}
        for path in (*self._buffer_paths, *self.total_paths):
            walk = Walk().add(Reach.OBJECTS, values=[(self._get_attribute(path), None)])
            for index, saved in enumerate(walk.tensors):
                is_excluded = isinstance(saved.target, nn.Parameter) and path not in self._buffer_paths
                if saved.nbytes and not is_excluded:
                    tensors[path, index] = saved.target
        return tensors

    @contextmanager
    def upcast(self) -> Iterator[None]:
        """Enter it around each pass of a step."""
        before = self.find_tensors()
        dtypes = {key: tensor.dtype for key, tensor in before.items() if tensor.dtype in LOW_DTYPES}
        exact_values = {id(before[key]): self.exact_values[key] for key in dtypes.keys() & self.exact_values.keys()}
        with ExitStack() as stack:
            stack.callback(self._downcast_replacements, dtypes)
            for tensors in _group_by_storage(before[key] for key in dtypes):
                stack.enter_context(_upcast_storage(tensors, exact_values, self._find_held_tensors))
            stack.callback(self._keep_exact_values, dtypes)
            yield

    def _find_held_tensors(self) -> list[Tensor]:
        walk = Walk(saves_weights=False).add(Reach.MODULES, owners=self._layers.modules.values())
        return [saved.target for saved in walk.tensors if saved.nbytes and has_storage(saved.target)]

    def _find_upcast_tensors(self, dtypes: Mapping[Key, torch.dtype]) -> dict[Key, Tensor]:
        return {key: t for key, t in self.find_tensors().items() if key in dtypes and t.dtype is torch.float32}

    def _keep_exact_values(self, dtypes: Mapping[Key, torch.dtype]) -> None:
        for key, tensor in self._find_upcast_tensors(dtypes).items():
            with _writing_to(tensor):
                self.exact_values[key] = tensor.detach().clone()

    def _downcast_replacements(self, dtypes: Mapping[Key, torch.dtype]) -> None:
        """`total = total + term` makes a new tensor, which is in fp32 only because its operand was."""
        for key, tensor in self._find_upcast_tensors(dtypes).items():
            with _writing_to(tensor):
                tensor.data = _round(tensor.data, dtypes[key])


def _group_by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The base of a view joins its group, unless it is a weight."""
    groups: dict[tuple[int, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        group, base = groups[address_of(tensor), tensor.dtype], internals.view_base(tensor)
        group[id(tensor)] = tensor
        if type(base) is Tensor and base.dtype is tensor.dtype and has_storage(base):
            groups[address_of(base), base.dtype][id(base)] = base
    return [list(group.values()) for group in groups.values()]
