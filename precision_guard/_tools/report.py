"""`precision-guard report`: what happened in a run, from its summary, its incidents and its policy."""

import dataclasses
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import fsspec

from precision_guard._diagnosis.faults import OTHER_KINDS, Kind, counted, listed, percent
from precision_guard._model.input_limits import parse_json
from precision_guard._policy import storage
from precision_guard._policy.policy import NO_CURES, Policy
from precision_guard._policy.storage import spelled
from precision_guard._reporting.console import printable
from precision_guard._reporting.files import INCIDENT_VERSION, INCIDENTS, POLICY, SUMMARY, name_to_read
from precision_guard._reporting.incidents import Incident
from precision_guard._reporting.journal import KEPT_OF_ONE
from precision_guard._reporting.summary import Summary

# Bytes. A run writes at most 1000 incidents, so anything larger is some other file.
MAX_LOG_SIZE = 2**26
MAX_LOG_LINES = 100_000
MAX_SUMMARY_SIZE = 2**23
_LISTED = 8
_KINDS = {kind: kind.replace("_", " ") for kind in get_args(Kind)}
_KINDS |= {"not_precision": "a fault that fp32 has too", "unknown": "a fault of unknown cause"}
_ACTIONS = {"promoted": "cured", "dropped": "dropped", "warned": "not cured", "raised": "stopped the run"}
_FIELDS = {"step": int, "kind": str, "action": str, "message": str}
_OPTIONAL_FIELDS = ("module", "op", "source", "saved_step")


def _code(text: str) -> str:
    """Markdown takes nothing in it for markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"


def _words(text: str) -> str:
    """Escapes what Markdown would take for markup within a line."""
    return re.sub(r"([\\`*_\[\]<>&])", r"\\\1", printable(text))


def _incident(line: str) -> Incident:
    """Raises `ValueError` with what is wrong."""
    try:
        stored = parse_json(line)
    except ValueError:
        raise ValueError("is cut off, or is not JSON") from None
    if isinstance(stored, dict) and type(version := stored.get("version")) is int and version > INCIDENT_VERSION:
        raise ValueError(f"has format version {version}, for which precision-guard must be upgraded")
    is_whole = isinstance(stored, dict) and all(isinstance(stored.get(name), kind) for name, kind in _FIELDS.items())
    if not (is_whole and stored["kind"] in _KINDS and stored["action"] in _ACTIONS):
        raise ValueError("is no incident")
    optional: dict[str, Any] = {
        name: stored[name] if isinstance(stored.get(name), str) else None for name in _OPTIONAL_FIELDS
    }
    return Incident(**{name: stored[name] for name in _FIELDS} | optional)


def _read_log(filesystem: Any, path: str, damage: list[str]) -> list[Incident]:
    if filesystem.size(path) > MAX_LOG_SIZE:
        raise ValueError(f"{path} is too large for an incident log (over {MAX_LOG_SIZE // 2**20} MiB). Check the path.")
    content, incidents = filesystem.cat_file(path), []
    lines = content.decode(json.detect_encoding(content), "replace").split("\n", MAX_LOG_LINES + 1)
    if len(lines) > MAX_LOG_LINES + 1:
        raise ValueError(f"{path} is too long for an incident log (over {MAX_LOG_LINES:,} lines). Check the path.")
    for number, line in enumerate(lines, 1):
        try:
            incidents += [_incident(line)] if line.strip() else []
        except ValueError as error:
            damage.append(f"Line {number} of `incidents.jsonl` {error}.")
    return incidents


def _read_summary(filesystem: Any, path: str, damage: list[str]) -> Summary | None:
    try:
        summary = Summary.from_bytes(filesystem.cat_file(path, end=MAX_SUMMARY_SIZE))
        list(_checked(summary))
    except ValueError as error:
        damage.append(f"`{SUMMARY}` {error}.")
    except (TypeError, KeyError, AttributeError):
        damage.append(f"`{SUMMARY}` has a field of the wrong type.")
    else:
        return summary
    return None


def _verdict(incidents: list[Incident], summary: Summary | None, is_damaged: bool) -> str:
    counts = Counter(incident.action for incident in incidents)
    if not incidents:
        if is_damaged:
            return "No incident could be read."
        return f"{summary.verdict}." if summary else "No incident was recorded."
    if incidents[-1].action == "raised":
        return f"The run was stopped at step {incidents[-1].step}."
    if counts.keys() != {"promoted"}:
        return "The run had faults that were not cured."
    if summary and summary.has_large_error:
        return "Some faults were cured, but the gradient is still far from fp32's."
    return f"Every fault that {'could be read' if is_damaged else 'was found'} was cured."


def _checked(summary: Summary) -> Iterator[str]:
    state = "The run has ended." if summary.has_ended else "The run was still going, or was killed."
    steps = counted(summary.steps, "step")
    yield f"{steps} in {_words(summary.precision)}, until {_words(summary.written_at)}. {state}"
    for kind, check in summary.checks.items():
        yield f"{_words(kind).capitalize()}: {counted(check['count'], 'time')}, last at step {check['last_step']:,}."
    if summary.gradient_error is not None and summary.largest_gradient_error is not None:
        errors = percent(summary.gradient_error), percent(summary.largest_gradient_error)
        yield "Gradient error: {} at the last comparison, and {} at most.".format(*errors)
    if (drift := summary.largest_drift) and drift["error"] is not None:
        yield f"Largest drift: {percent(drift['error'])}, in {_code(drift['layer'])}."
    if (room := summary.least_headroom) and room["bits"] is not None:
        yield f"Least headroom: {room['bits']:.1f} bits, in {_code(room['layer'])}."
    yield from (f"Not checked: {_words(words)}." for words in summary.left_out)
    if summary.time_share is not None:
        yield f"Checks and cures took about {summary.time_share:.1%} of the steps' time."


def _group(same: list[Incident]) -> str:
    first, steps = same[0], [incident.step for incident in same]
    where = "" if first.module is None else f" in {_code(first.module) if first.module else 'the step itself'}"
    times = "Once" if len(same) == 1 else f"{'At least ' * (len(same) >= KEPT_OF_ONE)}{len(same)} times"
    heading = f"### {_KINDS[first.kind][0].upper()}{_KINDS[first.kind][1:]}{where}: {_ACTIONS[first.action]}"
    message = "\n".join(f"    {printable(line)}" for line in first.message.split("\n"))
    return f"{heading}\n\n{times}, at {'step' if len(same) == 1 else 'steps'} {listed(steps, _LISTED)}.\n\n{message}"


def _next_steps(incidents: list[Incident], policy: Policy, policy_path: str) -> Iterator[str]:
    if any(incident.action == "raised" for incident in incidents[-1:]):
        yield "Mend the cause that the last message names, and resume from the latest checkpoint."
    if any(incident.kind == "not_precision" for incident in incidents):
        yield "A wider type does not cure a fault that fp32 has too. Check the batches and the lines named above."
    if any(incident.action in ("dropped", "warned") and incident.kind != "not_precision" for incident in incidents):
        yield "Follow the remedy in each message about a fault that was dropped or not cured."
    if saved := next((incident.saved_step for incident in reversed(incidents) if incident.saved_step), None):
        yield f"Test a fix on the saved step: {_code(f'precision_guard.reproduce({saved!r}, model)')}."
    if policy.promotions:
        call = f"precision_guard.promote(model, {policy_path!r})"
        yield f"The weights do not carry the policy. To run the model in 16 bits, call {_code(call)}."
    if policy:
        yield f"To start another run with these cures, pass {_code(f'PrecisionGuard(policy={policy_path!r})')}."


@dataclass(frozen=True)
class Report:
    folder: str
    summary: Summary | None
    """Releases before 1.0 wrote none."""
    incidents: list[Incident]
    policy: Policy
    policy_path: str
    damage: list[str]

    @property
    def verdict(self) -> str:
        return _verdict(self.incidents, self.summary, bool(self.damage))

    @property
    def passes(self) -> bool:
        """Whether all could be read, every fault was cured, and no large error stands."""
        actions = {incident.action for incident in self.incidents} | set(self.summary.incidents if self.summary else ())
        return actions <= {"promoted"} and not self.damage and not (self.summary and self.summary.has_large_error)

    def to_dict(self) -> dict[str, Any]:
        fields = (*_FIELDS, *_OPTIONAL_FIELDS)
        return {
            "verdict": self.verdict,
            "passes": self.passes,
            "summary": self.summary and dataclasses.asdict(self.summary),
            "incidents": [{name: getattr(incident, name) for name in fields} for incident in self.incidents],
            "policy": spelled(self.policy),
            "passed_over": self.damage,
        }

    def __str__(self) -> str:
        groups: dict[Hashable, list[Incident]] = defaultdict(list)
        for one in self.incidents:
            title = one.message.partition("\n")[0].split(": ", 2)[-1]
            # Only its words tell bad data from a bad weight.
            cause = title if one.kind in OTHER_KINDS else None
            groups[one.kind, one.module, one.op, one.source, one.action, cause].append(one)
        cures = spelled(self.policy).items()
        sections = {
            "Incidents": "\n\n".join(map(_group, groups.values())),
            "Policy": _bullets(f"{_code(name) if name else 'The whole step'}: {_code(cure)}" for name, cure in cures),
            "What was checked": _bullets(_checked(self.summary) if self.summary else ()),
            "What to do next": _bullets(_next_steps(self.incidents, self.policy, self.policy_path)),
            "Passed over": _bullets([*self.damage[:_LISTED], *_rest(self.damage)]),
        }
        counts = Counter(incident.action for incident in self.incidents)
        tally = ", ".join(f"{count} {_ACTIONS[action]}" for action, count in counts.items())
        verdict = f"**{_words(self.verdict)}**" + (f" Incidents: {tally}." if tally else "")
        parts = [f"# precision-guard: {_code(self.folder)}", verdict]
        return "\n\n".join([*parts, *(f"## {heading}\n\n{text}" for heading, text in sections.items() if text)])


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def report(folder: str) -> Report:
    """Raises `ValueError` for a folder that cannot be read, or that holds no guarded run itself."""
    filesystem, root = fsspec.core.url_to_fs(os.path.expanduser(folder))
    if not filesystem.isdir(root):
        raise ValueError(f"{folder} is no folder. Give the run's own, such as lightning_logs/version_0.")
    names = {name: name_to_read(folder, name) for name in (SUMMARY, INCIDENTS, POLICY)}
    paths = {name: f"{root}/{found}" for name, found in names.items() if filesystem.isfile(f"{root}/{found}")}
    if not paths and (below := _runs_below(filesystem, root)):
        raise ValueError(
            f"{folder} holds no run's files itself, but these folders in it do: {listed(below, _LISTED)}. Give one."
        )
    if not paths:
        raise ValueError(f"{folder} holds no guarded run: it has no {SUMMARY}. Give the run's own folder.")
    damage: list[str] = []
    summary = _read_summary(filesystem, paths[SUMMARY], damage) if SUMMARY in paths else None
    incidents = _read_log(filesystem, paths[INCIDENTS], damage) if INCIDENTS in paths else []
    policy, policy_path = NO_CURES, os.path.join(folder, names[POLICY])
    try:
        policy = storage.load(policy_path) if POLICY in paths else policy
    except ValueError as error:
        damage.append(_code(str(error)))
    return Report(folder, summary, incidents, policy, policy_path, damage)


def _rest(damage: list[str]) -> list[str]:
    return [f"{len(damage) - _LISTED} more."] if len(damage) > _LISTED else []


def _runs_below(filesystem: Any, root: str) -> list[str]:
    paths = (path for path in filesystem.find(root, maxdepth=3) if path.endswith((INCIDENTS, SUMMARY)))
    return sorted({os.path.relpath(os.path.dirname(path), root) for path in paths})
