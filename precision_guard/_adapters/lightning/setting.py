"""What kind of run a Trainer is about to make."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from precision_guard._adapters import deepspeed
from precision_guard._adapters.lightning.internals import MAKE_CLOSURE, training_data
from precision_guard._numerics.formats import PRECISIONS

_UNSUPPORTED = {
    "FSDPStrategy": "FSDP1 flattens the weights of many layers into one tensor",
    "XLAStrategy": "XLA compiles the whole step",
    "XLAFSDPStrategy": "XLA compiles the whole step",
}
# What a module is told that the run's length is, where the Trainer has no `max_steps`.
_ASSUMED_STEPS = 1000


def why_only_monitored(trainer: Trainer) -> str | None:
    if not hasattr(trainer.fit_loop.epoch_loop.automatic_optimization, MAKE_CLOSURE):
        return "this version of Lightning has another training loop"
    if uses_deepspeed(trainer.strategy) and not trainer.lightning_module.automatic_optimization:
        return "under manual optimization the step itself drives DeepSpeed"
    return why_unsupported(trainer.strategy)


def why_unsupported(strategy: Any) -> str | None:
    if uses_deepspeed(strategy):
        return deepspeed.why_unsupported(strategy.config)
    return next((_UNSUPPORTED[c.__name__] for c in type(strategy).__mro__ if c.__name__ in _UNSUPPORTED), None)


def uses_deepspeed(strategy: object) -> bool:
    return any(kind.__name__ == "DeepSpeedStrategy" for kind in type(strategy).__mro__)


def loads_shards(strategy: object) -> bool:
    return any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__)


def precision_of(plugin: Any) -> str:
    """The plugins of bitsandbytes and Transformer Engine cast the batch as a `*-true` precision does."""
    name = str(plugin.precision)
    dtype = getattr(plugin, "weights_dtype", None) or getattr(plugin, "dtype", None)
    if "16" in name and name in PRECISIONS:
        return name
    return {torch.float16: "16-true", torch.bfloat16: "bf16-true"}.get(dtype, name)  # type: ignore[arg-type]


def shards_gradients(strategy: object) -> bool:
    """Returns whether a gradient is a plain tensor that holds only this rank's part, as under FSDP1."""
    is_fsdp1 = any(kind.__name__ == "FSDPStrategy" for kind in type(strategy).__mro__)
    return is_fsdp1 and "NO_SHARD" not in str(getattr(strategy, "sharding_strategy", ""))


def takes_iterator(model: LightningModule, method: str) -> bool:
    step = getattr(model, method)  # A subclass may have switched it off with `None`.
    return step is not None and is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


# A look at the training data before the fit has set it up.


def training_batches(trainer: Trainer) -> Iterable[Any] | None:
    """`None` where looking would use batches up."""
    return _batches(training_data(trainer))


def batches_of(datamodule: Any) -> Iterable[Any]:
    """Sets the DataModule up, as a fit would."""
    datamodule.prepare_data()
    datamodule.setup("fit")
    source = datamodule.train_dataloader()
    batches = _batches(source)
    return source if batches is None else batches


def _batches(source: Any) -> Iterable[Any] | None:
    if isinstance(source, DataLoader):
        return source
    loaders = source.iterables if isinstance(source, CombinedLoader) else source
    combined = CombinedLoader(loaders, "max_size_cycle")
    if any(isinstance(loader, Iterator) for loader in combined.flattened):
        return None
    return (batch for batch, _, _ in combined)


class TrainerView:
    """The Trainer, for a copy of the module. Asking the real one for the run's length would start its data loader."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.estimated_stepping_batches = trainer.max_steps if trainer.max_steps > 0 else _ASSUMED_STEPS

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)
