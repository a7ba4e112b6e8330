"""Where an optimizer's remainders are kept: beside its state, and inside its `state_dict()`.

Training code loops over `optimizer.state` to log, mask or reset it, and must meet only the optimizer's own tensors
there. So two hooks add the remainders to what the optimizer saves, and take them out of what it loads. Like the rest of
its state they last as long as the optimizer does, since a checkpoint may be saved after the fit.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard._cures.updates.slices import Operand, Slicer
from precision_guard._model.optimizers import nested, weights_of
from precision_guard._numerics.remainders import REMAINDER_DTYPES
from precision_guard._torch_internals import is_plain, shard_of, sharded_like, stored_values

State = dict[Any, Any]
Entries = dict[str, Tensor]
"""Of one weight, by their keys in a `state_dict()`."""
PREFIX = "precision_guard."
WEIGHT = "weight"
"""The name of the weight's own remainder. The others go by the keys of their tensors in the state."""
# Random remainders repeat after this many elements. It is a prime, so no row of a weight repeats another.
_NOISE_LENGTH = 65521


# The form in which a remainder is kept and saved: an entry for the state of its weight in a `state_dict()`.
#
# An entry holds the bytes of a remainder, as uint8 along one more dimension: two for bf16, and four for fp16.
# `Optimizer.load_state_dict` casts all state to its weight's type, and both 16-bit types hold every byte exactly. A run
# without the guard passes over the entries.


@cache
def key_of(name: str) -> str:
    return f"{PREFIX}{name}.remainder"


def _key_in_version_1(name: str, part: int) -> str:
    return f"{PREFIX}{name}.{part}"


def is_ours(key: Any) -> bool:
    return isinstance(key, str) and key.startswith(PREFIX)


def has_entries(state: Any) -> bool:
    return isinstance(state, dict) and (key_of(WEIGHT) in state or _key_in_version_1(WEIGHT, 0) in state)


def _width(tensor: Tensor) -> int:
    return REMAINDER_DTYPES[tensor.dtype].itemsize


def state_tensors(weight: Tensor, state: State) -> Iterator[tuple[str, Tensor]]:
    """The optimizer's own that have a 16-bit value for each element of the weight."""
    for key, value in list(state.items()):
        is_alike = isinstance(value, Tensor) and (value.dtype, value.shape) == (weight.dtype, weight.shape)
        if is_alike and not value.is_sparse and is_plain(stored_values(value)):
            yield str(key), value


def keeps_state(weight: Tensor) -> bool:
    """Whether the tensors of its state have remainders too. In fp16 they would underflow."""
    return weight.dtype is torch.float16


def _with_remainders(weight: Tensor, state: State) -> list[tuple[str, Tensor]]:
    return [(WEIGHT, weight), *(state_tensors(weight, state) if keeps_state(weight) else ())]


def bytes_kept(weight: Tensor, state: State) -> int:
    """Returns the bytes that all the remainders of a weight take on this rank."""
    return len(_with_remainders(weight, state)) * _width(weight) * stored_values(weight).numel()


def _strides(local: Tensor) -> tuple[int, ...]:
    return *(stride * _width(local) for stride in local.stride()), 1


def new_entry(tensor: Tensor) -> Tensor:
    """Zeros, which lie in memory as the tensor does."""
    local = stored_values(tensor)
    zeros = torch.zeros(_width(local) * local.numel(), dtype=torch.uint8, device=local.device)
    entry = zeros.as_strided((*local.shape, _width(local)), _strides(local))
    return sharded_like(tensor, entry, (*tensor.shape, _width(tensor)))


def randomize(entry: Tensor, weight: Tensor, generator: torch.Generator) -> None:
    """Put each bf16 value anywhere among the fp32 ones that round to it.

    With remainders of zero, a weight shows nothing of its updates until they add up to half a step of its type, which
    a short fine-tune never reaches for most weights. From a random place, it shows them in full on average.
    """
    remainder = remainder_in(entry, weight.dtype)
    flat = remainder.as_strided([remainder.numel()], [1])
    count = min(len(flat), _NOISE_LENGTH)
    whole = len(flat) // _NOISE_LENGTH * _NOISE_LENGTH
    noise = torch.empty(count, dtype=torch.int16, device="cpu").random_(-(2**15), 2**15, generator=generator)
    noise = noise.to(flat.device)
    if whole:
        flat[:whole].view(-1, _NOISE_LENGTH).copy_(noise)
    flat[whole:].copy_(noise[: len(flat) - whole])


def room_for(weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty entry of any version, as a checkpoint describes it, for a load to fill."""
    local = stored_values(weight)
    return sharded_like(weight, local.new_empty((*local.shape, *shape[weight.dim() :]), dtype=dtype), shape)


def remainder_in(entry: Tensor, dtype: torch.dtype) -> Tensor:
    """A view, with the shape and the strides of its tensor's part on this rank."""
    return stored_values(entry).view(REMAINDER_DTYPES[dtype]).squeeze(-1)


def entry_for(tensor: Tensor, name: str, entries: Entries) -> Tensor | None:
    """The entry, ready for use. Loading may have cast it, gathered its shards, or changed how it lies in memory."""
    entry = entries.get(key_of(name))
    if entry is None or entry.shape != (*tensor.shape, _width(tensor)):  # The run may have had the other 16-bit type.
        return None
    entry = shard_of(entry, tensor)
    found = stored_values(entry)
    local = stored_values(tensor)
    if (found.dtype, found.device, found.stride()) != (torch.uint8, local.device, _strides(local)):
        entry = new_entry(tensor)
        stored_values(entry).copy_(found)
    entries[key_of(name)] = entry
    return entry


def take_over(weight: Tensor, state: State, entries: Entries) -> bool:
    """Make the entries that were loaded ready for use. Returns whether the weight's own remainder is among them."""
    kept = set()
    for name, tensor in _with_remainders(weight, state):
        if _key_in_version_1(name, 0) in entries:
            _migrate(tensor, name, entries)
        if entry_for(tensor, name, entries) is not None:
            kept.add(key_of(name))
    for key in entries.keys() - kept:
        del entries[key]
    return key_of(WEIGHT) in kept


def _migrate(tensor: Tensor, name: str, entries: Entries) -> None:
    """Converts remainders of version 1, which kept the difference from fp32 in tensors of the weight's own type."""
    local = stored_values(tensor.detach())
    found = [entries.pop(_key_in_version_1(name, part), None) for part in range(2)]
    parts = [stored_values(shard_of(part, tensor)).to(local) for part in found if part is not None]
    if local.dtype is torch.bfloat16:
        rest = torch.stack(parts).float().sum(0)
    else:  # Each has 15 bits of the difference's pattern, around an exponent bit that stays clear.
        patterns = (part.view(torch.int16).int() for part in parts)
        high, low = (bits & 0x3FFF | bits >> 1 & 0x4000 for bits in patterns)
        rest = (high << 17 | low << 2).view(torch.float32)
    exact = local + rest
    exact = torch.where(exact.to(local.dtype) == local, exact, local)  # A run without the guard may have moved it.
    entries[key_of(name)] = entry = new_entry(tensor)
    Slicer(local.numel(), "").copy(Operand(local, remainder_in(entry, local.dtype)), Operand(exact))


# Where an optimizer's remainders are kept: beside its state, and inside its `state_dict()`.


class Remainders:
    """The remainders of the weights whose state one optimizer holds."""

    def __init__(self) -> None:
        self.entries: dict[Tensor, Entries] = {}
        self.stateless: set[Tensor] = set()
        """The weights for which the optimizer keeps no state, as plain SGD does."""

    def take_from(self, optimizer: Optimizer) -> None:
        """Move the entries that were loaded out of its state."""
        for weight, state in list(optimizer.state.items()):
            if has_entries(state):
                self.entries[weight] = {key: state.pop(key) for key in list(state) if is_ours(key)}
                if not state:
                    self.stateless.add(weight)
                    del optimizer.state[weight]

    def replace_from(self, optimizer: Optimizer) -> None:
        self.entries.clear()
        self.take_from(optimizer)

    def add_to(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        states = state_dict["state"]
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        for weight, index in zip(weights_of(optimizer), indices, strict=True):
            # An optimizer sets a weight's state up only while that is empty, and it may be resumed without the guard.
            if weight in self.entries and (states.get(index) or weight in self.stateless):
                states[index] = {**states.get(index, {}), **self.entries[weight]}

    def follow_weights(self) -> None:
        """Move each to its weight's device."""
        for weight, entries in self.entries.items():
            entries.update({key: entry.to(weight.device) for key, entry in entries.items()})


_kept: WeakKeyDictionary[Optimizer, Remainders] = WeakKeyDictionary()


def kept_by(owner: Optimizer) -> Remainders:
    """An empty one that is not saved, for an optimizer that was never given to `keep`."""
    return _kept.get(owner) or Remainders()


def keep(owner: Optimizer, outermost: Optimizer) -> None:
    """Start to save and load the remainders of `owner`, also through the wrappers that share its state."""
    remainders = kept_by(owner)
    for optimizer in nested(outermost):
        if optimizer not in _kept and getattr(optimizer, "state", None) is owner.state:
            _kept[optimizer] = remainders
            with suppress(AttributeError):  # A wrapper that only passes calls on has no hooks.
                optimizer.register_state_dict_post_hook(remainders.add_to, prepend=True)
                optimizer.register_load_state_dict_post_hook(remainders.replace_from, prepend=True)
    remainders.take_from(owner)
