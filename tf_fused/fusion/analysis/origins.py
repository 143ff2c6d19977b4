"""Tells the sizes that come from shapes alone from those that depend on values.

XLA knows only an upper bound for the latter, as for the result of `tf.boolean_mask`, and its
reshapes and broadcasts may use that bound in place of the true size.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_fused.fusion.analysis.constants import Constants
from tf_fused.fusion.analysis.memo import Memo, remembered
from tf_fused.fusion.analysis.moves import CUT_AXIS, source_axes
from tf_fused.fusion.analysis.size import Size
from tf_fused.fusion.analysis.sizes import Sizes
from tf_fused.fusion.tracing import bodies

# The beginnings of the names of ops whose data decide their results' sizes.
_SIZED_BY_DATA = (
    *("DynamicPartition", "ListDiff", "NonMaxSuppression", "Segment", "Unique", "Where"),
    "XlaSetDynamicDimensionSize",
)
# For ops that are told their results' sizes, the inputs that tell them.
_SIZING_INPUTS = {
    **dict.fromkeys(("Fill", "RandomStandardNormal", "RandomUniform"), (0,)),
    **dict.fromkeys(("StatelessRandomNormalV2", "StatelessRandomUniformV2"), (0,)),
    **dict.fromkeys(("BroadcastTo", "MirrorPad", "OneHot", "Pad", "PadV2", "Reshape"), (1,)),
    **dict.fromkeys(("SplitV", "Tile", "TopKV2"), (1,)),
    **dict.fromkeys(("LinSpace", "ScatterNd", "UnsortedSegmentSum"), (2,)),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "StridedSlice": (1, 2, 3),
}


class Origins(Memo):
    """Finds out whether a size is *given*: decided by constants and the arguments' shapes alone."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._sizes, self._constants = sizes, sizes.constants

    def are_from_shapes(self, sizes: Iterable[Size]) -> bool:
        """Whether all `sizes` follow from constants and the outermost function's input shapes."""
        return all(
            self._has_given_shape(tensor) if kind == "axis" else self._has_given_values(tensor)
            for size in sizes
            for kind, tensor in size.sources()
        )

    @remembered
    def _has_given_shape(self, tensor: tf.Tensor) -> bool:
        if not tf.is_symbolic_tensor(tensor) or tensor.shape.is_fully_defined():
            return True
        op = tensor.op
        if op.type == "Placeholder":
            outer = bodies.outer_tensor(tensor)
            return outer is None or self._has_given_shape(outer)
        # A Merge closes a TensorFlow 1 loop, around which this recursion would never end.
        kinds = (op.type, *bodies.called_op_types(op))
        if op.type in ("Merge", "RefMerge") or any(x.startswith(_SIZED_BY_DATA) for x in kinds):
            return False
        return all(map(self._has_given_shape, op.inputs)) and all(
            map(self._has_given_values, self._sizing_inputs(op))
        )

    @remembered
    def _has_given_values(self, tensor: tf.Tensor) -> bool:
        """Whether constants and given shapes decide the values of `tensor`."""
        if not tf.is_symbolic_tensor(tensor):
            return tensor.dtype != tf.resource
        op = tensor.op
        if op.type in ("Const", "Rank") or self._constants.integers(tensor) is not None:
            return True
        if op.type in ("Shape", "ShapeN", "Size"):
            return all(map(self._has_given_shape, op.inputs))
        if op.type == "Placeholder":
            outer = None if bodies.changes_in_a_loop(tensor) else bodies.outer_tensor(tensor)
            return outer is not None and self._has_given_values(outer)
        if op.op_def.is_stateful or op.type in ("Merge", "RefMerge"):
            return False
        return all(map(self._has_given_values, op.inputs))

    def _sizing_inputs(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """The inputs of `op` whose values decide the sizes of its results."""
        # An index that picks one entry, or the start of a slice of given size, changes no size.
        axes = source_axes(op, self._constants)
        if axes is not None and CUT_AXIS not in axes:
            return ()
        if op.type == "Slice" and -1 not in (self._constants.entries(op.inputs[2]) or [-1]):
            return op.inputs[2:]
        return [op.inputs[i] for i in _SIZING_INPUTS.get(op.type, ())]


def have_given_shapes(tensors: Iterable[tf.Tensor]) -> bool:
    """Whether no size of these tensors depends on values. It serves callers without `Facts`."""
    sizes = Sizes(Constants())
    origins = Origins(sizes)
    return all(x.shape.rank is not None and origins.are_from_shapes(sizes.of(x)) for x in tensors)
