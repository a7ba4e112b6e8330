"""The guard and its three parts, as users configure them."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.optim import Optimizer

from precision_guard import _options as check
from precision_guard._adapters.lightning.callback import GuardCallback
from precision_guard._adapters.own_loop import Loop, backend_for, loggers_of
from precision_guard._model.patches import is_patched
from precision_guard._numerics.formats import Precision
from precision_guard._options import DriftOptions, FallbackOptions, OnDrift, OnOverflow, Options, RangeOptions, combine
from precision_guard._policy import storage
from precision_guard._policy.search import Fallback, Scope


def _ranges(layers: object, exclude: object, every_n_steps: object, max_curves: object) -> RangeOptions:
    return RangeOptions(
        layers=None if layers is None else check.globs("layers", layers),
        exclude=check.globs("exclude", exclude),
        every_n_steps=check.positive("every_n_steps", every_n_steps),
        max_curves=check.positive("max_curves", max_curves),
    )


def _drift(
    shadow_layers: object, exclude: object, every_n_steps: object, on_drift: object, max_curves: object
) -> DriftOptions:
    return DriftOptions(
        shadow_layers=None if shadow_layers is None else check.globs("shadow_layers", shadow_layers),
        exclude=check.globs("exclude", exclude),
        every_n_steps=check.positive("every_n_steps", every_n_steps),
        on_drift=check.choice("on_drift", on_drift, OnDrift),
        max_curves=check.positive("max_curves", max_curves),
    )


def _fallback(
    on_overflow: object,
    fallback: object,
    scope: object,
    replay: object,
    policy: storage.PolicySource | None,
    patience: object,
    every_n_steps: object,
) -> FallbackOptions:
    return FallbackOptions(
        on_overflow=check.choice("on_overflow", on_overflow, OnOverflow),
        fallback=check.choice("fallback", fallback, Fallback),
        scope=check.choice("scope", scope, Scope),
        replay=check.flag("replay", replay),
        policy=storage.load(policy),
        patience=None if patience is None else check.positive("patience", patience),
        every_n_steps=check.positive("every_n_steps", every_n_steps),
    )


class _Guard(GuardCallback):
    """A callback that can also run in a loop of the user's, and in the Trainer of transformers."""

    _loop: Loop | None = None

    @contextmanager
    def loop(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        precision: Precision | None = None,
        scaler: torch.amp.GradScaler | None = None,
        fabric: Any = None,
        accelerator: Any = None,
        logger: Any = None,
    ) -> Iterator[Loop]:
        """Guard a training loop of your own.

        Args:
            model: Any `nn.Module`, on its device. It may be wrapped by DDP, Fabric or Accelerate.
            optimizer: Its optimizer, or a list of them.
            precision: As for the Trainer. `None` is `"32-true"`, which leaves the model's types alone.
            scaler: The loss scaler. `"16-mixed"` makes one where none is given, and `state_dict` then includes it.
            fabric: Supplies the precision, the scaler, the ranks and the loggers.
            accelerator: An `Accelerator`, which supplies the same, and the accumulation.
            logger: A logger of Lightning's, a `SummaryWriter`, or a list of them.

        Example::

            with guard.loop(model, optimizer, precision="16-mixed") as loop:
                for batch in loader:
                    loss = loop.backward(compute_loss, batch)
                    loop.step(max_norm=1.0)
        """
        if self._loop is not None:
            raise ValueError("This guard is already in a loop. Make one guard for each model.")
        backend = backend_for(model, optimizer, precision, scaler, fabric, accelerator)
        self._loop = loop = Loop(self._options, self._record, model, backend, loggers_of(logger, fabric, accelerator))
        finished = False
        try:
            yield loop
            finished = True
        finally:
            self._loop = None
            loop.close(finished=finished)

    def attach(self, trainer: Any) -> None:
        """Guard a `transformers.Trainer`, or a subclass such as TRL's, in all its later calls.

        Example::

            PrecisionGuard().attach(trainer)
            trainer.train()
        """
        if not all(hasattr(trainer, name) for name in ("callback_handler", "accelerator", "training_step")):
            raise ValueError(
                f"`attach` takes a transformers.Trainer, got {type(trainer).__name__}."
                " Give Lightning's Trainer the guard in `callbacks=`."
            )
        if is_patched(trainer, "training_step"):
            raise ValueError("This Trainer has a guard already. Attach one PrecisionGuard, once.")
        from precision_guard._adapters.hugging_face import TrainerAttachment  # transformers is optional.

        self._shared = TrainerAttachment(trainer, combine([self._options]), self._record)

    def _refuse_to_be_their_callback(self, *_: Any, **__: Any) -> None:
        raise ValueError(
            f"{type(self).__name__} cannot be among the `callbacks` of a transformers.Trainer, where a callback sees no"
            f" batch. Leave it out there, and call `{type(self).__name__}().attach(trainer)`."
        )

    on_init_end = on_train_begin = on_prediction_step = _refuse_to_be_their_callback

    @property
    def replaying(self) -> bool:
        """True while a step runs for a second time, so that it can skip its side effects."""
        return super().replaying if self._loop is None else self._loop.replaying

    # Lightning would refuse two guards with a message about state keys. It passes over a `state_dict` that looks
    # inherited, so that `setup` can give the better message.
    @functools.wraps(pl.Callback.state_dict)
    def state_dict(self) -> dict[str, Any]:
        if self._loop is not None:
            self._loop.store()
        if self._shared is not None and self._shared.guard is not None:
            self._shared.guard.store()
        return self._record.to_stored() if self._options.fallback or self._record.loop else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._record.resume(state_dict)
        if self._loop is not None:
            self._loop.resume()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loop": None}


class PrecisionGuard(_Guard):
    """Watches a 16-bit run, names the cause of each precision fault, and cures those that a wider type can.

    Args:
        layers: Layers whose ranges are measured and get curves, as globs on module names or class names.
            `None` measures all.
        exclude: Globs that are never measured or shadowed.
        shadow_layers: Layers recomputed in fp32 on every sampled step. `None` lets the guard pick. An empty list
            turns every fp32 comparison on sampled steps off.
        every_n_steps: Optimizer steps between samples. Non-finite steps are caught on every step.
        on_overflow: What to do about an overflow: promote and repeat the step, drop it, only report, or raise.
        on_drift: What to do about rounding, underflow or lost updates that make a finite step wrong: cure them, only
            report, or raise.
        fallback: The wider type. `"auto"` uses fp32 for layers, and bf16 for the whole step where that is enough.
        scope: `"layer"` promotes the least that cures the step, and `"model"` the whole step at once.
        replay: `False` never runs a step twice. A faulty step is dropped, and the next is diagnosed.
        policy: Promotions to start with: a dict, or the path of a `policy.json` or a checkpoint.
        dirpath: Where `policy.json` and `incidents.jsonl` go. The default is the run's own folder.
        patience: Incurable steps in a row after which `NumericalError` is raised. With `None`, bad batches never
            stop a run that has been training, and a run that cannot recover stops after 20.
        max_curves: How many layers get curves where none are named.
        save_steps: How many incidents have their step saved for `reproduce`. The file holds the batch. A
            `"raise"` always saves its step.

    Example::

        trainer = Trainer(precision="16-mixed", callbacks=[PrecisionGuard()])
    """

    def __init__(
        self,
        *,
        layers: Sequence[str] | str | None = None,
        exclude: Sequence[str] | str = (),
        shadow_layers: Sequence[str] | str | None = None,
        every_n_steps: int = 100,
        on_overflow: OnOverflow = "fallback",
        on_drift: OnDrift = "fallback",
        fallback: Fallback = "auto",
        scope: Scope = "layer",
        replay: bool = True,
        policy: Mapping[str, str] | str | os.PathLike | None = None,
        dirpath: str | os.PathLike | None = None,
        patience: int | None = None,
        max_curves: int = 24,
        save_steps: int = 0,
    ) -> None:
        options = Options(
            ranges=_ranges(layers, exclude, every_n_steps, max_curves),
            drift=_drift(shadow_layers, exclude, every_n_steps, on_drift, max_curves),
            fallback=_fallback(on_overflow, fallback, scope, replay, policy, patience, every_n_steps),
            dirpath=check.folder("dirpath", dirpath),
            save_steps=check.count("save_steps", save_steps),
        )
        super().__init__(options)


class RangeMonitor(_Guard):
    """Logs how much of the 16-bit range activations and gradients use. It never changes a run.

    Args:
        layers: Layers that are measured and get curves, as globs on module names or class names. `None` measures all.
        exclude: Globs that are never measured.
        every_n_steps: Optimizer steps between samples.
        max_curves: How many layers get curves where none are named.
    """

    def __init__(
        self,
        *,
        layers: Sequence[str] | str | None = None,
        exclude: Sequence[str] | str = (),
        every_n_steps: int = 100,
        max_curves: int = 24,
    ) -> None:
        super().__init__(Options(ranges=_ranges(layers, exclude, every_n_steps, max_curves)))


class DriftMonitor(_Guard):
    """Recomputes layers in fp32, logs their drift, and reports finite steps that are wrong. It never changes a run.

    Args:
        shadow_layers: Layers recomputed on every sampled step, as globs on module names or class names. `None` lets
            the monitor pick.
        exclude: Globs that are never shadowed.
        every_n_steps: Optimizer steps between samples.
        on_drift: What to do about a finite step that is wrong. `"fallback"` needs `OverflowFallback` beside it.
        dirpath: Where `incidents.jsonl` goes. The default is the run's own folder.
        max_curves: How many layers get curves where none are named.
    """

    def __init__(
        self,
        *,
        shadow_layers: Sequence[str] | str | None = None,
        exclude: Sequence[str] | str = (),
        every_n_steps: int = 100,
        on_drift: OnDrift = "warn",
        dirpath: str | os.PathLike | None = None,
        max_curves: int = 24,
    ) -> None:
        drift = _drift(shadow_layers, exclude, every_n_steps, on_drift, max_curves)
        super().__init__(Options(drift=drift, dirpath=check.folder("dirpath", dirpath)))


class OverflowFallback(_Guard):
    """Rolls back a step that overflowed, promotes the layer at fault, and repeats the step.

    Args:
        on_overflow: What to do about an overflow: promote and repeat the step, drop it, only report, or raise.
        fallback: The wider type. `"auto"` uses fp32 for layers, and bf16 for the whole step where that is enough.
        scope: `"layer"` promotes the least that cures the step, and `"model"` the whole step at once.
        replay: `False` never runs a step twice. A faulty step is dropped, and the next is diagnosed.
        policy: Promotions to start with: a dict, or the path of a `policy.json` or a checkpoint.
        dirpath: Where `policy.json` and `incidents.jsonl` go. The default is the run's own folder.
        patience: Incurable steps in a row after which `NumericalError` is raised. With `None`, bad batches never
            stop a run that has been training, and a run that cannot recover stops after 20.
        every_n_steps: Optimizer steps between checks for overflows that hide behind a finite result. A
            `DriftMonitor` beside it makes those checks on its own schedule.
    """

    def __init__(
        self,
        *,
        on_overflow: OnOverflow = "fallback",
        fallback: Fallback = "auto",
        scope: Scope = "layer",
        replay: bool = True,
        policy: Mapping[str, str] | str | os.PathLike | None = None,
        dirpath: str | os.PathLike | None = None,
        patience: int | None = None,
        every_n_steps: int = 100,
    ) -> None:
        options = _fallback(on_overflow, fallback, scope, replay, policy, patience, every_n_steps)
        super().__init__(Options(fallback=options, dirpath=check.folder("dirpath", dirpath)))
