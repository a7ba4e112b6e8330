"""The loggers of a Trainer, of Fabric or of a plain loop, as the guard writes to them."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from precision_guard._adapters.lightning.internals import has_prefix
from precision_guard._reporting.drawing import Picture
from precision_guard._reporting.tensorboard import add_picture, add_scalars


def _add_image(writer: Any, tag: str, picture: Picture) -> None:
    if type(writer).__module__.startswith("torch."):
        add_picture(writer, tag, picture)
    else:
        writer.add_image(tag, picture.pixels, picture.step, dataformats="HWC")


class LoggerLog:
    """A logger of Lightning's, or anything else with `log_metrics`."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._kinds = {kind.__name__ for kind in type(logger).__mro__}
        self.is_tensorboard = "TensorBoardLogger" in self._kinds
        # The logger of `fast_dev_run` claims to have every method.
        self._has_log_image = inspect.getattr_static(logger, "log_image", None) is not None
        is_known = not self._kinds.isdisjoint({"TensorBoardLogger", "CometLogger", "MLFlowLogger"})
        self.takes_files = not self._kinds.isdisjoint({"WandbLogger", "MLFlowLogger"})
        self.takes_images = is_known or self._has_log_image

    def writer(self) -> Any:
        return self._logger.experiment

    def write(self, scalars: dict[str, float], step: int) -> None:
        logger = self._logger
        is_stock = type(logger).__name__ == "TensorBoardLogger" and "log_metrics" not in vars(logger)
        if is_stock and not has_prefix(logger) and type(self.writer()).__module__.startswith("torch."):
            add_scalars(self.writer(), scalars, step)
        else:
            logger.log_metrics(scalars, step=step)

    def write_image(self, tag: str, picture: Picture) -> None:
        logger = self._logger
        if self.is_tensorboard:
            _add_image(self.writer(), tag, picture)
        elif "CometLogger" in self._kinds:
            logger.experiment.log_image(picture.pixels, name=tag, step=picture.step)
        elif "MLFlowLogger" in self._kinds:
            logger.experiment.log_image(logger.run_id, picture.pixels, f"{tag}.png")
        else:
            logger.log_image(tag, [picture.pixels], step=picture.step)

    def write_files(self, folder: str) -> None:
        experiment = self._logger.experiment
        if "MLFlowLogger" in self._kinds:
            experiment.log_artifacts(self._logger.run_id, folder, "precision_guard")
        else:
            experiment.log_artifact(folder, name=f"precision-guard-{experiment.id}", type="precision-guard")


def run_folder(loggers: Sequence[Any], default: str) -> str:
    """The folder that is this run's own, which is where Lightning puts its checkpoints."""
    logger = loggers[0] if loggers else None
    if isinstance(folder := getattr(logger, "log_dir", None), str | os.PathLike):
        return os.fspath(folder)
    root = getattr(logger, "save_dir", None) or default
    version = getattr(logger, "version", None)
    if logger is None or version is None:
        return root
    return os.path.join(root, str(logger.name), version if isinstance(version, str) else f"version_{version}")


class WriterLog:
    """A `SummaryWriter`."""

    is_tensorboard = takes_images = True
    takes_files = False

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def writer(self) -> Any:
        return self._writer

    def write(self, scalars: dict[str, float], step: int) -> None:
        if type(self._writer).__module__.startswith("torch."):
            add_scalars(self._writer, scalars, step)
            return
        for tag, value in scalars.items():  # tensorboardX has classes of its own for events.
            self._writer.add_scalar(tag, value, step)

    def write_image(self, tag: str, picture: Picture) -> None:
        _add_image(self._writer, tag, picture)

    def write_files(self, folder: str) -> None:
        raise NotImplementedError
