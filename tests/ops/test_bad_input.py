"""Bad input gets an error that names the argument, what came, and what was expected."""

import re

import checks
import numpy as np
import pytest
import tensorflow as tf

from tf_fused import (
    additive_scores,
    attention,
    einsum,
    expert_matmul,
    index_select_cat,
    linear_cross_entropy,
    qkv_projection,
    scaled_index_add,
)
from tf_fused.base._library import raw_ops

Q = (2, 3, 4, 8)


def qkv(x, *parameters, **options):
    return qkv_projection(x, parameters[:3], parameters[3:] or None, **options)


def masked(q, mask):
    return attention(q, q, q, mask=mask > 0)


def offset(q, by):
    return attention(q, q, q, causal=True, query_offset=tf.cast(by, tf.int32))


def given(name):
    return lambda q, x: attention(q, q, q, **{name: x})


def packed(q, k, *ids):
    ids = tuple(tf.cast(x, tf.int32) for x in ids)
    return attention(q, k, k, segment_ids=ids if len(ids) > 1 else ids[0])


def scatter(x, index, *rest):
    return scaled_index_add(x, tf.cast(index, tf.int32), *rest)


def head(hidden, kernel, labels, bias=None, weights=None, **options):
    labels = tf.cast(labels, tf.int32)
    return linear_cross_entropy(hidden, kernel, labels, bias, weights=weights, **options)


def routed(x, kernels, index, biases=None, **options):
    return expert_matmul(x, kernels, tf.cast(index, tf.int32), biases, **options)


def product(equation):
    return lambda *operands: einsum(equation, *operands)


BAD_SHAPES = [
    (attention, [(3, 8), Q, Q], "query has shape [3, 8], but must be [..., Lq, H, D]"),
    (attention, [Q, (2, 3, 4, 7), Q], "key has shape [2, 3, 4, 7], but must have the leading"),
    (attention, [Q, (1, 3, 4, 8), Q], "the head size of query [2, 3, 4, 8]"),
    (attention, [Q, (3, 4, 8), Q], "key has shape [3, 4, 8]"),
    (attention, [Q, Q, (2, 5, 4, 8)], "value has shape [2, 5, 4, 8], but must match key"),
    (attention, [Q, (2, 3, 3, 8), (2, 3, 3, 8)], "4 heads, which must be a multiple of the 3"),
    (attention, [Q, (2, 3, 0, 8), (2, 3, 0, 8)], "multiple of the 0 heads"),
    (attention, [Q, Q, Q, (2, 3, 3)], "biases[0] has shape [2, 3, 3], but must broadcast to"),
    (attention, [Q, Q, Q, (1, 2, 4, 3, 3)], "[..., H, Lq, Lk] = [2, 4, 3, 3]"),
    (masked, [Q, (4, 3, 3)], "give a [B, Lq, Lk] mask its head axis with mask[:, None]"),
    (masked, [Q, (3, 4)], "mask has shape [3, 4], but must broadcast"),
    (offset, [Q, (3,)], "query_offset has shape [3], but must be a scalar or have the leading"),
    (lambda q, s: attention(q, q, q, seed=tf.cast(s, tf.int32)), [Q, (3,)], "seed has shape [3]"),
    (given("sinks"), [Q, (1,)], "sinks has shape [1], but must have shape [4]"),
    (given("relative_bias"), [Q, (4, 6)], "relative_bias has shape [4, 6], but must be"),
    (given("relative_bias"), [Q, (3, 5)], "after sizes that broadcast to [2, 4]"),
    (packed, [Q, (2, 5, 4, 8), (2, 3)], "segment_ids for the keys have shape [2, 3], but must"),
    (packed, [Q, Q, (2, 1), (2, 3)], "segment_ids for the queries have shape [2, 1]"),
    (packed, [Q, Q, (3, 3)], "or broadcast along the leading dimensions"),
    (qkv, [(4,), *[(4, 2, 3)] * 3], "x has shape [4], but must be [..., L, C]"),
    (qkv, [(3, 4), (4, 2, 3), (5, 2, 3), (4, 2, 3)], "kernels[1] has shape [5, 2, 3], but must"),
    (qkv, [(3, 4), *[(4, 6)] * 3], "num_heads must be given"),
    (qkv, [(3, 4), *[(4,)] * 3], "must be [C, num_heads * D] or [C, H, D]"),
    (lambda *x: qkv(*x, num_heads=4), [(3, 4), *[(4, 6)] * 3], "multiple of num_heads = 4"),
    (lambda *x: qkv(*x, num_heads=4), [(3, 4), *[(4, 2, 3)] * 3], "but num_heads is 4"),
    (lambda *x: qkv_projection(*x, num_heads=2), [(3, 4), (4, 8)], "3 * num_heads = 6"),
    (qkv, [(3, 4), *[(4, 2, 3)] * 3, (2, 3), (2, 3), (6,)], "biases[2] has shape [6], but must"),
    (product("ij,jk->ik"), [(2, 3), (4, 5)], "label 'j' has size 4 in operand 1 of shape [4, 5]"),
    (product("ij,jk->ik"), [(2, 3, 1), (3, 5)], "but its labels 'ij' name 2 dimensions"),
    (product("ij,jk->iz"), [(2, 3), (3, 5)], "output label 'z' is in no operand"),
    (product("ij,jk->ii"), [(2, 3), (3, 5)], "output label 'i' is repeated"),
    (product("ii,j"), [(2, 3), (3,)], "label 'i' is repeated in operand 0 of shape [2, 3]"),
    (product("iii->"), [(2, 1, 4)], "label 'i' is repeated in operand 0"),
    (product("i1,j"), [(2, 3), (3,)], "'1' at position 1 must be a letter"),
    (product("ié,j"), [(2, 3), (3,)], "the character at position 1 must be an ASCII letter"),
    (product("i..,j"), [(2, 3), (3,)], "'.' at position 1"),
    (product("...i...,j"), [(2, 3), (3,)], "a second ellipsis at position 4"),
    (product("i,j->i->j"), [(2,), (3,)], "'-' at position 6"),
    (product("i,j,k"), [(2,), (3,)], "it has 3 operands, but 2 were given"),
    (product("...i,i->i"), [(2, 3), (3,)], "the output needs '...'"),
    (product("...,..."), [(2,), (3,)], "'...' covers size 3 in operand 1"),
    (scatter, [(3,), (1,), (1,)], "input has shape [3], but must be [B, ..., D]"),
    (scatter, [(3, 2), (1, 1), (1, 2)], "index has shape [1, 1], but must be a vector"),
    (scatter, [(3, 2), (2,), (1, 2)], "source has shape [1, 2], but must have shape [2, 2]"),
    (scatter, [(3, 2), (1,), (1, 2), (1,)], "scaling has shape [1], but must have shape [2]"),
    (scatter, [(3, 2), (1,), (1, 2), (2,), (1,)], "alpha has shape [1], but must have shape []"),
    (lambda x: index_select_cat([x], [[0]]), [()], "sources[0] is a scalar"),
    (lambda x: index_select_cat([x], [0]), [(2,)], "indices[0] has shape [], but must be a vector"),
    (lambda x: index_select_cat([x, x], [[0]]), [(2,)], "one for each of the 2 sources"),
    (additive_scores, [(4,), (3, 4), (4,)], "query has shape [4], but must be [..., Tq, N]"),
    (additive_scores, [(2, 3, 4), (1, 3, 4), (4,)], "keys has shape [1, 3, 4], but must be"),
    (additive_scores, [(3, 4), (3, 4), (1,)], "weight has shape [1], but must have shape [4]"),
    (additive_scores, [(3, 4), (3, 4), (4,), (1, 4)], "bias has shape [1, 4], but must have"),
    (head, [(), (4, 5), ()], "hidden has shape [], but must be [..., C]"),
    (head, [(3, 4), (5, 4), (3,)], "kernel has shape [5, 4], but must be [C, V] with the C of"),
    (lambda *x: head(*x, transpose_kernel=True), [(3, 4), (4, 5), (3,)], "but must be [V, C]"),
    (head, [(3, 4), (4, 5), (1,)], "labels has shape [1], but must have shape [3]"),
    (head, [(2, 3, 4), (4, 5), (3, 2)], "labels has shape [3, 2], but must have shape [2, 3]"),
    (head, [(3, 4), (4, 5), (3,), (1,)], "bias has shape [1], but must have shape [5]"),
    (head, [(1, 4), (4, 5), (1,), (5,), (3,)], "weights has shape [3], but must broadcast to"),
    (head, [(3, 4), (4, 5), (3,), (5,), (1, 3)], "weights has shape [1, 3], but must broadcast"),
    (routed, [(1, 4), (6, 4, 5), ()], "index has shape [], but must be [..., K]"),
    (routed, [(4,), (6, 4, 5), (2,)], "x has shape [4], but must be [..., K, C] or [..., 1, C]"),
    (routed, [(3, 4), (6, 4, 5), (3, 2)], "x has shape [3, 4], but must be [..., K, C] or"),
    (routed, [(3, 2, 4), (6, 4, 5), (3, 1)], "where index [3, 1] is [..., K]"),
    (routed, [(1, 2, 4), (6, 4, 5), (3, 2)], "x has shape [1, 2, 4], but must be"),
    (routed, [(2, 4), (4, 5), (2,)], "kernels has shape [4, 5], but must be [E, C, M]"),
    (routed, [(2, 4), (6, 5, 4), (2,)], "must be [E, C, M] with the C of x [2, 4]"),
    (lambda *x: routed(*x, transpose_kernels=True), [(2, 4), (6, 4, 5), (2,)], "be [E, M, C]"),
    (routed, [(2, 4), (6, 4, 5), (2,), (6, 1)], "biases has shape [6, 1], but must have shape"),
    (routed, [(2, 4), (6, 4, 5), (2,), (7, 5)], "biases has shape [7, 5], but must have shape"),
]
every_bad_shape = pytest.mark.parametrize(("call", "shapes", "message"), BAD_SHAPES)


def trace(call, shapes):
    return tf.function(call, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))


@every_bad_shape
def test_a_bad_shape_in_eager_mode(call, shapes, message, backend):
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
        call(*map(tf.zeros, shapes))


@every_bad_shape
def test_a_bad_shape_while_tracing(call, shapes, message, backend):
    with pytest.raises(ValueError, match=re.escape(message)):
        trace(call, shapes)


@pytest.mark.sweep(at_most=30)
@every_bad_shape
def test_a_bad_shape_that_is_unknown_until_run_time(call, shapes, message, backend):
    try:
        traced = trace(call, [[None] * len(shape) for shape in shapes])
    except ValueError as error:
        # A wrong rank shows while tracing, in the same words but for the sizes.
        assert re.search(re.sub(r"\d+", r"(\\d+|None)", re.escape(message)), str(error))
        return
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        traced(*map(tf.zeros, shapes))
    assert backend == "reference" or message in str(caught.value)


X = tf.zeros([3, 4, 8])
M = tf.zeros([2, 2])
HALF = tf.zeros([3, 4, 8], tf.float16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: attention(X, HALF, X), TypeError, "key has type float16, but must have the type"),
        (
            lambda: attention(*[tf.zeros([1, 1, 1], tf.int32)] * 3),
            TypeError,
            "query has type int32",
        ),
        (lambda: attention(X, None, X), TypeError, "key cannot be converted"),
        (lambda: attention(X, X, X, [None, HALF]), TypeError, "biases[1] has type float16"),
        (lambda: attention(X, X, X, [[0.0] * 3] * 3), TypeError, "biases[0] is a list"),
        (lambda: attention(X, X, X, np.ones(3, bool)), TypeError, "pass a mask as mask="),
        (lambda: attention(X, X, X, mask=tf.ones([3])), TypeError, "float32, but must be bool"),
        (lambda: attention(X, X, X, scale=tf.ones([])), TypeError, "must be a Python number"),
        (lambda: attention(X, X, X, scale=np.nan), ValueError, "scale is nan, but must be finite"),
        (lambda: attention(X, X, X, causal="no"), TypeError, "causal is a str"),
        (lambda: attention(X, X, X, query_offset=1.5), TypeError, "query_offset has type float32"),
        (lambda: attention(X, X, X, dropout_rate=1), ValueError, "must be in [0, 1)"),
        (lambda: attention(X, X, X, window=8), TypeError, "sliding_window=8 is (7, 7)"),
        (lambda: attention(X, X, X, window=(1, 2, 3)), ValueError, "window has 3 entries"),
        (lambda: attention(X, X, X, window=(4, -1)), ValueError, "or None for no bound"),
        (lambda: attention(X, X, X, window=(4.0, 0)), TypeError, "window[0] is a float"),
        (lambda: attention(X, X, X, soft_cap=0), ValueError, "must be over 0"),
        (lambda: attention(X, X, X, segment_ids=tf.ones([3])), TypeError, "segment_ids has type"),
        (lambda: attention(X, X, X, segment_ids=([0],) * 3), ValueError, "has 3 entries"),
        (lambda: attention(X, X, X, sinks=HALF), TypeError, "sinks has type float16"),
        (lambda: attention(X, X, X, return_logsumexp="no"), TypeError, "return_logsumexp is a str"),
        (lambda: qkv_projection(M, [M, M]), ValueError, "kernels has 2 entries"),
        (lambda: qkv_projection(M, [M] * 3, M), TypeError, "list of three entries"),
        (lambda: qkv_projection(M, [M, None, M]), TypeError, "kernels[1] cannot be converted"),
        (lambda: qkv_projection(M, [M] * 3, num_heads=0), ValueError, "num_heads is 0"),
        (lambda: qkv_projection(M, [M] * 3, num_heads=2.0), TypeError, "num_heads is a float"),
        (lambda: einsum(M, M), TypeError, "but must be a string"),
        (lambda: einsum("i"), ValueError, "no operands"),
        (lambda: einsum("ij,j", M, np.ones(2, complex)), TypeError, "operands[1] cannot be"),
        (lambda: einsum("ij,j", M, [[1], [1, 2]]), TypeError, "operands[1] cannot be converted"),
        (lambda: scaled_index_add(M, [0.0, 1.0], M), TypeError, "must be int32 or int64"),
        (lambda: scaled_index_add(M, [0, 1], M, alpha=tf.constant(1)), TypeError, "alpha has type"),
        (lambda: index_select_cat(M, [[0]]), TypeError, "must be a list of tensors"),
        (lambda: index_select_cat([], []), ValueError, "sources is empty"),
        (lambda: index_select_cat([M], [[True]]), TypeError, "indices[0] has type bool"),
        (lambda: linear_cross_entropy(M, M, M[0]), TypeError, "labels has type float32"),
        (lambda: head(M, HALF[0], M[0]), TypeError, "kernel has type float16"),
        (lambda: head(M, M, M[0], weights=M[0] > 0), TypeError, "weights has type bool"),
        (lambda: head(M, M, M[0], soft_cap=-1), ValueError, "soft_cap is -1, but must be over 0"),
        (lambda: head(M, M, M[0], label_smoothing=2), ValueError, "must be from 0 to 1"),
        (lambda: head(M, M, M[0], ignore_label=1.0), TypeError, "ignore_label is a float"),
        (lambda: head(M, M, M[0], ignore_label=2**63), ValueError, "must be a 64-bit integer"),
        (lambda: head(M, M, M[0], reduction=""), ValueError, "must be 'mean', 'sum' or 'none'"),
        (lambda: head(M, M, M[0], reduction=None), TypeError, "reduction is a NoneType"),
        (lambda: head(M, M, M[0], return_predictions=""), TypeError, "return_predictions is a"),
        (lambda: expert_matmul(M, X, M[0]), TypeError, "index has type float32"),
        (lambda: routed(M, HALF, M[0]), TypeError, "kernels has type float16"),
        (lambda: routed(M, X, M[0], transpose_kernels=""), TypeError, "transpose_kernels is a"),
        (lambda: trace(lambda x: einsum("i,i", x, x), [None]), ValueError, "has unknown rank"),
    ],
)
def test_a_bad_type_or_option(call, error, message, backend):
    with pytest.raises(error, match=re.escape(message)):
        call()


ATTENTION = {
    "query": X,
    "key": X,
    "value": X,
    "biases": [],
    "mask": [],
    "query_offset": [],
    "seed": [],
}
SAVED = {"output": X, "statistics": tf.ones([3, 4, 2]), "upstream": X}
QKV = {"x": M, "kernels": [M] * 3, "biases": [], "num_heads": 1}
DQKV = {name: tf.zeros([2, 1, 2]) for name in ("dquery", "dkey", "dvalue")} | {"dresidual": []}
SCATTER = {"upstream": M, "index": [0, 1], "source": M, "scaling": [], "alpha": 1.0}
SELECT = {"source_shapes": [tf.zeros([0, 2, 2])], "indices": [tf.constant([1])], "upstream": M[0]}
ADDITIVE = {"query": M, "keys": M, "weight": M[0], "bias": [], "upstream": M}
HEAD = {"hidden": M, "kernel": M, "labels": [0, 1], "bias": [], "weights": []}
UNITS = {f"unit_d{name}": M[0, :0] for name in ("hidden", "kernel", "bias")} | {"upstream": 1.0}
LOSS = {"Tpredictions": tf.int64}
EXPERTS = {"x": M, "kernels": M[None], "index": [0, 0], "biases": [], "upstream": M}


@pytest.mark.parametrize(
    ("op", "valid", "change", "message"),
    [
        ("attention", ATTENTION, {"dropout_rate": "0.5"}, "seed is missing"),
        ("attention", ATTENTION, {"dropout_rate": "-1"}, "dropout_rate is -1"),
        ("attention", ATTENTION, {"scale": "one"}, "scale is 'one'"),
        ("attention", ATTENTION, {"Taccumulator": tf.float64}, "statistics was asked for as"),
        ("attention", ATTENTION, {"biases": [tf.zeros([], tf.float16)]}, "biases[0] has type"),
        ("attention", ATTENTION, {"biases": [tf.zeros([])] * 33}, "the limit is 32"),
        ("attention", ATTENTION, {"mask": [tf.constant([True])] * 2}, "mask must be one tensor"),
        ("attention", ATTENTION, {"query": tf.zeros([1] * 33)}, "rank 33, but the limit is 32"),
        ("attention", ATTENTION, {"key": tf.zeros([0, 2**30, 2**30])}, "must not exceed 2^48"),
        ("attention", ATTENTION, {"window": [1]}, "window must be empty, or two bounds"),
        ("attention", ATTENTION, {"window": [0, -2]}, "window must be empty, or two bounds"),
        ("attention", ATTENTION, {"soft_cap": "1e-40"}, "must be from 1e-30 to 1e30"),
        ("attention", ATTENTION, {"soft_cap": "1e-30", "scale": "1e9"}, "scale / soft_cap is"),
        ("attention", ATTENTION, {"key_ids": [tf.range(3)]}, "must be given together"),
        ("attention_grad", ATTENTION | SAVED, {"dlogsumexp": [X[..., 0]]}, "needs with_logsumexp"),
        (
            "attention_grad",
            ATTENTION | SAVED,
            {"dlogsumexp": [X], "with_logsumexp": True},
            "dlogsumexp has shape",
        ),
        ("attention_grad", ATTENTION | SAVED, {"output": X[1:]}, "output has shape"),
        ("attention_grad", ATTENTION | SAVED, {"statistics": X}, "statistics has shape"),
        ("attention_grad", ATTENTION | SAVED, {"upstream": M}, "upstream has shape"),
        ("qkv_projection", QKV, {"kernels": []}, "kernels holds 0 tensors"),
        ("qkv_projection", QKV, {"biases": [M[0]]}, "bias_owners has 0 entries"),
        ("qkv_projection", QKV, {"biases": [M[0]], "bias_owners": [3]}, "bias_owners[0] is 3"),
        ("qkv_projection", QKV, {"num_heads": -1}, "must be given and positive"),
        ("qkv_projection", QKV, {"num_residual": 2}, "residual must be at most one"),
        ("qkv_projection_grad", QKV | DQKV, {"dkey": M}, "dkey has shape"),
        ("qkv_projection_grad", QKV | DQKV, {"dresidual": [X]}, "dresidual has shape"),
        (
            "einsum_grad",
            {"a": M, "b": M, "upstream": M, "equation": "ij,jk"},
            {"upstream": X},
            "upstream has shape",
        ),
        ("scaled_index_add_grad", SCATTER, {"index": [0, 2]}, "index[1] = 2"),
        ("scaled_index_add_grad", SCATTER, {"upstream": X}, "source has shape"),
        ("index_select_cat_grad", SELECT, {"indices": [tf.constant([2])]}, "indices[0][0] = 2"),
        ("index_select_cat_grad", SELECT, {"source_shapes": [M]}, "[0, *source.shape]"),
        ("index_select_cat_grad", SELECT, {"upstream": M[0, :1]}, "upstream has shape"),
        ("additive_scores_grad", ADDITIVE, {"upstream": M[:1]}, "upstream has shape"),
        ("linear_cross_entropy", HEAD | LOSS, {"Tpredictions": tf.int32}, "but must be int64"),
        ("linear_cross_entropy", HEAD | LOSS, {"reduction": "max"}, "reduction is 'max'"),
        ("linear_cross_entropy", HEAD | LOSS, {"ignore_label": [0, 1]}, "holds 2 labels"),
        ("linear_cross_entropy", HEAD | LOSS, {"with_dbias": True}, "there is no bias"),
        (
            "linear_cross_entropy",
            HEAD | LOSS | {"reduction": "none"},
            {"with_dkernel": True},
            "needs the reduction 'mean' or 'sum'",
        ),
        ("linear_cross_entropy_grad", HEAD | UNITS, {"labels": [0, 2]}, "at position 1 is 2"),
        ("linear_cross_entropy_grad", HEAD | UNITS, {"upstream": M[0]}, "upstream has shape"),
        ("linear_cross_entropy_grad", HEAD | UNITS, {"with_dkernel": True}, "unit_dkernel has"),
        ("expert_matmul_grad", EXPERTS, {"index": [0, 1]}, "index at position 1 is 1"),
        ("expert_matmul_grad", EXPERTS, {"upstream": M[:1]}, "upstream has shape"),
        ("expert_matmul_grad", EXPERTS, {"biases": [M[:1]] * 2}, "biases must be one tensor"),
    ],
)
def test_a_raw_op_trusts_nothing(op, valid, change, message):
    raw_op = getattr(raw_ops, "tf_fused_" + op)
    raw_op(**valid)
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
        raw_op(**valid | change)


def test_arrays_and_lists_take_the_type_of_the_tensors_beside_them(backend):
    import keras

    weights = [keras.Variable(np.ones(2), dtype="bfloat16"), tf.Variable([1, 1], dtype=tf.bfloat16)]
    for weight in weights:
        scores = additive_scores(np.zeros((1, 2)), [[100, 100]], weight, np.zeros(2, int))
        assert (scores.dtype, checks.as_float64(scores).tolist()) == (tf.bfloat16, [[2]])
    assert einsum("i,i", [1, 2], [3, 4]).dtype == tf.float32
    assert einsum("i,i", [1, 2], np.ones(2)).dtype == tf.float64
    assert einsum("ij->i", [tf.ones([2], tf.float64)] * 2).dtype == tf.float64
    packed = qkv_projection([[2.0]], [[1, 2, 3]], [1, 1, 1], num_heads=1)
    assert np.ravel(packed).tolist() == [3, 5, 7]


def test_an_array_bias_beside_half_inputs_stays_finite(backend):
    value = tf.ones_like(HALF)
    assert (attention(HALF, HALF, value, np.full((3, 3), -1e9)).numpy() == 1).all()
