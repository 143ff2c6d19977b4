"""Our GPU op kernels and XLA custom call, through real TensorFlow, on two stand-in cards."""

import dataclasses
import re

import checks
import numpy as np
import op_table
import pytest
import stand_in
import tensorflow as tf
from stand_in import ATTENTION, assert_right, launches, our_launches, runner

import tf_fused
from tf_fused.base._library import raw_ops
from tf_fused.dispatch import _first_use, _rules, _trials, choose
from tf_fused.dispatch._first_use import Variant
from tf_fused.self_check import table, timing, values

# The first three have no GPU kernels, and stock ops finish the log-sum-exp.
LEFT_OUT = ("triangle_outgoing", "outer_product_mean", "cross_entropy", "attention_by_position")
CASES = {name: case for name, case in op_table.ONE_OF_EACH.items() if name not in LEFT_OUT}
CASES["attention_by_position"] = op_table.attention(
    (2, 4, 4, 2),
    (2, 6, 2, 2),
    query_offset=[2, 0],
    window=(3, 1),
    segment_ids=(np.array([[0, 0, 7, 0], [0, 0, 0, 3]]), np.array([0, 0, 7, 0, 7, 0], "i")),
    relative_bias=(4, 5),
    soft_cap=1.5,
)


@pytest.fixture(autouse=True)
def _afresh():
    stand_in.start_afresh()


@pytest.mark.parametrize(
    ("mode", "device", "dtype"),
    [("eager", 0, tf.float32), ("graph", 1, tf.float16), ("xla", 1, tf.bfloat16)],
    ids=["eager", "graph", "xla"],
)
@checks.every_case(CASES)
def test_every_op_and_its_gradient(case, mode, device, dtype):
    """Inputs start on the host. The stand-in refuses the memory or a stream of another card."""
    with tf_fused.backend("native"):
        assert_right(case, dtype, runner(f"GPU:{device}", mode))
    assert [x.device for x in our_launches()] == [str(device)] * 2


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_auto_places_a_call_on_the_first_card(mode):
    # This first call runs the checks.
    assert_right(ATTENTION, tf.float16, runner(None, mode))
    launches()
    assert_right(ATTENTION, tf.float16, runner(None, mode))
    assert [(x.name, x.device) for x in our_launches()] == [
        ("Attention", "0"),
        ("AttentionGrad", "0"),
    ]


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("device", ["GPU:0", "GPU:1"])
def test_our_kernels_share_the_stream_of_tensorflows(device, jit_compile):
    @tf.function(jit_compile=jit_compile)
    def call(x):
        return tf.transpose(tf_fused.attention(x, x, x), [2, 1, 0])

    with tf_fused.backend("native"), tf.device(device):
        call(tf.constant(np.ones([5, 3, 8], np.float32))).numpy()
    seen = launches()
    assert [x.name for x in seen] == ["Attention", "stock"]
    assert seen[0].stream == seen[1].stream


def test_xla_refuses_a_size_that_depends_on_values():
    @tf.function(jit_compile=True)
    def call(x):
        kept = tf.boolean_mask(x, x > 0)
        return tf_fused.einsum("i,i", kept, kept)

    refused = pytest.raises(tf.errors.InvalidArgumentError, match="may depend on values")
    with tf_fused.backend("native"), tf.device("GPU:0"), refused:
        call(tf.constant([1.0, -1.0]))


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_failed_launch_is_an_internal_error(mode, monkeypatch):
    monkeypatch.setenv("TF_FUSED_FAIL_LAUNCHES", "1")
    failed = pytest.raises(tf.errors.InternalError, match="failed to launch on NVIDIA A100")
    with tf_fused.backend("native"), failed:
        assert_right(ATTENTION, tf.float16, runner("GPU:0", mode))


def test_xla_leaves_out_a_call_whose_results_are_empty():
    """It would launch nothing, and some versions of XLA cannot record that in a CUDA graph."""
    outer = tf.function(lambda a, b: tf_fused.einsum("i,j->ij", a, b), jit_compile=True)
    with tf_fused.backend("native"), tf.device("GPU:0"):
        operands = [tf.constant(np.ones(size, np.float32)) for size in (3, 0)]
        assert outer(*operands).shape == (3, 0)
        assert "custom-call" not in outer.experimental_get_compiler_ir(*operands)("hlo")


def test_the_self_check_and_its_timing_run_our_kernels_on_a_card(monkeypatch, capsys):
    # "auto" leaves this product to TensorFlow, whose kernels do nothing here.
    shapes = [(1, 32, 33), (33, 1, 32)]
    (row,) = (row for row in table.ROWS if row.name == "einsum")
    row = dataclasses.replace(row, checked_shapes=shapes, timed_shapes=lambda factor: shapes)
    monkeypatch.setattr(values, "ROWS", [row])
    # The stand-in lacks cuBLAS, which float64 and a true baseline would call.
    monkeypatch.setattr(values, "_COLUMNS", [(tf.float16, False), (tf.float32, True)])
    stock = [lambda a, b: a[:, :, :32] + b[:32, 0]]
    monkeypatch.setattr(timing, "ROWS", [dataclasses.replace(row, stock=stock)])
    assert values.print_table("GPU:1") == 0
    assert {x.device for x in our_launches()} == {"1"}
    assert timing.print_table("GPU:1", None) == 0
    assert re.search(r"float16.* forward .* stock ops\n +both ", capsys.readouterr().out, re.S)
    assert {(x.name, x.device) for x in our_launches()} == {("Einsum", "1"), ("EinsumGrad", "1")}


def test_one_function_spans_two_cards():
    @tf.function
    def call(x):
        for device in ("GPU:0", "GPU:1", "CPU:0"):
            with tf.device(device):
                x = tf_fused.einsum("ij,jk->ik", x, x)
        return x

    x = np.random.default_rng(0).integers(-1, 2, [4, 4]).astype(np.float32)
    with tf_fused.backend("native"):
        np.testing.assert_array_equal(call(x), np.linalg.matrix_power(x, 8))
    assert [x.device for x in our_launches()] == ["0", "1"]


@pytest.mark.parametrize(
    "case",
    [ATTENTION, op_table.einsum("ik,kj->ij", (32, 40), (40, 33))],
    ids=["attention", "dense"],
)
def test_auto_leaves_small_float32_work_to_tensorflow(case):
    with tf.device("CPU"):
        inputs = checks.inputs_of(case, tf.float32)
    graph = tf.function(case.fused, autograph=False).get_concrete_function(*inputs).graph
    assert not [op for op in graph.get_operations() if op.type.startswith("TfFused")]


def test_a_wide_head_whose_size_is_unknown_falls_back():
    @tf.function(input_signature=[tf.TensorSpec([3, 1, None], tf.float16)])
    def call(x):
        return tf_fused.attention(x, x, x)

    x = np.ones([3, 1, 512], np.float16)
    with pytest.warns(UserWarning, match="unknown while tracing"):
        call.get_concrete_function()
    with tf.device("CPU"):
        np.testing.assert_allclose(call(x), x, rtol=1e-3)
    assert not our_launches()


TYPES = tf.float16, tf.bfloat16, tf.float32
SIZES = _trials.HEAD_SIZES
OTHER_OPS = [op for op in _rules.WITH_CUDA if op != "attention"]
VARIANTS = [
    *(Variant(op, dtype) for op in OTHER_OPS for dtype in TYPES),
    *(Variant(op, tf.float16, under_xla=True) for op in OTHER_OPS),
    *(Variant("attention", dtype, size) for dtype in TYPES for size in SIZES),
    Variant("attention", tf.float16, 32, under_xla=True),
    # Each option in each type. The head sizes take turns, since the emulator is slow.
    *(
        Variant("attention", dtype, SIZES[(i + j) % len(SIZES)], option)
        for i, option in enumerate(_trials.ATTENTION_OPTIONS)
        for j, dtype in enumerate(TYPES)
    ),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_check_on_first_use_passes_on_both_cards(variant):
    assert _first_use.fault_of_variant(variant) is None
    assert {x.device for x in our_launches()} == {"0", "1"}
    assert _first_use.fault_of_variant(variant) is None
    assert not launches()


def attention_is_fused(head_size, jit_compile=False, **options):
    function = tf.function(
        lambda x: tf_fused.attention(x, x, x, **options), jit_compile=jit_compile, autograph=False
    )
    graph = function.get_concrete_function(tf.TensorSpec([5, 2, head_size], tf.float16)).graph
    return any(op.type == "TfFusedAttention" for op in graph.get_operations())


def test_a_fault_in_one_variant_is_found_and_spares_the_others(monkeypatch):
    right = raw_ops.tf_fused_attention_grad

    def gradient(**arguments):
        is_wrong = arguments["key"].shape[-1] > 32 and arguments["seed"]
        monkeypatch.setenv("TF_FUSED_WRONG_OP", "AttentionGrad" if is_wrong else "")
        return right(**arguments)

    monkeypatch.setattr(raw_ops, "tf_fused_attention_grad", gradient)
    with pytest.warns(UserWarning, match=r"\(heads of up to 64, dropout\) failed a check on GPU:0"):
        assert not attention_is_fused(48, dropout_rate=0.1)
    assert attention_is_fused(48) and attention_is_fused(16, dropout_rate=0.1)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_xlas_path_is_checked_by_the_first_trace(jit_compile, monkeypatch):
    eager_call = "attention", [tf.TensorSpec([16], tf.float16)]
    assert choose(*eager_call).is_kernel
    monkeypatch.setenv("TF_FUSED_WRONG_OP", "Attention")
    with pytest.warns(UserWarning, match=r"under XLA\) failed a check on GPU:0"):
        assert not attention_is_fused(16, jit_compile)
    assert choose(*eager_call).is_kernel


@pytest.mark.parametrize("wrong", ["Attention", "AttentionGrad"])
def test_a_wrong_kernel_is_found_on_first_use_and_not_used(wrong, monkeypatch):
    monkeypatch.setenv("TF_FUSED_WRONG_OP", wrong)
    specs = [tf.TensorSpec(shape, tf.float16) for shape in ATTENTION.shapes]
    with pytest.warns(UserWarning, match="of attention .* failed a check on GPU:0") as caught:
        traces = [
            tf.function(ATTENTION.fused, autograph=False).get_concrete_function(*specs)
            for _ in range(2)
        ]
    assert len(caught) == 1
    assert [x.name for x in our_launches()] == ["Attention", "AttentionGrad"]
    assert not any("TfFused" in op.type for x in traces for op in x.graph.get_operations())


def test_the_gradient_of_a_call_on_the_cpu_does_not_trust_an_untried_kernel(monkeypatch):
    monkeypatch.setenv("TF_FUSED_WRONG_OP", "AttentionGrad")
    assert_right(dataclasses.replace(ATTENTION, fused=stand_in.attend_on_cpu), tf.float16, runner())


def test_that_gradient_stays_on_the_host_in_the_scope_of_the_second_card(monkeypatch):
    monkeypatch.setenv("TF_FUSED_WRONG_OP", "AttentionGrad")
    with tf.GradientTape() as tape, tf.device("CPU:0"):
        x = tf.ones([5, 2, 16], tf.float16)
        tape.watch(x)
        y = tf_fused.attention(x, x, x)
    with pytest.warns(UserWarning, match="failed a check"):
        assert not attention_is_fused(16)
    launches()
    with tf.device("GPU:1"):
        tape.gradient(y, x, x)
    assert not our_launches()


def test_a_cpu_that_is_not_there_is_seen_to_be_a_card():
    """The inner scope inherits the number, and TensorFlow places CPU:1 on a GPU."""
    x = tf.constant(np.ones([3], np.float16))
    with tf.device("GPU:1"), tf.device("CPU"):
        assert "GPU" in tf_fused.einsum("i,i", x, x).backing_device
    assert list(_first_use._faults) == [Variant("einsum", tf.float16)]
