"""A private option of attention that hides keys with finite numbers, as stock programs do."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Hiding:
    """Says how attention treats the keys that a mask, causality, a window or segment ids hide.

    The public op removes those keys. A stock program gives them a very negative logit, such as
    -1e9, which is not always the same. `fuse` passes this to get that program's results.

    Attributes:
      ceiling: An upper bound, which the caller promises, on the logits of hidden and faint keys.
        A query whose other logits lie far enough above it skips those keys, since their weights
        are exactly 0. It is a scalar of the accumulation type with no gradient; NaN is no bound.
      biases: The terms of a hidden key's logit, which are added from left to right. If there are
        none, hidden keys are removed. They are shaped and typed like ordinary biases, and count
        toward the limit on the number of those.
      adds: Whether a hidden key's usual logit is added to those terms.
      zeroes: Whether hidden keys' weights become 0 after the softmax, as in Keras's `Softmax`.
      faint: Bool, shaped like a mask. True for keys that are visible, but whose logits are at most
        the ceiling. It only saves work, and changes no result for finite inputs.
      query_mask: Bool `[..., Lq]`, which broadcasts along the leading dimensions. Where it is
        False a query has no key at all, not even a hidden one, and so gives zeros at no cost.
    """

    ceiling: tf.Tensor
    biases: Sequence[tf.Tensor] = ()
    adds: bool = False
    zeroes: bool = False
    faint: tf.Tensor | None = None
    query_mask: tf.Tensor | None = None
