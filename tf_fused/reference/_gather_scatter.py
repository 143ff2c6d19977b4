"""`scaled_index_add` and `index_select_cat` in stock ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import Size, as_shape, check, sizes_of, widened, with_sizes


def checked_index(name: str, index: tf.Tensor, rows: Size) -> tf.Tensor:
    """Returns `index` as int64, and raises at run time if an entry is outside `[0, rows)`.

    XLA drops that check, and such an entry then becomes `rows`.
    """
    index = tf.cast(index, tf.int64)
    valid = (index >= 0) & (index < rows)
    # The padding keeps argmax and gather from failing on an empty index.
    position = tf.argmax(tf.pad(tf.cast(~valid, tf.int32), [[0, 1]]))
    value = tf.gather(tf.pad(index, [[0, 1]]), position)
    message = [f"{name} at position", position, "is", value, "but must be at least 0 and below"]
    with tf.control_dependencies([tf.Assert(tf.reduce_all(valid), [*message, rows])]):
        return tf.where(valid, index, tf.cast(rows, tf.int64))


@unconverted
def scaled_index_add(
    input: TensorLike,
    index: TensorLike,
    source: TensorLike,
    scaling: TensorLike | None = None,
    alpha: TensorLike = 1.0,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`tf_fused.scaled_index_add` in stock ops.

    Args:
      The same as for `tf_fused.scaled_index_add`.

    Returns:
      A new tensor of the shape and the type of `input`.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> input, source = tf.zeros([3, 2]), [[1.0, 2.0]]
    >>> tf_fused.reference.scaled_index_add(input, [2], source, alpha=10.0).numpy().tolist()
    [[0.0, 0.0], [0.0, 0.0], [10.0, 20.0]]
    """
    with tf.name_scope(name or "scaled_index_add"):
        arguments = _arguments.scaled_index_add(input, index, source, scaling, alpha)
        check("ScaledIndexAdd", arguments)
        input, index = arguments["input"], arguments["index"]
        rows, *row_shape = sizes_of(input)
        source = widened(with_sizes("source", arguments["source"], sizes_of(index) + row_shape))
        factor = tf.stop_gradient(tf.cast(arguments["alpha"], source.dtype))
        for scaling in arguments["scaling"]:
            factor *= widened(with_sizes("scaling", scaling, row_shape[-1:]))
        # Under XLA, indices out of range add to one extra row, which is then dropped.
        index = checked_index("index", index, rows)
        lines = as_shape([sizes_of(index)[0], math.prod(row_shape[:-1]), row_shape[-1]])
        sums = tf.math.unsorted_segment_sum(factor * tf.reshape(source, lines), index, rows + 1)
        sums = tf.reshape(sums[:-1], as_shape([rows, *row_shape]))
        return tf.cast(widened(input) + sums, input.dtype)


@unconverted
def index_select_cat(
    sources: Sequence[TensorLike], indices: Sequence[TensorLike], *, name: str | None = None
) -> tf.Tensor:
    """`tf_fused.index_select_cat` in stock ops.

    Args:
      The same as for `tf_fused.index_select_cat`.

    Returns:
      A vector of all the selected elements, source after source.

    >>> import tf_fused
    >>> matrix, vector = [[1.0, 2.0], [3.0, 4.0]], [5.0, 6.0, 7.0]
    >>> tf_fused.reference.index_select_cat([matrix, vector], [[1], [2, 0]]).numpy()
    array([3., 4., 7., 5.], dtype=float32)
    """
    with tf.name_scope(name or "index_select_cat"):
        arguments = _arguments.index_select_cat(sources, indices)
        check("IndexSelectCat", arguments)
        pieces = []
        for i, source in enumerate(arguments["sources"]):
            rows, *row_shape = sizes_of(source)
            index = checked_index(f"indices[{i}]", arguments["indices"][i], rows)
            # The source is cast to float32, so that a repeated row's gradient is summed in that
            # type. Under XLA, indices out of range read an extra row of zeros.
            table = tf.reshape(widened(source), as_shape([rows, math.prod(row_shape)]))
            selected = tf.gather(tf.pad(table, [[0, 1], [0, 0]]), index)
            pieces.append(tf.cast(tf.reshape(selected, [-1]), source.dtype))
        return tf.concat(pieces, 0)
