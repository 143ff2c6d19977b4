"""Tells `tf.vectorized_map`, and so `tape.jacobian`, to run each native op in a loop.

A call already uses every thread. One call on the whole stack would also change what dropout drops,
and would sum the gradients that each entry is to have for itself.
"""

from __future__ import annotations

from tensorflow.python.ops.parallel_for import pfor

from tf_fused._library import raw_ops

for _name in dir(raw_ops):
    if _name.startswith("TfFused"):
        pfor.RegisterPFor(_name)(pfor._fallback_converter)
