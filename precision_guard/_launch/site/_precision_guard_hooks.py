"""Waits for the program to import a Trainer, and hooks into that class. Only the hook imports `precision_guard`."""

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

_CONNECTOR = "trainer.connectors.callback_connector"
# For each module: a class, its method, and the function of `_launch.trainers` that follows that method.
_LIGHTNING = ("_CallbackConnector", "_attach_model_callbacks", "guard_lightning")
_HOOKS = {
    f"lightning.pytorch.{_CONNECTOR}": _LIGHTNING,
    f"pytorch_lightning.{_CONNECTOR}": _LIGHTNING,
    "transformers.trainer": ("Trainer", "__init__", "guard_transformers"),
}


def _execute_and_hook(execute: Callable[[Any], None], module: Any) -> None:
    execute(module)
    class_name, method, follower = _HOOKS[module.__name__]
    owner = getattr(module, class_name)
    original = getattr(owner, method)

    @functools.wraps(original)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        try:
            trainers = importlib.import_module("precision_guard._launch.trainers")
        except ImportError as error:  # The program may have started the interpreter of another environment.
            print(
                f"precision-guard: this Trainer is not guarded, since {sys.executable} fails with: {error}",
                file=sys.stderr,
            )
        else:
            getattr(trainers, follower)(self)

    setattr(owner, method, hooked)


class _TrainerFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec is not None:
            spec.loader.exec_module = functools.partial(_execute_and_hook, spec.loader.exec_module)
        return spec


def install_hooks() -> None:
    sys.meta_path.insert(0, _TrainerFinder())
