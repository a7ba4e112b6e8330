"""Noticing what a pass computes outside torch, as in NumPy or a C++ extension.

Such a result is a gap in the tape: it is copied, and becomes an input that a replay takes as it is. There are three
signs. A tensor is read that was made empty. A tensor has changed though no operation wrote it. Or an array comes from
NumPy, after something has gone there.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._model.boundary import SILENT
from precision_guard._model.hooks import unrecorded
from precision_guard._model.sites import Site
from precision_guard._tape.numbering import Numbering, has_storage
from precision_guard._tape.tape import Tape, whole_storage

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _checksum(tensor: Tensor) -> int:
    bits = whole_storage(tensor.detach()).view(_INTEGERS.get(tensor.element_size(), torch.int32))
    return int(bits.sum(dtype=torch.int64))


class Gaps:
    def __init__(self, tape: Tape, numbering: Numbering, find_site: Callable[[str], Site], *, verifies: bool) -> None:
        """If it `verifies`, every result gets a checksum, at a host sync each. Otherwise only those that NumPy gets."""
        self._tape = tape
        self._numbering = numbering
        self._find_site = find_site
        self.verifies = verifies
        self._has_lent = False
        self.watched: dict[int | None, tuple[int | None, Site]] = {}
        """Storages that unseen code may write: each one's checksum, or `None` if it is empty, and the line to name."""

    def note_lent(self, tensor: Tensor) -> None:
        """Takes a tensor whose memory the pass hands to NumPy."""
        with SILENT, internals.without_any_modes():
            if not unrecorded.depth and self._numbering.is_result(tensor):
                self._has_lent |= tensor.is_floating_point()
                self.before_reading([tensor], [])
                self._watch(tensor, self._find_site("numpy"))

    def note_arrival(self, tensor: Tensor) -> None:
        """Takes a tensor that was made of an array or a list."""
        if self._has_lent and tensor.is_floating_point() and tensor.numel() > 1:
            self._add(tensor, self._find_site("from_numpy"))

    def note_empty(self, tensor: Tensor, site: Site) -> None:
        self.watched[self._numbering.number_of(tensor)] = None, site

    def note_computed(self, tensors: Iterable[Tensor], site: Site) -> None:
        for tensor in filter(self._numbering.is_result, tensors):
            self._watch(tensor, site)

    def _watch(self, tensor: Tensor, site: Site) -> None:
        if has_storage(tensor):
            self.watched[self._numbering.number_of(tensor)] = _checksum(tensor), site

    def before_reading(self, read: list[Tensor], written: list[Tensor]) -> None:
        """Takes the tensors that an operation reads, and those that it writes."""
        targets = set(map(self._numbering.number_of, written))
        for tensor in (*read, *written):
            if (number := self._numbering.number_of(tensor)) not in self.watched:
                continue
            checksum, site = self.watched[number]
            is_changed = number not in targets if checksum is None else checksum != _checksum(tensor)
            is_changed &= tensor.numel() > 0
            if is_changed or number in targets:
                del self.watched[number]
            if is_changed:
                self._add(tensor, site)

    def _add(self, tensor: Tensor, site: Site) -> None:
        self._numbering.before_unrecorded_write(tensor)
        number = self._numbering.of_operand(tensor).storage
        if tensor.is_floating_point():  # Integers hold no rounding.
            self._tape.inputs[number].filled_at = replace(site, op=None)
