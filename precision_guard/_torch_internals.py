"""Every private name of torch and the other libraries that the package uses. Check this file when they change.

Importing the package needs none of them but `TorchDispatchMode`, which torch's manual documents. A name that a later
torch lacks fails where it is used. For the tape and the other probes that is inside a `Boundary`, where it costs one
check and a message.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode


def _find(name: str, otherwise: Any = None) -> Any:
    """Returns one of torch's names. Where this torch lacks it, that is `otherwise`, or else a function that says so."""

    def missing(*_: Any, **__: Any) -> None:
        raise RuntimeError(f"torch {torch.__version__} has no {name}. Upgrade precision-guard")

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return missing if otherwise is None else otherwise


_dispatch_mode = _find("torch.utils._python_dispatch:_get_current_dispatch_mode")
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_pop_dispatch_mode = _find("torch.utils._python_dispatch:_pop_mode")
_push_dispatch_mode = _find("torch.utils._python_dispatch:_push_mode")
_disable_current_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
_function_modes = _find("torch.overrides:_get_current_function_mode_stack", list)
_pop_function_mode = _find("torch.overrides:_pop_mode")
_push_function_mode = _find("torch.overrides:_push_mode")
_pop_mode_temporarily = _find("torch.overrides:_pop_mode_temporarily", nullcontext)
_enable_reentrant_dispatch = _find("torch.overrides:enable_reentrant_dispatch")
_devices_with_fused_kernels = _find("torch.utils._foreach_utils:_get_fused_kernels_supported_devices", list)
# Every step calls the next ones, so each has a stand-in with which it can still be checked.
never_compile = _find("torch._dynamo.eval_frame:skip_code", lambda _: None)
without_function_modes = _find("torch._C:DisableTorchFunction", nullcontext)
without_autocast = _find("torch._C:_DisableAutocast", nullcontext)
flatten = _find("torch._C._nn:flatten_dense_tensors", lambda tensors: torch.cat([t.flatten() for t in tensors]))
_next_node_number = _find("torch._C._autograd:_get_sequence_nr", int)
frame = sys._getframe

# The attributes under which torch's wrappers keep the module that they wrap.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = frozenset({COMPILED_CHILD, "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# Keys of a module's `__dict__`.
PARAMETERS, BUFFERS = "_parameters", "_buffers"
COMPILED_CALL = "_compiled_call_impl"
MODULE_KEYS = frozenset(vars(nn.Module())) | {COMPILED_CALL}
"""Those that every module has."""
MODULE_TABLES = tuple(key for key, value in vars(nn.Module()).items() if isinstance(value, dict))
"""Those of its weights, its buffers, its children and its hooks."""
# Names of functions, as they show on the stack.
MODULE_CALL, BACKWARD_CALL = "_call_impl", "_engine_run_backward"
# Parts of torch's source, as they show in a traceback.
HIGHER_ORDER_FOLDER = "_higher_order_ops"
RELAYING_FILES = ("_ops.py", "_compile.py", "_dynamo", "overrides.py")
SELF_COMPILING = tuple(os.path.join(torch.__path__[0], *path) for path in ([HIGHER_ORDER_FOLDER], ["nn", "attention"]))
# The function that each call of compiled code starts with, and the method in which Triton times a kernel.
DYNAMO_FRAMES, ENTER_COMPILED = "torch._dynamo.eval_frame", "_callback_from_stance"
TUNE_KERNEL = "_bench"
# The method in which torch's Adam sets up a group's state, and fills the lists that its kernels get.
COLLECT_GROUP = "_init_group"
_TRACING_MODES = tuple(_find("torch._C:_TorchDispatchModeKey.__members__", {}).values())


@contextmanager
def without_any_modes() -> Iterator[None]:
    with without_function_modes(), _disable_current_modes():
        yield


def dispatch_modes(kind: type) -> list[Any]:
    return [mode for mode in _dispatch_modes() if isinstance(mode, kind)]


def has_function_mode(kind: type) -> bool:
    return any(isinstance(mode, kind) for mode in _function_modes())


def get_function_modes() -> list[Any]:
    """Returns this thread's stack, outermost first."""
    return _function_modes()


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in _function_modes():
        _pop_function_mode()
    for mode in modes:
        _push_function_mode(mode)


def without_mode(mode: object) -> AbstractContextManager[Any]:
    """Suspend a function mode, if it is the innermost."""
    return _pop_mode_temporarily() if mode is not None and _function_modes()[-1:] == [mode] else nullcontext()


class WatchingMode(TorchDispatchMode):
    """A mode under which compiled code stays compiled, and which also gets `cond` and `flex_attention`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextmanager
def without_dispatch_modes(kind: type) -> Iterator[None]:
    """Suspend the innermost modes, for as long as they are of this kind."""
    suspended = []
    while isinstance(_dispatch_mode(), kind):
        suspended.append(_pop_dispatch_mode())
    try:
        yield
    finally:
        for mode in reversed(suspended):
            _push_dispatch_mode(mode)


def enter_for_this_node(mode: TorchDispatchMode) -> None:
    """Call in a node's pre-hook. Autograd puts the thread's modes back once it has passed the node's gradients on."""
    _push_dispatch_mode(mode)


def callers_autocast(device: str) -> torch.dtype | None:
    """Returns the type that autocast had where the operator was called. Inside a dispatch mode it is off."""
    with _enable_reentrant_dispatch():
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if is_on else None


def arrives_whole(operator: Any) -> bool:
    """Whether a dispatch mode has been given a composite operator, as happens in inference mode, and not its parts."""
    return torch.is_inference_mode_enabled() and has_schema(operator) and is_composite(operator)


def as_called(operator: Any) -> AbstractContextManager[Any]:
    """Every dispatch mode enters this around its call of an operator.

    Inside a mode, torch turns off autocast, lazy conjugates and the like. The parts of a composite still need them.
    """
    return _with_callers_keys(operator) if arrives_whole(operator) else nullcontext()


@contextmanager
def _with_callers_keys(operator: Any) -> Iterator[None]:
    included = torch._C._dispatch_tls_local_include_set()  # The caller's would lead to the mode that is under way.
    with _enable_reentrant_dispatch():
        excluded = torch._C._dispatch_tls_local_exclude_set()
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "ADInplaceOrView"):
            # That kernel is already under way, and marks the results as views. Doing so twice is an error.
            excluded = excluded.add(torch._C.DispatchKey.ADInplaceOrView)
        with torch._C._ForceDispatchKeyGuard(included, excluded):
            yield


def call_with_lazy_conjugates(compute: Callable[[], Any]) -> Any:
    """Inside a dispatch mode, the operators that a kernel calls would ignore the conjugate bit of `x.mH`."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate, False):
        return compute()


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def preserving_autograd_state() -> Iterator[None]:
    """Restores the grad mode and autocast, which an FX graph may leave changed. It turns autocast's cache off."""
    devices = {"cpu", (torch.accelerator.current_accelerator() or torch.device("cpu")).type}
    autocasts = [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices]
    depth, has_cache = autocast_depth(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_autocast_cache_enabled(has_cache)
        for device, is_enabled, dtype in autocasts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        while autocast_depth() > depth:
            torch.autocast_decrement_nesting()


# Compiled graphs

GRAPH_GLOBAL_PREFIX = "__compiled_fn"
"""Begins the name of the global through which a frame that Dynamo has rewritten calls its graph."""
DYNAMO_GLOBALS = ("torch._dynamo.utils", "CleanupHook", "create")
"""The module, class and function through which Dynamo defines a global."""
COMPILE_FRAME = ("torch._dynamo.convert_frame", None, "_compile")
"""Likewise for the function that compiles a frame and builds its guards."""
DDP_PART = "submod"
"""The attribute that holds the compiled function, in each part of a graph that was split for DDP."""
SUBGRAPH_OPERATORS = {"tag_activation_checkpoint": 1, "invoke_subgraph": 2}
"""The operators that only call their first argument, each with the index at which its operands begin."""
TRITON_OPERATOR = "triton_kernel_wrapper_mutation"
launch_captured_kernel = _find("torch._higher_order_ops.triton_kernel_wrap:triton_kernel_wrapper_mutation_dense")


def get_dynamo_globals() -> list[tuple[dict[str, Any], str]]:
    """Returns the namespace and the name of each global that Dynamo has defined."""
    registry = _find("torch._dynamo.utils:CleanupManager.instance.values", {})
    return [(hook.scope, hook.name) for hooks in list(registry.values()) for hook in hooks if hasattr(hook, "scope")]


def find_fx_graph(function: Any) -> tuple[fx.GraphModule | None, bool]:
    """Returns the graph behind a backend's function, and whether the function is more than that graph's `forward`."""
    function = inspect.unwrap(function, stop=lambda wrapper: hasattr(wrapper, "zero_grad"))
    function = getattr(function, COMPILED_CHILD, function)
    if isinstance(graph := getattr(function, "__self__", function), fx.GraphModule):
        return graph, False
    # AOTAutograd's function has this method of its graph as an attribute.
    if isinstance(graph := getattr(getattr(function, "zero_grad", None), "__self__", None), fx.GraphModule):
        return graph, True
    # Dynamo wraps a function once more if it has inlined `__torch_function__`.
    is_wrapper = inspect.isfunction(function) and function.__module__ == "torch._dynamo.output_graph"
    variables = inspect.getclosurevars(function).nonlocals if is_wrapper else {}
    inner = next((value for name, value in variables.items() if name.endswith("compiled_fn")), None)
    return None if inner is None else find_fx_graph(inner)[0], True


def is_compiled_node(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def call_after_compiled_code(wrapper_frame: Any, function: Callable[[], None]) -> None:
    """`wrapper_frame` is that of the function which `torch.compile` returned, as it calls `ENTER_COMPILED`."""
    wrapper_frame.f_locals["cleanups"].insert(0, function)


# Modules


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    return getattr(module, "_non_persistent_buffers_set", set())


def is_compiled(module: nn.Module) -> bool:
    methods = (getattr(module, name, None) for name in ("forward", "training_step"))
    return (
        getattr(module, COMPILED_CALL, None) is not None
        or COMPILED_CHILD in module._modules
        or any(hasattr(method, "_torchdynamo_orig_callable") for method in methods)
    )


def compiling_backward_without_autocast() -> AbstractContextManager[Any]:
    """By default torch compiles a backward pass under the autocast around the compiled call, even for fp32 layers."""
    config: Any = sys.modules.get("torch._functorch.config")
    is_default = getattr(config, "backward_pass_autocast", None) == "same_as_forward"
    return config.patch(backward_pass_autocast="off") if is_default else nullcontext()


def accelerated_forward(module: nn.Module) -> tuple[Any, torch.dtype] | None:
    """Returns the method and the type inside the autocast that Accelerate has put around `forward`, if it has."""
    bare = vars(module).get("_original_forward")
    state = sys.modules.get("accelerate.state")
    if bare is None or state is None:
        return None
    name = state.AcceleratorState._shared_state.get("_mixed_precision")
    return (bare, torch.float16 if name == "fp16" else torch.bfloat16) if name in ("fp16", "bf16", "fp8") else None


def fsdp_compute_dtype(module: Any) -> torch.dtype | None:
    """The `param_dtype` of a module that FSDP2 shards under a `MixedPrecisionPolicy`."""
    return module._get_fsdp_state()._mp_policy.param_dtype if hasattr(module, "_get_fsdp_state") else None


def _fsdp_groups(sharded: Sequence[Any]) -> list[Any]:
    """Modules that were sharded together share a state. In torch 2.11, that has one group at most."""
    states = dict.fromkeys(module._get_fsdp_state() for module in sharded if hasattr(module, "_get_fsdp_state"))
    groups = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    return [group for some in groups for group in some if group is not None]


def fsdp_reduction_dtypes(sharded: Sequence[nn.Module]) -> set[torch.dtype]:
    weights = (weight for group in _fsdp_groups(sharded) for weight in group.fsdp_params)
    return set(map(_get_reduction_dtype, weights))


def _get_reduction_dtype(weight: Any) -> torch.dtype:
    """Without a `reduce_dtype`, torch 2.11 reduces in the dtype that it computes in, and 2.16 in the gradient's."""
    policy = weight.mp_policy
    gradient_dtype = getattr(weight, "unsharded_grad_dtype", None)
    return policy.reduce_dtype or gradient_dtype or policy.param_dtype or weight.sharded_param.dtype


def fsdp_gradient_places(sharded: Sequence[nn.Module]) -> list[tuple[Any, str]]:
    """The attributes in which FSDP2 adds gradients up until it reduces them."""
    places = []
    for group in _fsdp_groups(sharded):
        places.append((group, "_partial_reduce_output"))
        for weight in group.fsdp_params:
            if not isinstance(getattr(type(weight), "unsharded_accumulated_grad", None), property):
                places.append((weight, "unsharded_accumulated_grad"))
            if hasattr(weight, "_unsharded_param"):
                places.append((weight._unsharded_param, "grad"))
    return places


def reread_weights(rnn: nn.RNNBase) -> None:
    rnn._update_flat_weights()


def metric_state_names(metric: Any) -> list[str]:
    return list(metric._defaults)


# Tensors


def version(tensor: Tensor) -> int:
    """Grows with each write in place, except through `.data`. It is -1 where there is none."""
    return -1 if is_lazy(tensor) or tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor lies on its memory. It and the storage's own object count as two users."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def accumulation_hooks(parameter: Tensor) -> dict[int, Any]:
    return parameter._post_accumulate_grad_hooks or {}


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def is_partitioned(tensor: Tensor) -> bool:
    """Whether it is a weight of ZeRO-3's, which is empty except while its own module runs."""
    return hasattr(tensor, "ds_id")


def whole_size(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", None) or weight.numel()


def is_sharded_type(kind: type) -> bool:
    return hasattr(kind, "to_local")


def is_plain(tensor: Tensor) -> bool:
    """False for a subclass that computes in its own way, as a quantized one does."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_wrappers(types: Sequence[Any]) -> bool:
    """Returns whether a mode can hand a call on these types on, to get it back on their plain parts."""
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


def sharded_like(model: Any, local: Tensor, shape: Sequence[int]) -> Tensor:
    """Wraps this rank's part of a tensor of `shape`, which is sharded as `model` is, if it is."""
    if not is_sharded(model):
        return local
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    found = DTensor.from_local(local, model.device_mesh, model.placements, shape=torch.Size(shape), stride=stride)
    return found.to(model.device)  # Offloaded shards are not on their mesh's device.


def shard_of(whole: Tensor, model: Any) -> Tensor:
    """A tensor that every rank holds whole, sharded as `model` is, if it is."""
    if is_sharded(whole) or not is_sharded(model):
        return whole
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, model.device_mesh).redistribute(placements=model.placements)


def stored_values(tensor: Tensor) -> Tensor:
    """The dense values that this process holds of a sharded, sparse or nested tensor."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        return tensor._values()
    return tensor.values() if tensor.is_nested or tensor.layout != torch.strided else tensor


def sparse_indices(tensor: Tensor) -> Tensor:
    """Returns the indices of a sparse tensor's `stored_values`, which may repeat."""
    return tensor._indices()


def is_symbolic_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def in_function_transform() -> bool:
    """True inside `vmap`, `torch.func.grad` and the like, whose tensors must not leave them."""
    return torch._C._are_functorch_transforms_active()


def in_symbolic_trace() -> bool:
    """True while torch works out a graph or shapes, as `scan` and `export` do. Tensors may then have no values."""
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.backends.cuda.is_built() and torch.cuda.is_current_stream_capturing()


def has_readable_values(tensor: Tensor) -> bool:
    """False where reading them on the host would fail, or would be recorded by a tracer or a CUDA graph."""
    if type(tensor) is not Tensor or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_captured or torch._C._is_tracing() or in_symbolic_trace() or in_function_transform())


def foreach_norm(tensors: list[Tensor], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(tuple(targets), tuple(sources))


def foreach_zero(targets: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_zero_(tuple(targets))


def foreach_add(targets: Sequence[Tensor], terms: Any) -> None:
    torch._foreach_add_(tuple(targets), terms)


def fused_adam(is_decoupled: bool) -> Any:
    return torch._fused_adamw_ if is_decoupled else torch._fused_adam_


def has_fused_kernels(device: torch.device) -> bool:
    return device.type in _devices_with_fused_kernels()


# Operators and autograd


@cache
def argument_names(operator: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)


def has_schema(operator: Any) -> bool:
    """False for a higher-order operator, and for a function of Python's."""
    return hasattr(operator, "_schema")


@cache
def is_composite(operator: Any) -> bool:
    """Whether it is made of other operators. A mode then only meets it in inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def has_autocast_rule(operator: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has_kernel(operator.name(), key) for key in ("AutocastCPU", "AutocastCUDA"))


def is_mutable(operator: Any) -> bool:
    return operator._schema.is_mutable


def written_names(operator: Any) -> list[str]:
    """The arguments that an operator of the dispatcher changes in place, by its schema."""
    return [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def in_backward() -> bool:
    """Returns whether a backward pass is running, also while activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def newest_node_number() -> int:
    return _next_node_number() - 1


def backward_pass_number() -> int:
    return torch._C._current_graph_task_id()


def is_graph_retained() -> bool:
    """Returns the `retain_graph` of the running backward pass."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def running_node() -> Any:
    """`None` outside a backward pass, and in the callbacks at its end."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient the node accumulates, if it is such a node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def fp32_precision(backend: str, operation: str) -> str:
    """The public names are not used, since importing a cuDNN RNN can replace one of them."""
    return torch._C._get_fp32_precision_getter(backend, operation)


def set_fp32_precision(backend: str, operation: str, precision: str) -> None:
    torch._C._set_fp32_precision_setter(backend, operation, precision)


# Scalers, process groups and TensorBoard


def scaler_state(scaler: Any) -> list[Tensor]:
    """The scale and the count of good steps, on the device. Empty until the first loss is scaled."""
    return [] if scaler._scale is None else [scaler._scale, scaler._growth_tracker]


def set_scale(scaler: Any, scale: Tensor) -> None:
    scaler._scale = scale


def unscales_itself(optimizer: Any) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def is_joined(wrapper: Any) -> bool:
    """Whether DDP's `join` has been entered. torch never resets that."""
    return bool(wrapper._join_config.enable)


def collectives_so_far() -> int:
    """A count that grows whenever this process starts a collective in any group."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups: Any = dist.distributed_c10d._world.pg_map
    return sum(map(_collectives_of, groups))


def _collectives_of(group: Any) -> int:
    """Counts a group's collectives in each backend, since a group such as `"cpu:gloo"` may have no default one."""
    count = 0
    for device in getattr(group, "_device_types", ()):
        with suppress(RuntimeError):  # Not every backend counts.
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def event_writer(summary_writer: Any) -> Any:
    return summary_writer._get_file_writer()
