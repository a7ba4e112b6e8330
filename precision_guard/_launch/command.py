"""Starting the user's command in the place of this process, so that its output, status and signals stay its own."""

import difflib
import inspect
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from precision_guard._callbacks import PrecisionGuard
from precision_guard._model.input_limits import check_structure, format_value

# Variables of the environment: the guard's arguments, and a file that each guarded process writes to.
OPTIONS, MARK = "PRECISION_GUARD_OPTIONS", "PRECISION_GUARD_MARK"
MAX_CONFIG_SIZE = 2**16
# Values in that file, with each alias expanded.
MAX_CONFIG_VALUES = 2**15
_QUOTED_ERROR_LENGTH = 1000
_NOTHING_GUARDED = (
    "precision-guard: nothing was guarded, since the command ran no Trainer of Lightning or transformers on this"
    " machine. For a loop of your own, use `guard.loop`."
)
# A shell script. Its input closes when the command has ended. Its subshell is orphaned, and so no child of the command.
_WATCHER = 'exec 3<&0; (read -r line <&3; test -s "$1" || echo "$2" >&2; rm -f "$1") &'


def _get_child_nodes(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def read_options(path: str) -> dict[str, Any]:
    """Returns `PrecisionGuard`'s arguments from a YAML file. Raises `ValueError` for one that it would refuse."""
    if os.path.getsize(path) > MAX_CONFIG_SIZE:
        raise ValueError(f"{path} is too large for a file of options (over 64 KiB). Check the path.")
    content = Path(path).read_bytes()
    try:
        check_structure(yaml.compose(content, yaml.SafeLoader), MAX_CONFIG_VALUES, _get_child_nodes)
        options = yaml.safe_load(content) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML in UTF-8 or UTF-16: {str(error)[:_QUOTED_ERROR_LENGTH]}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no file of options, since {error}. Check the path and its aliases.") from None
    if not isinstance(options, dict):
        raise ValueError(f"{path} must hold PrecisionGuard's arguments, one to a line, as in `on_overflow: raise`.")
    known = list(inspect.signature(PrecisionGuard).parameters)
    for key in options:
        if key not in known:
            meant = difflib.get_close_matches(str(key), known, 1) or known
            raise ValueError(f"{path}: PrecisionGuard has no argument {format_value(key)}. Use {', '.join(meant)}.")
    for key in ("policy", "dirpath"):  # The program may change its directory.
        if isinstance(value := options.get(key), str) and value and "://" not in value:
            options[key] = os.path.abspath(os.path.expanduser(value))
    try:
        PrecisionGuard(**options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return options


def _watch() -> str:
    """Starts a process that speaks up if the command ends unguarded. Returns the file that keeps it quiet."""
    if os.getpid() == 1:  # A container's first process adopts every orphan.
        return os.devnull
    descriptor, mark = tempfile.mkstemp(prefix="precision-guard-")
    os.close(descriptor)
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    watcher = ["sh", "-c", _WATCHER, "sh", mark, _NOTHING_GUARDED]
    subprocess.run(watcher, stdin=reading, stdout=subprocess.DEVNULL, start_new_session=True, check=False)
    return mark


def run(command: Sequence[str], config: str | None) -> NoReturn:
    """Raises `ValueError` for a wrong option, or a command that does not exist."""
    if os.name != "posix":
        raise ValueError("`run` needs Linux or macOS. Give the Trainer a PrecisionGuard in your script.")
    options = {} if config is None else read_options(config)
    if not command or shutil.which(command[0]) is None:
        cause = f"{command[0]!r} is no program on the PATH" if command else "No command was given"
        raise ValueError(f"{cause}. Give the whole command, as in `precision-guard run python train.py`.")
    path = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, path)), OPTIONS: json.dumps(options), MARK: _watch()}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), os.environ | variables)
