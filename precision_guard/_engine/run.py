"""What the parts of the engine share during one fit, one evaluation or one `guard.loop`."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from precision_guard._cures.promotion import Promotions
from precision_guard._cures.updates.weights import WideUpdates
from precision_guard._engine.interface import TrainingLoop
from precision_guard._engine.session import Scaling, Session
from precision_guard._options import Options
from precision_guard._policy.matching import what_is_missing
from precision_guard._policy.policy import NO_CURES, Author, Policy, renewed
from precision_guard._policy.storage import spelled
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.schedule import Schedule
from precision_guard._probes.updates.tracker import UpdateTracker
from precision_guard._reporting.console import Console
from precision_guard._reporting.files import Files
from precision_guard._reporting.journal import Journal
from precision_guard._reporting.overview import Coverage
from precision_guard._reporting.record import Record
from precision_guard._rollback.snapshot import SavedTensor, Snapshot

# Promotions made this few steps before a run diverges only chased the divergence, and are taken back.
RECENT_STEPS = 50
if TYPE_CHECKING:
    from precision_guard._engine.passes import Monitor


# The batches that make one optimizer step. `update` takes their gradients from here to the weights.


@dataclass
class Window:
    first_state: Snapshot | None = None
    """Of the model before the first batch, where a later batch may drop the window."""
    batches: int = 0
    is_compared: bool = False
    """Whether its first batch is compared with fp32, ahead of the samples."""
    measured: Measurements | None = None
    loss: float | None = None
    """The sum over the batches that were kept. It is known only where every step is checked."""
    dropped: bool = False
    incurable: bool = False
    nonfinite: bool = False
    """The gradients are not finite, and are left to the scaler or to the user's hooks."""
    applied: bool = False
    """Whether an optimizer was let through. A scaler may still have skipped it."""
    eventful: bool = False

    def add(self, measured: Measurements | None) -> None:
        if measured is not None:
            self.measured = measured if self.measured is None else self.measured | measured

    def restore_buffers(self, buffers: Iterable[Tensor], exact_values: dict[Any, Tensor]) -> None:
        """Gives buffers, and the accumulators' `exact_values`, the values that they had before the first batch."""
        buffer_ids = set(map(id, buffers))
        for saved in self.first_state or ():
            has_values = isinstance(saved, SavedTensor) and saved.copy is not None and not saved.is_rebound()
            if saved.target is exact_values or (has_values and id(saved.target) in buffer_ids):
                saved.restore()


# The one owner of a run's policies: it changes the record, the model and `policy.json` together.
#
# `record.policy` has every cure that was ever needed. It is what ships, and so evaluation runs under it. Training runs
# under `record.in_training`, which lacks the cures of evaluation and those whose lease has ended.


class Term(enum.Enum):
    """Where and for how long a new cure is in force."""

    EVALUATION = enum.auto()
    LEASED = enum.auto()
    PERMANENT = enum.auto()


class PolicyOwner:
    def __init__(self, record: Record, promotions: Promotions, updates: WideUpdates, files: Files | None) -> None:
        self._record = record
        self._promotions = promotions
        self._updates = updates
        self._files = files
        self._recent: list[tuple[int, Policy, Policy]] = []
        self.trains = True
        self.found: set[str] = set()
        """The promotions that the faults of this run have called for."""

    @property
    def current(self) -> Policy:
        """The one that is in force."""
        return self._record.in_training if self.trains else self._record.policy

    def switch_to(self, *, training: bool) -> None:
        if training is not self.trains:
            self.trains = training
            self._promotions.apply(self.current)

    def check_names(self, console: Console) -> None:
        """Raises `ValueError` for an entry of the user's that names nothing. One of the guard's is dropped."""
        record = self._record
        for name, entry in record.policy.items():
            if missing := what_is_missing(name, entry, self._promotions.layers):
                if entry.origin is Author.USER:
                    raise ValueError(missing)
                console.once(f"missing {name}", f"a cure from an earlier run is dropped. {missing}")
                record.policy = record.policy.without([name])
                record.in_training = record.in_training.without([name])

    def drop_all(self, console: Console) -> None:
        """Drops the policy of a checkpoint or of an earlier run, in a run that is only monitored."""
        console.once(
            "unapplied",
            f"the policy of an earlier run is dropped, since it cannot be applied: {spelled(self._record.policy)}.",
        )
        self._record.policy = self._record.in_training = NO_CURES

    def apply(self) -> None:
        """Bring the model in line with the record."""
        self._set(self._record.policy, self._record.in_training)

    def _set(self, policy: Policy, in_training: Policy) -> None:
        record = self._record
        policy, in_training = (self._updates.reachable(self._promotions.to_store(p)) for p in (policy, in_training))
        changed = policy != record.policy
        record.policy = policy
        record.in_training = in_training
        self._promotions.apply(self.current)
        self._updates.apply(record.in_training, record.buffers)
        if self._files is not None and (changed or (policy and not self._files.policy_path)):
            self._files.write_policy(policy)

    def promote(self, cure: Policy, step: int, term: Term) -> Policy:
        """`cure` includes the policy in force. Returns what it adds to that."""
        record = self._record
        before = self.current
        cure = self._promotions.to_store(cure)
        self._recent = [*self._since(step), (step, record.policy, record.in_training)]
        added = (before | cure).beyond(before)
        self.found.update(name for name, wide in added.promotions.items() if before.promotions.get(name) != wide)
        if term is Term.LEASED:
            permanent = record.in_training.promotions.keys() - record.leases.keys()
            record.leases = renewed(record.leases, added.promotions.keys() - permanent, step)
        elif term is Term.PERMANENT:
            named = cure.beyond(before).promotions
            record.leases = {name: lease for name, lease in record.leases.items() if name not in named}
        self._set(record.policy | cure, record.in_training if term is Term.EVALUATION else record.in_training | cure)
        return cure.without(cure.keys() - added.keys()) or cure

    def add_for_evaluation(self, policy: Policy) -> None:
        self.found.update(policy.beyond(self._record.policy).promotions)
        self._set(self._record.policy | policy, self._record.in_training)

    def end_leases(self, step: int) -> bool:
        """Returns whether any has ended."""
        record = self._record
        ended = [n for n in record.in_training.promotions if n in record.leases and record.leases[n].ends <= step]
        if ended:
            self._set(record.policy, record.in_training.without_promotions(ended))
        return bool(ended)

    def take_back(self, step: int) -> bool:
        """Undo the recent promotions. Returns whether there were any."""
        recent = self._since(step)
        self._recent = []
        if recent:
            self._set(*recent[0][1:])
        return bool(recent)

    def _since(self, step: int) -> list[tuple[int, Policy, Policy]]:
        return [earlier for earlier in self._recent if step - earlier[0] < RECENT_STEPS]


# What the parts of the engine share during one fit, one evaluation or one `guard.loop`.


class Run:
    def __init__(self, loop: TrainingLoop, options: Options, record: Record, console: Console, folder: str) -> None:
        """Raises `ValueError` for a glob that matches nothing."""
        self.loop = loop
        self.options = options
        self.record = record
        self.console = console
        self.attempt = console.attempt
        self.session = session = Session(
            loop.module,
            loop.device,
            loop.precision,
            scaling=Scaling(loop.scaler, loop.own_scale),
            options=options.fallback,
            uncast_buffers=loop.uncast_buffers,
            stateful=loop.stateful,
            callbacks=loop.callbacks,
            shards=loop.shards,
            is_wrapped_compiled=loop.is_compiled,
            attempt=console.attempt,
        )
        self.files = Files(folder, console, record) if loop.ranks.rank == 0 else None
        self.journal = Journal(record, session.layers, console, self.files)
        self.wide = WideUpdates(session.layers, session.promotions.accumulators, loop.ranks, lambda: repr(loop.when))
        self.policy = PolicyOwner(record, session.promotions, self.wide, self.files)
        has_board = any(log.is_tensorboard for log in loop.logs)
        self.schedule = Schedule(
            options, session.layers, session.low_dtype, histograms=has_board, uses_16_bits=session.uses_16_bits
        )
        self.coverage = Coverage(console.left_out, session.uses_16_bits)
        if session.uses_16_bits and not options.compares:
            console.left_out["options"] = "rounding, which these options do not look for"
        self.window = Window()
        self.monitor: Monitor | None = None
        """That of the real pass that is under way. It may hold back the updates that a step makes itself."""
        self.tracker: UpdateTracker | None = None
        """Set while the updates of 16-bit tensors are followed."""
        self.all_in_fp32: set[str] = set()
        """The names of the steps whose latest tape showed no 16-bit value, in a run that has none by its settings."""
        self.doubtful_state: str | None = None
        """Names a stored tensor that was far from fp32's in a comparison since the latest cure."""
        self.is_short_of_memory = False
        """Whether a copy of the gradients has made a step run out."""
