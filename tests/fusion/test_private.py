"""What `fuse` assumes of TensorFlow's private API. A failure here names what has changed."""

import tensorflow as tf

from tf_fused.fusion.tracing import bodies, private

ONE = tf.constant(1.0)


def test_readers_can_be_redirected_and_ops_are_numbered_in_order():
    @tf.function
    def function(x):
        old, new = x + 1, x + 2
        result = -old
        assert private.position_of(old.op) < private.position_of(new.op)
        private.redirect(old, new)
        return result

    assert function(ONE) == -3


def test_a_tape_keeps_the_last_producer():
    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            assert private.tape_level([x]) == 0
            tape.watch(x)
            assert private.tape_level([x]) == 1
            with tf.GradientTape() as second:
                second.watch(x)
                assert private.tape_level([x]) == 2
            junction = tf.identity(2 * x)
            result = 5 * junction
            private.record_again([junction], [3 * x], lambda upstream: [upstream])
        return tape.gradient(result, x)

    assert gradient(ONE) == 15


def test_a_callback_replaces_an_ops_result_while_it_watches():
    def negate(result):
        return -result if result.op.type == "Square" else result

    @tf.function
    def function(x):
        with private.watching_new_ops(negate):
            watched = tf.square(x)
        return [watched, tf.square(x)]

    assert function(ONE) == [-1, 1]


def test_editing_a_called_function_changes_that_call_and_its_gradient_alone():
    called = tf.function(lambda x: tf.nn.silu(tf.square(x)))

    @tf.function
    def function(x):
        edited, other = called(x), called(x)
        (body,) = bodies.Body.all_with(edited.op, ["Square"])
        (square,) = (op for op in body.graph.get_operations() if op.type == "Square")
        with body.editing():
            private.redirect(square.outputs[0], 100 * square.inputs[0])
        body.commit()
        return edited, tf.gradients(edited, x)[0], other

    edited, gradient, other = function(ONE)
    assert (edited, gradient) == (100, 100)
    assert other == tf.nn.silu(ONE)


def test_an_ops_own_gradient_is_seen_and_can_be_escaped():
    def gradient(upstream):
        return upstream

    @tf.function(autograph=False)
    def function(x):
        with x.graph.gradient_override_map({"Neg": "Identity"}):
            overridden = -x
            with private.registered_gradients(x.graph):
                plain = -x
        custom = tf.custom_gradient(lambda x: (x, gradient))(x)
        assert [private.has_own_gradient(y.op) for y in (overridden, plain)] == [True, False]
        (registered,) = private.custom_gradients_of([plain.op, custom.op])
        assert "tape_grad_fn" in registered.__code__.co_freevars

    function(ONE)


def test_the_activations_with_a_gradient_of_their_own_are_known():
    @tf.function(autograph=False)
    def function(x):
        for activation in (tf.nn.silu, tf.tanh):
            op = activation(x).op
            assert private.activation_of(op) is activation and op.inputs[1] is x
        assert private.activation_of(tf.grad_pass_through(tf.nn.silu)(x).op) is None

    function(tf.cast(ONE, tf.float64))
