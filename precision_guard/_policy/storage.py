"""A policy as users and files spell it, such as `{"head": "fp32", "norm": "bf16+fp32-updates(bias,weight)"}`."""

import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import fsspec
import torch

from precision_guard._model.input_limits import check_archive, format_value, parse_json
from precision_guard._model.layers import unwrapped
from precision_guard._policy.policy import ALL_WEIGHTS, OWN, SWITCHES, TOTAL_SWITCH, Author, Entry, Policy, Wide

PolicySource = Mapping[str, str] | str | os.PathLike[str]

# A policy is written as version 1 wherever that can hold it.
VERSION, _VALUES_OF_VERSION_1 = 2, {"bf16", "fp32"}
STATE_KEY = "PrecisionGuard"
# Bytes. Room for 50,000 long module names; anything larger is some other file.
MAX_FILE_SIZE = 8 * 2**20
# Characters of a module's name, and of its value.
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 1000, 2**16

_UPDATES = "fp32-updates"
_SPELLINGS: dict[str, Wide] = {"bf16": "bf16", "bfloat16": "bf16", "fp32": "fp32", "float32": "fp32", "float": "fp32"}
_SPELLINGS |= {OWN: OWN}
_UPDATED_TENSORS = re.compile(rf"{_UPDATES}\s*(?:\(([^()]+)\))?", re.IGNORECASE)
_ZIP_MAGIC = b"PK\x03\x04"


def _parse(value: str) -> Entry:
    """Raises `ValueError` for a value that names no cure."""
    entry = Entry()
    for part in map(str.strip, value.split("+")):
        if wide := _SPELLINGS.get(part.lower().removeprefix("torch.")):
            entry |= Entry(wide)
        elif part.lower() in SWITCHES:
            entry |= Entry(switches=frozenset({part.lower()}))
        elif TOTAL_SWITCH.fullmatch(part):
            entry |= Entry(switches=frozenset({part}))
        elif found := _UPDATED_TENSORS.fullmatch(part):
            entry |= Entry(updated=frozenset(map(str.strip, (found[1] or ALL_WEIGHTS).split(","))))
        else:
            raise ValueError(part)
    return entry


def _spelling(entry: Entry) -> str:
    parts: list[str] = [entry.wide] if entry.wide else []
    parts += sorted(entry.switches)
    if ALL_WEIGHTS in entry.updated:
        parts.append(_UPDATES)
    if names := sorted(entry.updated - {ALL_WEIGHTS}):
        parts.append(f"{_UPDATES}({','.join(names)})")
    return "+".join(parts)


def spelled(policy: Policy) -> dict[str, str]:
    return {name: _spelling(entry) for name, entry in policy.items()}


def to_stored(policy: Policy) -> dict[str, Any]:
    strings = spelled(policy)
    return {"version": 1 if _VALUES_OF_VERSION_1.issuperset(strings.values()) else VERSION, "policy": strings}


def from_stored(stored: Any, origin: str) -> Policy:
    """Read the versioned form, or a bare mapping from names to types."""
    if isinstance(stored, Mapping) and isinstance(stored.get("policy"), Mapping):
        version = stored.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(
                f'{origin} has the format version {format_value(version)}. Expected "version": 1 or {VERSION}.'
            )
        stored = stored if version > VERSION else stored["policy"]
    if not isinstance(stored, Mapping):
        raise ValueError(f"{origin} must map module names to 'bf16' or 'fp32', but holds a {type(stored).__name__}.")
    if type(version := stored.get("version")) is int and version > VERSION:
        raise ValueError(
            f"{origin} has format version {format_value(version)}, and this release reads up to {VERSION}."
            " Upgrade precision-guard."
        )
    entries = []
    for name, spelling in stored.items():
        try:
            text = spelling if isinstance(spelling, str) else format_value(spelling)
            if len(name) > _MAX_NAME_LENGTH or len(text) > _MAX_VALUE_LENGTH:
                raise ValueError
            entries.append((unwrapped(name), _parse(text)))
        except (ValueError, AttributeError, TypeError):
            raise ValueError(
                f"{origin} maps {format_value(name)} to {format_value(spelling)}. Map module names to 'bf16', 'fp32',"
                f" '{OWN}' or '{_UPDATES}'."
            ) from None
    return Policy(entries)


def load(source: PolicySource | None) -> Policy:
    """A policy that the user gives: a mapping, a `policy.json` or a Lightning checkpoint."""
    return Policy((name, replace(entry, origin=Author.USER)) for name, entry in _read(source).items())


def _read(source: PolicySource | None) -> Policy:
    if source is None or isinstance(source, Mapping):
        return from_stored(source or {}, "`policy`")
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"`policy` must be a dict, or the path of a policy.json or a checkpoint, got {format_value(source)}."
        )
    path = os.path.expanduser(source)
    try:
        filesystem, location = fsspec.core.url_to_fs(path)
        with filesystem.open(location, "rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
            if content.startswith(_ZIP_MAGIC):
                return _from_checkpoint(file, path)
    except OSError as error:
        raise ValueError(f"Cannot read the policy {path}: {error}. Give a policy.json or a checkpoint.") from error
    if len(content) > MAX_FILE_SIZE:
        raise ValueError(f"{path} is too large for a policy file (over {MAX_FILE_SIZE // 2**20} MiB). Check the path.")
    try:
        stored = parse_json(content)
    except ValueError as error:
        raise ValueError(
            f"The policy {path} is truncated or is not JSON ({error}). Repair it, or give a checkpoint of that run."
        ) from error
    return from_stored(stored, f"The policy {path}")


def _from_checkpoint(file: Any, path: str) -> Policy:
    try:
        check_archive(zipfile.ZipFile(file))
    except (ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"The checkpoint {path} is damaged or past a limit ({error}). Give the run's policy.json instead."
        ) from error
    try:
        file.seek(0)
        checkpoint = torch.load(file, map_location="meta", weights_only=True)
    except Exception as error:  # Damaged bytes can lead the unpickler anywhere.
        raise ValueError(
            f"The checkpoint {path} is damaged, or holds objects that `weights_only=True` does not load."
            " Give the run's policy.json instead."
        ) from error
    callbacks = checkpoint.get("callbacks") if isinstance(checkpoint, dict) else None
    state = callbacks.get(STATE_KEY) if isinstance(callbacks, dict) else None
    if state is None:
        raise ValueError(
            f"The checkpoint {path} holds no policy: it is damaged, or saved without the guard or with"
            " `save_weights_only=True`. Give the run's policy.json instead."
        )
    return from_stored(state, f"The policy in {path}")
