"""Turning faults into incidents: kept, printed once, and written down."""

import time
from collections import Counter
from collections.abc import Collection

from precision_guard._diagnosis.faults import (
    Fault,
    LostUpdates,
    SaturatedGradients,
    SmallEpsilon,
    UpdateOverflow,
    counted,
    listed,
    size,
)
from precision_guard._model.layers import Layers, is_outside
from precision_guard._policy.policy import OWN, Policy
from precision_guard._policy.storage import spelled
from precision_guard._reporting.console import PREFIX, Console
from precision_guard._reporting.explanations import explain
from precision_guard._reporting.files import Files
from precision_guard._reporting.incidents import Fate, Handling, Incident, When
from precision_guard._reporting.overview import Coverage
from precision_guard._reporting.record import Record

_LISTED = 5
_FATES = {
    Fate.APPLIED: "The step was repeated and applied.",
    Fate.SKIPPED_BY_SCALER: "The step was repeated, and the loss scaler skips it to lower its scale.",
    Fate.WINDOW_DROPPED: "The step was repeated, but its window was dropped.",
    Fate.EVALUATED: "The step was repeated.",
    Fate.UPDATE_REPEATED: "The update was repeated so.",
    Fate.DROPPED: "The step was dropped.",
    Fate.LOGS_DROPPED: "What the step logged was dropped.",
    Fate.HARMLESS: "It damages neither weights nor buffers, so the step goes ahead.",
    Fate.CLAMPED: "It is held at the largest finite value.",
    Fate.UNSYNCED: "The other ranks are inside this step, so it cannot be repeated.",
}
# Incidents that are kept of one fault and of all. Later ones are only counted.
KEPT_OF_ONE, KEPT_IN_ALL = 100, 1000
# Different faults that are printed.
MAX_MESSAGES = 50


# The text of an incident, and the summary of a run.


def message(fault: Fault, handling: Handling, when: When, policy: Policy, layers: Layers) -> str:
    title, detail, remedy, _, why_uncured = explain(fault, layers)
    place = [f"step {when.step}"]
    if when.stage is not None:
        place.append(when.stage if when.batch_idx is None else f"{when.stage} batch {when.batch_idx}")
    if fault.rank is not None:
        place.append(f"rank {fault.rank}")
    deeds = _deeds(fault, handling, when, policy, layers)
    done = " ".join([why_uncured, *deeds] if handling.is_uncured and why_uncured else deeds)
    last = " ".join(filter(None, [remedy, _whereabouts(fault, when)]))
    saved = fault.saved_step and f"To run the step again: `precision_guard.reproduce({fault.saved_step!r}, model)`."
    if handling.action == "raised" and not saved:
        saved = "To get this step and its batch in a file for `reproduce`, run with `PrecisionGuard(save_steps=1)`."
    return "\n  ".join(filter(None, [f"{PREFIX}: {', '.join(place)}: {title}", detail, done, last, saved]))


def _whereabouts(fault: Fault, when: When) -> str:
    parts = []
    if when.epoch is not None:
        parts.append(f"epoch {when.epoch}")
    if when.batch_idx is not None:
        parts.append(f"batch {when.batch_idx}")
    if fault.rows:
        parts.append(f"{'row' if len(fault.rows) == 1 else 'rows'} {listed(fault.rows)}")
    if when.time is not None:
        parts.append(time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when.time)))
    return f"[{', '.join(parts)}]" if parts else ""


def _deeds(fault: Fault, handling: Handling, when: When, policy: Policy, layers: Layers) -> list[str]:
    sentences = []
    updated = sum(len(entry.updated) for entry in handling.promoted.values())
    if updated:
        memory = size(handling.extra_bytes)
        doing = "accumulating and updating" if isinstance(fault.cause, SaturatedGradients) else "updating"
        sentences.append(f"Now {doing} {counted(updated, 'tensor')} in fp32. In all, such updates hold {memory} more.")
    elif handling.promoted and not handling.promoted.promotions:
        sentences.append(f"Now running with {spelled(handling.promoted)}.")
    elif handling.promoted:
        sentences.append(_promotion(handling.promoted, policy, fault.site.module, layers))
    if handling.patience is not None:
        sentences.append(f"{counted(handling.patience, 'step')} in a row could not be cured (`patience`).")
    if handling.promoted and not (handling.fate.repeated or handling.fate is Fate.UPDATE_REPEATED or updated):
        fate = "was dropped" if handling.fate is Fate.DROPPED else "could not be repeated"
        sentences.append(f"The step {fate}, and the promotion holds from the next batch on.")
    elif handling.fate in _FATES:
        sentences.append(_FATES[handling.fate])
    if handling.promoted and fault.cure and when.stage is not None and when.epoch is not None:
        sentences.append("Training stays as it is.")
    if handling.missed and handling.missed.is_changed:
        sentences.append(f"That is not exact: the step changes a {handling.missed.name}, which could not be put back.")
    elif handling.missed:
        sentences.append(f"That is not exact if the step used a {handling.missed.name}, which cannot be put back.")
    if handling.taken_back:
        sentences.append("The promotions of the last steps did not help, and were taken back.")
    if fault.cure and not handling.promoted:
        verb = "cures it" if fault.is_cure_verified else "should cure it, which was not tried"
        sentences.append(f"`PrecisionGuard({argument_for(fault)})` {verb}.")
    return sentences


def argument_for(fault: Fault) -> str:
    assert fault.cure is not None
    if isinstance(fault.cause, LostUpdates | SaturatedGradients):
        return "on_drift='fallback'"
    return (
        "on_overflow='fallback'"
        if isinstance(fault.cause, SmallEpsilon | UpdateOverflow)
        else f"policy={spelled(fault.cure)!r}"
    )


def _promotion(added: Policy, policy: Policy, blamed: str | None, layers: Layers) -> str:
    wides = added.promotions

    def subject(name: str) -> str:
        is_blamed = name == blamed and len(added) == 1
        if wides[name] == OWN:
            return "the step's own code" if not name else f"{'this module' if is_blamed else name}'s own code"
        return "the whole step" if not name else "this layer" if is_blamed else name

    by_type: dict[str, list[str]] = {}
    for name, wide in wides.items():
        by_type.setdefault("fp32" if wide == OWN else wide, []).append(subject(name))
    running = ", and ".join(f"{listed(by_type[wide])} in {wide}" for wide in sorted(by_type))
    if policy.is_whole or any(map(is_outside, wides)):
        return f"Now running {running}."
    count = sum(policy.width_of(leaf) is not None for leaf in layers.leaves)
    if not count:
        return f"Now running {running}, and all layers in 16 bits."
    return f"Now running {running} ({count} of {len(layers.leaves)} layers)."


def summary(
    record: Record,
    coverage: Coverage,
    policy_path: str | None,
    *,
    found: Collection[str],
    never_called: Collection[str],
    made_no_update: bool,
) -> str | None:
    """`None` after a run with nothing to tell.

    Args:
        record: Of the run, and of those that it resumed.
        coverage: What it checked.
        policy_path: The file that holds the policy, if one does.
        found: The promotions that a fault of this run called for. The others were given or resumed.
        never_called: The promotions that no call went through.
        made_no_update: Whether every step was dropped or skipped.
    """
    if not (record.repeats or record.policy or record.scaler_skips or made_no_update):
        return None
    counts = [counted(record.incident_count, "incident")]
    steps = {
        "repeated": record.replayed_steps,
        "dropped": record.dropped_steps,
        "skipped by the loss scaler": record.scaler_skips,
    }
    counts += [f"{counted(count, 'step')} {fate}" for fate, count in steps.items() if count]
    lines = [f"{PREFIX}: {', '.join(counts)}."]
    if made_no_update:
        lines.append("NO UPDATE WAS MADE: every step was dropped or skipped, so the weights are as they were.")
    totals: Counter[tuple[str | None, ...]] = Counter()
    for (kind, module, _, _, action), count in record.repeats.items():
        totals[kind, module, action] += count
    for (kind, module, action), count in totals.most_common(_LISTED):
        where = "" if module is None else f" in {module or 'the step'}"
        lines.append(f"{count} x {kind}{where}: {action}")
    lines += [f"{sentence}." for sentence in coverage.sentences()]
    if policy := record.policy.without_promotions(never_called):
        lines.append(f"Policy: {listed([f'{name!r}: {wide}' for name, wide in spelled(policy).items()])}")
    if never_called:
        lines.append(f"Promoted, but never called in this run: {listed(list(map(repr, never_called)))}.")
    if shipped := [name for name in record.policy.promotions if not is_outside(name)]:
        source = repr(policy_path) if policy_path else "guard.policy"
        lines.append(_without_the_policy(record, [name for name in shipped if name in found]))
        lines.append(f"`precision_guard.promote(model, {source})`, or `with apply_policy(model, {source}):`")
    return "\n  ".join(lines)


def _without_the_policy(record: Record, found: list[str]) -> str:
    """Says what the weights lack without the policy. Only promotions that this run has `found` are called needed."""
    if not found:
        return "The weights alone do not carry it. To run the model with it, use"
    in_training = [record.leases.get(name) for name in found if name in record.in_training.promotions]
    if any(lease is None or lease.was_renewed for lease in in_training):
        return "The weights alone do not carry it, and the model has needed it in 16 bits. Use"
    if any(name not in record.leases for name in found):
        return "The weights alone do not carry it, and evaluation has needed it in 16 bits. Use"
    if in_training:
        return "The weights alone do not carry it. If the model may meet such a batch again, use"
    return "Training went on without it after a while. If the model may meet such batches again, use"


# Turning faults into incidents: kept, printed once, and written down.


def _identity(fault: Fault) -> tuple[str | None, ...]:
    return fault.kind, fault.site.module, fault.site.op, fault.site.source


class Journal:
    def __init__(self, record: Record, layers: Layers, console: Console, files: Files | None) -> None:
        self._record = record
        self._layers = layers
        self._console = console
        self._files = files
        self.folder = None if files is None else files.folder
        self._printed: set[tuple[str | None, ...]] = set()

    def knows(self, fault: Fault) -> bool:
        return any(key[:-1] == _identity(fault) for key in self._printed)

    def enter(self, fault: Fault, handling: Handling, when: When) -> Incident:
        action = handling.action
        site = fault.site
        record = self._record
        key = (*_identity(fault), action)
        incident = Incident(
            step=when.step,
            kind=fault.kind,
            module=site.module,
            op=site.op,
            source=site.source,
            action=action,
            epoch=when.epoch,
            batch_idx=when.batch_idx,
            rank=fault.rank,
            time=when.time,
            rows=None if fault.rows is None else list(fault.rows),
            saved_step=fault.saved_step,
            message=message(fault, handling, when, record.policy if when.stage else record.in_training, self._layers),
        )
        record.repeats[key] += 1
        record.replayed_steps += handling.fate.repeated
        if action == "raised" or (record.repeats[key] <= KEPT_OF_ONE and len(record.incidents) < KEPT_IN_ALL):
            record.incidents.append(incident)
            if self._files is not None:
                self._files.append(incident)
        # A new promotion changes the run, so it is news even for a known fault. An exception prints itself.
        if action != "raised" and ((action == "promoted" and not handling.is_known) or key not in self._printed):
            if len(self._printed) < MAX_MESSAGES:
                self._console.say(incident.message)
            else:
                self._console.once("many", "further incidents are not printed. See `guard.incidents`.")
        self._printed.add(key)
        return incident
