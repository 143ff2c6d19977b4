"""Finds chains: a product, a few ops, a softmax, a few more, and a second product."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import tensorflow as tf

from tf_fused.fusion.analysis.operations import (
    COPIES,
    PRODUCTS,
    SHAPE_READERS,
    Unfusable,
    labels_of,
)

# The most ops between the softmax and either product.
_LONGEST = 64
# The most products that are tried as the first one of a softmax.
_MOST_CANDIDATES = 4
_REARRANGING = ("Reshape", "Transpose", "ExpandDims", "Squeeze", "ConcatV2", "StridedSlice")


@dataclasses.dataclass(frozen=True)
class Chain:
    """The ops of a possible site, found by their types and shapes alone."""

    # The tensors from the first product's result to the weights that the second product reads. Each
    # is an input of the next one's op.
    tensors: list[tf.Tensor]
    softmax: tf.Operation
    second_product: tf.Operation

    @property
    def first_product(self) -> tf.Operation:
        return self.tensors[0].op

    def starts_with_a_dense_layer(self) -> bool:
        """Whether the first product's right operand is a variable `[features, outputs]`.

        That is a router or a classifier. Learned queries are the left operand, and learned keys
        are `[keys, features]`.
        """
        product, origin = self.first_product, _origin(self.first_product.inputs[1])
        if origin.op.type != "ReadVariableOp" or origin.shape.rank != 2:
            return False
        with contextlib.suppress(Unfusable):
            _, kernel, result = labels_of(product)
            return kernel[-1] in result
        return True

    def looks_like_a_router(self) -> bool:
        """Whether the softmax seems to weigh experts or classes, and not keys.

        Its scores then come from one matrix, and either that is a stored weight, or each token has
        values of its own.
        """
        (values,) = [x for x in self.second_product.inputs if x is not self.tensors[-1]] or [None]
        kernel = self.first_product.inputs[1]
        is_stored = _origin(kernel).op.type in ("Const", "ReadVariableOp")
        mixes = values is not None and (values.shape.rank or 0) > 2
        return kernel.shape.rank == 2 and (is_stored or mixes)


def chains_ending_in(product: tf.Operation) -> Iterator[Chain]:
    """Yields the chains that end in `product`, which all pass through the same softmax.

    There are several if a bias comes from a product too.
    """
    for operand in product.inputs if len(product.inputs) == 2 else ():
        for after in _paths_to(operand, ("Softmax",), set()):
            softmax = after[0].op
            paths = _paths_to(softmax.inputs[0], PRODUCTS, set())
            for before in itertools.islice(paths, _MOST_CANDIDATES):
                if len(before[0].op.inputs) == 2:
                    yield Chain(before + after, softmax, product)
            return


def _paths_to(
    tensor: tf.Tensor, op_types: tuple[str, ...], seen: set[tf.Operation], depth: int = 0
) -> Iterator[list[tf.Tensor]]:
    """Yields the paths of tensors that lead from an op of `op_types` to `tensor`.

    The search passes ops that no rule knows, so that such a site is still found and reported.
    """
    op = tensor.op
    if op.type in op_types:
        yield [tensor]
    elif op not in seen and op.type not in PRODUCTS and depth < _LONGEST:
        seen.add(op)
        sources = [x for x in op.inputs if _may_carry(x, tensor)]
        sources.sort(key=lambda x: not x.shape.is_compatible_with(tensor.shape))
        for source in sources:
            for path in _paths_to(source, op_types, seen, depth + 1):
                yield [*path, tensor]


def _may_carry(source: tf.Tensor, result: tf.Tensor) -> bool:
    """Whether the logits or weights in `result` may have come from its op's input `source`."""
    if not source.dtype.is_floating or result.op.type in (*SHAPE_READERS, "Max"):
        return False
    if result.op.type in _REARRANGING:
        return True
    return source.shape.rank not in (0, 1) and source.shape[-1:].is_compatible_with(
        result.shape[-1:]
    )


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor before any copies, casts and reshapes."""
    while tensor.op.type in (*COPIES, "Cast", "Reshape"):
        tensor = tensor.op.inputs[0]
    return tensor
