"""Trains a small attention model on one machine or many. It learns to sort sequences of digits.

Start one copy on each machine, with the cluster and that copy's place in TF_CONFIG:

    TF_CONFIG='{"cluster": {"worker": ["first:2222", "second:2222"]},
                "task": {"type": "worker", "index": 0}}' python examples/multi_worker.py

Without TF_CONFIG it runs alone. Either way it sees the same batches and reaches the same weights.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from absl import app, flags
from cluster import make_strategy

import tf_fused

_STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 64, "Sequences in a step, over all workers.", lower_bound=1)
_WEIGHTS = flags.DEFINE_string("weights", None, "Write the trained weights to this .npz file.")

DIGITS, LENGTH, CHANNELS, HEADS = 10, 8, 32, 4
LEARNING_RATE = 0.5
LAYOUT = tf_fused.BlockLayout([[True, False], [True, True]], CHANNELS // 2)


class Sorter(tf.Module):
    def __init__(self) -> None:
        super().__init__()
        random = np.random.default_rng(0)

        def variable(*shape: int, scale: float = CHANNELS**-0.5) -> tf.Variable:
            return tf.Variable(scale * random.standard_normal(shape), dtype=tf.float32)

        self.embedding = variable(DIGITS, CHANNELS, scale=1)
        self.positions = variable(LENGTH, CHANNELS, scale=1)
        self.qkv_kernel = variable(CHANNELS, 3 * CHANNELS)
        self.position_bias = variable(HEADS, LENGTH, LENGTH)
        self.output_kernel = variable(HEADS, CHANNELS // HEADS, CHANNELS)
        self.blocks = variable(LAYOUT.num_blocks, LAYOUT.block_size, LAYOUT.block_size)
        self.layer_scale = variable(CHANNELS, scale=1)
        self.classes = variable(DIGITS, CHANNELS)
        self.score_weight = variable(CHANNELS, scale=0.5)

    def __call__(self, digits: tf.Tensor) -> tf.Tensor:
        """`[batch, LENGTH]` to the logits `[batch * LENGTH, DIGITS]`."""
        x = tf_fused.index_select_cat([self.embedding], [tf.reshape(digits, [-1])])
        x = tf.reshape(x, [-1, LENGTH, CHANNELS]) + self.positions
        q, k, v, x = tf_fused.qkv_projection(
            x, self.qkv_kernel, num_heads=HEADS, with_residual=True
        )
        heads = tf_fused.attention(q, k, v, self.position_bias)
        x += tf_fused.einsum("blhd,hdc->blc", heads, self.output_kernel)
        hidden = tf.nn.gelu(tf_fused.block_einsum("blc,cf->blf", x, self.blocks, b_layout=LAYOUT))
        x = tf_fused.scaled_index_add(x, tf.range(tf.shape(x)[0]), hidden, self.layer_scale)
        tokens = tf.reshape(x, [-1, CHANNELS])
        return tf_fused.additive_scores(tokens, self.classes, self.score_weight)


def train(strategy: tf.distribute.Strategy) -> Sorter:
    with strategy.scope():
        model = Sorter()
    variables = model.trainable_variables

    def replica_gradients(batch: tf.Tensor) -> list[tf.Tensor]:
        replica = tf.distribute.get_replica_context()
        digits = batch[replica.replica_id_in_sync_group :: replica.num_replicas_in_sync]
        with tf.GradientTape() as tape:
            labels = tf.reshape(tf.sort(digits), [-1])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(digits))
            loss = tf.reduce_sum(losses) / (_BATCH.value * LENGTH)
        return [loss, *tape.gradient(loss, variables)]

    @tf.function
    def step(batch: tf.Tensor) -> tf.Tensor:
        shares = strategy.run(replica_gradients, (batch,))
        loss, *gradients = (strategy.reduce("SUM", share, axis=None) for share in shares)
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.assign_sub(LEARNING_RATE * gradient)
        return loss

    random = np.random.default_rng(1)
    for done in range(1, _STEPS.value + 1):
        loss = step(tf.constant(random.integers(DIGITS, size=(_BATCH.value, LENGTH)), tf.int32))
        if done in (1, _STEPS.value) or done % 50 == 0:
            print(f"step {done}: loss {float(loss):.4f}", flush=True)
    return model


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"unexpected argument '{arguments[1]}'")
    strategy = make_strategy()
    print(f"replicas: {strategy.num_replicas_in_sync}")
    model = train(strategy)
    if _WEIGHTS.value:
        np.savez(_WEIGHTS.value, *(variable.numpy() for variable in model.trainable_variables))


if __name__ == "__main__":
    app.run(main)
