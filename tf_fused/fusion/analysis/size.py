"""Sizes as products of symbols, so that two which are unknown can still be seen to be equal."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Size:
    """The size of an axis: a known `factor` times unknown symbols. Without `powers` it is known."""

    factor: int = 1
    # Pairs of a symbol and its power. A symbol is ("axis", tensor.ref(), i) for the size of a
    # tensor's axis, ("entry", tensor.ref(), i) for a number in an integer tensor, ("broadcast",
    # sizes) or ("quotient", size, size).
    powers: frozenset[tuple[Any, int]] = frozenset()

    @staticmethod
    def of(*symbol: Any) -> Size:
        """The size that is this one symbol."""
        return Size(1, frozenset([(symbol, 1)]))

    def __mul__(self, other: Size) -> Size:
        powers = self._counts() + other._counts()
        return Size(self.factor * other.factor, frozenset(powers.items()))

    def over(self, other: Size) -> Size | None:
        """This size divided by `other`, or None unless that is known to be exact."""
        if not other.factor or self.factor % other.factor or other._counts() - self._counts():
            return None
        powers = self._counts() - other._counts()
        return Size(self.factor // other.factor, frozenset(powers.items()))

    def quotient(self, other: Size) -> Size:
        """This size divided by `other`, as a new symbol if the two do not cancel."""
        return self.over(other) or Size.of("quotient", self, other)

    def broadcast(self, other: Size) -> Size:
        """The size of an axis after this size has been broadcast with `other`."""
        if other in (self, ONE) or (not self.powers and self != ONE):
            return self
        if self == ONE or not other.powers:
            return other
        return Size.of("broadcast", self._alternatives() | other._alternatives())

    def includes(self, other: Size) -> bool:
        """Whether this size is `other`, or the result of broadcasting `other` with more sizes."""
        return other._alternatives() <= self._alternatives()

    def is_from_shapes(self) -> bool:
        """Whether none of this size's own symbols is an entry of a tensor."""
        return all(kind != "entry" for (kind, *_), _ in self.powers)

    def sources(self) -> Iterator[tuple[str, tf.Tensor]]:
        """The tensors that this size is read from, each paired with "axis" or "entry"."""
        for (kind, *parts), _ in self.powers:
            if kind in ("axis", "entry"):
                yield kind, parts[0].deref()
            else:
                for size in parts[0] if kind == "broadcast" else parts:
                    yield from size.sources()

    def value(self) -> Any:
        """This size as an int if it is known, or else as an int32 scalar, for which it adds ops."""
        result: Any = self.factor
        for symbol, power in self.powers:
            for _ in range(power):
                result = _value_of(*symbol) * result
        return result

    def _counts(self) -> collections.Counter[Any]:
        return collections.Counter(dict(self.powers))

    def _alternatives(self) -> frozenset[Size]:
        """The sizes that were broadcast together to give this one, or else this one alone."""
        for symbol, _ in self.powers:
            if symbol[0] == "broadcast" and self == Size.of(*symbol):
                return symbol[1]
        return frozenset([self])


ONE = Size()


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(Size.__mul__, sizes, ONE)


def values(sizes: Iterable[Size]) -> tf.Tensor:
    """The sizes as an int32 vector, such as `tf.reshape` takes."""
    return tf.convert_to_tensor([size.value() for size in sizes], tf.int32)


def _value_of(kind: str, *parts: Any) -> tf.Tensor:
    if kind == "axis":
        return tf.shape(parts[0].deref(), tf.int32)[parts[1]]
    if kind == "entry":
        # An entry may be the limit of a range, which is empty if that is negative.
        return tf.maximum(tf.cast(tf.reshape(parts[0].deref(), [-1])[parts[1]], tf.int32), 0)
    if kind == "quotient":
        return parts[0].value() // tf.maximum(parts[1].value(), 1)
    # This avoids `tf.broadcast_dynamic_shape`, which under XLA may give a size's upper bound.
    sizes = [size.value() for size in parts[0]]
    return functools.reduce(tf.maximum, sizes) * functools.reduce(tf.minimum, sizes, 1)
