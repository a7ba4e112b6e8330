"""The guard on the Trainer of transformers. Only `guard.attach` imports this module."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback

from precision_guard._adapters import accelerate, deepspeed
from precision_guard._adapters.data_parallel import past_wrappers, sync_flags, wrappers_in
from precision_guard._adapters.lightning.loggers import WriterLog
from precision_guard._cures.promotion import Promotions
from precision_guard._cures.updates.checkpoints import load_remainders
from precision_guard._engine.guard import Guard, only_monitoring
from precision_guard._engine.interface import Observer, Step, TrainingLoop
from precision_guard._model.input_limits import parse_json
from precision_guard._model.optimizers import StepPatch
from precision_guard._model.patches import Patches, do_nothing, patched
from precision_guard._model.sites import step_boundary
from precision_guard._numerics.finite import returned
from precision_guard._options import Options, check_device
from precision_guard._reporting.console import Console
from precision_guard._reporting.files import Files, write_file
from precision_guard._reporting.incidents import NumericalError, When
from precision_guard._reporting.record import Record
from precision_guard._rollback.snapshot import Snapshot

# The method that gets the folder of the checkpoint that a run resumes from, once that is resolved.
LOAD_CHECKPOINT = "_load_optimizer_and_scheduler"
STATE_FILE = "precision_guard.json"
# Bytes of `STATE_FILE`, which holds the exact values of cured buffers.
_MAX_STATE_SIZE = 2**30
# The folder in a checkpoint that holds the shards of FSDP2's optimizer.
_SHARDED_OPTIMIZER = "optimizer_0"


# The Trainer of transformers, as the engine sees it.


def _read_state(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_STATE_SIZE:
            raise ValueError(f"it has over {_MAX_STATE_SIZE // 2**30} GiB")
        return parse_json(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Resume from another checkpoint, or delete it.") from error


def why_only_monitored(trainer: Any) -> str | None:
    if trainer.args.n_gpu > 1:
        return "DataParallel copies the model in each step. Start one process for each GPU, with torchrun"
    if "lomo" in str(trainer.args.optim).lower():
        return "LOMO updates the weights inside the backward pass"
    sharding = getattr(getattr(trainer.model, "config", None), "distributed_config", None)  # Applied at load time.
    if any((getattr(sharding, size, None) or 1) > 1 for size in ("tp_size", "pp_size", "ep_size")):
        return "its `DistributedConfig` splits layers or the model between ranks"
    if getattr(sharding, "fsdp_cpu_offload", False):
        return "FSDP2 offloads to the host"
    return accelerate.why_unsupported(trainer.accelerator)


class TransformersLoop(TrainingLoop):
    def __init__(self, trainer: Any, *, is_steered: bool) -> None:
        zero = deepspeed.zero_of(trainer.deepspeed)
        self.zero = zero if is_steered else None
        accelerator, callbacks = trainer.accelerator, trainer.callback_handler.callbacks
        writers = [callback.tb_writer for callback in callbacks if isinstance(callback, TensorBoardCallback)]
        super().__init__(
            module=trainer.model,
            device=accelerator.device,
            precision=accelerate.precision_of(accelerator),
            ranks=accelerate.ranks_of(accelerator),
            scaler=accelerator.scaler,
            logs=[WriterLog(writer) for writer in writers if writer is not None],
            stateful=[trainer],
            callbacks=callbacks,
            is_compiled=bool(trainer.args.torch_compile),
            shares_folder=True,
            shards=self.zero,
            own_scale=zero,
        )
        self._trainer = trainer
        self.stage: str | None = None
        self.batch_idx: int | None = None

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        if self.zero is not None:
            return self.zero.optimizers
        return [] if self._trainer.optimizer is None else [self._trainer.optimizer]

    @property
    def log_step(self) -> int:
        return self._trainer.state.global_step

    def planned_steps(self) -> float:
        return self._trainer.state.max_steps

    @property
    def when(self) -> When:
        state = self._trainer.state
        epoch = int(state.epoch or 0) if self._trainer.is_in_train else None
        return When(state.global_step, self.stage, self.batch_idx, epoch)


# `Trainer.training_step`, which is a forward and a backward pass, and `Trainer.prediction_step`.


@dataclass(kw_only=True)
class _TrainerStep(Step):
    trainer: Any
    model: nn.Module
    """As the Trainer calls it, inside its wrappers."""
    original: Callable[[Any], Any]
    """The Trainer's method, which takes the batch."""
    promotions: Promotions

    def _real(self, observer: Observer) -> Any:
        with patched(self.trainer, compute_loss=partial(observer.call, self.promotions.call)):
            return step_boundary(self.original, self.batch)

    @contextmanager
    def muted(self) -> Iterator[None]:
        with past_wrappers(wrappers_in(self.model)), patched(self.trainer, log=do_nothing):
            yield

    def save(self, results: Snapshot, progress: Snapshot) -> None:
        progress += sync_flags(wrappers_in(self.model))


@dataclass(kw_only=True)
class TrainerTrainingStep(_TrainerStep):
    def run(self, observer: Observer) -> Tensor:
        observer.keep_gradients()
        loss = self._real(observer)
        observer.check([loss])
        return loss

    def ends_window(self) -> bool:
        return bool(self.trainer.accelerator.sync_gradients)

    def stand_in(self) -> Tensor:
        return torch.tensor(math.nan, device=self.trainer.args.device)


@dataclass(kw_only=True)
class PredictionStep(_TrainerStep):
    name: str = "prediction_step"
    trains: bool = False

    def run(self, observer: Observer) -> Any:
        output = self._real(observer)
        observer.check(returned(output))
        return output

    def stand_in(self) -> tuple[None, None, None]:
        return None, None, None


# Attaching the engine to the Trainer of transformers.
#
# A callback there sees no batch and cannot skip an update, so the Trainer's own methods are wrapped. A `Guard` lives
# for one call of `train`, or for one evaluation outside it.


class _Events(TrainerCallback):
    def __init__(self, attachment: "TrainerAttachment") -> None:
        self._attachment = attachment

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._attachment.close()  # The Trainer starts again when it looks for a batch size that fits.

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._attachment.catch_update()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._attachment.guard is not None:
            self._attachment.guard.end_training()


class TrainerAttachment:
    def __init__(self, trainer: Any, options: Options, record: Record) -> None:
        self._trainer = trainer
        self._record = record
        self._console = Console(trainer.is_world_process_zero())
        check_device(options, trainer.accelerator.device)
        reason = why_only_monitored(trainer)
        self._options = options if reason is None else only_monitoring(options, reason, self._console)
        self._is_steered = reason is None
        self._may_repeat = options.replay and self._is_steered
        self._loop: TransformersLoop
        self.guard: Guard | None = None
        self._is_training = False
        self._update_patch: StepPatch | None = None
        self._stage: str | None = None
        self._batches = count()
        patches = Patches()  # They stay for as long as the Trainer does.
        patches.wrap(trainer, "train", self._train)
        patches.wrap(trainer, "training_step", self._training_step)
        patches.wrap(trainer, "evaluation_loop", self._evaluation_loop)
        if self._options.checks_evaluation:
            patches.wrap(trainer, "prediction_step", self._prediction_step)
        if self._options.fallback:
            patches.wrap(trainer, "save_model", self._save_model)
            patches.wrap(trainer, LOAD_CHECKPOINT, self._load_checkpoint)

    def _started(self) -> Guard:
        """Returns the guard. It is made at the first batch, once the model is prepared and the optimizer exists."""
        if self.guard is None:
            self._loop = TransformersLoop(self._trainer, is_steered=self._is_steered)
            folder = self._options.dirpath or self._trainer.args.output_dir
            self.guard = Guard(self._loop, self._options, self._record, self._console, folder)
            self.guard.start(trains=self._is_training)
        return self.guard

    def close(self) -> None:
        self._stop_catching()
        guard = self.guard
        self.guard = None
        if guard is not None:
            guard.close(trained=self._is_training)

    # Training

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callbacks, events = self._trainer.callback_handler.callbacks, _Events(self)
        callbacks.insert(0, events)  # Before TensorBoard's, which closes its writer at the end.
        self._is_training = True
        try:
            with patched(self._trainer.accelerator, clip_grad_norm_=self._clip):
                return original(*args, **kwargs)
        except NumericalError:
            if self.guard is not None:
                self.guard.publish_last()
            raise
        finally:
            self._trainer.remove_callback(events)
            self.close()
            self._is_training = False

    def _fields(self, original: Callable[..., Any], model: Any, inputs: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        return {
            "trainer": self._trainer,
            "model": model,
            "batch": inputs,
            "original": lambda batch: original(model, batch, *args, **kwargs),
            "promotions": self._started().session.promotions,
            "repeatable": self._may_repeat,
        }

    def _training_step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_training:
            return original(model, inputs, *args, **kwargs)
        guard = self._started()
        step = TrainerTrainingStep(
            optimizers=self._loop.optimizers, **self._fields(original, model, inputs, args, kwargs)
        )
        if (zero := self._loop.zero) is None:
            with guard.updates.tracking(lambda: False) or nullcontext():
                return guard.train(step)
        with deepspeed.without_step(zero.engine):
            loss = guard.train(step)
        if step.ends_window():
            zero.engine.set_gradient_accumulation_boundary(True)  # A step that has raised has not said so.
            with guard.updates.tracking(lambda: True) or nullcontext():
                zero.guarded_step(guard, zero.engine.step)
            guard.close_window()
        return loss

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Clips, unless the window is dropped. Clipping unscales too, after which the scaler must step."""
        if self.guard is not None and self.guard.is_dropped(is_last_chance=self._loop.scaler is not None):
            return torch.tensor(math.nan)
        return original(*args, **kwargs)

    def catch_update(self) -> None:
        """Wraps the optimizer's `step` for one call, so that this patch is the outermost."""
        if self.guard is not None and self._update_patch is None and self._loop.zero is None:
            self._update_patch = StepPatch(self._trainer.optimizer, partial(self._update, self.guard))

    def _stop_catching(self) -> None:
        patch = self._update_patch
        self._update_patch = None
        if patch is not None:
            patch.remove()

    def _update(self, guard: Guard, _: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._stop_catching()
        optimizer = self._trainer.optimizer

        def apply(checked: Callable[[], None]) -> None:
            checked()
            optimizer.step(*args, **kwargs)

        with guard.updates.tracking(lambda: True) or nullcontext():
            guard.update(optimizer, apply, lambda: None)
        guard.close_window()

    # Evaluation

    def _evaluation_loop(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        description = kwargs.get("description", args[1] if len(args) > 1 else None)
        self._stage = "predict" if description == "Prediction" else "validate"
        self._batches = count()
        try:
            output = original(*args, **kwargs)
            if self._options.checks_evaluation:
                self._started().end_evaluation(publish=self._is_training)  # A rank may have had no batch.
            return output
        finally:
            self._stage = None
            if self.guard is not None:
                self._loop.stage = self._loop.batch_idx = None
            if not self._is_training:
                self.close()

    def _prediction_step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._stage is None:
            return original(model, inputs, *args, **kwargs)
        guard = self._started()
        self._loop.stage = self._stage
        self._loop.batch_idx = next(self._batches)
        return guard.evaluate(PredictionStep(**self._fields(original, model, inputs, args, kwargs)))

    # Checkpoints

    def _save_model(self, original: Callable[..., Any], output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The Trainer restores a callback's state only on request, and into a new object. So it gets its own file."""
        result = original(output_dir, *args, **kwargs)
        folder = os.fspath(output_dir or self._trainer.args.output_dir)
        if self._trainer.args.should_save:
            if self.guard is not None and os.path.basename(folder).startswith("checkpoint-"):
                self.guard.store()
                write_file(folder, STATE_FILE, json.dumps(self._record.to_stored()).encode())
            if self._record.policy:
                # During training, the Trainer pushes its own folder, with a copy of the latest checkpoint's weights.
                pushed = [self._trainer.args.output_dir] if self._trainer.args.push_to_hub else []
                for target in (folder, *pushed):
                    Files(target, self._console, self._record).write_policy(self._record.policy)
        return result

    def _load_checkpoint(self, original: Callable[..., Any], checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        if checkpoint is not None and (path := Path(checkpoint, STATE_FILE)).is_file():
            self._record.resume(_read_state(path))
        result = original(checkpoint, *args, **kwargs)
        if (
            checkpoint
            and self._record.policy.has_updates
            and Path(checkpoint, _SHARDED_OPTIMIZER, ".metadata").is_file()
        ):
            optimizers = {"optimizer": self._trainer.optimizer}
            load_remainders(Path(checkpoint, _SHARDED_OPTIMIZER), self._trainer.model, optimizers)
        return result
