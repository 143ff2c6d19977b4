"""What `fuse` assumes of the private API of `tf.function`. A failure names what has changed."""

import tensorflow as tf

from tf_fused.frontends import _private


def test_the_options_of_a_function_are_read():
    options = {
        "input_signature": (tf.TensorSpec([]),),
        "autograph": False,
        "jit_compile": True,
        "reduce_retracing": True,
    }
    assert _private.options_of(tf.function(lambda x: x, **options)) == options


def test_a_twin_has_traces_of_its_own():
    use_twin = False
    function = _private.FunctionWithTwin(lambda: tf.constant(use_twin), lambda: use_twin)
    assert not function()
    use_twin = True
    assert function()
    assert function.get_concrete_function()()
