"""scaled_index_add and index_select_cat in the corners."""

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused


@pytest.mark.kernels
@checks.every_type
@pytest.mark.parametrize("size", [1, 3, 7, 8, 9, 16, 17, 33, 65, 1025, 2047, 2048, 2049, 8200])
def test_row_sizes_across_vector_edges(size, dtype):
    checks.assert_matches_oracle(op_table.scaled_index_add((4, 3, size), [3, 1, 3, 3, 0]), dtype)
    case = op_table.index_select_cat([(3, 1), (4, size)], [[1], [2, 0, 2]])
    checks.assert_matches_oracle(case, dtype)


@pytest.mark.sweep(at_most=1)
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [tf.float32, tf.float16], ids=["float32", "float16"])
def test_unaligned_outputs_larger_than_the_cache(dtype):
    columns = (17 << 20) // (27 * dtype.size) | 1
    index = [8, 1, 1, 5, 0, 7, 2, 8, 3]
    checks.assert_matches_oracle(op_table.scaled_index_add((9, 3, columns), index), dtype)
    checks.assert_matches_oracle(op_table.index_select_cat([(9, 3, columns)], [index]), dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=["float16", "bfloat16"])
def test_every_half_value_is_widened_and_rounded_right(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype.as_numpy_dtype)[None]
    with np.errstate(all="ignore"):
        # Bfloat16's subnormals are float32's, which TensorFlow flushes.
        values = np.where(np.abs(values.astype(np.float32)) < 2**-120, 0, values).astype(
            values.dtype
        )
        for alpha in (1.0, 1.5, 0.75, 1.0009765625):
            expected = (values.astype(np.float32) * np.float32(alpha)).astype(values.dtype)
            actual = tf_fused.scaled_index_add(np.zeros_like(values), [0], values, alpha=alpha)
            np.testing.assert_array_equal(checks.as_float64(actual), expected.astype(np.float64))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=["float16", "bfloat16"])
def test_repeated_indices_are_summed_in_float32(dtype, backend):
    index, zeros = tf.zeros([4096], tf.int32), tf.zeros([2, 5], dtype)
    expected = [[4096] * 5, [0] * 5]
    scattered = tf_fused.scaled_index_add(zeros, index, tf.ones([4096, 5], dtype))
    assert checks.as_float64(scattered).tolist() == expected
    _, gradient = checks.run(lambda x: tf_fused.index_select_cat([x], [index]), [zeros], None)
    assert checks.as_float64(gradient).tolist() == expected


@pytest.mark.parametrize("alpha_type", checks.FLOAT_TYPES, ids=lambda dtype: dtype.name)
def test_alpha_is_a_tensor_of_any_float_type_without_a_gradient(alpha_type, backend):
    alpha = tf.Variable(1.5, dtype=alpha_type)
    with tf.GradientTape() as tape:
        result = tf_fused.scaled_index_add(tf.ones([1, 1], tf.float16), [0], [[2]], alpha=alpha)
    assert result.numpy().tolist() == [[4]]
    assert tape.gradient(result, alpha) is None


def test_the_gradients_of_a_selection_are_dense(backend):
    source = tf.Variable(tf.ones([3, 2]))
    with tf.GradientTape() as tape:
        result = tf_fused.index_select_cat([source], [[1]])
    assert isinstance(tape.gradient(result, source), tf.Tensor)


def scatter(index):
    return tf_fused.scaled_index_add(tf.ones([3, 2]), index, tf.ones([2, 2]))


def gather(index):
    return tf_fused.index_select_cat([tf.ones([9]), tf.ones([3, 2])], [[8], index])


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(("call", "name"), [(scatter, "index"), (gather, r"indices\[1\]")])
@pytest.mark.parametrize("bad", [3, -1, 2**32])
def test_a_bad_index_is_reported_with_position_and_value(bad, call, name, traced, backend):
    message = {
        "native": rf"{name}\[1\] = {bad} is not in \[0, 3\)",
        "reference": rf"(?s){name} at position\W+1\W+b?\W*is\W*{bad}",
    }[backend]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        (tf.function(call, autograph=False) if traced else call)(tf.constant([0, bad], tf.int64))


@pytest.mark.parametrize("bad", [3, -1])
def test_under_xla_the_reference_gathers_zeros_and_scatters_nothing(bad):
    index = tf.constant([0, bad])
    with tf_fused.backend("reference"):
        scattered, gathered = (tf.function(f, jit_compile=True)(index) for f in (scatter, gather))
    assert scattered.numpy().tolist() == [[2, 2], [1, 1], [1, 1]]
    assert gathered.numpy().tolist() == [1, 1, 1, 0, 0]


@pytest.mark.slow
def test_offsets_past_32_bits():
    # In a process of its own, which gives the 4 GB tensors back.
    program = """
import numpy as np, tensorflow as tf, tf_fused
rows, size = 2**11 + 2, 2**20
row = tf.cast(tf.range(size) % 1000, tf.float16)

@tf.function
def last_rows():
    source = tf_fused.scaled_index_add(tf.fill([rows, size], row[0]), [rows - 1], row[None])
    return tf_fused.index_select_cat([source], [[rows - 1, 1]])

np.testing.assert_array_equal(last_rows(), tf.concat([row, 0 * row], 0))
print("right")
"""
    assert checks.output_of("-c", program).strip() == "right"
