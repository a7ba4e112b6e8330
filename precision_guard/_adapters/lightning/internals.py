"""Every private name of Lightning that the package uses. Check this file when it changes."""

from typing import Any

from torch import Tensor, nn

from precision_guard._model.sites import HOOK_CALLERS

# The method of the loop for automatic optimization that builds the closure. That holds the forward and the backward
# pass, so it can be repeated; wrapping `training_step` would miss backward faults.
MAKE_CLOSURE = "_make_closure"
# The method of a precision plugin that runs `on_before_optimizer_step` and the clipping.
AFTER_CLOSURE = "_after_closure"
HOOK_CALLERS.update({"_call_strategy_hook", "_call_lightning_module_hook", "_call_callback_hooks"})


def is_wholly_compiled(module: nn.Module) -> bool:
    return bool(getattr(module, "_compiler_ctx", None))


def runs_hooks_before_update(plugin: Any) -> bool:
    """Whether an update can still be stopped after `AFTER_CLOSURE`. A scaler has judged the gradients by then."""
    is_stock = type(plugin).optimizer_step.__module__.startswith(("lightning.", "pytorch_lightning."))
    return is_stock and hasattr(plugin, AFTER_CLOSURE) and getattr(plugin, "scaler", None) is None


def zeroes_gradients(closure: Any) -> bool:
    return closure._zero_grad_fn is not None


def is_accumulating(trainer: Any) -> bool:
    return trainer.fit_loop._should_accumulate()


def logging_step(trainer: Any) -> int:
    """The step axis of `self.log`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logged_results(trainer: Any) -> dict[str, Any]:
    return trainer._results or {}


def forget_step_values(trainer: Any) -> None:
    """Keeps the loggers from repeating the values of the step before, after a rollback."""
    for result in logged_results(trainer).values():
        if result.meta.fx.partition(".")[0].endswith(("_step", "_backward")):
            result._forward_cache = None


def logging_state(trainer: Any, *, trains: bool) -> list[Any]:
    """The dicts that `self.log` changes."""
    results = trainer.fit_loop.epoch_loop._results if trains else trainer._results  # The second is slow.
    logs = [] if results is None else [results, vars(results), *map(vars, results.values())]
    return [*logs, vars(trainer._logger_connector)]


def set_callback_metrics(trainer: Any, values: dict[str, Tensor]) -> None:
    trainer._logger_connector._callback_metrics.update(values)


def has_prefix(logger: Any) -> bool:
    return bool(logger._prefix)


def current_hook(module: Any) -> str | None:
    return module._current_fx_name


def set_current_hook(module: Any, name: str | None) -> None:
    """`self.log` refuses to work outside a hook."""
    vars(module)["_current_fx_name"] = name  # `Module.__setattr__` is slow.


def untoggle(module: Any) -> None:
    """Undo `toggle_optimizer`, for a step that ended before it could."""
    for parameter, required in module._param_requires_grad_state.items():
        parameter.requires_grad = required
    module._param_requires_grad_state = {}


def attached_trainer(module: Any) -> Any:
    """`None` where the module has none. `module.trainer` would raise."""
    return module._trainer


def training_data(trainer: Any) -> Any:
    return trainer.fit_loop._data_source.dataloader()
