"""The ops that are checked and timed. A new op is one more row of `ROWS`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tf_fused
from tf_fused.self_check import stock

Shapes = list[tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Row:
    """One op: how to call it, at which shapes, and the stock versions that it is timed against."""

    name: str
    # Calls the op. It takes `tf_fused` or its `reference`, and then a float tensor for each shape.
    call: Callable[..., Any]
    checked_shapes: Shapes
    # Returns the shapes for a multiple of the batch. At 1, stock ops take about 0.1 s on two cores.
    timed_shapes: Callable[[int], Shapes]
    # Ways to get the same result from stock ops, as a skilled user would. The fastest is reported.
    stock: Sequence[Callable[..., Any]]
    # Converts the op's inputs to those of the stock versions, before the timing starts.
    to_stock_inputs: Callable[..., Sequence[tf.Tensor]] = lambda *inputs: inputs


def _some_rows(count: int, x: tf.Tensor) -> np.ndarray:
    """Returns `count` shuffled indices of rows of `x`, of which the last repeats the first."""
    index = np.random.default_rng(0).permutation(x.shape[0])[:count]
    return np.append(index[:-1], index[0]).astype(np.int32)


def _most_rows(*sources: tf.Tensor) -> list[np.ndarray]:
    return [_some_rows(x.shape[0] * 3 // 4, x) for x in sources]


def _layout(x: tf.Tensor, blocks: tf.Tensor) -> tf_fused.BlockLayout:
    """Returns a square layout as wide as `x`, with a random place for each of `blocks`."""
    side = x.shape[-1] // blocks.shape[-1]
    order = np.random.default_rng(0).permutation(side * side).reshape(side, side)
    return tf_fused.BlockLayout(order < blocks.shape[0], blocks.shape[-1])


def _attend_in_two_parts(ops: Any, q: Any, k: Any, v: Any, sinks: Any) -> tf.Tensor:
    first = ops.attention(q, k[:, :30], v[:, :30], sinks=sinks, return_logsumexp=True)
    second = ops.attention(q, k[:, 30:], v[:, 30:], return_logsumexp=True)
    return ops.merge_attention(*zip(first, second, strict=True))[0]


def _alibi_options(ops: Any, q: tf.Tensor) -> dict[str, Any]:
    _, length, heads, _ = q.shape
    return {
        "relative_bias": ops.alibi_relative_bias(heads, length - 1),
        "segment_ids": np.arange(length) * 3 // length,
        "soft_cap": 2,
    }


def _labels(hidden: tf.Tensor, kernel: tf.Tensor) -> np.ndarray:
    return np.random.default_rng(0).integers(kernel.shape[1], size=hidden.shape[:-1])


def _language_loss(ops: Any, hidden: Any, kernel: Any, bias: Any) -> tf.Tensor:
    return ops.linear_cross_entropy(hidden, kernel, _labels(hidden, kernel), bias)


def _two_experts(x: tf.Tensor, kernels: tf.Tensor) -> np.ndarray:
    return np.random.default_rng(0).integers(kernels.shape[0], size=(x.shape[0], 2))


_SHORT_SEQUENCES: Shapes = [(1, 70, 4, 24)] * 3
_WINDOW = (40, 9)


def _long_sequences(batch: int) -> Shapes:
    return [(batch, 1024, 8, 64)] * 3


ROWS = [
    Row(
        "attention",
        lambda ops, q, k, v, bias: ops.attention(q, k, v, bias, causal=True),
        [(2, 70, 4, 24), (2, 70, 2, 24), (2, 70, 2, 16), (4, 70, 70)],
        lambda n: [*[(4 * n, 512, 8, 64)] * 3, (8, 512, 512)],
        [stock.causal_attention],
    ),
    Row(
        "merge_attention",
        _attend_in_two_parts,
        [*_SHORT_SEQUENCES, (4,)],
        lambda n: [*_long_sequences(n), (8,)],
        [stock.attention_with_sinks],
    ),
    Row(
        "t5_relative_bias",
        lambda ops, q, k, v, weights: ops.attention(
            q, k, v, relative_bias=ops.t5_relative_bias(weights, 20), window=_WINDOW
        ),
        [*_SHORT_SEQUENCES, (16, 4)],
        lambda n: [*[(8 * n, 256, 8, 64)] * 3, (16, 8)],
        [
            lambda q, k, v, weights: stock.windowed_attention(
                q, k, v, tf_fused.reference.t5_relative_bias(weights, 20), _WINDOW
            )
        ],
    ),
    Row(
        "alibi_relative_bias",
        lambda ops, q, k, v: ops.attention(q, k, v, **_alibi_options(ops, q)),
        _SHORT_SEQUENCES,
        _long_sequences,
        [lambda q, k, v: stock.packed_attention(q, k, v, **_alibi_options(tf_fused.reference, q))],
    ),
    Row(
        "qkv_projection",
        lambda ops, *inputs: ops.qkv_projection(*inputs, num_heads=8, heads_first=True),
        [(2, 15, 40), (40, 120), (120,)],
        lambda n: [(4 * n, 512, 768), (768, 2304), (2304,)],
        [functools.partial(f, heads=8) for f in (stock.one_projection, stock.three_projections)],
    ),
    Row(
        "einsum",
        lambda ops, a, b: ops.einsum("bik,kbj->bij", a, b),
        [(3, 20, 33), (33, 3, 70)],
        lambda n: [(32 * n, 512, 256), (256, 32 * n, 512)],
        [functools.partial(tf.einsum, "bik,kbj->bij")],
    ),
    Row(
        "block_einsum",
        lambda ops, x, blocks: ops.block_einsum(
            "tc,ck->tk", x, blocks, b_layout=_layout(x, blocks)
        ),
        [(20, 48), (4, 16, 16)],
        # The layout keeps one block in ten, and is timed against the dense product.
        lambda n: [(512 * n, 2048), (410, 32, 32)],
        [tf.matmul],
        lambda x, blocks: [x, _layout(x, blocks).unpack(blocks)],
    ),
    Row(
        "scaled_index_add",
        lambda ops, x, source, scaling: ops.scaled_index_add(
            x, _some_rows(source.shape[0], x), source, scaling, 0.5
        ),
        [(5, 3, 40), (3, 3, 40), (40,)],
        lambda n: [(48 * n, 256, 1024), (36 * n, 256, 1024), (1024,)],
        [
            lambda x, source, scaling: tf.tensor_scatter_nd_add(
                x, _some_rows(source.shape[0], x)[:, None], 0.5 * scaling * source
            )
        ],
    ),
    Row(
        "index_select_cat",
        lambda ops, *sources: ops.index_select_cat(sources, _most_rows(*sources)),
        [(4, 50), (3, 4, 9)],
        lambda n: [(32 * n, 256, 1024), (128 * n, 48, 1024)],
        [lambda *sources: stock.gather_and_join(sources, _most_rows(*sources))],
    ),
    Row(
        "additive_scores",
        lambda ops, *inputs: ops.additive_scores(*inputs),
        [(2, 5, 40), (2, 9, 40), (40,), (40,)],
        lambda n: [(16 * n, 48, 512), (16 * n, 48, 512), (512,), (512,)],
        [stock.additive_scores_by_product, stock.additive_scores_by_sum],
    ),
    Row(
        "linear_cross_entropy",
        _language_loss,
        [(2, 35, 8), (8, 700), (700,)],
        lambda n: [(2 * n, 512, 128), (128, 16_000), (16_000,)],
        [lambda x, kernel, bias: stock.cross_entropy(x, kernel, bias, _labels(x, kernel))],
    ),
    Row(
        "expert_matmul",
        lambda ops, x, kernels, biases: ops.expert_matmul(
            x, kernels, _two_experts(x, kernels), biases
        ),
        [(35, 1, 24), (16, 24, 40), (16, 40)],
        lambda n: [(4096 * n, 1, 512), (16, 512, 1024), (16, 1024)],
        [
            lambda x, kernels, biases: stock.expert_by_expert(
                x, kernels, biases, _two_experts(x, kernels)
            )
        ],
    ),
]
