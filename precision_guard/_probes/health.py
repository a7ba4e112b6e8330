"""The check that every step gets: are its results, its gradients and its fp16 buffers finite?"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from precision_guard._model.boundary import Boundary
from precision_guard._model.ranks import Ranks
from precision_guard._numerics.finite import all_finite, checksums, nonfinite
from precision_guard._torch_internals import stored_values


class Health(NamedTuple):
    """The result of the check. It is the same on all ranks that take the step together."""

    loss: float = 0.0
    """In evaluation it is NaN if a result is not finite, and zero otherwise."""
    finite_gradients: bool = True
    finite_buffers: bool = True
    raised: bool = False

    @property
    def forward_ok(self) -> bool:
        return math.isfinite(self.loss) and not self.raised

    @property
    def ok(self) -> bool:
        return math.isfinite(self.loss) and self.finite_gradients and not self.raised

    def then(self, later: "Health") -> "Health":
        return Health(
            self.loss + later.loss,
            self.finite_gradients and later.finite_gradients,
            self.finite_buffers and later.finite_buffers,
            self.raised or later.raised,
        )

    def on_all(self, ranks: Ranks) -> "Health":
        """Unites each rank's own."""
        losses, gradients, buffers, raised = zip(*ranks.gather(self), strict=True)
        return Health(sum(losses) / ranks.size, all(gradients), all(buffers), any(raised))


UNCHECKED = Health()


def check_results(results: Sequence[Tensor], attempt: Boundary) -> Health:
    """Checks what an evaluation step gave on this rank."""
    with attempt:
        return Health(math.nan if nonfinite(results) else 0.0)
    return UNCHECKED


def check_training(
    losses: Sequence[Tensor],
    gradients: list[Tensor],
    buffers: list[Tensor],
    *,
    raised: bool,
    device: torch.device,
    ranks: Ranks,
    attempt: Boundary,
) -> Health:
    """Checks a backward pass on all ranks. That costs one host sync when all is well."""
    values = None
    with attempt:
        sums = checksums(gradients, device)
        if buffers:
            sums += checksums(buffers, device)
        loss = losses[0].detach() if losses else torch.zeros((), dtype=torch.float32, device=device)
        loss = loss if type(loss) is Tensor else stored_values(loss)
        values = torch.stack([(loss.sum() if loss.dim() else loss).to(device, torch.float32), *sums])
    if values is None:  # The other ranks still wait for these.
        values = torch.zeros(1, dtype=torch.float32, device=device)
    if ranks.size == 1:
        loss_sum, *parts = values.tolist()
        checked_sum, raises = sum(parts), 0.0
    else:  # Ranks may have different numbers of gradients, and of types.
        values = values.float()
        mine = torch.stack([values[0], values[1:].sum(), torch.full_like(values[0], raised)])
        loss_sum, checked_sum, raises = ranks.total(mine).tolist()
    finite_gradients = finite_buffers = True
    if not math.isfinite(checked_sum):
        finite_gradients = not ranks.any(not all_finite(gradients))
        finite_buffers = not ranks.any(not all_finite(buffers))
    return Health(loss_sum / ranks.size, finite_gradients, finite_buffers, raised or bool(raises))
