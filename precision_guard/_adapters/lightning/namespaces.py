"""A callback base class for the Trainers of both `lightning.pytorch` and `pytorch_lightning`.

Importing either moves Lightning's messages to its own logger. So `pytorch_lightning` is never imported here, and a
program that has imported it keeps its logger. The package imports this module first.
"""

import importlib.util
import sys
from typing import Any

from lightning_utilities.core import rank_zero

_their_logger = rank_zero.log if "pytorch_lightning" in sys.modules else None

import lightning.pytorch as pl  # noqa: E402

if _their_logger is not None:
    rank_zero.log = _their_logger


class Callback(pl.Callback):
    pass


def _inherit_from_the_other() -> bool:
    other = getattr(sys.modules.get("pytorch_lightning.callbacks.callback"), "Callback", None)
    if other is not None and not issubclass(Callback, other):
        Callback.__bases__ += (other,)
    return other is not None


class _ImportWatch:
    """Finds no module. It only notices when the program imports `pytorch_lightning` later."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("pytorch_lightning."):
            _inherit_from_the_other()


if not _inherit_from_the_other() and importlib.util.find_spec("pytorch_lightning") is not None:
    sys.meta_path.insert(0, _ImportWatch())
