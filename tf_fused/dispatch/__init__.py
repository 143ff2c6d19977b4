"""Decides whether a call runs a kernel of this package or stock TensorFlow.

Ops, layers and patterns ask `choose`. Its rules are the table in `_rules.py`.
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
