"""Einsum with NumPy's rules."""

from __future__ import annotations

import opt_einsum
import tensorflow as tf

from tf_fused import _arguments, reference
from tf_fused._backend import uses_native_kernels
from tf_fused._conversion import TensorLike
from tf_fused._equations import spell_out
from tf_fused._library import raw_ops
from tf_fused.ops._gradients import backpropagate

# Stands in for an unknown size while the order of contraction is chosen.
_TYPICAL_SIZE = 128


def einsum(equation: str, *operands: TensorLike, name: str | None = None) -> tf.Tensor:
    """Computes what `numpy.einsum` does, without transposing any operand into a copy.

    Args:
      equation: Any string that `numpy.einsum` takes.
      *operands: Tensors of one float type. Three or more are contracted in pairs, in the order
        that `opt_einsum` chooses.
      name: A name for the op.
    """
    if not uses_native_kernels():
        return reference.einsum(equation, *operands, name=name)
    tensors = _arguments.einsum_operands(equation, operands)
    if len(tensors) == 2:
        return raw_ops.tf_fused_einsum(a=tensors[0], b=tensors[1], equation=equation, name=name)
    terms, output = spell_out(equation, [tensor.shape for tensor in tensors])
    if len(tensors) == 1:
        terms.append("")
        tensors.append(tf.ones([], tensors[0].dtype))
    with tf.name_scope(name or "einsum"):
        return _contract_in_pairs(list(zip(terms, tensors, strict=True)), output)


def _contract_in_pairs(pending: list[tuple[str, tf.Tensor]], output: str) -> tf.Tensor:
    sizes = {
        letter: size
        for term, tensor in pending
        for letter, size in zip(term, tensor.shape, strict=True)
        if size not in (None, 1)
    }
    shapes = [
        tuple(
            1 if size == 1 else max(1, sizes.get(letter, _TYPICAL_SIZE))
            for letter, size in zip(term, tensor.shape, strict=True)
        )
        for term, tensor in pending
    ]
    equation = ",".join(term for term, _ in pending) + "->" + output
    path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True)
    for step in path:
        group = [pending.pop(i) for i in sorted(step, reverse=True)]
        while len(group) > 1:
            (first, a), (second, b) = group.pop(), group.pop()
            others = group + pending
            needed = output + "".join(term for term, _ in others)
            kept = "".join(dict.fromkeys(letter for letter in first + second if letter in needed))
            result = kept if others else output
            product = raw_ops.tf_fused_einsum(a, b, equation=f"{first},{second}->{result}")
            group.append((result, product))
        pending += group
    return pending[0][1]


@tf.RegisterGradient("TfFusedEinsum")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    return backpropagate(op, raw_ops.tf_fused_einsum_grad, ("equation",), upstream=upstream)
