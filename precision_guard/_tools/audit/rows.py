"""Measuring one precision, and finding the policy that cures it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch.optim import Optimizer

from precision_guard._cures.updates.names import named_in
from precision_guard._cures.updates.weights import WideUpdates
from precision_guard._diagnosis import overflow
from precision_guard._diagnosis.detectors import first_confirmed
from precision_guard._diagnosis.faults import Fault, LostUpdates, number, percent
from precision_guard._diagnosis.lost_updates import UpdateVerdict, judged_updates
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._diagnosis.reference import LARGE_ERROR
from precision_guard._diagnosis.weights import UpdateBackup, has_fp16_weights
from precision_guard._engine.interface import Step
from precision_guard._model.ranks import ALONE
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._policy.matching import for_inference
from precision_guard._policy.policy import NO_CURES, Policy
from precision_guard._policy.storage import spelled
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.updates.losses import Update
from precision_guard._probes.updates.tracker import UpdateTracker
from precision_guard._reporting.console import SCALER_REFUSES
from precision_guard._reporting.curves import least_headroom
from precision_guard._reporting.explanations import explain
from precision_guard._tape.recording import UnseenWrite
from precision_guard._tools.audit.budget import Attribution, Search, TradePoint, attribute, cost_of
from precision_guard._tools.audit.report import AuditRow
from precision_guard._tools.audit.subject import Subject, Totals, WideDraws
from precision_guard._torch_internals import unscales_itself

# Times that a cure may uncover a further fault.
_ROUNDS = 4
# The error of its outputs above which a model does not serve. Healthy ones stay under 0.03 in bf16.
LARGE_OUTPUT_ERROR = 0.05
# The groups in which modules are measured, at a replay each: to name a few, and to rank them all.
_FEW_GROUPS, _MANY_GROUPS = 12, 128
_RANKED_BATCHES = 2


# One update of the module's own optimizer: what it loses, and whether it destroys fp16 weights.


@dataclass
class UpdateFigures:
    lost: float | None = None
    fault: Fault | None = None
    is_finite: bool = True
    lost_when_cured: float | None = None


def _as_if_cured(update: Update) -> Update:
    return replace(update, applied=update.intended, dropped=0.0, strayed=0.0)


def measure_update(subject: Subject, totals: Totals, given: Policy) -> UpdateFigures:
    """Steps the optimizer, so the model's copy cannot be used again."""
    if (optimizer := subject.optimizer) is None:
        return UpdateFigures()
    if not (weights := {name: p for name, p in subject.module.named_parameters() if p.dtype in LOW_DTYPES}):
        return UpdateFigures(0.0, lost_when_cured=0.0)
    for parameter, total in zip(subject.trained, totals.gradient, strict=True):
        parameter.grad = (total / len(totals.losses)).to(parameter) if total.any() else None
    wide = WideUpdates(subject.session.layers, subject.session.promotions.accumulators, ALONE, seed=str)
    backup = UpdateBackup(optimizer) if has_fp16_weights(optimizer) else None
    if backup is not None and given.has_updates:  # Without its cure, the first update may destroy the weights.
        wide.attach([optimizer])
        wide.apply(given, {})
    try:
        optimizer.step()  # The first step sets the optimizer's state up, and the second is measured.
        if backup is not None and backup.damage(subject.device):
            return _damaged_update(subject, optimizer, backup, wide)
        with UpdateTracker(weights, subject.session.layers, wide) as tracker:
            optimizer.step()
    except Exception:  # It may need a closure, or sparse gradients.
        return UpdateFigures()
    tracker.note_step(optimizer)
    if (found := tracker.findings()).unjudged:
        return UpdateFigures()
    named = {tensor for _, tensor, _ in named_in(given, subject.session.layers)}
    updates = {
        name: _as_if_cured(u) if weights[name] in named else u for name, u in judged_updates(found.updates).items()
    }
    verdict = UpdateVerdict(
        updates=updates,
        weights=weights,
        layers=subject.session.layers,
        optimizers=[optimizer],
        wide=wide,
        cast_by_precision=subject.session.casts,
    )
    fault = next(iter(verdict.faults(verdict.suspects)), None)
    lost = sum(updates.values(), Update()).lost
    if fault is None or fault.cure is None:
        return UpdateFigures(lost, fault, lost_when_cured=lost)
    cured = (_as_if_cured(u) if name in verdict.cured else u for name, u in updates.items())
    return UpdateFigures(lost, fault, lost_when_cured=sum(cured, Update()).lost)


def _damaged_update(subject: Subject, optimizer: Optimizer, backup: UpdateBackup, wide: WideUpdates) -> UpdateFigures:
    fault = backup.fault(subject.session.layers, wide)
    backup.restore()
    wide.attach([optimizer])
    wide.apply(fault.cure or NO_CURES, {})
    optimizer.step()
    if backup.damage(subject.device):
        return UpdateFigures(None, replace(fault, cure=None), is_finite=False)
    return UpdateFigures(None, fault, is_finite=False, lost_when_cured=0.0)


# Measuring one precision, and finding the policy that cures it.


@dataclass
class _Survey:
    """The results of all batches under one policy. Without totals, some batch was not finite."""

    policy: Policy
    totals: Totals | None
    measured: Measurements
    fault: Fault | None


def _survey(subject: Subject, policy: Policy) -> _Survey:
    totals = Totals()
    fault = None
    session = subject.session
    measurements: list[Measurements] = []

    def sampled(step: Step, scale: float) -> RecordedStep:
        subject.tick()
        tried, measured = session.sampled_trial(step, scale, WideDraws)
        latest[:] = [measured]
        return tried

    subject.reset_scale()
    session.promotions.apply(policy)
    for step in subject.steps:
        latest: list[Measurements] = []
        trial = partial(subject.trial, step)
        tried = subject.at_fitting_scale(partial(sampled, step))
        measurements += latest
        if tried.error is not None:
            fault = overflow.diagnose_early_end(trial, policy) if subject.dtype in LOW_DTYPES else None
            if fault is None:
                raise tried.error
        elif not tried.health.ok:
            fault = overflow.diagnose(trial(policy, 1.0), trial)
        elif session.uses_16_bits and fault is None:
            fault = first_confirmed(tried, latest[0])
        if fault is not None and fault.search is not None:
            fault = fault.search.run(fault, session.ladder, trial)
        if not tried.health.ok:
            return _Survey(policy, None, reduce(or_, measurements), fault)
        subject.add(totals, tried)
    return _Survey(policy, totals, reduce(or_, measurements), fault)


def _with_cures(subject: Subject, survey: _Survey) -> _Survey:
    for _ in range(_ROUNDS):
        if survey.fault is None or survey.fault.cure is None:
            break
        survey = _survey(subject, survey.fault.cure)
    return survey


def _attribution(subject: Subject, step: Step, policy: Policy, groups: int) -> Attribution | None:
    """`None` where the step's tape cannot be replayed."""
    recorded = subject.run(step, policy)
    with suppress(UnseenWrite):
        recorded.check_tape()
        return attribute(recorded, groups, subject.tick) if recorded.gap is None else None
    return None


def _ranking(subject: Subject, policy: Policy) -> Attribution | None:
    """Ranks the modules for a budget. One batch alone may put its whole error into a few of them by chance."""
    found = (_attribution(subject, step, policy, _MANY_GROUPS) for step in subject.halves[0][:_RANKED_BATCHES])
    attributions = [attribution for attribution in found if attribution is not None]
    return reduce(Attribution.with_parts_of, attributions) if attributions else None


def _problem(fault: Fault, subject: Subject) -> str:
    title, detail, *_ = explain(fault, subject.session.layers)
    if isinstance(fault.cause, LostUpdates) and fault.cause.symptom == "stuck":
        detail = f"{fault.cause.lost_in_all:.0%} of all updates are lost."
    return f"{title}. {detail}"


def _figures(subject: Subject, survey: _Survey, reference: Totals, prefix: str = "") -> dict[str, Any]:
    """Returns the figures that a row has twice: as the model is, and with the prefix under its policy."""
    totals, session = survey.totals, subject.session
    found = {"output_error" if subject.serves else "gradient_error": totals.error(reference) if totals else math.nan}
    if subject.is_absolute:
        found["absolute_error"] = totals.absolute_error(reference) if totals else math.nan
    if not subject.serves:
        found["loss_error"] = totals.loss_error(reference) if totals else math.nan
    if totals is not None:
        found["step_time"] = subject.step_time(survey.policy)
    if totals is not None and subject.dtype in LOW_DTYPES and survey.measured.activations:
        found["min_headroom"] = least_headroom(survey.measured, subject.dtype, session.layers.modules, survey.policy)
    return {prefix + name: value for name, value in found.items()}


def measure(subject: Subject, halves: list[Totals], given: Policy, budget: float | None) -> AuditRow:
    """`halves` are the reference's, and `given` is the policy that the model is audited under."""
    holds = {p.dtype for p in subject.trained} if subject.precision == "16-mixed" else set()
    if torch.float16 in holds and not unscales_itself(subject.optimizer):
        return AuditRow(finite=False, problem=SCALER_REFUSES)
    reference = halves[0] + halves[1]
    limit = budget or (LARGE_OUTPUT_ERROR if subject.serves else LARGE_ERROR)
    shown = number if subject.is_absolute else percent

    def is_within(survey: _Survey) -> bool:
        return survey.totals is not None and subject.error(survey.totals, reference) <= limit

    first = _survey(subject, for_inference(given, subject.session.layers))
    last = _with_cures(subject, first)
    start = first if first.totals is not None else last
    # With a budget, the search also competes with the cure of a fault, which aims at no particular error.
    searches = start.totals is not None and bool(subject.halves[1]) and not is_within(start if budget else last)
    attribution: Attribution | None = None
    trade: tuple[TradePoint, ...] = ()
    if start.totals is not None and subject.session.uses_16_bits:
        few = partial(_attribution, subject, subject.steps[0], start.policy, _FEW_GROUPS)
        attribution = _ranking(subject, start.policy) if searches and budget else few()
    if searches and attribution is not None:
        search = Search(subject, halves, attribution, start.policy)
        chosen = search.run(limit)
        trade = search.trade(chosen)
        last = last if chosen is None else _with_cures(subject, _survey(subject, chosen))
    figures = _figures(subject, first, reference)
    is_cured = last.policy != first.policy and last.totals is not None
    cured = _figures(subject, last if is_cured else first, reference, "cured_")
    update = measure_update(subject, last.totals, given) if last.totals else UpdateFigures()
    found = [fault for fault in (first.fault, update.fault) if fault is not None]
    problems = [_problem(fault, subject) for fault in found]
    if first.fault is None and first.totals is not None and not is_within(first):
        what = "An output" if subject.serves else "The gradient"
        over = "over the budget" if budget else "a large error"
        problems.append(f"{what} is off by {shown(subject.error(first.totals, reference))}, which is {over}.")
    if last.totals is not None and not is_within(last):
        problems.append(f"No policy was found that brings the error down to {shown(limit)}.")
        problems += ["None can undo the cast of the weights and of the batch."] if subject.session.casts else []
    sources = () if attribution is None else attribution.sources
    worst = [*(fault.site.module for fault in found), *(source.module for source in sources)]
    row = AuditRow(
        finite=first.totals is not None and update.is_finite,
        lost_updates=update.lost if first.totals else None,
        worst_layers=tuple(name for name in dict.fromkeys(worst) if name is not None),
        error_sources=None if attribution is None or not attribution.parts else sources,
        problem=" ".join(problems) or None,
        trade=trade,
        **figures,
    )
    for_updates = (update.fault and update.fault.cure) or NO_CURES
    if last.totals is None or not (is_cured or for_updates):
        return row
    # The scaler is made for fp32 gradients, and not every device's takes others.
    suffices = last.fault is None and is_within(last) and not holds & set(LOW_DTYPES)
    return replace(
        row,
        policy=spelled(last.policy | for_updates | given.without_promotions(given)),
        policy_suffices=suffices and (update.fault is None or bool(for_updates)),
        fp32_share=None if attribution is None else cost_of(last.policy, attribution.costs),
        cured_lost_updates=update.lost_when_cured,
        **cured,
    )
