"""What a sharding engine holds of the gradients, outside the weights' own `grad`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor, nn

from precision_guard import _torch_internals as internals
from precision_guard._rollback.gradients import Gradients, clear, held_in, set_aside


class Shards:
    """An engine says where its gradients are, and decides nothing. This one is for a run that shards nothing."""

    has_master_weights = False
    """Whether the engine updates copies of the weights, and never the model's own."""
    autocast_dtype: torch.dtype | None = None
    """Set where the engine enters an autocast of its own."""
    fp32_setting = ""
    """The engine's own setting that adds gradients up in fp32."""
    reduction_setting = ""
    """The one that reduces them across ranks in fp32."""

    def get_16_bit_master_weights(self) -> dict[str, Tensor]:
        """Returns this rank's master weights by name, where the engine keeps those in 16 bits too."""
        return {}

    def reduction_dtypes(self) -> set[torch.dtype]:
        """Returns the types in which gradients are summed across ranks."""
        return set()

    def gradients(self) -> list[Tensor]:
        """Returns this rank's part of the window's gradients so far."""
        return []

    def save(self) -> Callable[[], None]:
        """Returns a function that puts the gradients back as they are now. It can be called many times."""
        return lambda: None

    def clear(self) -> None:
        """Drops the window's gradients."""

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        restore = self.save()
        try:
            self.clear()
            yield
        finally:
            restore()

    def note_error(self) -> None:
        """Makes the engine ready for another pass, after one that has raised."""


class Fsdp2(Shards):
    """While FSDP2 does not sync, it adds gradients up in places of its own."""

    fp32_setting = reduction_setting = "`reduce_dtype=torch.float32` in its `MixedPrecisionPolicy`"

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules

    def reduction_dtypes(self) -> set[torch.dtype]:
        return internals.fsdp_reduction_dtypes(self._modules)

    def _places(self) -> list[tuple[object, str]]:
        return internals.fsdp_gradient_places(self._modules)

    def gradients(self) -> list[Tensor]:
        return list(held_in(self._places).values())

    def save(self) -> Callable[[], None]:
        return Gradients(self._places).restore

    def clear(self) -> None:
        clear(self._places)

    def set_aside(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return set_aside(self._places)

    def note_error(self) -> None:
        for module in self._modules:
            with suppress(RuntimeError):  # Only a root can be reset.
                getattr(module, "reset_iter_state", module.reshard)()  # type: ignore[operator]
