"""Einsum with NumPy's rules."""

from __future__ import annotations

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._conversion import TensorLike
from tf_fused.base._equations import plan_pairs, spell_out
from tf_fused.base._library import raw_ops
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import failing_like_a_kernel
from tf_fused.dispatch import choose, is_native
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import Gradients, backpropagate, gradient_of
from tf_fused.reference._einsum import contract


@unconverted
def einsum(equation: str, *operands: TensorLike, name: str | None = None) -> tf.Tensor:
    """Computes what `numpy.einsum` does, without transposing any operand into a copy.

    Args:
      equation: Any string that `numpy.einsum` takes.
      *operands: Tensors of one type. Three or more are contracted in pairs, in the order that
        `opt_einsum` chooses. Integer and complex tensors are left to stock ops.
      name: A name for the op.

    Returns:
      A tensor of the operands' type, with an axis for each label of the equation's output.

    >>> import tf_fused
    >>> tf_fused.einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [10.0, 1.0]).numpy()
    array([12., 34.], dtype=float32)
    """
    tensors = _arguments.einsum_operands(equation, operands)
    dtype = tensors[0].dtype
    if not dtype.is_floating and is_native():
        raise TypeError(
            f"operands[0] has type {dtype.name}, but must be float16, bfloat16, float32 or float64 "
            "while the backend is 'native'"
        )
    with failing_like_a_kernel():
        steps = plan_pairs(equation, tuple(tuple(tensor.shape) for tensor in tensors))
    choice = choose("einsum", tensors, equation=equation)
    if choice.is_stock and (plain := _as_plain_product(equation, tensors)):
        return tf.einsum(plain, *tensors, name=name)
    if not choice.is_kernel:
        with tf.name_scope(name or "einsum"):
            return contract(equation, tensors, widens=not choice.is_stock)
    if len(tensors) == 2 and len(steps) == 1:
        return raw_ops.tf_fused_einsum(a=tensors[0], b=tensors[1], equation=equation, name=name)
    with tf.name_scope(name or "einsum"):
        tensors.append(tf.ones([], dtype))
        for step in steps:
            a, b = tensors[step.first], tensors[step.second]
            tensors.append(raw_ops.tf_fused_einsum(a=a, b=b, equation=step.equation))
    return tensors[-1]


def _as_plain_product(equation: str, operands: list[tf.Tensor]) -> str | None:
    """Returns the equation for `tf.einsum` if it is one product with no broadcast, else None."""
    if len(operands) != 2:
        return None
    terms, output = spell_out(equation, [operand.shape for operand in operands])
    letters = "".join(terms) + output
    a, b = (dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, operands, strict=True))
    has_diagonal = [len(a), len(b)] != [len(term) for term in terms]
    if has_diagonal or any(letters.count(letter) == 1 for letter in letters):
        return None
    if any(a[letter] is None or a[letter] != b[letter] for letter in a.keys() & b.keys()):
        return None
    return f"{terms[0]},{terms[1]}->{output}"


@gradient_of("TfFusedEinsum")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
    return backpropagate(op, raw_ops.tf_fused_einsum_grad, ("equation",), upstream=upstream)


@gradient_of("TfFusedEinsumGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    ops = raw_ops.tf_fused_einsum, raw_ops.tf_fused_einsum_grad
    return higher.of_product(op, directions, *ops, ("equation",))
