"""The versions of a workload that are timed against each other."""

from __future__ import annotations

import dataclasses
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from benchmarks.peers.peer import REQUIREMENTS
from benchmarks.workloads.workload import Workload

BASELINES = ("stock", "xla")
FUSED = ("fused", "fused_xla")
PEERS = tuple(REQUIREMENTS)
NAMES = (*FUSED, *BASELINES, *PEERS)


@dataclasses.dataclass(frozen=True)
class Contender:
    """Each function returns a flat list of finished tensors: results, then any gradients."""

    forward: Callable[[], list[Any]]
    both: Callable[[], list[Any]]


def with_gradients(function: Callable[..., Any], trained: Sequence[int]) -> Callable[..., Any]:
    def both(inputs: list[tf.Tensor], upstreams: list[tf.Tensor]) -> list[tf.Tensor]:
        sources = [inputs[i] for i in trained]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = tf.nest.flatten(function(*inputs))
        gradients = tape.gradient(results, sources, upstreams)
        return results + [tf.convert_to_tensor(gradient) for gradient in gradients]

    return both


def finished(tensors: Any) -> list[tf.Tensor]:
    """XLA returns before it is done. Looking at a tensor's memory waits, and copies nothing."""
    tensors = tf.nest.flatten(tensors)
    for tensor in tensors:
        tensor._numpy()
    return tensors


def make(
    name: str,
    workload: Workload,
    inputs: list[tf.Tensor],
    upstreams: list[tf.Tensor],
    trained: Sequence[int],
) -> Contender:
    functions = [workload.fused] if name in FUSED else [workload.stock, *workload.other_stock]

    def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], list[Any]]:
        traced = tf.function(function, jit_compile=name.endswith("xla"), autograph=False)
        return lambda: finished(traced(*arguments))

    return Contender(
        _fastest([compiled(function, *inputs) for function in functions]),
        _fastest([compiled(with_gradients(f, trained), inputs, upstreams) for f in functions]),
    )


def _fastest(calls: list[Callable[[], list[Any]]]) -> Callable[[], list[Any]]:
    if len(calls) == 1:
        return calls[0]
    return min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=3)))
