"""Every op inside tf.function."""

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused


def unknown_sizes(tensors):
    return [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in tensors]


def trace(case, inputs, upstreams):
    function = tf.function(lambda xs, us: checks.run(case.fused, xs, us), autograph=False)
    return function.get_concrete_function(inputs, upstreams)


@pytest.mark.sweep
@checks.every_case(op_table.SMALL)
def test_static_shapes_are_all_known(case, backend):
    inputs, upstreams, exact = checks.prepare(case, tf.float64)
    traced = trace(case, inputs, upstreams)
    assert [x.shape for x in traced.structured_outputs] == [x.shape for x in exact]
    checks.assert_matches_oracle(case, tf.float64, runner=lambda _, xs, us: traced(xs, us))


@pytest.mark.sweep(at_most=24)
@checks.every_case({**op_table.SMALL, **op_table.EMPTY})
def test_unknown_sizes(case, backend):
    def runner(_, inputs, upstreams):
        return trace(case, unknown_sizes(inputs), unknown_sizes(upstreams))(inputs, upstreams)

    checks.assert_matches_oracle(case, tf.float64, runner=runner)


@checks.every_case({name: x for name, x in op_table.EMPTY.items() if "no_channels" in name})
def test_an_empty_sum_in_the_reference_does_not_reach_onednn(case):
    def runner(_, inputs, upstreams):
        return trace(case, inputs, upstreams)(inputs, upstreams)

    with tf_fused.backend("reference"):
        checks.assert_matches_oracle(case, tf.float32, runner=runner)


@checks.every_case({name: x for name, x in op_table.SMALL.items() if not x.stock_results})
def test_the_graph_holds_fused_ops_and_no_arithmetic(case):
    inputs, upstreams, _ = checks.prepare(case, tf.float32)
    types = {op.type for op in trace(case, inputs, upstreams).graph.get_operations()}
    fused = {name for name in types if name.startswith("TfFused")}
    assert len(fused) == 2
    assert types - fused <= {"Placeholder", "Const", "Identity", "NoOp"}


@checks.every_case(op_table.SMALL)
def test_a_graph_computes_only_the_gradient_that_it_uses(case):
    inputs, upstreams, exact = checks.prepare(case, tf.float64)

    @tf.function(autograph=False)
    def last_gradient(inputs):
        return tf.gradients(tf.nest.flatten(case.fused(*inputs)), inputs[-1], upstreams)[0]

    np.testing.assert_allclose(last_gradient(inputs), exact[-1], atol=1e-12)


@checks.every_case(op_table.SMALL)
def test_a_sparse_upstream_gradient(case):
    inputs = checks.inputs_of(case, tf.float64)
    results, backward = case.oracle(*map(checks.as_float64, inputs))
    upstreams = [np.zeros(result.shape) for result in results]
    upstreams[0][0] = 2

    def gradients(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            rows = tf.gather(tf.nest.flatten(case.fused(*inputs))[0], [0, 0])
        return tape.gradient(rows, inputs)

    for function in (gradients, tf.function(gradients, autograph=False)):
        for actual, expected in zip(function(inputs), backward(*upstreams), strict=True):
            np.testing.assert_allclose(checks.as_float64(actual), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "shapes", "expected"),
    [
        (
            tf_fused.attention,
            [(None, 5, 4, None), (2, None, 2, 8), (None, 7, None, 3)],
            (2, 5, 4, 3),
        ),
        (tf_fused.additive_scores, [(None, 3, None), (2, None, 4), (None,)], (2, 3, None)),
        (
            lambda a, b: tf_fused.einsum("bij,bjk->bik", a, b),
            [(None, 2, 3), (5, 3, None)],
            (5, 2, None),
        ),
        (lambda a, b: tf_fused.einsum("i,i->i", a, b), [(None,), (1,)], (None,)),
        (lambda x, s: tf_fused.scaled_index_add(x, [0], s), [(4, None), (None, 6)], (4, 6)),
        (lambda x: tf_fused.index_select_cat([x], [[0, 0]]), [(None, 3, 2)], (12,)),
        (
            lambda x, w: tf_fused.qkv_projection(x, w, num_heads=2, heads_first=True)[2],
            [(None, 5, None), (None, 18)],
            (None, 2, 5, 3),
        ),
    ],
)
def test_every_size_that_can_be_known_is(call, shapes, expected):
    traced = tf.function(call, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))
    assert tuple(traced.structured_outputs.shape) == expected


@pytest.mark.sweep
@checks.every_case(op_table.SMALL)
def test_autograph_has_nothing_to_complain_about(case, backend, monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    inputs, upstreams, exact = checks.prepare(case, tf.float64)
    results = tf.nest.flatten(tf.function(lambda: case.fused(*inputs))())
    np.testing.assert_allclose(results[0], exact[0], atol=1e-12)
    assert len(results) == len(upstreams)


@pytest.mark.parametrize("module", [tf_fused, tf_fused.reference], ids=["ops", "reference"])
def test_nor_about_an_op_that_is_passed_as_an_argument(module, monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    x, rows = tf.ones([2, 1, 2]), tf.ones([2, 2])
    calls = [
        (module.einsum, "ij,jk", rows, rows),
        (module.attention, x, x, x),
        (module.additive_scores, rows, rows, rows[0]),
        (module.scaled_index_add, rows, [1, 0], rows),
        (module.index_select_cat, [rows], [[1]]),
        (module.qkv_projection, rows, [tf.ones([2, 1, 2])] * 3),
        (tf_fused.BlockLayout([[True]], 2).pack, rows),
    ]
    for op, *arguments in calls:
        step = tf.function(lambda op, arguments: op(*arguments))
        assert checks.same_bits(*map(tf.nest.flatten, (step(op, arguments), op(*arguments))))


def test_an_input_that_nothing_else_holds_is_updated_in_place():
    case = op_table.LARGE["scaled_index_add_narrow"]

    def runner(fused, inputs, upstreams):
        def step(x, *rest):
            return checks.run(lambda x, *rest: fused(tf.abs(x), *rest), [x, *rest], upstreams)

        return tf.function(step, autograph=False)(*inputs)

    x, *rest = checks.inputs_of(case, tf.float32)
    checks.assert_matches_oracle(case, tf.float32, [tf.abs(x), *rest], runner)
