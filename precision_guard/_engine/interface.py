"""What an adapter gives the engine: its training loop, and each of its steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_guard._model.boundary import SILENT
from precision_guard._model.ranks import Ranks
from precision_guard._reporting.incidents import When
from precision_guard._reporting.publishing import Log
from precision_guard._rollback.rollback import Rollback
from precision_guard._rollback.shards import Shards
from precision_guard._rollback.snapshot import Snapshot
from precision_guard._tape.tape import Tape


class OwnScale(Protocol):
    loss_scale: float


@dataclass(kw_only=True)
class TrainingLoop(ABC):
    module: nn.Module
    device: torch.device
    precision: str
    ranks: Ranks
    scaler: Any
    logs: Sequence[Log]
    uncast_buffers: Mapping[str, Tensor] = field(default_factory=dict)
    """By name, as they were before a `*-true` precision cast them."""
    stateful: Sequence[Any] = ()
    """What else holds state of the step's, as a DataModule does."""
    callbacks: Sequence[Any] = ()
    """The step may reach them, and their hooks may run inside it."""
    is_compiled: bool = False
    """Whether it has compiled the module, inside a wrapper of its own."""
    shares_folder: bool = False
    """Whether it may upload the run's folder."""
    shards: Shards | None = None
    """Of an engine that does not show in the model."""
    own_scale: OwnScale | None = None
    """For a loop that scales the loss without a `scaler`."""
    shards_gradients: bool = False
    """Whether a plain gradient holds only this rank's part."""

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    @abstractmethod
    def log_step(self) -> int:
        """The windows that have been closed so far. It is the axis of the curves and of the sampling schedule."""

    @property
    @abstractmethod
    def when(self) -> When:
        """The position of the batch that is under way."""

    def planned_steps(self) -> float:
        """The `log_step` at which training will end, where that is known."""
        return math.inf

    def after_gradient_hooks(self, then: Callable[[], None], stack: ExitStack) -> bool:
        """Has `then` called once the user's hooks have seen the gradients, until `stack` closes.

        Returns False where the loop runs no such hooks between an optimizer's closure and its update.
        """
        return False

    def show(self, headline: dict[str, float]) -> None:  # noqa: B027 (optional)
        """Take the headline values, on every rank."""

    def other_weights(self) -> dict[str, Tensor]:
        """Tensors outside the module that a step may update, such as an average."""
        return {}


class Observer:
    """What a step reports to while it runs. This one does nothing."""

    attempt = SILENT
    """Enter it around the step's own work for the guard, so that a failure of that work does not end the run."""
    is_recording = False
    rejoins = False
    """Whether the user's code must be run through `call`."""

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the user's code, up to the loss."""
        return function(*args, **kwargs)

    def keep_gradients(self) -> None:
        """Call it before a backward pass that adds to the gradients of earlier batches."""

    def check(self, results: Sequence[Tensor]) -> None:
        """Call it after each backward pass with its loss, or at the end of an evaluation with all that it gave."""

    def may_update(self, optimizer: Optimizer) -> bool:
        """Call it before an optimizer steps inside the step."""
        return True

    def recording_paused(self, is_paused: bool = True) -> AbstractContextManager[None]:
        """Enter it around such an update, and with `False` around the closure that the optimizer calls."""
        return nullcontext()


@dataclass(kw_only=True)
class Step(ABC):
    """One batch of training or evaluation."""

    batch: Any
    raw_batch: Any = None
    """The batch before a `*-true` precision cast it."""
    name: str = "training_step"
    kind: Hashable = None
    """Steps of different kinds, such as a GAN's two, are examined apart."""
    arguments: Sequence[Any] = ()
    """Those after the batch."""
    optimizers: Sequence[Optimizer] = ()
    """Empty in evaluation."""
    repeatable: bool = True
    """Whether it may run more than once."""
    updates_itself: bool = False
    """Whether it steps the optimizers itself."""
    is_new_batch: bool = True
    """False where an optimizer evaluates the same batch again."""
    rollback: Rollback | None = None
    """The state in which it began, once the engine has saved that."""
    trains: bool = True
    """False in evaluation."""

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters whose gradients count."""
        found: list[Tensor] = []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                found += group["params"]
        return found if len(self.optimizers) == 1 else list({id(p): p for p in found}.values())

    @abstractmethod
    def run(self, observer: Observer) -> Any:
        """Runs the step, through the loop's wrappers and hooks. Returns what the loop expects."""

    def muted(self) -> AbstractContextManager[Any]:
        """Keeps a trial from the loop's loggers, its hooks, and DDP."""
        return nullcontext()

    def ends_window(self) -> bool:
        """Whether it is known to be the last batch before an update."""
        return True

    def stand_in(self) -> Any:
        """Returns what the loop gets from a step that raised and was dropped."""
        return None

    def save(self, results: Snapshot, progress: Snapshot) -> None:  # noqa: B027 (optional)
        """Saves what the step changes in the loop.

        A dropped step loses its `results`, such as logged values. It keeps its `progress`, such as counts of steps.
        """

    def note_pass(self, tape: Tape | None, *, is_whole: bool) -> None:
        """Tells the rollback of the pass that has just run."""
        if self.rollback is not None:
            overwritten = None if tape is None or tape.failure else tape.overwritten
            self.rollback.note_pass(overwritten, self.parameters if self.updates_itself else (), is_whole=is_whole)

    def discard(self) -> None:
        """Undo what the step computed, with the gradients of its window."""
        if self.rollback is not None:
            self.rollback.discard()
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=True)
