"""What `fuse` assumes of the private API of `tf.function`. A failure names what has changed."""

import inspect

import pytest
import tensorflow as tf

from tf_fused.frontends import _private


def test_the_options_of_a_function_are_read():
    options = {
        "input_signature": (tf.TensorSpec([]),),
        "autograph": False,
        "jit_compile": True,
        "reduce_retracing": True,
        "experimental_autograph_options": tf.autograph.experimental.Feature.LISTS,
        "experimental_attributes": {"_noinline": True},
    }
    assert _private.options_of(tf.function(lambda x: x, **options)) == options
    # An option that a later TensorFlow adds must be added to `options_of`.
    others = {"python_function", "name", "experimental_implements"}
    assert set(inspect.signature(_private.Function).parameters) == {*options, *others}


def test_an_instances_method_is_read_as_a_bound_method():
    class Owner:
        @tf.function
        def method(self):
            pass

    owner = Owner()
    method = _private.python_function_of(owner.method)
    assert (method.__self__, method.__func__) == (owner, Owner.method.python_function)
    assert _private.python_function_of(Owner.method) is Owner.method.python_function


def test_autograph_skips_a_marked_function_and_stays_on_for_what_it_calls():
    def sign(x):
        return 1 if x > 0 else -1

    @_private.skipped_by_autograph
    def marked(x):
        with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
            sign(x)
        return _private.converted_like_the_caller(sign)(x)

    assert tf.function(marked)(tf.constant(-2)) == -1
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(marked, autograph=False)(tf.constant(-2))


def test_functions_that_share_their_code_do_not_count_as_retracing(caplog):
    class Single(_private.FunctionWithTwin):
        def uses_twin(self):
            return False

    for _ in range(6):
        Single(lambda: None, "single", autograph=False)()
    assert "retracing" not in caplog.text
    for _ in range(6):
        tf.function(lambda: None, autograph=False)()
    assert "retracing" in caplog.text


def test_a_twin_has_traces_of_its_own():
    use_twin = False

    class Switching(_private.FunctionWithTwin):
        def uses_twin(self):
            return use_twin

    function = Switching(lambda: tf.constant(use_twin), "switching", autograph=False)
    assert not function()
    use_twin = True
    assert function()
    assert function.get_concrete_function()()
