"""`fuse` and `fusion_report`, for functions and for Keras.

Each wraps a call in a `fusion.Region`, which rewrites what that call traces. `tf_fused.fusion`
explains the words that are used here, such as *site* and *stock*.
"""

from tf_fused.frontends._fuse import fuse, fusion_report

__all__ = ["fuse", "fusion_report"]
