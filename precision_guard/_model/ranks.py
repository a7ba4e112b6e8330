"""Agreement between the processes of a distributed run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precision_guard._torch_internals import without_function_modes


class PeerFailed(Exception):
    pass


@dataclass(frozen=True)
class Ranks:
    """The processes that take a step together. They stay in step by deciding only on values that they share."""

    rank: int = 0
    size: int = 1
    group: Any = None
    """`None` is the default group."""
    device: torch.device | None = None
    """This rank's. NCCL sends objects through the current device, which a plain loop need not have set."""

    def gather[T](self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        is_cuda = self.device is not None and self.device.type == "cuda"
        with without_function_modes(), torch.cuda.device(self.device) if is_cuda else nullcontext():
            dist.all_gather_object(values, value, group=self.group)
        if any(isinstance(found, PeerFailed) for found in values):
            raise PeerFailed("it failed on another rank")
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception on one rank ends the block on all, in whichever `gather` they are waiting."""
        try:
            yield
        except PeerFailed:
            raise
        except Exception:
            with suppress(PeerFailed):
                self.gather(PeerFailed())
            raise
        self.gather(None)

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor


ALONE = Ranks()
