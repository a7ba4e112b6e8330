"""Attaching the engine to a Trainer, and detaching it again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_guard._adapters import deepspeed
from precision_guard._adapters.lightning import internals, setting
from precision_guard._adapters.lightning.loggers import LoggerLog, run_folder
from precision_guard._adapters.lightning.steps import METHODS, AutomaticStep, EvaluationStep, ManualStep
from precision_guard._cures.stand_ins import attach_uncast
from precision_guard._cures.updates.checkpoints import load_remainders
from precision_guard._diagnosis.casts import uncast_buffers
from precision_guard._diagnosis.weights import has_fp16_weights
from precision_guard._engine.guard import Guard, only_monitoring
from precision_guard._engine.interface import TrainingLoop
from precision_guard._model.patches import Patches, patched
from precision_guard._model.ranks import Ranks
from precision_guard._numerics.formats import PRECISIONS
from precision_guard._numerics.trees import named_tensors
from precision_guard._options import Options, check_device
from precision_guard._reporting.console import Console
from precision_guard._reporting.incidents import When
from precision_guard._reporting.record import Record

# A Trainer, as the engine sees it.


class TrainerLoop(TrainingLoop):
    def __init__(self, trainer: Any, uncast_buffers: dict[str, Tensor]) -> None:
        zero = deepspeed.zero_of(trainer.strategy.model)
        self.zero = None if setting.why_only_monitored(trainer) else zero
        super().__init__(
            module=trainer.lightning_module,
            device=trainer.strategy.root_device,
            precision=setting.precision_of(trainer.precision_plugin),
            ranks=Ranks(trainer.global_rank, trainer.world_size),
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            logs=[LoggerLog(logger) for logger in trainer.loggers],
            uncast_buffers=uncast_buffers,
            shards_gradients=setting.shards_gradients(trainer.strategy),
            stateful=[trainer.datamodule],
            callbacks=trainer.callbacks,
            shards=self.zero,
            own_scale=zero,
        )
        self.trainer = trainer
        self.raw_batch: Any = None
        self.position: tuple[Any, ...] = (trainer.global_step,)
        """The fields of `when`, which is seldom asked for."""

    def start_evaluation_batch(self, batch_idx: int | None) -> None:
        trainer = self.trainer
        stage = None if trainer.training else trainer.state.stage.value.replace("_", " ")
        epoch = trainer.current_epoch if trainer.state.fn == "fit" else None
        self.position = (trainer.global_step, stage, batch_idx, epoch)

    @property
    def when(self) -> When:
        return When(*self.position)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers if self.zero is None else self.zero.optimizers

    @property
    def log_step(self) -> int:
        return internals.logging_step(self.trainer)

    def planned_steps(self) -> float:
        if self.trainer.train_dataloader is None:  # The estimate would load the data ahead of its time.
            return super().planned_steps()
        return self.trainer.estimated_stepping_batches

    def after_gradient_hooks(self, then: Callable[[], None], stack: ExitStack) -> bool:
        def run_hooks(original: Callable[..., None], *args: Any) -> None:
            try:
                original(*args)
            finally:  # A hook may also raise over gradients that are dropped anyway.
                then()

        if has_hooks := self.zero is None and internals.runs_hooks_before_update(self.trainer.precision_plugin):
            stack.enter_context(patched(self.trainer.precision_plugin, **{internals.AFTER_CLOSURE: run_hooks}))
        return has_hooks

    def show(self, headline: dict[str, float]) -> None:
        values = {name: torch.tensor(value, dtype=torch.float32, device="cpu") for name, value in headline.items()}
        internals.set_callback_metrics(self.trainer, values)

    def other_weights(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for callback in self.trainer.callbacks:
            for key, value in vars(callback).items():
                name = f"{type(callback).__name__}.{key}"
                if isinstance(value, nn.Module):
                    found |= dict(value.named_parameters(name))
                elif isinstance(value, list | dict):
                    found |= dict(named_tensors(value, name))
        return found


# Attaching the engine to a Trainer, and detaching it again.


class Attachment:
    """Lives from `setup` to `teardown`. The model may not exist at first, so its `Guard` is made later."""

    def __init__(self, trainer: Any, options: Options, record: Record, callback: Any) -> None:
        self._trainer = trainer
        self._record = record
        self._callback = callback
        self._console = Console(trainer.is_global_zero)
        self._fitting = trainer.state.fn == "fit"
        self._options = self._supported(options)
        loggers = trainer.loggers if trainer.is_global_zero else []
        self._folder = options.dirpath or run_folder(loggers, trainer.default_root_dir)
        self._may_repeat = options.replay and not setting.why_only_monitored(trainer)
        self._patches = Patches()
        self._follows_updates = self._engine_has_stepped = False
        self._loop: TrainerLoop
        self.guard: Guard | None = None
        self._uncast_buffers: dict[str, Tensor] = {}
        if self._options.compares and setting.precision_of(trainer.precision_plugin).endswith("16-true"):
            self._patches.wrap(trainer.precision_plugin, "convert_module", self._keep_uncast_buffers)
        if self._fitting:  # The Tuner runs the fit loop before any hook of ours, and needs the policy too.
            self._patches.wrap(trainer.fit_loop, "run", self._before_loop)
        if self._fitting and self._options.fallback and setting.loads_shards(trainer.strategy):
            self._patches.wrap(trainer.strategy, "load_checkpoint", self._load_shards)

    def _supported(self, options: Options) -> Options:
        trainer = self._trainer
        check_device(options, trainer.strategy.root_device)
        if reason := setting.why_only_monitored(trainer):
            return only_monitoring(options, reason, self._console)
        fetches = self._fitting and setting.takes_iterator(trainer.lightning_module, "training_step")
        if fetches and options.replay and options.fallback:
            self._console.once(
                "replay",
                "steps cannot be repeated: with `dataloader_iter`, the step fetches its batches itself."
                " A faulty step is dropped, and its cure holds from a later batch on.",
            )
        return options

    def _load_shards(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        trainer = self._trainer
        # torch sets a fresh state up by a step on zeros, in which Adam makes fp16 weights NaN. So that comes first.
        for optimizer in filter(has_fp16_weights, trainer.optimizers):
            get_optimizer_state_dict(trainer.strategy.model, optimizer)
        checkpoint = original(path, *args, **kwargs)
        if (folder := Path(trainer.strategy.broadcast(path))).is_dir():
            optimizers = {f"optimizer_{index}": optimizer for index, optimizer in enumerate(trainer.optimizers)}
            load_remainders(folder, trainer.lightning_module, optimizers)
        return checkpoint

    def _before_loop(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.start()
        return original(*args, **kwargs)

    def start(self) -> None:
        """Call before the first batch of any loop. Raises `ValueError` for names that the model lacks."""
        if self.guard is None:
            self._loop = TrainerLoop(self._trainer, self._uncast_buffers)
            self.guard = Guard(self._loop, self._options, self._record, self._console, self._folder)
            self._install(self.guard)
        self.guard.start(trains=self._fitting)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        def while_attached(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # The Tuner takes all callbacks off the Trainer, and a run that diverges is what it looks for.
            is_attached = self._callback in self._trainer.callbacks
            return wrapper(original, *args, **kwargs) if is_attached else original(*args, **kwargs)

        self._patches.wrap(owner, name, while_attached)

    def _install(self, guard: Guard) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        strategy, loop = trainer.strategy, trainer.fit_loop.epoch_loop
        methods = [*METHODS, "training_step"]
        self._fetches = {method: setting.takes_iterator(module, method) for method in methods}
        if setting.precision_of(trainer.precision_plugin).endswith("16-true"):
            self._wrap(trainer.precision_plugin, "convert_input", self._keep_raw_batch)
        if self._options.checks_evaluation:
            for method in METHODS:
                self._wrap(strategy, method, partial(self._evaluate, guard, method))
        if not self._fitting:
            return
        if self._options.compares and self._loop.scaler is not None:
            self._wrap(trainer.precision_plugin, "backward", partial(self._backward, guard))
        if self._loop.zero is None:
            self._wrap(strategy, "optimizer_step", partial(self._update, guard))
        else:
            self._wrap(self._loop.zero.engine, "step", partial(self._step_engine, guard, self._loop.zero))
        if not module.automatic_optimization:
            self._wrap(strategy, "training_step", partial(self._train_manually, guard))
        elif hasattr(loop.automatic_optimization, internals.MAKE_CLOSURE):
            self._wrap(loop.automatic_optimization, internals.MAKE_CLOSURE, partial(self._make_closure, guard))

    def _keep_uncast_buffers(self, original: Callable[[Any], Any], module: Any) -> Any:
        with self._console.attempt:
            self._uncast_buffers |= uncast_buffers(
                module, PRECISIONS[setting.precision_of(self._trainer.precision_plugin)]
            )
        return original(module)

    def _keep_raw_batch(self, original: Callable[[Any], Any], batch: Any) -> Any:
        self._loop.raw_batch = batch
        cast = original(batch)
        if self._record.policy.reads_uncast_batch:  # A hook may cast a batch, and call the model outside any step.
            attach_uncast(cast, batch)
        return cast

    def _fields(self, method: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Returns the fields that every kind of step is made from."""
        fetches = self._fetches[method]
        return {
            "trainer": self._trainer,
            "name": method,
            "batch": None if fetches else arguments[0],
            "arguments": arguments[1:],
            "raw_batch": self._loop.raw_batch,
            "repeatable": self._may_repeat and not fetches,
        }

    def _make_closure(
        self, guard: Guard, original: Callable[..., Any], kwargs: Any, optimizer: Optimizer, *args: Any
    ) -> Any:
        closure = original(kwargs, optimizer, *args)
        evaluations = count()
        fields = self._fields("training_step", tuple(kwargs.values()))
        fields["closure"] = closure
        fields["accumulators"] = guard.session.promotions.accumulators
        fields["optimizers"] = [optimizer] if self._loop.zero is None else self._loop.optimizers
        # A copy, since a cycle through the closure would keep the batch until the next collection.
        guarded = object.__new__(type(closure))
        vars(guarded).update(vars(closure))
        guarded.closure = lambda *_, **__: guard.train(AutomaticStep(is_new_batch=next(evaluations) == 0, **fields))
        return guarded

    def _train_manually(self, guard: Guard, original: Callable[..., Any], *args: Any) -> Any:
        fields = self._fields("training_step", args)
        fields["accumulators"] = guard.session.promotions.accumulators
        fields["following_update"] = guard.updates.following_update
        return guard.train(ManualStep(original=partial(original, *args), optimizers=self._loop.optimizers, **fields))

    def _evaluate(self, guard: Guard, method: str, original: Callable[..., Any], *args: Any) -> Any:
        self._loop.start_evaluation_batch(args[1] if len(args) > 1 and type(args[1]) is int else None)
        fields = self._fields(method, args)
        return guard.evaluate(EvaluationStep(original=partial(original, *args), model=guard.session.state, **fields))

    def _update(
        self,
        guard: Guard,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Any,
        model: Any = None,
        **kwargs: Any,
    ) -> Any:
        kwargs |= {} if model is None else {"model": model}
        return guard.update(optimizer, partial(original, optimizer, **kwargs), closure)

    def _step_engine(
        self, guard: Guard, zero: deepspeed.Zero, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        self._engine_has_stepped = zero.guarded_step(guard, partial(original, *args, **kwargs))

    def _backward(self, guard: Guard, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        guard.note_backward()

    def _advance(self, guard: Guard, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (tracking := guard.updates.tracking(self._ends_window)) is None:
            return original(*args, **kwargs)
        with tracking:
            return original(*args, **kwargs)

    def _ends_window(self) -> bool:
        return not internals.is_accumulating(self._trainer)

    def start_batch(self, batch_idx: int) -> None:
        if self.guard is not None:
            self._loop.position = (self._trainer.global_step, None, batch_idx, self._trainer.current_epoch)

    def end_batch(self) -> None:
        if (guard := self.guard) is None:
            return
        self._loop.raw_batch = None
        loop = self._trainer.fit_loop.epoch_loop
        if guard.updates.has_narrow_weights and not self._follows_updates:  # An average may be updated in any hook.
            self._follows_updates = True
            self._wrap(loop, "advance", partial(self._advance, guard))
        if self._ends_window() if self._loop.zero is None else self._engine_has_stepped:
            guard.close_window()

    def end_evaluation(self) -> None:
        if self.guard is not None and self._options.checks_evaluation:
            self._loop.raw_batch = None
            self.guard.end_evaluation(publish=not self._trainer.predicting)

    def close(self) -> None:
        self._patches.remove()
        guard = self.guard
        self.guard = None
        if guard is not None:
            guard.close(trained=self._fitting)
