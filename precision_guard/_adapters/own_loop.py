"""The guard in a training loop that the user writes, with plain torch, Fabric or Accelerate."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from precision_guard._adapters import deepspeed
from precision_guard._adapters.backends import Backend, Plain, ThroughAccelerate, ThroughFabric, UnderZero
from precision_guard._adapters.data_parallel import past_wrappers, sync_flags
from precision_guard._adapters.lightning.loggers import LoggerLog, WriterLog, run_folder
from precision_guard._cures.promotion import Promotions
from precision_guard._engine.guard import Guard
from precision_guard._engine.interface import Observer, Step, TrainingLoop
from precision_guard._model.optimizers import weights_of
from precision_guard._model.sites import step_boundary
from precision_guard._numerics.finite import gradients_of
from precision_guard._numerics.trees import map_tensors
from precision_guard._options import Options, check_device, combine
from precision_guard._reporting.console import Console
from precision_guard._reporting.incidents import When
from precision_guard._reporting.record import Record
from precision_guard._rollback.snapshot import Snapshot
from precision_guard._torch_internals import is_compiled, is_joined

# Calls of `step` after which an optimizer that has had no gradients is no longer waited for.
_LONGEST_ROUND = 32


# One call of the user's loss function, as a step of the engine.


def loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss", output) if isinstance(output, Mapping) else output
    if loss is None or (isinstance(loss, Tensor) and loss.numel() == 1):
        return loss
    got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
    raise ValueError(
        f"`compute_loss` must return the loss as one number in a tensor, or a mapping with that under 'loss', or None."
        f" It gave {got}."
    )


@dataclass(kw_only=True)
class LoopStep(Step):
    name: str = "compute_loss"
    compute_loss: Callable[[Any], Any]
    backend: Backend
    promotions: Promotions
    wrappers: list[DistributedDataParallel]
    keys: Iterable[str] | None
    """Of the mapping that this function returned the last time, if it did."""

    def _output(self) -> tuple[Any, Tensor | None]:
        with self.backend.forward_context():
            output = step_boundary(self.promotions.call, self.compute_loss, self.batch)
        return output, loss_in(output)

    def run(self, observer: Observer) -> Any:
        observer.keep_gradients()
        output, loss = observer.call(self._output)
        if loss is not None:
            self.backend.backward(loss)
        observer.check([] if loss is None else [loss])
        return map_tensors(Tensor.detach, output)

    def muted(self) -> AbstractContextManager[None]:
        return past_wrappers(self.wrappers)

    def ends_window(self) -> bool:
        return False

    def stand_in(self) -> Any:
        nan = torch.tensor(math.nan, device=self.backend.device)
        return nan if self.keys is None else dict.fromkeys(self.keys, nan)

    def save(self, results: Snapshot, progress: Snapshot) -> None:
        progress += sync_flags(self.wrappers)


# What `guard.loop` yields.


@dataclass(kw_only=True)
class _OwnLoop(TrainingLoop):
    backend: Backend
    steps: int = 0

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.backend.optimizers

    @property
    def log_step(self) -> int:
        return self.steps

    @property
    def when(self) -> When:
        return When(self.steps)


def _log(logger: Any) -> LoggerLog | WriterLog:
    if hasattr(logger, "log_metrics"):
        return LoggerLog(logger)
    if hasattr(logger, "add_histogram_raw"):
        return WriterLog(logger)
    raise ValueError(f"`logger` must be a logger of Lightning's or a SummaryWriter, got {logger!r}.")


def backend_for(
    model: nn.Module, optimizer: Any, precision: str | None, scaler: Any, fabric: Any, accelerator: Any
) -> Backend:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not isinstance(model, nn.Module):
        raise ValueError(f"`model` must be an nn.Module, got {type(model).__name__}.")
    zero = next(filter(None, map(deepspeed.zero_of, model.modules())), None)
    if zero is not None and fabric is None and accelerator is None:
        raise ValueError("With DeepSpeed, `guard.loop` needs `fabric=` or `accelerator=`.")
    if not optimizers or not (zero or all(isinstance(one, Optimizer) for one in optimizers)):
        raise ValueError(f"`optimizer` must be a torch.optim.Optimizer, or a list of them, got {optimizer!r}.")
    if fabric is None and accelerator is None:
        return Plain(model, optimizers, precision, scaler)
    if fabric is not None and accelerator is not None:
        raise ValueError("Give `fabric` or `accelerator`, not both.")
    if not (precision is None and scaler is None):
        name = "accelerator" if fabric is None else "fabric"
        raise ValueError(f"`{name}` supplies the precision and the scaler. Leave `precision` and `scaler` out.")
    backend = (
        ThroughAccelerate(model, optimizers, accelerator)
        if fabric is None
        else ThroughFabric(model, optimizers, fabric)
    )
    return backend if zero is None else UnderZero(backend, zero)


def loggers_of(logger: Any, fabric: Any, accelerator: Any) -> list[Any]:
    if logger is not None:
        return list(logger) if isinstance(logger, list | tuple) else [logger]
    if accelerator is not None and accelerator.is_main_process:
        return [tracker.tracker for tracker in accelerator.trackers if tracker.name == "tensorboard"]
    return [] if fabric is None else list(fabric.loggers)


class Loop:
    """Runs the passes and the updates of a training loop under guard."""

    def __init__(
        self, options: Options, record: Record, model: nn.Module, backend: Backend, loggers: list[Any]
    ) -> None:
        logs = [_log(logger) for logger in loggers]
        options = combine([options])
        check_device(options, backend.device)
        self._loop = _OwnLoop(
            module=backend.module,
            device=backend.device,
            precision=backend.precision,
            ranks=backend.ranks,
            scaler=backend.scaler,
            logs=logs,
            uncast_buffers=backend.uncast_buffers,
            is_compiled=is_compiled(model),
            shards=backend.zero,
            own_scale=backend.zero,
            backend=backend,
        )
        folder = options.dirpath or run_folder(loggers if backend.ranks.rank == 0 else [], os.getcwd())
        self._options = options
        self._record = record
        self._backend = backend
        self._console = Console(backend.ranks.rank == 0)
        self._guard = Guard(self._loop, options, record, self._console, folder)
        self._wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self._keys: dict[Hashable, list[str] | None] = {}
        """For each loss function so far, those of the mapping that it returns."""
        self._idle_for: dict[Optimizer, int] = {}
        self._in_this_round: set[Optimizer] = set()
        self._has_gradients = False
        self._is_open = True
        self.resume()

    def backward(self, compute_loss: Callable[[Any], Any], batch: Any) -> Any:
        """Run `compute_loss(batch)` and its backward pass, and return its result, detached. Call again to accumulate.

        It may be run more than once. It returns the loss, or a mapping with a `"loss"`. `None` leaves the batch out.
        """
        self._check_open()
        backend, kind = self._backend, self._guard.session.state.add_function(compute_loss)
        if any(map(is_joined, self._wrappers)):
            self._guard.allow_uneven_steps()
        step = LoopStep(
            batch=backend.cast(batch),
            raw_batch=batch if backend.casts else None,
            kind=kind if len(backend.optimizers) > 1 else None,
            optimizers=backend.optimizers,
            repeatable=self._options.replay,
            compute_loss=compute_loss,
            backend=backend,
            promotions=self._guard.session.promotions,
            wrappers=self._wrappers,
            keys=self._keys.setdefault(kind, None),
        )
        with self._guard.updates.tracking(lambda: False) or nullcontext():
            output = self._guard.train(step)
        self._keys[kind] = list(output) if isinstance(output, Mapping) else None
        self._has_gradients |= loss_in(output) is not None
        return output

    def step(self, *, max_norm: float | None = None) -> bool:
        """Unscale the gradients, clip them to `max_norm` if given, step, update the scale, and zero the gradients.

        Of several optimizers, those step that have gradients. Returns whether the update was applied.
        """
        self._check_open()
        if max_norm is not None and not (isinstance(max_norm, int | float) and max_norm > 0):
            raise ValueError(f"`max_norm` must be a number above zero, or None, got {max_norm!r}.")
        if max_norm is not None and self._backend.zero is not None:
            raise ValueError(
                'DeepSpeed clips by itself. Leave `max_norm` out, and set "gradient_clipping" in its config.'
            )
        if not self._backend.ends_window():
            return False
        everyone, scaler = self._backend.optimizers, self._backend.scaler
        active = [
            one for one in everyone if self._has_gradients and (len(everyone) == 1 or gradients_of(weights_of(one)))
        ]
        # Only the scaler knows whether it skips such a window, and asking it costs a sync.
        scale = scaler.get_scale() if scaler is not None and self._guard.may_be_skipped else None
        self._guard.note_gradient_norms()
        with self._guard.updates.tracking(lambda: True) or nullcontext():
            for optimizer in active:
                apply = partial(self._apply, optimizer, active, max_norm)
                is_last = optimizer is active[-1]
                self._guard.update(optimizer, apply, lambda: None, updates_scale=is_last)
        window = self._guard.close_window()
        if not window.applied:
            self._backend.pass_over()
        for optimizer in everyone:
            optimizer.zero_grad(set_to_none=True)
        self._has_gradients = False
        self._count_step(active)
        return window.applied and (scale is None or scaler.get_scale() >= scale)

    def _apply(
        self, optimizer: Optimizer, active: list[Optimizer], max_norm: float | None, checked: Callable[[], None]
    ) -> None:
        checked()
        if max_norm is not None and optimizer is active[0]:
            self._backend.clip(active, max_norm)
        self._backend.step(optimizer, is_last=optimizer is active[-1])

    def _count_step(self, active: list[Optimizer]) -> None:
        """Optimizers that take turns, as a GAN's do, share a step. Otherwise only one of them would ever be sampled."""
        idle_for = {optimizer: calls + 1 for optimizer, calls in self._idle_for.items() if calls < _LONGEST_ROUND}
        self._idle_for = idle_for | dict.fromkeys(active, 0)
        self._in_this_round.update(active)
        if not active or self._in_this_round.issuperset(self._idle_for):
            self._loop.steps += 1
            self._in_this_round.clear()

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("This loop has ended. Use it inside `with guard.loop(...) as loop:`.")

    @property
    def replaying(self) -> bool:
        return self._guard.session.replaying

    def store(self) -> None:
        """Put into the record what only this loop knows."""
        self._guard.store()
        self._record.loop = {"steps": self._loop.steps}
        if self._backend.makes_scaler:
            self._record.loop["scaler"] = self._backend.scaler.state_dict()

    def resume(self) -> None:
        self._guard.start(has_resumed=True)  # It resets the record of another model.
        self._loop.steps = int(self._record.loop.get("steps", 0))
        if self._backend.makes_scaler and self._record.loop.get("scaler"):
            self._backend.scaler.load_state_dict(self._record.loop["scaler"])

    def close(self, *, finished: bool) -> None:
        self._is_open = False
        try:
            if finished and not self._keys:
                self._console.watched_no_step()
            if finished:
                self._guard.end_training()
            else:
                self._guard.publish_last()
        finally:
            self.store()
            self._guard.close(trained=True)
