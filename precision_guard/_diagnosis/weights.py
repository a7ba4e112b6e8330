"""Weights and buffers in fp16, which an update can destroy while the step stays finite."""

import inspect
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from precision_guard._cures.updates.names import policy_for
from precision_guard._cures.updates.remainders import kept_by
from precision_guard._cures.updates.weights import WideUpdates
from precision_guard._diagnosis import faults
from precision_guard._diagnosis.faults import Fault
from precision_guard._model.layers import Layers, unwrapped
from precision_guard._model.optimizers import owners, weights_of
from precision_guard._model.sites import Site
from precision_guard._numerics.finite import all_finite, checksum
from precision_guard._numerics.trees import floats_in
from precision_guard._rollback.snapshot import SavedDict, Snapshot, clones
from precision_guard._rollback.walk import is_torchs, snapshot_of
from precision_guard._torch_internals import stored_values, unscales_itself

# Below about 2e-4, a second moment's root is zero in fp16. Adam blew up with epsilons of up to 1e-6.
SAFE_EPS = 1e-4
# An adaptive optimizer moves a weight by a few learning rates at most.
_WILD_STEP = 100
# Bytes. A larger buffer is a table, and is not checked on every step.
LARGE_BUFFER = 2**20


# Updates that destroy fp16 weights, whose cure is to make them in fp32.


def _has_small_eps(group: Mapping[str, object]) -> bool:
    return isinstance(eps := group.get("eps"), float) and eps < SAFE_EPS


def has_fp16_weights(optimizer: Optimizer) -> bool:
    return any(
        p.dtype is torch.float16 and p.requires_grad for group in optimizer.param_groups for p in group["params"]
    )


def eps_is_at_risk(optimizer: Optimizer, cured: Container[Tensor] = ()) -> bool:
    weights = (p for group in optimizer.param_groups if _has_small_eps(group) for p in group["params"])
    return any(p.dtype is torch.float16 and p.requires_grad and p not in cured for p in weights)


def scaler_refuses(scaler: Any, optimizers: Iterable[Optimizer]) -> bool:
    """torch's scaler does not unscale fp16 gradients, and its CUDA kernel does not take bf16 ones."""
    is_on = scaler is not None and scaler.is_enabled()
    weights = (w for o in optimizers if is_on and not unscales_itself(o) for w in weights_of(o) if w.requires_grad)
    return any(w.dtype is torch.float16 or (w.dtype is torch.bfloat16 and w.is_cuda) for w in weights)


def configured_at(layers: Layers) -> str | None:
    code = getattr(inspect.unwrap(getattr(type(layers.root), "configure_optimizers", id)), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


class UpdateBackup:
    """An optimizer's weights and state before a step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = [(g, [p for p in g["params"] if p.requires_grad]) for g in optimizer.param_groups]
        self._weights = [p for _, weights in self._groups for p in weights]
        self._copies = clones([weight.detach() for weight in self._weights])
        innermost = dict.fromkeys(owners(optimizer).values())
        self._states = [owner.state for owner in innermost]
        by_weight = [*self._states, *(kept_by(owner).entries for owner in innermost)]
        self._state = Snapshot(map(SavedDict, by_weight))
        for state in (state for states in by_weight for state in states.values()):
            self._state += snapshot_of(state)
        self._is_torchs = all(map(is_torchs, innermost))
        self._was_finite = {} if self._is_torchs else {t: stored_values(t).isfinite().all() for t in self._fp16_state()}

    def _fp16_state(self) -> list[Tensor]:
        return [t for t in floats_in([list(states.values()) for states in self._states]) if t.dtype is torch.float16]

    def _has_overflowed(self, tensor: Tensor) -> Tensor:
        """A state that was not finite before the step, or that is created as all `inf`, is so on purpose."""
        values = stored_values(tensor)
        return ~values.isfinite().all() & self._was_finite.get(tensor, ~values.isinf().all())

    def restore(self) -> None:
        self._state.restore()
        with torch.no_grad():
            for weight, copy in zip(self._weights, self._copies, strict=True):
                weight.copy_(copy)

    def damage(self, device: torch.device) -> Tensor:
        """Returns a flag on the device: whether the step made anything non-finite, or threw a weight far."""
        with torch.no_grad():
            bad = ~checksum([*self._weights, *(self._fp16_state() if self._is_torchs else ())], device).isfinite()
            for tensor in () if self._is_torchs else self._fp16_state():
                bad |= self._has_overflowed(tensor).to(device)
            copies = iter(self._copies)
            for group, weights in self._groups:
                pairs = [(stored_values(w.detach()), stored_values(next(copies))) for w in weights]
                moves = [(now - then).abs().amax().float() for now, then in pairs if now.numel()]
                if moves and _has_small_eps(group) and group.get("lr"):
                    momentum = min(group.get("momentum") or 0, 0.99)
                    bad |= torch.stack(moves).amax().to(device) > _WILD_STEP * group["lr"] / (1 - momentum)
        return bad.float()

    def fault(self, layers: Layers, wide: WideUpdates) -> Fault:
        optimizer = self._optimizer
        name = type(optimizer).__name__
        site = Site(None, f"{name}.step", configured_at(layers))
        overflowed = any(stored_values(tensor).isinf().any() for tensor in self._fp16_state())
        stepped = {weight for weight in self._weights if wide.can_reach(weight, optimizer)}
        names = (unwrapped(n) for n, p in layers.root.named_parameters() if p in stepped and p.dtype is torch.float16)
        cure = policy_for(names, layers) or None
        if eps_is_at_risk(optimizer) and not overflowed:
            eps = min(group["eps"] for group in optimizer.param_groups if _has_small_eps(group))
            return Fault("underflow", faults.SmallEpsilon(name, eps), site, cure)
        return Fault("backward_overflow", faults.UpdateOverflow(name), site, cure)


# fp16 buffers, such as a running variance, which can overflow while the loss stays finite.


class NarrowBuffers:
    """Watches the fp16 buffers that are finite at first. The others are masks."""

    def __init__(self, layers: Layers) -> None:
        self.watched = [
            (name, module, key)
            for name, module in layers.modules.items()
            for key, buffer in module.named_buffers(recurse=False)
            if buffer.dtype is torch.float16
            and not is_lazy(buffer)
            and buffer.numel() * buffer.element_size() <= LARGE_BUFFER
            and all_finite([buffer])
        ]

    def tensors(self) -> list[Tensor]:
        return [buffer for _, module, key in self.watched if (buffer := getattr(module, key, None)) is not None]

    def overflowed(self) -> list[Fault]:
        found = []
        for name, module, key in self.watched:
            if (buffer := getattr(module, key, None)) is not None and not all_finite([buffer]):
                found.append(Fault("forward_overflow", faults.BufferOverflow(key), Site(name)))
        return found

    def clamp(self) -> None:
        for buffer in self.tensors():
            buffer.data.nan_to_num_()
