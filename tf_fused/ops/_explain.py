"""Says how an einsum would be computed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tf_fused import _core
from tf_fused.base._conversion import to_text
from tf_fused.base._equations import only_copies, plan_pairs, spell_out


class Explanation(str):
    """The plan as text. `flops` is the total, and `routes` names the kernel of each step."""

    flops: int
    routes: tuple[str, ...]

    def __repr__(self) -> str:
        return str(self)


def explain(equation: str, *shapes: Sequence[int]) -> Explanation:
    """Describes what `einsum(equation, ...)` does on operands of these shapes.

    For each product of two, it gives the kernel that is used, and the loops that remain once labels
    are sorted into batch, rows, columns and sum, and neighbours are merged.

    Args:
      equation: As for `einsum`.
      *shapes: The shape of each operand, with every size known.

    Returns:
      The plan as a string. Its attribute `flops` is the total, and `routes` names the kernel of
      each product.

    >>> import tf_fused
    >>> tf_fused.explain("bij,jk->bik", [8, 100, 200], [200, 300])
    bij,jk->bik: [8, 100, 200] by [200, 300] gives [8, 100, 300]
      route: packed; batch 1, rows 800, columns 300, sum 200; 96,000,000 FLOPs
    total: 96,000,000 FLOPs
    """
    to_text("equation", equation)
    known = [_checked(f"shapes[{i}]", shape) for i, shape in enumerate(shapes)]
    steps = plan_pairs(equation, tuple(known))
    copies = only_copies(*spell_out(equation, known))
    known.append(())
    lines, routes, total = [], [], 0
    for step in steps:
        first, second = known[step.first], known[step.second]
        terms, output = spell_out(step.equation, [first, second])
        pairs = list(zip("".join(terms), first + second, strict=True))
        sizes = {letter: size for letter, size in pairs if size != 1}
        known.append(tuple(sizes.get(letter, 1) for letter in output))
        loops = _core.plan_einsum(step.equation, first, second)
        route = loops.pop("route")
        routes.append("copy" if copies else route)
        flops = 0 if copies else 2 * math.prod(math.prod(group) for group in loops.values())
        total += flops
        listed = ", ".join(f"{name} {'x'.join(map(str, g)) or 1}" for name, g in loops.items())
        lines += [
            f"{step.equation}: {list(first)} by {list(second)} gives {list(known[-1])}",
            f"  route: {routes[-1]}; {listed}; {flops:,} FLOPs",
        ]
    explanation = Explanation("\n".join([*lines, f"total: {total:,} FLOPs"]))
    explanation.flops, explanation.routes = total, tuple(routes)
    return explanation


def _checked(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(size.__index__() for size in shape)
    except (TypeError, AttributeError, ValueError):
        raise TypeError(f"{name} is {shape!r}, but must be a sequence of known sizes") from None
    if not all(0 <= size < 2**63 for size in sizes):
        raise ValueError(f"{name} is {list(sizes)}, but sizes must be from 0 to 2^63 - 1")
    return sizes
