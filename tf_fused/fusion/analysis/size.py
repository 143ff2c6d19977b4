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

    def sources(self) -> Iterator[tuple[str, tf.Tensor]]:
        """The tensors that it is read from, each after the word "axis" or "entry"."""
        for (kind, *parts), _ in self.powers:
            if kind in ("axis", "entry"):
                yield kind, parts[0].deref()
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
        # A range with a negative limit is empty.
        return tf.maximum(tf.cast(tf.reshape(parts[0].deref(), [-1])[parts[1]], tf.int32), 0)
    if kind == "quotient":
        return parts[0].value() // tf.maximum(parts[1].value(), 1)
    # Not tf.broadcast_dynamic_shape, which under XLA gives a bounded size's bound.
    sizes = [size.value() for size in parts[0]]
    return functools.reduce(tf.maximum, sizes) * functools.reduce(tf.minimum, sizes, 1)
