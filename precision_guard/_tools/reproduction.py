"""Running a saved step again."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from precision_guard._cures.promotion import STEP_METHODS, Promotions, device_of
from precision_guard._diagnosis import overflow
from precision_guard._diagnosis.detectors import first_confirmed
from precision_guard._diagnosis.faults import Fault
from precision_guard._diagnosis.loss_scale import AMPLE_SCALE, masses_in_trials, scale_to_cure_at
from precision_guard._engine.interface import Observer, Step
from precision_guard._engine.session import Scaling, Session
from precision_guard._model.arithmetic import default_dtype
from precision_guard._model.input_limits import format_value
from precision_guard._model.layers import is_outside, unwrapped
from precision_guard._model.patches import do_nothing, patched
from precision_guard._numerics.finite import returned
from precision_guard._numerics.formats import LOW_DTYPES, PRECISIONS, is_cast_error
from precision_guard._numerics.trees import leaves_of
from precision_guard._policy import storage
from precision_guard._reporting import files
from precision_guard._reporting.console import Console
from precision_guard._reporting.incidents import Handling, Incident, When
from precision_guard._reporting.journal import Journal
from precision_guard._reporting.record import Record
from precision_guard._rollback.snapshot import GlobalGenerators, Snapshot
from precision_guard._rollback.state import Depth
from precision_guard._rollback.walk import snapshot_of

# A saved step, as a step of the engine. There is no Trainer, so the module gets stand-ins for what it asks of one.


class _Idle:
    """An optimizer or a scheduler that is switched off."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def step(self, closure: Any = None, *_: Any, **__: Any) -> Any:
        return closure() if callable(closure) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def stand_in_for_trainer(module: Any, when: Mapping[str, Any]) -> list[Optimizer]:
    """Returns the module's optimizers, where it can make them without a Trainer."""
    stages = {"training": None, "sanity_checking": "sanity check", "validating": "validate", "testing": "test"}
    module.trainer = SimpleNamespace(
        **{flag: when["stage"] == stage for flag, stage in stages.items()},
        global_step=when["step"],
        current_epoch=when["epoch"] or 0,
        global_rank=0,
        local_rank=0,
        world_size=1,
        is_global_zero=True,
        logger=None,
        loggers=[],
        callbacks=[],
    )
    try:
        configured = list(leaves_of(module.configure_optimizers()))
    except Exception:
        configured = []
    optimizers = [item for item in configured if isinstance(item, Optimizer)]
    schedulers = [item for item in configured if hasattr(item, "optimizer")]
    for name, found in (("optimizers", optimizers), ("lr_schedulers", schedulers)):
        idle = [_Idle(item) for item in found]
        vars(module)[name] = lambda *_, idle=idle, **__: idle[0] if len(idle) == 1 else idle or None
    vars(module).update(dict.fromkeys(("toggle_optimizer", "untoggle_optimizer", "clip_gradients"), do_nothing))
    return optimizers


@dataclass(kw_only=True)
class SavedStep(Step):
    module: Any
    compute_loss: Callable[[Any], Tensor | None] | None
    promotions: Promotions
    precision: str
    scaler: torch.amp.GradScaler
    is_training: bool

    @property
    def parameters(self) -> list[Tensor]:
        return [p for p in self.module.parameters() if p.requires_grad and self.is_training]

    def _context(self) -> AbstractContextManager[Any]:
        dtype = PRECISIONS.get(self.precision)
        if dtype not in LOW_DTYPES or dtype is None:
            return nullcontext()
        is_mixed = self.precision.endswith("mixed")
        return torch.autocast(self.promotions.device.type, dtype) if is_mixed else default_dtype(dtype)

    @torch.enable_grad()
    def run(self, observer: Observer) -> None:
        logged: list[Any] = []

        def manual_backward(_: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
            if loss.requires_grad:
                self.scaler.scale(loss).backward(*args, **kwargs)
            observer.check([loss])

        if self.compute_loss is not None:
            with torch.set_grad_enabled(self.is_training), self._context():
                output = self.promotions.call(self.compute_loss, self.batch)
        else:
            stand_ins: dict[str, Any] = {
                "log": lambda _, name, value, *__, **___: logged.append(value),
                "log_dict": lambda _, values, *__, **___: logged.extend(dict(values).values()),
                "manual_backward": manual_backward,
            }
            with patched(self.module, **stand_ins), torch.set_grad_enabled(self.is_training), self._context():
                output = getattr(self.module, self.name)(self.batch, *self.arguments)
        if not self.is_training:
            return observer.check(returned([output, logged]))
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not self.updates_itself and loss is not None:
            manual_backward(None, loss)


# `reproduce`: from a file and a module to an incident.


def _load_tensors(module: nn.Module, saved: dict[str, Any], path: str) -> None:
    """Loads weights and buffers in their saved types. Mended code may have other buffers, but not other weights."""
    weights = {unwrapped(name): weight for name, weight in module.named_parameters() if not is_lazy(weight)}
    for name in sorted(weights.keys() | saved["weights"].keys()):
        there, here = (tuple(some[name].shape) if name in some else "none" for some in (saved["weights"], weights))
        if there != here:
            raise ValueError(
                f"{path} is of another model: for the weight {name} it has {there}, and this module has {here}."
                " Pass the module that was trained."
            )
    buffers = {unwrapped(name): buffer for name, buffer in module.named_buffers()}
    for name, value in (saved["weights"] | saved["buffers"]).items():
        if (tensor := weights.get(name, buffers.get(name))) is not None:
            tensor.data = value.to(tensor.device)


def _fault(session: Session, step: Step, scale: float) -> Fault | None:
    policy, trial = session.promotions.policy, partial(session.trial, step)
    tried, measured = session.sampled_trial(step, scale)
    if tried.is_empty if tried.error is None else not is_cast_error(tried.error):
        fault = overflow.diagnose_early_end(trial, policy)
        if fault is None and tried.error is not None:
            raise tried.error
    elif tried.health.ok:
        fault = first_confirmed(tried, measured)
    elif low := scale_to_cure_at(scale, masses_in_trials(trial, policy)) if tried.health.forward_ok else 1.0:
        fault = overflow.diagnose(trial(policy, low), trial)
    else:
        fault = first_confirmed(trial(policy, min(scale, AMPLE_SCALE)), measured)
    return fault if fault is None or fault.search is None else fault.search.run(fault, session.ladder, trial)


def _run(saved: dict[str, Any], module: Any, path: str, compute_loss: Any) -> Incident | None:
    device = device_of(module)
    is_training = saved["when"]["stage"] is None
    _load_tensors(module, saved, path)
    scaler = torch.amp.GradScaler(device.type, enabled=is_training and saved["scale"] != 1)
    session = Session(
        module, device, saved["precision"], scaling=Scaling(scaler), uncast_buffers=saved["uncast_buffers"]
    )
    for name, layer in session.layers.modules.items():
        layer.training = name not in saved["in_eval_mode"]
    if compute_loss is not None:
        session.state.add_function(compute_loss)
    step = SavedStep(
        batch=move_data_to_device(saved["batch"], device),
        raw_batch=saved["raw_batch"],
        name=saved["method"],
        optimizers=[] if compute_loss else stand_in_for_trainer(module, saved["when"]),
        updates_itself=not getattr(module, "automatic_optimization", True),
        module=module,
        arguments=saved["arguments"],
        compute_loss=compute_loss,
        promotions=session.promotions,
        precision=saved["precision"],
        scaler=scaler,
        is_training=is_training,
    )
    files.set_generators(saved["generators"], device)
    step.rollback = session.save(step, Depth.FIRST)
    present = (name for name in saved["policy"] if name in session.layers.modules or is_outside(name))
    policy = storage.load({name: saved["policy"][name] for name in present})
    with session.promotions.trying(policy):
        fault = _fault(session, step, saved["scale"] if is_training else 1.0)
    if fault is None:
        return None
    journal = Journal(Record(policy, policy), session.layers, Console(speaks=False), None)
    return replace(journal.enter(fault, Handling("warned"), When(**saved["when"], time=time.time())), saved_step=path)


def reproduce(
    path: str | os.PathLike[str], module: nn.Module, *, compute_loss: Callable[[Any], Tensor | None] | None = None
) -> Incident | None:
    """Run a saved step again, in its precision. Returns its incident, or `None` once the code is mended.

    The module and the generators are left as they were.

    Args:
        path: An incident's `saved_step`.
        module: The module that was trained, on the device to use. It has the file's weights during the call.
        compute_loss: For a step of `guard.loop`, the function that was given to `loop.backward`.
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"`path` must be an incident's `saved_step`, got {path!r}. Set `save_steps` to get one.")
    if not isinstance(module, nn.Module):
        raise ValueError(f"`module` must be an nn.Module, got {type(module).__name__}.")
    saved = files.read(path := os.path.expanduser(path))
    if not saved["is_in_the_step"]:
        raise ValueError(f"The fault of {path} arose after the backward pass, so no pass shows it. Try `audit`.")
    if compute_loss is None and not (saved["method"] in STEP_METHODS and hasattr(module, saved["method"])):
        needed = "pass the LightningModule" if saved["method"] in STEP_METHODS else "pass `compute_loss=`"
        method = format_value(saved["method"])
        raise ValueError(f"{path} holds a call of {method}, which is no step method of this module: {needed}.")
    if next(module.parameters(), None) is None and hasattr(module, "configure_model"):
        module.configure_model()  # type: ignore[operator]
    before = Snapshot([*snapshot_of(module), GlobalGenerators(device_of(module))])
    try:
        return _run(saved, module, path, compute_loss)
    finally:
        before.restore()
