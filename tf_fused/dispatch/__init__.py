"""Decides whether a call runs a kernel of this package or stock TensorFlow.

Ops, layers and the patterns of `fuse` ask `choose`, whose rules are the table in `_rules.py`.
*Stock* means what would run without this package. The *reference* is `tf_fused.reference`: our ops,
written in stock ops.
"""

from tf_fused.dispatch._backend import backend, is_native, is_reference
from tf_fused.dispatch._call import Caller, Implementation
from tf_fused.dispatch._choose import Choice, NoKernelError, choose, gradient_scope

__all__ = [
    "Caller",
    "Choice",
    "Implementation",
    "NoKernelError",
    "backend",
    "choose",
    "gradient_scope",
    "is_native",
    "is_reference",
]
