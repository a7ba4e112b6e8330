"""A copy of the user's module in one precision, which can be run on the audit's batches."""

import copy
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_guard import _torch_internals as internals
from precision_guard._adapters.lightning.internals import attached_trainer
from precision_guard._diagnosis.casts import uncast_buffers
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._engine.interface import Observer, Step
from precision_guard._engine.session import Scaling, Session, Watch
from precision_guard._model.arithmetic import default_dtype
from precision_guard._model.patches import do_nothing
from precision_guard._numerics.drift import ratio
from precision_guard._numerics.finite import returned
from precision_guard._numerics.formats import LOW_DTYPES, PRECISIONS
from precision_guard._numerics.ranges import subsample
from precision_guard._numerics.trees import cast_floats, floats_in, leaves_of, map_tensors
from precision_guard._policy.policy import Policy
from precision_guard._probes.recording import real_values
from precision_guard._rollback.snapshot import GlobalGenerators
from precision_guard._rollback.state import Depth
from precision_guard._rollback.walk import detached_copy
from precision_guard._tape.tape import kernel_of

_DRAWS = frozenset(
    {"rand", "randn", "rand_like", "randn_like", "normal", "bernoulli", "multinomial", "native_dropout"}
    | {"uniform_", "normal_", "bernoulli_", "exponential_", "log_normal_", "cauchy_"}
)
_REDRAWN = (*LOW_DTYPES, torch.float64)
Forward = Callable[[Any, Any], Any]
# Elements of each output of each batch that are kept, unless the worst is asked for.
_KEPT = 2**18
# Values below this fill a mask, in a way that depends on the type.
_MASK_FILL = -6e4
# The loss scales that 16-mixed tries, as its scaler would in the first steps.
_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)
# Seconds spent on timing a step, beyond one pass.
_TIMING = 0.2


# The audit's copies of a model run in different types, and must draw the same random numbers.


class WideDraws(internals.WatchingMode):
    """Draws in fp32 and rounds, since one seed gives other numbers in each type."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = kernel_of(func)
        kwargs = kwargs or {}
        if kernel.dropout_rate == "dropout_p":  # An attention kernel draws inside, and fp32 takes another kernel.
            args = [0.0 if name == "dropout_p" else value for name, value in zip(kernel.arguments, args, strict=False)]
            return func(*args, **{name: 0.0 if name == "dropout_p" else value for name, value in kwargs.items()})
        if not kernel.is_random or (name := func.overloadpacket.__name__) not in _DRAWS:
            with internals.as_called(func):
                return func(*args, **kwargs)
        dtype = kwargs.get("dtype") or next((t.dtype for t in floats_in(args)), torch.get_default_dtype())
        if dtype not in _REDRAWN or "out" in kwargs:
            return func(*args, **kwargs)
        if "dtype" in kernel.arguments:
            kwargs = {**kwargs, "dtype": torch.float32}
        drawn = func(*map_tensors(_to_fp32, args), **kwargs)
        if name.endswith("_"):
            return args[0].copy_(drawn)
        if name in ("rand", "rand_like"):  # Rounding must not reach 1.
            drawn = drawn.clamp_(max=1 - torch.finfo(dtype).eps / 2)
        return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, drawn)


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _REDRAWN else tensor


# A batch of the audit, as a step of the engine: a training step, or a call of a model that is served.


@dataclass(kw_only=True)
class AuditStep(Step):
    """A batch of the audit. It returns the gradients of its parameters, or the outputs of a model that is served."""

    module: Any
    device: torch.device
    dtype: torch.dtype
    mixed: bool

    def transfer(self, raw_batch: Any) -> Any:
        return move_data_to_device(detached_copy(raw_batch), self.device)


@dataclass(kw_only=True)
class TrainingStep(AuditStep):
    datamodule: Any
    """Its transfer hooks come before the module's, as in a fit. It may be `None`."""
    index: int
    scaler: torch.amp.GradScaler
    compute_loss: Callable[[Any, Any], Any] | None
    """Stands in for the module's `training_step`."""

    @property
    def parameters(self) -> list[Tensor]:
        return [p for p in self.module.parameters() if p.requires_grad]

    def _hook(self, name: str) -> Any:
        has_own = self.datamodule is not None and is_overridden(name, self.datamodule)
        return getattr(self.datamodule if has_own else self.module, name)

    def transfer(self, raw_batch: Any) -> Any:
        if not is_lightning_module(self.module):
            return super().transfer(raw_batch)
        batch = self._hook("on_before_batch_transfer")(detached_copy(raw_batch), 0)
        batch = self._hook("transfer_batch_to_device")(batch, self.device, 0)
        return self._hook("on_after_batch_transfer")(batch, 0)

    def _output(self) -> Any:
        if self.compute_loss is not None:
            return self.compute_loss(self.module, self.batch)
        parameters = list(inspect.signature(self.module.training_step).parameters.values())[1:]
        takes_index = any(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters)
        return self.module.training_step(*((self.batch, self.index) if takes_index else (self.batch,)))

    @torch.enable_grad()
    def run(self, observer: Observer) -> list[Tensor | None]:
        with torch.autocast(self.device.type, self.dtype) if self.mixed else default_dtype(self.dtype):
            output = self._output()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if loss is not None and loss.requires_grad:
            self.scaler.scale(loss).backward()
        observer.check([] if loss is None else [loss])
        return [parameter.grad for parameter in self.parameters]


@dataclass(kw_only=True)
class ServingStep(AuditStep):
    """A call of a model that is served. The code of `forward` around it is not promoted, as `promote` ships none."""

    forward: Forward

    def run(self, observer: Observer) -> list[Tensor]:
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype) if self.mixed else nullcontext():
            outputs = returned(self.forward(self.module, self.batch))
        observer.check(outputs)
        return outputs


# What a model gave on some batches, on the CPU, and how far that is from a reference.


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for tensor in tensors))


def _unmasked(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    is_masked = (actual <= _MASK_FILL) & (expected <= _MASK_FILL) | (actual == expected).logical_and(expected.isinf())
    return actual.masked_fill(is_masked, 0), expected.masked_fill(is_masked, 0)


def _output_error(found: list[Tensor], true: list[Tensor]) -> float:
    """Returns one output's error over the batches. For integers it is the share that differs, and masks agree."""
    if [part.shape for part in found] != [part.shape for part in true]:
        return 1.0
    actual = torch.cat(found)
    expected = torch.cat(true)
    if not expected.is_floating_point():
        return float((actual != expected).sum()) / max(1, len(expected))
    actual, expected = _unmasked(actual, expected)
    return ratio(_norm([actual - expected]), _norm([expected]))


@dataclass
class Totals:
    losses: list[float] = field(default_factory=list)
    gradient: list[Tensor] = field(default_factory=list)
    """Summed over the batches, and unscaled."""
    outputs: list[list[Tensor]] = field(default_factory=list)
    """Of each batch, where the model is served."""

    def add(self, step: RecordedStep, wide: torch.dtype, kept: int) -> None:
        if not step.trained:
            parts = (subsample(real_values(result.detach()), kept).cpu() for result in step.output)
            self.outputs.append(
                [part.to(wide, copy=True) if part.is_floating_point() else part.clone() for part in parts]
            )
            return
        self.losses += [] if step.is_empty else [step.health.loss]
        self.gradient = self.gradient or [torch.zeros(p.shape, dtype=wide, device="cpu") for p in step.trained]
        for total, gradient in zip(self.gradient, step.output, strict=True):
            if gradient is not None:
                total.add_(gradient.to_dense().to("cpu", wide), alpha=1 / step.scale)

    def __add__(self, other: "Totals") -> "Totals":
        both = [a + b for a, b in zip(self.gradient, other.gradient, strict=False)]
        return Totals(self.losses + other.losses, both or self.gradient or other.gradient, self.outputs + other.outputs)

    def loss_error(self, reference: "Totals") -> float:
        if len(self.losses) != len(reference.losses):
            return math.nan
        return ratio(math.dist(self.losses, reference.losses), math.hypot(*reference.losses))

    def error(self, reference: "Totals") -> float:
        """The relative L2 error of the gradient, or of the worst output. Integers count only without floats."""
        if self.gradient:
            errors = (a - r for a, r in zip(self.gradient, reference.gradient, strict=True))
            return ratio(_norm(errors), _norm(reference.gradient))
        found, true = (list(map(list, zip(*totals.outputs, strict=False))) for totals in (self, reference))
        if len(found) != len(true):
            return 1.0
        pairs = list(zip(found, true, strict=True))
        floats = [pair for pair in pairs if pair[1][0].is_floating_point()]
        return max(_output_error(*pair) for pair in floats or pairs)

    def absolute_error(self, reference: "Totals") -> float:
        """The largest difference in any element of a floating output."""
        found, true = (list(chain(*totals.outputs)) for totals in (self, reference))
        if [part.shape for part in found] != [part.shape for part in true]:
            return math.inf
        pairs = (_unmasked(a, b) for a, b in zip(found, true, strict=True) if b.is_floating_point() and b.numel())
        return max((float((a - b).abs().nan_to_num(math.inf, math.inf).max()) for a, b in pairs), default=0.0)


# A copy of the user's module in one precision, which can be run on the audit's batches.


def is_lightning_module(module: Any) -> bool:
    return isinstance(module, nn.Module) and hasattr(module, "automatic_optimization")


def private_copy(module: Any, trainer: Any) -> Any:
    # `deepcopy` refuses a tensor that has a graph, and gradients need no copy.
    held = [value for child in module.modules() for value in vars(child).values() if isinstance(value, Tensor)]
    twin = copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf})
    twin.zero_grad()
    if is_lightning_module(twin):
        vars(twin).update(log=do_nothing, log_dict=do_nothing)
        twin.trainer = trainer
    return twin


@dataclass(frozen=True)
class Material:
    """What all the copies of one audit are made from."""

    master: Any
    """A private copy."""
    datamodule: Any
    batches: list[Any]
    """As the data loader gave them."""
    forward: Forward | None
    seed: GlobalGenerators
    tick: Callable[[], object]
    """Called for each pass and each replay."""
    compute_loss: Forward | None
    is_absolute: bool
    """Whether outputs are judged by their worst absolute error."""


class Subject:
    def __init__(self, material: Material, precision: str, device: torch.device, *, widened: bool = False) -> None:
        """Gives the copy's weights the types that a Trainer would. For a reference, they are `widened` first."""
        master = material.master
        self.tick = material.tick
        self.serves = material.forward is not None
        self.has_own_loss = material.compute_loss is not None
        self.is_absolute = material.is_absolute
        self.precision = precision
        self.device = device
        self.dtype = PRECISIONS[precision]
        self._stored = self.dtype if precision.endswith("true") else torch.float32
        self.module = private_copy(master, attached_trainer(master) if is_lightning_module(master) else None).to(device)
        uncast = uncast_buffers(self.module, self._stored) if self._stored in LOW_DTYPES else {}
        if widened or self._stored is not torch.float32:
            self.module.to(self._stored)
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "16-mixed" and not self.serves)
        self.session = Session(self.module, device, precision, scaling=Scaling(self._scaler), uncast_buffers=uncast)
        self.trained: list[Tensor] = [p for p in self.module.parameters() if p.requires_grad and not self.serves]
        self.reset_scale()
        self.optimizer = None if self.serves else self._make_optimizer()
        material.seed.restore()
        self.steps = [self._step(material, index, batch) for index, batch in enumerate(material.batches)]
        middle = (len(self.steps) + 1) // 2
        self.halves = self.steps[:middle], self.steps[middle:]

    def _step(self, material: Material, index: int, raw: Any) -> AuditStep:
        # Lightning leaves a batch alone unless the precision is a true one other than fp32.
        casts = self._stored is not torch.float32
        shared: dict[str, Any] = {"batch": None, "raw_batch": raw if casts else None, "module": self.module}
        shared |= {"device": self.device, "dtype": self.dtype, "mixed": self.precision.endswith("mixed")}
        step: AuditStep
        if material.forward is not None:
            step = ServingStep(forward=material.forward, **shared)
        else:
            optimizers = [] if self.optimizer is None else [self.optimizer]
            shared |= {"optimizers": optimizers, "datamodule": material.datamodule, "scaler": self._scaler}
            compute_loss = material.compute_loss and partial(self.session.promotions.call, material.compute_loss)
            step = TrainingStep(index=index, compute_loss=compute_loss, **shared)
        step.batch = step.transfer(cast_floats(raw, self._stored) if casts else raw)
        step.rollback = self.session.save(step, Depth.FIRST)
        return step

    def trial(self, step: Step, policy: Policy, scale: float, *watches: Watch) -> RecordedStep:
        self.tick()
        return self.session.trial(step, policy, scale, watches=watches, keeps_traceback=True)

    def at_fitting_scale(self, run: Callable[[float], RecordedStep]) -> RecordedStep:
        """Runs one batch, at the highest loss scale under which its gradients are finite."""
        while True:
            tried = run(self._scales[0])
            if tried.health.finite_gradients or not tried.health.forward_ok or len(self._scales) == 1:
                return tried
            self._scales.pop(0)

    def reset_scale(self) -> None:
        self._scales = list(_SCALES) if self._scaler.is_enabled() else [1.0]

    def add(self, totals: Totals, tried: RecordedStep) -> None:
        wide = torch.float64 if self.dtype is torch.float64 else torch.float32
        totals.add(tried, wide, sys.maxsize if self.is_absolute else _KEPT)

    def error(self, totals: Totals, reference: Totals) -> float:
        """The error that a limit is for."""
        return totals.absolute_error(reference) if self.is_absolute else totals.error(reference)

    def run(self, step: Step, policy: Policy, *watches: Watch) -> RecordedStep:
        """Runs one batch, with the same random numbers as in every other type."""
        return self.at_fitting_scale(lambda scale: self.trial(step, policy, scale, WideDraws, *watches))

    def totals(self, policy: Policy, half: int) -> Totals | None:
        """Returns `None` if some batch is not finite."""
        totals = Totals()
        for step in self.halves[half]:
            if not (tried := self.run(step, policy)).health.ok:
                return None
            self.add(totals, tried)
        return totals

    def step_time(self, policy: Policy) -> float:
        step = self.steps[0]
        assert step.rollback is not None
        times: list[float] = []
        with self.session.promotions.trying(policy):
            while sum(times) < _TIMING and len(times) < 5:
                with step.rollback.aside(self.trained):
                    began = time.perf_counter()
                    step.run(Observer())
                    torch.get_device_module(self.device).synchronize()
                    times.append(time.perf_counter() - began)
        return min(times)

    def _make_optimizer(self) -> Optimizer | None:
        """The module's own, at the learning rate that a warm-up leads to."""
        try:
            found = next(item for item in leaves_of(self.module.configure_optimizers()) if isinstance(item, Optimizer))
        except Exception:  # It may need a Trainer.
            return None
        for group in found.param_groups:
            group["lr"] = group.get("max_lr", group.get("initial_lr", group.get("lr")))
        return found
