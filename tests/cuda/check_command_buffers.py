"""Whether XLA plans to record our custom call in a CUDA graph. The stand-in cannot run one."""

import os
import re
import tempfile
from pathlib import Path

DUMP = tempfile.TemporaryDirectory()
# XLA reads this once. The other checks turn command buffers off, and this one has the defaults.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_dump_to={DUMP.name}"

import tensorflow as tf  # noqa: E402

import tf_fused  # noqa: E402


def test_one_command_buffer_holds_our_calls_and_the_stock_kernels_between_them():
    @tf.function(jit_compile=True, autograph=False)
    def layers(x):
        for _ in range(4):
            x = tf.tanh(tf_fused.attention(x, x, x))
        return x

    with tf_fused.backend("native"), tf.device("GPU:0"):
        layers.experimental_get_compiler_ir(tf.constant(1.0, shape=[5, 2, 8]))("optimized_hlo")
    # XLA writes this only if it made a command buffer. What that holds is indented under it.
    files = Path(DUMP.name).glob("*.thunk_sequence_after_thunk_passes.txt")
    plan = "".join(file.read_text() for file in files)
    assert re.findall(r"^\d+: (k\w+)", plan, re.M) == ["kCommandBuffer"]
    assert len(re.findall(r"^ +\d+: kCustomCall ", plan, re.M)) == 4
