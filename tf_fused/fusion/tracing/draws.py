"""Hands a stock op's random draws over to a fused op, which draws from a seed."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fused.fusion.tracing import private

UNIFORM = ("RandomUniform", "StatelessRandomUniformV2")


def seed_like(noise: tf.Operation) -> tf.Tensor:
    """Two integers that repeat whenever the draws of `noise` would."""
    if noise.type == "StatelessRandomUniformV2":
        key, counter = (tf.bitcast(x, tf.int64) for x in noise.inputs[1:3])
        return tf.stack([key[0], tf.reduce_sum(counter)])
    seeds = {name: noise.get_attr(name) for name in ("seed", "seed2")}
    bounds = {"minval": tf.constant(0, tf.int64), "maxval": tf.constant(tf.int64.max, tf.int64)}
    return tf.raw_ops.RandomUniformInt(shape=[2], **bounds, **seeds)


def retire(noise: tf.Operation, seed: tf.Tensor) -> None:
    """An op with state runs even if nothing reads it, so it is left with nothing to draw."""
    if noise.type == "RandomUniform":
        shape, draws = noise.inputs[0], noise.outputs[0]
        private.redirect(draws, tf.random.stateless_uniform(shape, seed, dtype=draws.dtype))
        private.set_input(noise, 0, tf.zeros(shape.shape, shape.dtype))


def lies_in_a_custom_gradient(
    first: tf.Operation, last: tf.Operation, ops: Sequence[tf.Operation]
) -> bool:
    """Such a function may compute the ops from `first` to `last` again, in its gradient."""
    start, end = private.position_of(first), private.position_of(last)
    # It ends in one op that reads its results and its arguments.
    for op in ops:
        if op.type == "IdentityN":
            made = [private.position_of(x.op) for x in op.inputs]
            if min(made) < start and end <= max(made):
                return True
    return False
