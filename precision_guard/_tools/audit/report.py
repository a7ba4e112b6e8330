"""An audit's figures, its recommendation, and their text."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from precision_guard._diagnosis.faults import counted, number, short_source
from precision_guard._tools.audit.budget import ErrorSource, TradePoint

# Bits. With less headroom than this, a few steps of fine-tuning can overflow.
SAFE_HEADROOM = 2.0
# Two devices sum in other orders, which moves an fp32 gradient by about 1e-6. TF32 moves it by about 1e-3.
ORDINARY_DEVICE_ERROR = 1e-4
# Entries of a policy that are printed.
_PRINTED = 4
# Where the modules that are named cause less than this share of the error, it is spread over the model.
_MOST = 0.5
TRADE_COLUMNS = ("modules", "arithmetic in fp32", "error")


@dataclass(frozen=True, kw_only=True)
class AuditRow:
    """One precision. A figure that could not be measured is `None`.

    Attributes:
        finite: Whether the losses, the gradients and the weights after an update were all finite.
        loss_error: The relative L2 error of the batches' losses.
        gradient_error: The relative L2 error of the gradient, summed over the batches.
        output_error: With `forward=`, that of the worst output.
        absolute_error: With `max_absolute_error=`, the largest difference in any element of the outputs.
        lost_updates: The share of an update of the module's own optimizer that rounds away.
        min_headroom: Bits between the largest activation and the 16-bit type's largest value.
        worst_layers: The layer at fault, if any, and then those of `error_sources`.
        error_sources: The few modules that cause most of the error of the first batch, the worst first.
        step_time: Seconds for a forward and a backward pass on this device.
        problem: Why this precision fails, if it does.
        policy: The cure, for `PrecisionGuard(policy=...)` or `promote`.
        policy_suffices: Whether no problem was left under that policy.
        fp32_share: The share of the arithmetic that runs in fp32 under it.
        trade: Cheaper policies that the search tried, from none up to that one.
        cured_output_error: `output_error` under that policy.
        cured_absolute_error: `absolute_error` under that policy.
        cured_loss_error: `loss_error` under that policy.
        cured_gradient_error: `gradient_error` under that policy.
        cured_lost_updates: `lost_updates` under that policy.
        cured_min_headroom: `min_headroom` under that policy.
        cured_step_time: `step_time` under that policy.
    """

    finite: bool
    loss_error: float | None = None
    gradient_error: float | None = None
    lost_updates: float | None = None
    min_headroom: float | None = None
    worst_layers: tuple[str, ...] = ()
    step_time: float | None = None
    problem: str | None = None
    policy: dict[str, str] | None = None
    cured_loss_error: float | None = None
    cured_gradient_error: float | None = None
    cured_lost_updates: float | None = None
    cured_min_headroom: float | None = None
    cured_step_time: float | None = None
    output_error: float | None = None
    cured_output_error: float | None = None
    error_sources: tuple[ErrorSource, ...] | None = None
    policy_suffices: bool = False
    fp32_share: float | None = None
    trade: tuple[TradePoint, ...] = ()
    absolute_error: float | None = None
    cured_absolute_error: float | None = None


def _share(value: float | None) -> str:
    return "-" if value is None else f"{number(100 * value)}%" if value >= 1e-4 else number(value)


def _amount(value: float | None) -> str:
    return "-" if value is None else number(value)


def _error(row: AuditRow) -> float:
    return row.absolute_error or row.gradient_error or row.output_error or 0.0


def _cured_error(row: AuditRow) -> float:
    return row.cured_absolute_error or row.cured_gradient_error or row.cured_output_error or 0.0


def _shown(row: AuditRow, *, is_cured: bool = False) -> str:
    """Writes the error that the audit's limit is for."""
    error = _cured_error(row) if is_cured else _error(row)
    return _share(error) if row.absolute_error is None else _amount(error)


def recommend(rows: Mapping[str, AuditRow], *, serves: bool, has_policy: bool) -> tuple[str, str]:
    """A precision and its reason. `has_policy` says that the model was audited under one."""
    sound = {name: row for name, row in rows.items() if row.problem is None}
    is_absolute = any(row.absolute_error is not None for row in rows.values())
    what = "largest absolute" if is_absolute else "output" if serves else "gradient"
    fp16 = sound.get("16-mixed")
    bf16 = sound.get("bf16-mixed")
    if fp16 and bf16:
        errors = f"the {what} error is {_shown(fp16)} in fp16 and {_shown(bf16)} in bf16"
        if _error(fp16) >= _error(bf16):
            return "bf16-mixed", f"fp16 is no more precise here: {errors}."
        if fp16.min_headroom is not None and fp16.min_headroom < SAFE_HEADROOM:
            return "bf16-mixed", f"bf16 wins on range: fp16 has only {fp16.min_headroom:.1f} bits of headroom."
        return "16-mixed", f"fp16 wins on precision, and its range is enough: {errors}."
    for name in ("bf16-mixed", "16-mixed", "bf16-true", "16-true"):
        if name in sound:
            others = [other for other, row in rows.items() if row.problem is not None]
            unlike = f", unlike {', '.join(others)}" if others else ""
            how = "under the given policy" if has_policy else "as it is"
            return name, f"It works {how}{unlike}: its {what} error is {_shown(sound[name])}."
    # A policy that leaves nothing in 16 bits is fp32 by another name.
    cured = {name: row for name, row in rows.items() if row.policy_suffices and (row.fp32_share or 0) < 0.99}
    if cured:
        name = min(
            cured, key=lambda n: ("32" in n, "true" in n, round(cured[n].fp32_share or 0, 1), _cured_error(cured[n]))
        )
        return name, f"It needs its policy, and its {what} error is then {_shown(cured[name], is_cured=True)}."
    reason = "None of the audited 16-bit precisions works for this model on this device."
    if not any("16" in name for name in rows):
        reason = "No 16-bit precision was audited."
    return "32-true", f"{reason} Load the model in fp32 first." if "32-true" in rows.keys() - sound.keys() else reason


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, kw_only=True)
class AuditReport:
    """What `audit` found. Print it for a table.

    Attributes:
        rows: By precision.
        recommended: A precision that this device has.
        reason: Why, in a sentence.
        noise_floor: The relative difference between two runs of the reference. Smaller errors mean nothing.
        noise_layer: The first layer that differed between those runs.
        device_error: The relative difference between fp32 gradients on the device and on the CPU, if asked for.
        reference: The type of the reference.
        device: Where the audit ran.
        batches: How many batches it used.
        serves: Whether it compared the outputs of `forward=`, and not gradients.
    """

    rows: dict[str, AuditRow]
    recommended: str
    reason: str
    noise_floor: float
    noise_layer: str | None
    device_error: float | None
    reference: str
    device: str
    batches: int
    serves: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`. Figures that are not finite become `None`."""
        return _plain(dataclasses.asdict(self))

    def __str__(self) -> str:
        title = (
            f"Precision audit on {self.device}: {counted(self.batches, 'batch', 'batches')}, against {self.reference}"
        )
        parts = [title, _aligned(cells(self))]
        parts += [f"{heading}\n{_aligned(lines)}" for heading, lines in trades(self).items()]
        return "\n\n".join([*parts, "\n".join(remarks(self))])


Table = list[tuple[str, ...]]
"""Its first line is the header."""


def _aligned(lines: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def cells(report: AuditReport) -> Table:
    errors = ("output_error",) if report.serves else ("loss_error", "gradient_error", "lost_updates")
    absolute = ["absolute_error"] if any(row.absolute_error is not None for row in report.rows.values()) else []

    def figures(row: AuditRow, prefix: str) -> list[str]:
        headroom = getattr(row, f"{prefix}min_headroom")
        seconds = getattr(row, f"{prefix}step_time")
        room = "-" if headroom is None else f"{headroom:.1f} bits"
        return [
            *(_share(getattr(row, prefix + name)) for name in errors),
            *(_amount(getattr(row, prefix + name)) for name in absolute),
            room,
            f"{1000 * seconds:.1f} ms" if seconds else "-",
        ]

    headings = (name.replace("_", " ") for name in (*errors, *absolute))
    lines = [("precision", "finite", *headings, "headroom", "step", "worst layer")]
    for name, row in report.rows.items():
        layers = "".join(layer or "(the step)" for layer in row.worst_layers[:1])
        lines.append((name, "yes" if row.finite else "no", *figures(row, ""), layers))
        if row.policy:
            lines.append(("  with policy", "yes", *figures(row, "cured_"), ""))
    return lines


def trades(report: AuditReport) -> dict[str, Table]:
    def table(row: AuditRow) -> Table:
        shown = _share if row.absolute_error is None else _amount
        return [TRADE_COLUMNS, *((str(one.modules), f"{one.fp32_share:.1%}", shown(one.error)) for one in row.trade)]

    return {f"{name}: what each policy costs and leaves": table(row) for name, row in report.rows.items() if row.trade}


def _where(sources: tuple[ErrorSource, ...]) -> str:
    lines = [f", at {short_source(one.source)}" if one.source else "" for one in sources]
    named = ", ".join(
        f"{one.module or 'the step'} ({one.share:.0%}{at})" for one, at in zip(sources, lines, strict=True)
    )
    if sum(source.share for source in sources) >= _MOST:
        return f"Most of the error comes from {named}."
    return "The error is spread over the whole model." + (f" The largest parts are in {named}." if named else "")


def _advice(name: str, row: AuditRow, *, serves: bool) -> str:
    argument = repr(row.policy) if len(row.policy or ()) <= _PRINTED else f"report.rows[{name!r}].policy"
    call = f"promote(model, {argument})" if serves else f"PrecisionGuard(policy={argument})"
    cost = f", with {row.fp32_share:.0%} of the arithmetic in fp32" if row.fp32_share else ""
    return f"{call} {'cures that' if row.policy_suffices else 'helps, but does not cure all of that'}{cost}."


def remarks(report: AuditReport) -> list[str]:
    lines = []
    for name, row in report.rows.items():
        sentences = [row.problem] if row.problem else []
        if row.error_sources is not None and math.isfinite(_error(row)):
            sentences.append(_where(row.error_sources))
        sentences += [_advice(name, row, serves=report.serves)] if row.policy else []
        lines += [f"{name}: {' '.join(sentences)}"] if sentences else []
    if report.noise_floor:
        lines.append(
            f"Two runs of the same step differ by {number(report.noise_floor)}, first in"
            f" {report.noise_layer or 'the step itself'}. Smaller errors mean nothing."
            " Try torch.use_deterministic_algorithms(True), or Trainer(deterministic=True)."
        )
    else:
        lines.append("Two runs of the same step are bit-identical.")
    if report.device_error is not None:
        verdict = "which is ordinary"
        if not report.device_error <= max(ORDINARY_DEVICE_ERROR, 10 * report.noise_floor):
            verdict = "which is more than the order of sums explains. Check TF32, and random draws in the step"
        lines.append(f"fp32 here differs from fp32 on the CPU by {number(report.device_error)}, {verdict}.")
    return [*lines, f"Recommended: {report.recommended}. {report.reason}"]
