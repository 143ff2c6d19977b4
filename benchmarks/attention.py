"""Benchmarks tf_fused.attention.

--shape=B,N,L,H,D runs Evoformer attention on [B, N, L, H, D], with a mask bias and a trained
pair bias.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import harness
import numpy as np
import tensorflow as tf
from absl import flags
from workload import Cost, Input, Workload, given

import tf_fused

_BATCHES = flags.DEFINE_list("batches", "1,2,4,8,16", "The batch sizes of the evoformer sweep.")
flags.register_validator(
    _BATCHES, lambda sizes: all(s.isdigit() and int(s) for s in sizes), "must be positive integers"
)

# Hides a key in every type, float16 included.
_VERY_NEGATIVE = -3e4


def _workload(
    name: str,
    shape: tuple[int, ...],
    biases: Sequence[Input] = (),
    *,
    keys: int | None = None,
    padding: bool = False,
    causal: bool = False,
    dropout_rate: float = 0.0,
) -> Workload:
    *leading, queries, heads, size = shape
    keys = keys or queries
    key_shape = (*leading, keys, heads, size)
    inputs = [Input(s, batched=True) for s in (shape, key_shape, key_shape)] + list(biases)
    visible = (queries + 1) / (2 * queries) if causal else 1.0
    if padding:
        lengths = np.random.default_rng(0).integers(keys // 2, keys + 1, leading)
        mask = np.arange(keys) < lengths[..., None, None, None]
        inputs.append(given(mask, batched=True))
        visible *= mask.mean()

    def split(terms: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
        return (terms[:-1], terms[-1]) if padding else (terms, None)

    def call(ops: Any, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        biases, mask = split(terms)
        options = {"causal": causal, "dropout_rate": dropout_rate}
        return ops.attention(q, k, v, biases, mask=mask, seed=[1, 2], **options)

    def stock(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        biases, mask = split(terms)
        logits = tf.einsum("...qhd,...khd->...hqk", q * size**-0.5, k)
        for bias in biases:
            logits += bias
        if causal:
            mask = tf.range(queries)[:, None] >= tf.range(keys)
        if mask is not None:
            logits += tf.cast(~mask, q.dtype) * _VERY_NEGATIVE
        weights = tf.nn.softmax(logits)
        if dropout_rate:
            weights = tf.nn.dropout(weights, dropout_rate)
        return tf.einsum("...hqk,...khd->...qhd", weights, v)

    def with_torch(q: Any, k: Any, v: Any, *terms: Any) -> Any:
        import torch

        biases, mask = split(terms)
        # PyTorch's fused kernel takes one leading dimension and one bias.
        if biases:
            mask = sum(biases[1:], biases[0]).expand(*leading, heads, queries, keys)
            mask = mask.flatten(0, -4)
        q, k, v = (x.flatten(0, -4).transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, mask, dropout_rate, causal).transpose(1, 2).reshape(shape)

    logits = math.prod(leading) * heads * queries * keys
    product = 2 * logits * size * visible
    moved = 2 * math.prod(shape) + 2 * math.prod(key_shape)
    return Workload(
        name,
        inputs,
        lambda *tensors: call(tf_fused, *tensors),
        stock,
        forward=Cost(2 * product, moved),
        backward=Cost(5 * product, 2 * moved),
        stock_temporary=logits,
        exact=(lambda *tensors: call(tf_fused.reference, *tensors)) if dropout_rate else None,
        torch=with_torch,
    )


def _mask_bias(shape: tuple[int, ...], batched: bool = True) -> Input:
    hidden = np.random.default_rng(0).random(shape) < 0.1
    hidden[..., 0] = False
    return given(np.where(hidden, _VERY_NEGATIVE, 0).astype(np.float32), batched)


def _evoformer(name: str, *shape: int) -> Workload:
    """Rows of `[..., N, L, H, D]` share a trained pair bias, and each has its own mask bias."""
    *outer, rows, length, heads, _ = shape
    pair = Input((*outer, 1, heads, length, length), batched=bool(outer))
    return _workload(name, shape, [_mask_bias((*outer, rows, 1, 1, length)), pair])


def workloads() -> list[Workload]:
    if shape := harness.custom_shape("B,N,L,H,D"):
        return [_evoformer("custom", *shape)]
    swin_biases = [Input((3, 49, 49)), _mask_bias((64, 1, 49, 49), batched=False)]
    return [
        *(
            _evoformer("evoformer" if b == "1" else f"evoformer_b{b}", int(b), 256, 256, 4, 32)
            for b in _BATCHES.value
        ),
        _evoformer("msa_rows", 128, 256, 8, 32),
        _evoformer("triangle", 384, 384, 4, 32),
        _evoformer("extra_msa", 1024, 256, 8, 8),
        _evoformer("odd_sizes", 100, 300, 5, 20),
        _workload("swin", (32, 64, 49, 3, 32), swin_biases),
        _workload("t5", (8, 512, 8, 64), [Input((8, 512, 512))]),
        _workload("bert", (8, 128, 12, 64), padding=True, dropout_rate=0.1),
        _workload("causal", (1, 2048, 12, 64), causal=True),
        _workload("decode", (1, 1, 12, 64), keys=512),
    ]


if __name__ == "__main__":
    harness.main(workloads)
