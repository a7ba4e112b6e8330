import pytest
import torch

from precision_guard._diagnosis import faults
from precision_guard._diagnosis.faults import Fault
from precision_guard._diagnosis.loss_scale import Underflow
from precision_guard._engine.decision import Decision, Situation, decide
from precision_guard._options import DriftOptions, FallbackOptions, Options

CURE = {"layer": "fp32"}
FAULTS = {
    "curable": Fault("forward_overflow", faults.Unlocated(), cure=CURE),
    "incurable": Fault("forward_overflow", faults.Unlocated()),
    "bad data": Fault("not_precision", faults.BadBatch("batch", 1, 8, True)),
    "pending": Fault("unknown", faults.Pending()),
    "buffer": Fault("forward_overflow", faults.BufferOverflow("running_var")),
    "hidden": Fault("silent_error", faults.Overflow(torch.half, False, False, torch.inf, 1e5, 0, 400), cure=CURE),
    "drift": Fault("underflow", Underflow(1, 1, 1e-9, True), cure=CURE),
    "incurable drift": Fault("underflow", Underflow(1, 1, 1e-9, True)),
}
STEPS = {
    "broken": Situation(repeatable=True, damaging=True),
    "broken, once": Situation(damaging=True),
    "finite": Situation(repeatable=True),
    "finite, once": Situation(),
    "evaluation": Situation(trains=False, repeatable=True, damaging=True),
    "evaluation, once": Situation(trains=False, damaging=True),
}
ON_OVERFLOW = """
fault     | step             | fallback         | skip  | warn | raise
curable   | broken           | REPEAT           | SKIP  | WARN | RAISE
curable   | broken, once     | DROP_AND_PROMOTE | SKIP  | WARN | RAISE
curable   | evaluation       | REPEAT           | SKIP  | WARN | RAISE
curable   | evaluation, once | PROMOTE          | SKIP  | WARN | RAISE
incurable | broken           | DROP             | SKIP  | WARN | RAISE
incurable | finite           | WARN             | SKIP  | WARN | RAISE
incurable | evaluation       | WARN             | SKIP  | WARN | RAISE
bad data  | broken           | DROP             | DROP  | WARN | RAISE
bad data  | finite           | WARN             | WARN  | WARN | RAISE
bad data  | evaluation       | WARN             | WARN  | WARN | RAISE
pending   | broken, once     | SKIP             | SKIP  | WARN | SKIP
pending   | evaluation, once | WARN             | WARN  | WARN | WARN
buffer    | finite, once     | CLAMP            | CLAMP | WARN | RAISE
hidden    | finite           | REPEAT           | SKIP  | WARN | RAISE
hidden    | finite, once     | PROMOTE          | SKIP  | WARN | RAISE
"""
ON_DRIFT = """
fault           | step         | fallback | warn | raise
drift           | finite       | REPEAT   | WARN | RAISE
drift           | finite, once | PROMOTE  | WARN | RAISE
incurable drift | finite       | WARN     | WARN | RAISE
"""


def cases(table):
    header, *rows = ([cell.strip() for cell in line.split("|")] for line in table.strip().splitlines())
    return [(*row[:2], choice, cell) for row in rows for choice, cell in zip(header[2:], row[2:], strict=True)]


def options(on_overflow, on_drift):
    drift = DriftOptions(shadow_layers=None, exclude=(), every_n_steps=1, on_drift=on_drift, max_curves=1)
    return Options(drift=drift, fallback=on_overflow and FallbackOptions(on_overflow=on_overflow))


@pytest.mark.parametrize(("fault", "step", "choice", "expected"), cases(ON_OVERFLOW))
def test_on_overflow(fault, step, choice, expected):
    decisions = {decide(FAULTS[fault], options(choice, other), STEPS[step]) for other in ("warn", "fallback", "raise")}
    assert decisions == {Decision[expected]}


@pytest.mark.parametrize(("fault", "step", "choice", "expected"), cases(ON_DRIFT))
def test_on_drift(fault, step, choice, expected):
    decisions = {decide(FAULTS[fault], options(other, choice), STEPS[step]) for other in ("skip", "fallback", "raise")}
    assert decisions == {Decision[expected]}


@pytest.mark.parametrize("choice", ["warn", "raise"])
def test_a_monitor_alone_applies_on_drift_to_a_hidden_overflow(choice):
    assert decide(FAULTS["hidden"], options(None, choice), STEPS["finite"]) is Decision[choice.upper()]
