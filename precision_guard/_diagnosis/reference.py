"""Whether a finite step's gradient, or an output, is further from fp32's than 16 bits must be."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from precision_guard._diagnosis.faults import Difference
from precision_guard._diagnosis.loss_scale import least_gradient
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._model.sites import Line
from precision_guard._numerics.formats import widened
from precision_guard._probes.recording import GRADIENT, INVERSE, Outputs
from precision_guard._tape.numbering import has_storage
from precision_guard._tape.replay import Change, Widens, everything
from precision_guard._tape.tape import Operation, View
from precision_guard._torch_internals import whole_size

# The relative L2 error of the gradient from which it may matter. The mildest known fault has 0.17.
LARGE_ERROR = 0.1
# A fault's error is this many times the floor, or what jitter gives. Healthy runs reach 2, and faults start at 33.
OVER_UNAVOIDABLE = 8
# The same beside FP8, whose flipped roundings raise what jitter gives. A healthy run had 0.8, and a fault 7.
_OVER_FLIPS = 3
# The share of the products' arithmetic that the floor leaves in 16 bits.
_COSTLIEST = 0.9
_JITTERS = 3
# The epsilons by which weights are shaken, and in how many directions.
_SHAKE, _SHAKES = 4, 4
# A prime, so that the noise repeats out of step with the rows of any weight.
_NOISE_LENGTH = 65521


def arithmetic(product: Operation) -> float:
    """Exact for two matrices, and within a small factor for a convolution or attention."""
    views = [value for value in (*product.operands, *product.results) if isinstance(value, View)]
    if "attention" in product.kernel.name and len(views[0].size) == 4:
        return 2 * math.prod(views[0].size) * views[1].size[-2]
    return math.sqrt(math.prod(sorted(math.prod(view.size) for view in views)[-3:]))


@cache
def _noise() -> Tensor:
    """Uniform between -1 and 1, from a generator that is not the run's."""
    return torch.empty(_NOISE_LENGTH, dtype=torch.float32, device="cpu").uniform_(-1, 1, generator=torch.Generator())


def _jittered(factors: Tensor, shift: int, is_trained: bool, weights: Tensor) -> Tensor:
    factors = factors.roll(shift)[: len(weights)].repeat(math.ceil(len(weights) / len(factors)))[: len(weights)]
    if not is_trained:  # A frozen 1, -2 or 0.75 is a constant, which 16 bits hold exactly.
        factors.masked_fill_(weights.float().view(torch.int32) & (2**21 - 1) == 0, 1)
    return factors.to(widened(weights.dtype)).mul_(weights)


@dataclass(frozen=True)
class Reference:
    """The step in fp32, against which the gradient of a replay is measured, or else one output."""

    step: RecordedStep
    true: Outputs
    changes: Mapping[int, Change]
    """They give some of its inputs other values."""
    output: tuple[Hashable, float] | None = None
    """Its label, and the size that its error is a share of."""

    @classmethod
    def of(cls, step: RecordedStep, changes: Mapping[int, Change] | None = None) -> "Reference":
        return cls(step, step.outputs(everything, changes) if changes else step.in_fp32, changes or {})

    def of_output(self, label: Hashable, size: float) -> "Reference":
        return replace(self, output=(label, size))

    def for_another(self, step: RecordedStep) -> "Reference":
        """The same measure, for another pass of the same step."""
        return replace(Reference.of(step), output=self.output)

    def distance(self, found: Outputs) -> float:
        """Returns the relative error, which is infinite where either is not finite."""
        if self.output is None:
            error = self.step.distance(found, self.true)
        else:
            deviations = self.step.deviations(found, self.true, self.output[:1]).values()
            error = sum(deviation.error for deviation in deviations) / self.output[1]
        return math.inf if math.isnan(error) else error

    def difference(self, found: Outputs) -> Difference:
        """Compares a pass with the reference. The error is NaN where either is not finite."""
        error = self.distance(found)
        if self.output is not None:
            return Difference(0.0, 0.0, error if math.isfinite(error) else math.nan, self._name_of(self.output[0]))
        loss = self.step.loss(self.true)
        return Difference(self.step.loss(found), loss, error if math.isfinite(error + loss) else math.nan)

    def _name_of(self, label: Any) -> str:
        names = [stored.name for stored in self.step.ranks.gather(self.step.stored.get(label)) if stored]
        if not names:
            return "A result of the step"
        return f"{'The inverse of the' if label[0] == INVERSE else 'The'} stored `{names[0]}`"

    def error(self, widens: Widens, changes: Mapping[int, Change] | None = None) -> float:
        """Returns the relative error of a replay."""
        return self.distance(self.step.outputs(widens, changes))

    @property
    def matters(self) -> bool:
        """Whether the optimizer would act on this gradient."""
        step, least = self.step, least_gradient(self.step.optimizers)
        sizes = ((step.trained[i], float(part.norm()) / step.scale) for i, part in self.true.of_kind(GRADIENT).items())
        return step.ranks.any(
            any(size > least(p) * math.sqrt(whole_size(p)) for p, size in sizes) or not step.optimizers
        )

    def is_over_floor(self, error: float) -> bool:
        """Whether it is far more than that with only the costliest products in 16 bits. A cheap cure then exists.

        Where the step quantizes to FP8, any small change flips roundings, which the floor leaves out. The error must
        then be well over that of jitter too.
        """
        if self.step.ranks.any(self.step.tape.is_quantized) and not self.is_over_jitter(error, _OVER_FLIPS):
            return False
        costs: Counter[Line] = Counter()
        for operation in self.step.tape.operations:
            if operation.kernel.is_product and operation.has_16_bits and not operation.is_backward:
                costs[operation.site.line] += round(arithmetic(operation))
        narrow = set()
        left = _COSTLIEST * costs.total()
        for line, cost in costs.most_common():
            if left > 0:
                narrow.add(line)
            left -= cost
        floor = self.error(lambda operation: not (operation.kernel.is_product and operation.site.line in narrow))
        return error > OVER_UNAVOIDABLE * floor

    def is_over_jitter(self, error: float, factor: float = OVER_UNAVOIDABLE) -> bool:
        """Whether it is far more than what moving each weight by up to one epsilon does, which 16 bits cannot help."""
        squares = 0.0
        for index in range(_JITTERS):
            squares += self.error(everything, {**self._jitter(index), **self.changes}) ** 2
            if not error > factor * math.sqrt(squares / _JITTERS):
                return False
        return True

    def is_over_shaking(self, error: float) -> bool:
        """The same for a figure that may stand still by chance. Weights move further, and each way, so a tie flips."""
        shakes = (self._jitter(index, sign * _SHAKE) for index in range(_SHAKES) for sign in (1, -1))
        return all(error > OVER_UNAVOIDABLE / _SHAKE * self.error(everything, {**s, **self.changes}) for s in shakes)

    def _jitter(self, index: int, epsilons: float = 1) -> dict[int, Change]:
        step = self.step
        changes: dict[int, Change] = {}
        factors = cache(lambda device: (1 + epsilons * torch.finfo(step.low_dtype).eps * _noise()).to(device))
        for number, found in step.tape.inputs.items():
            values = found.values
            if found.weight and values.is_floating_point() and values.element_size() > 1 and has_storage(values):
                shift = hash((number, index)) % _NOISE_LENGTH
                changes[number] = partial(_jittered, factors(found.device), shift, found.weight == "trained")
        return changes
