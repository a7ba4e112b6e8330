"""The state that a model's code keeps outside the model: class attributes, globals, and what functions hold.

Only the user's own code is looked into: all that lies outside the standard library and installed packages, and the
package that defines the step, which may be installed too. Its bytecode tells which globals it names. Functions, classes
and Python modules among those are followed in turn.
"""

import builtins
import dis
import enum
import os
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from precision_guard._rollback.snapshot import SavedCells, has_type

_OTHERS_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
# A model of one of their classes does not make them the user's project.
_FRAMEWORKS = frozenset({"torch", "transformers", "peft", "accelerate", "lightning", "pytorch_lightning"})
_HOOKS = ("__init__", "setup", "teardown", "training_step", "validation_step", "test_step", "predict_step")
_DEFINITIONS = (FunctionType, ModuleType, type, property, staticmethod, classmethod)
_IMMUTABLE = (types.NoneType, int, float, str, bytes, enum.Enum, *_DEFINITIONS)
# The value of a global that `lazy import` binds, until its first use. Python 3.15 introduced it.
_LAZY_IMPORT = getattr(types, "LazyImportType", ())


@dataclass(frozen=True, eq=False)
class Globals:
    """Some of the names in a Python module, or in another namespace."""

    namespace: dict[str, Any]
    names: list[str]


@dataclass(eq=False)
class Closure:
    """The variables that a function shares with its enclosing scopes."""

    code: CodeType
    cells: dict[str, CellType]


def get_cells(function: Any) -> dict[str, CellType]:
    function = getattr(function, "__func__", function)
    if not has_type(function, FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if name != "__class__"}


class UserCode(NamedTuple):
    owners: list[type | Globals]
    """The user's classes, the globals that their code uses, and what their functions hold."""
    closures: list[Closure]
    """Of the user's functions."""
    names: dict[str, set[str]]
    """The names that each of their functions mentions."""
    lazy_imports: list[tuple[dict[str, Any], str]]
    """The namespace and name of each lazy import that was unresolved. Resolving one would run the user's code."""
    reread: Callable[[], "UserCode"]

    def has_resolved_import(self) -> bool:
        return not all(has_type(namespace.get(name), _LAZY_IMPORT) for namespace, name in self.lazy_imports)

    def mentions(self, name: str | None, step: str) -> bool:
        """Returns whether the method `step`, or a function that it may call, has this name in its code."""
        callable_ = (names for function, names in self.names.items() if function == step or not _is_hook(function))
        return any(name in names for names in callable_)


def _is_hook(function: str) -> bool:
    """Returns whether only a training loop calls it."""
    return function in _HOOKS or function.startswith(("on_", "configure_")) or function.endswith("_dataloader")


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _is_users(module_name: str | None, project: str) -> bool:
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None:  # A notebook has no file, and neither has a built-in module.
        return module_name == "__main__"
    if "-packages" in file:
        return _package(module_name) == project and project not in _FRAMEWORKS
    return not file.startswith(_OTHERS_FOLDERS)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the globals that it uses, and all its names, those of attributes too."""
    used = {instruction.argval for instruction in dis.get_instructions(code) if "GLOBAL" in instruction.opname}
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    global_names = frozenset(used).union(*(names for names, _ in inner))
    all_names = frozenset(code.co_names).union(code.co_freevars, *(names for _, names in inner))
    return global_names, all_names


def _functions_of(definition: Any) -> Iterator[Any]:
    if has_type(definition, property):
        yield from (definition.fget, definition.fset)
    elif has_type(definition, cached_property):
        yield definition.func
    elif has_type(definition, type):
        yield from (*definition.__bases__, *vars(definition).values())
    elif has_type(definition, MethodType | staticmethod | classmethod):
        yield definition.__func__
    elif has_type(definition, FunctionType):
        yield getattr(definition, "__wrapped__", None)


def _get_function_state(function: FunctionType) -> Iterator[Globals]:
    """Yields its attributes, and its mutable default arguments."""
    parameter_names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(parameter_names), reversed(function.__defaults__ or ()), strict=False)
    defaults = dict(positional) | (function.__kwdefaults__ or {})
    mutable = {name: value for name, value in defaults.items() if not has_type(value, _IMMUTABLE)}
    for namespace in (vars(function), mutable):
        if names := [name for name in namespace if not name.endswith("__")]:
            yield Globals(namespace, names)


def read_code(definitions: Collection[Any], step: Any) -> UserCode:
    """Reads the user's part of these classes and functions. `step` is the one that defines the step."""
    is_users = partial(_is_users, project=_package(step.__module__))
    classes: list[type] = []
    mentioned: dict[str, set[str]] = defaultdict(set)
    variables: dict[int, tuple[dict[str, Any], set[str]]] = {}
    closures: list[Closure] = []
    function_state: list[Globals] = []
    pending = list(definitions)
    seen = set()

    def use(namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if has_type(namespace.get(name), _DEFINITIONS):
                pending.append(namespace[name])
            elif name in namespace or not hasattr(builtins, name):
                variables.setdefault(id(namespace), (namespace, set()))[1].add(name)

    while pending:
        if id(definition := pending.pop()) in seen:
            continue
        seen.add(id(definition))
        if has_type(definition, type):
            if not is_users(definition.__module__) or has_type(definition, enum.EnumMeta):
                continue
            classes.append(definition)
        elif has_type(definition, FunctionType) and is_users(definition.__globals__.get("__name__")):
            used, every_name = _names_in(definition.__code__)
            mentioned[definition.__name__] |= every_name
            for inner in definition.__code__.co_consts:  # A hook may hand a lambda to the step.
                mentioned[""] |= _names_in(inner)[1] if isinstance(inner, CodeType) else set()
            use(definition.__globals__, used)
            function_state += _get_function_state(definition)
            if cells := get_cells(definition):
                closures.append(Closure(definition.__code__, cells))
                pending += (value for value in SavedCells(cells).entries.values() if has_type(value, _DEFINITIONS))
            for module in map(definition.__globals__.get, used):
                if has_type(module, ModuleType) and is_users(module.__name__):
                    use(vars(module), every_name & vars(module).keys())
        pending += _functions_of(definition)
    used_globals = [Globals(namespace, sorted(names)) for namespace, names in variables.values()]
    bindings = ((found.namespace, name) for found in used_globals for name in found.names)
    lazy_imports = [(namespace, name) for namespace, name in bindings if has_type(namespace.get(name), _LAZY_IMPORT)]
    owners: list[type | Globals] = [*classes, *used_globals, *function_state]
    return UserCode(owners, closures, mentioned, lazy_imports, partial(read_code, definitions, step))
