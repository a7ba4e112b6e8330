"""Weights that a sharding engine gathers for a pass, and that a replay gathers again, one at a time.

Copies of them would add up to the whole model on each rank. The ranks' tapes may need different weights, as those of a
mixture of experts do. So each rank asks for what it needs, and serves the others until all have finished.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from precision_guard import _torch_internals as internals
from precision_guard._model.ranks import ALONE, Ranks


class WeightIndex:
    """Tells which of some weights a tensor is. FSDP2 puts a gathered twin in each one's place during a pass."""

    def __init__(self, root: nn.Module, weights: Sequence[Tensor]) -> None:
        self._indices = {id(weight): index for index, weight in enumerate(weights)}
        tables = map(internals.own_parameters, root.modules()) if any(map(internals.is_sharded, weights)) else ()
        self._slots = [(t, key, self._indices[id(p)]) for t in tables for key, p in t.items() if id(p) in self._indices]

    def of(self, tensor: Tensor) -> int | None:
        if id(tensor) not in self._indices:
            self._indices |= {id(table[key]): index for table, key, index in self._slots}
        return self._indices.get(id(tensor))


def _whole(weight: Any, dtype: torch.dtype) -> Tensor:
    """Returns all of a weight's values, as a vector. The engine does not notice."""
    if internals.is_sharded(weight):
        return weight.detach().to(dtype).full_tensor().flatten()
    part = weight.ds_tensor.detach().to(dtype)
    parts = part.new_empty(dist.get_world_size(weight.ds_process_group), len(part))
    dist.all_gather(list(parts), part, group=weight.ds_process_group)
    return parts.flatten()[: weight.ds_numel]


def _fills_its_storage(weight: Tensor) -> bool:
    """An engine pads a weight with less than a row for each rank. A larger storage holds other weights too."""
    spare = weight.untyped_storage().nbytes() // weight.element_size() - weight.numel()
    is_at_start = weight.is_contiguous() and not weight.storage_offset()
    return is_at_start and spare < dist.get_world_size() * weight.shape[1:].numel()


class ShardedWeights:
    """The sharded weights of a model. They must stay as they are from the pass until its last replay."""

    def __init__(self, root: nn.Module) -> None:
        self._weights = [p for p in root.parameters() if internals.is_sharded(p) or internals.is_partitioned(p)]
        self._index = WeightIndex(root, self._weights)
        self._kept = {id(weight) for weight in self._weights if internals.is_partitioned(weight) and weight.numel()}
        """Those that ZeRO-3 holds whole already. A pass that needs no others may run on one rank alone."""
        self._ranks = ALONE

    def source_of(self, gathered: Tensor) -> Callable[[], Tensor] | None:
        """Returns a function that gives a gathered weight's values during a replay, or `None` for any other tensor."""
        if (
            (index := self._index.of(gathered)) is None
            or id(gathered) in self._kept
            or not _fills_its_storage(gathered)
        ):
            return None
        weight = self._weights[index]
        shard = internals.stored_values(getattr(weight, "ds_tensor", weight))
        is_whole = gathered.numel() == internals.whole_size(weight)
        is_alike = internals.is_plain(shard) and shard.is_floating_point() and shard.device == gathered.device
        return partial(self._fetch, index, gathered.dtype) if is_whole and is_alike else None

    def _fetch(self, index: int, dtype: torch.dtype) -> Tensor:
        if self._ranks.size == 1 < dist.get_world_size():
            raise RuntimeError("its weights are sharded, and the other ranks cannot be reached")
        return self._exchange((index, dtype))[index, dtype]

    def _exchange(self, request: tuple[int, torch.dtype] | None) -> dict[Any, Any]:
        """Gathers what each rank asks for. Returns all requests, with the values of this rank's."""
        found: dict[Any, Any] = dict.fromkeys(filter(None, self._ranks.gather(request)))
        for index, dtype in found:
            values = _whole(self._weights[index], dtype)
            found[index, dtype] = values if (index, dtype) == request else None
        return found

    @contextmanager
    def serving(self, ranks: Ranks) -> Iterator[None]:
        """Enter it around each replay, on all of `ranks` and inside `ranks.together`."""
        self._ranks = ranks
        yield
        while self._exchange(None):
            pass
