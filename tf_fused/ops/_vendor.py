"""Plain dense products, which "auto" leaves to TensorFlow where that has faster hardware."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_fused._equations import spell_out

# Matrix units work on tiles of about this size, and gain nothing on less.
_TILE = 32


def fills_tiles(*dimensions: Iterable[int | None]) -> bool:
    """Each argument holds the sizes that make up one dimension of a matrix product."""
    return all(math.prod(_TILE if n is None else n for n in sizes) >= _TILE for sizes in dimensions)


def as_dense_product(equation: str, operands: Sequence[tf.Tensor], batched: bool) -> str | None:
    """The equation for `tf.einsum`, if it is a matrix product that broadcasts nothing.

    Only with `batched` may it be many such products.
    """
    if len(operands) != 2:
        return None
    terms, output = spell_out(equation, [operand.shape for operand in operands])
    letters = "".join(terms) + output
    a, b = (dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, operands, strict=True))
    has_diagonal = [len(a), len(b)] != [len(term) for term in terms]
    if has_diagonal or any(not 2 <= letters.count(letter) <= 2 + batched for letter in letters):
        return None
    common = a.keys() & b.keys()
    if any(a[letter] is None or a[letter] != b[letter] for letter in common):
        return None
    rows, columns = ([sizes[c] for c in sizes.keys() - common] for sizes in (a, b))
    if not fills_tiles(rows, columns, [a[letter] for letter in common - set(output)]):
        return None
    return f"{terms[0]},{terms[1]}->{output}"
