"""Block layouts, and block einsum in every mode."""

import re

import checks
import hypothesis
import hypothesis.strategies as st
import numpy as np
import op_table
import pytest
import tensorflow as tf
from checks import assert_exact

import tf_fused
from tf_fused.base._library import raw_ops

# The layout's labels are always r and c.
MATRIX_PRODUCTS = [
    ("btr,rc->btc", "b"),
    ("rc,cbt->rbt", "a"),
    ("brht,bcht->bhrc", "out"),
    ("tr,tc->rc", "out"),
    ("bhrc,bcht->brht", "a"),
    ("bhrc,bct->brht", "a"),
    ("hrc,htc->tr", "a"),
    ("rc,c->r", "a"),
    ("hhr,hhrc->hc", "b"),
]
OTHER_FORMS = [
    ("rc,rc->rc", "a"),
    ("brc,cr->brc", "out"),
    ("rc,rc->", "b"),
    ("rc,r->r", "a"),
    ("rc,t->ctr", "a"),
    ("rc,tr->t", "a"),
    ("rc,t->rc", "out"),
    ("rc,cc->r", "a"),
]


def case_for(equation, packed, layout, **sizes):
    sizes = {"b": 2, "h": 3, "t": 5, "r": layout.shape[0], "c": layout.shape[1], **sizes}
    a, b = (tuple(sizes[c] for c in term) for term in equation.split("->")[0].split(","))
    return op_table.block_einsum(equation, a, b, packed, layout)


@pytest.mark.sweep
@pytest.mark.kernels
@checks.every_type
@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 17, 32, 64, 65, 300])
def test_any_block_size(size, dtype):
    layout = op_table.random_layout(3, 4, size, 0.7)
    for equation, packed in (("btr,rc->btc", "b"), ("rht,cht->hrc", "out")):
        assert_exact(case_for(equation, packed, layout, t=35), dtype)
    for name in ("pack", "unpack"):
        assert_exact(op_table.block_method(name, (2,), layout), dtype)
    checks.assert_matches_oracle(op_table.block_method("softmax", (2,), layout), dtype)


@st.composite
def layouts(draw):
    rows, columns = draw(st.integers(0, 5)), draw(st.integers(0, 5))
    flags = draw(st.lists(st.booleans(), min_size=rows * columns, max_size=rows * columns))
    size = draw(st.sampled_from([1, 2, 5, 16]))
    return tf_fused.BlockLayout(np.array(flags, bool).reshape(rows, columns), size)


@pytest.mark.kernels
@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.sampled_from(MATRIX_PRODUCTS + OTHER_FORMS),
    layouts(),
    st.sampled_from([0, 1, 5, 70]),
    st.sampled_from(checks.FLOAT_TYPES),
)
def test_any_layout_and_equation(form, layout, length, dtype):
    assert_exact(case_for(*form, layout, t=length), dtype)


@pytest.mark.sweep(at_most=6)
@pytest.mark.parametrize("form", MATRIX_PRODUCTS + OTHER_FORMS, ids=str)
def test_every_form_with_unknown_sizes(form, backend):
    case = case_for(*form, op_table.TINY_LAYOUT)
    specs = [tf.TensorSpec([None] * len(shape), tf.float64) for shape in case.shapes]
    traced = tf.function(lambda a, b: case.fused(a, b), input_signature=specs)
    checks.assert_matches_oracle(
        case, tf.float64, runner=lambda _, *rest: checks.run(traced, *rest)
    )


def test_a_diagonal_an_ellipsis_and_a_broadcast(backend):
    square, layout = op_table.random_layout(4, 4, 3, 0.8), op_table.TINY_LAYOUT
    assert_exact(case_for("rr,rt->tr", "a", square), tf.float32)
    assert_exact(op_table.block_einsum("...r,...rc", (2, 5, 6), (1, 6, 8), "b", layout), tf.float32)
    assert_exact(op_table.block_einsum("tr,rc->tc", (5, 1), (6, 8), "b", layout), tf.float32)


@pytest.mark.parametrize("equation", ["tr,rc->tc", "tr,rc->trc"])
def test_a_size_of_one_that_shows_only_at_run_time(equation, backend):
    case = op_table.block_einsum(equation, (5, 1), (6, 8), "b", op_table.TINY_LAYOUT)
    specs = [tf.TensorSpec([None] * len(shape)) for shape in case.shapes]
    traced = tf.function(lambda a, b: case.fused(a, b), input_signature=specs)
    checks.assert_matches_oracle(
        case, tf.float32, runner=lambda _, *rest: checks.run(traced, *rest)
    )


@pytest.mark.parametrize("form", OTHER_FORMS, ids=str)
@pytest.mark.parametrize("kept", [True, False])
def test_a_layout_of_one_element(form, kept):
    assert_exact(case_for(*form, tf_fused.BlockLayout([[kept]], 1)), tf.float32)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
def test_a_sum_too_deep_to_pack_at_once(dtype):
    layout = op_table.random_layout(90, 70, 1, 0.1)
    assert_exact(case_for("tr,rc->tc", "b", layout, t=7001), dtype)


def test_blocks_that_are_not_kept_are_never_read():
    layout = tf_fused.BlockLayout([[True, False], [False, False]], 2)
    x = [[1, 1, np.nan, np.inf]]
    result = tf_fused.block_einsum("tr,rc->tc", x, np.ones((1, 2, 2)), b_layout=layout)
    assert result.numpy().tolist() == [[2, 2, 0, 0]]


def test_softmax_of_huge_and_hidden_logits(backend):
    layout = tf_fused.BlockLayout([[True, False, True]], 2)
    blocks = tf.constant([[[3e38, 3e38], [-np.inf] * 2], [[-np.inf, 0], [-np.inf] * 2]])
    weights, gradient = checks.run(layout.softmax, [blocks], None)
    assert weights.numpy().tolist() == [[[0.5, 0.5], [0, 0]], [[0, 0], [0, 0]]]
    assert not gradient.numpy().any()


def test_a_layout_is_a_value():
    mask = np.eye(2, 3, dtype=bool)
    layout = tf_fused.BlockLayout(mask, 4)
    same = tf_fused.BlockLayout(tf.constant(mask), 4)
    mask[0, 1] = True
    assert (layout.num_blocks, layout.shape) == (2, (8, 12))
    assert len({layout, same, tf_fused.BlockLayout(mask, 4)}) == 2


LAYOUT = op_table.TINY_LAYOUT
BLOCKS = tf.zeros([LAYOUT.num_blocks, 2, 2])
ENDING = f"must end in [{LAYOUT.num_blocks}, 2, 2]"


def multiply(a, b, equation="tr,rc->tc", **layouts):
    return tf_fused.block_einsum(equation, tf.zeros(a), tf.zeros(b), **layouts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LAYOUT.pack(tf.zeros([6, 9])), "[6, 9], but to fit its layout must end in [6, 8]"),
        (lambda: LAYOUT.unpack(tf.zeros([1, 2, 2])), f"[1, 2, 2], but to fit its layout {ENDING}"),
        (lambda: LAYOUT.softmax(tf.zeros([2, 2])), ENDING),
        (lambda: multiply([3, 6], [6, 8], b_layout=LAYOUT), "b has shape [6, 8], but to fit"),
        (
            lambda: multiply([3, 7], BLOCKS.shape, b_layout=LAYOUT),
            "a has shape [3, 7], which does not fit a layout of shape [6, 8]",
        ),
        (
            lambda: multiply([1, 3], [3, 8], out_layout=LAYOUT),
            "the result has shape [1, 8], which does not fit a layout of shape [6, 8]",
        ),
        (lambda: multiply([6], [6], "r,r->r", out_layout=LAYOUT), "needs two dimensions"),
    ],
)
def test_a_layout_that_does_not_fit(call, message, backend):
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
        call()
    with pytest.raises(ValueError, match=re.escape(message)):
        tf.function(call, autograph=False)()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tf_fused.BlockLayout([[1.0]], 2), TypeError, "float64, but must be bool"),
        (lambda: tf_fused.BlockLayout([True], 2), ValueError, "[1], but must be [R, C]"),
        (lambda: tf_fused.BlockLayout([[True]], 0), ValueError, "block_size is 0"),
        (lambda: multiply([1], [1]), ValueError, "needs exactly one"),
        (lambda: multiply([1], [1], a_layout=LAYOUT, b_layout=LAYOUT), ValueError, "got 2 of"),
        (lambda: multiply([1], [1], a_layout=[[True]]), TypeError, "a_layout is a list"),
    ],
)
def test_a_bad_layout(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_mask": np.ones((3, 4), bool)}, "but block_mask keeps 12"),
        ({"block_mask": np.ones(3, bool)}, "must be a matrix"),
        ({"num_blocks": -1}, "num_blocks is -1"),
        ({"block_size": 2**62}, "must be positive and keep the layout within"),
        ({"packed": 3}, "packed is 3"),
        ({"equation": "tr,rc->r"}, "one dense tensor must have the layout's rows"),
    ],
)
def test_the_raw_op_trusts_no_layout(change, message):
    layout = {"block_mask": LAYOUT.block_mask, "block_size": 2, "num_blocks": LAYOUT.num_blocks}
    valid = {"a": tf.zeros([3, 6]), "b": BLOCKS, "equation": "tr,rc->tc", "packed": 1, **layout}
    raw_ops.tf_fused_block_einsum(**valid)
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
        raw_ops.tf_fused_block_einsum(**valid | change)
