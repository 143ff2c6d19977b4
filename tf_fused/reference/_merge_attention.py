"""Joins the results of attention over separate sets of keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import Size, failing_like_a_kernel, sizes_of, widened, with_sizes


@unconverted
def merge_attention(
    outputs: Sequence[TensorLike], logsumexps: Sequence[TensorLike], name: str | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Joins the attention of the same queries over disjoint sets of keys.

    Give `sinks` to one part only, and `query_offset - s` to a part whose keys start at `s`. Where
    a part's log-sum-exp is -inf, it adds nothing and gets no gradient. This is a few elementwise
    stock ops on every backend.

    Args:
      outputs: Each part's output, `[..., Lq, H, Dv]`.
      logsumexps: Each part's log-sum-exp, `[..., Lq, H]`.
      name: A name for the op.

    Returns:
      The output and the log-sum-exp of one call over all the keys, except for what dropout drops.

    With equal logits, the result is the mean of all three values:

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> query, values = tf.zeros([1, 1, 1]), tf.reshape([2.0, 4.0, 9.0], [3, 1, 1])
    >>> parts = [
    ...     tf_fused.attention(query, part, part, return_logsumexp=True)
    ...     for part in (values[:2], values[2:])
    ... ]
    >>> output, logsumexp = tf_fused.merge_attention(*zip(*parts))
    >>> output.numpy().round(3)
    array([[[5.]]], dtype=float32)
    """
    with tf.name_scope(name or "merge_attention"):
        outputs, logsumexps = _to_parts(outputs, logsumexps)
        zero = tf.zeros([], logsumexps[0].dtype)
        largest = tf.stop_gradient(functools.reduce(tf.maximum, logsumexps))
        weights, values = [], []
        for output, logsumexp in zip(outputs, logsumexps, strict=True):
            absent = tf.equal(logsumexp, -math.inf)
            # The exponent is masked as well as the weight: a zero gradient would not cancel the NaN
            # of inf - inf.
            exponent = tf.where(absent, zero, logsumexp - largest)
            weights.append(tf.where(absent, zero, tf.exp(exponent)))
            values.append(tf.where(absent[..., None], zero, widened(output)))
        total = tf.add_n(weights)
        total = tf.where(tf.equal(total, zero), zero + 1, total)
        merged = tf.add_n(
            [(w / total)[..., None] * x for w, x in zip(weights, values, strict=True)]
        )
        return tf.cast(merged, outputs[0].dtype), largest + tf.math.log(total)


def _to_parts(
    outputs: Sequence[TensorLike], logsumexps: Sequence[TensorLike]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    outputs = convert.to_sequence("outputs", outputs, "a list of tensors")
    logsumexps = convert.to_sequence("logsumexps", logsumexps, "a list of tensors")
    if not outputs or len(outputs) != len(logsumexps):
        raise ValueError(
            f"outputs has {len(outputs)} entries and logsumexps has {len(logsumexps)}, but they "
            "must have the same number, and at least one"
        )
    outputs = convert.to_floats({f"outputs[{i}]": x for i, x in enumerate(outputs)})
    with failing_like_a_kernel():
        if outputs[0].shape.rank < 3:
            raise ValueError(
                f"outputs[0] has shape {outputs[0].shape}, but must be [..., Lq, H, Dv]"
            )
    sizes, dtype = sizes_of(outputs[0]), convert.accumulator_of(outputs[0].dtype)
    for i, (output, logsumexp) in enumerate(zip(outputs, logsumexps, strict=True)):
        name = f"logsumexps[{i}]"
        outputs[i] = _shaped(f"outputs[{i}]", output, sizes)
        logsumexps[i] = _shaped(
            name, convert.to_typed(name, logsumexp, (dtype,), dtype), sizes[:-1]
        )
    return outputs, logsumexps


def _shaped(name: str, tensor: tf.Tensor, sizes: list[Size]) -> tf.Tensor:
    known = tf.TensorShape([size if isinstance(size, int) else None for size in sizes])
    with failing_like_a_kernel():
        if not tensor.shape.is_compatible_with(known):
            raise ValueError(f"{name} has shape {tensor.shape}, but must have shape {known}")
    return with_sizes(name, tensor, sizes)
