"""A model in one precision and under a policy. The guard, the audit and `reproduce` each work through a session.

    session = Session(model, device, "bf16-mixed")
    step.rollback = session.save(step, Depth.FIRST)
    is_curable = session.trial(step, ALL_FP32).is_sound

A trial is the real step, run again from its start under the tape, and then taken back. It reaches no logger and none of
the loop's hooks, goes past DDP, and steps no optimizer.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_guard import _torch_internals as internals
from precision_guard._cures.promotion import Promotions
from precision_guard._cures.stand_ins import attach_uncast
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._diagnosis.weights import NarrowBuffers
from precision_guard._engine.interface import Observer, OwnScale, Step
from precision_guard._model.boundary import SILENT, Boundary
from precision_guard._model.hooks import unrecorded
from precision_guard._model.layers import Layers, parameters_of
from precision_guard._model.memory import get_spare_bytes, saved_on_the_host
from precision_guard._model.ranks import ALONE, PeerFailed, Ranks
from precision_guard._model.sites import Site, site_of_error, step_boundary
from precision_guard._numerics.finite import gradients_of
from precision_guard._numerics.formats import LOW_DTYPES, PRECISIONS, bf16_is_wider
from precision_guard._numerics.trees import named_tensors
from precision_guard._options import FallbackOptions
from precision_guard._policy.policy import Policy
from precision_guard._policy.search import Ladder
from precision_guard._probes.health import UNCHECKED, Health, check_results, check_training
from precision_guard._probes.measurements import Measurements
from precision_guard._probes.recording import ConstantClamp, Recording, RefusedConstant
from precision_guard._probes.sample import Plan, Sample
from precision_guard._rollback.rollback import Rollback, Unrepeatable
from precision_guard._rollback.shards import Shards
from precision_guard._rollback.snapshot import GlobalGenerators, SavedDict, Snapshot, with_copies
from precision_guard._rollback.state import Depth, ModelState
from precision_guard._tape.gathering import ShardedWeights
from precision_guard._torch_internals import scaler_state, set_scale

# A scale that has fallen to this share of one that worked is collapsing. Ordinarily it moves within a factor of four.
COLLAPSED = 2.0**-8
Watch = Callable[[], AbstractContextManager[Any]]
"""Makes a context for a pass."""


# What the loss scaler does and does not tell.


class Scaling:
    """Counts skipped steps on the device, so that only `read` costs a host sync."""

    def __init__(self, scaler: Any, own_scale: OwnScale | None = None) -> None:
        """`own_scale` counts where there is no scaler."""
        self._own = own_scale
        self.is_on = scaler is not None and scaler.is_enabled()
        self._scaler: Any = scaler if self.is_on else None
        self._skips: Tensor | None = None
        self._steps = 0
        self._worked = 0.0

    def make_scale(self, device: torch.device) -> None:
        """The scaler makes it when it is first used. A replay can change it only if it is older than the tape."""
        if self._scaler is not None and not scaler_state(self._scaler):
            self._scaler.scale(torch.zeros((), device=device))

    @contextmanager
    def at(self, scale: float | None, device: torch.device) -> Iterator[None]:
        """Gives the scaler another scale for a while, in a tensor of its own that nothing changes later."""
        self.make_scale(device)
        with ExitStack() as stack:
            if (own := self.tensor()) is not None:
                stack.callback(set_scale, self._scaler, own)
                set_scale(self._scaler, own.clone() if scale is None else torch.full_like(own, scale))
            elif self._own is not None and scale not in (None, self._own.loss_scale):
                stack.callback(setattr, self._own, "loss_scale", self._own.loss_scale)
                self._own.loss_scale = scale or 1.0
            yield

    @property
    def skips_overflows(self) -> bool:
        return self.is_on or self.value() > 1

    def tensor(self) -> Tensor | None:
        return None if self._scaler is None else next(iter(scaler_state(self._scaler)), None)

    def copy_of_scale(self) -> Tensor | None:
        return None if (scale := self.tensor()) is None else scale.clone()

    def for_a_sample(self) -> Tensor | None:
        if self.is_on or (scale := self.value()) == 1:
            return self.copy_of_scale()
        return torch.tensor(scale, dtype=torch.float32, device="cpu")

    def value(self) -> float:
        if self._scaler is not None:
            return float(self._scaler.get_scale())
        return 1.0 if self._own is None else self._own.loss_scale

    def stepped(self, scale_before: Tensor) -> None:
        skipped = scaler_state(self._scaler)[0] < scale_before
        self._skips = skipped.float() if self._skips is None else self._skips.add_(skipped)
        self._steps += 1

    def read(self) -> tuple[float, int]:
        """The scale, and the steps skipped since the last reading."""
        if self._skips is None:
            return self.value(), 0
        scale, skips = torch.stack([scaler_state(self._scaler)[0].reshape(()), self._skips.reshape(())]).tolist()
        if self._steps > skips:
            self._worked = max(self._worked, scale)
        self._skips = None
        self._steps = 0
        return scale, int(skips)

    def is_collapsing(self, scale: float) -> bool:
        return scale < 1 or scale <= COLLAPSED * self._worked


# A model in one precision and under a policy. The guard, the audit and `reproduce` each work through a session.


def _low_dtype(module: nn.Module, precision: str) -> torch.dtype | None:
    """Returns the precision's 16-bit type, or else the one in which FSDP computes, or else that of the weights."""
    computed = (internals.fsdp_compute_dtype(child) for child in module.modules())
    held = (parameter.dtype for parameter in module.parameters())
    return next((dtype for dtype in chain([PRECISIONS.get(precision)], computed, held) if dtype in LOW_DTYPES), None)


class Session:
    """Holds what all passes of a model's steps share. The keyword arguments are mostly those of a `TrainingLoop`."""

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        precision: str,
        *,
        scaling: Scaling,
        options: FallbackOptions | None = None,
        uncast_buffers: Mapping[str, Tensor] | None = None,
        stateful: Sequence[Any] = (),
        callbacks: Sequence[Any] = (),
        shards: Shards | None = None,
        is_wrapped_compiled: bool = False,
        attempt: Boundary = SILENT,
    ) -> None:
        options = options or FallbackOptions()
        low_dtype = _low_dtype(module, precision) or (shards.autocast_dtype if shards else None)
        self.device = device
        self.scaling = scaling
        self.attempt = attempt
        self.uncast_buffers = uncast_buffers or {}
        self.uses_16_bits = low_dtype is not None
        self.low_dtype = low_dtype or torch.float16
        """An fp32 run is measured against fp16, whose range is the smaller."""
        self.casts = PRECISIONS.get(precision) in LOW_DTYPES and precision.endswith("true")
        self.layers = Layers(module)
        self.promotions = Promotions(self.layers, device, attempt)
        self.ladder = Ladder(self.layers, options.fallback, options.scope, bf16_is_wider(self.low_dtype, device))
        self.state = ModelState(module, stateful, shards, callbacks)
        self.narrow_buffers = NarrowBuffers(self.layers)
        self.replaying = False
        self.has_unseen_writes = False
        """Whether a tape has missed a write, so that the next ones look for it."""
        self._calls_compiled_code = is_wrapped_compiled
        self.is_compiled = is_wrapped_compiled or any(map(internals.is_compiled, self.state.modules))
        self._needs_dynamo = False
        """Whether the step has an operator such as `torch.cond`, which fails where compiled code is turned off."""

    def refresh(self) -> None:
        """Takes in the layers and the buffers that have come and gone."""
        if self.state.is_outdated():
            self.promotions.refresh()
            self.narrow_buffers = NarrowBuffers(self.layers)
        self.state.refresh()
        self.is_compiled = self._calls_compiled_code or any(map(internals.is_compiled, self.state.modules))

    def note_compiled_code(self) -> None:
        """Takes note that the step calls a compiled function, though no module is compiled."""
        self._calls_compiled_code = self.is_compiled = True

    @property
    def takes_function_modes(self) -> bool:
        return not self.is_compiled and self.layers.takes_function_modes

    @contextmanager
    def repeating(self) -> Iterator[None]:
        before = self.replaying
        self.replaying = True
        try:
            yield
        finally:
            self.replaying = before

    def conditions(self, step: Step, *, is_recorded: bool) -> AbstractContextManager[None]:
        """Returns the context in which a pass has the cures of the policy."""
        if step.raw_batch is not None and self.promotions.policy.reads_uncast_batch:
            attach_uncast(step.batch, step.raw_batch)
        return self.promotions.conditions(is_recorded=is_recorded, may_compile=is_recorded or self.is_compiled)

    def save(self, step: Step, depth: Depth = Depth.ORDINARY) -> Rollback:
        results = Snapshot()
        progress = Snapshot([GlobalGenerators(self.device)])
        for optimizer in step.optimizers:  # The step may set a learning rate.
            for group in optimizer.param_groups:
                progress.append(SavedDict(group))
                if isinstance(group.get("lr"), Tensor):
                    progress += with_copies([group["lr"]])
        step.save(results, progress)
        batch = step.batch if step.repeatable else None
        rollback = Rollback(self.state, depth, step.name, batch, step.optimizers, results, progress)
        rollback.model.append(SavedDict(self.promotions.accumulators.exact_values))
        return rollback

    def check(self, losses: Sequence[Tensor], parameters: list[Tensor], raised: bool, ranks: Ranks) -> Health:
        """Checks the loss and the gradients of a backward pass."""
        gradients = gradients_of(parameters)
        if parameters and self.state.is_sharded:
            gradients += self.state.shards.gradients()
        buffers = self.narrow_buffers.tensors() if self.narrow_buffers.watched else []
        return check_training(
            losses, gradients, buffers, raised=raised, device=self.device, ranks=ranks, attempt=self.attempt
        )

    def recording(self, step: Step, before_collective: Callable[[], None] | None = None) -> Recording:
        can_gather = self.state.is_sharded and not step.updates_itself
        return Recording(
            self.layers,
            step.parameters,
            step.batch,
            verifies=self.has_unseen_writes,
            before_collective=before_collective,
            sharded=ShardedWeights(self.layers.root) if can_gather else None,
        )

    def recorded(
        self,
        step: Step,
        recording: Recording,
        ranks: Ranks,
        *,
        output: Any,
        health: Health,
        has_loss: bool,
        error: Exception | None,
        refused: Sequence[RefusedConstant],
        scale: float,
    ) -> RecordedStep:
        """Gathers what a diagnosis needs of the pass that has just run. Its policy must still be in force."""
        with self.attempt:
            recording.add_stored(self.state.held_tensors(step.optimizers) if error is None else ())
        return RecordedStep(
            layers=self.layers,
            batch=recording.batch,
            raw_batch=dict(named_tensors(step.raw_batch, "batch")),
            uncast_buffers=self.uncast_buffers,
            trained=step.parameters,
            optimizers=step.optimizers,
            low_dtype=self.low_dtype,
            ranks=ranks,
            policy=self.promotions.policy,
            scale=scale,
            scale_tensor=self.scaling.tensor(),
            tape=recording.recorder.tape,
            sharded=recording.sharded,
            real=recording.real,
            stored=recording.stored,
            held=recording.held,
            output=output,
            health=health,
            is_empty=bool(step.parameters) and not has_loss,
            error=error,
            error_site=Site() if error is None else site_of_error(error, self.layers),
            refused=refused,
        )

    def trial(
        self,
        step: Step,
        policy: Policy,
        scale: float | None = None,
        *,
        ranks: Ranks = ALONE,
        watches: Sequence[Watch] = (),
        is_needed: bool = True,
        keeps_traceback: bool = False,
    ) -> RecordedStep:
        """Runs a step again, with no lasting effect. All of `ranks` must call it, inside `ranks.together`.

        Args:
            step: It must have been saved.
            policy: To run it under.
            scale: The loss scale, if it is not the scaler's.
            ranks: Those that take the step together.
            watches: Each is entered around the pass.
            is_needed: Otherwise `Unrepeatable` is raised if the step may use an iterator or the like.
            keeps_traceback: Of an exception. Even a cleared one holds device memory until the next collection.
        """
        if step.rollback is None:
            raise RuntimeError("the state before the step could not be saved")
        stream = next(filter(None, ranks.gather(step.rollback.stream())), None)
        if stream is not None and not is_needed:
            raise Unrepeatable(stream)
        parameters = list(dict.fromkeys([*parameters_of(self.layers.root), *step.parameters]))
        with (
            step.rollback.aside(parameters),
            self.repeating(),
            self.promotions.trying(policy, writes_weights=False),
            self.scaling.at(scale, self.device),
        ):
            tried = self._record(step, ranks, parameters, watches)
            step.note_pass(tried.tape, is_whole=tried.error is None or bool(tried.refused))
        frames = [] if tried.error is None else traceback.extract_tb(tried.error.__traceback__)
        if not self._needs_dynamo and ranks.any(any(internals.HIGHER_ORDER_FOLDER in f.filename for f in frames)):
            self._needs_dynamo = True
            return self.trial(step, policy, scale, ranks=ranks, watches=watches, keeps_traceback=keeps_traceback)
        for error in filter(None, [tried.error, *(constant.error for constant in tried.refused)]):
            traceback.clear_frames(error.__traceback__)  # They hold the pass's activations.
            if not keeps_traceback:
                error.__traceback__ = error.__context__ = error.__cause__ = None
        return tried

    def _record(self, step: Step, ranks: Ranks, parameters: list[Tensor], watches: Sequence[Watch]) -> RecordedStep:
        rendezvous = _Rendezvous(ranks)
        clamp = ConstantClamp(self.layers)
        scale = self.scaling.value()
        recording = self.recording(step, before_collective=rendezvous.before_collective)
        observer = _TrialObserver(self, step, recording)
        output = None
        error = None
        try:
            with ExitStack() as stack:
                stack.enter_context(step.muted())
                stack.enter_context(self.conditions(step, is_recorded=True))
                # The other half is for the temporaries of the backward pass.
                stack.enter_context(saved_on_the_host(self.device, parameters, get_spare_bytes(self.device) // 2))
                if not self._needs_dynamo:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(recording.recorder)
                if self.layers.takes_function_modes:
                    stack.enter_context(clamp)
                for watch in watches:
                    stack.enter_context(watch())
                output = step_boundary(step.run, observer)
        except Exception as caught:
            self.state.shards.note_error()
            if isinstance(caught, PeerFailed):
                raise
            error = caught
        rendezvous.end()
        error = error or next((constant.error for constant in clamp.refused), None)
        health = observer.health._replace(raised=error is not None).on_all(ranks)
        return self.recorded(
            step,
            recording,
            ranks,
            output=output,
            health=health,
            has_loss=not ranks.any(not observer.has_loss),
            error=error,
            refused=clamp.refused,
            scale=scale,
        )

    def sampled_trial(self, step: Step, scale: float, *watches: Watch) -> tuple[RecordedStep, Measurements]:
        """Runs a trial that measures all that the detectors look at. It is for the audit and `reproduce`."""
        plan = Plan(
            low_dtype=self.low_dtype,
            ranges=self.layers.names,
            reference=True,
            buffers_were_cast=bool(self.uncast_buffers),
            uses_16_bits=True,
        )
        sample = Sample(plan, self.layers, SILENT, step.raw_batch)
        tried = self.trial(
            step, self.promotions.policy, scale, watches=[*watches, sample.watching], keeps_traceback=True
        )
        measured = sample.finish(torch.tensor(tried.health.loss), torch.tensor(tried.scale), ALONE)
        return tried, replace(measured, overflowed=self.low_dtype is torch.float16)  # Its tape will tell.


class _TrialObserver(Observer):
    """Checks a trial on this rank alone, and lets no optimizer step."""

    is_recording = True

    def __init__(self, session: Session, step: Step, recording: Recording) -> None:
        self.health = UNCHECKED
        self.has_loss = False
        self.attempt = session.attempt
        self._session = session
        self._step = step
        self._recording = recording

    def check(self, results: Sequence[Tensor]) -> None:
        with internals.without_function_modes(), internals.without_autocast(), unrecorded:
            self._recording.add_results(results)
            if parameters := self._step.parameters:
                self.has_loss |= bool(results)
                self.health = self.health.then(self._session.check(results, parameters, False, ALONE))
            else:
                self.health = check_results(results, self.attempt)

    def may_update(self, optimizer: Optimizer) -> bool:
        return False


class _Rendezvous:
    """Has the ranks meet before each collective of a trial and at its end, so one that raises leaves none waiting."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._is_over = False

    def before_collective(self) -> None:
        self._is_over = self._is_over or self._ranks.any(False)
        if self._is_over:
            raise RuntimeError("the pass has ended on another rank")

    def end(self) -> None:
        if not self._is_over:
            self._ranks.any(True)
