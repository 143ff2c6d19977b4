"""Einsum equations in explicit form: one letter for each dimension, and a stated output."""

from __future__ import annotations

import dataclasses
import functools
import string
from collections.abc import Iterable, Sequence

import opt_einsum

from tf_fused import _core

# Stands in for an unknown size while the order of contraction is chosen.
_TYPICAL_SIZE = 128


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


@functools.lru_cache(maxsize=1024)
def plan_pairs(equation: str, shapes: tuple[tuple[int | None, ...], ...]) -> tuple[Step, ...]:
    """An einsum as products of two, in opt_einsum's order.

    Positions count the operands and then the steps' results. A lone operand is multiplied by a
    scalar one, which counts as the second.
    """
    terms, output = spell_out(equation, shapes)
    if len(terms) <= 2:
        return (Step(0, 1, f"{terms[0]},{''.join(terms[1:])}->{output}"),)
    pairs = [list(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
    sizes = {letter: size for pair in pairs for letter, size in pair if size not in (None, 1)}
    assumed = [
        tuple(1 if size == 1 else sizes.get(letter) or _TYPICAL_SIZE for letter, size in pair)
        for pair in pairs
    ]
    path, _ = opt_einsum.contract_path(f"{','.join(terms)}->{output}", *assumed, shapes=True)
    pending = list(range(len(terms)))
    steps = []
    for positions in path:
        group = [pending.pop(i) for i in sorted(positions, reverse=True)]
        while len(group) > 1:
            first, second = group.pop(), group.pop()
            others = group + pending
            needed = output + "".join(terms[i] for i in others)
            kept = dict.fromkeys(c for c in terms[first] + terms[second] if c in needed)
            terms.append("".join(kept) if others else output)
            steps.append(Step(first, second, f"{terms[first]},{terms[second]}->{terms[-1]}"))
            group.append(len(terms) - 1)
        pending += group
    return tuple(steps)
