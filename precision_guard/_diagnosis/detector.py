"""A detector finds one kind of fault that leaves a step finite. The guard, the audit and `reproduce` share them.

Its file also holds its `Cause`, with the words for it. `detectors.py` lists them all.
"""

import math
from abc import ABC, abstractmethod

import torch

from precision_guard._diagnosis.faults import Fault
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._probes.measurements import Measurements

# Batches in a row on which rounding must be confirmed. On one, a router or a hinge can tip by chance.
STREAK = 3
# As the loss falls, the same rounding becomes a larger share of the gradient. A fall by this factor brings a check on.
LOSS_FALL = 4


class Detector(ABC):
    streak = 1
    """The batches in a row on which the guard wants it confirmed."""
    in_training, in_evaluation = True, False

    @abstractmethod
    def suspects(self, measured: Measurements, low_dtype: torch.dtype) -> bool:
        """A cheap sign, from what a sampled step measured."""

    @abstractmethod
    def confirm(self, step: RecordedStep, measured: Measurements, *, locates: bool = True) -> Fault | None:
        """Computes on the step's tape to be sure. It runs none of the user's code.

        `measured` is what raised the suspicion. Unless it `locates`, it need only tell whether there is a fault.
        """


class ScheduledDetector(Detector):
    """Looks when the reference check is due, and whenever the loss has fallen far since it last looked."""

    streak = STREAK

    def __init__(self) -> None:
        self._loss = self._first_loss = 0.0

    def _is_due(self, measured: Measurements) -> bool:
        return measured.reference_due or abs(measured.loss) * LOSS_FALL < self._loss

    def _note_look(self, step: RecordedStep, measured: Measurements) -> None:
        self._loss = abs(measured.loss) or self._loss
        if not self._first_loss and math.isfinite(loss := step.loss(step.real)):
            self._first_loss = abs(loss)
