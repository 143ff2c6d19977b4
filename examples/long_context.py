"""Trains on one long sequence, of which each replica holds only a shard.

The shards of keys go round one at a time. A replica attends to each with its own queries, and
`merge_attention` joins the parts. Start it like multi_worker.py, or with --cpu_devices=4.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags
from cluster import make_strategy

import tf_fused

_LENGTH = flags.DEFINE_integer("length", 4096, "Tokens, over all replicas.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 20, "Training steps.", lower_bound=1)
_CHECK = flags.DEFINE_bool("check", True, "Compare the last step with one call over all tokens.")

DIGITS, CHANNELS, HEADS, REACH = 10, 32, 4, 8
LEARNING_RATE, TOLERANCE = 2.0, 1e-4


def sharded_attention(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, *, sinks: tf.Tensor, **options: Any
) -> tf.Tensor:
    """Attention over the whole sequence, from this replica's shard of it."""
    replica = tf.distribute.get_replica_context()
    own, shard = replica.replica_id_in_sync_group, query.shape[-3]
    parts = []
    for owner in range(replica.num_replicas_in_sync):
        # A sum to which only the owner adds is a broadcast that has a gradient.
        sent = tf.stack([key, value]) * tf.cast(tf.equal(own, owner), key.dtype)
        keys, values = tf.unstack(replica.all_reduce("SUM", sent))
        parts.append(
            tf_fused.attention(
                query,
                keys,
                values,
                query_offset=(own - owner) * shard,
                sinks=sinks if owner == 0 else None,
                return_logsumexp=True,
                **options,
            )
        )
    return tf_fused.merge_attention(*zip(*parts, strict=True))[0]


def loss_and_gradients(
    weights: list[tf.Variable], digits: tf.Tensor, labels: tf.Tensor, sharded: bool
) -> list[tf.Tensor]:
    embedding, kernel, table, sinks, classes = weights
    attend = sharded_attention if sharded else tf_fused.attention
    with tf.GradientTape() as tape:
        x = tf.one_hot(digits, DIGITS) @ embedding
        projected = tf_fused.qkv_projection(x, kernel, num_heads=HEADS)
        heads = attend(*projected, causal=True, relative_bias=REACH * table, sinks=sinks)
        logits = tf_fused.einsum("lhd,hdc->lc", heads, classes)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        loss = tf.reduce_sum(losses) / _LENGTH.value
    return [loss, *tape.gradient(loss, weights)]


def main(arguments: list[str]) -> int:
    strategy = make_strategy()
    replicas = strategy.num_replicas_in_sync
    if len(arguments) > 1 or _LENGTH.value % replicas:
        raise app.UsageError(f"give only flags, and a --length that {replicas} replicas can share")
    print(f"replicas: {replicas}")
    random = np.random.default_rng(0)
    shapes = [(DIGITS, CHANNELS), (CHANNELS, 3 * CHANNELS), (HEADS, 2 * REACH + 1), (HEADS,)]
    shapes.append((HEADS, CHANNELS // HEADS, DIGITS))
    with strategy.scope():
        weights = [tf.Variable(0.3 * random.normal(size=x), dtype=tf.float32) for x in shapes]
    # The task is to repeat the digit that came three places earlier.
    sequence = random.integers(DIGITS, size=_LENGTH.value + 3)
    digits, labels = tf.constant(sequence[3:]), tf.constant(sequence[:-3])

    def on_a_replica() -> list[tf.Tensor]:
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        own_digits, own_labels = (tf.reshape(x, [replicas, -1])[own] for x in (digits, labels))
        return loss_and_gradients(weights, own_digits, own_labels, sharded=True)

    @tf.function
    def on_all_replicas() -> list[tf.Tensor]:
        return [strategy.reduce("SUM", share, axis=None) for share in strategy.run(on_a_replica)]

    for step in range(1, _STEPS.value + 1):
        loss, *gradients = on_all_replicas()
        print(f"step {step}: loss {float(loss):.4f}", flush=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.assign_sub(LEARNING_RATE * gradient)
    if not _CHECK.value:
        return 0
    copies = [tf.Variable(weight.numpy()) for weight in weights]
    pairs = zip(on_all_replicas(), loss_and_gradients(copies, digits, labels, False), strict=True)
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    print(f"loss and gradients differ from a single call's by {error:.0e}")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    app.run(main)
