"""The values that are known while tracing. Each is computed in its own type, as the graph would."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused.fusion.analysis.memo import Memo, remembered
from tf_fused.fusion.analysis.operations import (
    ADDITIONS,
    COPIES,
    REARRANGEMENTS,
    sliced,
    slices_of,
)
from tf_fused.fusion.tracing.bodies import captured_by

# A larger constant counts as unknown, since reading it would slow the trace.
_MOST_ELEMENTS = 4096**2
# The longest vector that is followed entry by entry, as a shape is.
MOST_ENTRIES = 64

_OF_ANY_TYPE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ADDITIONS, np.add),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Cast": lambda x: x,
}
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "RealDiv": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
}
ARITHMETIC = _OF_ANY_TYPE | _OF_FLOATS


def result_of(op: tf.Operation, operands: Sequence[float | None]) -> float | None:
    """Applies an op of `ARITHMETIC` to numbers, in its own type. An integer stays a Python int.

    Returns None if an operand is unknown, or if the result is not certain.
    """
    given, dtype = op.inputs[0].dtype, op.outputs[0].dtype
    if None in operands or not _is_real(dtype) or (op.type in _OF_FLOATS and not given.is_floating):
        return None
    with np.errstate(all="ignore"):
        result = ARITHMETIC[op.type](*(np.array(x, given.as_numpy_dtype) for x in operands))
        # Devices differ in what they make of a float that the integer type cannot hold.
        if given.is_floating and dtype.is_integer and not dtype.min <= float(result) < dtype.max:
            return None
        return np.asarray(result).astype(dtype.as_numpy_dtype).item()


def _is_real(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.is_bool


class Constants(Memo):
    """Answers what a tensor's values are, as far as the graph alone shows. None means unknown."""

    def __init__(self) -> None:
        super().__init__()
        self._formulas: dict[Hashable, int] = {}

    @remembered
    def formula(self, tensor: tf.Tensor) -> int:
        """An id that two tensors share only if they are computed in the same way, and so equal."""
        op = tensor.op
        key: Hashable = id(tensor)
        if (values := self.array(tensor)) is not None:
            key = tensor.dtype, values.shape, hashlib.sha256(values.tobytes()).digest()
        elif op.inputs and not (op.op_def.is_stateful or op.type in _OPAQUE):
            attributes = sorted((k, x.SerializeToString()) for k, x in op.node_def.attr.items())
            key = op.type, tensor.value_index, *attributes, *map(self.formula, op.inputs)
        return self._formulas.setdefault(key, len(self._formulas))

    @remembered
    def array(self, tensor: tf.Tensor) -> np.ndarray | None:
        """The values of a constant, whether the graph holds it or captures it from outside."""
        count = tensor.shape.num_elements()
        if not _is_real(tensor.dtype) or count is None or count > _MOST_ELEMENTS:
            return None
        if not tf.is_symbolic_tensor(tensor) or tensor.op.type == "Const":
            return np.asarray(tf.get_static_value(tensor))
        outer = captured_by(tensor)
        return None if outer is None else self.array(outer)

    @remembered
    def number(self, tensor: tf.Tensor) -> float | None:
        """The one number that all elements of `tensor` have, or None."""
        op = tensor.op
        if not _is_real(tensor.dtype):
            return None
        if op.type in ("OnesLike", "ZerosLike"):
            return int(op.type == "OnesLike")
        if tensor.dtype.is_integer and tensor.shape.rank == 0 and (known := self.integers(tensor)):
            return known[0]
        if op.type in (*REARRANGEMENTS, "Fill", "StopGradient"):
            return self.number(op.inputs[op.type == "Fill"])
        if op.type in ARITHMETIC:
            # The smaller operand is asked first, as it is the cheaper one to rule out.
            ordered = sorted(op.inputs, key=lambda x: x.shape.num_elements() or math.inf)
            if any(self.number(x) is None for x in ordered):
                return None
            return result_of(op, list(map(self.number, op.inputs)))
        values = self.array(tensor)
        if values is None or not values.size or not (values == values.flat[0]).all():
            return None
        return values.flat[0].item()

    @remembered
    def is_binary(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` is known to hold only zeros and ones."""
        op = tensor.op
        if tensor.dtype == tf.bool or self.number(tensor) in (0, 1):
            return True
        if op.type in ("Minimum", "Maximum", "Mul", "SelectV2"):
            return all(map(self.is_binary, op.inputs))
        if op.type == "Sub":
            return self.number(op.inputs[0]) == 1 and self.is_binary(op.inputs[1])
        if op.type in (*REARRANGEMENTS, "Cast", "MatrixBandPart", "StopGradient"):
            return self.is_binary(op.inputs[0])
        values = self.array(tensor)
        return values is not None and bool(((values == 0) | (values == 1)).all())

    def integers(self, tensor: tf.Tensor) -> list[int] | None:
        """The entries of a short vector or a scalar, if all are known."""
        entries: Any = self.entries(tensor)
        return None if entries is None or None in entries else entries

    @remembered
    def entries(self, tensor: tf.Tensor) -> list[int | None] | None:
        """The entries of a short integer vector or a scalar, with None for each unknown one."""
        count = tensor.shape.num_elements()
        if not tensor.dtype.is_integer or (tensor.shape.rank or 0) > 1:
            return None
        if count is not None and count > MOST_ENTRIES:
            return None
        if (values := self.array(tensor)) is not None:
            return np.ravel(values).tolist()
        entries = self._computed_entries(tensor)
        return [None] * count if entries is None and count is not None else entries

    def _computed_entries(self, tensor: tf.Tensor) -> list[Any] | None:
        op = tensor.op
        if op.type in ("Shape", "Size", "Rank") and (shape := op.inputs[0].shape).rank is not None:
            return {"Shape": [*shape], "Size": [shape.num_elements()], "Rank": [shape.rank]}[
                op.type
            ]
        if op.type == "Cast" and not op.inputs[0].dtype.is_integer and tensor.shape.rank == 0:
            return [result_of(op, [self.number(op.inputs[0])])]
        if op.type not in (*_OF_ANY_TYPE, *_OF_VECTORS):
            return None
        parts: list[Any] = list(map(self.entries, op.inputs))
        if None in parts:
            return None
        if op.type in _OF_ANY_TYPE:
            count = max(map(len, parts)) if all(parts) else 0
            columns = zip(*(x * count if len(x) == 1 else x for x in parts), strict=False)
            return [result_of(op, column) for column in columns]
        if op.type in ("Pack", "ConcatV2"):
            return [x for part in parts[: len(parts) - (op.type == "ConcatV2")] for x in part]
        if op.type == "StridedSlice":
            return sliced(parts[0], slices_of(op, self.entries))
        if op.type == "Unpack":
            return [parts[0][tensor.value_index]]
        if op.type == "Range":
            bounds = [part[0] for part in parts]
            is_short = None not in bounds and bounds[2] and len(range(*bounds)) <= MOST_ENTRIES
            return list(range(*bounds)) if is_short else None
        return parts[0]


# Ops whose inputs do not decide their results: they close a loop, or may be fed another value.
_OPAQUE = ("Merge", "RefMerge", "PlaceholderWithDefault")
# Ops through which the entries of a short vector are followed.
_OF_VECTORS = (*COPIES, "ConcatV2", "Pack", "Range", "Reshape", "StridedSlice", "Unpack")
