"""Walking two records to their first difference."""

import os
from pathlib import Path

from precision_guard._tools.fingerprint import verdict
from precision_guard._tools.fingerprint.digest import relative_distance
from precision_guard._tools.fingerprint.record import Frame, Frames, RecordError, read
from precision_guard._tools.fingerprint.verdict import Comparison, Growth, label

# Points on the curve of a difference's growth.
_POINTS = 8
# Times the tolerance. Rounding that passes through a layer seldom grows by this much within one step.
_JUMP = 10

_Key = tuple[int, int]


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Comparison:
    """Find where two runs first differ, and why, over the steps that they share.

    Args:
        a: The `dirpath` of one run's `Fingerprint`.
        b: That of the other run.

    Raises:
        ValueError: If a record is missing, damaged, or of another model, or if the two share no step.
    """
    for name, folder in (("a", a), ("b", b)):
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"`{name}` must be the `dirpath` of a Fingerprint callback, got {type(folder).__name__}.")
    ranks = list(zip(read(Path(a).expanduser()), read(Path(b).expanduser()), strict=False))
    # A killed run's ranks may stop a step apart, and a difference in one shows in the others' gradients.
    keys = sorted(set.intersection(*(set(frames) for pair in ranks for frames in pair)))
    if not keys:
        spans = [f"{min(frames)[0]} to {max(frames)[0]}" if frames else "none" for frames in ranks[0]]
        raise RecordError(f"{a} and {b} share no step: one has steps {spans[0]}, and the other {spans[1]}.")
    _check_related(ranks[0][0][keys[0]], ranks[0][1][keys[0]], f"{a} and {b}")
    shared = (keys[0][0], keys[-1][0])
    for index, key in enumerate(keys):
        found = [(f, rank) for rank, (x, y) in enumerate(ranks) if (f := _difference(x[key], y[key], index == 0))]
        if found:
            finding, rank = min(found, key=lambda item: (item[0].position, item[0].verdict == "rounding"))
            ours, theirs = ranks[rank]
            return Comparison(
                verdict=finding.verdict,
                step=key[0],
                module=finding.module,
                rank=rank if len(ranks) > 1 else None,
                quantity=finding.quantity,
                size=finding.size,
                tolerance=finding.tolerance,
                steps=shared,
                growth=_growth(ours, theirs, keys[index:]),
                environment=_environment(ours[key], theirs[key]),
                notes=tuple(filter(None, [finding.reason, *_notes(ours, theirs, keys[index:], finding)])),
            )
    ours, theirs = ranks[0]
    return Comparison(verdict="identical", steps=shared, environment=_environment(ours[keys[-1]], theirs[keys[-1]]))


def _check_related(a: Frame, b: Frame, both: str) -> None:
    ours, theirs = a.facts["shapes"], b.facts["shapes"]
    problems = [f"only one has a layer {name}" for name in sorted(set(a.facts["layers"]) ^ set(b.facts["layers"]))]
    problems += [
        f"the weights of {label(name)} have shapes {ours[name]} and {theirs[name]}"
        for name in ours
        if ours[name] != theirs.get(name, ours[name])
    ]
    if problems:
        raise RecordError(f"{both} are records of unrelated models: {problems[0]}. Compare two runs of one model.")


def _difference(a: Frame, b: Frame, first: bool) -> verdict.Finding | None:
    return (verdict.at_start(a, b) if first or a.starts_fit or b.starts_fit else None) or verdict.in_frames(a, b)


def _environment(a: Frame, b: Frame) -> dict[str, tuple[object, object]]:
    ours, theirs = a.facts["environment"], b.facts["environment"]
    return {key: (ours[key], theirs[key]) for key in ours if key in theirs and ours[key] != theirs[key]}


def _growth(a: Frames, b: Frames, keys: list[_Key]) -> tuple[Growth, ...]:
    """Samples that thin out with the distance from the first difference."""
    ends = list({key[0]: key for key in keys}.values())  # The last batch of a step has its update.
    points = []
    for index in sorted({round(len(ends) ** (point / (_POINTS - 1))) - 1 for point in range(_POINTS)}):
        ours = a[ends[index]].entries()
        theirs = b[ends[index]].entries()
        outputs = [relative_distance([(x, y)]) for _, x, y in verdict.paired(ours, theirs, "output") if x.numbers]
        weights = relative_distance([(x, y) for _, x, y in verdict.paired(ours, theirs, "weights") if x.numbers])
        worst = None if None in outputs else max((size for size in outputs if size is not None), default=None)
        points.append(Growth(ends[index][0], worst, weights))
    return tuple(points)


def _notes(a: Frames, b: Frames, keys: list[_Key], finding: verdict.Finding) -> list[str]:
    """Says what a first difference that is only rounding could hide, and what the records cannot show."""
    notes, ours, theirs = [], a[keys[0]], b[keys[0]]
    if hidden := ours.facts.get("unobserved") or theirs.facts.get("unobserved"):
        notes.append(f"The outputs of {len(hidden)} layer(s) were not recorded, so the cause may lie in one of them.")
    if finding.verdict != "rounding" or finding.tolerance is None:
        return notes
    for place, x, y in verdict.paired(ours.entries(), theirs.entries(), "output"):
        if (size := relative_distance([(x, y)]) or 0) > _JUMP * finding.tolerance:
            notes.append(f"In the same step the difference reaches {size:.1e} in {label(place.module)}: check it too.")
            break
    if later := next((key for key in keys if _batch(a[key]) != _batch(b[key])), None):
        notes.append(f"The batches differ too, first at step {later[0]}.")
    return notes


def _batch(frame: Frame) -> list[int]:
    # A frame begins with its batch, in one entry or two.
    return [
        code for place, code in zip(frame.layout.places[:2], frame.hashes()[:2], strict=False) if place.kind == "batch"
    ]
