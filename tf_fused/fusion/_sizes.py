"""Sizes as products of symbols, so that two which are unknown can still be seen to be equal."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_fused.fusion import _ops
from tf_fused.fusion._bodies import called_op_types, outer_tensor
from tf_fused.fusion._ops import integers_of, rank_of


@dataclasses.dataclass(frozen=True)
class Size:
    factor: int = 1
    # Pairs of a symbol and its power. A symbol is ("axis" or "entry", tensor.ref(), index),
    # ("broadcast", sizes) or ("quotient", size, size).
    powers: frozenset[tuple[Any, int]] = frozenset()

    @staticmethod
    def of(*symbol: Any) -> Size:
        return Size(1, frozenset([(symbol, 1)]))

    def __mul__(self, other: Size) -> Size:
        powers = self._counts() + other._counts()
        return Size(self.factor * other.factor, frozenset(powers.items()))

    def over(self, other: Size) -> Size | None:
        """None unless `other` is known to divide it."""
        if not other.factor or self.factor % other.factor or other._counts() - self._counts():
            return None
        powers = self._counts() - other._counts()
        return Size(self.factor // other.factor, frozenset(powers.items()))

    def quotient(self, other: Size) -> Size:
        return self.over(other) or Size.of("quotient", self, other)

    def broadcast(self, other: Size) -> Size:
        if other in (self, ONE) or (not self.powers and self != ONE):
            return self
        if self == ONE or not other.powers:
            return other
        return Size.of("broadcast", self._alternatives() | other._alternatives())

    def includes(self, other: Size) -> bool:
        """Whether it is `other`, or what `other` was broadcast to."""
        return other._alternatives() <= self._alternatives()

    def is_from_shapes(self) -> bool:
        return all(kind != "entry" for (kind, *_), _ in self.powers)

    def sources(self) -> Iterator[tf.Tensor]:
        """The tensors that it is read from."""
        for (kind, *parts), _ in self.powers:
            if kind in ("axis", "entry"):
                yield parts[0].deref()
            else:
                for size in parts[0] if kind == "broadcast" else parts:
                    yield from size.sources()

    def value(self) -> Any:
        """An int, or an int32 scalar."""
        result: Any = self.factor
        for symbol, power in self.powers:
            for _ in range(power):
                result = _value_of(*symbol) * result
        return result

    def _counts(self) -> collections.Counter[Any]:
        return collections.Counter(dict(self.powers))

    def _alternatives(self) -> frozenset[Size]:
        for symbol, _ in self.powers:
            if symbol[0] == "broadcast" and self == Size.of(*symbol):
                return symbol[1]
        return frozenset([self])


ONE = Size()


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(Size.__mul__, sizes, ONE)


def values(sizes: Iterable[Size]) -> tf.Tensor:
    return tf.convert_to_tensor([size.value() for size in sizes], tf.int32)


def _value_of(kind: str, *parts: Any) -> tf.Tensor:
    if kind == "axis":
        return tf.shape(parts[0].deref(), tf.int32)[parts[1]]
    if kind == "entry":
        return tf.cast(tf.reshape(parts[0].deref(), [-1])[parts[1]], tf.int32)
    if kind == "quotient":
        return parts[0].value() // tf.maximum(parts[1].value(), 1)
    return functools.reduce(tf.broadcast_dynamic_shape, (values([x]) for x in parts[0]))[0]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LIKE_FIRST_INPUT = _names(
    "Abs BiasAdd Cast Cos Cumsum Elu Erf Erfc Exp FusedBatchNormV3 Log LogicalNot MatrixBandPart "
    "Neg OnesLike Reciprocal Relu Rsqrt Sigmoid Sin Softmax Softplus Sqrt Square StopGradient Tanh "
    "ZerosLike"
)
_BROADCASTING = _names(
    "Add AddV2 Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mul "
    "NotEqual Pow RealDiv SelectV2 SquaredDifference Sub"
)
_SHAPED_BY_INPUT = {"BroadcastTo": 1, "Fill": 0, "RandomUniform": 0, "StatelessRandomUniformV2": 0}
# How many ops back a size is followed, which Python's stack must hold.
_MOST_DEPTH = 100


class Sizes:
    """Infers and remembers the sizes of one graph's tensors."""

    def __init__(self) -> None:
        self._known: dict[Any, list[Size]] = {}
        self._depth = 0

    def of(self, tensor: tf.Tensor) -> list[Size]:
        if tensor.ref() not in self._known:
            inferred: Sequence[Size | None] = [None] * rank_of(tensor)
            if not tensor.shape.is_fully_defined() and self._depth < _MOST_DEPTH:
                self._depth += 1
                try:
                    inferred = self._infer(tensor) or inferred
                except _ops.Unfusable:
                    pass  # An input's rank is unknown.
                finally:
                    self._depth -= 1
            self.assume(tensor, inferred)
        return self._known[tensor.ref()]

    def assume(self, tensor: tf.Tensor, sizes: Sequence[Size | None]) -> None:
        self._known[tensor.ref()] = [
            Size(static) if static is not None else size or Size.of("axis", tensor.ref(), axis)
            for axis, (static, size) in enumerate(zip(tensor.shape, sizes, strict=True))
        ]

    def _infer(self, tensor: tf.Tensor) -> Sequence[Size | None] | None:
        op, rank = tensor.op, rank_of(tensor)
        if op.type == "IdentityN":
            return self.of(op.inputs[tensor.value_index])
        if op.type in _LIKE_FIRST_INPUT and tensor.value_index == 0:
            return self.of(op.inputs[0])
        if op.type in _BROADCASTING:
            padded = [([ONE] * rank + self.of(x))[-rank:] for x in op.inputs]
            return [functools.reduce(Size.broadcast, axis) for axis in zip(*padded, strict=True)]
        if op.type in _SHAPED_BY_INPUT:
            return self.entries(op.inputs[_SHAPED_BY_INPUT[op.type]])
        if op.type in _ops.PRODUCTS:
            *operands, result = _ops.labels_of(op)
            sizes: dict[Any, Size] = {}
            for labels, operand in zip(operands, op.inputs, strict=True):
                for label, size in zip(labels, self.of(operand), strict=True):
                    sizes[label] = sizes.get(label, ONE).broadcast(size)
            return [sizes[label] for label in result]
        if (axes := _ops.source_axes(op)) is not None:
            given = self.of(op.inputs[0])
            return [given[i] if i >= 0 else None for i in axes]
        return self._infer_rearranged(op, rank)

    def _infer_rearranged(self, op: tf.Operation, rank: int) -> Sequence[Size | None] | None:
        if op.type == "Reshape" and (wanted := self.entries(op.inputs[1])):
            rest = product(size for size in wanted if size != Size(-1))
            free = product(self.of(op.inputs[0])).quotient(rest)
            return [free if size == Size(-1) else size for size in wanted]
        if op.type == "Tile" and (counts := self.entries(op.inputs[1])):
            return list(map(Size.__mul__, self.of(op.inputs[0]), counts))
        if op.type == "Range" and [integers_of(x) for x in op.inputs[::2]] == [[0], [1]]:
            return self.entries(op.inputs[1])
        if op.type == "Slice" and (wanted := self.entries(op.inputs[2])):
            # -1 asks for the rest, and an entry that is unknown may be that.
            return [x if x.factor >= 0 and x.is_from_shapes() else None for x in wanted]
        if op.type in ("Mean", "Sum", "Max", "All", "Any") and (axes := integers_of(op.inputs[1])):
            given = self.of(op.inputs[0])
            kept = [None if {i, i - len(given)} & {*axes} else x for i, x in enumerate(given)]
            return kept if op.get_attr("keep_dims") else [x for x in kept if x]
        if op.type in ("ConcatV2", "Split", "SplitV"):
            given, place = op.inputs[op.type == "Split"], op.inputs[-(op.type != "Split")]
            axes = integers_of(place)
            if axes:
                return [None if i == axes[0] % rank else x for i, x in enumerate(self.of(given))]
        if op.type == "Pack":
            given, axis = self.of(op.inputs[0]), op.get_attr("axis") % rank
            return [*given[:axis], None, *given[axis:]]
        if op.type == "Unpack":
            given, axis = self.of(op.inputs[0]), op.get_attr("axis") % (rank + 1)
            return given[:axis] + given[axis + 1 :]
        if op.type == "ResourceGather" or (
            op.type == "GatherV2" and integers_of(op.inputs[2]) == [0]
        ):
            indices = self.of(op.inputs[1])
            return (
                None if op.get_attr("batch_dims") else [*indices, *[None] * (rank - len(indices))]
            )
        return None

    def entries(self, tensor: tf.Tensor) -> list[Size] | None:
        """The numbers in a scalar or vector of sizes."""
        op, count = tensor.op, tensor.shape.num_elements()
        if count is None or count > 64:
            return None
        if op.type == "Shape" and op.inputs[0].shape.rank is not None:
            return self.of(op.inputs[0])
        if tensor.dtype.is_integer and (numbers := integers_of(tensor)) is not None:
            return list(map(Size, numbers))
        return self._infer_entries(tensor) or [
            Size.of("entry", tensor.ref(), i) for i in range(count)
        ]

    def _infer_entries(self, tensor: tf.Tensor) -> list[Size] | None:
        op = tensor.op
        joins = op.type in ("Pack", "ConcatV2", "Mul", "FloorDiv")
        takes = (*_ops.COPIES, "Cast", "Reshape", "StridedSlice", "Unpack", "GatherV2", "Prod")
        if not (joins or op.type in takes) or op.inputs[0].shape.rank not in (0, 1):
            return None
        if not op.inputs[0].dtype.is_integer:
            return None
        operands = op.inputs[: len(op.inputs) - (op.type == "ConcatV2")] if joins else op.inputs[:1]
        parts = [self.entries(x) for x in operands]
        if any(part is None for part in parts):
            return None
        flat = [size for part in parts for size in part or ()]
        if op.type in ("Mul", "FloorDiv"):
            combine = Size.__mul__ if op.type == "Mul" else Size.over
            size = combine(*flat) if len(flat) == 2 else None
            return [size] if size else None
        if op.type == "StridedSlice":
            ((_, cut), *more) = _ops.slices_of(op) or [(0, 2**62)]
            if isinstance(cut, int):
                return [flat[cut]] if cut < len(flat) else None
            bounds = (cut.start, cut.stop, cut.step)
            return None if more or any(x and math.isnan(x) for x in bounds) else flat[cut]
        if op.type == "GatherV2":
            return [flat[i] for i in integers_of(op.inputs[1]) or ()]
        if op.type == "Prod":
            return [product(flat)]
        return [flat[tensor.value_index]] if op.type == "Unpack" else flat


_SIZED_BY_VALUES = ("Where", "Unique", "DynamicPartition", "NonMaxSuppression")


def depends_on_values(sizes: Iterable[Size]) -> bool:
    """Under XLA such a size is only a bound, which the op cannot take."""
    pending = [tensor for size in sizes for tensor in size.sources()]
    seen = set()
    while pending:
        op = pending.pop().op
        if op in seen:
            continue
        seen.add(op)
        if any(kind.startswith(_SIZED_BY_VALUES) for kind in (op.type, *called_op_types(op))):
            return True
        if op.type in ("Sum", "Max") and op.outputs[0].dtype.is_integer:
            return True
        # An integer may be a size, or a bound of a slice.
        pending += [
            x
            for x in op.inputs
            if not x.shape.is_fully_defined() or (x.dtype.is_integer and x.shape.rank < 2)
        ]
        outer = outer_tensor(op.outputs[0]) if op.type == "Placeholder" else None
        if outer is not None and tf.is_symbolic_tensor(outer) and outer.shape.rank is not None:
            pending += [tensor for size in Sizes().of(outer) for tensor in size.sources()]
    return False
