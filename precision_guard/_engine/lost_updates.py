"""When the updates of 16-bit tensors are followed, and what is done about those that are lost.

A look begins after a sampled step. It follows all code, hooks too, until a step in which nothing is suspect: on a
healthy run, for one step. The weights that it has not judged by then are *awaited*. They may be frozen, train on other
steps, or lack evidence. Whenever one of them has a gradient, the optimizer's update alone is followed.

After a cure, all code is followed for a few more steps, to see that the cure runs and that nothing undoes it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_guard._cures.updates import accumulation
from precision_guard._diagnosis.faults import Fault, brief
from precision_guard._diagnosis.lost_updates import UpdateVerdict, judged_updates, saturated_gradients, saturated_shards
from precision_guard._engine.decision import Decision, Situation, cures_drift
from precision_guard._engine.response import Responder
from precision_guard._engine.run import Run
from precision_guard._model.layers import parameters_of, unwrapped
from precision_guard._model.optimizers import weights_of
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._numerics.ranges import subsample
from precision_guard._probes.updates.losses import Rates, Update, WrittenBy
from precision_guard._probes.updates.recording import FOLLOWED, AccumulationProbe
from precision_guard._probes.updates.tracker import Findings, UpdateTracker

# The most steps for which a look follows all code, and the most updates for which it then follows an awaited weight.
_LONGEST_LOOK = 8
# Steps between the times that several ranks compare what they have seen of awaited weights.
_SHARING_INTERVAL = 16
# In micro-batches. A bf16 total drops gradients of one size from the 256th on.
_FIRST_PROBE, _PROBE_INTERVAL = 128, 32
# Added one after another, fewer ranks' terms erred by under 4% in a simulation, and 512 in bf16 by up to 49%.
MANY_RANKS = {torch.bfloat16: 128, torch.float16: 1024}


class _Conclusion(NamedTuple):
    faults: list[tuple[Fault, list[WrittenBy]]]
    """Each with the suspects that it speaks for."""
    suspects: set[str]


class UpdateWatch:
    def __init__(self, run: Run, responder: Responder) -> None:
        self._run = run
        self._loop = run.loop
        self._responder = responder
        self._cures = cures_drift(run.options)
        self._step: int | None = None
        self._shards = shards = run.session.state.shards
        has_fp32_masters = shards.has_master_weights and not shards.get_16_bit_master_weights()
        self._may_lose = run.options.compares and not has_fp32_masters
        self.has_narrow_weights = self._may_lose
        """Whether the latest sample found any, or none has looked yet. Without them, there is nothing to follow."""
        self._has_judged = self._has_news = False
        self._tensors: dict[str, Tensor] = {}
        """All 16-bit ones during a look, and its weights after it."""
        self._look_start: int | None = None
        """The first step that it follows, while it follows all code."""
        self._cured_count = self._verified_at = 0
        self._updates: dict[WrittenBy, Update] = {}
        self._rates = Rates()
        self._seen: set[str] = set()
        """The weights that their optimizer has moved during the latest look."""
        self._suspects: set[str] = set()
        self._tries: Counter[str] = Counter()
        self._settled: set[str] = set()
        self._reported: set[WrittenBy] = set()
        """What is faulty and not cured. All ranks have the same."""
        self._awaited: dict[str, Tensor] = {}
        """All ranks have the same."""

    def begin_step(self, step: int, *, is_sampled: bool) -> None:
        run = self._run
        if is_sampled and self._may_lose and run.schedule.drift_due(step):
            self.has_narrow_weights = any(p.dtype in LOW_DTYPES for p in parameters_of(self._loop.module))
        if not self.has_narrow_weights or step == self._step:
            return
        is_first = self._step is None
        self._step = step
        if len(run.wide.weights) > self._cured_count:
            self._verified_at = step + _LONGEST_LOOK
        self._cured_count = len(run.wide.weights)
        if self._look_start is None and self._may_look and self._is_due(step):
            self._begin_look(step + 1)
        elif is_first:  # The run was resumed.
            self._tensors = self._narrow_tensors()
            self._seen = set(run.record.judged_weights)
            self._await_the_rest()

    @property
    def _may_look(self) -> bool:
        return self._cures or not self._reported

    def _is_due(self, step: int) -> bool:
        # Once a run has the cure, a resumed one must look exactly when one that never stopped would.
        return self._run.schedule.updates_due(step) or (
            self._run.schedule.drift_due(step) and not self._run.wide.weights
        )

    def _begin_look(self, start: int) -> None:
        self._look_start = start
        self._tensors = self._narrow_tensors()
        self._keep_updates_of(self._suspects & self._seen)  # A weight that seldom trains may need several looks.
        self._seen.clear()
        self._tries.clear()
        self._rates.read(self._loop.optimizers)
        if not self._has_judged:
            self._run.console.left_out["updates"] = "the updates of 16-bit weights, so far"

    def _narrow_tensors(self) -> dict[str, Tensor]:
        if self._shards.has_master_weights:
            return self._shards.get_16_bit_master_weights()
        module = self._loop.module
        found = {unwrapped(name): t for name, t in (*module.named_parameters(), *module.named_buffers())}
        distinct: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in (found | self._loop.other_weights()).items():
            if tensor.dtype in LOW_DTYPES:
                distinct.setdefault(id(tensor), (name, tensor))
        return dict(distinct.values())

    def _keep_updates_of(self, names: set[str]) -> None:
        self._updates = {key: update for key, update in self._updates.items() if key.name in names}

    def _await_the_rest(self) -> None:
        self._tensors = {name: tensor for name, tensor in self._tensors.items() if isinstance(tensor, nn.Parameter)}
        uncured = {name: weight for name, weight in self._tensors.items() if weight not in self._run.wide.weights}
        done = (self._seen - self._suspects) | {key.name for key in self._reported if key.by_optimizer}
        self._awaited = {name: weight for name, weight in uncured.items() if name not in done and self._may_look}
        self._run.record.judged_weights = sorted(uncured.keys() & done)

    # Following

    def tracking(self, ends_window: Callable[[], bool]) -> AbstractContextManager[None] | None:
        """Returns a context for all code that may change a weight. On most steps there is none."""
        if self._is_looking():
            return self._following_all(self._tensors, ends_window)
        if self._is_verifying():
            cured = {name: tensor for name, tensor in self._tensors.items() if tensor in self._run.wide.weights}
            return self._following_all(cured | self._awaited, ends_window)
        return None

    def _is_looking(self) -> bool:
        return self._look_start is not None and self._look_start <= self._loop.log_step

    def _is_verifying(self) -> bool:
        return self._loop.log_step < self._verified_at

    @contextmanager
    def _following_all(self, tensors: Mapping[str, Tensor], ends_window: Callable[[], bool]) -> Iterator[None]:
        step, is_looking = self._loop.log_step, self._is_looking()
        with self._following(tensors):
            yield
        if ends_window():
            self._judge(step, is_looking=is_looking)

    def following_update(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Returns a context for an optimizer's update, once the gradients are there."""
        due = {n: w for n, w in self._awaited.items() if w.grad is not None and self._tries[n] < _LONGEST_LOOK}
        if due and self._run.tracker is None:
            held = set(weights_of(optimizer))
            if due := {name: weight for name, weight in due.items() if weight in held}:
                self._tries.update(due.keys())
                return self._following(due)
        return nullcontext()

    @contextmanager
    def _following(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        run = self._run
        tracker = None
        found = Findings()
        with run.console.attempt:
            self._rates.begin(self._loop.log_step, self._loop.optimizers)
            cured = set(map(id, run.session.promotions.accumulators.find_tensors().values()))
            wanted = {name: t for name, t in tensors.items() if name not in self._settled and id(t) not in cured}
            run.tracker = tracker = UpdateTracker(wanted, run.session.layers, run.wide) if wanted else None
        try:
            with tracker or nullcontext():
                yield
        finally:
            run.tracker = None
        with run.console.attempt:
            found = tracker.findings(self._rates.growth) if tracker else found
        self._settled |= found.settled
        self._seen |= found.moved | self._settled
        self._has_news = True
        for optimizer, error in found.unjudged.items():
            run.console.cannot_judge_updates(type(optimizer).__name__, brief(error))
        for key, update in found.updates.items():
            if key not in self._reported:
                self._updates[key] = self._updates.get(key, Update()) + update

    def note_update(self, optimizer: Optimizer) -> None:
        """Call after an optimizer has stepped."""
        if self._look_start is not None or self._run.tracker is not None:
            with self._run.console.attempt:
                self._rates.read([optimizer])
                if self._run.tracker is not None:
                    self._run.tracker.note_step(optimizer)

    # Judging

    def end_window(self) -> None:
        """Judge the awaited weights, unless a look is under way."""
        if self._awaited and self._step is not None and self._look_start is None:
            is_alone = self._loop.ranks.size == 1
            is_due = self._has_news if is_alone else self._step % _SHARING_INTERVAL == 0
            if is_due:
                self._judge(self._step, is_looking=False)

    def _judge(self, step: int, *, is_looking: bool) -> None:
        updates = self._of_all_ranks()
        self._has_news = False
        self._give_up_bypassed(updates)
        conclusion = _Conclusion([], set())
        with self._run.console.attempt:
            conclusion = self._conclusion(updates, step)
        faults, self._suspects = self._loop.ranks.gather(conclusion)[0]
        if is_looking:
            if self._suspects and not faults and step + 1 < (self._look_start or 0) + _LONGEST_LOOK:
                return
            self._look_start = None
            self._has_judged = True
            self._run.coverage.note_check("updates", self._loop.log_step)
            if not self._shards.has_master_weights or updates:  # An engine's fused kernel cannot be followed.
                self._run.console.left_out.pop("updates", None)
        for fault, keys in faults:
            if self._responder.respond(fault, Situation()) is not Decision.PROMOTE:
                self._reported.update(keys)
            self._suspects.difference_update(key.name for key in keys)
        if faults or self._run.wide.weights:  # A resumed run must judge as one that never stopped.
            self._keep_updates_of(self._suspects)
        if self._look_start is None:
            self._await_the_rest()

    def _of_all_ranks(self) -> dict[WrittenBy, Update]:
        total: dict[WrittenBy, Update] = {}
        for updates, seen in self._loop.ranks.gather((self._updates, self._seen)):
            self._seen |= seen
            for key, update in updates.items():
                if key.name in self._tensors:
                    total[key] = total[key].with_rank(update) if key in total else update
        return total

    def _give_up_bypassed(self, updates: Mapping[WrittenBy, Update]) -> None:
        """Take the weights out of the policy that an optimizer updates past the cure, as a saved `step` does."""
        wide = self._run.wide
        bypassed = {self._tensors[key.name] for key, update in updates.items() if update.is_past_the_cure}
        for optimizer in self._loop.optimizers if bypassed else ():
            if weights := [weight for weight in weights_of(optimizer) if weight in bypassed and weight in wide.weights]:
                wide.give_up(optimizer, weights)

    def _conclusion(self, updates: Mapping[WrittenBy, Update], step: int) -> _Conclusion:
        run = self._run
        cured = {name for name, tensor in self._tensors.items() if tensor in run.wide.weights}
        verdict = UpdateVerdict(
            updates=judged_updates(updates, cured),
            weights=self._tensors,
            layers=run.session.layers,
            optimizers=self._loop.optimizers,
            wide=run.wide,
            cast_by_precision=run.session.casts,
            step=step,
            are_master_weights=self._shards.has_master_weights,
            is_known_to_need_cure=self._cures and run.policy.current.has_updates,
        )
        faults = [(fault, verdict.spoken_for(fault)) for fault in verdict.faults(verdict.confirmed)]
        return _Conclusion(faults, set(verdict.suspects))


# Long accumulation windows, whose 16-bit totals stop taking new gradients in.


class AccumulationWatch:
    def __init__(self, run: Run, responder: Responder) -> None:
        self._loop = run.loop
        self._layers = run.session.layers
        self._state = run.session.state
        self._wide = run.wide
        self._console = run.console
        self._responder = responder
        self._probes = run.options.compares
        self.batches = 0
        """Those since the last update. Beyond `PLAIN_BATCHES`, each must run inside `watching`."""

    def check_reduction(self) -> None:
        """Warns of a 16-bit sum over so many ranks that it can lose their terms. No tape holds that sum."""
        shards, ranks = self._state.shards, self._loop.ranks.size
        with self._console.attempt:
            for dtype in shards.reduction_dtypes() & MANY_RANKS.keys():
                if ranks >= MANY_RANKS[dtype]:
                    self._console.reduces_in_16_bits(dtype, ranks, shards.reduction_setting)

    def _uncured(self) -> dict[str, Tensor]:
        narrow = ((name, p) for name, p in self._loop.module.named_parameters() if p.dtype in LOW_DTYPES)
        return {unwrapped(name): p for name, p in narrow if p.requires_grad and p not in self._wide.weights}

    @contextmanager
    def watching(self) -> Iterator[None]:
        is_due = self._probes and self.batches >= _FIRST_PROBE and self.batches % _PROBE_INTERVAL == 0
        weights = self._uncured() if is_due else {}
        probe = AccumulationProbe(weights, self._console.attempt)
        totals = self._engines_totals() if is_due else None
        with ExitStack() as stack:
            stack.enter_context(probe.watching())
            if cured := self._wide.weights:
                seed = f"{self._loop.when} {self.batches}"
                stack.enter_context(accumulation.accumulating(cured, seed, is_stochastic=self._wide.is_stochastic))
            yield
        if totals is not None and self._loop.ranks.any(bool(totals)):
            self._judge_engine(totals)
        elif weights:
            self._judge(probe, weights)

    def _engines_totals(self) -> dict[int, Tensor]:
        """Returns a few elements of each 16-bit total that a sharding engine holds."""
        totals = enumerate(self._state.shards.gradients())
        return {index: subsample(total, FOLLOWED).clone() for index, total in totals if total.dtype in LOW_DTYPES}

    def _judge_engine(self, before: dict[int, Tensor]) -> None:
        fault = None
        with self._console.attempt:
            fault = saturated_shards(before, self._engines_totals(), self.batches, self._state.shards.fp32_setting)
        self._respond(fault)

    def _judge(self, probe: AccumulationProbe, weights: dict[str, Tensor]) -> None:
        loop, fault = self._loop, None
        with self._console.attempt:
            if worst := probe.worst():
                fault = saturated_gradients(*worst, self.batches, weights, self._layers, loop.optimizers, self._wide)
        self._respond(fault)

    def _respond(self, fault: Fault | None) -> None:
        if fault := next(filter(None, self._loop.ranks.gather(fault)), None):
            self._probes = self._responder.respond(fault, Situation()) is Decision.PROMOTE
