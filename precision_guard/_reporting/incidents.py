"""What went wrong, where, and what was done about it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

from precision_guard._diagnosis.faults import Kind
from precision_guard._policy.policy import Policy
from precision_guard._rollback.rollback import Missed

Action = Literal["promoted", "dropped", "warned", "raised"]


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One fault in one step.

    Attributes:
        step: `trainer.global_step` when the step began.
        kind: The kind of fault.
        module: The module at fault: `""` for code in the step itself, `None` where no module is.
        op: The operation, such as `"linear"`.
        source: `file:line` in the model's code. A backward fault points at its forward line.
        action: What the guard did.
        message: The console text.
        epoch: `trainer.current_epoch`, in a fit.
        batch_idx: The batch's index in its epoch or evaluation loop.
        rank: The process in which the fault arose, where there are several.
        time: When, in seconds as from `time.time()`.
        rows: The rows of the batch in which the fault arose, where they can be told.
        saved_step: The path of a file for `reproduce`, where one was written.
    """

    step: int
    kind: Kind
    module: str | None
    op: str | None
    source: str | None
    action: Action
    message: str
    epoch: int | None = None
    batch_idx: int | None = None
    rank: int | None = None
    time: float | None = None
    rows: list[int] | None = field(default=None, hash=False)
    saved_step: str | None = None


class NumericalError(RuntimeError):
    """Stops a run over a numerical fault, which `incident` describes."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.message)
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.incident,)


class Fate(Enum):
    """What became of a faulty step."""

    KEPT = auto()
    HARMLESS = auto()
    """Kept, since only its loss is not finite."""
    APPLIED = auto()
    """Repeated under the cure, as are the next three."""
    SKIPPED_BY_SCALER = auto()
    WINDOW_DROPPED = auto()
    EVALUATED = auto()
    UPDATE_REPEATED = auto()
    DROPPED = auto()
    LOGS_DROPPED = auto()
    CLAMPED = auto()
    UNSYNCED = auto()
    """It raised on one rank, while the others were inside it."""

    @property
    def repeated(self) -> bool:
        return self in (Fate.APPLIED, Fate.SKIPPED_BY_SCALER, Fate.WINDOW_DROPPED, Fate.EVALUATED)


@dataclass(frozen=True)
class Handling:
    """What the guard did about a fault."""

    action: Action
    fate: Fate = Fate.KEPT
    promoted: Policy = field(default_factory=Policy)
    is_known: bool = False
    """Whether the promotion was in the policy already, and only not in force."""
    is_uncured: bool = False
    """Whether the options ask for a cure, and the fault is only warned of."""
    taken_back: bool = False
    """Whether recent promotions were undone."""
    extra_bytes: int = 0
    """What all updates in fp32 now hold between steps."""
    missed: Missed | None = None
    """Something that the rollback could not put back."""
    patience: int | None = None
    """Set where that many incurable steps in a row end the run."""


@dataclass(frozen=True)
class When:
    step: int
    stage: str | None = None
    """Of an evaluation, such as `"sanity check"`."""
    batch_idx: int | None = None
    epoch: int | None = None
    time: float | None = None
