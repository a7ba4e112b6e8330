"""Giving a guard to a Trainer that has none. `site/_precision_guard_hooks.py` calls these in the user's program."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from precision_guard._adapters.lightning.callback import GuardCallback
from precision_guard._callbacks import PrecisionGuard
from precision_guard._launch.command import MARK, OPTIONS
from precision_guard._model.patches import Patches, is_patched

_added_guards: WeakValueDictionary[int, PrecisionGuard] = WeakValueDictionary()


def _new_guard() -> PrecisionGuard:
    return PrecisionGuard(**json.loads(os.environ.get(OPTIONS, "{}")))


def _note_guarded() -> None:
    with suppress(KeyError, OSError), open(os.environ[MARK], "r+") as file:  # Another machine has no such file.
        file.write("guarded")


class _Callbacks(list[Any]):
    """Lightning iterates over all of them. An index, also a negative one, counts only the program's own."""

    def __len__(self) -> int:
        return len(self[:])

    def __getitem__(self, index: Any) -> Any:
        return [callback for callback in self if id(callback) not in _added_guards][index]


def guard_lightning(connector: Any) -> None:
    """Call at the start of a run, once the Trainer also has the module's own callbacks."""
    callbacks = _Callbacks(connector.trainer.callbacks)
    if not any(isinstance(callback, GuardCallback) for callback in callbacks):
        callbacks.append(guard := _new_guard())
        _added_guards[id(guard)] = guard
    connector.trainer.callbacks = callbacks
    _note_guarded()


def guard_transformers(trainer: Any) -> None:
    """Attaches a guard at the Trainer's first use, since until then the program may attach its own."""

    def attach_first(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _note_guarded()
        if is_patched(trainer, "training_step"):
            return original(*args, **kwargs)
        _new_guard().attach(trainer)
        return getattr(trainer, name)(*args, **kwargs)

    for name in ("train", "evaluate", "predict"):
        Patches().wrap(trainer, name, partial(attach_first, name))
