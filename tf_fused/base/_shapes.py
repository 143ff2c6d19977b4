"""Shape checks and shape arithmetic in stock ops, for sizes that may be unknown while tracing.

Here and in the reference, tensors are compared with `tf.equal`: in a TF1 graph `==` tests identity.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_fused import _core
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import accumulator_of

# A Python int if it is known while tracing, and otherwise a scalar, by default int64.
Size: TypeAlias = Any


@contextlib.contextmanager
def failing_like_a_kernel() -> Iterator[None]:
    """In eager mode, a shape that the core refuses is an InvalidArgumentError on both backends."""
    try:
        yield
    except ValueError as error:
        if tf.executing_eagerly():
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
        raise


def check(op: str, arguments: Arguments) -> None:
    """Applies the native op's shape rules to the sizes that are known."""
    with failing_like_a_kernel():
        _core.check(op, arguments)


def check_size(name: str, sizes: Sequence[Size]) -> None:
    """For a tensor that the reference is about to make. Stock ops abort if its size overflows."""
    known = [size if isinstance(size, int) else None for size in sizes]
    with failing_like_a_kernel():
        if math.prod(size or 1 for size in known) > 1 << _core.ELEMENT_BITS:
            raise ValueError(
                f"{name} would have the sizes {known}, but their product must not exceed "
                f"2^{_core.ELEMENT_BITS}"
            )


def sizes_of(tensor: tf.Tensor, dtype: tf.DType = tf.int64) -> list[Size]:
    """Under XLA, only int32 sizes can reshape or broadcast along an axis that is only bounded."""
    if tensor.shape.is_fully_defined():
        return tensor.shape.as_list()
    dynamic = tf.shape(tensor, dtype)
    return [dynamic[i] if size is None else size for i, size in enumerate(tensor.shape)]


def as_shape(sizes: Sequence[Size]) -> tf.Tensor:
    return tf.convert_to_tensor(list(sizes), tf.int64)


def with_sizes(name: str, tensor: tf.Tensor, expected: Sequence[Size]) -> tf.Tensor:
    """Checks at run time what `check` could not, where stock ops would silently broadcast."""
    sizes = sizes_of(tensor)
    if all(isinstance(size, int) for size in (*sizes, *expected)):
        return tensor
    actual, wanted = as_shape(sizes), as_shape(expected)
    message = [f"{name} has shape", actual, "but must have shape", wanted]
    matches = tf.Assert(tf.reduce_all(tf.equal(actual, wanted)), message, summarize=len(sizes))
    with tf.control_dependencies([matches]):
        return tf.identity(tensor)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, accumulator_of(tensor.dtype))


def expand(name: str, tensor: tf.Tensor, shape: list[Size]) -> tf.Tensor:
    """tf.broadcast_to, which stops at rank 5, for any rank."""
    sizes = sizes_of(tensor)
    own = zip(sizes, shape[len(shape) - len(sizes) :], strict=True)
    tensor = with_sizes(name, tensor, [one_or(size, target) for size, target in own])
    most = 5
    if len(shape) <= most:
        return tf.broadcast_to(tensor, as_shape(shape))
    sizes = [1] * (len(shape) - len(sizes)) + sizes
    for axis, size in enumerate(shape):
        before, after = math.prod(shape[:axis]), math.prod(sizes[axis + 1 :])
        tensor = tf.reshape(tensor, as_shape([before, sizes[axis], after]))
        tensor = tf.broadcast_to(tensor, as_shape([before, size, after]))
    return tf.reshape(tensor, as_shape(shape))


def one_or(size: Size, target: Size) -> Size:
    """What `size` must be to broadcast to `target`."""
    if isinstance(size, int):
        return 1 if size == 1 else target
    return tf.where(tf.equal(size, 1), size, tf.cast(target, tf.int64))
