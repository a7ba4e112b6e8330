"""A policy on a model outside the guard: for a block of code with `apply_policy`, and for good with `promote`."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from precision_guard._cures.promotion import Promotions, device_of
from precision_guard._cures.stand_ins import StandIn
from precision_guard._model.layers import WHOLE_STEP, Layers
from precision_guard._policy import storage
from precision_guard._policy.matching import for_inference
from precision_guard._policy.policy import Policy
from precision_guard._policy.storage import PolicySource
from precision_guard._rollback.snapshot import Installed

_RECORD = "_precision_guard_promotions"


class ShippedPolicy(Installed):
    """What `promote` has put on a model. It stays on the model, so that a copy or a pickle has its own."""

    def __init__(self, policy: dict[str, str], stand_ins: list[StandIn]) -> None:
        self.policy = policy
        self.stand_ins = stand_ins


Record = ShippedPolicy
"""Its name in models that were pickled by earlier releases."""


def _prepared(module: nn.Module, policy: PolicySource) -> tuple[Promotions, Policy]:
    if not isinstance(module, nn.Module):
        raise ValueError(f"`module` must be an nn.Module, got {type(module).__name__}.")
    layers = Layers(module)
    matched = for_inference(storage.load(policy), layers)
    return Promotions(layers, device_of(module), is_guarded=False), matched


def promote[Module: nn.Module](module: Module, policy: PolicySource) -> Module:
    """Give `module` a policy's promotions for good, to serve or export it. A second call adds to the first.

    Args:
        module: The model, which is changed in place and returned. It may be moved or cast afterwards.
        policy: A dict such as `guard.policy`, or the path of a `policy.json` or a checkpoint. Its names may be globs,
            and may differ from the module's by wrappers.

    Example::

        model = promote(AutoModelForSeq2SeqLM.from_pretrained("merged", dtype=torch.float16), "policy.json")
    """
    promotions, matched = _prepared(module, policy)
    attributes = vars(promotions.layers.modules[WHOLE_STEP])
    earlier = attributes.get(_RECORD, ShippedPolicy({}, []))
    merged = storage.load(earlier.policy) | matched
    if storage.spelled(merged) != earlier.policy:
        for stand_in in reversed(earlier.stand_ins):
            stand_in.remove()
        promotions.apply(merged)
        attributes[_RECORD] = ShippedPolicy(storage.spelled(merged), promotions.installed)
    return module


@contextmanager
def _applied(module: nn.Module, policy: PolicySource) -> Iterator[nn.Module]:
    promotions, matched = _prepared(module, policy)
    with promotions.trying(matched), promotions.conditions():
        yield module


class AppliedPolicy(AbstractContextManager[nn.Module]):
    """A context manager and decorator that warns if it is discarded without having been either."""

    def __init__(self, module: nn.Module, policy: PolicySource, made_at: tuple[str, int]) -> None:
        self._context = _applied(module, policy)
        self._made_at = made_at
        self._is_used = False

    def __enter__(self) -> nn.Module:
        self._is_used = True
        return self._context.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._context.__exit__(*exception)

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        self._is_used = True
        return self._context(function)

    def __del__(self) -> None:
        if not self._is_used:
            message = (
                "`apply_policy(...)` did nothing, since it was not entered. Write `with apply_policy(model, policy):`,"
                " or `promote(model, policy)` to promote the model for good."
            )
            warnings.warn_explicit(message, UserWarning, *self._made_at)


def apply_policy(module: nn.Module, policy: PolicySource) -> AppliedPolicy:
    """Run `module` with a policy's promotions, without a Trainer, inside a `with` block or a decorated function.

    Args:
        module: The model.
        policy: A dict such as `guard.policy`, or the path of a `policy.json` or a checkpoint. Its names may be globs,
            and may differ from the module's by wrappers.

    Example::

        with apply_policy(model, "policy.json"), torch.autocast("cuda", torch.float16):
            model(batch)
    """
    frame = inspect.currentframe()
    caller = frame.f_back if frame else None
    return AppliedPolicy(module, policy, (caller.f_code.co_filename, caller.f_lineno) if caller else (__file__, 0))
