"""Shadows: computing single layers again in fp32, on the inputs that they had, forward and backward.

Each call of a shadowed layer gets a tape of its own. After the step, that is replayed as it was and in fp32, and the
two are compared. None of the user's code runs again.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterator
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

from precision_guard import _torch_internals as internals
from precision_guard._model.arithmetic import exact_fp32
from precision_guard._model.boundary import Boundary
from precision_guard._model.hooks import MAX_GRADIENT_HOOKS, Hooks, suspended_probes
from precision_guard._model.layers import Layers, is_fsdp, parameters_of
from precision_guard._model.memory import offloaded
from precision_guard._numerics.drift import Drift, drift_terms
from precision_guard._numerics.finite import HostTransfer
from precision_guard._numerics.trees import floats_in
from precision_guard._probes.measurements import Measurements
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.recording import Calls, Recorder, UnseenWrite, is_unrecorded
from precision_guard._tape.replay import Widens, everything, nothing, replay

# Calls of a layer that the guard picked that are shadowed in a step. A recurrent cell may have thousands.
MAX_CALLS = 4
# Elements of which an effect is summed at a time.
_CHUNK = 2**22


class Shadows:
    """The shadows of one sample. `given_up` collects the picked layers that cannot be shadowed."""

    def __init__(self, layers: Layers, transfer: HostTransfer, attempt: Boundary, given_up: set[str]) -> None:
        self._layers = layers
        self._transfer = transfer
        self._attempt = attempt
        self._given_up = given_up
        self._thread = threading.get_ident()
        self._named: Collection[str] = ()
        self._calls: dict[str, list[TapedCall]] = defaultdict(list)
        self._open: list[tuple[str, TapedCall]] = []
        self._results: list[tuple[str, bool, int, int | None]] = []
        """For each tensor: its layer, whether it is a gradient, and the transfer's entries of its drift and effect."""

    def attach(self, hooks: Hooks, picked: Collection[str], named: Collection[str]) -> None:
        self._named = named
        for name in (*picked, *named):
            hooks.before_forward(self._layers.modules[name], partial(self._before, name))
            hooks.after_forward(self._layers.modules[name], partial(self._after, hooks, name))

    @cached_property
    def _is_sharded(self) -> bool:
        """FSDP frees the weights that it has gathered, so only a tape's copy of them lasts."""
        return any(map(is_fsdp, self._layers.modules.values()))

    def _before(self, name: str, *_: Any) -> None:
        if internals.in_backward() or threading.get_ident() != self._thread:
            return
        if name not in self._named and len(self._calls.get(name, ())) >= MAX_CALLS:
            return
        weights = [] if self._is_sharded else parameters_of(self._layers.modules[name])
        unchanged = {address_of(weight) for weight in weights if not is_lazy(weight) and _is_comparable(weight)}
        has_mode = internals.has_function_mode(Calls) or suspended_probes.is_in_compiled_code
        sees_calls = self._layers.takes_function_modes and not has_mode
        self._open.append((name, TapedCall(unchanged, sees_calls=sees_calls)))

    def _after(self, hooks: Hooks, name: str, output: Any) -> None:
        if self._open and self._open[-1][0] == name and threading.get_ident() == self._thread:
            _, call = self._open.pop()
            if call.end(hooks, output):
                self._calls[name].append(call)

    def end_open_calls(self, hooks: Hooks) -> None:
        """Ends the calls that were under way when the hooks were removed."""
        while self._open:
            self._open.pop()[1].end(hooks, None)

    def close(self) -> None:
        """Compares the calls, and frees their tapes."""
        with exact_fp32() if self._calls else nullcontext():
            while self._calls:
                name = next(iter(self._calls))
                with Boundary(partial(self._give_up, name)):
                    for call in self._calls.pop(name):
                        self._compare(name, call)

    def _compare(self, name: str, call: "TapedCall") -> None:
        for is_gradient, actual, reference, gradient in call.pairs():
            actual = actual.reshape(-1)
            reference = reference.reshape(-1)
            effect = None
            if gradient is not None:
                effect = self._transfer.add(_effect(actual, reference, gradient.reshape(-1)))
            self._results.append((name, is_gradient, self._transfer.add(drift_terms(actual, reference)), effect))

    def _give_up(self, name: str, error: Exception) -> None:
        self._given_up.add(name)
        if name in self._named or not isinstance(error, UnseenWrite):
            with self._attempt:
                raise RuntimeError(f"the shadow of {name}: {error}")

    def abandon(self) -> None:
        self._calls.clear()

    def read_into(self, measured: Measurements) -> None:
        for name, is_gradient, terms, effect in self._results:
            drifts = measured.gradient_drifts if is_gradient else measured.drifts
            drift = Drift.of(self._transfer[terms])
            drifts[name] = drifts[name] | drift if name in drifts else drift
            if effect is not None:
                measured.effects[name] = measured.effects.get(name, 0) + self._transfer.scalar(effect) / measured.scale


def _effect(actual: Tensor, reference: Tensor, gradient: Tensor) -> Tensor:
    """Returns what the difference between two vectors does to the loss, to first order."""
    parts = zip(*(tensor.split(_CHUNK) for tensor in (actual, reference, gradient)), strict=True)
    return torch.stack(
        [(true.float() - found).mul_(slope).nan_to_num_(0, 0, 0).sum() for found, true, slope in parts]
    ).sum()


def _is_comparable(tensor: Tensor) -> bool:
    return internals.is_plain(tensor) and has_storage(tensor)


class TapedCall:
    """The tape of one call of a layer, and of its part of the backward pass. It records from when it is made."""

    def __init__(self, weights: Container[int], *, sees_calls: bool) -> None:
        """`weights` has the addresses of those that need no copy."""
        self._first_node = internals.newest_node_number() + 1
        self._gradients: dict[Hashable, Tensor] = {}
        self._recorder = Recorder(unchanged=weights, sees_calls=sees_calls)
        self._recording = ExitStack()
        self._recording.enter_context(self._recorder)

    def end(self, hooks: Hooks, output: Any) -> bool:
        """Returns whether there is anything to compare."""
        self._recording.close()
        outputs = list(filter(_is_comparable, floats_in(output)))
        for index, tensor in enumerate(outputs):
            self._recorder.add_output((False, index), tensor)
            hooks.on_gradient(tensor, partial(self._keep_gradient, (False, index)))
        nodes = self._nodes_behind(outputs)
        if hooks.has_room_for(len(nodes)):
            self._follow_backward(hooks, nodes)
        return bool(outputs)

    def _keep_gradient(self, label: Hashable, gradient: Tensor) -> None:
        if _is_comparable(gradient):
            self._gradients[label] = offloaded(gradient)

    def _nodes_behind(self, outputs: list[Tensor]) -> set[Node]:
        """Returns the nodes of the graph that the call made."""
        numbers = range(self._first_node, internals.newest_node_number() + 1)
        found: set[Node] = set()
        pending = [tensor.grad_fn for tensor in outputs]
        while pending and len(found) <= MAX_GRADIENT_HOOKS:
            if (node := pending.pop()) is not None and node not in found and internals.node_number(node) in numbers:
                found.add(node)
                pending += (following for following, _ in node.next_functions)
        return found

    def _follow_backward(self, hooks: Hooks, nodes: set[Node]) -> None:
        """The gradients that leave these nodes for anything but a weight are those of the call's inputs."""
        inputs: dict[tuple[Node, int], int] = {}
        for node in nodes:
            if not is_unrecorded(node):
                hooks.before_node(node, partial(internals.enter_for_this_node, self._recorder))
            leaving = {
                position: inputs.setdefault((following, number), len(inputs))
                for position, (following, number) in enumerate(node.next_functions)
                if not (
                    following is None or following in nodes or isinstance(internals.leaf_of(following), nn.Parameter)
                )
            }
            if leaving:
                hooks.after_node(node, partial(self._add_gradients, leaving))

    def _add_gradients(self, leaving: dict[int, int], gradients: tuple[Tensor | None, ...]) -> None:
        for position, index in leaving.items():
            if (gradient := gradients[position]) is not None and _is_comparable(gradient):
                self._recorder.add_output((True, index), gradient)

    def pairs(self) -> Iterator[tuple[bool, Tensor, Tensor, Tensor | None]]:
        """Yields each output and each input's gradient: which it is, its two values, and an output's own gradient."""
        if self._recorder.tape.gaps:
            raise UnseenWrite("it computes outside torch")
        found = self._replayed(nothing)
        references = self._replayed(everything)
        for label, actual in found.items():
            gradient = self._gradients.get(label)
            gradient = None if gradient is None else gradient.to(actual.device, non_blocking=True)
            yield label[0], actual, references[label], gradient

    def _replayed(self, widens: Widens) -> dict[Any, Tensor]:
        found: dict[Any, Tensor] = {}

        def add(label: Hashable, tensor: Tensor) -> None:
            found[label] = found[label] + tensor if label in found else tensor.clone()

        replay(self._recorder.tape, add, widens)
        return found
