"""`precision-summary.json`: what a run has checked and found so far. It holds no training data."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Literal

from precision_guard._model.input_limits import parse_json

SUMMARY_VERSION = 1
SUMMARY_MARK = "precision-guard summary"
Tone = Literal["good", "watch", "bad"]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`docs/formats.md` describes the fields."""

    verdict: str
    tone: Tone
    has_ended: bool
    written_at: str
    precision: str
    steps: int
    checks: dict[str, dict[str, int]]
    left_out: list[str]
    notes: list[str]
    gradient_error: float | None
    largest_gradient_error: float | None
    has_large_error: bool
    largest_drift: dict[str, Any] | None
    least_headroom: dict[str, Any] | None
    incidents: dict[str, int]
    cures: dict[str, str]
    time_share: float | None

    def to_bytes(self) -> bytes:
        stored = {"format": SUMMARY_MARK, "version": SUMMARY_VERSION, **dataclasses.asdict(self)}
        # JSON has no inf or NaN, so they become null.
        finite = json.loads(json.dumps(stored), parse_constant=lambda _: None)
        return (json.dumps(finite, indent=2) + "\n").encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Summary":
        """Raises `ValueError` with what is wrong."""
        try:
            stored = parse_json(content)
            if (version := stored["version"]) <= SUMMARY_VERSION:
                return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})
        except (ValueError, KeyError, TypeError):
            raise ValueError("is cut off, or is no summary") from None
        raise ValueError(f"has format version {version}, for which precision-guard must be upgraded")


class StepTimes:
    """Estimates the guard's share of the time, from how much longer checked and faulty batches take than others."""

    def __init__(self) -> None:
        self.plain_batches = self.checked_batches = 0
        self.plain_seconds = self.checked_seconds = 0.0

    @property
    def share(self) -> float | None:
        if not self.plain_batches:
            return None
        added = self.checked_seconds - self.checked_batches * self.plain_seconds / self.plain_batches
        return max(0.0, added) / (self.checked_seconds + self.plain_seconds)
