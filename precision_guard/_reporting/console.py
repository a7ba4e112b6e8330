"""Messages, through the `precision_guard` logger."""

import logging
import sys

import torch
from tqdm import tqdm

from precision_guard._diagnosis.faults import counted, outside_torch
from precision_guard._diagnosis.trends import Forecast
from precision_guard._model.boundary import Boundary
from precision_guard._model.sites import Site
from precision_guard._numerics.formats import name_of
from precision_guard._reporting.incidents import NumericalError
from precision_guard._rollback.rollback import Unrepeatable
from precision_guard._tape.recording import UnseenWrite

PREFIX = "precision-guard"
SCALER_REFUSES = (
    'the trained weights are in 16 bits, so the loss scaler will stop the first step, as with "Attempting to unscale'
    ' FP16 gradients". Load the model in fp32 (`.float()`, or `dtype=torch.float32`), or use a `*-true` precision.'
)
_log = logging.getLogger("precision_guard")


def rough_steps(steps: float) -> str:
    """Writes a number of steps to two digits, which is more than a forecast knows."""
    return counted(round(max(1.0, float(f"{steps:.2g}"))), "step")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class Console:
    """Silent on all ranks but the first."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._said: set[str] = set()
        self.left_out: dict[str, str] = {}
        """A few words on each check that could not be made, for the overview and the summary."""
        self.attempt = Boundary(self.check_left_out)
        """Enter it around the guard's own work, no failure of which is worth a run."""

    def say(self, text: str, *, from_any_rank: bool = False) -> None:
        if self._speaks or from_any_rank:
            with tqdm.external_write_mode(file=sys.stderr):
                _log.warning("%s", "\n".join(map(printable, text.split("\n"))))

    def inform(self, text: str) -> None:
        """Logs at the level INFO. In a program that has not set logging up, Python would drop that."""
        if not self._speaks:
            return
        if _log.hasHandlers():
            _log.info("%s: %s", PREFIX, text)
        elif _log.level <= logging.INFO and logging.root.manager.disable < logging.INFO:
            tqdm.write(f"{PREFIX}: {text}", file=sys.stderr)

    def once(self, topic: str, text: str, left_out: str | None = None) -> None:
        if left_out is not None:
            self.left_out[topic] = left_out
        if topic not in self._said:
            self._said.add(topic)
            self.say(f"{PREFIX}: {text}")

    def _probe_failed(self, error: Exception) -> None:
        self.once(
            "probe",
            f"a measurement failed and is left out ({type(error).__name__}: {error}). Training goes on.",
            "a measurement that failed",
        )

    def check_left_out(self, error: Exception) -> None:
        if isinstance(error, NumericalError):  # It is the guard's verdict, and no failure.
            raise error
        if isinstance(error, Unrepeatable):
            self._cannot_repeat(str(error))
        elif isinstance(error, UnseenWrite):
            self._tape_is_incomplete(str(error))
        else:
            self._probe_failed(error)

    def only_monitors(self, reason: str, *, measures_ranges: bool) -> None:
        still = "Ranges are still measured." if measures_ranges else "RangeMonitor would still work."
        self.once("strategy", f"fallback, policies and fp32 shadows are off, since {reason}. {still}")
        self.left_out["strategy"] = f"all but ranges, since {reason}"

    def watched_no_step(self) -> None:
        self.once(
            "no step",
            "`guard.loop` watched no step, so nothing was checked. It sees only what goes through `loop.backward` and"
            " `loop.step`. For the Trainer of transformers, use `guard.attach(trainer)`.",
        )

    def ranks_are_uneven(self) -> None:
        self.once(
            "join",
            "under `join()`, ranks cannot diagnose a step together. An update that is not finite is dropped, and"
            " 16-bit weights are still watched. Steps are neither measured nor repeated.",
            "steps under join()",
        )

    def _cannot_repeat(self, stream: str) -> None:
        self.once(
            "stream",
            f"the step may use a {stream}, which cannot be put back, so a check that would run it again is left out."
            " Non-finite steps are still caught and cured.",
            "whatever would run the step again",
        )

    def _tape_is_incomplete(self, reason: str) -> None:
        self.once(
            "tape",
            f"the step cannot be compared with fp32, since {reason}. Non-finite steps are still caught and cured.",
            "rounding, since the step computes outside torch",
        )

    def raises_when_watched(self, name: str, error: str) -> None:
        self.once(
            f"watching {name}",
            f"`{name}` raises only while it is measured ({error}). It was run again, and from now on is neither"
            " measured nor compared with fp32. Non-finite steps are still caught.",
            f"the layers and the rounding of {name}",
        )

    def passes_over(self, gap: Site) -> None:
        self.once(
            "gap",
            f"the step {outside_torch(gap)}. Rounding in that code is not checked. The rest of the step is.",
            f"the code that {outside_torch(gap)}",
        )

    def reduces_in_16_bits(self, dtype: torch.dtype, ranks: int, setting: str) -> None:
        self.once(
            "reduction",
            f"gradients are summed over {ranks:,} ranks in {name_of(dtype)}, which can round much of a rank's share"
            f" away. Set {setting}.",
            f"the sum over ranks in {name_of(dtype)}",
        )

    def quantization_is_not_judged(self) -> None:
        self.once(
            "quantization",
            "the model is quantized. Its 16-bit arithmetic is checked, but the error of quantization itself is not.",
            "quantization",
        )

    def policy_set_aside(self, path: str, new_path: str) -> None:
        self.once("earlier", f"{path} was an earlier run's, and is now {new_path}.")

    def logging_failed(self, error: Exception) -> None:
        hint = " Install `precision-guard[tensorboard]`." if isinstance(error, ImportError) else ""
        self.once("logging", f"logging failed ({type(error).__name__}: {error}).{hint} Training goes on.")

    def writing_failed(self, folder: str, error: Exception) -> None:
        self.once(
            "files",
            f"cannot write to {folder} ({error}). Training goes on, and checkpoints still carry the policy."
            " Free some space, or set `dirpath`.",
        )

    def scale_collapses(self, step: int, scale: float, skips: int) -> None:
        self.once(
            "collapse",
            f"step {step}: the loss scale is collapsing. It is down to {scale:g},"
            f" after {counted(skips, 'skipped step')}.\n"
            "  The gradients are growing, or overflow at any scale."
            " Check the learning rate, and `gradient_amax` for the layer.",
        )

    def overflow_ahead(self, step: int, forecast: Forecast, low_dtype: torch.dtype) -> None:
        self.once(
            "forecast",
            f"step {step}: `{forecast.layer}` will overflow {name_of(low_dtype)} in about"
            f" {rough_steps(forecast.steps_left)}, if its output keeps growing.\n"
            f"  It has {forecast.headroom:.1f} bits of headroom, and loses one every"
            f" {rough_steps(forecast.steps_per_bit)}. Nothing was changed.\n"
            "  Check the learning rate, the weight decay, and whether the layer lacks a normalization.",
        )

    def no_room(self) -> None:
        self.once(
            "memory",
            "a step ran out of memory while the guard held some, and was run again without its probes and copies."
            " To need less, narrow `layers` and `shadow_layers`.",
        )

    def cannot_judge_updates(self, optimizer: str, error: str) -> None:
        self.once(
            f"updates of {optimizer}",
            f"the updates of {optimizer} are not checked for rounding. Its arithmetic cannot be followed, and it"
            f" does not run on stand-ins of the weights ({error})."
            " Unless it compensates for rounding, load the model in fp32.",
            f"the updates of {optimizer}",
        )

    def scaler_will_refuse(self) -> None:
        self.once("fp16 weights", SCALER_REFUSES)

    def evaluates_in_fp32(self, name: str) -> None:
        self.once(name, f"`{name}` does not take the types of the promoted layers, so it runs in fp32.")
