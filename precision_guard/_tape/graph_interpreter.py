"""Running one of Dynamo's FX graphs eagerly, so that tapes and hooks see its operations, modules and source lines."""

import ast
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from torch import fx, nn

from precision_guard import _torch_internals as internals
from precision_guard._model.hooks import run_post_hooks, run_pre_hooks
from precision_guard._model.sites import call_at_site, is_library
from precision_guard._numerics.trees import tensors_in

_STACK_FRAME = re.compile(r'^  File "(.+)", line (\d+)', re.MULTILINE)
# One step of a module's path, such as `L['self'].blocks.0`: an attribute or a subscript.
_PATH_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")
Namespaces = Mapping[str, Mapping[str, Any]]
"""The locals (`"L"`) and the globals (`"G"`) of the frame that calls a graph."""


@cache
def _get_source_line(stack_trace: str) -> str | None:
    frames = reversed(_STACK_FRAME.findall(stack_trace))
    return next((f"{path}:{line}" for path, line in frames if not is_library(path)), None)


def _find_module(path: str, namespaces: Namespaces) -> nn.Module | None:
    """Dynamo reuses a graph for every instance of a class, so a module's path is resolved for each call."""
    with suppress(AttributeError, LookupError, SyntaxError, TypeError, ValueError):
        value: Any = namespaces[path[0]]
        for attribute, subscript in _PATH_STEP.findall(path[1:]):
            value = getattr(value, attribute) if attribute else value[ast.literal_eval(subscript)]
        return value if isinstance(value, nn.Module) else None
    return None


class _ModuleCall:
    """The nodes from the first to the last that one call of a module contributed to a graph."""

    def __init__(self, module: nn.Module, nodes: list[fx.Node]) -> None:
        self.module = module
        inside = set(nodes)
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]


class GraphInterpreter(fx.Interpreter):
    """Runs the hooks of `Hooks` around the nodes of each module. The user's own hooks are part of the graph."""

    def __init__(self, graph: fx.GraphModule, namespaces: Namespaces, enclosing_calls: frozenset[str] = frozenset()):
        """`enclosing_calls` has the keys of the module calls that an outer graph has entered."""
        super().__init__(graph)
        self.extra_traceback = False
        self._namespaces = namespaces
        self._enclosing_calls = enclosing_calls
        self._modules: dict[fx.Node, list[nn.Module]] = defaultdict(list)
        self._starting: dict[fx.Node, list[_ModuleCall]] = defaultdict(list)
        self._ending: dict[fx.Node, list[_ModuleCall]] = defaultdict(list)
        self._open_calls: list[_ModuleCall] = []
        self._remaining_nodes = iter(graph.graph.nodes)
        self._find_module_calls([node for node in graph.graph.nodes if node.op.startswith("call_")])

    def _find_module_calls(self, nodes: list[fx.Node]) -> None:
        indices: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for key, (path, _) in (node.meta.get("nn_module_stack") or {}).items():
                indices[key, path].append(index)
        for (key, path), own_indices in indices.items():
            if (module := _find_module(path, self._namespaces)) is None:
                continue
            for index in own_indices:
                self._modules[nodes[index]].append(module)
            if key not in self._enclosing_calls:
                call = _ModuleCall(module, nodes[own_indices[0] : own_indices[-1] + 1])
                self._starting[nodes[own_indices[0]]].append(call)
                self._ending[nodes[own_indices[-1]]].append(call)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        except BaseException:
            self._exit_contexts()
            raise
        finally:
            while self._open_calls:
                run_post_hooks(self._open_calls.pop().module, None)

    def _exit_contexts(self) -> None:
        """Runs the remaining nodes that take no tensor.

        Dynamo turns a `with` block into two such nodes. Without the second, a setting such as the attention backend
        would stay changed for the process.
        """
        for node in self._remaining_nodes:
            with suppress(Exception):  # An operand may be missing.
                if node.op == "call_function" and not tensors_in([self.env[key] for key in node.all_input_nodes]):
                    self.env[node] = super().run_node(node)

    def run_node(self, node: fx.Node) -> Any:
        next(self._remaining_nodes)
        for call in self._starting.get(node, ()):
            run_pre_hooks(call.module, (), {})
            self._open_calls.append(call)
        source = _get_source_line(node.meta.get("stack_trace") or "")
        self.env[node] = result = call_at_site(self._modules.get(node, ()), source, self._compute_node, node)
        for call in reversed(self._ending.get(node, ())):
            self._open_calls.remove(call)
            run_post_hooks(call.module, [self.env[output] for output in call.outputs])
        return result

    def _compute_node(self, node: fx.Node) -> Any:
        """Runs a higher-order operator in a way that shows its parts, where it only wraps them."""
        name = getattr(node.target, "__name__", None)
        if name not in (*internals.SUBGRAPH_OPERATORS, internals.TRITON_OPERATOR):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if name == internals.TRITON_OPERATOR:
            return internals.launch_captured_kernel(*args, **kwargs)
        subgraph, *operands = args[:1] + args[internals.SUBGRAPH_OPERATORS[name] :]
        enclosing_calls = frozenset(node.meta.get("nn_module_stack") or ())
        return GraphInterpreter(subgraph, self._namespaces, enclosing_calls).run(*operands)
