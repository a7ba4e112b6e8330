"""What outlives a run: the policy, the incidents and the counters."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from precision_guard._model.lineage import Lineage
from precision_guard._policy import storage
from precision_guard._policy.policy import Author, Lease, Policy
from precision_guard._reporting.incidents import Incident

_COUNTERS = ("scaler_skips", "dropped_steps", "replayed_steps")


@dataclass
class Record:
    policy: Policy = field(default_factory=Policy)
    """Every cure that was ever needed."""
    in_training: Policy = field(default_factory=Policy)
    """Those that are in force there."""
    leases: dict[str, Lease] = field(default_factory=dict)
    """By module. One that has ended is kept, since the next is twice as long."""
    incidents: list[Incident] = field(default_factory=list)
    repeats: Counter[tuple[str | None, ...]] = field(default_factory=Counter)
    """How often each fault came up, also past the limit on `incidents`."""
    scaler_skips: int = 0
    dropped_steps: int = 0
    replayed_steps: int = 0
    written: dict[str, Policy] = field(default_factory=dict)
    """For each folder, what this guard last wrote to its `policy.json`."""
    buffers: dict[str, str] = field(default_factory=dict)
    """The exact values of the buffers that are updated in fp32."""
    rounds_stochastically: bool = False
    """Whether updates in fp32 have given their remainders up."""
    judged_weights: list[str] = field(default_factory=list)
    """The uncured 16-bit weights whose updates the latest look has judged. It still waits for the others."""
    loop: dict[str, Any] = field(default_factory=dict)
    """What a Trainer would keep, for `guard.loop`: the count of steps, and the state of a scaler that it made."""
    lineage: Lineage | None = None
    """Of the model that all this is about. It is `None` before the first run, and after a resume."""

    @property
    def incident_count(self) -> int:
        return sum(self.repeats.values())

    @property
    def skipped_steps(self) -> int:
        return self.scaler_skips + self.dropped_steps

    def to_stored(self) -> dict[str, Any]:
        stored = storage.to_stored(self.policy) | {name: getattr(self, name) for name in _COUNTERS}
        extras = {"loop": self.loop, "buffers": self.buffers, "leases": {n: list(x) for n, x in self.leases.items()}}
        if self.in_training != self.policy:
            stored["in_training"] = storage.spelled(self.in_training)
        if self.rounds_stochastically:
            stored["rounds_stochastically"] = True
        if self.judged_weights and self.policy.has_updates:
            stored["judged_weights"] = list(self.judged_weights)
        return stored | {name: dict(extra) for name, extra in extras.items() if extra}

    def reset(self, given_policy: Policy) -> None:
        """Forgets all that was found on another model."""
        vars(self).update(vars(Record(policy=given_policy, in_training=given_policy)))

    def resume(self, stored: dict[str, Any]) -> None:
        self.lineage = None
        policy = storage.from_stored(stored, "The checkpoint's policy")
        given = {name for name in self.policy.promotions if self.policy[name].origin is Author.USER}
        self.leases |= {name: Lease(*lease) for name, lease in stored.get("leases", {}).items() if name not in given}
        self.policy |= policy
        self.in_training |= storage.from_stored(stored.get("in_training", stored), "The checkpoint's policy")
        self.loop = dict(stored.get("loop", {}))
        self.buffers = dict(stored.get("buffers", {}))
        self.rounds_stochastically = bool(stored.get("rounds_stochastically"))
        self.judged_weights = list(stored.get("judged_weights", ()))
        for name in _COUNTERS:
            setattr(self, name, int(stored.get(name, 0)))
