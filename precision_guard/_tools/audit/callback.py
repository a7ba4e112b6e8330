"""The audit as a callback."""

import copy
import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from precision_guard._adapters.lightning.loggers import LoggerLog
from precision_guard._adapters.lightning.namespaces import Callback
from precision_guard._adapters.lightning.setting import TrainerView, training_batches
from precision_guard._model.patches import Patches
from precision_guard._numerics.formats import Precision
from precision_guard._reporting.console import PREFIX, Console
from precision_guard._reporting.drawing import Picture
from precision_guard._reporting.tensorboard import as_text, table
from precision_guard._tools.audit.report import AuditReport, cells, remarks, trades
from precision_guard._tools.audit.survey import ReferenceType, checked, survey, why_not

# The trade between cost and error, as a picture.


def draw_trade(report: AuditReport, budget: float | None) -> Picture:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(4.2, 2.6), dpi=180, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    for name, row in report.rows.items():
        if row.trade:
            axes.plot([point.fp32_share for point in row.trade], [point.error for point in row.trade], "o-", label=name)
    if budget is not None:
        axes.axhline(budget, color="grey", linestyle="--", label="budget")
    axes.set(xlabel="share of the arithmetic in fp32", ylabel="gradient error")
    axes.set_ylim(bottom=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    canvas.print_png(png := io.BytesIO())
    return Picture(0, np.array(canvas.buffer_rgba())[..., :3].copy(), png.getvalue())


# The audit as a callback.


class PrecisionAudit(Callback):
    """Audits the model before a fit, and writes the table to the console and to TensorBoard. The fit is unchanged.

    Args:
        batches: How many training batches to use.
        precisions: The precisions to try. `None` tries all five.
        reference: What the errors are measured against. `"fp64"` also shows the error of fp32.
        against_cpu: Also compare fp32 on the Trainer's device with fp32 on the CPU.
        max_gradient_error: A budget, such as 0.01. Each row's `policy` is then the cheapest found that meets it.
        policy: Audit the model under this policy: a dict, or the path of a `policy.json` or a checkpoint.
    """

    def __init__(
        self,
        *,
        batches: int = 4,
        precisions: Sequence[Precision] | None = None,
        reference: ReferenceType = "fp32",
        against_cpu: bool = False,
        max_gradient_error: float | None = None,
        policy: Mapping[str, str] | str | os.PathLike | None = None,
    ) -> None:
        self._request = checked(batches, precisions, reference, against_cpu, max_gradient_error, policy)
        self._patches = Patches()
        self.report: AuditReport | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            # By then the model is built and a checkpoint is loaded, but no weight has been cast.
            self._patches.wrap(trainer.strategy, "setup", partial(self._before_strategy, trainer))

    def _before_strategy(self, trainer: Trainer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._patches.remove()
        console = Console(trainer.is_global_zero)
        try:
            self._audit(trainer, console)
        except Exception as error:
            console.say(f"{PREFIX}: the audit was left out, and training goes on. {type(error).__name__}: {error}")
        return original(*args, **kwargs)

    def _audit(self, trainer: Any, console: Console) -> None:
        if reason := why_not(trainer.lightning_module):
            raise ValueError(reason)
        if (batches := training_batches(trainer)) is None:
            raise ValueError("The training data is an iterator, whose batches it would use up. Pass a DataLoader.")
        self.report = report = survey(
            trainer.lightning_module,
            batches,
            trainer.strategy.root_device,
            self._request,
            trainer=TrainerView(trainer),
            datamodule=copy.copy(trainer.datamodule),
        )
        console.say(f"{PREFIX}: {report}")
        parts = [table(cells(report))]
        parts += [f"{as_text(heading)}\n\n{table(lines)}" for heading, lines in trades(report).items()]
        for log in map(LoggerLog, trainer.loggers if trainer.is_global_zero else ()):
            if log.is_tensorboard:
                log.writer().add_text("precision/audit", "\n\n".join([*parts, *map(as_text, remarks(report))]), 0)
            if log.takes_images and trades(report):
                log.write_image("precision/audit_trade", draw_trade(report, self._request.budget))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._patches.remove()
