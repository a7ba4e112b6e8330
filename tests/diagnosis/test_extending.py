"""A detector and a cure, added as `docs/development.md` says."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch

from precision_guard import PrecisionGuard
from precision_guard._diagnosis import detectors
from precision_guard._diagnosis.detector import Detector
from precision_guard._diagnosis.faults import DriftCause, Explanation, Fault
from precision_guard._model.sites import Site
from precision_guard._policy.policy import SWITCHES, Entry, Policy
from tests.training import around, batches, fit


@dataclass(frozen=True)
class Loud(DriftCause):
    largest: float

    def explain(self, fault, where):
        return Explanation(f"{where} is loud", f"It reaches {self.largest:.0f}.")


class LoudOutput(Detector):
    def suspects(self, measured, low_dtype):
        return any(found.amax > 500 for found in measured.activations.values())

    def confirm(self, step, measured, *, locates):
        name, found = next(pair for pair in measured.activations.items() if pair[1].amax > 500)
        cure = step.policy | Policy({name: Entry(switches=frozenset({"clamped"}))})
        return Fault("silent_error", Loud(found.amax), Site(name), cure)


@contextmanager
def clamped(module):
    with module.register_forward_hook(lambda _, __, output: output.clamp(-1, 1)):
        yield


def test_a_toy_detector_with_a_toy_cure(monkeypatch):
    monkeypatch.setattr(detectors, "DETECTORS", [*detectors.DETECTORS, LoudOutput])
    monkeypatch.setitem(SWITCHES, "clamped", clamped)
    model, guard = around(lambda x: torch.full_like(x, 1000) + x), PrecisionGuard()
    run = fit(model, batches(), guard, precision="32-true")
    assert guard.policy == PrecisionGuard(policy="policy.json").policy == {"net.1": "clamped"}
    assert "net.1 (Layer) is loud" in guard.incidents[0].message
    assert run.trainer.callback_metrics["loss_epoch"] < 10
