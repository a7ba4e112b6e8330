"""The callback that writes a record."""

import os
import platform
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning
import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from precision_guard._adapters.lightning.namespaces import Callback
from precision_guard._model.layers import Layers
from precision_guard._tools.fingerprint import record
from precision_guard._tools.fingerprint.capture import Capture
from precision_guard._torch_internals import fp32_precision

# These pick a kernel, not a formula.
_IMPLEMENTATION = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"})


# The settings that can explain a difference: the machine's, the layers' and the optimizer's.


def of_environment(device: torch.device, precision: str, processes: int) -> dict[str, Any]:
    cudnn = torch.backends.cudnn
    cuda = device.type == "cuda"
    return {
        "torch": str(torch.__version__),
        "lightning": lightning.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(device) if cuda else device.type,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cuda": torch.version.cuda if cuda else None,
        "cudnn": cudnn.version() if cuda else None,
        "threads": torch.get_num_threads(),
        "processes": processes,
        "precision": precision,
        "tf32_matmul": fp32_precision("cuda", "matmul") == "tf32",
        "tf32_cudnn": fp32_precision("cuda", "conv") == "tf32",
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_deterministic": cudnn.deterministic,
        "cudnn_benchmark": cudnn.benchmark,
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    }


def of_layers(layers: Layers) -> dict[str, dict[str, Any]]:
    return {name: _of_layer(layers.modules[name]) for name in layers.names}


def _of_layer(module: nn.Module) -> dict[str, Any]:
    """A float such as `eps` is part of a formula. A flag, a count or a subclass may only pick an order of summation."""
    floats = {key: value for key, value in vars(module).items() if type(value) is float and not key.startswith("_")}
    own = type(module).__module__.startswith("torch.nn.modules.")
    text = f"{type(module).__name__}({module.extra_repr()})"
    return floats | ({"layer": text} if own and not any(module.children()) else {})


def of_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns each setting's values, over all parameter groups."""
    found: dict[str, list[Any]] = {}
    for group in optimizer.param_groups:
        for key, value in group.items():
            if key not in _IMPLEMENTATION:
                for item in value if isinstance(value, tuple | list) else [value]:
                    item = item.item() if isinstance(item, Tensor) and item.numel() == 1 else item
                    if isinstance(item, int | float):
                        found.setdefault(key, []).append(item)
    # A subclass of torch's optimizer need not compute anything else.
    own = next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch."))
    name = {} if own is torch.optim.Optimizer else {"optimizer": own.__name__}
    return name | {key: values[0] if len(set(values)) == 1 else values for key, values in found.items()}


# The callback that writes a record.


def _is_replaying(trainer: Any) -> bool:
    return any(getattr(callback, "replaying", False) for callback in trainer.callbacks)


class Fingerprint(Callback):
    """Records a few numbers for each training step and layer, so that `compare` can find where two runs first differ.

    It changes nothing in the run, and stores no tensors and no training data.

    Args:
        dirpath: A local folder for this run's record. A resumed run continues the record that it finds there; a new
            run first moves it to a subfolder, `earlier-1` and so on.
    """

    def __init__(self, *, dirpath: str | Path) -> None:
        if not isinstance(dirpath, str | os.PathLike) or not os.fspath(dirpath):
            raise ValueError(f"`dirpath` must name a folder, such as 'runs/a', got {dirpath!r}.")
        if "://" in os.fspath(dirpath):
            raise ValueError(
                f"`dirpath` must be a local folder, got {dirpath!r}. Record locally, then copy the folder."
            )
        self.dirpath = Path(dirpath).expanduser().absolute()
        self._writer: record.RecordWriter | None = None
        self._capture: Capture | None = None
        self._failed = self._warned_unobserved = False
        self._step = -1
        self._batch = 0
        self._optimizers: dict[str, Any] = {}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._failed = False
        self._warned_unobserved = False
        self._step = -1
        if trainer.is_global_zero:
            self._try(self._make_room, trainer, None)
        trainer.strategy.barrier()
        if not trainer.is_global_zero:  # Another node may have a disk of its own.
            self._try(self._make_room, trainer, trainer.global_rank)
        self._try(self._start_fit, trainer, pl_module)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._drop_capture()
        self._try(self._start_batch, trainer, pl_module, batch)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._capture is not None and not _is_replaying(trainer):
            self._try(self._capture.loss, loss)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._capture is not None and not _is_replaying(trainer):
            self._try(self._capture.gradients)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._try(self._note_optimizer, trainer, optimizer)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any) -> None:
        self._try(self._end_batch, trainer, pl_module)
        self._drop_capture()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._drop_capture()  # A batch that the module refuses has a start and no end.

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._drop_capture()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one that comes with a pickled module's Trainer, shares no open file."""
        return vars(self) | {"_writer": None, "_capture": None}

    def _make_room(self, trainer: pl.Trainer, rank: int | None) -> None:
        self.dirpath.mkdir(parents=True, exist_ok=True)
        if trainer.global_step == 0 and (target := record.set_aside(self.dirpath, rank)):
            warnings.warn(f"precision-guard: {self.dirpath} held a record, which is now in {target}.", stacklevel=1)

    def _start_fit(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        device = trainer.strategy.root_device
        self._writer = writer = record.RecordWriter(self.dirpath, trainer.global_rank)
        if writer.part > 1:
            rank_zero_info(
                f"precision-guard: continuing the record in {self.dirpath}. From step {trainer.global_step} on, "
                f"part {writer.part} is compared in place of the earlier files, which are kept."
            )
        capture = Capture(pl_module, device, self._try)
        capture.weights()
        writer.facts(
            environment=of_environment(device, str(trainer.precision), trainer.world_size),
            layers=of_layers(capture.layers),
            shapes={name: [list(p.shape) for p in held] for name, held in capture.parameters.items()},
        )
        writer.frame(trainer.global_step, None, capture.result())

    def _start_batch(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any) -> None:
        def run(function: Callable[..., None], *args: Any) -> None:
            if not _is_replaying(trainer):
                self._try(function, *args)

        self._batch = self._batch + 1 if trainer.global_step == self._step else 0
        self._step = trainer.global_step
        self._optimizers = {"gradient_clip_val": trainer.gradient_clip_val or 0}
        self._capture = Capture(pl_module, trainer.strategy.root_device, run)
        self._capture.batch(batch)
        self._capture.attach()

    def _note_optimizer(self, trainer: pl.Trainer, optimizer: torch.optim.Optimizer) -> None:
        if self._capture is not None:
            self._capture.stepped = True
            index = next((i for i, known in enumerate(trainer.optimizers) if known is optimizer), 0)
            suffix = f" of optimizer {index}" if index else ""
            self._optimizers |= {key + suffix: value for key, value in of_optimizer(optimizer).items()}

    def _end_batch(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        capture, writer = self._capture, self._writer
        if capture is None or writer is None:
            return
        if capture.stepped or trainer.global_step != self._step or not pl_module.automatic_optimization:
            capture.weights()
            writer.facts(optimizer=self._optimizers)
        unobserved = capture.unobserved()
        writer.facts(unobserved=unobserved)
        writer.frame(self._step, self._batch, capture.result())
        if unobserved and trainer.is_global_zero and not self._warned_unobserved:
            self._warned_unobserved = True
            warnings.warn(
                f"precision-guard: Fingerprint cannot see the outputs of {len(unobserved)} layer(s), such as "
                f"{unobserved[0]}: they run compiled, or are not called as modules. Their gradients and weights are "
                "recorded, so a difference is still found at its step. To find its layer, run without torch.compile.",
                stacklevel=1,
            )

    def _try(self, function: Callable[..., None], *args: Any) -> None:
        """Calls a function. No failure to record is worth a run, so one only ends the record."""
        if self._failed:
            return
        try:
            function(*args)
        except Exception as error:
            self._failed = True
            warnings.warn(
                f"precision-guard: Fingerprint stopped recording to {self.dirpath} ({type(error).__name__}: {error}). "
                "Training goes on, and the steps recorded so far can be compared.",
                stacklevel=1,
            )

    def _drop_capture(self) -> None:
        if self._capture is not None:
            self._capture.detach()
            self._capture = None

    def _close(self) -> None:
        self._drop_capture()
        if self._writer is not None:
            with suppress(OSError):  # Every frame was flushed, so this failure has been reported.
                self._writer.close()
            self._writer = None
