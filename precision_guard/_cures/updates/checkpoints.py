"""Giving each rank its part of the remainders in a checkpoint of sharded weights.

torch's distributed checkpoints load only the entries that a fresh optimizer has, and it has no remainders.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_guard._cures.updates import remainders
from precision_guard._model.layers import unwrapped
from precision_guard._model.optimizers import owners
from precision_guard._model.ranks import Ranks
from precision_guard._torch_internals import is_sharded


def load_remainders(folder: Path, model: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
    """Reads them from a sharded checkpoint, after the rest. The `optimizers` go by their keys in it."""
    from torch.distributed.checkpoint import FileSystemReader, load

    weights = {unwrapped(name): weight for name, weight in model.named_parameters()}
    holders = {key: owners(optimizer) for key, optimizer in optimizers.items()}
    entries: dict[str, Tensor] = {}
    found: Any
    for path, found in FileSystemReader(folder).read_metadata().state_dict_metadata.items():
        place, prefix, key = path.partition(remainders.PREFIX)
        optimizer, _, name = place.removesuffix(".").partition(".state.")
        if prefix and name in weights and (weight := weights[name]) in holders.get(optimizer, ()):
            with torch.no_grad():
                entries[path] = remainders.room_for(weight, found.size, found.properties.dtype)
            holders[optimizer][weight].state[weight][prefix + key] = entries[path]
    if entries:
        load(entries, checkpoint_id=folder)


def scatter_remainders(holders: Mapping[Any, Optimizer], ranks: Ranks) -> None:
    """Shards those that only the first rank has, as it does after loading a checkpoint that is one file."""
    from torch.distributed.tensor import distribute_tensor

    kept = {weight: remainders.kept_by(owner).entries for weight, owner in holders.items() if is_sharded(weight)}
    mine = [{key: entry.shape for key, entry in entries.get(weight, {}).items()} for weight, entries in kept.items()]
    everyones = ranks.gather(mine)
    for (weight, entries), shapes, last in zip(kept.items(), everyones[0], everyones[-1], strict=True):
        for key in [key for key in shapes if key not in last]:
            whole = entries.setdefault(weight, {}).get(key, torch.empty(shapes[key], device="cpu"))
            whole = whole.to(weight.device, torch.uint8)
            entries[weight][key] = distribute_tensor(whole, weight.device_mesh, weight.placements)
