"""The tape of a whole step, with the real values that a replay is compared with."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_guard import _torch_internals as internals
from precision_guard._model.hooks import Interceptor, unrecorded
from precision_guard._model.layers import Layers, ancestors, unwrapped
from precision_guard._model.sites import Site, current_site, op_name
from precision_guard._numerics.formats import dtype_of_cast_error, is_cast_error
from precision_guard._numerics.ranges import subsample
from precision_guard._numerics.trees import named_tensors
from precision_guard._rollback.walk import Place
from precision_guard._tape.gathering import ShardedWeights, WeightIndex
from precision_guard._tape.numbering import address_of
from precision_guard._tape.recording import Recorder

# Elements of each output that are compared, and of all that wait on the device for their copy to the host.
_COMPARED, _WAITING = 2**16, 2**18
# Tensors that an evaluation step hands to Python, and that are compared. A loop that generates text has thousands.
_EXITS = 64
# Stored tensors that are compared, the rows of a matrix that are inverted, and the condition up to which fp32 can.
_STORED, _INVERTED, _CONDITION = 256, 256, 1e6
GRADIENT, RESULT, EXIT = "gradient", "result", "exit"
"""An output's label is one of these, and the index of the trained weight, of the result or of such a tensor."""
STORED, INVERSE = "stored", "inverse"
"""These go with a name. A matrix can be right to three digits and its inverse noise, so it has both labels."""


class Stored(NamedTuple):
    """A tensor that a pass has left behind."""

    name: str
    module: str | None
    """The one that holds it, if one does."""
    attribute: str
    """Its path from that module."""
    dtype: torch.dtype


def _may_be_inverted(tensor: Tensor) -> bool:
    """Returns whether it looks like a covariance. One that is kept in 16 bits is meant to be coarse."""
    is_square = tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1] > 1
    return is_square and tensor.dtype in (torch.float32, torch.float64) and torch.allclose(tensor, tensor.T)


def _inverse(matrix: Tensor) -> Tensor:
    """Returns it scaled, and finite even for a singular matrix."""
    values, vectors = torch.linalg.eigh(matrix[:_INVERTED, :_INVERTED].cpu().double().nan_to_num(0, 0, 0))
    return vectors * (values.abs().max() / values).clamp(-_CONDITION, _CONDITION) @ vectors.T


def real_values(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else internals.stored_values(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Outputs:
    """A part of each output of a pass, on the host, weighted to stand for the whole."""

    def __init__(self) -> None:
        self._parts: dict[Any, Tensor] = {}
        self._waiting: list[tuple[Hashable, Tensor, float]] = []
        self._count = 0

    def add(self, label: Any, tensor: Tensor) -> None:
        """Outputs with one label are summed."""
        whole = _inverse(tensor) if label[0] == INVERSE else real_values(tensor)
        part = subsample(whole, _COMPARED).to(torch.float32, copy=True)
        if self._waiting and (self._count > _WAITING or part.device != self._waiting[0][1].device):
            self._fetch()
        self._waiting.append((label, part, math.sqrt(whole.numel() / max(1, part.numel()))))
        self._count += part.numel()

    def _fetch(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._count = 0
        parts = torch.cat([part for _, part, _ in waiting]).cpu().split([len(part) for _, part, _ in waiting])
        for (label, _, weight), part in zip(waiting, parts, strict=True):
            part = part if weight == 1 else part * weight
            self._parts[label] = self._parts[label] + part if label in self._parts else part

    @property
    def parts(self) -> dict[Any, Tensor]:
        if self._waiting:
            self._fetch()
        return self._parts

    def of_kind(self, kind: str) -> dict[int, Tensor]:
        return {index: part for (its_kind, index), part in self.parts.items() if its_kind == kind}

    def stored_labels(self) -> list[Hashable]:
        """Returns those of stored tensors, and of the inverses that fp32 can tell."""
        inverses = (label for label in self.parts if label[0] == INVERSE and self.parts[label].norm() < _CONDITION / 2)
        return [*(label for label in self.parts if label[0] == STORED), *inverses]

    def __sub__(self, other: "Outputs") -> "Outputs":
        difference = Outputs()
        difference.parts.update({label: part - other.parts.get(label, 0) for label, part in self.parts.items()})
        return difference


def _labelled(held: Iterable[tuple[Tensor, Place]], layers: Layers) -> Iterator[tuple[Hashable, Tensor, Stored]]:
    """Gives stored tensors labels that are the same in each pass, and on each rank."""
    counts: Counter[str] = Counter()
    paths = cache(lambda: {id(module): unwrapped(name) for name, module in layers.root.named_modules()})
    for tensor, (owner, attribute) in islice(held, _STORED):
        path = paths().get(id(owner))
        name = f"{path or ''}.{attribute}".removeprefix(".")
        # A metric is no layer, so its state goes by the layer that holds it.
        module = None if path is None else next(one for one in (path, *ancestors(path)) if one in layers.modules)
        stored = Stored(name, module, name.removeprefix(f"{module}."), tensor.dtype)
        counts[name] += 1
        for kind in (STORED, INVERSE) if _may_be_inverted(tensor) else (STORED,):
            yield (kind, (name, counts[name])), tensor, stored


def left_behind(trained: Sequence[Tensor], held: Iterable[tuple[Tensor, Place]], layers: Layers) -> Outputs:
    """Returns the gradients that the weights hold now, and these stored tensors."""
    found = Outputs()
    for index, weight in enumerate(trained):
        if weight.grad is not None:
            found.add((GRADIENT, index), weight.grad)
    for label, tensor, _ in _labelled(held, layers):
        found.add(label, tensor.detach())
    return found


def _label_of(trained: WeightIndex, leaf: Tensor) -> Hashable | None:
    index = trained.of(leaf)
    return None if index is None else (GRADIENT, index)


def _add_exit(reference: "weakref.ref[Recording]", tensor: Tensor) -> None:
    """The reference is weak, since a cycle would keep the tape until the next collection."""
    recording = reference()
    if recording and recording.exits < _EXITS and type(tensor) is Tensor and not unrecorded.depth:
        recording.recorder.add_output((EXIT, recording.exits), tensor)
        recording.exits += 1


class Recording:
    """Run the pass inside `recorder`."""

    def __init__(self, layers: Layers, trained: Sequence[Tensor], batch: Any = None, **options: Any) -> None:
        """`options` are those of `Recorder`."""
        self.batch = dict(named_tensors(batch, "batch"))
        self.real = Outputs()
        self.sharded: ShardedWeights | None = options.get("sharded")
        self.recorder = Recorder(
            layers,
            label_of=partial(_label_of, WeightIndex(layers.root, trained)),
            on_output=self.real.add,
            sees_calls=layers.takes_function_modes,
            on_exit=None if trained else partial(_add_exit, weakref.ref(self)),
            **options,
        )
        self._layers = layers
        self._results = self.exits = 0
        self.stored: dict[Hashable, Stored] = {}
        self.held: set[int] = set()
        """The addresses of all tensors that the model holds after the pass."""

    def add_stored(self, held: Sequence[tuple[Tensor, Place]]) -> None:
        """Takes the tensors that the model holds after the pass. Those that the pass has computed are its outputs."""
        self.held = {address_of(tensor) for tensor, _ in held}
        computed = (pair for pair in held if pair[0].dtype is not torch.bool and self.recorder.has_computed(pair[0]))
        for label, tensor, stored in _labelled(computed, self._layers):
            self.recorder.add_output(label, tensor)
            self.stored[label] = stored

    def add_results(self, results: Sequence[Tensor]) -> None:
        """The losses, or what an evaluation step gave."""
        for result in results:
            if internals.is_plain(values := internals.stored_values(result.detach())):
                self.recorder.add_output((RESULT, self._results), values)
                self._results += 1


# Getting past a constant that does not fit a 16-bit type.


@dataclass(frozen=True)
class RefusedConstant:
    site: Site
    value: float
    dtype: torch.dtype
    error: RuntimeError


class ConstantClamp(Interceptor):
    """Clamps a constant that torch refuses, and notes it. The result is only good for a diagnosis.

    One pass then finds every such constant, and a rank that meets one still joins the others' collectives.
    """

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.layers = layers
        self.refused: list[RefusedConstant] = []

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not is_cast_error(error):
                raise
            dtype = dtype_of_cast_error(error)
            largest = torch.finfo(dtype).max

            def too_large(value: Any) -> bool:
                return isinstance(value, int | float) and largest < abs(value) < math.inf

            def clamped(value: Any) -> Any:
                return math.copysign(largest, value) if too_large(value) else value

            constant = next(filter(too_large, (*args, *kwargs.values())), None)
            if constant is None:
                raise
            result = func(*map(clamped, args), **{key: clamped(value) for key, value in kwargs.items()})
            self.refused.append(RefusedConstant(current_site(self.layers, op_name(func)), constant, dtype, error))
            return result
