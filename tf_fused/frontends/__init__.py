"""`fuse` and `fusion_report`, for functions and for Keras."""

from tf_fused.frontends._fuse import fuse, fusion_report

__all__ = ["fuse", "fusion_report"]
