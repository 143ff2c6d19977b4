"""The scratch that kernels ask for, which is all that they use beyond inputs and outputs."""

import os
import re

import checks
import numpy as np
import pytest
import tensorflow as tf

from tf_fused import _core, reference

MB = 1 << 20


def scratch(op, threads=2, **arguments):
    def spec(value):
        return tf.TensorSpec(value) if isinstance(value, tuple) else value

    named = {
        k: list(map(spec, v)) if isinstance(v, list) else spec(v) for k, v in arguments.items()
    }
    return _core.scratch_bytes(op, named, threads=threads)


def attention_scratch(shape, biases=(), threads=2):
    inputs = {"query": shape, "key": shape, "value": shape, "biases": list(biases)}
    saved = {"output": shape, "statistics": (*shape[:-1], 2), "upstream": shape}
    return max(
        scratch("Attention", threads, **inputs),
        scratch("AttentionGrad", threads, **inputs, **saved),
    )


@pytest.mark.parametrize("leading", [(1,), (3,), (64,)])
@pytest.mark.parametrize("heads", [1, 8, 12])
@pytest.mark.parametrize("length", [256, 512, 1000, 4096, 20_000])
def test_attention_scratch_grows_no_faster_than_the_length(leading, heads, length):
    short, long = (attention_scratch((*leading, n, heads, 64)) for n in (length, 10 * length))
    assert long <= 10 * short


@pytest.mark.parametrize(("rows", "length"), [(5120, 384), (256, 256), (512, 1024), (8, 4096)])
def test_a_trained_bias_costs_one_copy_or_64_mb(rows, length):
    shape, bias = (rows, length, 8, 8), (8, length, length)
    extra = attention_scratch(shape, [bias]) - attention_scratch(shape)
    assert extra <= max(64 * MB, 4 * 8 * length**2) + MB


@pytest.mark.parametrize(
    ("query", "key", "biases"),
    [
        ((8, 4096, 8, 64), (8, 4096, 8, 64), [(4096, 4096)]),
        ((256, 1100, 8, 32), (256, 1100, 8, 32), [(8, 1100, 1100), (256, 1, 1, 1100)]),
        ((1, 65536, 1, 64), (1, 65536, 1, 64), []),
        ((1, 65536, 1, 64), (1, 128, 1, 64), []),
        ((1, 1, 8, 64), (1, 65536, 1, 64), []),
    ],
)
def test_awkward_shapes_still_give_every_thread_work(query, key, biases):
    # Each worker that gets a task gets scratch, and no other does.
    inputs = {"query": query, "key": key, "value": key, "biases": biases}
    saved = {"output": query, "statistics": (*query[:-1], 2), "upstream": query}
    for op, more in (("Attention", {}), ("AttentionGrad", saved)):
        sizes = [scratch(op, threads, **inputs, **more) for threads in (6, 7, 8)]
        assert sizes[0] < sizes[1] < sizes[2]


@pytest.mark.parametrize("threads", [2, 16, 64])
@pytest.mark.parametrize(
    ("query", "key"),
    [
        ((1, 512, 12, 16), (1, 512, 12, 16)),
        ((1, 6144, 1, 8), (1, 1024, 1, 8)),
        ((1, 1, 32, 64), (1, 8192, 8, 64)),
    ],
    ids=["heads", "one_head", "decoding"],
)
def test_batch_1_gives_about_a_task_to_each_thread_or_more(query, key, threads):
    inputs = {"query": np.ones(query, np.float32), "key": np.ones(key, np.float32)}
    inputs["value"] = inputs["key"]
    output, statistics = _core.run("Attention", inputs)
    saved = {"output": output, "statistics": statistics, "upstream": output}
    for op, more in (("Attention", {}), ("AttentionGrad", saved)):
        assert len(_core.time_tasks(op, inputs | more, threads=threads)[0]) >= 0.9 * threads


@pytest.mark.slow
def test_the_extra_msa_shape_runs_in_under_6_gb():
    output = checks.output_of("benchmarks/attention_memory.py")
    assert 4000 < float(re.search(r"process peak: (\d+) MB", output)[1]) < 6000


@pytest.mark.slow
def test_the_memory_program_runs_where_the_allocator_keeps_no_count():
    arguments = "benchmarks/attention_memory.py", "--shape=2,9,2,8"
    assert "process peak" in checks.output_of(*arguments, TF_ENABLE_ONEDNN_OPTS="0")


@pytest.mark.parametrize("equation", ["ik,kj->ij", "ki,jk->ji", "ikc,jkc->ijc"])
def test_einsum_scratch_is_bounded(equation):
    for size in (2000, 20_000, 200_000):
        shape = (size, size, 32)[: equation.index(",")]
        assert scratch("Einsum", a=shape, b=shape, equation=equation) < 24 * MB


@pytest.mark.parametrize("residues", [256, 2560])
def test_the_outer_product_mean_stores_no_outer_products(residues):
    """Those would take 256 MB, and 25 GB."""
    inputs = {"msa": (128, residues, 256), "projections": (257, 64), "output_map": (1025, 128)}
    saved = {"sides": (128, residues, 64), "upstream": (residues, residues, 128)}
    dsides = 4 * np.prod(saved["sides"])
    assert scratch("OuterProductMean", **inputs) < 24 * MB
    assert scratch("OuterProductMeanGrad", **inputs, **saved) < 24 * MB + dsides


def test_additive_scores_store_nothing_for_each_pair():
    inputs = {"query": (8, 500, 256), "keys": (8, 500, 256), "weight": (256,)}
    assert scratch("AdditiveScores", **inputs) < MB
    assert scratch("AdditiveScoresGrad", **inputs, upstream=(8, 500, 500)) < MB


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16], ids=["float32", "float16"])
@pytest.mark.parametrize("growth", [1, 10, 100])
def test_block_einsum_scratch_is_bounded(growth, dtype):
    layout = {"block_mask": tf.TensorSpec([32, 32], tf.bool), "block_size": 32, "num_blocks": 300}
    blocks, n = (300, 32, 32), 1024
    for equation, a, b, result in [
        ("tr,rc->tc", (4096 * growth, n), blocks, (4096 * growth, n)),
        ("bct,brc->brt", (8 * growth, n, 200), (8 * growth, *blocks), (8 * growth, n, 200)),
        ("htr,hrc->tc", (10 * growth, 64, n), (10 * growth, *blocks), (64, n)),
    ]:
        shapes = {"a": a, "b": b, "upstream": result}
        specs = {name: tf.TensorSpec(shape, dtype) for name, shape in shapes.items()}
        for op in ("BlockEinsum", "BlockEinsumGrad"):
            assert scratch(op, equation=equation, packed=1, **layout, **specs) < 36 * MB


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [2048, 20_480])
def test_the_cross_entropy_keeps_the_logits_of_512_tokens(tokens, transposed, dtype):
    channels, words = 512, 128_256
    inputs = {
        "hidden": tf.TensorSpec([tokens, channels], dtype),
        "kernel": tf.TensorSpec([words, channels] if transposed else [channels, words], dtype),
        "labels": tf.TensorSpec([tokens], tf.int32),
        "transpose_kernel": transposed,
    }
    units = {f"unit_d{name}": (0,) for name in ("hidden", "kernel", "bias")}
    bound, copy = 4 * 512 * words + 32 * tokens, 4 * channels * words * (dtype != tf.float32)
    assert scratch("LinearCrossEntropy", **inputs) < 8 * MB
    assert scratch("LinearCrossEntropy", **inputs, with_dhidden=True, with_dkernel=True) <= bound
    assert scratch("LinearCrossEntropyGrad", **inputs, **units, upstream=()) <= bound + copy


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("tokens", [1, 4096, 40_960])
def test_the_experts_copy_neither_tokens_nor_kernels(tokens, shared, dtype):
    """The kernels take 256 MB in bfloat16, and the rows of 4096 tokens' slots 64 MB."""
    inputs = {
        "x": tf.TensorSpec([tokens, 1 if shared else 8, 1024], dtype),
        "kernels": tf.TensorSpec([64, 1024, 2048], dtype),
        "index": tf.TensorSpec([tokens, 8], tf.int32),
    }
    upstream = tf.TensorSpec([tokens, 8, 2048], dtype)
    bound = 24 * MB + 16 * 8 * tokens
    sums_of_dx = 4 * tokens * 1024 * (shared and dtype != tf.float32)
    assert scratch("ExpertMatmul", **inputs) < bound
    assert scratch("ExpertMatmulGrad", **inputs, upstream=upstream) < bound + sums_of_dx


@pytest.mark.parametrize("tokens", [1, 100, 40_000])
def test_their_reference_makes_no_tensor_over_twice_its_slots_or_its_kernels(tokens):
    def step(x, kernels, index):
        return checks.run(lambda *xs: reference.expert_matmul(*xs, index), [x, kernels], None)

    specs = map(tf.TensorSpec, [(tokens, 1, 512), (64, 512, 512)])
    index = tf.TensorSpec([tokens, 8], tf.int32)
    graph = tf.function(step, autograph=False).get_concrete_function(*specs, index).graph
    sizes = [x.shape.num_elements() for op in graph.get_operations() for x in op.outputs]
    assert max(sizes) <= 2 * max(8 * tokens * 512, 64 * 512 * 512)


# Prints the growth of the process in each mode, in logits of so many tokens.
CROSS_ENTROPY_PEAKS = """
import sys, tensorflow as tf, tf_fused
from tf_fused.self_check.memory import _with_resident_megabytes as with_megabytes
dtype, (tokens, channels, words) = sys.argv[1], map(int, sys.argv[2:])
shapes = [tokens, channels], [channels, words], [words]
x, kernel, bias = (tf.random.normal(shape, dtype=dtype) for shape in shapes)
def step(x, kernel, options):
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        labels = tf.zeros_like(x[:, 0], tf.int32)
        loss, _ = tf_fused.linear_cross_entropy(
            x, kernel, labels, bias, return_predictions=True, **options
        )
    return tape.gradient(loss, [x, kernel])
for options in {}, {"reduction": "none", "soft_cap": 5.0, "label_smoothing": 0.1}:
    specs = [tf.TensorSpec([None, None], dtype)] * 2
    eager = lambda x, kernel: step(x, kernel, options)
    traced = [tf.function(eager, specs, autograph=False, jit_compile=xla) for xla in (False, True)]
    for call in eager, *traced:
        print(with_megabytes(lambda: call(x, kernel)[1]._numpy())[1] * 1e6 / 4 / words)
"""


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("float32", marks=pytest.mark.slow),
        pytest.param("bfloat16", marks=pytest.mark.release),
    ],
)
@pytest.mark.parametrize(("tokens", "channels", "words"), [(1200, 4, 40_000), (450, 512, 20_000)])
@pytest.mark.parametrize("name", ["native", "reference"])
def test_so_does_a_process_that_trains_with_it(name, tokens, channels, words, dtype):
    # oneDNN's allocator, and malloc for blocks of up to 32 MB, would keep what has been freed.
    settings = {"TF_ENABLE_ONEDNN_OPTS": "0", "MALLOC_MMAP_THRESHOLD_": str(MB)}
    settings["TF_FUSED_BACKEND"] = name
    arguments = dtype, tokens, channels, words
    output = checks.output_of("-c", CROSS_ENTROPY_PEAKS, *arguments, **settings)
    # Each gradient comes with a float32 copy. A CPU's stock products widen a half type besides.
    copies = 2 if dtype == "float32" else 1.5 + 2 * (name == "reference")
    bound = 512 + copies * (channels + tokens * channels / words)
    # The kernel also packs a chunk of `hidden` twice, and each thread has buffers of its own.
    bound += (8 * 432 * channels + 2 * MB * len(os.sched_getaffinity(0))) / 4 / words
    peaks = list(map(float, output.split()))
    assert len(peaks) == 6 and all(100 < peak < bound for peak in peaks), peaks
