"""What a tape holds: operations, and the tensors that came from outside them.

A tensor is a window on a numbered storage, so views and in-place operations need no rules of their own. The tape holds
no activation. It refers to its inputs, such as weights and the batch, and has copies only of those that were
overwritten.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._model.sites import Site
from precision_guard._rollback.snapshot import GlobalGenerators
from precision_guard._tape.plain_kernels import PLAIN

# Arguments that torch's own kernels write to, though their schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var", "dropout_state")
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "matmul", "linear", "einsum"})
_PRODUCTS |= {"tensordot", "inner", "linalg_matmul", "linalg_multi_dot"}
_PARTS_OF_PRODUCTS = ("_mm", "conv", "attention", "transformer", "rnn", "lstm", "gru", "trilinear")
# They give the same values in any type, and often read a small part of a large table.
_MOVERS = frozenset({"embedding", "index", "index_select", "gather", "clone"})
# Their results decide the shapes of later operations, or are sampled integers. A replay takes the real ones.
_DECIDING = ("nonzero", "argwhere", "unique", "bincount", "multinomial")
# A mask decides how many elements they read.
_MASKED = frozenset({"index", "index_put", "index_put_impl", "masked_select", "masked_scatter"})
# torch's kernels that call other operators, and count on autocast in doing so.
_USE_AUTOCAST = frozenset({"transformer_encoder_layer_fwd", "native_multi_head_attention", "trilinear", "linalg_polar"})
_DROPOUT_RATES = ("dropout_p", "dropout")
# Parts of the names of vendors' kernels that may take fp32 for something else, or lay a workspace out by type.
_ATTENTION = ("flash_attention", "efficient_attention", "cudnn_attention", "fused_attention")
_TIED_TO_TYPE = (*_ATTENTION, "cudnn_rnn", "miopen_rnn")
# Elements. A kernel may choose its way by how its operands are aligned.
_ALIGNMENT = 16


# What the tape knows about each of torch's operators.


@dataclass(frozen=True, eq=False, slots=True)
class Kernel:
    function: Any
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    """The names of the arguments that it changes."""
    computes: bool = True
    """False where it only makes a view, changes a shape or reads a number."""
    reads_values: bool = True
    is_empty: bool = False
    """Whether its result is memory that nothing has written."""
    is_foreign: bool = False
    """Whether it is not one of torch's, so that its schema may not tell all that it does."""
    is_collective: bool = False
    is_product: bool = False
    is_pointwise: bool = False
    may_alias: bool = True
    """Whether a result may lie on the storage of an operand."""
    only_moves: bool = False
    decides: bool = False
    takes_masks: bool = False
    has_workspace: bool = False
    uses_autocast: bool = False
    is_random: bool = False
    keeps_type: bool = False
    """Whether it must not be handed fp32 in the place of 16 bits, and no plain arithmetic can stand in for it."""
    dropout_rate: str | None = None
    """The name of that argument."""

    def argument(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in kwargs or name not in self.arguments:
            return kwargs.get(name)
        position = self.arguments.index(name)
        return args[position] if position < len(args) else None

    def has_dropout(self, args: Any, kwargs: dict[str, Any]) -> bool:
        return self.dropout_rate is not None and bool(self.argument(self.dropout_rate, args, kwargs))


def _written(function: Any, is_collective: bool) -> tuple[str, ...]:
    names = internals.argument_names(function)
    if function.namespace == "fsdp":
        return names
    if function.namespace == "c10d":  # Those that write end in an underscore, and write their first argument.
        return names[:1] if function.overloadpacket.__name__.endswith("_") else ()
    undeclared = () if is_collective else (name for name in names if name in _UNDECLARED_WRITES)
    return tuple(dict.fromkeys((*internals.written_names(function), *undeclared)))


@cache
def kernel_of(function: Any) -> Kernel:
    if not internals.has_schema(function):
        return Kernel(function, function.name(), is_foreign=True, keeps_type=True)
    name, namespace = function.overloadpacket.__name__.strip("_"), function.namespace
    arguments = internals.argument_names(function)
    is_collective = "c10d" in namespace or namespace in ("fsdp", "_dtensor")
    is_foreign = namespace not in ("aten", "prims", "prim", "profiler") and not is_collective
    # In inference mode, `to` and `reshape` arrive whole. They count as views, but may make a copy.
    is_view = function.is_view and not internals.is_composite(function)
    is_shape_only = name.startswith("new_") or name.endswith("_like")
    is_random = torch.Tag.nondeterministic_seeded in function.tags
    dropout_rate = next((rate for rate in _DROPOUT_RATES if rate in arguments), None)
    is_tied = (is_random and dropout_rate is None) or (any(part in name for part in _TIED_TO_TYPE) and not is_foreign)
    return Kernel(
        function,
        name,
        arguments,
        _written(function, is_collective),
        computes=not (
            is_view
            or torch.Tag.inplace_view in function.tags
            or namespace in ("profiler", "prim")
            or name in ("local_scalar_dense", "unsafe_view", "record_stream")
        ),
        reads_values=not is_shape_only,
        is_empty="empty" in name.split("_") and not is_foreign,
        is_foreign=is_foreign,
        is_collective=is_collective,
        is_product=name in _PRODUCTS or any(part in name for part in _PARTS_OF_PRODUCTS),
        is_pointwise=torch.Tag.pointwise in function.tags,
        may_alias=is_foreign or function.is_view or internals.is_composite(function) or internals.is_mutable(function),
        only_moves=name in _MOVERS,
        decides=name.startswith(_DECIDING) or function is torch.ops.aten.repeat_interleave.Tensor,
        takes_masks=name in _MASKED,
        has_workspace="rnn" in name,
        uses_autocast=(is_foreign or name in _USE_AUTOCAST) and not internals.has_autocast_rule(function),
        is_random=is_random and dropout_rate is None,
        keeps_type=is_tied and (name not in PLAIN or "q_descale" in arguments),
        dropout_rate=dropout_rate,
    )


# Making a recorded operation draw the same random numbers again, and leaving its generator where it is.


class Draws:
    """The state of a generator just before an operation."""

    def __init__(self, device: torch.device, generator: torch.Generator | None) -> None:
        """Reads the state of `generator`, or of the device's default one."""
        if generator is None and device.type == "cpu":
            generator = torch.default_generator
        elif generator is None and device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[index]
        self._device = device
        self._generator = generator
        self._state: Any = generator.clone_state() if generator is not None and self._is_cuda else self._read()

    @property
    def _is_cuda(self) -> bool:
        """Setting CUDA's state reseeds the dropout of cuDNN's RNNs. Exchanging it for another does not."""
        return self._device.type == "cuda"

    def _read(self) -> Any:
        if self._generator is None:
            return torch.get_device_module(self._device).get_rng_state(self._device)
        return self._generator.graphsafe_get_state() if self._is_cuda else self._generator.get_state()

    def _write(self, state: Any) -> None:
        if self._generator is None:
            torch.get_device_module(self._device).set_rng_state(state, self._device)
        elif self._is_cuda:
            self._generator.graphsafe_set_state(state)
        else:
            self._generator.set_state(state)

    @contextmanager
    def again(self) -> Iterator[None]:
        now = self._read()
        self._write(self._state.clone_state() if self._is_cuda else self._state)
        try:
            yield
        finally:
            self._write(now)


class ForeignDraws(Draws):
    """A custom operator may also draw from the generators of Python and NumPy."""

    def __init__(self, device: torch.device, generator: torch.Generator | None) -> None:
        super().__init__(device, generator)
        self._host_states = GlobalGenerators(torch.device("cpu"))

    @contextmanager
    def again(self) -> Iterator[None]:
        now = GlobalGenerators(torch.device("cpu"))
        self._host_states.restore()
        try:
            with super().again():
                yield
        finally:
            now.restore()


# What a tape holds: operations, and the tensors that came from outside them.


class View(NamedTuple):
    storage: int
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conjugate: bool = False

    @property
    def end(self) -> int:
        """The elements that its storage must have."""
        if 0 in self.size:
            return 0
        return self.offset + 1 + sum((length - 1) * step for length, step in zip(self.size, self.stride, strict=True))


class Opaque(NamedTuple):
    """A tensor that is only ever handed on whole: a sparse one, or a kernel's workspace."""

    storage: int


Value = View | Opaque


@dataclass(eq=False, slots=True)
class Input:
    """A storage that no recorded operation made."""

    values: Tensor
    """Some tensor on that storage, or on a copy of it."""
    device: torch.device
    address: int | None
    """Identifies the real storage."""
    is_copy: bool = False
    weight: Literal["trained", "frozen"] | None = None
    filled_at: Site | None = None
    """For a gap, which code outside torch has computed: the last line that is known before that code."""
    gather: Callable[[], Tensor] | None = None
    """For a sharded weight, gives the values that its storage begins with. `values` then has only their form."""


@dataclass(eq=False, slots=True)
class Operation:
    kernel: Kernel
    args: list[Any]
    kwargs: dict[str, Any]
    """Both have a `Value` in the place of each tensor."""
    operands: list[Value]
    written: list[Value]
    site: Site
    """In the backward pass, that of the forward operation."""
    is_backward: bool
    results: list[Value | None] = field(default_factory=list)
    """`None` for whatever is no new tensor."""
    has_16_bits: bool = False
    is_fixed: bool = False
    """Whether it must run in its recorded types."""
    draws: Draws | None = None
    autocast: tuple[str, torch.dtype] | None = None
    """In force inside the kernel."""


@dataclass(eq=False, slots=True)
class Output:
    """A tensor that a replay hands to its caller, as it is at this point of the tape."""

    label: Hashable
    value: Value

    @property
    def operands(self) -> list[Value]:
        return [self.value]


@dataclass(eq=False)
class Tape:
    entries: list[Operation | Output] = field(default_factory=list)
    inputs: dict[int, Input] = field(default_factory=dict)
    overwritten: dict[int, Tensor] = field(default_factory=dict)
    """Copies of the inputs that recorded operations wrote to, by their addresses."""
    failure: Exception | None = None
    """Why the recording was given up."""
    is_quantized: bool = False
    """Whether the pass computed with 8-bit floats, or with a quantized weight."""
    unseen: list[Site] = field(default_factory=list)
    """Where the pass ran kernels whose results it cannot tell from its inputs."""
    has_compiled_code: bool = False
    """Whether it has the eager operations of a graph, where the pass ran that graph compiled."""
    has_compiled_draws: bool = False
    """Whether such a graph draws random numbers. The tape then has other numbers than the pass had."""

    @cached_property
    def needed(self) -> list[Operation | Output]:
        """The entries that lead to an output. Ask once the recording has ended."""
        storages: set[int] = set()
        found = []
        for entry in reversed(self.entries):
            if isinstance(entry, Output) or any(v and v.storage in storages for v in (*entry.results, *entry.written)):
                storages.update([value.storage for value in entry.operands])
                found.append(entry)
        return found[::-1]

    @cached_property
    def gaps(self) -> list[Site]:
        """Where outputs come of code outside torch. A replay takes its results as they were, whatever it was given."""
        filled = {number: found.filled_at for number, found in self.inputs.items() if found.filled_at is not None}
        read = {value.storage for entry in self.needed for value in entry.operands} if filled else ()
        return self.unseen + [site for number, site in filled.items() if number in read]

    @property
    def kept_in_16_bits(self) -> list[str]:
        """The names of the fused kernels that even a replay in fp32 runs as recorded."""
        fixed = (one.kernel for one in self.operations if one.is_fixed and one.has_16_bits and not one.is_backward)
        return sorted({kernel.name for kernel in fixed if kernel.is_product or kernel.is_foreign})

    @property
    def has_16_bits(self) -> bool:
        return any(isinstance(entry, Operation) and entry.has_16_bits for entry in self.entries)

    @property
    def operations(self) -> list[Operation]:
        """The operations that lead to an output."""
        return [entry for entry in self.needed if isinstance(entry, Operation)]


def whole_storage(tensor: Tensor) -> Tensor:
    """Returns all of a dense tensor's storage, as a vector of its type."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def with_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a copy in another type, with the same strides and alignment. Attention wants its padded mask, say."""
    offset = int(tensor.storage_offset())
    lead = offset % _ALIGNMENT if tensor.numel() else 0
    length = View(0, dtype, tensor.shape, tensor.stride(), lead).end
    span = tensor.as_strided((length,), (1,), offset - lead).to(dtype, copy=True)
    return span.as_strided(tensor.shape, tensor.stride(), lead)
