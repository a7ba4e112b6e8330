"""The files of a record. docs/formats.md describes the format, which every later release must read."""

import itertools
import json
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from precision_guard._model.input_limits import parse_json
from precision_guard._tools.fingerprint.digest import EXACT, PROJECTIONS, Digest

VERSION = 1
_MAGIC = b"precision-guard fingerprint "
_NAME = re.compile(r"rank(\d+)-part(\d+)\.fingerprint")
_CHUNK = struct.Struct("<cII")  # kind, length and CRC of the payload
_CRC = struct.Struct("<I")
_FRAME = struct.Struct("<QII")  # step, batch within the step, layout
_FACTS, _LAYOUT, _START, _BATCH = b"F", b"L", b"S", b"B"
_WIDTH = 1 + PROJECTIONS
# Bytes of a layout or of the facts, decompressed.
_MAX_JSON_SIZE = 2**26

Kind = Literal["batch", "output", "gradient", "weights", "backward", "draw"]


class RecordError(ValueError):
    """A record is missing, damaged, or unrelated to the other."""


class Position(NamedTuple):
    """What a digest is of, and the module whose code made it."""

    kind: Kind
    module: str | None
    detail: str


Entry = tuple[Position, Digest]


def files_in(folder: Path) -> dict[tuple[int, int], Path]:
    """The record's files by rank and part, in order."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted(((int(match[1]), int(match[2])), path) for match, path in matches if match))


def set_aside(folder: Path, rank: int | None) -> Path | None:
    """Move the files of one rank, or of all, to a new subfolder. Returns it, if there were any."""
    paths = [path for (owner, _), path in files_in(folder).items() if rank in (None, owner)]
    if not paths:
        return None
    targets = (folder / f"earlier-{number}" for number in itertools.count(1))
    target = next(target for target in targets if not target.exists() or (rank and not _holds(target, rank)))
    target.mkdir(exist_ok=True)
    for path in paths:
        path.rename(target / path.name)
    return target


def _holds(folder: Path, rank: int) -> bool:
    return any(owner == rank for owner, _ in files_in(folder))


class RecordWriter:
    """Appends to a new part of a record. Each frame is with the operating system when `frame` returns."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.part = 1 + max((part for owner, part in files_in(folder) if owner == rank), default=0)
        self._file = (folder / f"rank{rank}-part{self.part}.fingerprint").open("xb")
        self._file.write(_MAGIC + b"%d\n" % VERSION)
        self._facts: dict[str, Any] = {}
        self._layouts: dict[tuple[tuple[Any, ...], ...], int] = {}

    def facts(self, **facts: Any) -> None:
        """State what holds from here on. Only changes take space."""
        if changed := {key: value for key, value in facts.items() if self._facts.get(key) != value}:
            self._facts |= changed
            self._write(_FACTS, zlib.compress(json.dumps(changed).encode()))

    def frame(self, step: int, batch: int | None, entries: Sequence[Entry]) -> None:
        """Write a batch, or with `batch=None` the weights that a fit starts from."""
        layout = tuple((*place, digest.type) for place, digest in entries)
        if layout not in self._layouts:
            self._layouts[layout] = len(self._layouts)
            self._write(_LAYOUT, zlib.compress(json.dumps(layout).encode()))
        payload = _FRAME.pack(step, batch or 0, self._layouts[layout])
        payload += np.array([digest.hash for _, digest in entries], "<u4").tobytes()
        for stored, wide in (("<f4", False), ("<f8", True)):
            numbers = [d.numbers for _, d in entries if d.numbers and (d.type == "fp64") == wide]
            largest = 1e150 if wide else float(np.finfo(stored).max)  # Distances between these are finite.
            payload += np.nan_to_num(numbers).clip(-largest, largest).astype(stored).tobytes()
        self._write(_START if batch is None else _BATCH, payload)
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, kind: bytes, payload: bytes) -> None:
        head = _CHUNK.pack(kind, len(payload), zlib.crc32(payload))
        # With a check of its own, a damaged length cannot pass for the end of a killed run.
        self._file.write(head + _CRC.pack(zlib.crc32(head)) + payload)


class Layout:
    """The places and types of a frame's entries, which most frames share."""

    def __init__(self, text: bytes) -> None:
        rows = parse_json(text)
        self.places = [Position(*row[:3]) for row in rows]
        self.types: list[str] = [row[3] for row in rows]
        self.narrow = sum(name not in (EXACT, "fp64") for name in self.types)
        self.size = 4 * len(rows) + _WIDTH * (4 * self.narrow + 8 * self.types.count("fp64"))
        self.has_weights = any(place.kind == "weights" for place in self.places)


@dataclass(frozen=True)
class Frame:
    """One batch of one rank, decoded on demand. `before` is the latest earlier frame that holds weights."""

    layout: Layout
    data: memoryview
    facts: dict[str, Any]
    before: "Frame | None"
    starts_fit: bool

    def hashes(self) -> "np.ndarray[Any, Any]":
        return np.frombuffer(self.data, "<u4", len(self.layout.places))

    def entries(self) -> list[Entry]:
        start = 4 * len(self.layout.places)
        middle = start + 4 * _WIDTH * self.layout.narrow
        narrow = iter(np.frombuffer(self.data[start:middle], "<f4").reshape(-1, _WIDTH).tolist())
        wide = iter(np.frombuffer(self.data[middle:], "<f8").reshape(-1, _WIDTH).tolist())
        return [
            (place, Digest(name, code, () if name == EXACT else next(wide if name == "fp64" else narrow)))
            for place, name, code in zip(self.layout.places, self.layout.types, self.hashes().tolist(), strict=True)
        ]


Frames = dict[tuple[int, int], Frame]


def _chunks(path: Path) -> Iterator[tuple[bytes, memoryview]]:
    """The whole chunks. A file may end anywhere, since a run may be killed at any time."""
    with open(path, "rb") as file:
        line = file.readline(len(_MAGIC) + 10)
        first = re.fullmatch(re.escape(_MAGIC) + rb"(\d{1,9})\n", line)
        if first is None:
            if _MAGIC.startswith(line.rstrip(b"0123456789")) and not file.read(1):
                return
            raise ValueError("it does not begin as a fingerprint does")
        if int(first[1]) > VERSION:
            raise RecordError(
                f"{path} has format version {int(first[1])}, and this release reads up to version {VERSION}. "
                "Upgrade precision-guard."
            )
        size = os.fstat(file.fileno()).st_size
        head_size = _CHUNK.size + _CRC.size
        while (at := file.tell()) + head_size <= size:
            head = file.read(head_size)
            kind, length, crc = _CHUNK.unpack_from(head)
            sound = _CRC.unpack_from(head, _CHUNK.size)[0] == zlib.crc32(head[: _CHUNK.size])
            if sound and at + head_size + length > size:
                return
            if not sound or zlib.crc32(payload := file.read(length)) != crc:
                raise ValueError(f"the checksum at byte {at} is wrong")
            yield kind, memoryview(payload)


def _decompress(payload: memoryview) -> bytes:
    text = zlib.decompressobj().decompress(payload, _MAX_JSON_SIZE + 1)
    if len(text) > _MAX_JSON_SIZE:
        raise ValueError(f"a chunk expands to over {_MAX_JSON_SIZE // 2**20} MiB")
    return text


def _read_part(path: Path, frames: Frames) -> None:
    facts: dict[str, Any] = {}
    layouts: list[Layout] = []
    before, starts_fit = None, True
    for kind, payload in _chunks(path):
        if kind == _FACTS:
            facts = facts | parse_json(_decompress(payload))
        elif kind == _LAYOUT:
            layouts.append(Layout(_decompress(payload)))
        elif kind in (_START, _BATCH):
            step, batch, index = _FRAME.unpack_from(payload)
            frame = Frame(layouts[index], payload[_FRAME.size :], facts, before, starts_fit)
            if len(frame.data) != frame.layout.size or "layers" not in facts or (kind == _BATCH and before is None):
                raise ValueError(f"step {step} is incomplete")
            if kind == _BATCH:
                if starts_fit:  # A resumed run takes over from the one that went on past its checkpoint.
                    for key in [key for key in frames if key[0] >= step]:
                        del frames[key]
                frames[step, batch] = frame
                starts_fit = False
            before = frame if kind == _START or frame.layout.has_weights else before


def read(folder: Path) -> list[Frames]:
    """Reads each rank's frames, by step and batch within the step."""
    ranks: dict[int, Frames] = {}
    try:
        files = files_in(folder)
        for (rank, part), path in files.items():
            if part > 1 and (rank, part - 1) not in files and rank in ranks:
                raise RecordError(f"{folder} lacks rank{rank}-part{part - 1}.fingerprint. Copy the whole folder again.")
            try:
                _read_part(path, ranks.setdefault(rank, {}))
            except RecordError:
                raise
            except MemoryError as error:
                raise RecordError(
                    f"{path} does not fit in memory. Compare on a larger machine, or shorter runs."
                ) from error
            except (ValueError, LookupError, TypeError, struct.error, zlib.error) as error:
                raise RecordError(f"{path} is damaged: {error}. Copy it again, or record the run again.") from error
    except OSError as error:
        raise RecordError(
            f"Cannot read {error.filename or folder}: {error.strerror}. Pass the `dirpath` of a Fingerprint callback."
        ) from error
    if not ranks:
        raise RecordError(f"{folder} holds no record. Pass the `dirpath` of a Fingerprint callback that saw a `fit`.")
    if not any(ranks.values()):
        raise RecordError(f"The record in {folder} ends before its first step. Record the run again.")
    latest = next(frames[max(frames)] for frames in ranks.values() if frames)
    size = latest.facts["environment"]["processes"]
    if missing := [rank for rank in range(size) if rank not in ranks]:
        raise RecordError(f"{folder} lacks rank {missing[0]} of {size}. Copy the files of every node into one folder.")
    return [ranks[rank] for rank in range(size)]
