"""Limits on the files that the package reads, so that a foreign one is refused quickly and with a short message."""

import json
import reprlib
import zipfile
from collections.abc import Callable, Collection, Mapping
from typing import Any

MAX_NESTING_DEPTH = 32
_MAX_PICKLE_SIZE = 2**28
# Characters of a value that a message quotes.
_QUOTED_LENGTH = 200
_short_repr = reprlib.Repr(maxlevel=2, maxstring=_QUOTED_LENGTH, maxother=_QUOTED_LENGTH)


def format_value(value: Any) -> str:
    """Returns its `repr`, abbreviated."""
    text = _short_repr.repr(value)
    return text if len(text) <= 2 * _QUOTED_LENGTH else f"{text[:_QUOTED_LENGTH]}..."


def _get_items(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    return value if isinstance(value, list | tuple | set) else ()


def check_structure(root: Any, max_count: int, get_items: Callable[[Any], Collection[Any]] = _get_items) -> None:
    """Raises `ValueError` past `MAX_NESTING_DEPTH` levels or `max_count` values. A shared one counts for each use."""
    level, count = [root], 1
    for _ in range(MAX_NESTING_DEPTH + 1):
        next_level: list[Any] = []
        for value in level:
            next_level += get_items(value)
            if count + len(next_level) > max_count:
                raise ValueError(f"it has over {max_count:,} values")
        if not next_level:
            return
        level, count = next_level, count + len(next_level)
    raise ValueError(f"it is nested over {MAX_NESTING_DEPTH} levels deep")


def parse_json(content: bytes | str) -> Any:
    """Raises `ValueError`. Given bytes, `json` detects byte-order marks and UTF-16."""
    try:
        value = json.loads(content)
    except RecursionError:
        raise ValueError(f"it is nested over {MAX_NESTING_DEPTH} levels deep") from None
    check_structure(value, len(content) + 1)
    return value


def check_archive(archive: zipfile.ZipFile) -> None:
    """Raises `ValueError` unless a file from `torch.save` needs no more memory than it has bytes."""
    for member in archive.infolist():
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        if member.filename.endswith(".pkl") and member.file_size > _MAX_PICKLE_SIZE:
            raise ValueError(f"it has over {_MAX_PICKLE_SIZE // 2**20} MiB beside its tensors")
