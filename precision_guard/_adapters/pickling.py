"""A guard's options and record as primitives, so that its pickle names no class but its own.

Libraries that save their callbacks with a model load them with an allow-list.
"""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from precision_guard._model.lineage import Lineage
from precision_guard._options import DriftOptions, FallbackOptions, Options, RangeOptions
from precision_guard._policy import storage
from precision_guard._policy.policy import NO_CURES, Author, Lease, Policy
from precision_guard._policy.storage import spelled
from precision_guard._reporting.incidents import Incident
from precision_guard._reporting.record import Record

VERSION = 4
_PARTS = {"ranges": RangeOptions, "drift": DriftOptions, "fallback": FallbackOptions}


def _plain_policy(policy: Policy) -> dict[str, Any]:
    return {"entries": spelled(policy), "origins": {name: entry.origin.name for name, entry in policy.items()}}


def _policy(plain: dict[str, Any]) -> Policy:
    policy = storage.from_stored(plain["entries"], "The pickled guard")
    return Policy((name, replace(entry, origin=Author[plain["origins"][name]])) for name, entry in policy.items())


def _record(values: dict[str, Any]) -> Record:
    """Earlier releases also kept a count of trained tensors, which nothing needs."""
    return Record(**{name: value for name, value in values.items() if name != "trained_tensors"})


def to_plain(options: Options, record: Record) -> dict[str, Any]:
    parts = {name: dict(vars(part)) for name in _PARTS if (part := getattr(options, name)) is not None}
    if options.fallback is not None:
        parts["fallback"]["policy"] = _plain_policy(options.fallback.policy)
    converted = {
        "policy": _plain_policy(record.policy),
        "in_training": _plain_policy(record.in_training),
        "leases": {name: tuple(lease) for name, lease in record.leases.items()},
        "incidents": list(map(asdict, record.incidents)),
        "repeats": dict(record.repeats),
        "written": {folder: _plain_policy(policy) for folder, policy in record.written.items()},
    }
    fields = {name: value for name, value in vars(record).items() if name != "lineage"} | converted
    lineage = record.lineage and tuple(record.lineage)  # Beside the record, where earlier releases pass over it.
    return {"version": VERSION, "options": vars(options) | parts, "record": fields, "lineage": lineage}


def from_plain(plain: dict[str, Any]) -> tuple[Options, Record]:
    if plain["version"] > VERSION:
        raise ValueError(
            f"The pickled guard has format version {plain['version']}, and this release reads up to {VERSION}."
            " Upgrade precision-guard."
        )
    options, record = plain["options"], plain["record"]
    if fallback := options["fallback"]:
        options = options | {"fallback": fallback | {"policy": _policy(fallback["policy"])}}
    parts = {name: kind(**options[name]) for name, kind in _PARTS.items() if options[name] is not None}
    converted = {
        "policy": _policy(record["policy"]),
        "in_training": _policy(record.get("in_training", record["policy"])),
        "leases": {name: Lease(*lease) for name, lease in record.get("leases", {}).items()},
        "incidents": [Incident(**incident) for incident in record["incidents"]],
        "repeats": Counter(record["repeats"]),
        "written": {folder: _policy(policy) for folder, policy in record["written"].items()},
        "lineage": plain.get("lineage") and Lineage(*plain["lineage"]),
    }
    return Options(**options | parts), _record(record | converted)


def from_version_2(options: Any, record: Any) -> tuple[Options, Record]:
    """Converts a pickle of version 2, which held the objects themselves, with strings for their policies."""
    given = storage.load(options.fallback.policy) if options.fallback else NO_CURES
    if options.fallback:
        options = replace(options, fallback=replace(options.fallback, policy=given))
    policy = storage.from_stored(record.policy, "The pickled guard")
    policy |= given.without(given.keys() - policy.keys())
    converted = {
        "policy": policy,
        "in_training": policy,
        "written": {folder: storage.from_stored(old, "The pickled guard") for folder, old in record.written.items()},
    }
    return options, _record(vars(record) | converted)
