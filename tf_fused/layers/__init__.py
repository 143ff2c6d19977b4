"""Keras layers on the fused ops."""

from tf_fused.base._keras_support import require_supported_keras

# Before the layers are imported, which could fail on such a Keras with an obscure message.
# ruff: noqa: E402
require_supported_keras()

from tf_fused.layers.additive_attention import AdditiveAttention
from tf_fused.layers.bahdanau_attention import BahdanauAttention
from tf_fused.layers.block_sparse_dense import BlockSparseDense
from tf_fused.layers.evoformer_attention import EvoformerAttention
from tf_fused.layers.grouped_query_attention import GroupedQueryAttention
from tf_fused.layers.mixture_of_experts import MixtureOfExperts
from tf_fused.layers.multi_head_attention import MultiHeadAttention
from tf_fused.layers.outer_product_mean import OuterProductMean
from tf_fused.layers.stochastic_depth import StochasticDepth
from tf_fused.layers.triangle_multiplication import TriangleMultiplication

# Keras exports its GroupedQueryAttention under this name.
GroupQueryAttention = GroupedQueryAttention

__all__ = [
    "AdditiveAttention",
    "BahdanauAttention",
    "BlockSparseDense",
    "EvoformerAttention",
    "GroupQueryAttention",
    "GroupedQueryAttention",
    "MixtureOfExperts",
    "MultiHeadAttention",
    "OuterProductMean",
    "StochasticDepth",
    "TriangleMultiplication",
]
