"""Compares a function before and after `fuse`."""

import numpy as np
import tensorflow as tf

import tf_fused


def random(*shape, seed=0, dtype=tf.float32):
    return tf.cast(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def results_and_gradients(function, inputs):
    floats = [x for x in inputs if x.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        results = tf.nest.flatten(function(*inputs))
    upstreams = [tf.cast(tf.random.stateless_normal(tf.shape(x), [1, 2]), x.dtype) for x in results]
    gradients = tape.gradient(results, floats, upstreams, tf.UnconnectedGradients.ZERO)
    return results + list(map(tf.convert_to_tensor, gradients))


def live_ops(graph):
    """Those that a result, or an op with state, depends on."""
    roots = [op for op in graph.get_operations() if op.op_def.is_stateful]
    live, pending = set(), roots + [x.op for x in graph.outputs]
    while pending:
        if (op := pending.pop()) not in live:
            live.add(op)
            pending += [x.op for x in op.inputs]
    return live


def traced(function, inputs, known=True, **options):
    """Unless sizes are `known`, only the last of each input is."""
    shapes = [x.shape if known else [None] * (x.shape.rank - 1) + [*x.shape[-1:]] for x in inputs]
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]
    return tf.function(function, specs, autograph=False, **options)


def fused_graph(function, inputs, known=True):
    return tf_fused.fuse(traced(function, inputs, known)).get_concrete_function().graph


def assert_same(actual, expected, tolerance=2e-5):
    for a, e in zip(actual, expected, strict=True):
        assert a is not None
        a, e = (np.asarray(x).astype(float) for x in (a, e))
        assert a.shape == e.shape
        np.testing.assert_allclose(a, e, atol=tolerance * np.nan_to_num(np.abs(e)).max(initial=1))


def assert_unchanged(function, inputs, fused=True, known=True, tolerance=2e-5, **options):
    """Returns the ops that run after `fuse`."""
    rewritten = tf_fused.fuse(traced(function, inputs, known, **options))
    assert_same(
        results_and_gradients(rewritten, inputs), results_and_gradients(function, inputs), tolerance
    )
    ops = live_ops(rewritten.get_concrete_function().graph)
    types = {op.type for op in ops}
    assert ("TfFusedAttention" in types, "Softmax" in types) == (fused, not fused)
    return ops
