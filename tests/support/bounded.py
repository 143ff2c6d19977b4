"""Makes sizes that XLA knows only a bound for."""

import numpy as np
import tensorflow as tf


def compiled(function):
    """Calls `function(zero, *arguments)` under XLA, which cannot know that `zero` is 0.

    An integer argument would not do, since TensorFlow compiles for its value.
    """

    def with_zero(flags, *arguments):
        return function(tf.shape(tf.where(flags))[0], *arguments)

    program = tf.function(with_zero, jit_compile=True, autograph=False)
    return lambda *arguments: program(tf.zeros([8], tf.bool), *arguments)


def along(axes, x, zero, room=2):
    """`x` itself, but with bounded sizes along `axes`, and NaNs between them and their bounds."""
    axes = list(axes)
    if not axes:
        return x
    padding = [[0, room * (axis in axes)] for axis in range(x.shape.rank)]
    slices = [slice(size + zero if axis in axes else None) for axis, size in enumerate(x.shape)]
    return tf.pad(x, padding, constant_values=np.nan)[tuple(slices)]
