"""Takes a mask apart, and finds the parts that only compare positions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_fused.fusion import _ops
from tf_fused.fusion._axes import Atoms, Axis, View
from tf_fused.fusion._ops import integers_of, uniform_value
from tf_fused.fusion._sizes import Size
from tf_fused.fusion._steps import HIDING


@dataclasses.dataclass(frozen=True)
class Test:
    """`view > threshold`, where False counts as 0, or with `negated` the opposite."""

    view: View
    negated: bool = False
    threshold: float = 0.5

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype != tf.bool:
            limit = self.threshold if tensor.dtype.is_floating else math.floor(self.threshold)
            tensor = tensor > tf.constant(limit, tensor.dtype)
        return tf.logical_not(tensor) if self.negated else tensor


@dataclasses.dataclass(frozen=True)
class Band:
    """Query i sees the keys from i + least to i + most."""

    least: float = -math.inf
    most: float = math.inf

    def __and__(self, other: Band) -> Band:
        return Band(max(self.least, other.least), min(self.most, other.most))


def is_binary(tensor: tf.Tensor) -> bool:
    op = tensor.op
    if tensor.dtype == tf.bool or uniform_value(tensor) in (0, 1):
        return True
    if op.type in ("Minimum", "Mul", "SelectV2"):
        return all(map(is_binary, op.inputs))
    if op.type == "Sub":
        return uniform_value(op.inputs[0]) == 1 and is_binary(op.inputs[1])
    passes = (*_ops.COPIES, "Cast", "Reshape", "ExpandDims", "StridedSlice", "BroadcastTo", "Tile")
    if op.type in (*passes, "MatrixBandPart"):
        return is_binary(op.inputs[0])
    values = _ops.constant_of(tensor)
    return values is not None and bool(np.isin(values, (0, 1)).all())


def hiding_number(tensor: tf.Tensor, depth: int = 8) -> float | None:
    """The magnitude of the large constant in an additive mask."""
    op = tensor.op
    if (number := uniform_value(tensor)) is not None:
        return abs(number) if abs(number) >= -0.99 * HIDING else None
    if op.type == "Const":
        least = float(np.min(tf.get_static_value(tensor), initial=0))
        return -least if least <= 0.99 * HIDING else None
    passes = (*_ops.COPIES, *_ops.ADDITIONS, *_ops.SELECTIONS, "Mul", "Cast", "Neg", "Minimum")
    if depth and (op.type in (*passes, "Reshape", "BroadcastTo") or _ops.source_axes(op)):
        sources = (x for x in op.inputs if x.dtype.is_floating)
        return max(filter(None, (hiding_number(x, depth - 1) for x in sources)), default=None)
    return None


class Masks:
    """For one site, whose queries and keys lie along these axes and have these lengths."""

    def __init__(self, atoms: Atoms, lengths: dict[Axis, Size], queries: Axis, keys: Axis) -> None:
        self._atoms, self._lengths, self._queries, self._keys = atoms, lengths, queries, keys

    def parts(self, test: Test) -> Iterator[Test | Band]:
        """All of these hold where `test` does."""
        view = self._atoms.source(test.view, trained=False)
        test, op = dataclasses.replace(test, view=view), view.tensor.op
        number = uniform_value(view.tensor)
        if number is not None and (number > test.threshold) != test.negated:
            return
        if 0 <= test.threshold < 1 and (band := self._band(view, test.negated)):
            yield band
        elif simpler := self._simpler(test):
            for part in simpler:
                yield from self.parts(part)
        elif (
            op.type == "MatrixBandPart"
            and not test.negated
            and test.threshold >= 0
            and (band := self._oriented(view, self._diagonals(op)))
        ):
            yield band
            yield from self.parts(dataclasses.replace(test, view=self._input(view, 0)))
        else:
            yield test

    def of_a_bias(self, view: View, coefficient: float) -> Test | None:
        """Where a bias is 0, if elsewhere it is one number that hides a key."""
        view = self._atoms.source(view)
        op = view.tensor.op
        if self._atoms.is_exposed(view.tensor):
            return None
        numbers = list(map(uniform_value, op.inputs))
        if op.type == "Cast" and op.inputs[0].dtype.is_floating:
            return self.of_a_bias(self._input(view, 0), coefficient)
        if op.type == "SelectV2" and 0 in numbers[1:] and None not in numbers[1:]:
            hides = sum(filter(None, numbers[1:])) * coefficient <= 0.99 * HIDING
            return Test(self._input(view, 0), numbers[1] != 0) if hides else None
        for i in range(2) if op.type == "Mul" else ():
            if (numbers[i] or 0) * coefficient <= 0.99 * HIDING and is_binary(op.inputs[1 - i]):
                return Test(self._input(view, 1 - i), negated=True)
        return None

    def _input(self, view: View, index: int) -> View:
        return self._atoms.broadcast(list(view.axes), view.tensor.op.inputs[index])

    def _simpler(self, test: Test) -> list[Test]:
        op = test.view.tensor.op

        def on(index: int, flip: bool = False, threshold: float = 0.5) -> Test:
            return Test(self._input(test.view, index), test.negated != flip, threshold)

        if any(x.shape.rank is None for x in op.inputs) or not 0 <= test.threshold < 1:
            return []
        if op.type == "LogicalNot":
            return [on(0, flip=True)]
        if op.type == "Greater" and (limit := uniform_value(op.inputs[1])) is not None:
            return [on(0, threshold=limit)] if math.isfinite(limit) else []
        if op.type == "Cast" and is_binary(op.inputs[0]):
            return [on(0)]
        if op.type == "Cast" and (op.inputs[0].dtype, op.outputs[0].dtype) in _EXACT_CASTS:
            return [on(0, threshold=test.threshold)]
        if op.type == "Sub" and is_binary(op.outputs[0]):
            return [on(1, flip=True)]
        if op.type in ("Equal", "NotEqual") and is_binary(op.inputs[0]):
            number = uniform_value(op.inputs[1])
            return [on(0, (number == 0) == (op.type == "Equal"))] if number in (0, 1) else []
        if test.negated:
            return [on(0), on(1)] if op.type == "LogicalOr" else []
        if op.type in ("LogicalAnd", "Minimum") or (op.type == "Mul" and is_binary(op.outputs[0])):
            return [on(i, threshold=test.threshold) for i in range(2)]
        if op.type == "SelectV2" and uniform_value(op.inputs[2]) == 0:
            return [on(0), on(1, threshold=test.threshold)]
        return []

    def _spans(self, view: View, axis: int) -> Axis | None:
        """The queries or the keys, if that axis is known to run over all of them."""
        atoms = self._atoms.leaves(view.axes[axis])
        size = self._atoms.sizes.of(view.tensor)[axis]
        return atoms if atoms in self._lengths and size.includes(self._lengths[atoms]) else None

    def _oriented(self, view: View, band: Band | None) -> Band | None:
        """`band` is about the last two axes of `view`."""
        if band is None or len(view.axes) < 2:
            return None
        axes = self._spans(view, -2), self._spans(view, -1)
        if axes == (self._keys, self._queries):
            return Band(-band.most, -band.least)
        return band if axes == (self._queries, self._keys) else None

    def _band(self, view: View, negated: bool) -> Band | None:
        op = view.tensor.op
        if op.type not in _COMPARISONS:
            return self._oriented(view, self._matrix_band(view.tensor, negated))
        # As `smaller + gap <= larger`.
        smaller, gap = _COMPARISONS[op.type]
        if negated:
            smaller, gap = 1 - smaller, 1 - gap
        low = self._atoms.source(self._input(view, smaller), trained=False)
        takes_magnitude = low.tensor.op.type == "Abs"
        left = self._affine(self._input(low, 0) if takes_magnitude else low)
        right = self._affine(self._input(view, 1 - smaller))
        if left is None or right is None:
            return None
        band = Band()
        for sign in (1, -1) if takes_magnitude else (1,):
            per_query, per_key, constant = sign * left - right
            if abs(per_key) != 1 or per_query != -per_key:
                return None
            limit = -constant - gap
            band &= Band(most=limit) if per_key > 0 else Band(least=-limit)
        return band

    def _matrix_band(self, tensor: tf.Tensor, negated: bool) -> Band | None:
        """If the last two axes hold ones between two diagonals, and zeros elsewhere."""
        op = tensor.op
        if (values := _ops.constant_of(tensor)) is not None:
            return _constant_band(values, negated)
        if op.type == "MatrixBandPart" and not negated and uniform_value(op.inputs[0]) == 1:
            return self._diagonals(op)
        if start := _corner_of(op):
            band, shift = self._matrix_band(op.inputs[0], negated), start[0] - start[1]
            return band and Band(band.least + shift, band.most + shift)
        return None

    def _diagonals(self, band_part: tf.Operation) -> Band | None:
        sizes = self._atoms.sizes
        counts = []
        for count, size in zip(
            band_part.inputs[1:], sizes.of(band_part.inputs[0])[-2:], strict=True
        ):
            while count.op.type == "Cast" and count.op.inputs[0].dtype == tf.int32:
                count = count.op.inputs[0]
            # The op refuses more diagonals than there are, so callers clip.
            for i in range(2) if count.op.type == "Minimum" else ():
                if sizes.entries(count.op.inputs[i]) == [size]:
                    count = count.op.inputs[1 - i]
                    break
            if (number := uniform_value(count)) is None:
                return None
            counts.append(math.inf if number < 0 else number)
        return Band(-counts[0], counts[1])

    def _affine(self, view: View) -> np.ndarray | None:
        """`(a, b, c)` if the tensor is the integer `a * query + b * key + c`."""
        view = self._atoms.source(view, trained=False)
        op = view.tensor.op
        if not view.tensor.dtype.is_integer and view.tensor.dtype not in (tf.float32, tf.float64):
            return None
        if (number := uniform_value(view.tensor)) is not None:
            return np.array([0, 0, number]) if number.is_integer() else None
        if op.type == "Cast" and view.tensor.dtype.size >= 4:
            return self._affine(self._input(view, 0))
        if op.type in (*_ops.ADDITIONS, "Sub") and view.tensor.dtype.size >= 4:
            a, b = (self._affine(self._input(view, i)) for i in range(2))
            if a is None or b is None or view.tensor.dtype.is_unsigned:
                return None
            return a - b if op.type == "Sub" else a + b
        start = axis = None
        if op.type == "Range" and uniform_value(op.inputs[2]) == 1:
            start, axis = uniform_value(op.inputs[0]), [0]
        elif op.type == "Cumsum" and uniform_value(op.inputs[0]) == 1:
            start = None if op.get_attr("reverse") else float(not op.get_attr("exclusive"))
            axis = integers_of(op.inputs[1])
        along = self._spans(view, axis[0]) if axis else None
        if start is None or not start.is_integer() or not along or view.tensor.dtype.size < 4:
            return None
        return np.array([along == self._queries, along == self._keys, start], float)


def _corner_of(op: tf.Operation) -> list[int] | None:
    """Where a slice starts in the last two axes."""
    if op.type == "Slice":
        start = integers_of(op.inputs[1])
        return start[-2:] if start and len(start) >= 2 else None
    if op.type != "StridedSlice" or op.inputs[0].shape.rank is None:
        return None
    cuts = [cut for axis, cut in (_ops.slices_of(op) or [])[-2:] if axis != _ops.NEW_AXIS]
    start = [x.start or 0 for x in cuts if isinstance(x, slice) and x.step == 1]
    return start if len(start) == 2 and all(x >= 0 for x in start) else None


def _constant_band(values: np.ndarray, negated: bool) -> Band | None:
    shape = values.shape
    if math.prod(shape[:-2]) != 1 or len(shape) < 2 or not np.isin(values, (0, 1)).all():
        return None
    seen = np.reshape(values, shape[-2:]).astype(bool) != negated
    distance = np.arange(shape[-1]) - np.arange(shape[-2])[:, None]
    if not seen.any():
        return None
    least, most = int(distance[seen].min()), int(distance[seen].max())
    if not np.array_equal(seen, (least <= distance) & (distance <= most)):
        return None
    # A side that reaches the corner hides nothing.
    return Band(-math.inf if seen[-1, 0] else least, math.inf if seen[0, -1] else most)


# Which input is the smaller, and by how much at least.
_COMPARISONS = {"LessEqual": (0, 0), "Less": (0, 1), "GreaterEqual": (1, 0), "Greater": (1, 1)}
_EXACT_CASTS = [(x, tf.float32) for x in (tf.int32, tf.int64)] + [(tf.int32, tf.int64)]
