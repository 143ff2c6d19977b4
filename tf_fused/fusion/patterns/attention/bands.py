"""Finds the parts of a mask that only compare positions, such as a causal mask or a window.

Such a part is a *band* of diagonals, which the op takes as numbers and not as a tensor.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.operations import ADDITIONS, NEW_AXIS, slices_of
from tf_fused.fusion.analysis.size import Size
from tf_fused.fusion.patterns.attention.masks import Masks, Test

# Further than any two positions lie apart.
_FAR = 2**40
# How many ops deep a formula of positions may be.
_MOST_DEPTH = 8
# For each comparison of integers: which input is the smaller, and the least difference.
_COMPARISONS = {"LessEqual": (0, 0), "Less": (0, 1), "GreaterEqual": (1, 0), "Greater": (1, 1)}
# Each float type holds every integer up to this magnitude exactly.
_EXACT = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24, tf.float64: 2**53}


@dataclasses.dataclass(frozen=True)
class Band:
    """Query i sees the keys from i + least to i + most. A bound is an int, or infinite."""

    least: float = -math.inf
    most: float = math.inf

    def __and__(self, other: Band) -> Band:
        return Band(max(self.least, other.least), min(self.most, other.most))


@dataclasses.dataclass(frozen=True)
class _Affine:
    """The integer `per_query * i + per_key * j + constant`."""

    per_query: int = 0
    per_key: int = 0
    constant: int = 0

    def plus(self, other: _Affine, sign: int = 1) -> _Affine:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return _Affine(*(a + sign * b for a, b in pairs))

    def negated(self) -> _Affine:
        return _Affine().plus(self, -1)


class Bands:
    """Finds the bands in the masks of one site.

    `lengths` has the sizes of the logits' `queries` and `keys`, after all broadcasting.
    """

    def __init__(
        self, atoms: Atoms, masks: Masks, queries: Axis, keys: Axis, lengths: Mapping[Axis, Size]
    ) -> None:
        self._atoms, self._masks, self._constants = atoms, masks, atoms.sizes.constants
        self._queries, self._keys, self._lengths = queries, keys, lengths

    def split(self, tests: Sequence[Test]) -> tuple[Band, list[Test]]:
        """Splits `tests` into a band and remaining tests, which together keep the same keys."""
        band, others = Band(), []
        pending = self._masks.parts(tests)
        for test in pending:
            own, within = self._band(test), []
            if own is None and (own := self._band_around(test)):
                within = [dataclasses.replace(test, view=self._atoms.input_of(test.view, 0))]
            joined = own and _within_reach(band & own)
            if joined:
                band = joined
                pending += self._masks.parts(within)
            else:
                others.append(test)
        return band, others

    def _spans(self, view: View, axis: int) -> Axis | None:
        """The atoms of the queries or keys, if `axis` of `view` spans all of them. Else None."""
        atoms = self._atoms.leaves(view.axes[axis])
        size = self._atoms.sizes.of(view.tensor)[axis]
        return (
            atoms
            if atoms and atoms in self._lengths and size.includes(self._lengths[atoms])
            else None
        )

    def _oriented(self, view: View, band: Band | None) -> Band | None:
        """Restates a band over the last two axes of `view` as one over queries and keys."""
        if band is None or len(view.axes) < 2:
            return None
        axes = self._spans(view, -2), self._spans(view, -1)
        if axes == (self._keys, self._queries):
            return Band(-band.most, -band.least)
        return band if axes == (self._queries, self._keys) else None

    def _band_around(self, test: Test) -> Band | None:
        """The band that a `band_part` cuts out of another mask."""
        op = test.view.tensor.op
        fits = op.type == "MatrixBandPart" and not test.negated and test.threshold >= 0
        return self._oriented(test.view, self._diagonals(op)) if fits else None

    def _band(self, test: Test) -> Band | None:
        """The band in which `test` holds, or None if it is not shown to be one."""
        view, op = test.view, test.view.tensor.op
        if op.type in _COMPARISONS and test.tells_one_from_zero:
            smaller, gap = _COMPARISONS[op.type]
            if test.negated:
                smaller, gap = 1 - smaller, 1 - gap
            low, high = (self._atoms.input_of(view, i) for i in (smaller, 1 - smaller))
            return _band_below(self._candidates(low), self._affine(high), gap)
        if test.tells_one_from_zero and (band := self._matrix_band(view.tensor, test.negated)):
            return self._oriented(view, band)
        limit = _Affine(constant=math.floor(test.threshold))
        if test.negated:
            return _band_below(self._candidates(view), limit, 0)
        return _band_below([limit], self._affine(view), 1)

    def _candidates(self, view: View) -> list[_Affine | None]:
        """Formulas whose maximum is the tensor: `x` and `-x` for `abs(x)`, or else its own."""
        view = self._atoms.source(view, trained=False)
        if view.tensor.op.type != "Abs":
            return [self._affine(view)]
        inner = self._affine(self._atoms.input_of(view, 0))
        return [inner, inner and self._if_exact(inner.negated(), view.tensor.dtype)]

    def _matrix_band(self, tensor: tf.Tensor, negated: bool) -> Band | None:
        """The band of a tensor whose matrices hold ones between two diagonals, and else zeros."""
        shift = 0
        while start := self._corner_of(tensor.op):
            tensor, shift = tensor.op.inputs[0], shift + start[0] - start[1]
        op, band = tensor.op, None
        if (values := self._constants.array(tensor)) is not None:
            band = _constant_band(values, negated) if self._constants.is_binary(tensor) else None
        elif op.type == "MatrixBandPart" and not negated:
            band = self._diagonals(op) if self._constants.number(op.inputs[0]) == 1 else None
        return band and Band(band.least + shift, band.most + shift)

    def _corner_of(self, op: tf.Operation) -> Sequence[int] | None:
        """The row and the column at which `op` starts, if it is a slice and they are known."""
        start: list[int | None] = []
        if op.type == "Slice":
            start = (self._constants.entries(op.inputs[1]) or [])[-2:]
        elif op.type == "StridedSlice":
            cuts = (slices_of(op, self._constants.entries) or [])[-2:]
            kept = [x for axis, x in cuts if axis != NEW_AXIS and isinstance(x, slice)]
            start = [x.start or 0 for x in kept if x.step == 1]
        known = [x for x in start if x is not None and x >= 0]
        return known if len(known) == 2 else None

    def _diagonals(self, band_part: tf.Operation) -> Band | None:
        """The band that a `MatrixBandPart` keeps, or None if its bounds are unknown."""
        sizes, counts = self._atoms.sizes, []
        if band_part.inputs[0].shape.rank is None:
            return None
        lengths = sizes.of(band_part.inputs[0])[-2:]
        for count, size in zip(band_part.inputs[1:], lengths, strict=True):
            while count.op.type == "Cast" and count.op.inputs[0].dtype == tf.int32:
                count = count.op.inputs[0]
            # `band_part` refuses more diagonals than the matrix has, so programs clip the count to
            # the size. That changes no band.
            for i in range(2) if count.op.type == "Minimum" else ():
                if sizes.entries(count.op.inputs[i]) == [size]:
                    count = count.op.inputs[1 - i]
                    break
            if (number := self._constants.number(count)) is None:
                return None
            counts.append(math.inf if number < 0 else number)
        return Band(-counts[0], counts[1])

    def _affine(self, view: View, depth: int = _MOST_DEPTH) -> _Affine | None:
        """The tensor as a formula of positions, if no op on the way can round or wrap around."""
        view = self._atoms.source(view, trained=False)
        op, dtype = view.tensor.op, view.tensor.dtype
        if not (dtype.is_integer or dtype in _EXACT) or not depth:
            return None
        if (number := self._constants.number(view.tensor)) is not None:
            return _Affine(constant=int(number)) if number % 1 == 0 else None
        if op.type not in ("Cast", "Neg", "Sub", *ADDITIONS):
            return self._if_exact(self._positions(view), dtype)
        parts = []
        for i, given in enumerate(op.inputs):
            part = given.shape.rank is not None and self._affine(
                self._atoms.input_of(view, i), depth - 1
            )
            if not part:
                return None
            parts.append(part)
        if len(parts) == 2:
            return self._if_exact(parts[0].plus(parts[1], -1 if op.type == "Sub" else 1), dtype)
        return self._if_exact(parts[0].negated() if op.type == "Neg" else parts[0], dtype)

    def _positions(self, view: View) -> _Affine | None:
        """The formula of a `Range`, or a `Cumsum` of ones, that counts the queries or the keys."""
        op, number = view.tensor.op, self._constants.number
        start = axis = None
        if op.type == "Range" and number(op.inputs[2]) == 1:
            start, axis = number(op.inputs[0]), [0]
        elif op.type == "Cumsum" and number(op.inputs[0]) == 1 and not op.get_attr("reverse"):
            start, axis = int(not op.get_attr("exclusive")), self._constants.integers(op.inputs[1])
        along = self._spans(view, axis[0]) if axis else None
        if start is None or start % 1 or not along:
            return None
        return _Affine(int(along == self._queries), int(along == self._keys), int(start))

    def _if_exact(self, formula: _Affine | None, dtype: tf.DType) -> _Affine | None:
        """Returns `formula` if `dtype` holds its value at every position exactly, and else None."""
        if formula is None:
            return None
        low, high = (-_EXACT[dtype], _EXACT[dtype]) if dtype in _EXACT else (dtype.min, dtype.max)
        # An unknown length is taken to be at most this. Beyond 2^23 positions float32 would round,
        # and the band is then nearer to what the program means.
        assumed = 2**23 if dtype.is_floating else 2**30
        lengths = (self._lengths[x] for x in (self._queries, self._keys))
        corners = itertools.product(*((0, assumed if x.powers else x.factor - 1) for x in lengths))
        extremes = (
            formula.per_query * i + formula.per_key * j + formula.constant for i, j in corners
        )
        return formula if all(low <= x <= high for x in extremes) else None


def _band_below(lows: Sequence[_Affine | None], high: _Affine | None, gap: int) -> Band | None:
    """The band in which `low + gap <= high` for each of `lows`, or None if that is no band."""
    band = Band()
    for low in lows:
        if low is None or high is None:
            return None
        excess = low.plus(high, -1)
        if abs(excess.per_key) != 1 or excess.per_query != -excess.per_key:
            return None
        limit = -excess.constant - gap
        band &= Band(most=limit) if excess.per_key > 0 else Band(least=-limit)
    return band


def _within_reach(band: Band) -> Band | None:
    """Makes a bound that no position reaches infinite.

    Returns None for an empty band, which the op's arguments cannot express.
    """
    if band.least > band.most or band.least > _FAR or band.most < -_FAR:
        return None
    return Band(
        -math.inf if band.least < -_FAR else band.least, math.inf if band.most > _FAR else band.most
    )


def _constant_band(values: np.ndarray, negated: bool) -> Band | None:
    """The band in which a constant matrix is not 0 (or is 0, if `negated`), or None."""
    if values.ndim < 2 or math.prod(values.shape[:-2]) != 1:
        return None
    seen = np.reshape(values != 0, values.shape[-2:]) != negated
    rows, columns = seen.shape
    (used,) = np.nonzero(seen.any(1))
    if not used.size:
        return None
    least = int((seen.argmax(1)[used] - used).min())
    most = int((columns - 1 - seen[:, ::-1].argmax(1)[used] - used).max())
    inside = np.tri(rows, columns, most, bool) & ~np.tri(rows, columns, least - 1, bool)
    if not np.array_equal(seen, inside):
        return None
    # A bound that reaches the matrix's corner hides nothing.
    return Band(-math.inf if seen[-1, 0] else least, math.inf if seen[0, -1] else most)
