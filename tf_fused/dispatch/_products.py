"""Finds the dense matrix products in an einsum, for which stock ops may have faster hardware."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_fused.base._equations import spell_out

# Matrix units (tensor cores and AMX) work on tiles of about this side, and gain nothing on less.
_TILE = 32


def fills_tiles(*dimensions: Iterable[int | None]) -> bool:
    """Whether no dimension of a matrix product is known to be shorter than a tile.

    Each argument holds the sizes whose product is one dimension.
    """
    return all(math.prod(_TILE if n is None else n for n in sizes) >= _TILE for sizes in dimensions)


def holds_a_dense_product(equation: str, operands: Sequence[tf.Tensor]) -> bool:
    """Whether any two operands make a matrix product, batched or not, that fills a tile."""
    terms, output = spell_out(equation, [operand.shape for operand in operands])
    sizes = [dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, operands, strict=True)]
    for a, b in itertools.combinations(sizes, 2):
        kept = set(output).union(*(other for other in sizes if other is not a and other is not b))
        rows, columns = ([x[c] for c in (x.keys() - y) & kept] for x, y in ((a, b), (b, a)))
        if fills_tiles(rows, columns, [a[c] for c in (a.keys() & b) - kept]):
            return True
    return False


def has_inner_batch(equation: str, operands: Sequence[tf.Tensor]) -> bool:
    """Whether a batch label (one that all tensors share) is the last axis of any tensor."""
    terms, output = spell_out(equation, [operand.shape for operand in operands])
    batch = set(output).intersection(*terms)
    return any(term[-1:] in batch for term in (*terms, output))
