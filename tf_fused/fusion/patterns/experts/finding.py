"""Finds possible sites from the types of ops and static sizes alone. It proves nothing.

A possible site sums over an axis of some size, here called `count`. Before that sum lie a choice
among `count` experts, and a product with `count` kernels. Each search looks at a bounded number of
tensors.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable

import numpy as np
import tensorflow as tf

from tf_fused.fusion.analysis.operations import (
    ADDITIONS,
    COMPARISONS,
    PRODUCTS,
    REARRANGEMENTS,
    SCATTERS_INTO,
    SELECTIONS,
    SHAPE_READERS,
    labels_of,
)
from tf_fused.fusion.tracing.bodies import captured_by
from tf_fused.fusion.tracing.junctions import is_junction
from tf_fused.fusion.tracing.private import position_of

ANCHORS = ("Sum", *PRODUCTS)
# The ops that may choose experts. `TopKV2` is last, as it does so only through a comparison.
CHOOSERS = ("OneHot", "ScatterNd", *SCATTERS_INTO, "TopKV2")
# The ops that may lie between the choice and the sum over the experts.
_ON_ROUTING_WEIGHTS = frozenset(
    [
        *(*REARRANGEMENTS, *ADDITIONS, *COMPARISONS, *SELECTIONS, *PRODUCTS),
        *("Any", "Cast", "DivNoNan", "IdentityN", "LogicalAnd", "LogicalNot", "LogicalOr", "Max"),
        *("Maximum", "Mul", "RealDiv", "Softmax", "StopGradient", "Sum"),
    ]
)
_MOST_TENSORS = 64
# The name scopes in which TensorFlow makes gradients.
_IN_A_GRADIENT = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")


def find(anchor: tf.Operation) -> tf.Operation | None:
    """One of the experts' products if `anchor` ends a possible site, and else None."""
    if not anchor.outputs[0].dtype.is_floating or _IN_A_GRADIENT.search(anchor.name):
        return None
    operands = anchor.inputs[: 1 if anchor.type == "Sum" else 2]
    for count in _counts_of_experts(anchor):
        if _search(operands, count, _is_chooser, _before_routing_weights):
            if len(_summed_sizes(anchor)) > 1 and _has_kernels(anchor, count):
                return anchor
            return product_behind(operands, count)
    return None


def product_behind(tensors: Iterable[tf.Tensor], count: int) -> tf.Operation | None:
    """Searches back from `tensors` for a product whose result has an axis of `count` experts."""
    return _search(tensors, count, _makes_experts, _before_experts)


def is_made_of_weights(tensor: tf.Tensor) -> bool:
    """Whether `tensor` comes from variables and constants alone, as kernels with LoRA do."""
    found = [tensor.op]
    for op in found:
        is_given = op.type == "Placeholder" and not _is_captured_eagerly(op.outputs[0])
        if is_given or len(found) > _MOST_TENSORS:
            return False
        if op.type != "ReadVariableOp":
            found += {x.op for x in op.inputs} - {*found}
    return True


def reads_a_top_k(comparison: tf.Operation) -> bool:
    """Whether an operand of `comparison` is the values or the indices of a top-k."""
    for tensor in comparison.inputs:
        for _ in range(_MOST_TENSORS):
            if tensor.op.type not in (*REARRANGEMENTS, "Cast", "Min", "StopGradient"):
                break
            tensor = tensor.op.inputs[0]
        if tensor.op.type == "TopKV2":
            return True
    return False


def _search(
    tensors: Iterable[tf.Tensor],
    count: int,
    is_wanted: Callable[[tf.Operation, int], bool],
    earlier: Callable[[tf.Operation, int], Iterable[tf.Tensor]],
) -> tf.Operation | None:
    """Searches back for a wanted op, depth first, through tensors with an axis of `count`.

    Smaller tensors are tried first, because the routing weights are smaller than the experts'
    results.
    """
    pending, seen = sorted(tensors, key=_bulk, reverse=True), set[tf.Operation]()
    while pending and len(seen) < _MOST_TENSORS:
        tensor = pending.pop()
        op = tensor.op
        # A reshape may have merged the experts with another axis.
        if op in seen or not (count in _sizes(tensor) or op.type == "Reshape"):
            continue
        seen.add(op)
        if is_wanted(op, count):
            return op
        # A junction behind a sum is the end of an earlier site.
        if not (is_junction(op) and _summed_sizes(op.inputs[0].op)):
            pending += sorted(earlier(op, count), key=_bulk, reverse=True)
    return None


def _is_chooser(op: tf.Operation, count: int) -> bool:
    if op.type == "OneHot":
        return op.outputs[0].shape[op.get_attr("axis")] == count
    return op.type in CHOOSERS[:-1] or (op.type in COMPARISONS and reads_a_top_k(op))


def _before_routing_weights(op: tf.Operation, count: int) -> Iterable[tf.Tensor]:
    """The inputs of `op` in which to go on looking for the choice of experts."""
    if op.type in ADDITIONS:
        # Only the term that was made later is followed, which is the routed one or a mask. The
        # earlier one may be the model's whole residual stream.
        return [max(op.inputs, key=lambda x: position_of(x.op))]
    return op.inputs if op.type in _ON_ROUTING_WEIGHTS and not _is_router(op, count) else ()


def _makes_experts(op: tf.Operation, count: int) -> bool:
    """Whether `op` gives the results of a product for each of `count` experts."""
    if op.type != "Reshape":
        return _has_kernels(op, count)
    # One wide product, as `tf.tensordot` makes, may hold the experts side by side.
    wide = op.inputs[0]
    while wide.op.type in ("BiasAdd", "Reshape", "Identity"):
        wide = wide.op.inputs[0]
    has_several_each = any(x > count and x % count == 0 for x in _sizes(wide))
    return wide.op.type in PRODUCTS and has_several_each and count in _sizes(op.outputs[0])


def _before_experts(op: tf.Operation, count: int) -> Iterable[tf.Tensor]:
    """The inputs of `op` in which to go on looking for the experts' product."""
    is_the_end = op.type in SHAPE_READERS or _is_router(op, count)
    return () if is_the_end else (x for x in op.inputs if x.dtype.is_floating)


def _has_kernels(op: tf.Operation, count: int) -> bool:
    """Whether `op` is a product with an operand that may stack `count` matrices."""
    if op.type not in PRODUCTS or not _summed_sizes(op) or _is_router(op, count):
        return False
    return any(x.shape.rank > 2 and count in _sizes(x) for x in op.inputs)


def _is_router(op: tf.Operation, count: int) -> bool:
    """Whether `op` is a dense layer with one output for each expert."""
    if not _is_readable_product(op) or op.outputs[0].shape[-1:] != [count]:
        return False
    *terms, result = labels_of(op)
    return any(len(x) == 2 and {*x} & {*result} == {result[-1]} for x in terms)


def _counts_of_experts(anchor: tf.Operation) -> list[int]:
    """The sizes that `anchor` sums over and that may be the number of experts."""
    summed = [x for x in _summed_sizes(anchor) if x]
    if anchor.type == "Sum":
        return summed if len(summed) == 1 else []
    # A product may sum over the experts and their channels as one merged axis.
    parts = [y for x in anchor.inputs if x.op.type == "Reshape" for y in _sizes(x.op.inputs[0])]
    return sorted({x for x in (*summed, *parts) if any(y % x == 0 for y in summed)})


def _summed_sizes(op: tf.Operation) -> list[int | None]:
    """The sizes, other than 1, of the axes that a `Sum` or a product sums over."""
    sizes: Collection[int | None] = ()
    if op.type == "Sum" and op.inputs[0].shape.rank and op.inputs[1].op.type == "Const":
        sizes = [op.inputs[0].shape[i] for i in np.ravel(tf.get_static_value(op.inputs[1]))]
    elif _is_readable_product(op):
        *terms, result = labels_of(op)
        named: dict[object, int | None] = {}
        for term, operand in zip(terms, op.inputs, strict=True):
            named |= {x: named.get(x) or n for x, n in zip(term, operand.shape, strict=True)}
        sizes = [size for label, size in named.items() if label not in result]
    return [x for x in sizes if x != 1]


def _is_captured_eagerly(placeholder: tf.Tensor) -> bool:
    outer = captured_by(placeholder)
    return outer is not None and not tf.is_symbolic_tensor(outer)


def _is_readable_product(op: tf.Operation) -> bool:
    if op.type not in PRODUCTS or len(op.inputs) != 2:
        return False
    return all(x.shape.rank is not None for x in (*op.inputs, *op.outputs))


def _sizes(tensor: tf.Tensor) -> list[int]:
    """The sizes of `tensor` that are known and over 1."""
    return [x for x in tensor.shape if x and x > 1] if tensor.shape.rank else []


def _bulk(tensor: tf.Tensor) -> int:
    return math.prod(_sizes(tensor))
