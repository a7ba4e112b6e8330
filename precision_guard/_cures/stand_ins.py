"""What takes the place of a module's `forward` while it is promoted."""

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_guard import _torch_internals as internals
from precision_guard._cures.widening import NARROWER, Slot, is_exporting, swap_back, widen, write_back
from precision_guard._model.arithmetic import default_dtype, exact_fp32, without_fp8
from precision_guard._model.hooks import Interceptor
from precision_guard._numerics.formats import LOW_DTYPES, name_of
from precision_guard._numerics.trees import floats_in, is_dense, map_tensors, named_tensors, tensors_in
from precision_guard._rollback.snapshot import Installed

_SHORTHANDS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
_HOST_DEVICES = ("cpu", "meta")
# Masks are filled with -1e9 or the type's least value, which are meant to become -inf. Activations stay far above.
_MASK_FILL = -1e8
# An attribute of a tensor, since Dynamo can trace that.
_UNCAST = "precision_guard_uncast"


def _called_by_the_model() -> bool:
    """False inside the hooks of FSDP and DeepSpeed, whose buffers must keep the type of the weights."""
    if torch.compiler.is_compiling():
        return True
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "forward":
            break
        if frame.f_globals.get("__name__", "").startswith(("torch.distributed", "deepspeed")):
            return False
    return True


class _KeepWide(Interceptor):
    """Redirects the model's own casts to 16 bits, such as `x.half()`, which would undo a promotion."""

    is_probe = False

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._narrower = NARROWER[dtype]

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _inside.dtype is None:  # In a child that is left in 16 bits.
            return func(*args, **kwargs)
        if func in _SHORTHANDS and _SHORTHANDS[func] in self._narrower:
            return args[0].to(self._dtype)
        if func is Tensor.to or func is Tensor.type:
            narrow = [isinstance(arg, torch.dtype) and arg in self._narrower for arg in args]
            if any(narrow) and _called_by_the_model():
                args = [self._dtype if is_narrow else arg for arg, is_narrow in zip(args, narrow, strict=True)]
        if kwargs.get("dtype") in self._narrower and func is not Tensor.view and _called_by_the_model():
            kwargs = {**kwargs, "dtype": self._dtype}
        return func(*args, **kwargs)

    intercept_traced = intercept


class _Outside(NamedTuple):
    """How things were outside a module whose own code is promoted, and are to be again for its children."""

    autocast: torch.dtype | None
    autocast_depth: int
    default: torch.dtype | None
    mode: Any


class _Inside(threading.local):
    def __init__(self) -> None:
        self.dtype: torch.dtype | None = None
        """Of the innermost promoted call that this thread is in."""
        self.outside: _Outside | None = None


_inside = _Inside()


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_dynamo_compiling() and is_exporting():
        # A strict export adds a check of the input's type to each `to`, and under autocast expects the wrong one.
        return tensor.type_as(tensor.new_empty((), dtype=dtype))
    return tensor.to(dtype)


def _cast(value: Any, sources: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    return map_tensors(lambda tensor: _converted(tensor, target) if tensor.dtype in sources else tensor, value)


def attach_uncast(batch: Any, raw_batch: Any) -> None:
    """Gives each 16-bit tensor of a batch its values from before the cast, where no hook has changed them since."""
    raw = dict(named_tensors(raw_batch, "batch"))
    for path, tensor in named_tensors(batch, "batch"):
        was_cast = path in raw and raw[path].dtype not in LOW_DTYPES and tensor.dtype in LOW_DTYPES
        if was_cast and is_dense(tensor) and raw[path].shape == tensor.shape:
            values = raw[path].to(tensor.device, torch.float32)
            setattr(tensor, _UNCAST, torch.where(values.to(tensor.dtype) == tensor, values, tensor))


def _overflows(wide: Tensor, narrow: Tensor) -> bool:
    if wide is narrow or not internals.has_readable_values(wide) or not narrow.isinf().any():
        return False
    return bool((narrow.isinf() & wide.isfinite() & (wide > _MASK_FILL)).any())


class StandIn(Installed):
    """Stands in for one method of one module. As an object it survives pickling and `deepcopy`; a closure would not.

    Every module inside a promoted one has its own, since a region can be entered anywhere: by a direct call, or when
    activation checkpointing repeats a part of it. Dynamo traces `run`, so that keeps to plain statements.
    """

    is_removed = False
    """Other code may still hold it then, and it only passes calls on."""
    calls = 0
    """The eager ones so far."""

    def __init__(self, module: nn.Module, method: str, regions: "Regions") -> None:
        self.module = module
        self.method = method
        self.regions = regions
        # The class of a TorchScript module does not know its methods.
        is_script = isinstance(module, torch.jit.ScriptModule)
        self.replaced = getattr(module, method, None) if is_script else vars(module).get(method)

    @property
    def origin(self) -> "StandIn":
        """The stand-in whose work this one does."""
        return self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. Lightning and transformers read its signature through this name."""
        if self.replaced is not None:
            return self.replaced
        function = getattr(type(self.module), self.method)
        if torch.compiler.is_dynamo_compiling() and isinstance(function, FunctionType):
            # At a graph break, Dynamo looks a bound method up again by its name, and would find this stand-in.
            return partial(function, self.module)
        return function.__get__(self.module, type(self.module))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads the file and the line of a model's `forward` from it."""
        return getattr(type(self.module), self.method).__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.origin.is_removed:
            return self.__wrapped__(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.origin.calls += 1
        return self.run(self.__wrapped__, args, kwargs)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        vars(self.module)[self.method] = self

    def remove(self) -> None:
        """Takes the stand-in off. What other code has put on top of it, or in its place, stays."""
        self.origin.is_removed = True
        attributes = vars(self.module)
        above = _without_removed(attributes.get(self.method))
        if above is None:
            attributes.pop(self.method, None)
        else:
            attributes[self.method] = above
        while isinstance(above, StandIn):
            above.replaced = _without_removed(above.replaced)
            above = above.replaced

    def _device(self, args: Any, kwargs: Any) -> str:
        """The type of device whose autocast counts. Outside the guard, a model can move after it was promoted."""
        if self.regions.is_guarded:
            return self.regions.device
        for tensor in tensors_in((args, kwargs)):
            if tensor.device.type not in _HOST_DEVICES:
                return tensor.device.type
        for weight in self.module.parameters():
            return "cpu" if weight.device.type in _HOST_DEVICES else weight.device.type
        return "cpu"


def _without_removed(method: Any) -> Any:
    while isinstance(method, StandIn) and method.origin.is_removed:
        method = method.replaced
    return method


class Promoted(StandIn):
    own = False
    name = ""

    def __init__(
        self,
        module: nn.Module,
        method: str,
        *,
        name: str,
        dtype: torch.dtype,
        named: bool,
        regions: "Regions",
        own: bool,
        slots: list[Slot],
    ) -> None:
        super().__init__(module, method, regions)
        self.name = name
        self.dtype = dtype
        self.named = named
        self.own = own
        self.slots = slots

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        dtype, narrower, outer = self.dtype, NARROWER[self.dtype], _inside.dtype
        device = self._device(args, kwargs)
        autocast = torch.is_autocast_enabled(device)
        is_traced = torch.compiler.is_compiling()
        met = [tensor.dtype for tensor in floats_in((args, kwargs)) if tensor.dtype in narrower]
        if met and self.regions.reads_uncast_batch and dtype is torch.float32:
            args, kwargs = map_tensors(lambda tensor: getattr(tensor, _UNCAST, tensor), (args, kwargs))
        if met:  # Under autocast, fp32 is the one type that every operation accepts beside any other.
            args, kwargs = _cast((args, kwargs), narrower, torch.float32 if autocast else dtype)
        has_narrow_default = not is_traced and torch.get_default_dtype() in narrower
        swaps = widen(self.slots, dtype)
        met += [swap.original.dtype for swap in swaps]
        if has_narrow_default:
            met.append(torch.get_default_dtype())
        mode = nullcontext() if outer is dtype else _KeepWide(dtype)
        outside = _inside.outside
        if not self.own:
            _inside.outside = None
        elif outer is not dtype:
            low = torch.get_autocast_dtype(device) if autocast else None
            depth = 0 if is_traced else internals.autocast_depth() + autocast
            _inside.outside = _Outside(low, depth, met[-1] if has_narrow_default else None, mode)
            if not is_traced:
                self.regions.autocast = low
        _inside.dtype = dtype
        turns_tf32_off = self.regions.is_exact and outer is None and not is_traced
        try:
            with (
                default_dtype(dtype) if has_narrow_default else nullcontext(),
                torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16) if autocast else nullcontext(),
                exact_fp32(runs_user_code=True) if turns_tf32_off else nullcontext(),
                without_fp8() if outer is None and not (is_traced or self.own) else nullcontext(),
                mode,
            ):
                output = function(*args, **kwargs)
        finally:
            _inside.dtype = outer
            _inside.outside = outside
            changes = swap_back(swaps)
        write_back(changes, writes_weights=self.regions.writes_weights)
        if outer is dtype or (outer is None and self.regions.whole is dtype) or self.method != "forward":
            return output
        if autocast:
            return _cast(output, (torch.bfloat16,), torch.float32)
        if not met or (not self.named and not is_traced and internals.in_backward()):
            return output
        # Without autocast, the next layer needs the type that came in.
        narrowed = _cast(output, (dtype,), met[0])
        if not is_traced and not self.regions.is_guarded and not self.regions.has_warned:
            self._warn_of_overflow(output, narrowed, met[0])
        return narrowed

    def _warn_of_overflow(self, output: Any, narrowed: Any, low_dtype: torch.dtype) -> None:
        if not any(map(_overflows, floats_in(output), floats_in(narrowed))):
            return
        self.regions.has_warned = True
        warnings.warn(
            f"The output of the promoted module {self.name!r} overflows when it is cast back to {name_of(low_dtype)},"
            " as it must be for the next layer in a model with 16-bit weights. A policy that was found under autocast"
            " needs autocast: keep the weights in fp32 and call the model inside `torch.autocast`. Or promote a module"
            " around this one whose output fits, such as the whole model with `{'': 'fp32'}`.",
            stacklevel=1,
        )


class Relay(StandIn):
    """Does another stand-in's work around whatever the module's method is now."""

    def __init__(self, inner: StandIn) -> None:
        super().__init__(inner.module, inner.method, inner.regions)
        self.inner = inner

    @property
    def origin(self) -> StandIn:
        return self.inner

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.inner.run(function, args, kwargs)


class Keeper(StandIn):
    """Keeps a stand-in in force when other code replaces `forward`, as transformers does on `train()` and `eval()`.

    It stands in for the method through which torch calls a module, and so runs before torch looks `forward` up.
    """

    def __init__(self, kept: StandIn) -> None:
        super().__init__(kept.module, internals.MODULE_CALL, kept.regions)
        self.kept = kept

    def _is_inside(self, forward: Any) -> bool:
        """Whether `forward` is the stand-in, or says that it wraps it."""
        while forward is not None and not (isinstance(forward, StandIn) and forward.origin is self.kept):
            forward = getattr(forward, "__wrapped__", None)
        return forward is not None

    def renew(self) -> None:
        if not self._is_inside(self.module.forward):
            Relay(self.kept).install()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A graph cannot change the module.
            is_inside = self._is_inside(self.module.forward)
            return function(*args, **kwargs) if is_inside else self.kept.run(function, args, kwargs)
        self.renew()
        calls = self.kept.calls
        output = function(*args, **kwargs)
        if self.kept.calls == calls and not isinstance(self.module.forward, StandIn):  # It only took the signature.
            Relay(self.kept).install()
        return output


class InsideAutocast(Relay):
    """Promotes a model inside the autocast that Accelerate has put around its `forward`, which would undo that."""

    def __init__(self, inner: Promoted, bare: Callable[..., Any], dtype: torch.dtype) -> None:
        super().__init__(inner)
        self.bare = bare
        self.dtype = dtype

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, outside = _inside.dtype, _inside.outside
        _inside.dtype = _inside.outside = None
        try:
            with torch.autocast(self._device(args, kwargs), self.dtype):
                return _cast(self.inner.run(self.bare, args, kwargs), LOW_DTYPES, torch.float32)
        finally:
            _inside.dtype = outer
            _inside.outside = outside


class Unpromoted(StandIn):
    """Runs a layer in 16 bits inside a module whose own code is promoted, and widens its output."""

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        device = self._device(args, kwargs)
        outer = _inside.dtype
        outside = _inside.outside
        is_traced = torch.compiler.is_compiling()
        if outside is not None:
            # Where the module's own code has entered an autocast of its own, that one holds.
            is_theirs = not is_traced and internals.autocast_depth() > outside.autocast_depth
            autocast = None if is_theirs else outside.autocast
        elif outer is None and not is_traced and internals.in_backward() and not torch.is_autocast_enabled(device):
            autocast = self.regions.autocast  # Checkpointing repeats a call that was made from the promoted code.
            if autocast is None and not any(t.dtype is torch.float32 for t in floats_in((args, kwargs))):
                return function(*args, **kwargs)
        else:
            return function(*args, **kwargs)
        default = None if outside is None else outside.default
        _inside.dtype = _inside.outside = None
        try:
            weights = [p.dtype for p in self.module.parameters() if p.dtype in LOW_DTYPES]
            if weights and autocast is None:
                args, kwargs = _cast((args, kwargs), (torch.float32,), weights[0])
            with (
                nullcontext() if outside is None or is_traced else internals.without_mode(outside.mode),
                nullcontext() if default is None else default_dtype(default),
                nullcontext() if autocast is None else torch.autocast(device, autocast),
            ):
                output = function(*args, **kwargs)
        finally:
            _inside.dtype = outer
            _inside.outside = outside
        return _cast(output, LOW_DTYPES, torch.float32)


class Regions:
    """What the stand-ins of one model share."""

    autocast: torch.dtype | None = None
    """Its type outside the last module whose own code was promoted."""
    is_exact = reads_uncast_batch = False
    writes_weights = True
    """False in an extra pass, whose writes to frozen weights are not wanted."""
    is_guarded = True
    """Whether a guard is at hand, which knows the device and sees an overflow for itself."""
    has_warned = False

    def __init__(self, device: str, whole: torch.dtype | None, *, is_guarded: bool = True) -> None:
        self.device = device
        self.whole = whole
        self.is_guarded = is_guarded
