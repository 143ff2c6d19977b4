"""Einsum equations in explicit form: one letter for each dimension, and a stated output."""

from __future__ import annotations

import string
from collections.abc import Iterable, Sequence

from tf_fused import _core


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
