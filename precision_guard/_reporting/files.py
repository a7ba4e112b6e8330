"""The files of a run."""

import contextlib
import dataclasses
import itertools
import json
import os
import pickle
import random
import struct
import uuid
import zipfile
from functools import partial
from typing import Any

import fsspec
import numpy as np
import torch
from fsspec.implementations.local import LocalFileSystem

from precision_guard._model.boundary import Boundary
from precision_guard._model.input_limits import check_archive, check_structure, format_value, parse_json
from precision_guard._numerics.trees import FROZEN_DICTS
from precision_guard._policy import storage
from precision_guard._policy.policy import Policy
from precision_guard._reporting.console import Console
from precision_guard._reporting.drawing import SIZE_IN_PIXELS
from precision_guard._reporting.incidents import Incident
from precision_guard._reporting.record import Record
from precision_guard._reporting.summary import SUMMARY_MARK, Summary

INCIDENT_VERSION = 1
POLICY, INCIDENTS, OVERVIEW = "policy.json", "incidents.jsonl", "overview.png"
SUMMARY = "precision-summary.json"
_BESIDE_ANOTHER = "precision-guard-"
# How the guard's own begin. A PNG's header ends with the picture's size.
_BEGINNINGS = {
    INCIDENTS: b'{"version": %d, "step": ' % INCIDENT_VERSION,
    SUMMARY: b'{\n  "format": "%s"' % SUMMARY_MARK.encode(),
    OVERVIEW: b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", *SIZE_IN_PIXELS),
}
VERSION = 1
_MARK = "precision-guard saved step"
# The values in a saved step's containers.
_MAX_SAVED_VALUES = 10**7


# `policy.json`, `incidents.jsonl`, `precision-summary.json` and `overview.png`.
#
# A run's folder may be the working directory, and other programs use such names too. The guard changes only a file that
# it wrote. Where another has the name, it writes its own under that name with `precision-guard-` in front.


def _as_written(policy: Policy) -> bytes:
    return (json.dumps(storage.to_stored(policy), indent=2) + "\n").encode()


def _is_ours(name: str, content: bytes) -> bool:
    """A log may be cut off anywhere. A policy must have the very bytes, since users write policies too."""
    if name != POLICY:
        return _BEGINNINGS[name].startswith(content[: len(_BEGINNINGS[name])])
    try:
        return content == _as_written(storage.from_stored(parse_json(content), name))
    except ValueError:
        return False


def name_to_read(folder: str, name: str) -> str:
    filesystem, root = fsspec.core.url_to_fs(folder)
    return _BESIDE_ANOTHER + name if filesystem.isfile(f"{root}/{_BESIDE_ANOTHER}{name}") else name


def name_to_write(folder: str, name: str) -> str:
    """Returns a name for one of the guard's files that is free, or whose file the guard wrote."""
    filesystem, root = fsspec.core.url_to_fs(folder)
    if (found := name_to_read(folder, name)) != name or not filesystem.exists(path := f"{root}/{name}"):
        return found
    if filesystem.isfile(path):
        with filesystem.open(path, "rb") as file:
            if _is_ours(name, file.read(storage.MAX_FILE_SIZE if name == POLICY else len(_BEGINNINGS[name]))):
                return name
    return _BESIDE_ANOTHER + name


class Files:
    def __init__(self, folder: str, console: Console, record: Record) -> None:
        self.folder = folder
        self._console = console
        self._record = record
        self.policy_path: str | None = None
        """Set while the file holds the current policy."""
        self._attempt = Boundary(partial(console.writing_failed, folder))

    def begin_run(self) -> None:
        """Keep an earlier run's policy from passing for this one's."""
        with self._attempt:
            self._set_aside(name_to_write(self.folder, POLICY), self._record.policy)

    def set_incident_log_aside(self) -> None:
        """Call it before a run that continues no earlier one."""
        with self._attempt:
            filesystem, root = fsspec.core.url_to_fs(self.folder)
            if filesystem.isfile(f"{root}/{(name := name_to_write(self.folder, INCIDENTS))}"):
                self._console.inform(f"an earlier run's {name} is now {self._rename_as_earlier(name)}.")

    def _rename_as_earlier(self, name: str) -> str:
        filesystem, root = fsspec.core.url_to_fs(self.folder)
        stem, suffix = os.path.splitext(name)
        names = (f"{stem}.earlier-{number}{suffix}" for number in itertools.count(1))
        new_name = next(one for one in names if not filesystem.exists(f"{root}/{one}"))
        filesystem.mv(f"{root}/{name}", f"{root}/{new_name}")
        return new_name

    def _set_aside(self, name: str, policy: Policy) -> bool:
        """Returns whether the file holds `policy` already."""
        filesystem, root = fsspec.core.url_to_fs(self.folder)
        if not filesystem.isfile(f"{root}/{name}"):
            return False
        path, stored = os.path.join(self.folder, name), None
        with contextlib.suppress(ValueError):
            stored = storage.load(path)
        if stored == policy:
            return True
        if stored is None or self._record.written.get(self.folder) != stored:
            self._console.policy_set_aside(path, self._rename_as_earlier(name))
        return False

    def write_policy(self, policy: Policy) -> None:
        self.policy_path = None
        with self._attempt:
            name = name_to_write(self.folder, POLICY)
            if not self._set_aside(name, policy):
                write_file(self.folder, name, _as_written(policy))
                self._record.written[self.folder] = policy
            self.policy_path = os.path.join(self.folder, name)

    def write_summary(self, summary: Summary) -> None:
        """That of an evaluation does not replace a fit's."""
        with self._attempt:
            filesystem, root = fsspec.core.url_to_fs(self.folder)
            name = name_to_write(self.folder, SUMMARY)
            if summary.steps or not filesystem.exists(f"{root}/{name}"):
                write_file(self.folder, name, summary.to_bytes())

    def append(self, incident: Incident) -> None:
        with self._attempt:
            filesystem, root = fsspec.core.url_to_fs(self.folder)
            filesystem.makedirs(root, exist_ok=True)
            path = f"{root}/{name_to_write(self.folder, INCIDENTS)}"
            line = json.dumps({"version": INCIDENT_VERSION, **dataclasses.asdict(incident)}) + "\n"
            if filesystem.exists(path) and filesystem.size(path) and filesystem.cat_file(path, start=-1) != b"\n":
                line = "\n" + line  # An earlier run died in the middle of its last line.
            with filesystem.open(path, "ab") as file:
                file.write(line.encode())


def write_file(folder: str, name: str, content: bytes) -> None:
    filesystem, root = fsspec.core.url_to_fs(folder)
    filesystem.makedirs(root, exist_ok=True)
    _write_whole(filesystem, f"{root}/{name}", content)


def _write_whole(filesystem: Any, path: str, content: bytes) -> None:
    """Readers see the old file or the new one."""
    if not isinstance(filesystem, LocalFileSystem):  # An object store shows an upload only once it is whole.
        filesystem.pipe_file(path, content)
        return
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


# The file of a saved step. It holds tensors and plain containers, and whatever the batch is made of.


def generator_states(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    states = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (kind, list(map(int, keys)), *rest)}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def write(folder: str, stem: str, content: dict[str, Any]) -> str:
    """Returns the path, which no earlier file had. Readers never see a part of the file."""
    filesystem, root = fsspec.core.url_to_fs(folder)
    filesystem.makedirs(root, exist_ok=True)
    name, number = f"{stem}.pt", 1
    while filesystem.exists(f"{root}/{name}"):
        name, number = f"{stem}-v{number}.pt", number + 1
    temporary = f"{root}/{name}.{uuid.uuid4().hex}.tmp"
    try:
        if isinstance(filesystem, LocalFileSystem):  # It holds training data, and log folders get shared.
            os.close(os.open(temporary, os.O_CREAT | os.O_EXCL, 0o600))
        with filesystem.open(temporary, "wb") as file:
            torch.save({"format": _MARK, "version": VERSION, **content}, file)
            if isinstance(filesystem, LocalFileSystem):
                file.flush()
                os.fsync(file.fileno())
        filesystem.mv(temporary, f"{root}/{name}")
    finally:
        with contextlib.suppress(OSError):
            filesystem.rm_file(temporary)
    return os.path.join(folder, name)


def read(path: str) -> dict[str, Any]:
    try:
        with fsspec.open(path, "rb") as file:
            check_archive(archive := zipfile.ZipFile(file))
            if damaged := archive.testzip():
                raise ValueError(f"the checksum of {format_value(damaged)} is wrong")
            file.seek(0)
            with torch.serialization.safe_globals(list(FROZEN_DICTS)):
                content = torch.load(file, map_location="cpu", weights_only=True)
            check_structure(content, _MAX_SAVED_VALUES)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ValueError(f"Cannot read the saved step {path}: {error}. Give an incident's `saved_step`.") from error
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"The batch in {path} holds a class that `weights_only=True` does not load. If you trust the file, call"
            f" `reproduce` inside `with torch.serialization.safe_globals([ThatClass]):`. {error}"
        ) from error
    except Exception as error:  # Damaged bytes can lead a reader anywhere.
        raise ValueError(f"{path} is damaged, or is no saved step ({error}). Copy it again.") from error
    if not isinstance(content, dict) or content.get("format") != _MARK:
        raise ValueError(f"{path} is no saved step. Give an incident's `saved_step`.")
    if content["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {content['version']}, and this release reads up to {VERSION}."
            " Upgrade precision-guard."
        )
    return content
