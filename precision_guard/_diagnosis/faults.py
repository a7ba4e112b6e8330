"""Faults as data: a cause with its numbers, a site, and a cure."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from precision_guard._diagnosis.recorded import RecordedStep, Trial
from precision_guard._model.layers import Layers
from precision_guard._model.ranks import Ranks
from precision_guard._model.sites import Site
from precision_guard._policy.policy import ALL_FP32, Entry, Policy
from precision_guard._policy.search import Judgement, Ladder

Kind = Literal[
    "forward_overflow",
    "backward_overflow",
    "cast_error",
    "silent_error",
    "underflow",
    "lost_updates",
    "not_precision",
    "unknown",
]
OTHER_KINDS = ("not_precision", "unknown")
"""The kinds that are not put down to precision."""
Holder = Literal["weight", "buffer", "average", "master"]
"""An average is any tensor that is updated outside both the optimizers and its module's own code."""
Symptom = Literal["stuck", "dropped", "strayed", "garbled"]
"""The whole update is lost, or one of its operations is, or the tensor moves where an fp32 one would not, or other code
computes a cured weight anew in 16 bits."""
_PRECEDENCE = {"backward_overflow": 1, "silent_error": 2}
# A step whose gradient and loss are both off by these shares is at fault, whatever a cure costs.
_WRONG_GRADIENT, _WRONG_LOSS = 0.5, 0.25
# Rounding that moves the loss by less than this share of its first value is that of a task which has been learned.
# An exact fit in bf16 leaves about 3e-6.
_LEARNED = 1e-4


# The pieces from which a cause is put into words.


class Explanation(NamedTuple):
    title: str
    detail: str
    remedy: str = ""
    edit: str = ""
    """What to change at the line, where that is the user's."""
    why_uncured: str = "No promotion cures it: with the whole step in fp32 too, the fault stays or the step fails."
    """For a fault that has no cure, where one was wanted. It is empty where the remedy says why."""


def number(value: float) -> str:
    return "NaN" if math.isnan(value) else re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value:.3g}")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Writes a count, such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def listed(items: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%" if share >= 1e-4 else "under 0.01%"


def size(count: int) -> str:
    unit = max(0, min(3, int(math.log10(max(1, count))) // 3))
    return f"{count / 1000**unit:.3g} {('bytes', 'kB', 'MB', 'GB')[unit]}"


def place(layers: Layers, module: str | None) -> str:
    if not module:
        return "the step's own code"
    return f"{module} ({type(layers.modules[module]).__name__})" if module in layers.modules else module


def short_source(source: str) -> str:
    return source.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def call_at(site: Site) -> str:
    """Names a call, as in `linear() at model.py:29`."""
    operation = f"{site.op}()" if site.op else "The code"
    return f"{operation} at {short_source(site.source)}" if site.source else operation


def outside_torch(site: Site) -> str:
    where = f" at or just after {short_source(site.source)}" if site.source else ""
    return f"computes outside torch{where}"


# Faults as data: a cause with its numbers, a site, and a cure.


@dataclass(frozen=True)
class Cause:
    """Why a step went wrong."""

    def explain(self, fault: "Fault", where: str) -> Explanation | None:
        """`where` names the module. Without words of its own, a cause has them in `_reporting/explanations.py`."""
        return None


@dataclass(frozen=True)
class DriftCause(Cause):
    """A cause that leaves the step finite without an overflow. `on_drift` applies to these."""


@dataclass(frozen=True)
class Overflow(Cause):
    """An operation turned finite numbers into inf or NaN."""

    dtype: torch.dtype
    backward: bool
    is_cast: bool
    result: float
    """inf or NaN, or -inf where that is all there was."""
    value: float | None
    """What fp32 gives, if that is finite."""
    smallest_input: float
    largest_input: float
    possible_rows: tuple[tuple[int, ...], ...] = ()
    """The rows of the batch that the bad elements are in, for each way that the result may be laid out."""


@dataclass(frozen=True)
class LargeConstant(Cause):
    dtype: torch.dtype
    value: float | None


@dataclass(frozen=True)
class Refusal(Cause):
    """The step raises in 16 bits, where no value has overflowed, and not in fp32."""

    dtype: torch.dtype
    error: str


@dataclass(frozen=True)
class Unlocated(Cause):
    """The step is not finite, and no operation of torch made the value."""


@dataclass(frozen=True)
class BufferOverflow(Cause):
    name: str


@dataclass(frozen=True)
class BatchOverflow(Cause):
    """A part of the batch does not fit the type that it is cast to."""

    path: str
    dtype: torch.dtype
    largest: float


@dataclass(frozen=True)
class UpdateOverflow(Cause):
    optimizer: str


@dataclass(frozen=True)
class SmallEpsilon(Cause):
    optimizer: str
    eps: float


@dataclass(frozen=True)
class Difference:
    """How far a finite step is from its reference."""

    loss: float
    reference_loss: float
    error: float
    """Of the gradient, or of an output."""
    output: str | None = None
    """Names that output."""

    def is_grossly_wrong(self, first_loss: float = 0.0) -> bool:
        """Whether the gradient and the loss are both far off. An error that is tiny beside `first_loss` is not."""
        moved = abs(self.loss - self.reference_loss)
        least = max(_WRONG_LOSS * abs(self.reference_loss), _LEARNED * first_loss)
        return self.error > _WRONG_GRADIENT and moved > least

    def against(self, other: str) -> str:
        return f"{self.output or 'The gradient'} differs by {self.error:.0%} from the one that {other} gives."


@dataclass(frozen=True)
class RoundedValues:
    largest: float
    error: float
    has_offset: bool
    """Whether they share an offset that is far larger than their spread."""
    share_of_spread: float
    """The RMS error, over the RMS deviation from that offset."""


@dataclass(frozen=True)
class NoRoom(DriftCause):
    """The remainders of updates in fp32 did not fit in memory."""

    extra_bytes: int


@dataclass(frozen=True)
class Unreachable(DriftCause):
    """The policy asks for updates in fp32 that the guard cannot make."""

    optimizer: str
    tensors: int


@dataclass(frozen=True)
class ClippedWhileScaled(DriftCause):
    scale: float
    shrink: float


@dataclass(frozen=True)
class LostUpdates(DriftCause):
    name: str
    """Of the tensor that loses most."""
    dtype: torch.dtype
    holder: Holder
    symptom: Symptom
    size: float
    """If stuck, a step of an element. Otherwise the share of the tensor that is dropped, or of elements that move."""
    lost: float
    faulty_tensors: int
    updated_tensors: int
    lost_in_all: float
    by_optimizer: bool
    cast_by_precision: bool
    """Otherwise the model came in 16 bits."""


@dataclass(frozen=True)
class SaturatedGradients(DriftCause):
    name: str
    dtype: torch.dtype
    batches: int
    error: float
    """Of adding one more gradient, as a share of it."""


@dataclass(frozen=True)
class BadBatch(Cause):
    path: str
    count: int
    size: int
    is_nan: bool


@dataclass(frozen=True)
class BadWeight(Cause):
    name: str
    dtype: torch.dtype


@dataclass(frozen=True)
class UnrestoredNan(Cause):
    """Each step takes a NaN in from state that an earlier step has left, and that no rollback restored."""

    holders: tuple[str, ...]
    """Names the reachable objects that hold a NaN."""

    def explain(self, fault: "Fault", where: str) -> Explanation:
        detail = "It is in an object that the guard cannot inspect, such as one of a library."
        if self.holders:
            detail = f"It is in a {listed(self.holders)}."
        remedy = "Update that state only with finite values, or keep it in a buffer, which a dropped step restores."
        return Explanation("a NaN that an earlier step stored makes every step non-finite", detail, remedy)


@dataclass(frozen=True)
class OutOfDomain(Cause):
    operation: Overflow


@dataclass(frozen=True)
class Divergence(Cause):
    operation: Overflow
    loss_growth: float | None


@dataclass(frozen=True)
class NotReproduced(Cause):
    """The step was finite when it was run again."""


@dataclass(frozen=True)
class Pending(Cause):
    """The step cannot be run again, so the next ones are traced. It is reported once they have told more."""


@dataclass(frozen=True)
class Unknown(Cause):
    error: str | None = None
    """Why the diagnosis failed. Without it, the fault did not show again."""


@dataclass(frozen=True, kw_only=True)
class CureSearch:
    """Where to look for a fault's cure, and how to know one."""

    start: Policy
    """The policy under which the fault arose."""
    modules: Sequence[str]
    """Those that are to blame."""
    judge: Callable[[RecordedStep], Judgement]
    """Gets a pass of the step under a candidate."""
    scale: float
    """The loss scale at which the step must be right."""
    range_fault: bool
    """Whether more range would help, as bf16 gives over fp16."""
    switches: frozenset[str] = frozenset()
    """Those that each new promotion needs."""
    explain_failure: Callable[["Fault", RecordedStep], "Fault"] | None = None
    """Gets the fault and a pass in fp32, where not even that was a cure."""

    def _with_switches(self, policy: Policy) -> Policy:
        added = policy.beyond(self.start) if self.switches else ()
        return policy | Policy(dict.fromkeys(added, Entry(switches=self.switches)))

    def proposal(self, ladder: Ladder) -> Policy | None:
        """Returns the cheapest policy that may cure the fault: the next rung for each of the modules."""
        step = ladder.next_step(self.start, self.modules, self.range_fault)
        return self._with_switches(self.start | step) if step else None

    def run(self, fault: "Fault", ladder: Ladder, trial: Trial) -> "Fault":
        """Returns the fault with the least policy that cures a trial of the step, if one does."""
        in_fp32: list[RecordedStep] = []

        def judge(policy: Policy) -> Judgement:
            tried = trial(self._with_switches(policy), self.scale)
            in_fp32[:] = [tried] if policy.promotions.get("") == ALL_FP32.promotions[""] else []
            return self.judge(tried)

        fault = replace(fault, search=None)
        if (cure := ladder.climb(self.start, self.modules, judge, range_fault=self.range_fault)) is not None:
            return replace(fault, cure=self._with_switches(cure), is_cure_verified=True)
        if self.explain_failure is None:
            return fault
        return self.explain_failure(fault, in_fp32[0] if in_fp32 else trial(ALL_FP32, self.scale))


@dataclass(frozen=True)
class Fault:
    kind: Kind
    cause: Cause
    site: Site = field(default_factory=Site)
    cure: Policy | None = None
    """The whole policy under which the step is right."""
    is_cure_verified: bool = False
    """Whether the step was run under it."""
    search: CureSearch | None = None
    """How to find its `cure`, until that has been done."""
    failed_cure: Policy | None = None
    """One that was found, and under which the real step was still not sound."""
    least_change: float | None = None
    """Where the tape only stands in for the real step: the share by which the cure must change that, to be needed."""
    rank: int | None = None
    rows: tuple[int, ...] | None = None
    saved_step: str | None = None
    large_input: tuple[str, float] | None = None
    """The part of the batch that the value came from, and its largest magnitude."""
    only_in_loss: bool = False
    """Whether the loss is not finite in fp32 either, while the gradients there are."""
    fp32_error: str | None = None
    """What the step raised in fp32, where it could not be run so."""
    doubtful_state: str | None = None
    """A tensor that earlier steps computed in 16 bits, and that may be why the step fails in fp32 too."""
    needs_wider_weights: bool = False
    """Whether the step fails under every promotion, since the weights hold their gradients in 16 bits."""

    @property
    def is_from_precision(self) -> bool:
        return self.kind not in OTHER_KINDS


def brief(error: BaseException | None) -> str:
    return "it raised on another rank" if error is None else f"{type(error).__name__}: {str(error)[:200]}"


def shared(ranks: Ranks, mine: list[Fault]) -> list[Fault]:
    """The faults of all ranks, one for each site. Forward faults come first, since they cause the others."""
    distinct: dict[Site, Fault] = {}
    for rank, faults in enumerate(ranks.gather(mine)):
        for fault in faults:
            distinct.setdefault(fault.site, replace(fault, rank=rank) if ranks.size > 1 else fault)
    return sorted(distinct.values(), key=lambda fault: _PRECEDENCE.get(fault.kind, 0))
