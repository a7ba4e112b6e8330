"""DeepSpeed's ZeRO, for any training loop. The package itself is never imported.

The engine reduces each gradient during the backward pass, and keeps this rank's part in its optimizer. So every pass
runs through the engine, and what it has added up is saved, checked and dropped there.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard import _torch_internals as internals
from precision_guard._engine.guard import Guard
from precision_guard._model.patches import do_nothing, patched
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._numerics.trees import floats_in
from precision_guard._rollback.shards import Shards
from precision_guard._rollback.snapshot import SavedDict, SavedItems, Snapshot, with_copies

# Where its optimizers add up gradients: in tensors that come and go, or in buffers that stay.
_TOTALS = ("all_grad_tensors", "averaged_gradients")
_FLAT_TOTALS = ("grad_partitions_flat_buffers", "grad_partitions_flat_buffer", "fp32_groups_gradients_flat")


def why_unsupported(config: Mapping[str, Any] | None) -> str | None:
    config = config or {}
    zero = config.get("zero_optimization") or {}
    offloads = [(zero.get(key) or {}).get("device", "none") for key in ("offload_optimizer", "offload_param")]
    if zero.get("stage") not in (1, 2, 3):
        return "DeepSpeed runs without ZeRO"
    if zero.get("cpu_offload") or any(device not in (None, "none") for device in offloads):
        return "DeepSpeed offloads to the host"
    if (config.get("tensor_parallel") or {}).get("autotp_size", 0) > 1 or config.get("pipeline"):
        return "DeepSpeed splits layers or the model between ranks"
    return None


class _ModelsOptimizer(Optimizer):
    """Shows the guard the model's weights. The groups of DeepSpeed's own optimizer hold flat copies."""

    def __init__(self, zero: "Zero") -> None:
        settings = zero.engine.optimizer.param_groups[0]
        weights = [weight for weight in zero.engine.module.parameters() if weight.requires_grad]
        # Without an epsilon, the least gradient that matters follows from the rate, which a warm-up starts at zero.
        super().__init__(weights, {"lr": settings.get("initial_lr", settings["lr"]), "eps": settings.get("eps")})
        self._zero = zero

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad()
        self._zero.clear()


class Zero(Shards):
    has_master_weights = True
    fp32_setting = '`"data_types": {"grad_accum_dtype": "fp32"}`'
    reduction_setting = '`"communication_data_type": "fp32"`'

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self._optimizer = engine.optimizer
        self.optimizers: list[Optimizer] = [_ModelsOptimizer(self)] if self._held(_TOTALS + _FLAT_TOTALS) else []
        """Empty for an engine that only evaluates."""
        self._start: Snapshot | None = None
        """The engine's bookkeeping before the open window."""
        has_autocast = hasattr(engine, "torch_autocast_enabled") and engine.torch_autocast_enabled()
        self.autocast_dtype = engine.torch_autocast_dtype() if has_autocast else None

    def get_16_bit_master_weights(self) -> dict[str, Tensor]:
        groups = self._optimizer.param_groups if self.optimizers else []
        partitions = enumerate(partition for group in groups for partition in group["params"])
        return {f"partition {index}": weights for index, weights in partitions if weights.dtype in LOW_DTYPES}

    @property
    def loss_scale(self) -> float:
        return float(getattr(self._optimizer, "loss_scale", 1.0))

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self._optimizer.loss_scale = scale

    def reduction_dtypes(self) -> set[torch.dtype]:
        return {self.engine.communication_data_type}

    def _held(self, names: tuple[str, ...]) -> list[Any]:
        return [held for name in names if (held := getattr(self._optimizer, name, None)) is not None]

    def _weights(self) -> list[Tensor]:
        return [weight for optimizer in self.optimizers for weight in optimizer.param_groups[0]["params"]]

    def gradients(self) -> list[Tensor]:
        unreduced = [getattr(weight, "grad_accum", None) for weight in self._weights()]  # ZeRO-1's, in fp32.
        return floats_in([self._held(_FLAT_TOTALS) or self._held(_TOTALS), unreduced])

    def _bookkeeping(self) -> Snapshot:
        attributes = vars(self._optimizer)
        saved = Snapshot([SavedDict(attributes, ["micro_step_id"]), *map(SavedDict, self._held(_TOTALS))])
        saved += [SavedItems(value) for value in attributes.values() if type(value) is set]
        if getattr(self._optimizer, "use_grad_accum_attribute", False):
            saved += [SavedDict(vars(weight), ["grad_accum"]) for weight in self._weights()]
        return saved

    def save(self) -> Callable[[], None]:
        if self._start is None:
            self._optimizer.overflow = False  # Not every optimizer resets what `pass_over` has set.
            self._start = self._bookkeeping()
            return self.clear
        return Snapshot([*self._bookkeeping(), *with_copies(self.gradients())]).restore

    def clear(self) -> None:
        if self._start is not None:
            self._start.restore()
            internals.foreach_zero(self.gradients())

    def note_error(self) -> None:
        self.engine.empty_partition_cache()

    def ends_window(self) -> bool:
        return bool(self.engine.is_gradient_accumulation_boundary())

    def step(self, engine_step: Callable[[], Any]) -> None:
        """Has the engine update the weights."""
        self._start = None
        engine_step()

    def pass_over(self, engine_step: Callable[[], Any]) -> None:
        """Has the engine count a dropped window as it does one that overflows. Its scheduler then waits."""
        self.clear()
        self._optimizer.overflow = True
        with patched(self._optimizer, step=do_nothing):
            self.step(engine_step)

    def guarded_step(self, guard: Guard, engine_step: Callable[[], Any]) -> bool:
        """Takes the place of `engine.step`. Returns whether that has ended a window."""
        if not (self.optimizers and self.ends_window()):
            engine_step()
            return False
        steps = self.engine.global_steps
        guard.update(self.optimizers[0], partial(self._apply, engine_step), lambda: None)
        if self.engine.global_steps == steps:
            self.pass_over(engine_step)
        elif not self.engine.was_step_applied():
            guard.note_skipped_update()
        return True

    def _apply(self, engine_step: Callable[[], Any], checked: Callable[[], None]) -> None:
        checked()
        self.step(engine_step)


def zero_of(model: Any) -> Zero | None:
    """Returns `None` unless the model is DeepSpeed's engine."""
    return Zero(model) if hasattr(type(model), "zero_optimization_stage") else None


def without_step(engine: Any) -> AbstractContextManager[None]:
    """Accelerate steps the engine inside its backward pass, before that can be checked."""
    return patched(engine, step=do_nothing)
