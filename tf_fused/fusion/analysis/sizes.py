"""Infers the sizes of a graph's tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused.fusion.analysis.constants import MOST_ENTRIES, Constants
from tf_fused.fusion.analysis.memo import Memo, remembered
from tf_fused.fusion.analysis.moves import source_axes
from tf_fused.fusion.analysis.operations import (
    BROADCASTING,
    COPIES,
    PRODUCTS,
    SCATTERS_INTO,
    UNARY,
    Unfusable,
    labels_of,
    rank_of,
    sliced,
    slices_of,
)
from tf_fused.fusion.analysis.size import ONE, Size, product

_LIKE_FIRST_INPUT = (
    *UNARY,
    *SCATTERS_INTO,
    *("BiasAdd", "Cumsum", "FusedBatchNormV3", "MatrixBandPart", "Softmax"),
)
# For ops that are told their result's shape, the input that holds it.
_SHAPED_BY_INPUT = {
    **dict.fromkeys(("Fill", "RandomUniform", "StatelessRandomUniformV2"), 0),
    "BroadcastTo": 1,
    "ScatterNd": 2,
}
# A size that is read from more tensors than this becomes one new symbol, so that no size's formula
# grows with the graph.
_MOST_SOURCES = 16


class Sizes(Memo):
    """Gives each axis of a tensor a `Size`, in terms of the earliest tensors that decide it."""

    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self.constants = constants

    def of(self, tensor: tf.Tensor) -> list[Size]:
        """The size of each axis of `tensor`. Raises `Unfusable` if its rank is unknown."""
        rank_of(tensor)
        return self._of(tensor)

    def assume(self, tensor: tf.Tensor, sizes: Sequence[Size]) -> None:
        """Records the sizes of `tensor`, which the caller has proved by other means."""
        self._remember("_of", tensor, _completed(tensor, sizes))

    @remembered
    def _of(self, tensor: tf.Tensor) -> list[Size]:
        inferred: Sequence[Size | None] = [None] * tensor.shape.rank
        if not tensor.shape.is_fully_defined():
            # An input's rank may be unknown.
            with contextlib.suppress(Unfusable):
                inferred = self._infer(tensor) or inferred
        is_short = [x and len(list(x.sources())) <= _MOST_SOURCES for x in inferred]
        return _completed(
            tensor, [x if ok else None for x, ok in zip(inferred, is_short, strict=True)]
        )

    def _infer(self, tensor: tf.Tensor) -> Sequence[Size | None] | None:
        """The sizes that the op of `tensor` shows, with None for each one that it does not."""
        op, rank = tensor.op, rank_of(tensor)
        if op.type == "IdentityN":
            return self.of(op.inputs[tensor.value_index])
        if op.type in _LIKE_FIRST_INPUT and tensor.value_index == 0:
            return self.of(op.inputs[0])
        if op.type == "SparseSoftmaxCrossEntropyWithLogits":
            return self.of(op.inputs[0])[:rank]
        if op.type == "Bitcast" and op.inputs[0].dtype.size == tensor.dtype.size:
            return self.of(op.inputs[0])
        if op.type in BROADCASTING:
            padded = [([ONE] * rank + self.of(x))[-rank:] for x in op.inputs]
            return [functools.reduce(Size.broadcast, axis) for axis in zip(*padded, strict=True)]
        if op.type in _SHAPED_BY_INPUT:
            return self.entries(op.inputs[_SHAPED_BY_INPUT[op.type]])
        if op.type in PRODUCTS:
            *operands, result = labels_of(op)
            sizes: dict[Any, Size] = {}
            for labels, operand in zip(operands, op.inputs, strict=True):
                for label, size in zip(labels, self.of(operand), strict=True):
                    sizes[label] = sizes.get(label, ONE).broadcast(size)
            return [sizes[label] for label in result]
        if (axes := source_axes(op, self.constants)) is not None:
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
        if op.type == "Range" and [self.constants.number(x) for x in op.inputs[::2]] == [0, 1]:
            return self.entries(op.inputs[1])
        if op.type == "Slice" and (wanted := self.entries(op.inputs[2])):
            starts = self.constants.entries(op.inputs[1]) or [None] * rank
            cuts = zip(wanted, starts, self.of(op.inputs[0]), strict=True)
            wanted = [whole if (x, start) == (Size(-1), 0) else x for x, start, whole in cuts]
            # A size of -1 means the rest of the axis, and an unknown entry may be -1.
            return [x if x.factor >= 0 and x.is_from_shapes() else None for x in wanted]
        if op.type == "TopKV2":
            return [*self.of(op.inputs[0])[:-1], None]
        if op.type == "OneHot":
            given, axis = self.of(op.inputs[0]), op.get_attr("axis") % rank
            return [*given[:axis], None, *given[axis:]]
        if op.type in ("Mean", "Sum", "Max", "All", "Any") and (
            axes := self.constants.integers(op.inputs[1])
        ):
            given = self.of(op.inputs[0])
            kept = [None if {i, i - len(given)} & {*axes} else x for i, x in enumerate(given)]
            return kept if op.get_attr("keep_dims") else [x for x in kept if x]
        if op.type in ("ConcatV2", "Split", "SplitV"):
            given, place = op.inputs[op.type == "Split"], op.inputs[-(op.type != "Split")]
            axes = self.constants.integers(place)
            if axes:
                return [None if i == axes[0] % rank else x for i, x in enumerate(self.of(given))]
        if op.type == "Pack":
            given, axis = self.of(op.inputs[0]), op.get_attr("axis") % rank
            return [*given[:axis], None, *given[axis:]]
        if op.type == "Unpack":
            given, axis = self.of(op.inputs[0]), op.get_attr("axis") % (rank + 1)
            return given[:axis] + given[axis + 1 :]
        if op.type == "ResourceGather" or (
            op.type == "GatherV2" and self.constants.integers(op.inputs[2]) == [0]
        ):
            indices = self.of(op.inputs[1])
            return (
                None if op.get_attr("batch_dims") else [*indices, *[None] * (rank - len(indices))]
            )
        return None

    @remembered
    def entries(self, tensor: tf.Tensor) -> list[Size] | None:
        """The numbers in a scalar or a short vector, such as a shape, each as a `Size`."""
        op, count = tensor.op, tensor.shape.num_elements()
        if count is None or count > MOST_ENTRIES:
            return None
        if op.type == "Shape" and op.inputs[0].shape.rank is not None:
            return self.of(op.inputs[0])
        if op.type == "Size" and op.inputs[0].shape.rank is not None:
            return [product(self.of(op.inputs[0]))]
        if tensor.dtype.is_integer and (numbers := self.constants.integers(tensor)) is not None:
            return list(map(Size, numbers))
        return self._infer_entries(tensor) or [
            Size.of("entry", tensor.ref(), i) for i in range(count)
        ]

    def _infer_entries(self, tensor: tf.Tensor) -> list[Size] | None:
        op = tensor.op
        joins = op.type in ("Pack", "ConcatV2", "Mul", "FloorDiv")
        takes = (*COPIES, "Cast", "Reshape", "StridedSlice", "Unpack", "GatherV2", "Prod")
        if not (joins or op.type in takes) or op.inputs[0].shape.rank not in (0, 1):
            return None
        # A narrower type could wrap around.
        if op.inputs[0].dtype not in (tf.int32, tf.int64) or tensor.dtype.size < 4:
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
            return sliced(flat, slices_of(op, self.constants.entries))
        if op.type == "GatherV2":
            indices = self.constants.integers(op.inputs[1]) or []
            return [flat[i] for i in indices] if all(0 <= i < len(flat) for i in indices) else None
        if op.type == "Prod":
            return [product(flat)] if tensor.shape.num_elements() == 1 else None
        return [flat[tensor.value_index]] if op.type == "Unpack" else flat


def _completed(tensor: tf.Tensor, sizes: Sequence[Size | None]) -> list[Size]:
    """Prefers the tensor's static sizes to `sizes`, and makes a symbol where neither has one."""
    return [
        Size(static) if static is not None else size or Size.of("axis", tensor.ref(), axis)
        for axis, (static, size) in enumerate(zip(tensor.shape, sizes, strict=True))
    ]
