"""The list of all detectors, and their use on a single step."""

from precision_guard._diagnosis.casts import HarmfulCast
from precision_guard._diagnosis.detector import Detector
from precision_guard._diagnosis.faults import Fault
from precision_guard._diagnosis.loss_scale import VanishingGradients
from precision_guard._diagnosis.overflow import HiddenOverflow
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._diagnosis.rounding import WrongGradient, WrongOutput
from precision_guard._diagnosis.totals import GrowingTotal
from precision_guard._probes.measurements import Measurements
from precision_guard._tape.recording import UnseenWrite

# In the order in which they are asked: an overflow would also show as drift.
DETECTORS: list[type[Detector]] = [
    HiddenOverflow,
    VanishingGradients,
    WrongGradient,
    WrongOutput,
    HarmfulCast,
    GrowingTotal,
]


def detectors(*, trains: bool, drift: bool = True) -> list[Detector]:
    kinds = DETECTORS if drift else [HiddenOverflow]
    return [kind() for kind in kinds if (kind.in_training if trains else kind.in_evaluation)]


def first_confirmed(step: RecordedStep, measured: Measurements) -> Fault | None:
    """Asks each detector in turn. It is for callers with few batches, to whom one confirmation is enough."""
    try:
        step.check_tape()
    except UnseenWrite:
        return None
    if step.gap is not None:  # Only a real step could confirm what such a tape shows.
        return None
    for detector in detectors(trains=bool(step.trained)):
        if detector.suspects(measured, step.low_dtype) and (fault := detector.confirm(step, measured)):
            return fault
    return None
