"""The search for the least promotion that cures a step."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from precision_guard._model.layers import WHOLE_STEP, Layers, ancestors
from precision_guard._policy.policy import OWN, Policy, Wide

Fallback = Literal["auto", "bf16", "fp32"]
Scope = Literal["layer", "model"]
Rung = tuple[str, Wide]

# The share of the parameters up to which a module in fp32 costs less than the whole step in bf16 loses in digits.
SMALL_PART = 0.25
# A cure of up to this many modules is checked for one that it can do without. Each check is one more pass.
MAX_PRUNED = 4
# Candidates tried before the search goes straight to the whole step.
MAX_ROUNDS = 12


@dataclass(frozen=True)
class Judgement:
    cured: bool
    culprits: Iterable[str] = ()
    """The modules that are still at fault."""
    broken: bool = False
    """The candidate raised, by running out of memory, say."""


@dataclass(frozen=True)
class Ladder:
    layers: Layers
    fallback: Fallback
    scope: Scope
    bf16_is_wider: bool
    """Whether the run is in fp16, on a device that has bf16."""

    def rungs(self, module: str, range_fault: bool) -> list[Rung]:
        """Returns the promotions that may cure a module, in order of cost."""
        names = [name for name in (module, *ancestors(module)) if name and self.layers.is_callable(name)]
        names = names if self.scope == "layer" else []
        bf16 = self.bf16_is_wider and range_fault and self.fallback != "fp32"
        if bf16 and self.fallback == "bf16":
            return [(name, wide) for name in (*names, WHOLE_STEP) for wide in ("bf16", "fp32")]
        small = names[:1] + list(takewhile(lambda name: self.layers.share([name]) <= SMALL_PART, names[1:]))
        rungs: list[Rung] = [(name, "fp32") for name in (*names, WHOLE_STEP)]
        if bf16:
            rungs.insert(len(small), (WHOLE_STEP, "bf16"))
        if self.scope == "layer" and self.layers.has_weighted_children(module):
            rungs.insert(0, (module, OWN))
        return rungs

    def next_step(
        self, policy: Policy, modules: Iterable[str], range_fault: bool, tried: Container[tuple[str, str]] = ()
    ) -> Policy:
        """Returns each module's next rung. The whole step waits until no cheaper rung is left."""
        step: dict[str, Wide] = {}
        for module in modules:
            for name, wide in self.rungs(module, range_fault):
                if (name, wide) not in tried and not policy.covers(name, wide):
                    step.setdefault(name, wide)
                    break
        return Policy.promoting({name: wide for name, wide in step.items() if name or wide == OWN} or step)

    def climb(
        self, start: Policy, culprits: Iterable[str], judge: Callable[[Policy], Judgement], *, range_fault: bool
    ) -> Policy | None:
        """The least policy, from `start` up, that `judge` finds cured. All culprits move up together."""
        policy, modules = start, list(dict.fromkeys(culprits)) or [WHOLE_STEP]
        tried: set[tuple[str, str]] = set()
        for attempt in range(MAX_ROUNDS + 3):
            step = self.next_step(policy, modules if attempt < MAX_ROUNDS else [WHOLE_STEP], range_fault, tried)
            if not step:
                return None
            tried.update(step.promotions.items())
            candidate = (start if step.is_whole else policy) | step
            judgement = judge(candidate)
            if judgement.cured:
                return self._pruned(start, candidate, judge)
            if not judgement.broken and not step.is_whole:
                policy, modules = candidate, list(dict.fromkeys(judgement.culprits)) or modules
        return None

    @staticmethod
    def _pruned(start: Policy, cure: Policy, judge: Callable[[Policy], Judgement]) -> Policy:
        added = cure.simplified().beyond(start)
        for name in list(added) if len(added) <= MAX_PRUNED else ():
            rest = added.without([name])
            if rest and judge(start | rest).cured:
                added = rest
        return start | added
