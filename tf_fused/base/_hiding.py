"""Hiding keys with finite numbers, as stock programs do. It is private to this package."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Hiding:
    """What becomes of the keys that a mask, causality, the window or the segment ids hide.

    Attributes:
      ceiling: A scalar of the accumulation type, which takes no gradient. The caller promises that
        no hidden or faint key's logit is larger; NaN promises nothing. A row whose other logits
        lie far enough above it skips those keys, whose weights are then exactly 0.
      biases: If there are none, hidden keys are removed. Otherwise they stay in the softmax, and
        their logit is the sum of these, from left to right. Each is like an ordinary bias, and the
        two lists share one limit on their length.
      adds: Whether a hidden key's usual logit is added to that sum.
      zeroes: Whether hidden keys' weights become 0 after the softmax, as in Keras's `Softmax`.
      faint: Bool, shaped like a mask. True for keys that are visible, but under the ceiling. Like
        the ceiling, it saves work and changes no result for finite inputs.
      query_mask: Bool `[..., Lq]`, which broadcasts along the leading dimensions. Where it is
        False a query has no key at all, not even a hidden one, and so gives zeros at no cost.
    """

    ceiling: tf.Tensor
    biases: Sequence[tf.Tensor] = ()
    adds: bool = False
    zeroes: bool = False
    faint: tf.Tensor | None = None
    query_mask: tf.Tensor | None = None
