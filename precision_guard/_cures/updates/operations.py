"""A dispatch mode that makes an optimizer's arithmetic on cured weights in fp32.

The optimizer runs once, as it is written, and sees the tensors and the types that it always sees. Only the operations
are widened: those that write a tensor of the ledger, and the elementwise ones that compute from a weight. What those
give gets a remainder of its own, so `weight.copy_(weight - step)` is as exact as `weight.sub_(step)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from precision_guard import _torch_internals as internals
from precision_guard._cures.updates.slices import Operand, Row, Slicer, memory_order
from precision_guard._numerics.formats import LOW_DTYPES
from precision_guard._numerics.remainders import REMAINDER_DTYPES
from precision_guard._numerics.trees import map_tensors, tensors_in
from precision_guard._torch_internals import stored_values

_COPIES = frozenset({"copy_", "_foreach_copy_", "_to_copy", "clone"})
_FUSED = frozenset({"_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_"})
_FOREACH_REDUCTIONS = frozenset({"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"})


# Which 16-bit tensors stand for more digits during an update, and where those are.
#
# An optimizer reaches a weight through `.data`, views and the shards of a `DTensor`. So tensors are known by their
# place in memory, and a view of a weight gets the same view of its remainder.


def is_gapless(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in whichever order."""
    if tensor.layout is not torch.strided:
        return False
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


@dataclass(kw_only=True, slots=True)
class Span:
    """The memory of one tensor."""

    remainder: Tensor | None = None
    is_stochastic: bool = False
    spreads: bool = False
    """Whether what is computed from it needs fp32 too."""
    weight: Tensor | None = None
    """The parameter, where it is one."""
    is_temporary: bool = False
    """Whether its remainder ends with the update."""
    start: int = 0
    size: int = 0

    def operand(self, view: Tensor) -> Operand:
        if self.remainder is None:
            return Operand(view, None, self.is_stochastic)
        offset = self.remainder.storage_offset() + view.storage_offset() - self.start
        return Operand(view, self.remainder.as_strided(view.shape, view.stride(), offset))

    def contains(self, view: Tensor) -> bool:
        first = view.storage_offset() - self.start
        last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        return bool(first >= 0 and last < self.size)


class Ledger:
    """Keeps the remainders of an update's tensors. It holds no tensor alive, so a temporary's goes when that does."""

    def __init__(self) -> None:
        self._spans: WeakKeyDictionary[UntypedStorage, dict[int, Span]] = WeakKeyDictionary()
        self.weight_shapes: set[torch.Size] = set()

    def add(self, tensor: Tensor, span: Span) -> Span | None:
        """The span's remainder must have the tensor's strides. A tensor with gaps is left out."""
        if not (tensor.numel() and is_gapless(tensor)):
            return None
        span.start = int(tensor.storage_offset())
        span.size = tensor.numel()
        self._spans.setdefault(tensor.untyped_storage(), {})[span.start] = span
        if span.weight is not None:
            self.weight_shapes.add(tensor.shape)
        return span

    def find(self, view: Tensor) -> Span | None:
        if view.dtype not in LOW_DTYPES or view.layout is not torch.strided:
            return None
        if (spans := self._spans.get(view.untyped_storage())) is None:
            return None
        span = spans.get(int(view.storage_offset()))
        if span is not None and span.size == view.numel() and view.is_contiguous():
            return span
        return next((span for span in spans.values() if span.contains(view)), None)

    def has_temporaries(self) -> bool:
        return any(span.is_temporary for spans in self._spans.values() for span in spans.values())

    def drop_remainders(self) -> None:
        """Weights are rounded stochastically from now on."""
        for spans in self._spans.values():
            for span in spans.values():
                span.remainder = None
                span.is_stochastic = span.is_stochastic or span.weight is not None


# A dispatch mode that makes an optimizer's arithmetic on cured weights in fp32.


class _Kind(NamedTuple):
    is_elementwise: bool
    is_copy: bool
    takes_lists: bool
    written: frozenset[str]


@cache
def _kind_of(operator: Any) -> _Kind | None:
    """`None` for an operator that never needs fp32, or that must not get it: it draws, reshapes or communicates."""
    if not internals.has_schema(operator) or "c10d" in operator.namespace or operator.is_view:
        return None
    if {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}.intersection(operator.tags):
        return None
    name, written = operator.overloadpacket.__name__, frozenset(internals.written_names(operator))
    takes_lists = name in _FUSED or (name.startswith("_foreach_") and name not in _FOREACH_REDUCTIONS)
    is_elementwise = takes_lists or name in _COPIES or torch.Tag.pointwise in operator.tags
    return _Kind(is_elementwise, name in _COPIES, takes_lists, written) if is_elementwise or written else None


class _Call:
    """A call of an operator, as rows: one for each item of a `foreach` list, or else one in all."""

    def __init__(self, operator: Any, kind: _Kind, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.kind = kind
        self._keywords = list(kwargs)
        self.values = values = [*args, *kwargs.values()]
        self._listed = [kind.takes_lists and isinstance(value, list | tuple) and bool(value) for value in values]
        names = [*internals.argument_names(operator)[: len(args)], *kwargs]
        # A fused kernel declares the gradients as written, but only does that to unscale them.
        unwritten = "grads" if kwargs.get("grad_scale") is None else None
        self.written = [place for place, name in enumerate(names) if name in kind.written and name != unwritten]

    def rows(self) -> list[list[Any]]:
        count = len(self.values[0]) if self.kind.takes_lists else 1
        columns = [
            value if listed else [value] * count for value, listed in zip(self.values, self._listed, strict=True)
        ]
        return list(map(list, zip(*columns, strict=True)))

    def can_be_sliced(self) -> bool:
        if not self.kind.is_elementwise:
            return False
        single = [value for value in self.values if isinstance(value, Tensor)]
        if self.kind.takes_lists:
            listed = (item for value in self.values if isinstance(value, list) for item in value)
            return not any(t.dim() for t in single) and not any(isinstance(t, Tensor) and t.is_sparse for t in listed)
        return all(map(_is_strided, single)) and len({tensor.device for tensor in single if tensor.dim()}) <= 1

    def run(self, values: Sequence[Any]) -> Any:
        count = len(values) - len(self._keywords)
        return self.operator(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))

    def run_on(self, columns: Sequence[Sequence[Any]]) -> Any:
        """Run it on some rows, or on pieces of them."""
        if self.kind.takes_lists:
            return self.run([list(c) if listed else c[0] for c, listed in zip(columns, self._listed, strict=True)])
        return [self.run(values) for values in zip(*columns, strict=True)]

    def fill_results(self, columns: list[Sequence[Any]]) -> None:
        """The first column takes the results, and the others are the arguments."""
        results, *arguments = columns
        internals.foreach_copy(results, arguments[0] if self.kind.is_copy else self.run_on(arguments))


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided


def _spreads(row: Row, spans: Sequence[Span | None], result: Tensor) -> bool:
    """Whether a result needs fp32. One of another shape is no part of an update, nor is one on another device."""
    sources = (value for value, span in zip(row, spans, strict=True) if span is not None and span.spreads)
    return result.is_floating_point() and any((s.shape, s.device) == (result.shape, result.device) for s in sources)


def _is_rounded_weight(copy: Row, spans: Sequence[Span | None]) -> bool:
    """Whether a copy gives a weight values that have only 16 bits, as a projection does. Its remainder then stays."""
    return spans[0] is not None and spans[0].weight is not None and spans[1] is None and copy[1].dtype in LOW_DTYPES


def _operand(tensor: Tensor, span: Span | None) -> Operand:
    return Operand(tensor) if span is None else span.operand(tensor)


def _operands(row: Row, spans: Sequence[Span | None], target: Tensor) -> Row:
    found, shape = list(row), target.shape
    for place, (value, span) in enumerate(zip(row, spans, strict=True)):
        # A tensor without dimensions is a number, such as a step count, unless the weight has none either.
        if isinstance(value, Tensor) and (value.dim() or value is target or (not shape and value.dtype in LOW_DTYPES)):
            found[place] = _operand(value if value.shape == shape else value.expand(shape), span)
    return found


class WideOperations(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        ledger: Ledger,
        slicer: Slicer,
        *,
        on_weight: Callable[[Tensor], None],
        make_room: Callable[[], bool],
    ) -> None:
        """`on_weight` is told of each weight that is about to be used. `make_room` says whether it freed memory."""
        super().__init__()
        self._ledger = ledger
        self._slicer = slicer
        self._on_weight = on_weight
        self._make_room = make_room
        self.reached: set[Tensor] = set()
        """The weights that an operation in fp32 has moved by another tensor, which a mere decay does not do."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        subclasses = [kind for kind in types if kind is not Tensor]
        if any(map(internals.is_sharded_type, subclasses)):
            return NotImplemented  # It comes back with the shards.
        kwargs = kwargs or {}
        if subclasses or (kind := _kind_of(operator)) is None:
            return self._with_room(partial(operator, *args, **kwargs))
        call = _Call(operator, kind, args, kwargs)
        if operator is torch.ops.aten.add_.Tensor and isinstance(args[1], Tensor) and args[1].is_sparse:
            return self._with_room(partial(self._add_sparse, *args, **kwargs))
        if call.can_be_sliced():
            return self._with_room(partial(self._write_in_slices if kind.written else self._compute, call))
        return self._with_room(partial(self._write_whole, call))

    def _with_room[T](self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                if not (self._slicer.shrink() or self._make_room()):
                    raise

    def _find(self, value: Any) -> Span | None:
        span = self._ledger.find(value) if isinstance(value, Tensor) else None
        if span is not None and span.weight is not None:
            self._on_weight(span.weight)
        return span

    def _with_remainder(self, temporary: Tensor) -> Span | None:
        if temporary.dtype not in LOW_DTYPES:
            return None
        remainder = torch.zeros_like(temporary, dtype=REMAINDER_DTYPES[temporary.dtype])
        return self._ledger.add(temporary, Span(remainder=remainder, spreads=True, is_temporary=True))

    def _compute(self, call: _Call) -> Any:
        """An operator that gives new tensors. The plain call shows their types and shapes."""
        results = call.run(call.values)
        rows = call.rows()
        tensors, wide = tensors_in(results), []
        for row, result in zip(rows, tensors, strict=True) if len(tensors) == len(rows) else ():
            spans = list(map(self._find, row))
            if _spreads(row, spans, result) or (call.kind.is_copy and self._may_be_a_new_weight(row[0], result)):
                wide.append(_operands([result, *row], [self._with_remainder(result), *spans], result))
        self._slicer.run(call.fill_results, wide, {0})
        return results

    def _may_be_a_new_weight(self, source: Tensor, result: Tensor) -> bool:
        """Returns whether it may be the cast in `weight.copy_(new.to(weight.dtype))`, where `new` is in fp32."""
        is_narrowed = source.dtype is torch.float32 and result.dtype in LOW_DTYPES and source.device == result.device
        return is_narrowed and result.shape in self._ledger.weight_shapes

    def _write_in_slices(self, call: _Call) -> Any:
        wide, plain = [], []
        written_spans: list[Span | None] = []
        for row in call.rows():
            spans = list(map(self._find, row))
            places = [place for place in call.written if isinstance(row[place], Tensor)]
            if call.kind.is_copy and _is_rounded_weight(row, spans):
                plain.append(row)
                continue
            if _spreads(row, spans, target := row[places[0]]):
                for place in places:
                    spans[place] = spans[place] or self._with_remainder(row[place])
            elif not any(span and span.is_stochastic for span in (spans[place] for place in places)):
                plain.append(row)
                continue
            wide.append(_operands(row, spans, target))
            if sum(isinstance(value, Tensor) for value in row) > 1:
                written_spans.append(spans[places[0]])
        if not wide:
            return call.run(call.values)
        self._slicer.run(call.run_on, wide, call.written)
        if plain:
            call.run_on(list(zip(*plain, strict=True)))
        self._note_reached(written_spans)
        return None if call.kind.takes_lists else call.values[call.written[0]]

    def _note_reached(self, spans: list[Span | None]) -> None:
        self.reached.update(span.weight for span in spans if span is not None and span.weight is not None)

    def _add_sparse(self, target: Tensor, step: Tensor, alpha: float = 1) -> Tensor:
        """Widen only the rows that the step touches, since they may be a few of millions."""
        if (span := self._find(target)) is None or not (span.spreads or span.is_stochastic):
            return target.add_(step, alpha=alpha)
        step = step.float().coalesce()
        whole = span.operand(target)
        index = tuple(step.indices())
        rows = Operand(target[index], None if whole.remainder is None else whole.remainder[index], whole.is_stochastic)
        self._slicer.run(lambda columns: internals.foreach_add(*columns), [(rows, Operand(alpha * step.values()))], {0})
        target[index] = rows.tensor
        if whole.remainder is not None and rows.remainder is not None:
            whole.remainder[index] = rows.remainder
        self._note_reached([span])
        return target

    def _write_whole(self, call: _Call) -> Any:
        written = tensors_in([call.values[place] for place in call.written])
        if not any(span and (span.spreads or span.is_stochastic) for span in map(self._find, written)):
            return call.run(call.values)
        try:
            return self.on_wide_copies(call.run, call.values, written)
        except (RuntimeError, ValueError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
        return call.run(call.values)  # Some kernels refuse fp32.

    def on_wide_copies(self, function: Callable[[Any], Any], arguments: Any, written: list[Tensor]) -> Any:
        """Call a function that cannot be sliced with fp32 copies of its 16-bit tensors, and store the written ones."""
        copies: dict[Tensor, Tensor] = {}

        def widened(tensor: Tensor) -> Tensor:
            if tensor.dtype not in LOW_DTYPES or not internals.is_plain(local := stored_values(tensor)):
                return tensor
            if not _is_strided(tensor):
                return tensor.float()
            if tensor not in copies:
                wide = self._slicer.widened(_operand(local, self._find(local)))
                copies[tensor] = internals.sharded_like(tensor, wide, tensor.shape)
            return copies[tensor]

        result = function(map_tensors(widened, arguments))
        for tensor in filter(copies.__contains__, written):
            span = self._find(local := stored_values(tensor))
            self._slicer.copy(_operand(local, span), Operand(stored_values(copies[tensor])))
            self._note_reached([span])
        originals = {wide: tensor for tensor, wide in copies.items()}
        return map_tensors(lambda tensor: originals.get(tensor, tensor), result)
