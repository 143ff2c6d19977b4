"""What a benchmark program hands to the harness."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    trained: bool = True
    # The standard deviation of its random values, unless `values` gives them.
    scale: float = 1.0
    values: np.ndarray | None = None
    # Whether its first axis is the batch axis of the result.
    batched: bool = False

    def make(self, dtype: tf.DType, random: tf.random.Generator) -> tf.Tensor:
        if self.values is None:
            return tf.cast(random.normal(self.shape, stddev=self.scale), dtype)
        values = tf.constant(self.values)
        return tf.cast(values, dtype) if values.dtype.is_floating else values


def given(values: np.ndarray, batched: bool = False) -> Input:
    return Input(values.shape, trained=False, values=values, batched=batched)


@dataclasses.dataclass(frozen=True)
class Cost:
    """The least that one direction must do."""

    flops: float = 0
    elements_moved: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.flops + other.flops, self.elements_moved + other.elements_moved)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    inputs: Sequence[Input]
    fused: Callable[..., Any]
    stock: Callable[..., Any]
    forward: Cost
    backward: Cost
    # Other ways to write the stock version. Each baseline uses whichever is fastest for it.
    other_stock: Sequence[Callable[..., Any]] = ()
    # Whether bfloat16 can use dot-product instructions, which have their own ceiling.
    has_products: bool = True
    # The elements of the largest temporary that the stock version makes.
    stock_temporary: int = 0
    # What an unfused version moves, if the program reports bandwidth.
    unfused: tuple[Cost, Cost] | None = None
    # The stock version's own inputs, if it works on other tensors. It then needs `exact`.
    stock_inputs: Sequence[Input] | None = None
    # What the fused version must equal, where the stock one computes something else.
    exact: Callable[..., Any] | None = None
    # The same job on PyTorch tensors.
    torch: Callable[..., Any] | None = None
    # Names of the trained inputs, to report each gradient on a line of its own.
    separate_gradients: Sequence[str] = ()
