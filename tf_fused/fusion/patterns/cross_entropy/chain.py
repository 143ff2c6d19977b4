"""Finds chains: a product, a few ops, a cross-entropy, and perhaps a few more and a reduction."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import tensorflow as tf

from tf_fused.fusion.analysis.operations import COPIES, PRODUCTS, SHAPE_READERS

CORE = "SparseSoftmaxCrossEntropyWithLogits"
REDUCTIONS = ("Sum", "Mean")
# Ops that keep every element, and their order.
RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
# The ops that may lie between the tokens' losses and their sum or mean.
ON_LOSSES = (*COPIES, *RESHAPES, "Cast", "Mul", "SelectV2")
_LONGEST = 32


def core_of(anchor: tf.Operation) -> tf.Operation | None:
    """The cross-entropy of the chain that ends in `anchor`, if there is such a chain."""
    core = anchor
    if anchor.type in REDUCTIONS:
        is_total = anchor.outputs[0].shape.num_elements() == 1
        if not (is_total and (losses := _path_to(anchor.inputs[0], [CORE], _earlier_losses))):
            return None
        core = losses[0].op
    return core if logits_of(core) else None


def logits_of(core: tf.Operation) -> list[tf.Tensor]:
    """The tensors from a product's result to the core's input. Empty if there is no product."""
    return _path_to(core.inputs[0], PRODUCTS, _earlier_logits)


def _path_to(
    last: tf.Tensor, op_types: Collection[str], earlier: Callable[[tf.Tensor], Iterable[tf.Tensor]]
) -> list[tf.Tensor]:
    """A path of tensors from an op of `op_types` to `last`, found by going back by `earlier`."""
    pending, seen = [[last]], set()
    while pending:
        first = (path := pending.pop())[0]
        if first.op.type in op_types:
            return path
        if first.op not in seen and len(path) < _LONGEST:
            seen.add(first.op)
            pending += reversed([[x, *path] for x in earlier(first) if x.dtype.is_floating])
    return []


def _earlier_losses(losses: tf.Tensor) -> Iterable[tf.Tensor]:
    return losses.op.inputs if losses.op.type in ON_LOSSES else ()


def _earlier_logits(logits: tf.Tensor) -> Iterable[tf.Tensor]:
    """The inputs of the op of `logits` that may hold the logits too, the likeliest first.

    The search passes ops that no rule knows, so that such a site is still found and reported.
    """
    if logits.op.type in SHAPE_READERS:
        return ()
    classes = logits.shape[-1:]
    sources = [x for x in logits.op.inputs if x.shape.rank not in (0, 1)]
    sources = [x for x in sources if x.shape[-1:].is_compatible_with(classes)]
    return sorted(sources, key=lambda x: not x.shape.is_compatible_with(logits.shape))
