"""Showing a compiled graph to tapes and hooks, without running the user's code again.

Dynamo's FX graph is a function of its tensor inputs, and holds none of the user's side effects. So each call of a
compiled graph is preceded by an eager run of that graph, which tapes and hooks see in its place. The compiled call then
runs unobserved and unchanged, and the tape links its results to those of the eager run. Its node in the backward pass
is followed by the eager backward pass in the same way.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import Node, saved_tensors_hooks

from precision_guard import _torch_internals as internals
from precision_guard._model.hooks import resumed_probe_modes, unrecorded
from precision_guard._model.memory import offloaded, saved_on_the_host
from precision_guard._numerics.trees import tensors_in
from precision_guard._tape.graph_interpreter import GraphInterpreter, Namespaces
from precision_guard._tape.listener import Listener, get_device, get_written_tensors
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.tape import ForeignDraws, Kernel, whole_storage

Gradients = Sequence[Tensor | None]


def _is_linkable(value: Any) -> bool:
    return isinstance(value, Tensor) and internals.is_plain(value) and has_storage(value)


def _get_addresses(values: Sequence[Any]) -> set[int]:
    return {address_of(value) for value in values if _is_linkable(value)}


class _SideEffectBarrier(Listener):
    """Registers on `undo` what takes back each write to `inputs` and each random draw, and refuses collectives."""

    def __init__(self, inputs: Sequence[Any], undo: ExitStack) -> None:
        super().__init__()
        self.is_random = False
        self._unsaved_addresses = _get_addresses(inputs)
        self._saved_generators: set[tuple[torch.device, torch.Generator | None]] = set()
        self._undo = undo

    def record(self, kernel: Kernel, args: Any, kwargs: dict[str, Any], compute: Callable[[], Any], *_: Any) -> Any:
        if kernel.is_collective:
            raise NotImplementedError("a collective must run only once")
        if unrecorded.depth:
            return compute()
        with unrecorded:
            for tensor in filter(_is_linkable, get_written_tensors(kernel, args, kwargs)):
                if (address := address_of(tensor)) in self._unsaved_addresses:
                    self._unsaved_addresses.remove(address)
                    storage = whole_storage(tensor.detach())
                    self._undo.callback(_restore_storage, storage, offloaded(storage))
            is_random = kernel.is_random or kernel.has_dropout(args, kwargs)
            self.is_random |= is_random
            if is_random or kernel.is_foreign:
                self._save_generator(get_device(args, kwargs), kernel.argument("generator", args, kwargs))
        return compute()

    def _save_generator(self, device: torch.device, generator: torch.Generator | None) -> None:
        if (device, generator) not in self._saved_generators:
            self._saved_generators.add((device, generator))
            self._undo.enter_context(ForeignDraws(device, generator).again())


def _restore_storage(storage: Tensor, values: Tensor) -> None:
    with internals.without_any_modes():
        storage.data.copy_(values, non_blocking=True)


@contextmanager
def _without_side_effects(inputs: Sequence[Any]) -> Iterator[_SideEffectBarrier]:
    with ExitStack() as undo, _SideEffectBarrier(inputs, undo) as barrier:
        yield barrier


def _create_alias(value: Any) -> Any:
    """Returns a leaf on the same storage, with a version counter of its own and none of the user's hooks."""
    if not isinstance(value, Tensor):
        return value
    is_weight = isinstance(value, nn.Parameter)
    if internals.is_sharded(value) or not (is_weight or _is_linkable(value)):
        raise NotImplementedError(f"writes to a {type(value).__name__} cannot be undone")
    with internals.without_any_modes():
        if is_weight:
            return nn.Parameter(value.data, value.requires_grad)
        return value.data.requires_grad_(value.requires_grad and torch.is_grad_enabled())


def _get_edge(tensor: Tensor) -> Any:
    """Identifies where autograd sends the gradient of `tensor`."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _link_results(compiled: Sequence[Any], eager: Sequence[Any], inputs: Sequence[Any], *, is_random: bool) -> None:
    """A result on the storage of one of the `inputs` needs no link, since the tape knows that storage."""
    known = _get_addresses(inputs)
    pairs = [
        (result, counterpart)
        for result, counterpart in zip(compiled, eager, strict=True)
        if _is_linkable(result) and _is_linkable(counterpart) and address_of(result) not in known
    ]
    for listener in internals.dispatch_modes(Listener):
        listener.link_results(pairs, is_random=is_random)


def _report_gap(results: Sequence[Any], inputs: Sequence[Any]) -> None:
    known = _get_addresses(inputs)
    for listener in internals.dispatch_modes(Listener):
        listener.note_unseen([result for result in results if _is_linkable(result) and address_of(result) not in known])


class _EagerRun:
    """The eager counterpart of one call of a compiled graph."""

    def __init__(self, graph: fx.GraphModule, args: Sequence[Any], namespaces: Namespaces) -> None:
        self._inputs = [_create_alias(argument) for argument in args]
        differentiable = (pair for pair in zip(args, self._inputs, strict=True) if isinstance(pair[0], Tensor))
        self._inputs_by_edge = {_get_edge(tensor): alias for tensor, alias in differentiable if alias.requires_grad}
        self._outputs_by_index: dict[int, Tensor] = {}
        self._next_inputs: list[Tensor | None] = []
        weights = [alias for alias in self._inputs if isinstance(alias, nn.Parameter)]
        with (
            internals.preserving_autograd_state(),
            resumed_probe_modes(keeps_others=False),  # Dynamo has traced those into the graph.
            # They hide the user's hooks: activation checkpointing counts the tensors that a call saves.
            saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            saved_on_the_host(get_device(args, {}), weights),
            _without_side_effects(self._inputs) as barrier,
        ):
            self._results = tensors_in(GraphInterpreter(graph, namespaces).run(*self._inputs))
        self._is_random = barrier.is_random

    def link_forward(self, results: list[Tensor], node: Node | None) -> None:
        """`node` is the one that computes the compiled backward pass."""
        _link_results(results, self._results, self._inputs, is_random=self._is_random)
        for result, counterpart in zip(results, self._results, strict=True):
            # Of views that share a base, the compiled function returns only the base.
            bases = (internals.view_base(result), internals.view_base(counterpart))
            for output, eager_output in (bases, (result, counterpart)):
                if node is not None and output is not None and eager_output is not None and output.grad_fn is node:
                    self._outputs_by_index[output.output_nr] = eager_output
        for following, index in () if node is None else node.next_functions:
            leaf = internals.leaf_of(following)
            self._next_inputs.append(self._inputs_by_edge.get((following, index) if leaf is None else id(leaf)))
        self._results, self._inputs_by_edge = [], {}

    def link_backward(self, gradients: Gradients, output_gradients: Gradients) -> None:
        """Raises where a gradient of the compiled node has no counterpart."""
        outputs = {self._outputs_by_index[i]: given for i, given in enumerate(output_gradients) if given is not None}
        indices = [index for index, gradient in enumerate(gradients) if gradient is not None]
        inputs: list[Any] = [self._next_inputs[index] for index in indices]
        keeps_graph = internals.is_graph_retained()
        with _without_side_effects([*self._inputs, *output_gradients]):
            eager = torch.autograd.grad(list(outputs), inputs, list(outputs.values()), keeps_graph, allow_unused=True)
        _link_results([gradients[index] for index in indices], eager, output_gradients, is_random=self._is_random)
        if not keeps_graph:
            self._inputs, self._next_inputs, self._outputs_by_index = [], [], {}


def _after_compiled_backward(run: _EagerRun | None, gradients: Gradients, output_gradients: Gradients) -> None:
    with internals.without_function_modes(), internals.without_autocast():
        with suppress(Exception):  # The pass must go on, and its tape has a gap.
            if run is not None:
                return run.link_backward(gradients, output_gradients)
        _report_gap(gradients, output_gradients)


def _find_compiled_node(results: list[Tensor], first_number: int) -> Node | None:
    outputs = (tensor for result in results for tensor in (result, internals.view_base(result)) if tensor is not None)
    nodes = (tensor.grad_fn for tensor in outputs if internals.is_compiled_node(tensor.grad_fn))
    return next((node for node in nodes if internals.node_number(node) >= first_number), None)


def _call_beside_eager_run(
    compiled: Callable[..., Any], graph: fx.GraphModule | None, namespaces: Namespaces, *args: Any
) -> Any:
    run = None
    with suppress(Exception):  # The compiled call must run all the same, and becomes a gap.
        run = None if graph is None else _EagerRun(graph, args, namespaces)
    first_number = internals.newest_node_number() + 1
    with internals.without_dispatch_modes(Listener):
        output = compiled(*args)
    with internals.without_function_modes():
        results = tensors_in(output)
        node = _find_compiled_node(results, first_number)
        try:
            if run is not None:
                run.link_forward(results, node)
        except Exception:  # As when the backend has changed the number of results.
            run = None
        if run is None:
            _report_gap(results, args)
        if node is not None:
            node.register_hook(partial(_after_compiled_backward, run))
    return output


class _UncompiledGraph(GraphInterpreter):
    """Runs a graph that its backend has left to eager kernels, or has split for DDP into compiled parts."""

    def _compute_node(self, node: fx.Node) -> Any:
        """This is the real call, so each node runs as it is."""
        with nullcontext() if node.op == "call_module" else resumed_probe_modes(keeps_others=True):
            return fx.Interpreter.run_node(self, node)

    def _exit_contexts(self) -> None:
        """The real call ends at its exception, as it does without the guard."""

    def call_module(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        part = self.fetch_attr(target)
        if (compiled := getattr(part, internals.DDP_PART, None)) is not None:
            part = copy.copy(part)
            vars(part)[internals.DDP_PART] = partial(call_observed, compiled, self._namespaces)
        return part.forward(*args, **kwargs)


def call_observed(compiled: Callable[..., Any], namespaces: Namespaces, *args: Any) -> Any:
    """Returns `compiled(*args)`, bit for bit, and shows its graph to the open tapes and hooks."""
    graph, is_compiled = internals.find_fx_graph(compiled)
    if graph is None or is_compiled:
        return _call_beside_eager_run(compiled, graph, namespaces, *args)
    _link_results([], [], args, is_random=False)  # It links nothing, but tells the tapes of the compiled code.
    return _UncompiledGraph(graph, namespaces).run(*args)
