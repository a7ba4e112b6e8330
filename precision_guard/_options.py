"""The arguments of the three parts, checked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch

from precision_guard._model.input_limits import format_value
from precision_guard._numerics import formats
from precision_guard._policy.policy import Policy
from precision_guard._policy.search import Fallback, Scope

OnOverflow = Literal["fallback", "skip", "warn", "raise"]
OnDrift = Literal["warn", "fallback", "raise"]


def globs(argument: str, value: Any) -> tuple[str, ...]:
    found = (value,) if isinstance(value, str) else value
    if not isinstance(found, list | tuple | set | frozenset) or not all(isinstance(g, str) and g for g in found):
        raise ValueError(
            f"`{argument}` must be a list of globs such as ['blocks.*', 'Linear'], got {format_value(value)}."
        )
    return tuple(found)


def positive(argument: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"`{argument}` must be a whole number of 1 or more, got {format_value(value)}.")
    return value


def count(argument: str, value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"`{argument}` must be a whole number of 0 or more, got {format_value(value)}.")
    return value


def choice(argument: str, value: Any, choices: Any) -> Any:
    if not isinstance(value, str) or value not in get_args(choices):
        raise ValueError(
            f"`{argument}` must be one of {', '.join(map(repr, get_args(choices)))}, got {format_value(value)}."
        )
    return value


def flag(argument: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"`{argument}` must be True or False, got {format_value(value)}.")
    return value


def folder(argument: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ValueError(f"`{argument}` must be the path of a folder, or None, got {format_value(value)}.")
    return None if value is None else os.path.expanduser(value)


@dataclass(frozen=True, kw_only=True)
class RangeOptions:
    layers: tuple[str, ...] | None
    exclude: tuple[str, ...]
    every_n_steps: int
    max_curves: int


@dataclass(frozen=True, kw_only=True)
class DriftOptions:
    shadow_layers: tuple[str, ...] | None
    exclude: tuple[str, ...]
    every_n_steps: int
    on_drift: OnDrift
    max_curves: int


@dataclass(frozen=True, kw_only=True)
class FallbackOptions:
    on_overflow: OnOverflow = "fallback"
    fallback: Fallback = "auto"
    scope: Scope = "layer"
    replay: bool = True
    patience: int | None = None
    every_n_steps: int = 100
    policy: Policy = field(default_factory=Policy)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A part that is absent is `None`."""

    ranges: RangeOptions | None = None
    drift: DriftOptions | None = None
    fallback: FallbackOptions | None = None
    dirpath: str | None = None
    save_steps: int = 0

    @property
    def compares(self) -> bool:
        """Whether sampled steps are checked for silent faults of rounding."""
        return self.drift is not None and self.drift.shadow_layers != ()

    @property
    def checks_evaluation(self) -> bool:
        """Whether validation, test and predict steps are checked, for overflows or for rounding."""
        return self.fallback is not None or self.compares

    @property
    def replay(self) -> bool:
        return self.fallback is None or self.fallback.replay


_PARTS = {"ranges": "RangeMonitor", "drift": "DriftMonitor", "fallback": "OverflowFallback"}


def combine(parts: Sequence[Options]) -> Options:
    found: dict[str, Any] = {}
    for name, title in _PARTS.items():
        given = [getattr(part, name) for part in parts if getattr(part, name) is not None]
        if len(given) > 1:
            raise ValueError(
                f"This Trainer has two guards, or two callbacks that do the work of {title}."
                " Keep one: PrecisionGuard already contains RangeMonitor, DriftMonitor and OverflowFallback."
            )
        found[name] = given[0] if given else None
    folders = {part.dirpath for part in parts} - {None}
    if len(folders) > 1:
        raise ValueError(f"The parts of the guard share one `dirpath`, but were given {sorted(map(str, folders))}.")
    options = Options(**found, dirpath=next(iter(folders), None), save_steps=max(part.save_steps for part in parts))
    if options.drift and options.drift.on_drift == "fallback" and not options.fallback:
        raise ValueError("`on_drift='fallback'` changes the run, which a monitor never does. Add OverflowFallback().")
    return options


def check_device(options: Options, device: torch.device) -> None:
    if options.fallback and options.fallback.fallback == "bf16" and not formats.has_bf16(device):
        raise ValueError(f"`fallback='bf16'` needs bf16, which {device} lacks. Use `fallback='fp32'` or 'auto'.")
