"""Which modules have which cure, as a frozen value.

    policy = Policy.promoting({"blocks.1.down": "fp32"}) | Policy.promoting({"blocks.0": "bf16"})
    policy.width_of("blocks.0.up")  # "bf16"

Users and files spell a policy with strings. `storage` translates those, once, where they come in or go out.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Final, Literal, NamedTuple

from torch import nn

from precision_guard._model.arithmetic import exact_fp32
from precision_guard._model.layers import WHOLE_STEP, ancestors

NO_TF32, UNCAST_BATCH, FP32_OPTIMIZER = "no-tf32", "uncast-batch", "fp32-optimizer"
SWITCHES: dict[str, Callable[[nn.Module], AbstractContextManager[None]]] = {
    NO_TF32: lambda _: exact_fp32(runs_user_code=True),
    UNCAST_BATCH: lambda _: nullcontext(),
    FP32_OPTIMIZER: lambda _: nullcontext(),
}
"""Cures that take no argument, and hold around the forward and the backward pass of every step.

A policy names one by its word, as in `{"head": "fp32+no-tf32"}`. It gets the module of that entry.
"""
TOTAL_SWITCH = re.compile(r"fp32-total\(([\w.]+)\)")
"""The one switch with an argument: the attribute of its module under which totals are held in fp32."""
Wide = Literal["bf16", "fp32", "own-fp32"]
OWN: Final = "own-fp32"
"""A module's own code in fp32, with its children left as they are."""
ALL_WEIGHTS: Final = "*"
_WIDTH = {None: 0, "bf16": 1, "fp32": 2}
# Steps. Where the fault is in every step, that costs one diagnosis each time that the run's length doubles.
FIRST_WAIT = 100


def total_switch(attribute: str) -> str:
    return f"fp32-total({attribute})"


class Author(IntEnum):
    """Who made an entry. Where two are merged, the higher one holds."""

    GUARD = 0
    USER = 1


@dataclass(frozen=True)
class Entry:
    """The cures of one module."""

    wide: Wide | None = None
    updated: frozenset[str] = frozenset()
    """The module's tensors that are updated in fp32. `ALL_WEIGHTS` stands for all trained ones, its children's too."""
    switches: frozenset[str] = frozenset()
    """Words of `SWITCHES`."""
    origin: Author = field(default=Author.GUARD, compare=False)

    def __or__(self, other: "Entry") -> "Entry":
        """Two different promotions give fp32, which includes both."""
        widths = {self.wide, other.wide} - {None}
        wide = "fp32" if len(widths) > 1 else self.wide or other.wide
        return Entry(wide, self.updated | other.updated, self.switches | other.switches, max(self.origin, other.origin))

    def without_promotion(self) -> "Entry":
        return Entry(None, self.updated, self.switches - {NO_TF32, UNCAST_BATCH})


class Policy(Mapping[str, Entry]):
    """Entries by module name. `|` merges two policies, and the wider type wins."""

    def __init__(self, entries: Mapping[str, Entry] | Iterable[tuple[str, Entry]] = ()) -> None:
        """Entries with one name are merged."""
        self._entries: dict[str, Entry] = {}
        for name, entry in entries.items() if isinstance(entries, Mapping) else entries:
            self._entries[name] = self._entries[name] | entry if name in self._entries else entry

    @classmethod
    def promoting(cls, widths: Mapping[str, Wide]) -> "Policy":
        return cls({name: Entry(wide) for name, wide in widths.items()})

    @classmethod
    def union(cls, policies: Iterable["Policy"]) -> "Policy":
        return cls(pair for policy in policies for pair in policy.items())

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: "Policy") -> "Policy":
        return Policy.union((self, other))

    def __repr__(self) -> str:
        return f"Policy({self._entries!r})"

    @cached_property
    def promotions(self) -> Mapping[str, Wide]:
        return {name: entry.wide for name, entry in self.items() if entry.wide}

    @property
    def has_updates(self) -> bool:
        return any(entry.updated for entry in self.values())

    @property
    def is_exact(self) -> bool:
        """Whether TF32 is off, as a cure of rounding needs."""
        return any(NO_TF32 in entry.switches for entry in self.values())

    @cached_property
    def reads_uncast_batch(self) -> bool:
        """Whether promoted modules get the batch's tensors as they were before a `*-true` precision cast them."""
        return any(UNCAST_BATCH in entry.switches for entry in self.values())

    @property
    def is_whole(self) -> bool:
        """Whether it promotes every layer."""
        return self.width_of(WHOLE_STEP) is not None

    def width_of(self, name: str) -> Wide | None:
        """The type that all of a module runs in: the widest that it or an enclosing module is given."""
        given = map(self.promotions.get, (name, *ancestors(name)))
        return max((None if wide == OWN else wide for wide in given), key=_WIDTH.__getitem__)

    def covers(self, name: str, wide: Wide) -> bool:
        """Whether that promotion would add nothing."""
        if wide == OWN:
            return self.promotions.get(name) == OWN or self.width_of(name) == "fp32"
        return _WIDTH[self.width_of(name)] >= _WIDTH[wide]

    def without(self, names: Iterable[str]) -> "Policy":
        dropped = set(names)
        return Policy((name, entry) for name, entry in self.items() if name not in dropped)

    def beyond(self, earlier: "Policy") -> "Policy":
        """The entries that `earlier` lacks, or has in another form."""
        return Policy((name, entry) for name, entry in self.items() if earlier.get(name) != entry)

    def without_updates(self) -> "Policy":
        return Policy((name, replace(self[name], updated=frozenset())) for name in self.promotions)

    def without_promotions(self, names: Iterable[str]) -> "Policy":
        """The cures of these modules that are no part of a promotion stay."""
        dropped = set(names)
        kept = {name: entry.without_promotion() if name in dropped else entry for name, entry in self.items()}
        return Policy((name, entry) for name, entry in kept.items() if entry != Entry() or name not in dropped)

    def simplified(self) -> "Policy":
        """Returns the policy without the promotions that an enclosing module makes redundant."""
        return self.without_promotions(
            name
            for name, wide in self.promotions.items()
            if name and self.covers(name.rpartition(".")[0], "fp32" if wide == OWN else wide)
        )


NO_CURES = Policy()
ALL_FP32 = Policy.promoting({WHOLE_STEP: "fp32"})


# How long a promotion stays in force in training.
#
# One corrupt value can put a whole model into fp32. So a promotion for an overflow is only leased: after a wait,
# training goes on without it. If the overflow returns, the step is repeated as ever, and the wait doubles. A promotion
# without a lease stays.


class Lease(NamedTuple):
    ends: int
    wait: int

    @property
    def was_renewed(self) -> bool:
        return self.wait > FIRST_WAIT


def renewed(leases: Mapping[str, Lease], names: Iterable[str], step: int) -> dict[str, Lease]:
    waits = {name: 2 * leases[name].wait if name in leases else FIRST_WAIT for name in names}
    return {**leases, **{name: Lease(step + wait, wait) for name, wait in waits.items()}}
