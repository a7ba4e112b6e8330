"""A step that has run and was recorded, and the experiments that its tape allows."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_guard._model.arithmetic import exact_fp32
from precision_guard._model.layers import Layers
from precision_guard._model.ranks import Ranks
from precision_guard._model.sites import Site
from precision_guard._numerics.drift import ratio
from precision_guard._numerics.finite import HostTransfer
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._policy.policy import Policy
from precision_guard._probes.health import Health
from precision_guard._probes.recording import EXIT, GRADIENT, RESULT, Outputs, RefusedConstant, Stored, real_values
from precision_guard._tape.gathering import ShardedWeights
from precision_guard._tape.numbering import address_of, has_storage
from precision_guard._tape.recording import UnseenWrite
from precision_guard._tape.replay import Change, RoundResult, Watch, Widens, everything, nothing, replay
from precision_guard._tape.tape import Tape

# A replay as recorded may miss the real pass by this many epsilons, or by this share of its distance from fp32.
_NOISE_IN_EPS, _SHARE_OF_ERROR = 2, 0.1
# Kernels with atomic sums never give the same bits twice. It may then miss by this many times what two replays do.
_OVER_SPREAD = 3
# From this relative error on, two ways of rounding one step may have errors that differ by any factor.
_CHAOTIC_ERROR = 0.1


def _squares(found: Mapping[int, Tensor], true: Mapping[int, Tensor]) -> tuple[float, float]:
    """Returns the squared norms of the error and of the true values. Equal infinities and NaNs agree."""
    if not true:
        return 0.0, 0.0
    expected = torch.cat(list(true.values()))
    actual = torch.cat([found[index] if index in found else torch.zeros_like(part) for index, part in true.items()])
    error = (actual - expected).masked_fill_((actual == expected) | (actual.isnan() & expected.isnan()), 0)
    norms = (torch.linalg.vector_norm(part, dtype=torch.float64) for part in (error, expected.nan_to_num(0, 0, 0)))
    error_norm, size = map(float, norms)
    return error_norm * error_norm, size * size


class Deviation(NamedTuple):
    error: float
    size: float
    """The larger L2 norm of the two, since a count of misses may be zero in fp32."""
    elements: int

    @property
    def share(self) -> float:
        return ratio(self.error, self.size)


@dataclass(kw_only=True)
class RecordedStep:
    """One pass of a step, with its tape.

    Every rank must make the same calls. Each replays its own tape, and they share only figures.
    """

    layers: Layers
    batch: Mapping[str, Tensor]
    """Its tensors, by the expressions that reach them."""
    raw_batch: Mapping[str, Tensor]
    """The same, before a `*-true` precision cast them."""
    uncast_buffers: Mapping[str, Tensor]
    """By name, as they were before such a cast."""
    trained: Sequence[Tensor]
    """The parameters whose gradients count. Empty in evaluation."""
    optimizers: Sequence[Optimizer]
    low_dtype: torch.dtype
    ranks: Ranks
    policy: Policy
    """The one that the pass ran under."""
    scale: float
    """Of the loss."""
    scale_tensor: Tensor | None
    """In which the pass found that."""

    tape: Tape
    sharded: ShardedWeights | None
    """The weights that each replay gathers again."""
    real: Outputs
    stored: Mapping[Hashable, Stored]
    """The outputs that the pass has left in the model, by their labels."""
    held: Container[int]
    """The addresses of all tensors that the model then held."""
    output: Any
    """What the step returned."""
    health: Health
    is_empty: bool
    """Whether it is a training step that gave no loss."""
    error: Exception | None
    """What it raised on this rank."""
    error_site: Site
    refused: Sequence[RefusedConstant]
    """The constants that did not fit their types, and were clamped so that the pass could go on."""

    gradient_error: float | None = None
    """What the reference check found, if it was made."""
    is_compared: bool = False
    """Whether the outputs of an evaluation were compared with fp32."""
    has_total: bool = False
    """Whether it adds to a 16-bit total, however short that still is."""
    doubtful: str | None = None
    """Names a stored tensor that is far from fp32's, whether or not that is a fault."""
    _rescaled: Mapping[int, Change] = field(default_factory=dict)

    @property
    def is_sound(self) -> bool:
        return self.health.ok and not self.is_empty

    @property
    def is_rescaled(self) -> bool:
        return bool(self._rescaled)

    @property
    def stores_16_bits(self) -> bool:
        return any(stored.dtype in LOW_DTYPES for stored in self.stored.values())

    def as_read(self, tensor: Tensor) -> Tensor:
        """Returns the values that a tensor had before the pass wrote to it."""
        values = (
            self.tape.overwritten.get(address_of(tensor)) if type(tensor) is Tensor and has_storage(tensor) else None
        )
        if values is None or values.dtype is not tensor.dtype:
            return tensor
        return values.to(tensor.device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def replay(
        self,
        on_output: Callable[[Hashable, Tensor], None],
        widens: Widens = nothing,
        changes: Mapping[int, Change] | None = None,
        *,
        watch: Watch | None = None,
        tape: Tape | None = None,
        rounding: RoundResult | None = None,
    ) -> None:
        """`tape` may be the step's own with other outputs."""
        with (
            exact_fp32() if widens is not nothing or self.policy.is_exact else nullcontext(),
            nullcontext() if self.sharded is None else self.sharded.serving(self.ranks),
        ):
            changes = {**self._rescaled, **(changes or {})}
            replay(tape or self.tape, on_output, widens, changes=changes, watch=watch, rounding=rounding)

    def outputs(self, widens: Widens = nothing, changes: Mapping[int, Change] | None = None) -> Outputs:
        found = Outputs()
        self.replay(found.add, widens, changes)
        return found

    def masses(self, widens: Widens = nothing) -> list[float] | None:
        """The L1 norm of each trained parameter's gradient, over all ranks. `None` where one is not finite."""
        transfer = HostTransfer()
        entries = defaultdict(list)

        def add(label: Any, tensor: Tensor) -> None:
            if label[0] == GRADIENT:
                entries[label[1]].append(transfer.add(real_values(tensor).abs().sum(dtype=torch.float32)))

        self.replay(add, widens)
        transfer.fetch()
        mine = [sum(map(transfer.scalar, entries[index])) for index in range(len(self.trained))]
        masses = [sum(parts) for parts in zip(*self.ranks.gather(mine), strict=True)]
        return masses if math.isfinite(sum(masses)) else None

    def loss(self, outputs: Outputs) -> float:
        mine = sum(float(part.sum()) for part in outputs.of_kind(RESULT).values())
        return sum(self.ranks.gather(mine)) / self.ranks.size

    def distance(self, found: Outputs, true: Outputs, kind: str = GRADIENT) -> float:
        """The relative L2 error over all ranks."""
        mine = _squares(found.of_kind(kind), true.of_kind(kind))
        error, size = map(sum, zip(*self.ranks.gather(mine), strict=True))
        return math.sqrt(error / size) if size else 0.0 if math.isfinite(error) else math.inf

    def deviations(
        self, found: Outputs, true: Outputs, labels: Iterable[Hashable] | None = None
    ) -> dict[Hashable, Deviation]:
        """Returns the deviation of each output, over all ranks."""
        mine = {}
        for label in true.parts if labels is None else filter(true.parts.__contains__, labels):
            actual, expected = {0: found.parts[label]}, {0: true.parts[label]}
            mine[label] = (*_squares(actual, expected), _squares(actual, actual)[1], len(actual[0]))
        parts = defaultdict(list)
        for label, sums in (pair for some in self.ranks.gather(mine) for pair in some.items()):
            parts[label].append(sums)
        totals = {label: list(map(sum, zip(*sums, strict=True))) for label, sums in parts.items()}
        return {label: Deviation(math.sqrt(e), math.sqrt(max(a, b)), n) for label, (e, a, b, n) in totals.items()}

    @cached_property
    def in_fp32(self) -> Outputs:
        return self.outputs(everything)

    @cached_property
    def gap(self) -> Site | None:
        """The first place, on any rank, at which the pass computed outside torch."""
        return next((sites[0] for sites in self.ranks.gather(self.tape.gaps[:1]) if sites), None)

    @cached_property
    def has_compiled_code(self) -> bool:
        return self.ranks.any(self.tape.has_compiled_code)

    def check_tape(self) -> None:
        """Raises `UnseenWrite` unless a replay gives what the real pass did."""
        if self.has_compiled_code:
            return self._check_compiled_tape()
        noise, again = _NOISE_IN_EPS * torch.finfo(self.low_dtype).eps, None
        for kind in (RESULT, GRADIENT) if self.trained else (RESULT, EXIT):
            if (error := self.distance(self.in_fp32, self.real, kind)) <= noise:
                continue  # Even the one in fp32 does.
            again = again or self.outputs()
            allowed = max(noise, _SHARE_OF_ERROR * error) if math.isfinite(error) else noise
            missed = self.distance(again, self.real, kind)
            if not (missed <= allowed or missed <= _OVER_SPREAD * self.distance(self.outputs(), again, kind)):
                raise UnseenWrite("a replay of its operations does not give its result")

    def _check_compiled_tape(self) -> None:
        """A compiler rounds in other operations than a replay does, so only the sizes of their errors compare.

        Where the tape has other random numbers than the pass, its own results take the place of the `real` ones.
        """
        if self.ranks.any(self.tape.has_compiled_draws):
            self.real = self.outputs()
            return
        # An evaluation may give a single number, whose error is small in one pass and not in another by chance.
        kind = GRADIENT if self.trained else RESULT
        noise = _NOISE_IN_EPS * torch.finfo(self.low_dtype).eps if self.trained else _CHAOTIC_ERROR
        if (error := self.distance(self.in_fp32, self.real, kind)) > noise:
            replay_error = self.distance(self.in_fp32, self.outputs(), kind)
            if replay_error < _CHAOTIC_ERROR and error > _OVER_SPREAD * replay_error:
                raise UnseenWrite("a replay of its compiled graphs does not give its result")

    def is_error_fused_away(self) -> bool:
        """Returns whether compiled code avoids nearly all the error that its eager operations have on the tape."""
        if not self.has_compiled_code:
            return False
        kind = GRADIENT if self.trained else RESULT
        replay_error = self.distance(self.outputs(), self.in_fp32, kind)
        return self.distance(self.real, self.in_fp32, kind) < _SHARE_OF_ERROR * replay_error

    def at_scale(self, scale: float) -> "RecordedStep":
        """The same step with another loss scale. Its `real` values stay those of the first.

        It is the step itself where the scale cannot be changed, as a gap would not follow it.
        """
        if scale == self.scale or self.scale_tensor is None or self.gap is not None:
            return self
        address = address_of(self.scale_tensor)
        numbers = [number for number, found in self.tape.inputs.items() if found.address == address]
        return replace(self, scale=scale, _rescaled=dict.fromkeys(numbers, lambda old: torch.full_like(old, scale)))


Trial = Callable[[Policy, float], RecordedStep]
"""Runs the step again, with no lasting effect, under a policy and at a loss scale."""
