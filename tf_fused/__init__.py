"""Fused C++ ops for TensorFlow, with gradients."""

# First, because it explains a missing or mismatched build before anything trips over one.
from tf_fused.base._library import build_info

# isort: split
from tf_fused import reference
from tf_fused.dispatch import backend
from tf_fused.frontends import fuse, fusion_report
from tf_fused.ops import _protein  # noqa: F401 (a loaded model needs its gradients)
from tf_fused.ops._block_layout import BlockLayout
from tf_fused.ops._explain import explain
from tf_fused.ops.additive_scores import additive_scores
from tf_fused.ops.attention import attention
from tf_fused.ops.block_einsum import block_einsum
from tf_fused.ops.einsum import einsum
from tf_fused.ops.expert_matmul import expert_matmul
from tf_fused.ops.index_select_cat import index_select_cat
from tf_fused.ops.linear_cross_entropy import linear_cross_entropy
from tf_fused.ops.qkv_projection import qkv_projection
from tf_fused.ops.scaled_index_add import scaled_index_add
from tf_fused.reference import alibi_relative_bias, merge_attention, t5_relative_bias

# The one place that states the release. The build reads it, and adds a label such as "+tf2.22".
__version__ = "0.2.0"

__all__ = [
    "BlockLayout",
    "additive_scores",
    "alibi_relative_bias",
    "attention",
    "backend",
    "block_einsum",
    "build_info",
    "einsum",
    "expert_matmul",
    "explain",
    "fuse",
    "fusion_report",
    "index_select_cat",
    "linear_cross_entropy",
    "merge_attention",
    "qkv_projection",
    "reference",
    "scaled_index_add",
    "t5_relative_bias",
]

# Imported now, so that Keras can load the layers by name.
try:
    from tf_fused import layers

    __all__ += ["layers"]
except ImportError as error:
    # The ops work with any Keras, on any backend, so only a use of the layers fails.
    _layers_error = error

    def __getattr__(name: str) -> object:
        if name == "layers":
            raise _layers_error
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
