"""Every op in stock TensorFlow, with the same signature and meaning.

These run on any device, under XLA, and in a SavedModel that is loaded without tf_fused. All but
`linear_cross_entropy` store the large intermediate tensors that the kernels avoid.
"""

from tf_fused.reference._additive_scores import additive_scores
from tf_fused.reference._attention import attention
from tf_fused.reference._block_einsum import block_einsum
from tf_fused.reference._einsum import einsum
from tf_fused.reference._expert_matmul import expert_matmul
from tf_fused.reference._gather_scatter import index_select_cat, scaled_index_add
from tf_fused.reference._linear_cross_entropy import linear_cross_entropy
from tf_fused.reference._merge_attention import merge_attention
from tf_fused.reference._qkv_projection import qkv_projection
from tf_fused.reference._relative_bias import alibi_relative_bias, t5_relative_bias

__all__ = [
    "additive_scores",
    "alibi_relative_bias",
    "attention",
    "block_einsum",
    "einsum",
    "expert_matmul",
    "index_select_cat",
    "linear_cross_entropy",
    "merge_attention",
    "qkv_projection",
    "scaled_index_add",
    "t5_relative_bias",
]
