"""Einsum against numpy.einsum, on drawn equations and across tile edges."""

import checks
import hypothesis
import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import op_table
import pytest
import tensorflow as tf
from checks import assert_exact

import tf_fused

pytestmark = pytest.mark.kernels

EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129]


@st.composite
def einsum_cases(draw, operands, sizes):
    label_sizes = {letter: draw(st.sampled_from(sizes)) for letter in "abcDE"}
    unnamed = draw(st.lists(st.sampled_from([1, 2, 3]), max_size=2))
    terms, shapes = [], []
    for _ in range(draw(operands)):
        letters = draw(st.lists(st.sampled_from("abcDE"), max_size=3))
        broadcast = draw(st.sets(st.sampled_from("abcDE"), max_size=1))
        shape = [1 if letter in broadcast else label_sizes[letter] for letter in letters]
        if draw(st.integers(0, 3)) == 0:
            at = draw(st.integers(0, len(letters)))
            own = unnamed[draw(st.integers(0, len(unnamed))) :]
            shape[at:at] = [draw(st.sampled_from([size, 1])) for size in own]
            letters.insert(at, "...")
        terms.append(draw(st.sampled_from(["", " "])).join(letters))
        shapes.append(tuple(shape))
    equation = ",".join(terms)
    if draw(st.integers(0, 4)):
        used = sorted(set(filter(str.isalpha, equation)))
        output = [letter for letter in used if draw(st.booleans())] + ["..."] * ("..." in equation)
        equation += "->" + "".join(draw(st.permutations(output)))
    return op_table.einsum(equation, *shapes)


@hypothesis.settings(max_examples=300)
@hypothesis.given(einsum_cases(st.integers(1, 4), [0, 1, 2, 2, 3, 3, 4, 5]))
def test_any_equation(case):
    assert_exact(case, tf.float64)


@hypothesis.settings(max_examples=100)
@hypothesis.given(einsum_cases(st.integers(1, 3), [0, 1, 2, 2, 3, 3, 4, 5]))
def test_any_equation_in_the_reference(case):
    with tf_fused.backend("reference"):
        assert_exact(case, tf.float64)


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    einsum_cases(st.integers(1, 2), [2, 5, 8, 17, 35]), st.sampled_from(checks.FLOAT_TYPES)
)
def test_any_equation_at_vector_sizes(case, dtype):
    # A lone sum that is taken first is rounded, so only a single product is exact in half types.
    single = len(tf_fused.explain(*case.fused.args, *case.shapes).routes) == 1
    with np.errstate(over="ignore"):
        assert_exact(case, dtype if single else tf.float64)


@pytest.mark.sweep
@checks.every_type
@pytest.mark.parametrize(
    "equation", ["ik,kj->ij", "ki,jk->ij", "ik,jk->ji", "ikc,kjc->ijc", "cki,jck->icj"]
)
def test_sizes_across_tile_edges(equation, dtype):
    # Every edge meets every label, beside changing neighbours.
    for n in range(len(EDGES)):
        sizes = {
            c: EDGES[(n * step + step) % len(EDGES)]
            for c, step in zip("ijk", (1, 2, 7), strict=True)
        }
        sizes["c"] = (3, 16, 21)[n % 3]
        terms = equation.split("->")[0].split(",")
        assert_exact(op_table.einsum(equation, *([sizes[c] for c in t] for t in terms)), dtype)


@checks.every_type
@pytest.mark.parametrize("equation", ["bik,bkj->bij", "bik,jk->jbi", "ibk,bjk->ijb"])
def test_dot_tiles_across_their_edges(equation, dtype):
    for narrow in range(2, 13):
        sizes = {"b": 1 + narrow % 3, "i": 47 + 9 * narrow, "j": narrow, "k": 57 + 7 * narrow}
        shapes = [[sizes[c] for c in term] for term in equation.split("->")[0].split(",")]
        assert tf_fused.explain(equation, *shapes).routes == ("dot tiles",)
        assert_exact(op_table.einsum(equation, *shapes), dtype)


@pytest.mark.sweep
@checks.every_type
@pytest.mark.parametrize("equation", ["bik,bkj->bij", "kbi,kj->ibj", "ik,bkj->ibj"])
def test_streaming_across_its_edges(equation, dtype):
    for rows in (1, 2, 3, 5, 8):
        sizes = {"b": 1 + rows % 2, "i": rows, "j": 255 + 227 * rows, "k": 236 + rows}
        shapes = [[sizes[c] for c in term] for term in equation.split("->")[0].split(",")]
        assert tf_fused.explain(equation, *shapes).routes == ("streaming",)
        assert_exact(op_table.einsum(equation, *shapes), dtype)


@checks.every_type
@pytest.mark.parametrize("equation", ["ij->ji", "ij", "ii->i", "...i->i..."])
def test_a_copy_keeps_every_bit(equation, dtype, backend):
    numpy_type = dtype.as_numpy_dtype
    tiny = ml_dtypes.finfo(numpy_type).smallest_subnormal
    x = np.resize(np.array([tiny, -0.0, -tiny, 1, np.inf], numpy_type), (9, 9))
    expected = np.einsum(equation, x.view(f"u{dtype.size}")).copy().view(numpy_type)
    assert checks.same_bits([tf_fused.einsum(equation, tf.constant(x))], [expected])


@checks.every_type
@pytest.mark.parametrize("tokens", [13, 17, 30, 37, 64])
def test_a_few_tokens_against_a_vocabulary(tokens, dtype):
    shapes = (tokens, 9 * tokens), (4 * tokens + 3, 9 * tokens)
    assert tf_fused.explain("tc,vc->tv", *shapes).routes == ("dot tiles",)
    assert_exact(op_table.einsum("tc,vc->tv", *shapes), dtype)


@checks.every_type
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("size", [1, 3, 8, 16, 20, 33, 64, 65])
def test_qkv_head_sizes_across_tile_edges(size, heads_first, dtype):
    heads = [(3, size), (1, size), (2, size + 1)]
    options = {"heads_first": heads_first, "with_residual": True}
    assert_exact(op_table.qkv_projection((2, 7, size + 4), heads, "keras", **options), dtype)


@checks.every_type
@pytest.mark.parametrize("channels", [11, 12, 47, 48, 1036, 1056])
def test_the_qkv_bias_gradient_wherever_its_row_falls(channels, dtype):
    assert_exact(op_table.qkv_projection((9, channels), (2, 5), biased=(True, False, True)), dtype)


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("columns", [2048, 2051])
def test_a_result_larger_than_the_cache(columns, dtype):
    assert_exact(op_table.einsum("ik,kj->ij", (4200, 3), (3, columns)), dtype)


def test_nan_and_infinity_stay_in_their_row_and_column():
    a, b = np.ones((2, 13, 17), np.float32)
    a[3, 16], b[12, 0] = np.nan, np.inf
    for dtype in checks.FLOAT_TYPES:
        result = tf_fused.einsum("ik,jk->ij", tf.cast(a, dtype), tf.cast(b, dtype))
        np.testing.assert_array_equal(checks.as_float64(result), np.einsum("ik,jk->ij", a, b))


@pytest.mark.parametrize(
    ("equation", "shapes", "route"),
    [
        ("btc,ck->btk", [(4, 100, 64), (64, 80)], "packed"),
        ("btc,cr->btr", [(4, 100, 512), (512, 8)], "dot tiles"),
        ("tc,vc->tv", [(37, 768), (5000, 768)], "dot tiles"),
        ("ik,k->i", [(500, 300), (300,)], "dots"),
        ("bi,bi->b", [(500, 300), (500, 300)], "dots"),
        ("ij,ji->", [(500, 300), (300, 500)], "dots"),
        ("ij,ij->j", [(5000, 4), (5000, 4)], "row updates"),
        ("k,kj->j", [(300,), (300, 500)], "streaming"),
        ("k,kj->j", [(300,), (300, 50)], "row updates"),
        ("i,j->ij", [(300,), (500,)], "row updates"),
        ("ij,ij->ij", [(500, 300), (500, 300)], "row updates"),
        ("ij,->ji", [(500, 300), ()], "row updates"),
        ("ij->ji", [(500, 300)], "copy"),
        ("ikc,jkc->ijc", [(50, 50, 32), (50, 50, 32)], "batch lanes"),
        ("bij,bjk->bik", [(999, 3, 3), (999, 3, 3)], "batch lanes"),
    ],
)
def test_each_form_takes_a_fitting_route(equation, shapes, route):
    assert tf_fused.explain(equation, *shapes).routes == (route,)


def test_explain_shows_merged_loops_and_counts_flops():
    plan = tf_fused.explain("btc,ck->btk", (4, 100, 64), (64, 80))
    assert "batch 1, rows 400, columns 80, sum 64; 4,096,000 FLOPs" in plan
    chain = tf_fused.explain("ij,jk,k->i", (100, 200), (200, 300), (300,))
    assert (chain.flops, len(chain.routes)) == (2 * 200 * 300 + 2 * 100 * 200, 2)
    with pytest.raises(ValueError, match="label 'j' has size 4"):
        tf_fused.explain("ij,jk", (2, 3), (4, 5))
    with pytest.raises(TypeError, match="sequence of known sizes"):
        tf_fused.explain("i,i", (None,), (2,))


@pytest.mark.parametrize(
    ("equation", "second"),
    [
        ("ij,kl->ik", (200, 200)),
        ("ij,kl->", (200, 200)),
        ("ij,jk->k", (200, 200)),
        ("ij,jk", (1, 200)),
    ],
)
def test_a_lone_sum_is_taken_first(equation, second):
    assert tf_fused.explain(equation, (200, 200), second).flops <= 6 * 200**2
    assert_exact(op_table.einsum(equation, (200, 200), second), tf.float64)


def test_remembered_plans_are_not_mixed_up():
    # More plans than are remembered, each differing from a neighbour in one thing.
    for _ in range(2):
        for size in range(2, 9):
            for equation in ("ij,jk->ik", "ij,kj->ik"):
                assert_exact(op_table.einsum(equation, (size, size), (size, size)), tf.float32)


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint8, np.int32, np.uint64, np.complex64, np.complex128]
)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("...ii,i,k->...k", [(2, 3, 3), (1,), (2,)]),
        ("ij->", [(2, 3)]),
        ("ij->ji", [(2, 3)]),
        ("ii->i", [(3, 3)]),
    ],
)
def test_integer_and_complex_tensors_go_to_stock_ops(equation, shapes, dtype):
    random = np.random.default_rng(0)
    factor = 1 + 2j if np.dtype(dtype).kind == "c" else 1
    arrays = [(factor * random.integers(-3, 4, shape)).astype(dtype) for shape in shapes]
    tensors = list(map(tf.constant, arrays))
    with tf_fused.backend("auto"):
        for call in (tf_fused.einsum, tf.function(tf_fused.einsum)):
            result = call(equation, *tensors)
            assert result.dtype == dtype
            np.testing.assert_array_equal(result, np.einsum(equation, *arrays))
    with pytest.raises(TypeError, match="while the backend is 'native'"):
        tf_fused.einsum(equation, *tensors)


def test_integer_arrays_are_floats_unless_a_tensor_says_otherwise():
    with tf_fused.backend("auto"):
        assert tf_fused.einsum("i,i", np.arange(3), [1, 2, 3]).dtype == tf.float32
        assert tf_fused.einsum("i,i", tf.constant([2**53 + 1], tf.int64), [1]) == 2**53 + 1
        with pytest.raises(TypeError, match=r"operands\[1\] has type float64"):
            tf_fused.einsum("i,i", tf.range(2), np.array([0.5, 0.5]))
