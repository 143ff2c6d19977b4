"""Parses einsum equations, and splits an einsum into products of two operands."""

from __future__ import annotations

import dataclasses
import functools
import math
import string
from collections.abc import Iterable, Sequence

import opt_einsum

from tf_fused import _core

# The size that is assumed for an unknown one when the products are put in order.
_TYPICAL_SIZE = 128
# Launching one more op costs about as much as this many multiply-adds.
_WORK_OF_AN_OP = 1 << 20


def spell_out(equation: str, shapes: Sequence[Iterable[int | None]]) -> tuple[list[str], str]:
    """Returns the letters of each operand and of the output, with one for every dimension.

    Ellipses and an implicit output are written out. A bad equation raises a ValueError.
    """
    operands, output = _core.parse_einsum(equation, shapes)
    labels = sorted({label for operand in operands for label in operand})
    if len(labels) > len(string.ascii_letters):
        raise ValueError(
            f"einsum equation {equation!r} spans {len(labels)} different dimensions, but the "
            f"limit is {len(string.ascii_letters)}"
        )
    # The caller's letters are kept, so that later error messages use them.
    unused = (letter for letter in string.ascii_letters if ord(letter) not in labels)
    letters = {label: chr(label) if chr(label).isalpha() else next(unused) for label in labels}

    def spell(term: list[int]) -> str:
        return "".join(letters[label] for label in term)

    return [spell(operand) for operand in operands], spell(output)


@dataclasses.dataclass(frozen=True)
class Step:
    """One product of two tensors. `plan_pairs` says how `first` and `second` number them."""

    first: int
    second: int
    equation: str


def _after_lone_sums(
    own: dict[str, int], others: list[dict[str, int]], output: str
) -> dict[str, int]:
    """Returns the sizes that an operand has left after summing the letters that only it has.

    `own` and `others` map the operands' letters to sizes. Inside a product, such a sum would be
    repeated for each element of the other operands' own axes. If that costs less than one more op,
    the sum is left to the product, and `own` is returned.
    """
    rest = {letter: size for sizes in others for letter, size in sizes.items() if size > 1}
    kept = {c: size for c, size in own.items() if size == 1 or c in output or c in rest}
    repeats = math.prod(size for letter, size in rest.items() if own.get(letter, 1) == 1)
    return kept if math.prod(own.values()) * (repeats - 1) > _WORK_OF_AN_OP else own


@functools.lru_cache(maxsize=1024)
def plan_pairs(equation: str, shapes: tuple[tuple[int | None, ...], ...]) -> tuple[Step, ...]:
    """Splits an einsum into products of two tensors, in the order that opt_einsum chooses.

    The steps number their tensors: first the operands, then the scalar 1, then each step's result.
    A product with that scalar sums or transposes a single operand.
    """
    terms, output = spell_out(equation, shapes)
    count = len(terms)
    if count == 1:
        return (Step(0, 1, f"{terms[0]},->{output}"),)
    pairs = [list(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
    known = {letter: size for pair in pairs for letter, size in pair if size not in (None, 1)}
    sizes = [
        {letter: 1 if size == 1 else known.get(letter) or _TYPICAL_SIZE for letter, size in pair}
        for pair in pairs
    ]
    terms.append("")
    pending, steps = list(range(count)), []
    for i in range(count):
        kept = _after_lone_sums(sizes[i], sizes[:i] + sizes[i + 1 :], output)
        if kept != sizes[i]:
            sizes[i], pending[i] = kept, len(terms)
            terms.append("".join(kept))
            steps.append(Step(i, count, f"{terms[i]},->{terms[-1]}"))
    if count == 2 and not steps:
        return (Step(0, 1, equation),)

    reduced = [terms[i] for i in pending]
    assumed = [tuple(own[c] for c in term) for own, term in zip(sizes, reduced, strict=True)]
    path, _ = opt_einsum.contract_path(f"{','.join(reduced)}->{output}", *assumed, shapes=True)
    for positions in path:
        group = [pending.pop(i) for i in sorted(positions, reverse=True)]
        while len(group) > 1:
            first, second = group.pop(), group.pop()
            others = group + pending
            needed = output + "".join(terms[i] for i in others)
            letters = dict.fromkeys(c for c in terms[first] + terms[second] if c in needed)
            terms.append("".join(letters) if others else output)
            steps.append(Step(first, second, f"{terms[first]},{terms[second]}->{terms[-1]}"))
            group.append(len(terms) - 1)
        pending += group
    return tuple(steps)


def only_copies(terms: Sequence[str], output: str) -> bool:
    """Whether an einsum only transposes its operand or takes a diagonal, with no arithmetic."""
    return len(terms) == 1 and set(terms[0]) == set(output)
