"""The check on first use, with the CPU's kernels in the place of a card's."""

import dataclasses
import re

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf
from pretend import op_types, uses_kernels

import tf_fused
from tf_fused.base import _private
from tf_fused.base._library import raw_ops
from tf_fused.dispatch import _first_use, _rules, _trials, choose
from tf_fused.dispatch._first_use import Variant

TYPES = tf.float16, tf.bfloat16, tf.float32


@pytest.fixture(autouse=True)
def _trials_run_on_the_cpu(with_gpu, monkeypatch):
    monkeypatch.setattr(_first_use, "_devices", lambda: ["CPU:0"])


@pytest.mark.parametrize("dtype", TYPES, ids=repr)
@pytest.mark.parametrize("op", [x for x in _rules.WITH_CUDA if x != "attention"])
def test_right_kernels_pass(op, dtype):
    assert _first_use.fault_of_variant(Variant(op, dtype)) is None


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("dtype", TYPES, ids=repr)
@pytest.mark.parametrize("head_size", _trials.HEAD_SIZES)
def test_right_attention_passes(head_size, dtype):
    for option in None, *_trials.ATTENTION_OPTIONS:
        assert _first_use.fault_of_variant(Variant("attention", dtype, head_size, option)) is None


@pytest.mark.parametrize("op", _rules.WITH_CUDA)
def test_right_kernels_pass_under_xla(op):
    variant = Variant(op, tf.float16, 32 * (op == "attention"), under_xla=True)
    assert _first_use.fault_of_variant(variant) is None


def test_the_head_sizes_are_those_that_are_compiled():
    source = (checks.ROOT / "cc/core/ops/attention/cuda/tiling.cuh").read_text()
    sizes = re.findall(r"visit\(AttentionTiling<T, ([\w:]+),", source)
    assert sizes == [*map(str, _trials.HEAD_SIZES[:-1]), "attention::kMaxGpuHeadSize"]


def plant(monkeypatch, is_wrong):
    """Makes attention 2% too large in the calls for which `is_wrong` holds."""
    right = raw_ops.tf_fused_attention

    def attend(**arguments):
        results = right(**arguments)
        return results._replace(output=results.output * 1.02) if is_wrong(arguments) else results

    monkeypatch.setattr(raw_ops, "tf_fused_attention", attend)


def is_fused(head_size=16, dtype=tf.float16, jit_compile=False, **options):
    def attend(x):
        return tf_fused.attention(x, x, x, **options)

    case = dataclasses.replace(op_table.attention((5, 2, 1)), fused=attend)
    case = dataclasses.replace(case, shapes=[(5, 2, head_size)])
    return "TfFusedAttention" in op_types(case, dtype, jit_compile)


def test_a_fault_at_one_head_size_and_type_spares_the_others(monkeypatch):
    plant(monkeypatch, lambda x: x["key"].shape[-1] == 128 and x["key"].dtype == tf.float16)
    with pytest.warns(UserWarning, match=r"float16 kernels of attention \(heads of up to 128\)"):
        assert not is_fused(65)
    assert is_fused(64) and is_fused(129) and is_fused(65, tf.bfloat16)


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize(
    ("option", "sign", "options"),
    [
        ("biases", "biases", {"biases": np.zeros(5, "f")}),
        ("mask", "mask", {"mask": np.ones(5, bool)}),
        ("window", "causal", {"causal": True}),
        ("window", "window", {"window": (1, 1)}),
        ("segment_ids", "key_ids", {"segment_ids": np.arange(5)}),
        ("dropout", "seed", {"dropout_rate": 0.1}),
        ("relative_bias", "relative_bias", {"relative_bias": np.zeros([2, 3], "f")}),
        ("soft_cap", "soft_cap", {"soft_cap": 9.0}),
        ("sinks", "sinks", {"sinks": np.zeros(2, "f")}),
        ("logsumexp", "with_logsumexp", {"return_logsumexp": True}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_fault_in_one_option_spares_the_calls_without_it(option, sign, options, monkeypatch):
    plant(monkeypatch, lambda arguments: bool(arguments[sign]))
    assert is_fused()
    with pytest.warns(UserWarning, match=rf"32, {option}\) failed a check"):
        assert not is_fused(**options)
    assert is_fused()


def test_a_site_that_needs_a_wrong_variant_stays_stock_and_says_so(monkeypatch):
    def attend(x, visible):
        logits = tf.where(visible, tf.matmul(x, x, transpose_b=True), tf.constant(-1e4, x.dtype))
        return tf.nn.softmax(logits) @ x

    plant(monkeypatch, lambda arguments: bool(arguments["ceiling"]))
    specs = tf.TensorSpec([2, 5, 16], tf.float16), tf.TensorSpec([5, 5], tf.bool)
    with pytest.warns(UserWarning, match="failed a check"):
        (site,) = tf_fused.fusion_report(attend, *specs)
    assert "hiding) failed a check" in site.reason


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_fault_under_xla_alone_is_found_by_the_first_trace(jit_compile, monkeypatch):
    """XLA may later compile a function that was traced without it. It never sees an eager call."""
    plant(monkeypatch, lambda _: _private.is_tracing_for_xla())
    with pytest.warns(UserWarning, match=r"under XLA\) failed a check"):
        assert not is_fused(jit_compile=jit_compile)
    assert choose("attention", [tf.TensorSpec([16], tf.float16)]).is_kernel


def replace_einsums_first_trial(monkeypatch, native):
    trial = _trials.TRIALS["einsum"][0]
    replaced = dataclasses.replace(trial, native=lambda *x: native(trial.native(*x)))
    monkeypatch.setitem(_trials.TRIALS, "einsum", [replaced])


def test_a_kernel_that_is_slightly_wrong_is_tried_once_and_never_used(monkeypatch):
    calls = []
    replace_einsums_first_trial(monkeypatch, lambda x: calls.append(x) or x * 1.001)
    with pytest.warns(UserWarning, match="float32 kernels of einsum failed a check") as caught:
        assert not uses_kernels() and not uses_kernels()
    assert len(calls) == len(caught) == 1
    with tf_fused.backend("native"):
        assert uses_kernels()


@pytest.mark.parametrize(
    ("error", "is_tried_again"),
    [
        (tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor"), True),
        (tf.errors.InternalError(None, None, "Dst tensor is not initialized."), True),
        (tf.errors.FailedPreconditionError(None, None, "Failed to allocate scratch buffer"), True),
        (MemoryError(), True),
        (tf.errors.InternalError(None, None, "an illegal memory access was encountered"), False),
    ],
)
def test_running_out_of_memory_is_no_failure(error, is_tried_again, monkeypatch):
    errors = [error]

    def fail_once(result):
        if errors:
            raise errors.pop()
        return result

    replace_einsums_first_trial(monkeypatch, fail_once)
    with pytest.warns(UserWarning, match="no memory yet" if is_tried_again else "failed a check"):
        assert not uses_kernels()
    assert uses_kernels() == is_tried_again
