"""The tiny cases that `_first_use` checks. Together they launch every compiled CUDA kernel.

Where sizes select among an op's kernels, its cases cover all of them, because a trace may not know
its sizes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused import reference
from tf_fused._core import MAX_GPU_HEAD_SIZE
from tf_fused.base import _arguments, _attention_arguments
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._hiding import Hiding
from tf_fused.base._library import raw_ops
from tf_fused.reference import _block_layout as reference_layout
from tf_fused.reference._attention import attention_with_hiding

_Shape = tuple[int, ...]

# Attention is compiled once for each of these head sizes; see `WithTiling` in its tiling.cuh.
HEAD_SIZES = (32, 64, 128, MAX_GPU_HEAD_SIZE)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One case: the shapes of its float inputs, and two functions that must agree on them.

    `native` runs no stock op, so that a failure can only be the kernels'.
    """

    shapes: Sequence[_Shape]
    native: Callable[..., Any]
    reference: Callable[..., Any]


def padded_head_size(size: int) -> int:
    """The head size of the compiled kernel that serves heads of `size`."""
    return next(padded for padded in HEAD_SIZES if size <= padded)


def trials_of(op: str, head_size: int, option: str | None) -> Sequence[Trial]:
    """The cases that check one variant of an op. Only attention has head sizes and options."""
    if op != "attention":
        return TRIALS[op]
    if option is None:
        # The first has whole tiles and a partial one. The second has one query, as in decoding, so
        # several thread blocks share out the keys.
        return [_attention(_LENGTH, _LENGTH, head_size), _attention(1, 520, head_size)]
    # This head size needs padding, and leaves the rows unaligned.
    trials = [_attention(_LENGTH, _LENGTH, head_size - 3, *x) for x in ATTENTION_OPTIONS[option]]
    if option == "logsumexp":
        return [dataclasses.replace(x, native=_attend_with_logsumexp) for x in trials]
    return trials


def _attention(
    queries: int,
    keys: int,
    head_size: int,
    trained_shapes: Sequence[_Shape] = (),
    options_of: Callable[..., dict[str, Any]] = dict,
) -> Trial:
    """A case of attention in which two query heads share one key head.

    `trained_shapes` are those of further inputs whose gradients are checked, such as biases.
    `options_of` turns these inputs into keyword arguments of the op.
    """

    def native(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, *trained: tf.Tensor) -> Any:
        options = {"biases": (), **options_of(*trained)}
        arguments = _attention_arguments.attention(query, key, value, **options)
        return raw_ops.tf_fused_attention(**arguments).output

    def stock(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, *trained: tf.Tensor) -> Any:
        return attention_with_hiding(query, key, value, **{"hiding": None, **options_of(*trained)})

    shapes = [(queries, 2, head_size), *[(keys, 1, head_size)] * 2, *trained_shapes]
    return Trial(shapes, native, stock)


@tf.custom_gradient
def _attend_with_logsumexp(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> Any:
    """Attention that also returns the log-sum-exp.

    The public op finishes that in stock ops, which a trial must not run, so here NumPy does.
    """
    arguments = _attention_arguments.attention(query, key, value, (), return_logsumexp=True)
    output, statistics = raw_ops.tf_fused_attention(**arguments)
    largest, total = np.moveaxis(statistics.numpy(), -1, 0)

    def gradient(upstream: tf.Tensor, dlogsumexp: tf.Tensor) -> Any:
        return raw_ops.tf_fused_attention_grad(
            **arguments,
            output=output,
            statistics=statistics,
            upstream=upstream,
            dlogsumexp=[dlogsumexp.numpy().astype(np.float32)],
        )[:3]

    logsumexp = (largest + np.log(total)).astype(query.dtype.as_numpy_dtype)
    return (output, tf.constant(logsumexp)), gradient


def _hiding(bias: tf.Tensor, **manner: Any) -> dict[str, Any]:
    """Options that give hidden keys a finite logit. A ceiling of NaN lets no row skip them."""
    return {"mask": _HOLES, "hiding": Hiding(np.float32("nan"), [bias], **manner)}


# Longer than a tile at every head size, and no multiple of one.
_LENGTH = 70
_POSITIONS = np.arange(_LENGTH)
_HOLES = np.add.outer(_POSITIONS, _POSITIONS) % 3 > 0
_PAIRS = (_LENGTH, _LENGTH)
# Each option that selects other code, with the further arguments of `_attention` for its cases.
ATTENTION_OPTIONS: dict[str, list[tuple[Sequence[_Shape], Callable[..., dict[str, Any]]]]] = {
    # The gradients of the two trained biases come from different kernels. The third bias is an
    # array, which stays float32 beside half inputs.
    "biases": [([_PAIRS, (_LENGTH,)], lambda *trained: {"biases": [*trained, _HOLES / 4]})],
    "mask": [([], lambda: {"mask": _HOLES})],
    "window": [([], lambda: {"causal": True, "window": (40, None), "query_offset": 3})],
    "segment_ids": [([], lambda: {"segment_ids": _POSITIONS // 30})],
    "dropout": [([], lambda: {"dropout_rate": 0.25, "seed": np.array([1, 2])})],
    "relative_bias": [([(2, 9)], lambda table: {"relative_bias": table})],
    "soft_cap": [([], lambda: {"soft_cap": 1.5})],
    "sinks": [([(2,)], lambda sinks: {"sinks": sinks})],
    "logsumexp": [([], lambda: {"return_logsumexp": True})],
    "hiding": [
        ([(_LENGTH,)], functools.partial(_hiding, adds=True)),
        ([(_LENGTH,)], functools.partial(_hiding, zeroes=True, query_mask=_HOLES[0])),
    ],
}


def _einsum(equation: str, *shapes: _Shape) -> Trial:
    return Trial(
        shapes,
        lambda a, b: raw_ops.tf_fused_einsum(a=a, b=b, equation=equation),
        functools.partial(tf.einsum, equation),
    )


def _qkv_projection(tokens: int, channels: int, features: int) -> Trial:
    def native(*inputs: tf.Tensor) -> list[tf.Tensor]:
        x, kernel, bias = inputs
        arguments = _arguments.qkv_projection(x, kernel, bias, 2, False)
        return raw_ops.tf_fused_qkv_projection(**arguments)[:3]

    shapes = [(tokens, channels), (channels, 3 * features), (3 * features,)]
    return Trial(shapes, native, functools.partial(reference.qkv_projection, num_heads=2))


def _layout(block_size: int) -> BlockPattern:
    return BlockPattern([[True, False], [True, True], [False, True]], block_size)


def _block_einsum(tokens: int, size: int) -> Trial:
    layout = _layout(size)

    def native(x: tf.Tensor, blocks: tf.Tensor) -> tf.Tensor:
        _, arguments = _arguments.block_einsum("tc,ck->tk", x, blocks, (None, layout, None))
        return raw_ops.tf_fused_block_einsum(**arguments)

    stock = functools.partial(reference.block_einsum, "tc,ck->tk", b_layout=layout)
    return Trial([(tokens, 3 * size), (4, size, size)], native, stock)


def _block_softmax() -> Trial:
    """A case that packs blocks and takes their softmax. Its gradient checks unpacking too."""
    layout = _layout(16)

    def native(dense: tf.Tensor) -> tf.Tensor:
        blocks = raw_ops.tf_fused_block_pack(**_arguments.block_layout(layout, dense=dense))
        return raw_ops.tf_fused_block_softmax(**_arguments.block_layout(layout, blocks=blocks))

    def stock(dense: tf.Tensor) -> tf.Tensor:
        return reference_layout.softmax(layout, reference_layout.pack(layout, dense, None), None)

    return Trial([(48, 32)], native, stock)


def _scaled_index_add(index: np.ndarray, *scaling_shape: _Shape) -> Trial:
    def arguments(x: tf.Tensor, source: tf.Tensor, scaling: tf.Tensor | None = None) -> Any:
        return x, index, source, scaling, 0.5

    return Trial(
        [(index.max() + 1, 40), (len(index), 40), *scaling_shape],
        lambda *x: raw_ops.tf_fused_scaled_index_add(**_arguments.scaled_index_add(*arguments(*x))),
        lambda *x: reference.scaled_index_add(*arguments(*x)),
    )


def _index_select_cat(index: np.ndarray) -> Trial:
    return Trial(
        [(index.max() + 1, 40)],
        lambda x: raw_ops.tf_fused_index_select_cat(**_arguments.index_select_cat([x], [index])),
        lambda x: reference.index_select_cat([x], [index]),
    )


def _additive_scores(queries: int) -> Trial:
    return Trial(
        [(queries, 40), (9, 40), (40,), (40,)],
        lambda *inputs: raw_ops.tf_fused_additive_scores(**_arguments.additive_scores(*inputs)),
        reference.additive_scores,
    )


def _expert_matmul(
    index: np.ndarray, x_rows: int, channels: int, outputs: int, transpose_kernels: bool = False
) -> Trial:
    """A case of `expert_matmul`. Each token has `x_rows` rows of `x`: 1, or one for each choice."""

    def native(x: tf.Tensor, kernels: tf.Tensor, biases: tf.Tensor) -> tf.Tensor:
        arguments = _arguments.expert_matmul(x, kernels, index, biases, transpose_kernels)
        return raw_ops.tf_fused_expert_matmul(**arguments)

    def stock(x: tf.Tensor, kernels: tf.Tensor, biases: tf.Tensor) -> tf.Tensor:
        return reference.expert_matmul(
            x, kernels, index, biases, transpose_kernels=transpose_kernels
        )

    experts = index.max() + 1
    sides = (outputs, channels) if transpose_kernels else (channels, outputs)
    shapes = [(len(index), x_rows, channels), (experts, *sides), (experts, outputs)]
    return Trial(shapes, native, stock)


def _routing(tokens: int) -> np.ndarray:
    """An index with two choices for each token. Four in five are expert 0, the rest expert 1."""
    return (np.arange(2 * tokens).reshape(tokens, 2) % 5 == 1).astype(np.int64)


# An index of over 512 entries is sorted in runs, which another kernel merges.
_SHORT_INDEX, _LONG_INDEX = np.array([4, 0, 4], np.int32), np.arange(520) * 7 % 97

# The product kernel has four tile shapes, and takes the larger side for a dimension of over 64. One
# product of 70 by 24 by 72 and its two gradients take three of the four.
TRIALS = {
    "einsum": [
        _einsum("bik,kbj->bij", (2, 20, 33), (33, 2, 40)),
        _einsum("ik,kj->ij", (70, 24), (24, 72)),
        # A long sum is split among thread blocks, in the tiled kernel and in that for dot products.
        _einsum("ik,jk->ij", (5, 1100), (6, 1100)),
        _einsum("ik,ik->i", (3, 1100), (3, 1100)),
    ],
    "qkv_projection": [_qkv_projection(20, 40, 16), _qkv_projection(70, 24, 72)],
    "block_einsum": [_block_einsum(tokens, size) for size in (16, 72) for tokens in (20, 70)],
    "BlockLayout": [_block_softmax()],
    "scaled_index_add": [_scaled_index_add(_SHORT_INDEX, (40,)), _scaled_index_add(_LONG_INDEX)],
    "index_select_cat": [_index_select_cat(_SHORT_INDEX), _index_select_cat(_LONG_INDEX)],
    # The kernel has separate code for one query, for up to a tile of queries, and for more.
    "additive_scores": [_additive_scores(queries) for queries in (5, 3, 1)],
    "expert_matmul": [
        # One token chooses an expert twice, and no token chooses expert 1.
        _expert_matmul(np.array([[2, 0], [3, 3], [0, 2]], np.int32), 1, 24, 72),
        # With over 64 rows for each expert, the kernel takes its tall tiles.
        _expert_matmul(_routing(66), 2, 72, 20, transpose_kernels=True),
        # A long sum is split: first that over the channels, then that over one expert's rows.
        _expert_matmul(_routing(2), 1, 1030, 6),
        _expert_matmul(_routing(515), 1, 5, 6),
    ],
}
