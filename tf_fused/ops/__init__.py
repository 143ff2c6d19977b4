"""The native ops: one module each, with its call and its registered gradients."""

from tf_fused.ops import _vectorization  # noqa: F401
