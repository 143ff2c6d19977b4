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

# The size of an axis: a Python int if it is known while tracing, and otherwise a scalar tensor, by
# default int64.
Size: TypeAlias = Any


@contextlib.contextmanager
def failing_like_a_kernel() -> Iterator[None]:
    """In eager mode, turns a ValueError into the InvalidArgumentError that a kernel would raise."""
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
    """Refuses a tensor with too many elements before the reference makes it.

    A stock op would abort the process if the count overflowed.
    """
    known = [size if isinstance(size, int) else None for size in sizes]
    with failing_like_a_kernel():
        if math.prod(size or 1 for size in known) > 1 << _core.ELEMENT_BITS:
            raise ValueError(
                f"{name} would have the sizes {known}, but their product must not exceed "
                f"2^{_core.ELEMENT_BITS}"
            )


def sizes_of(tensor: tf.Tensor, dtype: tf.DType = tf.int64) -> list[Size]:
    """Returns the `Size` of each axis. Those that are unknown while tracing have type `dtype`.

    Where XLA knows only an upper bound for a size, it can reshape or broadcast with int32 only.
    """
    if tensor.shape.is_fully_defined():
        return tensor.shape.as_list()
    dynamic = tf.shape(tensor, dtype)
    return [dynamic[i] if size is None else size for i, size in enumerate(tensor.shape)]


def as_shape(sizes: Sequence[Size]) -> tf.Tensor:
    return tf.convert_to_tensor(list(sizes), tf.int64)


def with_sizes(name: str, tensor: tf.Tensor, expected: Sequence[Size]) -> tf.Tensor:
    """Returns `tensor`, after a check at run time of the sizes that `check` could not know.

    Without that check, stock ops would silently broadcast a wrong size of 1.
    """
    sizes = sizes_of(tensor)
    if all(isinstance(size, int) for size in (*sizes, *expected)):
        return tensor
    actual, wanted = as_shape(sizes), as_shape(expected)
    message = [f"{name} has shape", actual, "but must have shape", wanted]
    matches = tf.Assert(tf.reduce_all(tf.equal(actual, wanted)), message, summarize=len(sizes))
    with tf.control_dependencies([matches]):
        return tf.identity(tensor)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """Casts a half type to float32, and leaves float32 and float64 as they are."""
    return tf.cast(tensor, accumulator_of(tensor.dtype))


def expand(name: str, tensor: tf.Tensor, shape: list[Size]) -> tf.Tensor:
    """Broadcasts `tensor` to a shape of any rank. `tf.broadcast_to` stops at rank 5."""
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
    """Returns the size that an axis needs to broadcast to `target`: 1 if it is 1, else `target`."""
    if isinstance(size, int):
        return 1 if size == 1 else target
    return tf.where(tf.equal(size, 1), size, tf.cast(target, tf.int64))
