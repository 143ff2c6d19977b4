"""Takes a mask apart into tests that must all hold."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence

import tensorflow as tf

from tf_fused.fusion.analysis.axes import Atoms, View
from tf_fused.fusion.analysis.constants import ARITHMETIC, result_of
from tf_fused.fusion.analysis.facts import Facts

# How many ops may stand between a mask and the numbers that it is turned into.
_MOST_STEPS = 16
# Casts that keep every integer on its side of any threshold in [0, 1).
_ORDERED_CASTS = {(x, tf.float32) for x in (tf.int32, tf.int64)} | {(tf.int32, tf.int64)}


@dataclasses.dataclass(frozen=True)
class Test:
    """The condition `view > threshold`, where False counts as 0, or the opposite if `negated`."""

    view: View
    negated: bool = False
    threshold: float = 0

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        """Computes the test on `tensor`, which is the view's tensor in any arrangement of axes."""
        if tensor.dtype != tf.bool:
            limit = self.threshold if tensor.dtype.is_floating else math.floor(self.threshold)
            tensor = tensor > tf.constant(limit, tensor.dtype)
        return tf.logical_not(tensor) if self.negated else tensor

    @property
    def tells_one_from_zero(self) -> bool:
        """Whether the threshold lies between 0 and 1, so that the test reads a mask as it is."""
        return 0 <= self.threshold < 1


@dataclasses.dataclass(frozen=True)
class TwoValued:
    """A tensor that holds one number where `test` holds, and another elsewhere."""

    test: Test
    passing: float
    failing: float

    def flipped(self) -> TwoValued:
        """The same tensor, described by the opposite test."""
        opposite = dataclasses.replace(self.test, negated=not self.test.negated)
        return TwoValued(opposite, self.failing, self.passing)


class Masks:
    """Simplifies and compares the masks of one site."""

    def __init__(self, atoms: Atoms, facts: Facts) -> None:
        self._atoms, self._constants, self._uses = atoms, facts.constants, facts.uses

    def parts(self, tests: Sequence[Test]) -> list[Test]:
        """Splits `tests` into the simplest tests that together keep the same keys, each once."""
        pending, seen, parts = list(reversed(tests)), set(), []
        while pending:
            test = pending.pop()
            test = dataclasses.replace(test, view=self._atoms.source(test.view, trained=False))
            if (key := self._key(test)) in seen:
                continue
            seen.add(key)
            number = self._constants.number(test.view.tensor)
            if number is not None and (number > test.threshold) != test.negated:
                continue
            if simpler := self._simpler(test):
                pending += reversed(simpler)
            else:
                parts.append(test)
        return parts

    def are_the_same(self, first: Sequence[Test], second: Sequence[Test]) -> bool:
        """Whether two groups of tests are shown to hide the same keys."""
        parts = self.parts(first), self.parts(second)
        return set(map(self._key, parts[0])) == set(map(self._key, parts[1]))

    def two_valued(self, view: View) -> TwoValued | None:
        """Reads a tensor such as `(1 - keep) * -1e9` as a mask and two numbers.

        Returns None for any other tensor, or if a gradient may pass through it.
        """
        if not self._uses.is_fixed(view.tensor):
            return None
        steps: list[tuple[tf.Operation, list[float | None]]] = []
        while len(steps) < _MOST_STEPS:
            view = self._atoms.source(view, trained=False)
            op = view.tensor.op
            if self._constants.is_binary(view.tensor):
                return _through(steps, TwoValued(Test(view), 1, 0))
            if op.type not in (*ARITHMETIC, "SelectV2") or not _has_known_ranks(op):
                return None
            numbers = list(map(self._constants.number, op.inputs))
            if op.type == "SelectV2":
                first, second = numbers[1:]
                if first is None or second is None:
                    return None
                return _through(
                    steps, TwoValued(Test(self._atoms.input_of(view, 0)), first, second)
                )
            if numbers.count(None) != 1:
                return None
            steps.append((op, numbers))
            view = self._atoms.input_of(view, numbers.index(None))
        return None

    def _key(self, test: Test) -> Hashable:
        """A value that two tests share only if they are the same test."""
        axes = tuple(map(self._atoms.leaves, test.view.axes))
        is_plain = test.tells_one_from_zero and self._constants.is_binary(test.view.tensor)
        formula = self._constants.formula(test.view.tensor)
        return formula, axes, test.negated, 0 if is_plain else test.threshold

    def _simpler(self, test: Test) -> list[Test]:
        """Tests on the inputs of the op of `test` that together equal it, or none if unknown."""
        tensor, number = test.view.tensor, self._constants.number
        op, is_binary = tensor.op, self._constants.is_binary

        def on(index: int, flip: bool = False, threshold: float = 0) -> Test:
            return Test(self._atoms.input_of(test.view, index), test.negated != flip, threshold)

        if not (_has_known_ranks(op) and test.tells_one_from_zero):
            return []
        if op.type == "LogicalNot":
            return [on(0, flip=True)]
        if op.type == "Greater" and (limit := number(op.inputs[1])) is not None:
            return [on(0, threshold=limit)] if math.isfinite(limit) else []
        if op.type == "Cast" and is_binary(op.inputs[0]):
            return [on(0)]
        if op.type == "Cast" and (op.inputs[0].dtype, tensor.dtype) in _ORDERED_CASTS:
            return [on(0, threshold=test.threshold)]
        if op.type == "Sub" and number(op.inputs[0]) == 1 and is_binary(op.inputs[1]):
            return [on(1, flip=True)]
        if op.type in ("Equal", "NotEqual") and is_binary(op.inputs[0]):
            other = number(op.inputs[1])
            return [on(0, (other == 0) == (op.type == "Equal"))] if other in (0, 1) else []
        if test.negated:
            is_either = op.type == "LogicalOr" or op.type == "Maximum"
            return [on(i, threshold=test.threshold) for i in range(2)] if is_either else []
        is_both = op.type == "Mul" and all(map(is_binary, op.inputs))
        if is_both or op.type in ("LogicalAnd", "Minimum"):
            return [on(i, threshold=test.threshold) for i in range(2)]
        if op.type == "SelectV2" and number(op.inputs[2]) == 0:
            return [on(0), on(1, threshold=test.threshold)]
        return []


def _has_known_ranks(op: tf.Operation) -> bool:
    return all(x.shape.rank is not None for x in op.inputs)


def _through(
    steps: Sequence[tuple[tf.Operation, list[float | None]]], start: TwoValued
) -> TwoValued | None:
    """Applies `steps`, from the last to the first, to the two numbers of `start`.

    A step is an op with its constant operands, among which None stands for the mask.
    """
    values: list[float | None] = [start.passing, start.failing]
    for op, numbers in reversed(steps):
        values = [result_of(op, [x if n is None else n for n in numbers]) for x in values]
    passing, failing = values
    if passing is None or failing is None:
        return None
    return TwoValued(start.test, float(passing), float(failing))
