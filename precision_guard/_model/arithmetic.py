"""Switches of the whole process that decide how operations compute."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from precision_guard._torch_internals import fp32_precision, set_fp32_precision

_lock = threading.Lock()
# For each context that is open, the type to go back to. Threads may close theirs in any order.
_open: list[list[torch.dtype]] = []
_SWITCHES = [(backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv", "rnn")]
_CUDNN_SWITCHES, _MATMUL_SWITCHES = [("cuda", "conv"), ("cuda", "rnn")], [("cuda", "matmul"), ("mkldnn", "matmul")]
_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_undo, _users = ExitStack(), 0


# torch's default type, which is the whole process's.


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    with _lock:
        _open.append(entry := [torch.get_default_dtype()])
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        with _lock:
            index = next(index for index, other in enumerate(_open) if other is entry)
            del _open[index]
            if index < len(_open):  # A later context is still open, and goes back in this one's place.
                _open[index][0] = entry[0]
            else:
                torch.set_default_dtype(entry[0])


# Turning off TF32 and the like, which give fp32 products no more digits than fp16 has.
#
# torch has two families of switches for this, and its getters raise while the two disagree.


def _older_switches() -> list[tuple[Callable[[Any], None], Any, Any]]:
    """Returns each switch's setter, its value and its exact value. One that cannot be read is not in use."""
    found: list[tuple[Callable[[Any], None], Any, Any]] = []
    with suppress(RuntimeError):
        found.append((torch.set_float32_matmul_precision, torch.get_float32_matmul_precision(), "highest"))
    with suppress(RuntimeError):
        found.append((partial(setattr, torch.backends.cudnn, "allow_tf32"), torch.backends.cudnn.allow_tf32, False))
    return found


def is_lowered() -> bool:
    """Returns whether fp32 products have fewer digits. On CUDA they do by default, for convolutions."""
    newer = {fp32_precision(*switch) for switch in _SWITCHES}
    if not torch.cuda.is_initialized():
        return "bf16" in newer
    return bool(newer & {"tf32", "bf16"}) or any(value != exact for _, value, exact in _older_switches())


def _own_values() -> dict[tuple[str, str], str]:
    """A getter gives the parent's value where a switch has none. So they are read with the parents cleared."""
    values = {}
    with ExitStack() as stack:
        for parent in _PARENTS:
            values[parent] = fp32_precision(*parent)
            stack.callback(set_fp32_precision, *parent, values[parent])
            set_fp32_precision(*parent, "none")
        return values | {switch: fp32_precision(*switch) for switch in _SWITCHES}


def _turn_off(*, runs_user_code: bool) -> None:
    """Sets no switch that follows its parent, since torch's setter cannot give cuDNN's their initial value back."""
    own_values, legacy_switches = _own_values(), _older_switches()

    def restore_later(switches: Iterable[tuple[str, str]]) -> None:
        for switch in switches:
            _undo.callback(set_fp32_precision, *switch, own_values[switch])

    for setter, value, exact in legacy_switches:
        is_cudnn = isinstance(exact, bool)
        if value != exact and (runs_user_code or not is_cudnn):
            restore_later(_CUDNN_SWITCHES if is_cudnn else _MATMUL_SWITCHES)
            _undo.callback(setter, value)
            setter(exact)
    for switch in (*_PARENTS[1:], *_SWITCHES):
        if switch in _PARENTS or fp32_precision(*switch) in ("tf32", "bf16"):
            restore_later([switch])
            set_fp32_precision(*switch, "ieee")


@contextmanager
def exact_fp32(*, runs_user_code: bool = False) -> Iterator[None]:
    """The switches are the whole process's, so the last user to leave puts them back.

    With `runs_user_code`, cuDNN's older switch is set too, since `cudnn.flags()` raises while the two disagree.
    """
    global _users
    with _lock:
        if not _users and is_lowered():
            _turn_off(runs_user_code=runs_user_code)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


# Transformer Engine's FP8, which has an autocast of its own.


def without_fp8() -> AbstractContextManager[None]:
    engine = sys.modules.get("transformer_engine.pytorch")
    if engine is None:
        return nullcontext()
    return (getattr(engine, "autocast", None) or engine.fp8_autocast)(enabled=False)  # The second is deprecated.
