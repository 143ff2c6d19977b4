"""When `expert_matmul` is left to matrix units that its kernels do not use."""

import checks
import op_table
import pytest
import tensorflow as tf
from pretend import op_types

import tf_fused
from tf_fused.dispatch import Caller, choose

KERNEL, LEFT = ["kernel", "kernel"], ["reference", "stock"]


def answers(choices, experts, tokens=4096, dtype=tf.bfloat16):
    x, kernels = tf.TensorSpec([tokens, 1, 64], dtype), tf.TensorSpec([experts, 64, 64], dtype)
    operands = [x, kernels, tf.TensorSpec([tokens, choices], tf.int32)]
    callers = Caller.OP, Caller.FUSE
    return [choose("expert_matmul", operands, caller=x).implementation.value for x in callers]


@pytest.mark.parametrize("hardware", ["with_gpu", "with_amx"])
def test_the_kernel_needs_a_share_that_is_known_to_be_at_most_an_eighth(hardware, request):
    assert answers(2, 8) == KERNEL
    request.getfixturevalue(hardware)
    assert answers(2, 16) == answers(2, 16, tokens=None) == KERNEL
    assert answers(2, 15) == answers(None, 64) == answers(1, None) == LEFT
    with tf_fused.backend("native"):
        assert answers(2, 8) == KERNEL


@pytest.mark.parametrize("kernels", [[None, 64, 64], [0, 64, 64], [8, None, 64], [8, 64, None]])
@pytest.mark.parametrize("choices", [2, None])
def test_a_site_that_would_copy_kernels_of_unknown_or_no_size_stays_stock(kernels, choices):
    operands = list(map(tf.TensorSpec, [[4096, 1, 64], kernels, [4096, choices]]))
    choice = choose("expert_matmul", operands, caller=Caller.FUSE, copies_kernels=True)
    assert choice.is_for_speed and not choice.is_kernel


def test_amx_is_no_use_to_float32_or_to_few_tokens(with_amx):
    assert answers(2, 8, dtype=tf.float32) == answers(2, 8, tokens=31) == KERNEL
    assert answers(2, 8, tokens=32) == answers(2, 8, tokens=None) == LEFT


def test_on_a_gpu_the_op_then_runs_its_reference(with_gpu):
    case = op_table.SMALL["experts_own_rows"]
    assert "TfFused" not in op_types(case, tf.float16)
    checks.assert_matches_oracle(case, tf.float16)


def test_a_wrong_rank_gets_past_the_rules_to_its_error(with_gpu):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"index has shape \[\]"):
        tf_fused.expert_matmul([[1.0]], 1.0, 0)
