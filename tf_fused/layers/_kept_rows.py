"""Picks the samples that `StochasticDepth` keeps, from its input and from its branch's keywords."""

from __future__ import annotations

import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.base._shapes import Size, sizes_of
from tf_fused.layers._masks import get_keras_mask, set_keras_mask
from tf_fused.ops.index_select_cat import index_select_cat


def take_rows(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Returns `x[index]`. Unlike `tf.gather`, it gives `x` a dense gradient."""
    if not x.dtype.is_floating:
        return tf.gather(x, index)
    return tf.reshape(index_select_cat([x], [index]), sizes_of(index) + sizes_of(x)[1:])


def kept_rows(name: str, value: object, batch: Size, kept: tf.Tensor | None) -> object:
    """Returns what the branch gets for `value`, which is the keyword `name` or is nested in it.

    A tensor with a row for each of `batch` samples keeps the rows `kept`, or all of them for None,
    and so does its Keras mask. A single row, a scalar and any other value stay as they are.
    """
    if not tf.is_tensor(value):
        return value
    tensor = convert.to_tensor(name, value)
    if tensor.shape.rank == 0 or tensor.shape[0] == 1:
        return value
    rows = sizes_of(tensor)[0]
    with tf.control_dependencies(_checks_of_first_axis(name, rows, batch)):
        if kept is None:
            result = tf.identity(tensor)
        elif isinstance(rows, int):
            result = take_rows(tensor, kept)
        else:
            # If there turns out to be one row, this index is [0], and the row is not repeated.
            result = take_rows(tensor, tf.minimum(tf.cast(kept, tf.int64), rows - 1)[:rows])
    set_keras_mask(result, kept_rows(f"the mask of {name}", get_keras_mask(value), batch, kept))
    return result


def _checks_of_first_axis(name: str, rows: Size, batch: Size) -> list[tf.Operation]:
    """Refuses `rows` unless it is `batch` or 1: now if both are known, else by the returned ops."""
    message = [
        f"{name} has a first axis of size",
        rows,
        "but must have one row for each sample of x,",
        batch,
        "in all, or a single row that they share",
    ]
    if isinstance(rows, int) and isinstance(batch, int):
        if rows not in (1, batch):
            raise ValueError(" ".join(map(str, message)))
        return []
    sizes = tf.stack([tf.cast(rows, tf.int32), tf.cast(batch, tf.int32)])
    with tf.control_dependencies([tf.Assert(_fits(sizes), message)]):
        # XLA drops assertions, but refuses to compile a wrong shape, and its error names the op.
        # Where XLA knows only upper bounds for the sizes, broadcast_dynamic_shape gives those.
        length = tf.cast(_fits(tf.broadcast_dynamic_shape(sizes, sizes)), tf.int32)
        rule = "first_axis_of_a_keyword_must_be_the_batch_or_1"
        return [tf.ensure_shape(tf.zeros([length]), [1], rule)]


def _fits(sizes: tf.Tensor) -> tf.Tensor:
    rows, batch = tf.unstack(sizes, 2)
    return tf.equal(rows, 1) | tf.equal(rows, batch)
