"""Replaces the random draws of a stock dropout by a seed, from which our op draws.

Throughout, `noise` is the stock op that makes the draws.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_fused.fusion.tracing import private

UNIFORM = ("RandomUniform", "StatelessRandomUniformV2")


def seed_like(noise: tf.Operation) -> tf.Tensor:
    """Makes a seed of two integers that repeats whenever the draws of `noise` would."""
    if noise.type == "StatelessRandomUniformV2":
        key, counter = (tf.bitcast(x, tf.int64) for x in noise.inputs[1:3])
        return tf.stack([key[0], tf.reduce_sum(counter)])
    seeds = {name: noise.get_attr(name) for name in ("seed", "seed2")}
    bounds = {"minval": np.int64(0), "maxval": np.int64(tf.int64.max)}
    return tf.raw_ops.RandomUniformInt(shape=[2], **bounds, **seeds)


def retire(noise: tf.Operation, seed: tf.Tensor) -> None:
    """Marks `noise` as replaced, and takes its work away.

    A stateful op runs even if nothing reads it, so it is given an empty shape.
    """
    noise.is_retired = True
    if noise.type == "RandomUniform":
        shape, draws = noise.inputs[0], noise.outputs[0]
        private.redirect(draws, tf.random.stateless_uniform(shape, seed, dtype=draws.dtype))
        private.set_input(noise, 0, tf.zeros(shape.shape, shape.dtype))


def is_repeated(
    noise: tf.Operation, ops: Sequence[tf.Operation], formula: Callable[[tf.Tensor], int]
) -> bool:
    """Whether another stock op draws the same numbers as `noise`, as in recomputing by hand.

    If such an op has been replaced already, this returns False: `noise` must then be replaced too,
    so that the two go on matching.
    """
    twins = [
        op
        for op in ops
        if op.type == noise.type == "StatelessRandomUniformV2"
        and op is not noise
        and op.outputs[0].shape.is_compatible_with(noise.outputs[0].shape)
        and all(formula(op.inputs[i]) == formula(noise.inputs[i]) for i in (1, 2))
    ]
    return bool(twins) and not any(hasattr(op, "is_retired") for op in twins)


def lies_in_a_custom_gradient(
    first: tf.Operation, last: tf.Operation, ops: Sequence[tf.Operation]
) -> bool:
    """Whether a `tf.custom_gradient` may enclose the ops `first` to `last`, and trace them again.

    A custom gradient shows in the graph only as an `IdentityN` at its end, which reads its results
    and its arguments. Its own ops were made between those.
    """
    start, end = private.position_of(first), private.position_of(last)
    for op in ops:
        if op.type == "IdentityN" and private.has_own_gradient(op):
            made = [private.position_of(x.op) for x in op.inputs]
            if end <= max(made) and (min(made) < start or not _reads_an_argument(op, min(made))):
                return True
    return False


def _reads_an_argument(identity: tf.Operation, earliest: int) -> bool:
    """Whether an input of `identity` is computed from another, which is then an argument.

    Without an argument, nothing shows where the custom gradient began.
    """
    inputs = set(map(id, identity.inputs))
    pending, seen = [x.op for x in identity.inputs], set()
    while pending:
        op = pending.pop()
        if op not in seen and private.position_of(op) >= earliest:
            seen.add(op)
            # The `IdentityN` also reads the handles of variables, which are not arguments.
            if any(id(x) in inputs and x.dtype != tf.resource for x in op.inputs):
                return True
            pending += [x.op for x in op.inputs]
    return len(inputs) < len(identity.inputs)
