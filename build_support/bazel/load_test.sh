#!/usr/bin/env bash
# Loads the op library into TensorFlow, and runs an op with and without XLA.
exec python3 - "$1" <<'PYTHON'
import os, sys
import tensorflow as tf

ops = tf.load_op_library(os.path.abspath(sys.argv[1]))
for xla in (False, True):
    dot = tf.function(lambda x: ops.tf_fused_einsum(x, x, equation="i,i"), jit_compile=xla)
    with tf.device("CPU"):
        assert float(dot(tf.constant([3.0, 4.0]))) == 25
PYTHON
