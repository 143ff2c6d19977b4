"""The formula of the fused program, as a graph of values.

Each value broadcasts to `[tokens, slots, channels]`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tf_fused.fusion.analysis.axes import Axis, View


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that the stock ops go on making, such as the tokens or the routing weights."""

    view: View
    channels: Axis


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A function in stock ops, which treats each slot on its own."""

    function: Callable[..., Any]
    inputs: Sequence[Value]


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """One call of the op: `x` times each slot's kernel, from `channels` to `outputs`."""

    x: Value
    kernels: View
    channels: Axis
    outputs: Axis
    is_transposed: bool
    # Whether the kernels must be copied, as the op cannot read their axes in this order.
    is_copied: bool
    biases: View | None = None


Value: TypeAlias = Operand | Step | Product
