"""Einsum equations in explicit form: one letter for each dimension, and a stated output."""

from __future__ import annotations

import dataclasses
import functools
import math
import string
from collections.abc import Iterable, Sequence

import opt_einsum

from tf_fused import _core

# Stands in for an unknown size while the order of contraction is chosen.
_TYPICAL_SIZE = 128
# Launching one more op costs about as much as this many multiply-adds.
_WORK_OF_AN_OP = 1 << 20


def spell_out(equation: str, shapes: Sequence[Iterable[int | None]]) -> tuple[list[str], str]:
    """Returns the letters of each operand and of the output; raises ValueError on a bad one."""
    operands, output = _core.parse_einsum(equation, shapes)
    labels = sorted({label for operand in operands for label in operand})
    if len(labels) > len(string.ascii_letters):
        raise ValueError(
            f"einsum equation {equation!r} spans {len(labels)} different dimensions, but the "
            f"limit is {len(string.ascii_letters)}"
        )
    # Written letters are kept, so that later messages still use the caller's names.
    unused = (letter for letter in string.ascii_letters if ord(letter) not in labels)
    letters = {label: chr(label) if chr(label).isalpha() else next(unused) for label in labels}

    def spell(term: list[int]) -> str:
        return "".join(letters[label] for label in term)

    return [spell(operand) for operand in operands], spell(output)


@dataclasses.dataclass(frozen=True)
class Step:
    """One product of two operands or earlier results."""

    first: int
    second: int
    equation: str


def _after_lone_sums(
    own: dict[str, int], others: list[dict[str, int]], output: str
) -> dict[str, int]:
    """An operand's sizes without the labels that it alone sums over, if summing those first pays.

    Left to the product, such a sum is repeated for each element that the others add.
    """
    rest = {letter: size for sizes in others for letter, size in sizes.items() if size > 1}
    kept = {c: size for c, size in own.items() if size == 1 or c in output or c in rest}
    repeats = math.prod(size for letter, size in rest.items() if own.get(letter, 1) == 1)
    return kept if math.prod(own.values()) * (repeats - 1) > _WORK_OF_AN_OP else own


@functools.lru_cache(maxsize=1024)
def plan_pairs(equation: str, shapes: tuple[tuple[int | None, ...], ...]) -> tuple[Step, ...]:
    """An einsum as products of two, in opt_einsum's order.

    Positions count the operands, then a scalar one, then the steps' results.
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
    """Whether it is a transposition or a diagonal, with no arithmetic."""
    return len(terms) == 1 and set(terms[0]) == set(output)
