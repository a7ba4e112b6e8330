"""Taking back what one step did, and only that.

    rollback = Rollback(state, Depth.ORDINARY, ...)
    ...                         # The step runs.
    with rollback.aside(...):   # It is back at its start in here, and as it was afterwards.
        ...
    rollback.rewind()           # It is back at its start for good.
    ...
    rollback.finish()

A snapshot cannot tell who changed an object: the step, or a signal handler or a thread that ran meanwhile. But the step
makes its changes in each of its passes. So `finish` makes a change again if only one pass saw it, which also keeps what
a step does only `if not guard.replaying`.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from precision_guard._numerics.finite import all_finite
from precision_guard._numerics.trees import leaves_of
from precision_guard._rollback.gradients import Gradients, gradient_places, set_aside
from precision_guard._rollback.snapshot import Saved, SavedTensor, Snapshot
from precision_guard._rollback.state import ALLOWANCE, Depth, ModelState
from precision_guard._rollback.walk import describe, is_torchs, snapshot_of


class Unrepeatable(RuntimeError):
    """The step may use something that cannot be put back, and the run can do without another pass."""


class Missed(NamedTuple):
    """Something that a rollback cannot put back."""

    name: str
    is_changed: bool
    """Otherwise it is only known that the step can use it."""


@dataclass
class _Change:
    saved: Saved
    passes: set[int]
    """Those that made it."""
    redo: Callable[[], None] | None = None
    """`None` for a value that is not finite, which is never kept."""


def _is_finite(value: Any) -> bool:
    leaves = list(leaves_of(list(value) if isinstance(value, deque | set) else value))
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"]
    floats = np.array([leaf for leaf in leaves if isinstance(leaf, float)])
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and not is_lazy(leaf)]
    return all(np.isfinite(leaf).all() for leaf in (*arrays, floats)) and all_finite(tensors)


class Rollback:
    """The state in which a step began.

    Args:
        state: Of the model.
        depth: How much of that is saved.
        name: Of the step's method.
        batch: A step may write to it.
        optimizers: The loop's, which are no part of the step's state.
        results: What else a dropped step loses, such as the values that it logged.
        progress: What a dropped step keeps, such as the generators and the counts of steps.
    """

    gradients: Gradients | None = None
    """Those of the window's earlier batches, once they have been copied."""
    is_in_use = False
    """Whether it has gone back, or holds gradients, so that `finish` has work to do."""

    def __init__(
        self,
        state: ModelState,
        depth: Depth,
        name: str,
        batch: Any,
        optimizers: Sequence[Any],
        results: Snapshot,
        progress: Snapshot,
    ) -> None:
        self.depth = depth
        self.model, self._generators, _ = state.save(depth, optimizers)
        self._batch = snapshot_of(batch, largest=state.batch_allowance if depth is Depth.ORDINARY else math.inf)
        self._restore_shards: Callable[[], None] | None = None
        if state.is_sharded and optimizers:
            self.is_in_use = True
            self._restore_shards = state.shards.save()
        self._state = state
        self._name = name
        self._optimizers = optimizers
        self._results = results
        self._progress = progress
        self._updated: set[int] = set()
        self._has_unseen_writes = True
        """Whether the first pass had no tape."""
        self._late: set[Hashable] | None = None
        """The keys of what was only saved after the first pass."""
        self._lost: Sequence[Saved] = ()
        """What the first pass changed beyond what was saved of it."""
        self._stream: Missed | None = None
        self._changes: dict[Hashable, _Change] = {}
        self._pass = 0
        """The number of the pass whose results the objects hold."""
        self._is_whole = [True]
        """For each pass so far, whether it ran to its end."""

    def _everything(self) -> Snapshot:
        return Snapshot([*self.model, *self._generators, *self._batch, *self._results, *self._progress])

    def keep_gradients(self, parameters: Sequence[Tensor]) -> None:
        self.is_in_use = True
        self.gradients = Gradients(gradient_places(parameters))

    # What a pass has shown

    def note_pass(self, overwritten: Mapping[int, Tensor] | None, updated: Sequence[Tensor], *, is_whole: bool) -> None:
        """Takes note of the pass that has just run.

        Args:
            overwritten: From its tape, a copy of each storage that it wrote to, by its address. `None` without a tape.
            updated: The weights that the step itself hands to its optimizers. No rollback takes an update back.
            is_whole: Whether it ran to its end.
        """
        self._is_whole[self._pass] = is_whole
        self._updated = set(map(id, updated))
        if self._pass == 0:
            self._has_unseen_writes = overwritten is None
        for saved in (*self.model.tensors(), *self._batch.tensors()) if overwritten else ():
            values, data = (overwritten or {}).get(saved.address or 0), saved.data
            if values is None or id(saved.target) in self._updated:
                continue
            saved.is_overwritten = True
            if saved.copy is None and values.dtype is data.dtype:
                saved.copy = values.as_strided(data.shape, data.stride(), data.storage_offset())
                if self._late is not None and self._has_unseen_writes:
                    self._late.add(saved.key)

    def learn(self) -> None:
        """Makes every later step save what this one has changed."""
        saved = [one for one in (*self.model, *self._generators) if id(one.target) not in self._updated]
        self._state.forget_lost_places(saved)
        self._state.learn(saved, self._optimizers)
        if any(one.is_written() and one.nbytes > ALLOWANCE for one in self._batch.tensors()):
            self._state.batch_allowance = math.inf
        for one in self.model.tensors() if self.depth is Depth.FIRST else ():
            if one.nbytes > ALLOWANCE and not one.is_written():
                one.copy = None  # A large constant need not be put back before each pass.

    def is_poisoned(self) -> bool:
        """Returns whether a buffer or a weight that was finite no longer is."""
        return self._state.is_poisoned([saved for saved in self.model.tensors() if saved.key not in (self._late or ())])

    def _save_the_rest(self) -> None:
        """Saves all else that the model reaches, so that further passes change it no more, and it can be named."""
        if self._late is None:
            self._lost = [saved for saved in (*self.model, *self._batch) if not saved.can_restore()]
            known = {saved.key: saved for saved in (*self.model, *self._generators)}
            contents, generators, streams = self._state.save(Depth.FIRST, self._optimizers)
            self._late = {saved.key for saved in (*contents, *generators)} - known.keys()
            self.model += [saved for saved in contents if saved.key in self._late]
            self._generators += [saved for saved in generators if saved.key in self._late]
            for saved in contents:
                if saved.key in known:
                    known[saved.key].place = saved.place
            if (stream := self._state.stream_in_use(streams, self._name)) is not None:
                self._stream = Missed(stream, is_changed=False)
            elif self._state.has_hidden_generator():
                self._stream = Missed("cuDNN dropout state", is_changed=True)

    def _note_changes(self) -> None:
        for saved in (*self.model, *self._generators):
            for part, (value, redo) in saved.changes().items():
                change = self._changes.setdefault((saved.key, part), _Change(saved, set()))
                change.passes.add(self._pass)
                change.redo = redo if len(change.passes) == 1 and _is_finite(value) else None

    def stream(self) -> str | None:
        """Names something that another pass may use up, such as an iterator."""
        self._save_the_rest()
        return None if self._stream is None else self._stream.name

    def missed(self) -> Missed | None:
        """Returns something that makes the passes after the first inexact. Later steps save it, if they can."""
        if self._late is None or len(self._is_whole) == 1:
            return None
        self._note_changes()
        repeats = set(range(1, len(self._is_whole)))
        changes = (c for c in self._changes.values() if len(c.passes & repeats) >= min(2, len(repeats)))
        late = [change.saved for change in changes if change.saved.key in self._late]
        found = [
            saved for saved in (*self._lost, *late) if id(saved.target) not in self._updated and not _is_torchs(saved)
        ]
        if not found:
            return self._stream
        self._state.learn(found, self._optimizers)
        if any(saved in self._batch for saved in found):
            self._state.batch_allowance = math.inf
        return Missed(describe(found[0].kind or type(found[0].target), found[0].place), is_changed=True)

    # Going back

    def _begin_pass(self) -> None:
        self.is_in_use = True
        self._pass = len(self._is_whole)
        self._is_whole.append(False)
        self._everything().restore()

    def rewind(self) -> None:
        """Goes back to where the step began, for a pass that takes the place of the last."""
        self._save_the_rest()
        self._note_changes()
        self._begin_pass()
        if self._restore_shards is not None:
            self._restore_shards()
        if self.gradients is not None:
            self.gradients.restore()

    @contextmanager
    def aside(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Goes back to where the step began, with no gradients, and afterwards returns to how things are now."""
        self._save_the_rest()
        self._note_changes()
        present, number = self._everything().again(), self._pass
        with (
            set_aside(gradient_places(parameters)),
            self._state.shards.set_aside() if self._optimizers else nullcontext(),
        ):
            try:
                self._begin_pass()
                yield
                self._note_changes()
            finally:
                self._pass = number
                self._everything().restore()  # It may have copies by now that `present` lacks.
                present.restore()

    def discard(self) -> None:
        """Undoes what the step computed, and leaves the run where the step left it."""
        if len(self._is_whole) > 1:
            self._note_changes()
        self.model.restore()
        self._results.restore()

    def finish(self) -> None:
        """Makes again the changes that were not the step's. Call it once the step is over."""
        self.gradients = self._restore_shards = None
        if len(self._is_whole) == 1:
            return
        self._note_changes()
        changes = self._changes
        self._changes = {}
        whole = {number for number, is_whole in enumerate(self._is_whole) if is_whole}
        for change in changes.values():
            if change.redo is not None and whole - change.passes:
                change.redo()


def _is_torchs(saved: Saved) -> bool:
    """Returns whether it is part of the workings of one of torch's own layers, such as an RNN's list of weights."""
    return saved.place is not None and is_torchs(saved.place.owner) and not isinstance(saved, SavedTensor)
