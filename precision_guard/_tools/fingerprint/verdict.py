"""The first difference between two frames, and what explains it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from precision_guard._numerics.formats import DTYPES
from precision_guard._tools.fingerprint.digest import EXACT, Digest, is_finite, relative_distance
from precision_guard._tools.fingerprint.record import Entry, Frame, Kind, Layout, Position

Verdict = Literal["identical", "weights", "data", "randomness", "rounding", "mismatch"]

_MEANING_AND_ADVICE: dict[Verdict, tuple[str, str]] = {
    "identical": ("the runs agree bit for bit", "Nothing."),
    "weights": (
        "the runs started from different weights",
        "Call seed_everything before the model is built, or load one checkpoint in both runs.",
    ),
    "data": (
        "the batches differ",
        "Check the data set, the batch size, the shuffling and the augmentations. Use seed_everything(seed, "
        "workers=True), and give the DataLoader its own seeded generator.",
    ),
    "randomness": (
        "the random generators differ, and it shows",
        "Call seed_everything just before fit, and look for code that draws in one run only. A checkpoint does not "
        "restore generators, and one seed gives different draws on different types of device.",
    ),
    "rounding": (
        "the first difference is within what reordering sums explains",
        "This is no bug, however far it grows. For equal bits, use the same versions, device and number of "
        "threads, and Trainer(deterministic=True).",
    ),
    "mismatch": (
        "something else was computed from the same inputs",
        "Compare the code and the settings of this place in the two runs; after an update, those of the optimizer, "
        "its schedule and the clipping. Another precision, or TF32 in one run only, also shows like this.",
    ),
}
# The relative difference that reordering sums explains, in epsilons. Another fp32 convolution kernel makes about 15,
# and cancellation adds to that. 16-bit kernels add up in fp32 and round once or twice. In fp64 there is room to spare.
REORDERING = {"fp16": 4, "bf16": 4, "fp32": 128, "fp64": 1024}
# A weight's gradient is one long sum over the batch, whose terms mostly cancel. In fp32, a second thread moves that of
# a small convolution by 80 epsilons.
GRADIENT_REORDERING = REORDERING | {"fp32": 4096, "fp64": 32768}
# Epsilons of a weight: what the last roundings of an update, and of its stored projections, explain.
WEIGHT_ROUNDING = 4
# Relative. Two machines' math libraries may compute a learning rate this differently.
SAME_SETTING = 1e-9
_AUTOCAST = {"16-mixed": "fp16", "bf16-mixed": "bf16", "16-true": "fp16", "bf16-true": "bf16"}
# These kinds of entry only help to explain a difference in something else.
_EXPLANATORY = ("draw", "backward")


# The result of a comparison, as a value and as text.


def label(module: str | None) -> str:
    return module or "the LightningModule's own code"


def _size(size: float | None) -> str:
    return "-" if size is None else f"{size:.1e}"


class Growth(NamedTuple):
    """Relative differences at one step: of the layer output that differs most, and of all weights together."""

    step: int
    outputs: float | None
    weights: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Where two runs first differ, and why. `print` gives a report, and `to_dict` gives JSON.

    Attributes:
        verdict: What explains the first difference.
        step: `trainer.global_step` as that batch began. None for identical runs.
        module: The module at fault, `""` for the LightningModule's own code, None where there is none.
        rank: The process in which it shows first. None for a single process.
        quantity: What differs, in words.
        size: An estimate of the relative L2 difference. None for integers, or if only one run is finite.
        tolerance: The size that rounding explains, where the size decided the verdict.
        steps: The first and last step that the runs share.
        growth: The difference at some steps from there on.
        environment: The two values of each setting that differs.
        notes: Further findings, as sentences.
    """

    verdict: Verdict
    step: int | None = None
    module: str | None = None
    rank: int | None = None
    quantity: str | None = None
    size: float | None = None
    tolerance: float | None = None
    steps: tuple[int, int]
    growth: tuple[Growth, ...] = ()
    environment: dict[str, tuple[object, object]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        return _MEANING_AND_ADVICE[self.verdict][1]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "steps": list(self.steps),
            "growth": [point._asdict() for point in self.growth],
            "environment": {key: list(values) for key, values in self.environment.items()},
            "notes": list(self.notes),
            "advice": self.advice,
        }

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {_MEANING_AND_ADVICE[self.verdict][0]}."]
        lines.append(f"Compared steps {self.steps[0]} to {self.steps[1]}.")
        if self.step is not None:
            rank = "" if self.rank is None else f", rank {self.rank}"
            module = "" if self.module is None else f", {label(self.module)}"
            lines += ["", f"First difference: step {self.step}{rank}{module}: {self.quantity}."]
            if self.size is not None:
                size = f"about {self.size:.1e}, relative" if self.size else "too small to measure"
                limit = "" if self.tolerance is None else f"; rounding explains up to {self.tolerance:.1e}"
                lines.append(f"  Size: {size}{limit}.")
            lines += [f"  {note}" for note in self.notes]
            lines += ["", f"{'step':>8}  {'worst output':>12}  {'weights':>8}"]
            lines += [f"{p.step:>8}  {_size(p.outputs):>12}  {_size(p.weights):>8}" for p in self.growth]
        lines += ["", "The environments differ:" if self.environment else "The environments are alike."]
        lines += [f"  {key}: {a} in A, {b} in B" for key, (a, b) in self.environment.items()]
        return "\n".join([*lines, "", f"What to do: {self.advice}"])


# The first difference between two frames, and what explains it.


class Finding(NamedTuple):
    position: int
    verdict: Verdict
    module: str | None
    quantity: str
    size: float | None
    tolerance: float | None = None
    reason: str = ""


def _eps(name: str) -> float:
    return torch.finfo(DTYPES[name]).eps


def numbered[T](items: Iterable[tuple[Position, T]]) -> dict[tuple[Position, int], T]:
    """The number tells apart the calls of a layer that runs more than once."""
    counts: Counter[Position] = Counter()
    found = {}
    for place, item in items:
        found[place, counts[place]] = item
        counts[place] += 1
    return found


def paired(a: list[Entry], b: list[Entry], kind: Kind) -> list[tuple[Position, Digest, Digest]]:
    theirs = numbered(b)
    return [(key[0], ours, theirs[key]) for key, ours in numbered(a).items() if key[0].kind == kind and key in theirs]


def _weights_before(frame: Frame) -> dict[Position, Digest]:
    return {place: d for place, d in frame.before.entries() if place.kind == "weights"} if frame.before else {}


def _unlike(a: Digest, b: Digest) -> str:
    """Why no size can excuse the difference, if none can."""
    if a.type != b.type:
        return f"The type is {a.type} in A and {b.type} in B.".replace(EXACT, "an integer")
    return "" if is_finite(a) == is_finite(b) else f"Only {'B' if is_finite(a) else 'A'} has inf or NaN there."


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=SAME_SETTING) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def _changed(a: dict[str, Any], b: dict[str, Any]) -> str:
    keys = [key for key in a if key in b and not _same(a[key], b[key])]
    return f"Its {keys[0]} is {a[keys[0]]} in A and {b[keys[0]]} in B." if keys else ""


def at_start(a: Frame, b: Frame) -> Finding | None:
    """Whether the two frames began from different weights."""
    theirs = _weights_before(b)
    for place, ours in _weights_before(a).items():
        if (other := theirs.get(place, ours)).hash != ours.hash:
            size = relative_distance([(ours, other)])
            return Finding(
                -1, "weights", place.module, f"{place.detail} at the start", size, None, _unlike(ours, other)
            )
    return None


def _differences(a: list[Entry], b: list[Entry], shared_only: bool) -> Iterator[tuple[int, int, Position | None]]:
    """Positions that hold different values, and the output just before them that only one run has, if there is one.

    A position is past the end where a run has nothing to set against the other's.
    """
    sides = (a, b)
    last = [{place: i for i, (place, _) in enumerate(side)} for side in sides]
    hashes = [{digest.hash for _, digest in side} for side in sides]
    optional = ("weights", "output") if shared_only else ("weights",)
    queues = [[i for i, (place, _) in enumerate(side) if place.kind not in _EXPLANATORY][::-1] for side in sides]
    for n, side in enumerate(sides):
        queues[n] = [i for i in queues[n] if side[i][0].kind not in optional or side[i][0] in last[1 - n]]
    extra = None
    while any(queues):
        at = [queue[-1] if queue else len(side) for queue, side in zip(queues, sides, strict=True)]
        places, digests = zip(*(_entry(side, i) for side, i in zip(sides, at, strict=True)), strict=True)
        # One run may copy a tensor that the other passes on, or make one, such as a mask, that has no effect.
        apart = [n for n in (0, 1) if queues[n] and places[0] != places[1]]
        copied = [n for n in apart if digests[n].hash in hashes[1 - n]]
        ahead = [n for n in apart if not queues[1 - n] or last[n].get(places[1 - n], -1) > at[n]]
        inserted = [n for n in ahead if places[n].kind == "output" and 1 - n not in ahead]
        if inserted or copied:
            n = (inserted or copied)[0]
            extra = extra or (None if n in copied else places[n])
            queues[n].pop()
            continue
        if digests[0].hash != digests[1].hash:
            yield at[0], at[1], extra
        del queues[0][-1:], queues[1][-1:]
        extra = None


def _entry(side: list[Entry], i: int) -> Entry:
    return side[i] if i < len(side) else (Position("draw", None, ""), Digest(EXACT, 0))


def _drew_differently(a: list[Entry], b: list[Entry], modules: set[str | None]) -> bool:
    ours, theirs = ([d.hash for at, d in side if at.kind == "draw" and at.module in modules] for side in (a, b))
    return bool(ours and theirs) and ours != theirs


def _changed_setting(frames: tuple[Frame, Frame], place: Position) -> str:
    if (place.kind, place.detail) == ("weights", "its weights"):
        sentence = _changed(*(frame.facts.get("optimizer", {}) for frame in frames))
        return sentence.replace("Its optimizer", "The optimizer").replace("Its", "The optimizer's")
    return _changed(*(frame.facts["layers"].get(place.module, {}) for frame in frames))


def _tolerance(frames: tuple[Frame, Frame], earlier: list[Entry], place: Position, digest: Digest) -> float:
    if place.kind == "weights":
        update = relative_distance([(_weights_before(frames[0]).get(place, digest), digest)]) or 0.0
        return (WEIGHT_ROUNDING + REORDERING[digest.type] * min(update, 1)) * _eps(digest.type)
    # A wide result, such as a weight's gradient under autocast, may have come through narrow arithmetic.
    types = {digest.type} | {other.type for at, other in earlier if at.kind == "output"}
    if digest.type != "fp64":
        types |= {_AUTOCAST.get(frame.facts["environment"]["precision"], EXACT) for frame in frames}
    limits = GRADIENT_REORDERING if place.kind == "gradient" else REORDERING
    return max(limits[name] * _eps(name) for name in types - {EXACT})


def _judge(
    frames: tuple[Frame, Frame], a: list[Entry], b: list[Entry], i: int, j: int, extra: Position | None
) -> Finding:
    (place, ours) = _entry(a, i)
    (other, theirs) = _entry(b, j)
    size = relative_distance([(ours, theirs)]) if place.kind == other.kind else None
    reason = _unlike(ours, theirs)
    suspects = {place.module if place.kind == "output" else None}
    if place != other or extra:
        if i == len(a) or (place != other and any(place == later for later, _ in b[j:])):
            place = other
        reason = "The runs take different paths there."
        suspects |= {at.module for at, _ in a[:i]}
    blamed = extra or place
    if place.kind == "gradient":
        # A layer without weights that passes a wrong gradient down shows first in the layer below it.
        passed = [at for at, x, y in paired(a[:i], b[:j], "backward") if x.hash != y.hash]
        if passed and passed[0].module != place.module:
            blamed = Position("backward", passed[0].module, f"its backward pass, measured in {label(place.module)}")
    module = blamed.module
    quantity = blamed.detail + (" after the update" if blamed.kind == "weights" else "")
    if place.kind == "batch":
        return Finding(i, "data", None, f"the batch's {quantity}", size)
    changed = _changed_setting(frames, blamed)
    if not changed and _drew_differently(a[:i], b[:j], suspects):
        return Finding(i, "randomness", module, quantity, size)
    if changed or size is None or ours.type != theirs.type:
        return Finding(i, "mismatch", module, quantity, size, None, changed or reason)
    tolerance = _tolerance(frames, a[:i], place, ours)
    return Finding(i, "rounding" if size <= tolerance else "mismatch", module, quantity, size, tolerance, reason)


@lru_cache(maxsize=256)
def _matching(a: Layout, b: Layout) -> "np.ndarray[Any, Any] | None":
    """Two rows of positions, whose hashes settle that two frames agree. None if no hashes could."""
    ours, theirs = (numbered((place, i) for i, place in enumerate(layout.places)) for layout in (a, b))
    if any(place.kind in ("batch", "gradient") for place, _ in ours.keys() ^ theirs.keys()):
        return None
    pairs = [(i, theirs[key]) for key, i in ours.items() if key in theirs and key[0].kind not in _EXPLANATORY]
    return np.array(pairs, int).reshape(-1, 2).T


def in_frames(ours: Frame, theirs: Frame) -> Finding | None:
    rows = _matching(ours.layout, theirs.layout)
    if rows is not None and (ours.hashes()[rows[0]] == theirs.hashes()[rows[1]]).all():
        return None
    a = ours.entries()
    b = theirs.entries()
    first = None
    for i, j, extra in _differences(a, b, shared_only=_blind(ours, theirs)):
        # The updates of one step all start from the same inputs, so none of them is the first: each must pass.
        if first is not None and any(place.kind != "weights" for place, _ in a[first.position : i + 1]):
            break
        finding = _judge((ours, theirs), a, b, i, j, extra)
        if finding.verdict != "rounding":
            return finding
        first = first or finding
    return first


def _blind(a: Frame, b: Frame) -> bool:
    """Whether one run hid layers that the other shows, as a compiled run does."""
    return a.facts.get("unobserved") != b.facts.get("unobserved")
