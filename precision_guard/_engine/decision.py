"""What to do about a fault. This is the only place that reads `on_overflow` and `on_drift`."""

from dataclasses import dataclass
from enum import Enum, auto

from precision_guard._diagnosis.faults import BufferOverflow, DriftCause, Fault, Pending
from precision_guard._model.ranks import Ranks
from precision_guard._options import Options
from precision_guard._reporting.incidents import When
from precision_guard._rollback.rollback import Missed


class Decision(Enum):
    REPEAT = auto()
    """Promote, and run the step again."""
    PROMOTE = auto()
    """Keep the step as it is, and promote for the next."""
    DROP_AND_PROMOTE = auto()
    SKIP = auto()
    """Drop the step, as the user asked."""
    DROP = auto()
    """Drop the step for want of a cure. This counts towards `patience`."""
    CLAMP = auto()
    """Keep the step, and hold the buffer that overflowed at its largest value."""
    WARN = auto()
    RAISE = auto()

    @property
    def keeps_step(self) -> bool:
        return self in (Decision.WARN, Decision.PROMOTE)

    @property
    def promotes_for_next_step(self) -> bool:
        return self in (Decision.PROMOTE, Decision.DROP_AND_PROMOTE)


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What matters about the step in which a fault arose."""

    trains: bool = True
    repeatable: bool = False
    damaging: bool = False
    """Whether keeping the step would damage weights or state."""
    missed: Missed | None = None
    """What a rollback of it misses. This and the rest are told, and decide nothing."""
    ranks: Ranks | None = None
    """Those that saw the fault, where that need not be all."""
    when: When | None = None
    is_past: bool = False
    """Whether the step was dealt with some batches ago, and is only reported now."""

    @property
    def must_drop(self) -> bool:
        """Leaving a batch out of a metric would flatter it, so an evaluation is dropped only on request."""
        return self.trains and self.damaging

    @property
    def without_cure(self) -> Decision:
        return Decision.DROP if self.must_drop else Decision.WARN


def _choice(fault: Fault, options: Options) -> str:
    if options.fallback is not None and not isinstance(fault.cause, DriftCause):
        return options.fallback.on_overflow
    return "warn" if options.drift is None else options.drift.on_drift


def decide(fault: Fault, options: Options, step: Situation) -> Decision:
    choice = _choice(fault, options)
    if choice == "warn":
        return Decision.WARN
    if isinstance(fault.cause, Pending):
        return Decision.SKIP if step.must_drop else Decision.WARN
    if choice == "raise":
        return Decision.RAISE
    if isinstance(fault.cause, BufferOverflow):
        return Decision.CLAMP
    if choice == "skip" and fault.is_from_precision:
        return Decision.SKIP
    if choice == "fallback" and fault.cure is not None:
        if step.repeatable:
            return Decision.REPEAT
        return Decision.DROP_AND_PROMOTE if step.must_drop else Decision.PROMOTE
    return step.without_cure


def wants_cure(fault: Fault, options: Options) -> bool:
    return _choice(fault, options) == "fallback"


def cures_overflows(options: Options) -> bool:
    return options.fallback is not None and options.fallback.on_overflow == "fallback"


def cures_drift(options: Options) -> bool:
    return options.drift is not None and options.drift.on_drift == "fallback"


def stops_updates(options: Options) -> bool:
    """Whether a step that is not finite is kept from the optimizer."""
    return options.fallback is not None and options.fallback.on_overflow != "warn"


def may_raise(options: Options) -> bool:
    return "raise" in (options.drift and options.drift.on_drift, options.fallback and options.fallback.on_overflow)
