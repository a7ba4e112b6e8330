"""How a loop of the user's runs its passes and its updates: by plain torch, through Fabric, or through Accelerate."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from precision_guard import _options as check
from precision_guard._adapters import accelerate, deepspeed
from precision_guard._adapters.lightning.setting import precision_of, why_unsupported
from precision_guard._cures.promotion import device_of
from precision_guard._diagnosis.casts import uncast_buffers
from precision_guard._model.arithmetic import default_dtype
from precision_guard._model.optimizers import weights_of
from precision_guard._model.ranks import ALONE, Ranks
from precision_guard._numerics.formats import LOW_DTYPES, PRECISIONS, Precision
from precision_guard._numerics.trees import cast_floats
from precision_guard._torch_internals import is_sharded

# How a loop runs its passes and its updates: by plain torch, through Fabric, or through Accelerate.


def _wrapper_in(model: nn.Module) -> DistributedDataParallel | None:
    return next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)


class Backend:
    """Runs passes and updates by plain torch, for a model that casts its inputs and enters autocast by itself."""

    module: nn.Module
    optimizers: list[Optimizer]
    device: torch.device
    ranks: Ranks
    precision: str
    scaler: Any
    uncast_buffers: Mapping[str, Tensor] = MappingProxyType({})
    zero: deepspeed.Zero | None = None
    casts = makes_scaler = False
    _skips = False

    def cast(self, batch: Any) -> Any:
        return batch

    def forward_context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()

    def ends_window(self) -> bool:
        return True

    def pass_over(self) -> None:
        """Is called where a window ends without an update."""

    def clip(self, optimizers: list[Optimizer], max_norm: float) -> None:
        """Clips by the norm of all their gradients together."""
        for optimizer in optimizers if self.scaler is not None else ():
            self.scaler.unscale_(optimizer)
        weights = dict.fromkeys(weight for optimizer in optimizers for weight in weights_of(optimizer))
        norm = nn.utils.clip_grad_norm_(list(weights), max_norm)
        # The scaler would skip only the optimizer that had the overflow, and the clip has spread it to the others.
        self._skips = (
            self.scaler is not None and self.scaler.is_enabled() and len(optimizers) > 1 and not norm.isfinite()
        )

    def step(self, optimizer: Optimizer, *, is_last: bool) -> None:
        if self.scaler is None:
            optimizer.step()
            return
        if not self._skips:
            self.scaler.step(optimizer)
        if is_last:
            self.scaler.update()
            self._skips = False


class Plain(Backend):
    def __init__(self, model: nn.Module, optimizers: list[Optimizer], precision: str | None, scaler: Any) -> None:
        self.precision = check.choice("precision", "32-true" if precision is None else precision, Precision)
        self._dtype = PRECISIONS[self.precision]
        wrapper = _wrapper_in(model)
        self.casts = self.precision.endswith("true") and self._dtype in LOW_DTYPES
        self.module = model if wrapper is None else wrapper.module
        self.optimizers = optimizers
        self.device = device_of(model)
        is_shared = wrapper is not None or any(map(is_sharded, model.parameters()))
        group = None if wrapper is None else wrapper.process_group
        self.ranks = Ranks(dist.get_rank(group), dist.get_world_size(group), group, self.device) if is_shared else ALONE
        if scaler is not None and not hasattr(scaler, "unscale_"):
            raise ValueError(f"`scaler` must be a torch.amp.GradScaler, got {scaler!r}.")
        self.makes_scaler = scaler is None and self.precision == "16-mixed"
        self.scaler = torch.amp.GradScaler(self.device.type) if self.makes_scaler else scaler
        self.uncast_buffers = uncast_buffers(self.module, self._dtype) if self.casts else {}
        if self.casts and any(p.is_floating_point() and p.dtype is not self._dtype for p in model.parameters()):
            if is_shared:
                raise ValueError(f"`precision={precision!r}` needs a cast of the model. Cast it before you wrap it.")
            model.to(self._dtype)

    def cast(self, batch: Any) -> Any:
        return cast_floats(batch, self._dtype) if self.casts else batch

    def forward_context(self) -> AbstractContextManager[Any]:
        if self.precision.endswith("mixed"):
            return torch.autocast(self.device.type, self._dtype, cache_enabled=False)
        return default_dtype(self._dtype) if self.casts else nullcontext()


class ThroughFabric(Backend):
    """Fabric's wrapper of an optimizer updates the scale in each step, so several optimizers go past theirs."""

    def __init__(self, model: Any, optimizers: list[Any], fabric: Any) -> None:
        if not (hasattr(model, "mark_forward_method") and all(hasattr(one, "optimizer") for one in optimizers)):
            raise ValueError("With `fabric=`, pass the model and the optimizer that `fabric.setup` returned.")
        if reason := why_unsupported(fabric.strategy):
            raise ValueError(f"`guard.loop` does not work with this strategy, since {reason}. Use DDP, FSDP2 or ZeRO.")
        self._fabric = fabric
        self._model = model
        self._wrapper = optimizers[0] if len(optimizers) == 1 else None
        self.module = model.module
        self.optimizers = [one.optimizer for one in optimizers]
        self.device = fabric.device
        self.ranks = Ranks(fabric.global_rank, fabric.world_size)
        self.precision = precision_of(fabric.strategy.precision)
        self.scaler = getattr(fabric.strategy.precision, "scaler", None)

    def backward(self, loss: Tensor) -> None:
        self._fabric.backward(loss)

    def clip(self, optimizers: list[Optimizer], max_norm: float) -> None:
        if self._wrapper is None:
            super().clip(optimizers, max_norm)
        else:
            self._fabric.clip_gradients(self._model, self._wrapper, max_norm=max_norm, error_if_nonfinite=False)

    def step(self, optimizer: Optimizer, *, is_last: bool) -> None:
        if self._wrapper is None:
            super().step(optimizer, is_last=is_last)
        else:
            self._wrapper.step()


class ThroughAccelerate(Backend):
    """Accelerate's wrapper of an optimizer does the same, so several optimizers with a scaler go past theirs."""

    def __init__(self, model: nn.Module, optimizers: list[Any], accelerator: Any) -> None:
        if not all(hasattr(optimizer, "gradient_state") for optimizer in optimizers):
            raise ValueError(
                "With `accelerator=`, pass the model and the optimizer that `accelerator.prepare` returned."
            )
        if reason := accelerate.why_unsupported(accelerator):
            raise ValueError(
                f"`guard.loop` does not work with this accelerator, since {reason}. Use DDP, FSDP2 or ZeRO."
            )
        wrapper = _wrapper_in(model)
        self._accelerator = accelerator
        self.scaler = accelerator.scaler
        self._goes_past = self.scaler is not None and len(optimizers) > 1
        self.optimizers = [optimizer.optimizer for optimizer in optimizers] if self._goes_past else optimizers
        self.module = model if wrapper is None else wrapper.module
        self.device = accelerator.device
        self.ranks = accelerate.ranks_of(accelerator)
        self.precision = accelerate.precision_of(accelerator)

    def backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def ends_window(self) -> bool:
        return bool(self._accelerator.sync_gradients)

    def clip(self, optimizers: list[Optimizer], max_norm: float) -> None:
        if self.scaler is None or self._goes_past:
            super().clip(optimizers, max_norm)
        else:
            self._accelerator.unscale_gradients(optimizers)
            nn.utils.clip_grad_norm_(weights_of(optimizers[0]), max_norm)

    def step(self, optimizer: Optimizer, *, is_last: bool) -> None:
        if self._goes_past:
            super().step(optimizer, is_last=is_last)
        else:
            optimizer.step()


class UnderZero(Backend):
    """Fabric or Accelerate runs the backward pass through DeepSpeed's engine, which clips and updates."""

    zero: deepspeed.Zero

    def __init__(self, inner: Backend, zero: deepspeed.Zero) -> None:
        self._inner = inner
        self.zero = zero
        self.module = zero.engine.module
        self.optimizers = zero.optimizers
        self.device = inner.device
        self.ranks = inner.ranks
        self.precision = inner.precision
        self.scaler = None

    def backward(self, loss: Tensor) -> None:
        with deepspeed.without_step(self.zero.engine):
            self._inner.backward(loss)

    def ends_window(self) -> bool:
        return self._inner.ends_window()

    def _step_engine(self) -> None:
        if isinstance(self._inner, ThroughFabric):  # It goes past the engine, to ZeRO's optimizer.
            self._inner.step(self.optimizers[0], is_last=True)
        else:
            self.zero.engine.set_gradient_accumulation_boundary(True)
            self.zero.engine.step()

    def pass_over(self) -> None:
        self.zero.pass_over(self._step_engine)

    def step(self, optimizer: Optimizer, *, is_last: bool) -> None:
        self.zero.step(self._step_engine)
