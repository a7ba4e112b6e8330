"""Writing a tape while the real pass runs.

A dispatch mode sees each operation, forward and backward, and lets it run as it is. Whatever goes wrong in noting it
ends the recording, never the pass. Some operations are left off the tape, and what they write becomes an input of the
later ones: collectives, which a replay must never repeat, and all that follows a weight's gradient, such as its
accumulation.
"""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from precision_guard import _torch_internals as internals
from precision_guard._model.hooks import Interceptor, unrecorded
from precision_guard._model.layers import Layers
from precision_guard._model.sites import Site, SiteFinder, op_name
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._numerics.trees import tensors_in
from precision_guard._tape.gaps import Gaps
from precision_guard._tape.gathering import ShardedWeights
from precision_guard._tape.launches import Launch
from precision_guard._tape.listener import Listener, get_device, get_written_tensors
from precision_guard._tape.listening import listening
from precision_guard._tape.numbering import Numbering, address_of, has_storage
from precision_guard._tape.tape import (
    Draws,
    ForeignDraws,
    Kernel,
    Opaque,
    Operation,
    Output,
    Tape,
    Value,
    View,
    kernel_of,
)

# Under a mode they compute singular vectors that nobody asked for, or their inner products miss autocast.
_FORWARD = frozenset(
    {"linalg_svdvals", "linalg_eigvalsh", "linalg_cond", "linalg_matrix_norm", "linalg_matrix_rank", "nuclear_norm"}
    | {"linalg_pinv", "pinverse"}
)
# Under a mode their gradients come from formulas that do not look at values, and that round differently.
_BACKWARD = frozenset({"prod", "cumprod", "masked_fill", "linalg_vander"})
_NODES = ("ProdBackward", "CumprodBackward", "MaskedFillBackward1")
# They hand a tensor's values to Python.
_TO_NUMPY = (Tensor.numpy, Tensor.__array__)
_EXITS = (*_TO_NUMPY, Tensor.tolist, Tensor.item, Tensor.__float__, Tensor.__int__)
_UNRECORDED = "precision_guard.unrecorded"
_NOWHERE = Site()


# The calls that torch computes in another way while any dispatch mode is on, and that therefore run unrecorded.
#
# Recording must not change a bit of the real pass. The lists come from running every operator of torch's own test suite
# with and without a mode that only passes operations on. A replay takes the real results of these calls as inputs.


def _takes_singular_values(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name not in ("norm", "linalg_norm"):
        return False
    order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
    is_of_vectors = name == "norm" or isinstance(args[2] if len(args) > 2 else kwargs.get("dim"), int)
    return order == "nuc" or (order in (2, -2) and not is_of_vectors)


def is_unrecorded(node: Node) -> bool:
    return _UNRECORDED in node.metadata  # type: ignore[operator]


class Calls(Interceptor):
    """Runs those calls unrecorded, and knows the call under way by the name that the user wrote: `linear`,
    not `addmm`.
    """

    def __init__(self, gaps: Gaps, on_exit: Callable[[Tensor], None] | None) -> None:
        """`on_exit` gets each tensor that Python reads."""
        super().__init__()
        self._gaps = gaps
        self._on_exit = on_exit
        self.name: str | None = None

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outer, name = self.name, op_name(func)
        if self._on_exit is not None and func in _EXITS:
            self._on_exit(args[0])
        if func in _TO_NUMPY:
            self._gaps.note_lent(args[0])
        self.name = name
        try:
            if name in _FORWARD or _takes_singular_values(name, args, kwargs):
                with without_recorders():
                    return func(*args, **kwargs)
            result = func(*args, **kwargs)
        finally:
            self.name = outer
        if name in _BACKWARD and isinstance(result, Tensor) and (last := result.grad_fn) is not None:
            for node in (last, *(earlier for earlier, _ in last.next_functions)):  # `vander` ends in a `cat`.
                if node is not None and node.name().startswith(_NODES) and not is_unrecorded(node):
                    self._leave_out(node)
        return result

    def _leave_out(self, node: Node) -> None:
        stack = ExitStack()
        node.metadata[_UNRECORDED] = True  # type: ignore[index]
        node.register_prehook(lambda _: stack.enter_context(without_recorders()))
        node.register_hook(lambda *_: stack.close())


# Writing a tape while the real pass runs.


class UnseenWrite(RuntimeError):
    """The pass computes something that its tape lacks, and it is not known where."""


def leaves_in(value: Any) -> list[Any]:
    """Flattens an operator's result."""
    return [leaf for item in value for leaf in leaves_in(item)] if isinstance(value, list | tuple) else [value]


def without_recorders() -> AbstractContextManager[None]:
    return internals.without_dispatch_modes(Recorder)


class Recorder(Listener):
    def __init__(
        self,
        layers: Layers | None = None,
        *,
        label_of: Callable[[Tensor], Hashable | None] = lambda _: None,
        on_output: Callable[[Hashable, Tensor], None] | None = None,
        unchanged: Container[int] | None = None,
        sees_calls: bool = True,
        on_exit: Callable[[Tensor], None] | None = None,
        verifies: bool = False,
        before_collective: Callable[[], None] | None = None,
        sharded: ShardedWeights | None = None,
    ) -> None:
        """
        Args:
            layers: Names the modules in the operations' sites. Without it, operations have no site.
            label_of: Gets a leaf. With a label, its gradient is an output, before it is accumulated or reduced.
            on_output: Gets each output's label and real value, as in a replay.
            unchanged: The addresses of the inputs that stay as they are until the replay. All others are copied. Give
                it where the recorder does not see all that happens until then.
            sees_calls: False for a model with fused layers, which a function mode would take off their fast path.
            on_exit: Gets each tensor whose values the pass hands to Python or NumPy.
            verifies: Whether each result is checked for unseen writes before it is read. That is slow.
            before_collective: Is called before each collective, and may raise to prevent it.
            sharded: The weights that a replay gathers again. Other gathered ones are copied.
        """
        super().__init__()
        self.tape = Tape()
        self._is_paused = False
        self._numbering = Numbering(self.tape, unchanged, sharded)
        self._find_site = (lambda _: _NOWHERE) if layers is None else SiteFinder(layers).find
        self._gaps = Gaps(self.tape, self._numbering, self._find_site, verifies=verifies)
        self._calls = Calls(self._gaps, on_exit) if sees_calls else None
        self._label_of = label_of
        self._on_output = on_output
        self._last_leaf: tuple[int, int] | None = None
        self._before_collective = before_collective
        self._entered = ExitStack()
        self._producers: dict[int, Operation] = {}
        """For each storage, the last operation that wrote it."""

    def __enter__(self) -> "Recorder":
        self._entered.enter_context(listening())
        self._entered.enter_context(self._calls or nullcontext())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._entered.close()

    def note_unseen(self, results: Sequence[Tensor] = ()) -> None:
        if not (self._is_paused or (_is_in_compiled_backward() and not results)):
            self.tape.unseen.append(self._find_site("replay"))
        with self._attempt(), unrecorded:
            for result in results:
                self._numbering.before_unrecorded_write(result)

    def link_results(self, pairs: Sequence[tuple[Tensor, Tensor]], *, is_random: bool) -> None:
        """Records each compiled result as a copy of its eager counterpart, made by the line that computed that."""
        if self._is_paused or self.tape.failure is not None:
            return
        self.tape.has_compiled_code = True
        self.tape.has_compiled_draws |= is_random
        with self._attempt(), internals.without_function_modes(), unrecorded:
            for result, _ in pairs:  # A compiler reuses storages.
                self._numbering.forget_storage(result)
            for result, counterpart in pairs:
                source = self._numbering.of_operand(counterpart)
                producer = self._producers.get(source.storage)
                site = self._find_site("clone") if producer is None else producer.site
                if self._numbering.number_of(result) is None:
                    kernel, values, written = kernel_of(torch.ops.aten.clone.default), [source], []
                else:  # It shares its storage with an earlier result.
                    written = [self._numbering.of_operand(result)]
                    kernel, values = kernel_of(torch.ops.aten.copy_.default), [*written, source]
                copy = Operation(kernel, list(values), {}, values, written, site, internals.in_backward())
                self._after(copy, (), {}, result)

    def has_computed(self, tensor: Tensor) -> bool:
        """Returns whether a recorded operation has made or written a dense tensor."""
        is_known = self._numbering.number_of(tensor) is not None
        return self._numbering.is_result(tensor) or (is_known and address_of(tensor) in self.tape.overwritten)

    def add_output(self, label: Hashable, tensor: Tensor) -> None:
        if self.tape.failure is None:
            with self._attempt(), internals.without_function_modes(), unrecorded:
                self._gaps.before_reading([tensor], [])
                self.tape.entries.append(Output(label, self._numbering.of_operand(tensor)))
                if self._on_output is not None:
                    self._on_output(label, tensor.detach())

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Operations are left off the tape, but what they overwrite is still kept."""
        before = self._is_paused
        self._is_paused = is_paused
        try:
            yield
        finally:
            self._is_paused = before

    def give_up(self, error: Exception) -> None:
        """Ends the recording, and frees all that the tape holds."""
        self.tape.failure = self.tape.failure or error.with_traceback(None)
        self.tape.entries.clear()
        self.tape.inputs.clear()

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(error)

    def record(
        self,
        kernel: Kernel,
        args: Any,
        kwargs: dict[str, Any],
        compute: Callable[[], Any],
        autocast: tuple[str, torch.dtype] | None = None,
    ) -> Any:
        if self._before_collective is not None and "c10d" in getattr(kernel.function, "namespace", ""):
            self._before_collective()
        operation = None
        if not unrecorded.depth and self.tape.failure is None:
            try:
                with unrecorded:
                    operation = self._before(kernel, args, kwargs)
            except Exception as error:
                self.give_up(error)
        if operation is None:
            return compute()
        operation.autocast = autocast
        collectives = internals.collectives_so_far() if kernel.is_foreign else None
        result = compute()
        try:
            if collectives is None or collectives == internals.collectives_so_far():
                with unrecorded:
                    # What a launch returns is its compiled kernel.
                    self._after(operation, args, kwargs, [] if isinstance(kernel.function, Launch) else result)
        except Exception as error:
            self.give_up(error)
        return result

    def _before(self, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> Operation | None:
        """`None` for an operation that stays off the tape."""
        is_backward = internals.in_backward()
        if is_backward and _is_in_compiled_backward():  # The eager backward pass of its graph follows.
            return None
        if internals.is_capturing():  # The tape's own copies would join the graph.
            raise UnseenWrite("it captures a CUDA graph")
        joins_shards = kernel.name == "cat" and all(map(self._numbering.has_just_arrived, args[0]))
        is_outside = self._is_paused or kernel.is_collective or kernel.decides or joins_shards
        if (is_backward and self._follows_gradient(kernel, args)) or is_outside:
            for tensor in get_written_tensors(kernel, args, kwargs) if kernel.computes else ():
                self._numbering.before_unrecorded_write(tensor)
            return None
        if kernel.name == "lift_fresh":
            self._gaps.note_arrival(args[0])
        if not kernel.computes and not (args and isinstance(args[0], Tensor) and not has_storage(args[0])):
            return None
        if self._gaps.watched:
            read = tensors_in([*args, *kwargs.values()]) if kernel.reads_values else []
            self._gaps.before_reading(read, get_written_tensors(kernel, args, kwargs))
        operands: list[Value] = []
        keeps_masks = kernel.takes_masks and not (kernel.name.startswith("index_put") and args[2].numel() == 1)
        described = [self._described(value, operands, keeps_masks) for value in args]
        keywords = {name: self._described(value, operands, keeps_masks) for name, value in kwargs.items()}
        written = [v for name in kernel.written for v in _values_in(kernel.argument(name, described, keywords))]
        for value in written:
            self._numbering.before_write(value.storage)
            if (found := self.tape.inputs.get(value.storage)) is not None and found.address and not found.gather:
                self.tape.overwritten.setdefault(found.address, found.values)
        name = kernel.name if is_backward or self._calls is None else self._calls.name or kernel.name
        operation = Operation(kernel, described, keywords, operands, written, self._find_site(name), is_backward)
        drops = kernel.has_dropout(args, kwargs)
        operation.is_fixed = drops or kernel.keeps_type
        if drops or kernel.is_random or (kernel.is_foreign and not isinstance(kernel.function, Launch)):
            draws_type = ForeignDraws if kernel.is_foreign else Draws
            operation.draws = draws_type(get_device(args, kwargs), kernel.argument("generator", args, kwargs))
        return operation

    def _described(self, value: Any, operands: list[Value], keeps_masks: bool) -> Any:
        if isinstance(value, Tensor):
            is_kept = keeps_masks and value.dtype is torch.bool
            operands.append(self._numbering.of_constant(value) if is_kept else self._numbering.of_operand(value))
            return operands[-1]
        if type(value) in (list, tuple):
            return type(value)([self._described(item, operands, keeps_masks) for item in value])
        return value

    def _after(self, operation: Operation, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        kernel, numbering, is_new = operation.kernel, self._numbering, False
        if kernel.is_empty and isinstance(result, Tensor) and not result.is_floating_point():
            # Integers hold no rounding, so whatever fills them, as DDP does its bucket indices, need not be seen.
            numbering.before_unrecorded_write(result)
            return
        for leaf in leaves_in(result):
            value = None
            if isinstance(leaf, Tensor):
                if leaf.is_meta or not internals.is_plain(leaf):  # Somebody only works out shapes.
                    return
                value = numbering.of_result(leaf, is_workspace=kernel.has_workspace and leaf.dtype is torch.uint8)
                is_new |= value is not None
                self.tape.is_quantized |= leaf.element_size() == 1 and leaf.is_floating_point()
            operation.results.append(value)
        if not (is_new or operation.written) or self.tape.failure is not None:
            return
        for name in kernel.written:  # An `out` may have been resized.
            if isinstance(out := kwargs.get(name), Tensor):
                operation.kwargs[name] = numbering.of_operand(out)
                operation.written.append(operation.kwargs[name])
        for value in (*operation.operands, *operation.results):
            operation.has_16_bits |= type(value) is View and value.dtype in LOW_DTYPES
            operation.is_fixed |= type(value) is Opaque and not kernel.has_workspace
        self.tape.entries.append(operation)
        for value in filter(None, (*operation.results, *operation.written)):
            self._producers[value.storage] = operation
        if kernel.is_empty and operation.results[0] is not None:
            self._gaps.note_empty(result, operation.site)
        elif self._gaps.verifies:
            self._gaps.note_computed([*tensors_in(result), *get_written_tensors(kernel, args, kwargs)], operation.site)
        if _makes_indices(operation):
            self._keep_in_range(operation, result)

    def _keep_in_range(self, cast: Operation, indices: Tensor) -> None:
        """Clamps replayed indices.

        In fp32 they may come out one higher, and on CUDA one out of range ends the process.
        """
        limits = [self._numbering.of_constant(limit) for limit in indices.aminmax()]
        values = [self._numbering.of_operand(indices), *limits]
        clamp = kernel_of(torch.ops.aten.clamp_.Tensor)
        self.tape.entries.append(Operation(clamp, values, {}, values, values[:1], cast.site, cast.is_backward, [None]))

    def _follows_gradient(self, kernel: Kernel, args: Any) -> bool:
        """Whether an operation of the backward pass accumulates a weight's gradient, or comes after all of them.

        The first one that does so for a weight has the gradient among its arguments. No hook is needed to see it there.
        """
        if (node := internals.running_node()) is None:
            return True
        if (leaf := internals.leaf_of(node)) is None:
            return False
        label = self._label_of(leaf)
        key = (internals.backward_pass_number(), id(leaf))
        if label is not None and key != self._last_leaf and kernel.reads_values:
            tensors = [t for t in tensors_in(args) if t.shape == leaf.shape and t is not leaf.grad and t is not leaf]
            if tensors:
                self._last_leaf = key
                self.add_output(label, next(filter(self._numbering.is_result, tensors), tensors[-1]))
        return label is not None or isinstance(leaf, nn.Parameter)


def _is_in_compiled_backward() -> bool:
    """With gradients enabled, activation checkpointing is repeating a forward pass for that node."""
    return internals.is_compiled_node(internals.running_node()) and not torch.is_grad_enabled()


def _values_in(argument: Any) -> list[Value]:
    if isinstance(argument, View | Opaque):
        return [argument]
    return [value for item in argument for value in _values_in(item)] if isinstance(argument, list | tuple) else []


def _makes_indices(operation: Operation) -> bool:
    if operation.kernel.name not in ("to_copy", "to"):
        return False
    source, result = operation.operands[0], operation.results[0]
    if not (isinstance(source, View) and isinstance(result, View)):
        return False
    return source.dtype.is_floating_point and result.dtype in (torch.int32, torch.int64) and result.end > 0
