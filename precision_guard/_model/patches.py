"""Wrapping methods of single objects, for a while."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any


class _Patch(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner gets the original method, and nothing of the guard's."""
        return operator.getitem, (self.args, 0)


def do_nothing(*_: Any, **__: Any) -> None:
    """Stands in for a method that is switched off."""


def is_patched(owner: Any, name: str) -> bool:
    return isinstance(vars(owner).get(name), _Patch)


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method, then the arguments."""
        original = getattr(owner, name)
        self._undo.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = update_wrapper(_Patch(wrapper, original), original, updated=())

    def remove(self) -> None:
        while self._undo:
            owner, name, replaced = self._undo.pop()
            if replaced is None:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = replaced


@contextmanager
def patched(owner: Any, **wrappers: Callable[..., Any]) -> Iterator[None]:
    patches = Patches()
    try:
        for name, wrapper in wrappers.items():
            patches.wrap(owner, name, wrapper)
        yield
    finally:
        patches.remove()
