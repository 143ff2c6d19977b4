"""Measures the whole process's peak memory for one forward and backward pass of attention.

The default is AlphaFold's extra-MSA shape, whose float32 logits alone would take 24 GB.
"""

from __future__ import annotations

import contextlib
import resource
import time

import tensorflow as tf
from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import recording
from benchmarks.harness.contenders import finished, with_gradients
from benchmarks.harness.report import Row

_SHAPE = flags.DEFINE_list("shape", "5120,384,8,8", "N,L,H,D: N sequences of length L.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16", "float16"], "The type.")
_PAIR_BIAS = flags.DEFINE_bool("pair_bias", True, "Add a trained [H, L, L] bias.")
flags.register_validator(
    _SHAPE, lambda sizes: len(sizes) == 4 and all(map(str.isdigit, sizes)), "must be N,L,H,D"
)


def main(_: list[str]) -> None:
    shape = rows, length, heads, _size = [int(size) for size in _SHAPE.value]
    shapes = [shape] * 3 + [[rows, 1, 1, length]] + [[heads, length, length]] * _PAIR_BIAS.value
    trained = [i for i in range(len(shapes)) if i != 3]
    step = with_gradients(lambda q, k, v, *biases: tf_fused.attention(q, k, v, biases), trained)
    with tf.device("CPU"):
        *inputs, upstream = (tf.random.uniform(s, -1, 1, _DTYPE.value) for s in [*shapes, shape])
        start = time.perf_counter()
        results = finished(tf.function(step, autograph=False)(inputs, [upstream]))
        seconds = time.perf_counter() - start

    tensors = sum(x.shape.num_elements() * x.dtype.size for x in [*inputs, upstream, *results])
    print(f"time: {seconds:.1f} s")
    print(f"inputs, outputs and gradients: {tensors / 1e6:.1f} MB")
    # The allocator keeps count only when oneDNN is on.
    with contextlib.suppress(ValueError):
        if held := tf.config.experimental.get_memory_info("CPU:0")["peak"]:
            print(f"allocated beyond them: {(held - tensors) / 1e6:.1f} MB")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"process peak: {peak / 1e6:.0f} MB")
    sizes = {"tensors": tensors, "process": peak}
    recording.save([Row(str(shape), _DTYPE.value, k, peak_mb=x / 1e6) for k, x in sizes.items()])


if __name__ == "__main__":
    flags.adopt_module_key_flags(recording)
    app.run(main)
