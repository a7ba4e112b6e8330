"""The cheapest policy that keeps the error within a budget.

Modules are ranked by the error that they cause for their cost, on the tapes of a few batches. Real passes on the
first half of the batches then find how far down that list a policy must go, and the second half verifies it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from precision_guard._diagnosis.blame import halves, rounding_operations
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._diagnosis.reference import Reference, arithmetic
from precision_guard._diagnosis.rounding import after_choices
from precision_guard._diagnosis.tracer import trace
from precision_guard._model.arithmetic import is_lowered
from precision_guard._model.layers import WHOLE_STEP
from precision_guard._policy.policy import ALL_FP32, NO_TF32, OWN, Entry, Policy, Wide
from precision_guard._policy.search import Judgement, Ladder
from precision_guard._tape.tape import Operation, View
from precision_guard._tools.audit.subject import Subject, Totals

# The modules that are named at most, and the share of the squared error from which one is.
_NAMED, _NOTABLE = 3, 0.05
# Further replays, to halve the groups that stand out.
_HALVINGS = 12
# Lines of one module that are tried for which is the worst.
_LINES = 4
# The search aims at this share of the budget, since other batches have other errors.
_MARGIN = 0.9
# Modules that a policy is tried without, the costliest first.
_PRUNED = 8


# Where a step's error comes from, by experiments on its tape.
#
# The errors of different modules are independent, so their squares add up. A module's part is the squared error of a
# replay in which only its own operations round.


@dataclass(frozen=True)
class ErrorSource:
    """
    Attributes:
        module: Its name, or `""` for the step's own code.
        source: `file:line` of its line that causes most.
        share: Of the squared error, which goes when the module's own operations run in fp32.
    """

    module: str
    source: str | None
    share: float


@dataclass(frozen=True)
class Attribution:
    parts: dict[str, float]
    """Each module's squared error. Those that were measured together share theirs evenly."""
    costs: dict[str, float]
    """Each module's share of the arithmetic, without its children."""
    sources: tuple[ErrorSource, ...] = ()
    overflowing: tuple[str, ...] = ()
    """The modules in which a value overflows, though the result is finite."""

    def with_parts_of(self, other: "Attribution") -> "Attribution":
        """Adds the parts of another batch."""
        return replace(self, parts={name: part + other.parts.get(name, 0.0) for name, part in self.parts.items()})


def _module(operation: Operation) -> str:
    return operation.site.module or WHOLE_STEP


def _costs(step: RecordedStep) -> dict[str, float]:
    costs: dict[str, float] = defaultdict(float)
    for operation in step.tape.operations:
        sizes = [math.prod(value.size) for value in operation.results if isinstance(value, View)]
        costs[_module(operation)] += 2 * arithmetic(operation) if operation.kernel.is_product else sum(sizes)
    return {module: cost / (sum(costs.values()) or 1) for module, cost in costs.items()}


def _reference(step: RecordedStep) -> Reference:
    """Returns the reference of the gradient, or of the worst output of a model that is served."""
    reference = Reference.of(step)
    deviations = {} if step.trained else step.deviations(step.real, reference.true)
    finite = {label: found for label, found in deviations.items() if found.size and math.isfinite(found.share)}
    floats = {label: found for label, found in finite.items() if label not in after_choices(step.tape)} or finite
    worst = max(floats, key=lambda label: floats[label].share, default=None)
    return reference if worst is None else reference.of_output(worst, floats[worst].size)


def attribute(step: RecordedStep, groups: int, tick: Callable[[], object]) -> Attribution:
    """Measures each module's part, in at most that many `groups` at first.

    Those of one role in all blocks go together.
    """
    reference = _reference(step)
    operations = rounding_operations(step)

    def squared_error(widens: Callable[[Operation], bool]) -> float:
        tick()
        return reference.error(widens) ** 2

    def part_of(group: tuple[str, ...]) -> float:
        return squared_error(lambda operation: _module(operation) not in group)

    whole = reference.distance(step.real) ** 2
    if not 0 < whole < math.inf:
        return Attribution({}, _costs(step))
    modules = sorted(dict.fromkeys(map(_module, operations)), key=lambda name: re.sub(r"\d+", "", name))
    size = math.ceil(len(modules) / groups) or 1
    parts = {
        group: part_of(group)
        for start in range(0, len(modules), size)
        if (group := tuple(modules[start : start + size]))
    }
    for _ in range(_HALVINGS):
        notable = [group for group in parts if len(group) > 1 and parts[group] > 2 * _NOTABLE * whole]
        if not notable:
            break
        group = max(notable, key=parts.__getitem__)
        del parts[group]
        parts |= {half: part_of(half) for half in halves(group)}

    def source(module: str) -> ErrorSource:
        share = 1 - squared_error(lambda operation: _module(operation) == module) / whole
        lines = list(dict.fromkeys(o.site.line for o in operations if _module(o) == module))[:_LINES]
        if len(lines) > 1 and share >= _NOTABLE:
            lines = [max(lines, key=lambda line: squared_error(lambda operation: operation.site.line != line))]
        return ErrorSource(module, lines[0].source, share)

    alone = sorted((group for group in parts if len(group) == 1), key=lambda group: -parts[group])[:_NAMED]
    found = [source(group[0]) for group in alone if parts[group] >= _NOTABLE * whole]
    named = sorted((one for one in found if one.share >= _NOTABLE), key=lambda one: -one.share)
    origins = trace(step).origins if step.low_dtype is torch.float16 else []
    overflowing = dict.fromkeys(origin.site.module or WHOLE_STEP for origin in origins if not origin.is_mask)
    each = {module: part / len(group) for group, part in parts.items() for module in group}
    return Attribution(each, _costs(step), tuple(named), tuple(overflowing))


# The cheapest policy that keeps the error within a budget.


@dataclass(frozen=True)
class TradePoint:
    """
    Attributes:
        modules: How many the policy names.
        fp32_share: Of the arithmetic.
        error: Of the gradient or of the outputs, on the batches of the search.
    """

    modules: int
    fp32_share: float
    error: float


def cost_of(policy: Policy, costs: Mapping[str, float]) -> float:
    return sum(cost for module, cost in costs.items() if policy.covers(module, OWN))


class Search:
    def __init__(self, subject: Subject, reference: list[Totals], attribution: Attribution, start: Policy) -> None:
        """`reference` is for the two halves of the batches. Each policy includes `start`."""
        self._subject = subject
        self._reference = reference
        self._costs = attribution.costs
        self._start = start
        parts = {name: part for name, part in attribution.parts.items() if not start.covers(name, OWN)}
        self._ranked = sorted(parts, key=lambda name: -parts[name] / (self._costs[name] or 1e-12))
        self._overflowing = attribution.overflowing
        self._tried: list[tuple[Policy, float]] = []

    def _policy(self, modules: Sequence[str]) -> Policy:
        layers = self._subject.session.layers
        widths: dict[str, Wide] = {name: OWN if layers.has_weighted_children(name) else "fp32" for name in modules}
        switches = frozenset({NO_TF32} if is_lowered() else ())  # TF32 would round as much as fp16 does.
        return (
            self._start | Policy({name: Entry(wide, switches=switches) for name, wide in widths.items()})
        ).simplified()

    def _error(self, policy: Policy, half: int = 0) -> float:
        totals = self._subject.totals(policy, half)
        error = math.inf if totals is None else self._subject.error(totals, self._reference[half])
        if half == 0:
            self._tried.append((policy, error))
        return error

    def _shortest(self, aim: float) -> int | None:
        """How many of the ranked modules it takes."""
        low, high = 0, len(self._ranked)
        if not self._error(self._policy(self._ranked)) <= aim:
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._error(self._policy(self._ranked[:middle])) <= aim else (middle, high)
        return high

    def _pruned(self, modules: list[str], aim: float) -> list[str]:
        for name in sorted(modules, key=lambda name: -self._costs[name])[:_PRUNED]:
            rest = [other for other in modules if other != name]
            if rest and self._error(self._policy(rest)) <= aim:
                modules = rest
        return modules

    def _candidates(self, budget: float) -> Iterator[Policy]:
        """Yields policies in order of cost."""
        if (count := self._shortest(_MARGIN * budget)) is not None:
            yield self._policy(self._pruned(self._ranked[:count], _MARGIN * budget))
            more = 1
            while count < len(self._ranked):
                yield self._policy(self._ranked[:count])
                count = count + more
                more = 2 * more
        # A tape cannot tell what a clamp would have let through, or how far a promoted result must stay wide.
        ladder = Ladder(self._subject.session.layers, "fp32", "layer", False)
        culprits = self._overflowing or self._ranked[:1]
        climbed = ladder.climb(self._start, culprits, lambda p: Judgement(self._error(p) <= budget), range_fault=False)
        if climbed is not None:
            yield climbed
            yield (self._start | ALL_FP32).simplified()

    def run(self, budget: float) -> Policy | None:
        self._error(self._start)
        return next((policy for policy in self._candidates(budget) if self._error(policy, half=1) <= budget), None)

    def trade(self, chosen: Policy | None) -> tuple[TradePoint, ...]:
        """The policies that were tried up to the chosen one, where none that is cheaper has less error."""
        if chosen is not None and all(policy != chosen for policy, _ in self._tried):
            self._error(chosen)
        limit = math.inf if chosen is None else cost_of(chosen, self._costs)
        points = (TradePoint(len(policy), cost_of(policy, self._costs), error) for policy, error in self._tried)
        found: list[TradePoint] = []
        for point in sorted(points, key=lambda point: (point.fp32_share, point.error)):
            if point.fp32_share <= limit and point.error < (found[-1].error if found else math.inf):
                found.append(point)
        return tuple(found)
