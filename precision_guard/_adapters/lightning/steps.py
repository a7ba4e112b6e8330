"""A Trainer's batches as steps of the engine: of automatic and of manual optimization, and of evaluation."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard._adapters.data_parallel import past_wrappers, sync_flags, wrappers_in
from precision_guard._adapters.lightning import internals
from precision_guard._cures.accumulators import Accumulators, MixedDtypes
from precision_guard._engine.interface import Observer, Step
from precision_guard._model.optimizers import StepPatch, nested
from precision_guard._model.patches import do_nothing, patched
from precision_guard._numerics.finite import returned
from precision_guard._rollback.snapshot import SavedDict, Snapshot, clones
from precision_guard._rollback.state import ModelState
from precision_guard._rollback.walk import snapshot_of
from precision_guard._torch_internals import scaler_state

_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
METHODS = ("validation_step", "test_step", "predict_step")


# Keeping a trial from the Trainer's loggers, and from the hooks around the backward pass.


class _Muted:
    """Passes for a logger, or for its experiment. It can be read, and its methods do nothing."""

    def __init__(self, target: Any) -> None:
        vars(self)["_target"] = target

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        return _Muted(value) if name == "experiment" else do_nothing if callable(value) else value

    def __getitem__(self, key: Any) -> "_Muted":
        return _Muted(self._target[key])

    __setitem__ = __setattr__ = do_nothing


@contextmanager
def _patched_hooks(trainer: Any, hook_names: Iterable[str], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wraps these hooks of the LightningModule and of each callback."""
    wrappers = dict.fromkeys(hook_names, wrapper)
    with ExitStack() as stack:
        for owner in (trainer.lightning_module, *trainer.callbacks):
            stack.enter_context(patched(owner, **wrappers))
        yield


@contextmanager
def muted(trainer: Any) -> Iterator[None]:
    loggers = trainer.loggers
    with _patched_hooks(trainer, _HOOKS, do_nothing), ExitStack() as stack:
        stack.callback(setattr, trainer, "loggers", loggers)
        trainer.loggers = list(map(_Muted, loggers))
        yield


# What the steps of a Trainer share, and the training step of automatic optimization.


def _schedulers_in(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in vars(scheduler).values():
        for item in value if isinstance(value, list | tuple) else ():
            if hasattr(item, "optimizer"):
                yield from _schedulers_in(item)


def _call_with_mixed_dtypes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with MixedDtypes():
        return original(*args, **kwargs)


@dataclass(kw_only=True)
class TrainerStep(Step):
    trainer: Any
    accumulators: Accumulators | None = None

    def save(self, results: Snapshot, progress: Snapshot) -> None:
        trainer = self.trainer
        results += map(SavedDict, internals.logging_state(trainer, trains=self.trains))
        if self.trains:
            loop = trainer.fit_loop.epoch_loop
            manual, automatic = loop.manual_optimization, loop.automatic_optimization
            counts = manual.optim_step_progress if self.updates_itself else automatic.optim_progress.optimizer.zero_grad
            progress += [SavedDict(vars(counts.total)), SavedDict(vars(counts.current))]
            for config in trainer.lr_scheduler_configs:
                progress += [SavedDict(vars(scheduler)) for scheduler in _schedulers_in(config.scheduler)]
        if trainer.strategy.model is not trainer.lightning_module:
            progress += sync_flags([trainer.strategy.model])

    @contextmanager
    def muted(self) -> Iterator[None]:
        with muted(self.trainer), past_wrappers(wrappers_in(self.trainer.strategy.model)):
            yield

    def discard(self) -> None:
        super().discard()
        internals.forget_step_values(self.trainer)

    def observed(self, observer: Observer, function: Callable[[], Any]) -> Any:
        """Calls the function that runs the step."""
        module = self.trainer.lightning_module
        hook = internals.current_hook(module)
        if self.accumulators:
            hook_names = (*_HOOKS, "on_before_optimizer_step")
            function = _patched_hooks(self.trainer, hook_names, _call_with_mixed_dtypes)(function)
        try:
            if not observer.rejoins:
                return function()
            with patched(module, **{self.name: observer.call}):
                return function()
        except BaseException:  # Lightning then forgets to reset it.
            internals.set_current_hook(module, hook)
            raise


@dataclass(kw_only=True)
class AutomaticStep(TrainerStep):
    closure: Any
    """Lightning's: it runs the step, zeroes the gradients and runs the backward pass."""

    def run(self, observer: Observer) -> Any:
        if not internals.zeroes_gradients(self.closure):
            observer.keep_gradients()
        result = self.observed(observer, self.closure.closure)
        observer.check([] if result.loss is None else [result.loss])
        return result

    def ends_window(self) -> bool:
        return not internals.is_accumulating(self.trainer)

    def stand_in(self) -> Any:
        return self.trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls(torch.tensor(math.nan))


# The training step of manual optimization, which calls `backward` and its optimizers itself.


def _given(loss: Any) -> Any:
    return loss


def _resumed(paused: Callable[[bool], Any], closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with paused(False):
        return closure(*args, **kwargs)


@dataclass(kw_only=True)
class ManualStep(TrainerStep):
    original: Callable[[], Any]
    """The strategy's `training_step`, with its arguments."""
    following_update: Callable[[Optimizer], AbstractContextManager[None]]
    """As `UpdateWatch.following_update`."""
    updates_itself: bool = True

    def save(self, results: Snapshot, progress: Snapshot) -> None:
        super().save(results, progress)
        if (scaler := getattr(self.trainer.precision_plugin, "scaler", None)) is not None:
            if not scaler_state(scaler):  # So that a step which unscales by itself can be tried.
                scaler.scale(torch.zeros((), device=self.trainer.strategy.root_device))
            progress += snapshot_of(scaler)

    @contextmanager
    def muted(self) -> Iterator[None]:
        def only_closure(_: Any, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
            return closure()

        with super().muted(), patched(self.trainer.strategy, optimizer_step=only_closure):
            yield

    @contextmanager
    def _updating_if(self, may_update: Callable[[Optimizer], bool], paused: Callable[[bool], Any]) -> Iterator[None]:
        """Holds back the updates that are not allowed, also those that go past Lightning's wrapper of an optimizer."""

        def step(optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            closure = args[0] if args else kwargs.get("closure")
            if not may_update(optimizer):
                loss = None if closure is None else closure()
                if closure is None or not may_update(optimizer):  # Hooks in the closure may have mended the gradients.
                    return loss
                closure = partial(_given, loss)
            if callable(closure):
                resumed = partial(_resumed, paused, closure)
                args, kwargs = ((resumed, *args[1:]), kwargs) if args else (args, kwargs | {"closure": resumed})
            with paused(True), self.following_update(optimizer):
                return original(*args, **kwargs)

        patches = [
            StepPatch(one, partial(step, optimizer)) for optimizer in self.optimizers for one in nested(optimizer)
        ]
        try:
            yield
        except BaseException:
            internals.untoggle(self.trainer.lightning_module)
            raise
        finally:
            for patch in patches:
                patch.remove()

    def run(self, observer: Observer) -> Any:
        def backward(original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            observer.keep_gradients()
            result = original(loss, *args, **kwargs)
            observer.check([loss])
            return result

        updates = self._updating_if(observer.may_update, observer.recording_paused)
        with patched(self.trainer.strategy, backward=backward), updates:
            return self.observed(observer, self.original)


# Validation, test and predict steps. Their results are what they return, log or add to a metric.


class _Totals:
    """What a step can add to: the running sums behind `self.log` and the metrics."""

    def __init__(self, trainer: Any, model: ModelState, *, is_compared: bool) -> None:
        """Integers are of use only for a comparison with fp32."""
        self._trainer = trainer
        self._model = model
        self._is_compared = is_compared
        sums = self._sums()
        self._before = dict(zip(sums, clones([value.detach() for value in sums.values()]), strict=True))
        self._counts = self._batch_sizes() if is_compared else {}

    def _sums(self) -> dict[Any, Tensor]:
        logged = {
            key: getattr(result, "value", None) for key, result in internals.logged_results(self._trainer).items()
        }
        found = (
            (key, value) for key, value in (logged | self._model.metric_values()).items() if isinstance(value, Tensor)
        )
        return {k: v for k, v in found if v.is_floating_point() or (self._is_compared and v.dtype is not torch.bool)}

    def _batch_sizes(self) -> dict[Any, Tensor]:
        """Returns the total size of all batches so far, by which a logged mean is weighted."""
        results = internals.logged_results(self._trainer).items()
        return {key: result.cumulated_batch_size for key, result in results if hasattr(result, "cumulated_batch_size")}

    def added(self) -> list[Tensor]:
        """Returns what has been added. What was not finite already counts as zero."""
        found, counts = [], self._batch_sizes() if self._is_compared else {}
        for key, value in self._sums().items():
            if (old := self._before.get(key)) is not None and old.shape == value.shape:
                old = old.to(value.device)
                value = torch.where(old.isfinite() | (value.isnan() & ~old.isnan()), value - old, 0)
            found.append(value / (counts[key] - self._counts.get(key, 0)).clamp(min=1) if key in counts else value)
        return found


@dataclass(kw_only=True)
class EvaluationStep(TrainerStep):
    original: Callable[[], Any]
    """The strategy's method, with its arguments."""
    model: ModelState
    trains: bool = False

    def run(self, observer: Observer) -> Any:
        totals, results = None, []
        with observer.attempt:
            totals = _Totals(self.trainer, self.model, is_compared=observer.is_recording)
        output = self.observed(observer, self.original)
        with observer.attempt:
            results = [] if totals is None else returned(output) + totals.added()
        observer.check(results)
        return output
