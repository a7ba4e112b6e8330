"""Making each part of the guard raise in turn."""

import contextlib
import itertools
from unittest import mock

# By the runs that call them.
OF_EVERY_RUN = [
    "_rollback.state.ModelState.save",
    "_rollback.state.ModelState.learn",
    "_probes.health.checksums",
    "_probes.health.nonfinite",
    "_adapters.lightning.steps.returned",
    "_probes.sample.RangeProbe.attach",
    "_probes.sample.RangeProbe._reduce",
    "_probes.sample.RangeProbe.read_into",
    "_probes.shadows.Shadows._before",
    "_probes.shadows.TapedCall.pairs",
    "_probes.recording.Recording.__init__",
    "_probes.recording.Outputs.add",
    "_tape.numbering.Numbering.of_result",
    "_tape.replay.Storages.read",
    "_diagnosis.recorded.RecordedStep.distance",
    "_probes.sample.OperationWatch._note",
    "_probes.sample.norms",
    "_reporting.publishing.Publisher.publish",
]
OF_TRIALS = [
    "_rollback.rollback.Rollback._save_the_rest",
    "_rollback.rollback.Rollback.missed",
    "_rollback.rollback.Rollback.finish",
    "_rollback.snapshot.Snapshot.again",
    "_engine.session._TrialObserver.check",
    "_cures.promotion.find_twins",
]
OF_TRACING = ["_diagnosis.tracer.Tracer._follow", "_diagnosis.tracer._faults_in"]
OF_BF16_WEIGHTS = [
    "_probes.updates.tracker.UpdateTracker.__init__",
    "_probes.updates.tracker.UpdateTracker._begin",
    "_probes.updates.tracker.UpdateTracker._note",
    "_probes.updates.tracker.UpdateTracker.note_step",
    "_probes.updates.tracker.UpdateTracker.findings",
    "_diagnosis.lost_updates.UpdateVerdict.faults",
]
OF_FP16_WEIGHTS = ["_diagnosis.weights.UpdateBackup.__init__"]
OF_WINDOWS_AND_BOARDS = ["_rollback.gradients.Gradients.__init__", "_reporting.tensorboard.Dashboard.refresh"]


@contextlib.contextmanager
def broken(part, when=True):
    """It fails the test if nothing calls the part."""
    with (
        mock.patch(f"precision_guard.{part}", side_effect=KeyError(part)) if when else contextlib.nullcontext() as call
    ):
        yield
    assert not when or call.called, f"{part} was never called"


def failing_in_pass(task, guard, number):
    """A subclass of `task` whose step raises in the guard's extra pass of that number."""
    passes = itertools.count()

    class Failing(task):
        def has_failed(self):
            return next(passes) > number

        def loss(self, batch):
            if guard.replaying and number is not None and next(passes) == number:
                raise MemoryError("no room for this pass")
            return super().loss(batch)

    return Failing
