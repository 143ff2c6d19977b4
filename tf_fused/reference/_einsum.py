"""`einsum` in stock ops."""

from __future__ import annotations

import math

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._broadcasting import broadcast, is_half
from tf_fused.base._conversion import TensorLike
from tf_fused.base._equations import only_copies, spell_out
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import (
    Size,
    as_shape,
    check_size,
    failing_like_a_kernel,
    sizes_of,
    widened,
    with_sizes,
)


@unconverted
def einsum(equation: str, *operands: TensorLike, name: str | None = None) -> tf.Tensor:
    """`tf_fused.einsum` in stock ops.

    Args:
      The same as for `tf_fused.einsum`.

    Returns:
      A tensor of the operands' type, with an axis for each label of the equation's output.

    >>> import tf_fused
    >>> tf_fused.reference.einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [10.0, 1.0]).numpy()
    array([12., 34.], dtype=float32)
    """
    with tf.name_scope(name or "einsum"):
        return contract(equation, _arguments.einsum_operands(equation, operands), widens=True)


def contract(equation: str, tensors: list[tf.Tensor], widens: bool) -> tf.Tensor:
    """Computes an einsum of converted tensors. With `widens`, half types multiply in float32."""
    with failing_like_a_kernel():
        terms, output = spell_out(equation, [tensor.shape for tensor in tensors])
    keeps_type = tensors[0].dtype.is_floating and (not widens or only_copies(terms, output))
    wide = tensors if keeps_type else map(_in_a_type_of_tf_einsum, tensors)
    pairs = [_diagonal(term, x) for term, x in zip(terms, wide, strict=True)]
    sizes: dict[str, Size] = {}
    for term, tensor in pairs:
        for letter, size in zip(term, sizes_of(tensor), strict=True):
            sizes[letter] = _broadcast(sizes.get(letter, 1), size)
    check_size("the result", [sizes[letter] for letter in output])
    for i, (term, _) in enumerate(pairs):
        check_size(f"operands[{i}], broadcast,", [sizes[letter] for letter in term])
    # tf.einsum broadcasts only the axes of an ellipsis, so the operands are broadcast here.
    letters = "".join(term for term, _ in pairs) + output
    pairs = [
        _summed(term, broadcast(f"operands[{i}]", x, [sizes[c] for c in term]), letters)
        for i, (term, x) in enumerate(pairs)
    ]
    result = tf.einsum(",".join(term for term, _ in pairs) + "->" + output, *(x for _, x in pairs))
    return tf.cast(result, tensors[0].dtype)


def _summed(term: str, tensor: tf.Tensor, letters: str) -> tuple[str, tf.Tensor]:
    """Sums a half-type operand over the letters that occur only once in the equation.

    The sum is made in float32. `tf.einsum` would make it in the half type.
    """
    axes = [axis for axis, letter in enumerate(term) if letters.count(letter) == 1]
    if not (axes and is_half(tensor)):
        return term, tensor
    kept = "".join(letter for letter in term if letters.count(letter) > 1)
    return kept, tf.cast(tf.reduce_sum(widened(tensor), axes), tensor.dtype)


def _in_a_type_of_tf_einsum(tensor: tf.Tensor) -> tf.Tensor:
    """Casts to a type that `tf.einsum` takes and that is at least as wide.

    Integer results still overflow as they should, once they are cast back.
    """
    if tensor.dtype.is_floating:
        return widened(tensor)
    return (
        tensor
        if tensor.dtype in (tf.int32, tf.complex64, tf.complex128)
        else tf.cast(tensor, tf.int64)
    )


def _broadcast(first: Size, second: Size) -> Size:
    for size, other in ((first, second), (second, first)):
        if isinstance(size, int):
            return other if size == 1 else size
    return tf.where(tf.equal(first, 1), second, first)


def _diagonal(term: str, tensor: tf.Tensor) -> tuple[str, tf.Tensor]:
    """Takes the diagonal of each repeated letter, and returns the new letters and tensor.

    `tf.einsum` cannot differentiate a repeated letter under XLA.
    """
    for letter in sorted({letter for letter in term if term.count(letter) > 1}):
        repeats = [i for i, other in enumerate(term) if other == letter]
        rest = [i for i in range(len(term)) if i not in repeats]
        tensor = tf.transpose(tensor, rest + repeats)
        *kept, size = sizes_of(tensor)[: len(rest) + 1]
        count = len(repeats)
        tensor = with_sizes(f"the operand that repeats {letter!r}", tensor, kept + [size] * count)
        flat = tf.reshape(tensor, as_shape([*kept, math.prod([size] * count)]))
        step = sum(math.prod([size] * power) for power in range(count))
        tensor = tf.gather(flat, tf.range(size, dtype=tf.int64) * step, axis=len(rest))
        term = term.replace(letter, "") + letter
    return term, tensor
