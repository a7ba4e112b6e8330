"""The callback that the guard and its three parts all are."""

import uuid
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import lightning.pytorch as pl
from lightning.pytorch import Trainer

from precision_guard._adapters import pickling
from precision_guard._adapters.lightning.attachment import Attachment
from precision_guard._adapters.lightning.namespaces import Callback
from precision_guard._engine.guard import Guard
from precision_guard._model.patches import Patches
from precision_guard._options import Options, combine
from precision_guard._policy.policy import NO_CURES
from precision_guard._policy.storage import STATE_KEY, spelled
from precision_guard._reporting.incidents import Incident, NumericalError
from precision_guard._reporting.record import Record

_originals: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


# Bringing the record back from a spawned process, whose callbacks are copies.


def register(callback: Any, inherited: str | None = None) -> str:
    """A token by which copies of this callback in other processes can find it.

    Such a copy keeps the token that it has `inherited`. A copy beside its original gets one of its own.
    """
    token = uuid.uuid4().hex if inherited is None or inherited in _originals else inherited
    _originals[token] = callback
    return token


def _receive(tokens: list[str], record: Record) -> None:
    for token in tokens:
        if (callback := _originals.get(token)) is not None:
            callback._record = record


class _Parcel:
    """Delivers itself when the parent unpickles it. No hook of a callback runs there."""

    def __init__(self, tokens: list[str], record: Record) -> None:
        self._contents = (tokens, record)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._contents


def send_back(trainer: Trainer, tokens: list[str], record: Record) -> None:
    def with_record(original: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        return {**original(*args), "precision_guard": _Parcel(tokens, record)}

    if hasattr(trainer.strategy.launcher, "get_extra_results"):
        # Never removed: the launcher calls it after `teardown`, as the last thing that this process does.
        Patches().wrap(trainer.strategy.launcher, "get_extra_results", with_record)


# The callback that the guard and its three parts all are.


class HasGuard(Protocol):
    guard: Guard | None
    """Set while a run is under way."""


class GuardCallback(Callback):
    """The parts on one Trainer share an attachment, which one of them owns."""

    def __init__(self, options: Options) -> None:
        self._options = options
        given = options.fallback.policy if options.fallback else NO_CURES
        self._record = Record(policy=given, in_training=given)
        self._token = register(self)
        self._shared: HasGuard | None = None
        self._own: Attachment | None = None

    @property
    def policy(self) -> dict[str, str]:
        """Every cure so far, by module name. `""` is the whole step."""
        return spelled(self._record.policy)

    @property
    def incidents(self) -> list[Incident]:
        """The faults so far, oldest first: up to 100 of each, and 1000 in all."""
        return list(self._record.incidents)

    @property
    def replaying(self) -> bool:
        """True while a step runs for a second time, so that it can skip its side effects."""
        return bool(self._shared and self._shared.guard and self._shared.guard.session.replaying)

    @cached_property
    def state_key(self) -> str:
        """Lightning reads it before each hook."""
        return STATE_KEY if self._options.fallback else type(self).__name__

    def __getstate__(self) -> dict[str, Any]:
        # Lightning gives each callback its module's `log`, and does so again for each run.
        state = {
            key: value for key, value in vars(self).items() if key not in ("_options", "_record", "log", "log_dict")
        }
        return state | {"_state": pickling.to_plain(self._options, self._record), "_shared": None, "_own": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {name: value for name, value in state.items() if name not in ("_state", "_session")}, _own=None
        )
        if "_state" in state:
            self._options, self._record = pickling.from_plain(state["_state"])
        else:
            self._options, self._record = pickling.from_version_2(state["_options"], state["_record"])
        self._token = register(self, self._token)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        parts = [callback for callback in trainer.callbacks if isinstance(callback, GuardCallback)]  # type: ignore[attr-defined]
        options = combine([part._options for part in parts])
        if self is not next((part for part in parts if part._options.fallback), parts[0]):
            return
        self._close()
        self._own = Attachment(trainer, options, self._record, self)
        for part in parts:
            part._record = self._record
            part._shared = self._own
        send_back(trainer, [part._token for part in parts], self._record)

    def _start(self, *_: Any) -> None:
        if self._own is not None:
            self._own.start()

    on_sanity_check_start = on_train_start = on_validation_start = on_test_start = on_predict_start = _start  # type: ignore[assignment]

    def _end_evaluation(self, *_: Any) -> None:
        if self._own is not None:
            self._own.end_evaluation()

    on_validation_end = on_test_end = on_predict_end = _end_evaluation  # type: ignore[assignment]

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._start()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._own is not None:
            self._own.start_batch(batch_idx)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._own is not None:
            self._own.end_batch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._own is not None and self._own.guard is not None:
            self._own.guard.end_training()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        try:
            if self._own and self._own.guard and isinstance(exception, NumericalError):
                self._own.guard.publish_last()
        finally:
            self._close()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        attachment = self._own
        self._own = None
        self._shared = None
        if attachment is not None:
            attachment.close()
