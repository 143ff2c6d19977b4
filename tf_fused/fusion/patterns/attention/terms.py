"""A *term* is the formula of something that is added to a logit, or that replaces it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tf_fused.fusion.analysis.axes import View
from tf_fused.fusion.patterns.attention.masks import Test


@dataclasses.dataclass(frozen=True)
class Factor:
    """A tensor to multiply by, or to divide by."""

    view: View
    divides: bool


@dataclasses.dataclass(frozen=True)
class Sum:
    """The sum of `parts`, added from the left."""

    parts: tuple[Term, ...]


@dataclasses.dataclass(frozen=True)
class Scaled:
    """`term * factor`."""

    term: Term
    factor: float | Factor


@dataclasses.dataclass(frozen=True)
class Choice:
    """`where(test, passing, failing)`."""

    test: Test
    passing: Term
    failing: Term


Term: TypeAlias = float | View | Sum | Scaled | Choice


def scaled(terms: tuple[Term, ...], factor: float | Factor) -> tuple[Term, ...]:
    """Multiplies the sum of `terms` by `factor`.

    `(a + b) * c` becomes `a * c + b * c` only if `c` rounds neither, since `a` and `b` may cancel.
    """
    if len(terms) > 1 and not is_exact(factor):
        return (Scaled(Sum(terms), factor),)
    return tuple(Scaled(term, factor) for term in terms)


def is_exact(factor: float | Factor) -> bool:
    """Whether `factor` is plus or minus a power of two, so multiplying by it does not round."""
    return not isinstance(factor, Factor) and abs(math.frexp(factor)[0]) == 0.5


def unscaled(term: Term) -> tuple[Term, float]:
    """Splits a term into what it scales and the product of the numbers that it scales that by."""
    coefficient = 1.0
    while isinstance(term, Scaled) and not isinstance(term.factor, Factor):
        coefficient *= term.factor
        term = term.term
    return term, coefficient


def is_minus_infinity(terms: Sequence[Term], sign: float = 1) -> bool:
    """Whether `sign * sum(terms)` is -inf, given that the tensors in it are finite."""
    for term, coefficient in map(unscaled, terms):
        if isinstance(term, float) and term * coefficient * sign == -math.inf:
            return True
        if isinstance(term, Sum) and is_minus_infinity(term.parts, coefficient * sign):
            return True
    return False


def views_in(term: Term) -> Iterator[View]:
    """Yields the tensors that `term` adds, without its factors."""
    if isinstance(term, View):
        yield term
    elif isinstance(term, Scaled):
        yield from views_in(term.term)
    elif isinstance(term, Sum):
        for part in term.parts:
            yield from views_in(part)
