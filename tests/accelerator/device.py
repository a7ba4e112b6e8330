"""A simulated accelerator, `sim`, on a machine without a GPU. Importing it changes torch for the whole process.

Its tensors are plain tensors over host memory. As CUDA does, it refuses mixed devices, has a generator and CUDA's
autocast lists, and runs backward passes on autograd's device thread. It counts kernels, host syncs and bytes, and runs
out of memory past a limit. It has the kernels of `vendors`, but no streams, no temporaries and no timings.
"""

import collections
import contextlib
import re
import types
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.accelerator import vendors

aten, Key = torch.ops.aten, torch._C.DispatchKey
_CPU_KEYS = torch._C.DispatchKeySet(Key.CPU)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_SYNCING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}
_WITHOUT_KERNEL = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}


@dataclass
class Meter:
    kernels: collections.Counter = field(default_factory=collections.Counter)
    syncs: int = 0
    bytes: int = 0
    peak: int = 0
    limit: float = float("inf")


meter, generator = Meter(), torch.Generator()
habits = []
"""Each is given an operator and its arguments on the host, and returns the arguments as the kernel sees them."""

_backend = types.ModuleType("sim")
vars(_backend).update(
    _initialized=True,
    _is_in_bad_fork=lambda: False,
    is_initialized=lambda: True,
    is_available=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    device=lambda _: contextlib.nullcontext(),
    synchronize=lambda *_: None,
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda *_: generator.get_state(),
    set_rng_state=lambda state, *_: generator.set_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
_setup_privateuseone_for_python_backend("sim", _backend)
DEVICE = torch.device("sim", 0)


_backward_errors = []


def _refuse(message):
    """An exception on the autograd thread of a backend in Python aborts the process, so it waits for the pass's end."""
    if torch._C._current_graph_task_id() == -1:
        raise torch.OutOfMemoryError(message)
    _backward_errors.append(message)


def _run_backward(run, *args, **kwargs):
    result = run(*args, **kwargs)
    if _backward_errors:
        del _backward_errors[1:]
        raise torch.OutOfMemoryError(_backward_errors.pop())
    return result


torch.autograd._engine_run_backward = partial(_run_backward, torch.autograd._engine_run_backward)


class _Allocation:
    def __init__(self, host_storage):
        self.host_storage, self.size = host_storage, host_storage.nbytes()
        meter.bytes += self.size
        if meter.bytes > meter.limit:
            _refuse(f"sim is out of memory, and was asked for {self.size} bytes")
        meter.peak = max(meter.peak, meter.bytes)

    def __del__(self):
        meter.bytes -= self.size


def _laid_over(tensor, storage, like):
    layout = (like.storage_offset(), like.shape, like.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *layout)
    return tensor


def _allocated(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.allocation = _Allocation(memory)
    return storage


def _device_view(host):
    return _laid_over(torch._C._acc.create_empty_tensor((0,), host.dtype), _allocated(host), host)


def host_view(tensor):
    allocation, empty = getattr(tensor.untyped_storage(), "allocation", None), torch.empty(0, dtype=tensor.dtype)
    return empty if allocation is None else _laid_over(empty, allocation.host_storage, tensor)


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _to_host(value):
    return torch.device("cpu") if isinstance(value, torch.device) else host_view(value) if _is_here(value) else value


@contextlib.contextmanager
def unseen():
    """As inside a kernel, where no mode looks."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _copy(source, target, non_blocking=False):
    meter.kernels["copy"] += 1
    meter.syncs += _is_here(source) != _is_here(target) and not non_blocking
    _to_host(target).copy_(_to_host(source))
    return target


def _check_and_count(name, tensors):
    takes_host_tensors = "index" in name or name.startswith("_fused")
    strays = [tensor for tensor in tensors if not _is_here(tensor) and (tensor.dim() or name in ("cat", "stack"))]
    if strays and not takes_host_tensors:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found sim:0 and cpu")
    is_masked = name == "index" and any(tensor.dtype is torch.bool for tensor in tensors)
    meter.syncs += name in _SYNCING or is_masked
    meter.kernels[name] += name not in _WITHOUT_KERNEL


def _placement(tensor):
    return tensor.untyped_storage().data_ptr(), tensor.shape, tensor.stride()


def _compute(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    _check_and_count(operator.overloadpacket.__name__, tensors)
    views = {id(tensor): (tensor, host_view(tensor)) for tensor in tensors if _is_here(tensor)}
    placements = {key: _placement(view) for key, (_, view) in views.items()}
    args, kwargs = tree_map(lambda leaf: views[id(leaf)][1] if _is_here(leaf) else _to_host(leaf), (args, kwargs))
    for habit in habits:
        args = habit(operator, args)
    # A number that stood for a tensor arrives as a number, which only another overload takes.
    given = zip(operator._schema.arguments, args, strict=False)
    has_number = any(str(argument.type) == "Tensor" and isinstance(value, int | float) for argument, value in given)
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else contextlib.nullcontext():
        if operator.overloadpacket.__name__ in vendors.KERNELS and operator is operator.overloadpacket.default:
            result = vendors.run(operator, args, kwargs)
        else:
            result = (operator.overloadpacket if has_number else operator)(*args, **kwargs)
    for key, (tensor, view) in views.items():
        if _placement(view) != placements[key]:  # It was resized.
            _laid_over(tensor, _allocated(view), view)
    originals = {id(view): tensor for tensor, view in views.values()}

    def on_device(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return originals[id(leaf)] if id(leaf) in originals else _device_view(leaf)

    return tree_map(on_device, result)


def _kernel(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    with unseen():
        if name == "_copy_from":
            return _copy(*args)
        if name in _VIEWS or (name == "set_" and len(args) > 1):
            return operator.redispatch(_CPU_KEYS, *args, **kwargs)
        return _compute(operator, args, kwargs)


def _autocasting(operator, rule, *args, **kwargs):
    def is_eligible(leaf):
        return _is_here(leaf) and leaf.is_floating_point() and leaf.dtype is not torch.float64

    low = torch.get_autocast_dtype("sim")
    all_low = all(leaf.dtype is low for leaf in tree_leaves((args, kwargs)) if is_eligible(leaf))
    dtype = low if rule == "LOWER_PRECISION_FP" or (rule == "PROMOTE" and all_low) else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
        args, kwargs = tree_map(lambda leaf: leaf.to(dtype) if is_eligible(leaf) else leaf, (args, kwargs))
        return operator(*args, **kwargs)


def _operator(name, overload):
    return getattr(getattr(aten, name), overload or "default")


def _register_kernels(everything, operators):
    """Whatever is one kernel on the CPU is one here, and so is each foreach operator."""
    everything.fallback(_kernel, "PrivateUse1")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")):
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        is_whole = name in ("convolution", "convolution_backward", *vendors.KERNELS) or (
            name.startswith("_foreach") and overload != "out"
        )
        if is_whole or (has_kernel(full_name, "CPU") and not has_kernel(full_name, "CompositeImplicitAutograd")):
            operators.impl(operator := _operator(name, overload), partial(_kernel, operator), "PrivateUse1")


def _register_autocast(everything, operators):
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    header = Path(torch.__path__[0], "include/ATen/autocast_mode.h").read_text()
    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        listed = re.search(rf"#define AT_FORALL_{rule}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        for operator in (_operator(*found) for found in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed)):
            operators.impl(operator, partial(_autocasting, operator, rule), "AutocastPrivateUse1")


# The registrations last as long as these objects do.
_libraries = (torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL"))
_register_kernels(*_libraries)
_register_autocast(*_libraries)
