"""The ops of the protein layers in stock ops. On a GPU, the layers pass in the fused `einsum`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tf_fused.base._shapes import as_shape, check, sizes_of, widened, with_sizes
from tf_fused.reference._einsum import einsum as stock_einsum

_Einsum: TypeAlias = Callable[..., tf.Tensor]

_NORM_EPSILON, _COUNT_EPSILON = 1e-5, 1e-3


def _standardized(x: tf.Tensor) -> tf.Tensor:
    centred = widened(x) - tf.reduce_mean(widened(x), -1, keepdims=True)
    # A product, since the third derivative of a power would be NaN at zero.
    variance = tf.reduce_mean(centred * centred, -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + _NORM_EPSILON)


def _affine(x: tf.Tensor, matrix: tf.Tensor, einsum: _Einsum) -> tf.Tensor:
    """Multiplies `x` by a matrix whose last row is a bias."""
    return einsum("...c,cd->...d", x, matrix[:-1]) + matrix[-1]


def _factors(mask: list[tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Returns the optional mask as ones and zeros that broadcast over the channels of `x`."""
    if not mask:
        return tf.ones(as_shape([*sizes_of(x)[:-1], 1]), x.dtype)
    return tf.cast(with_sizes("mask", mask[0], sizes_of(x)[:-1]), x.dtype)[..., None]


def triangle_multiplication(
    pair: tf.Tensor,
    mask: list[tf.Tensor],
    projections: tf.Tensor,
    output_map: tf.Tensor,
    incoming: bool,
    einsum: _Einsum = stock_einsum,
) -> tf.Tensor:
    maps = {"projections": projections, "output_map": output_map}
    check("TriangleMultiplication", {"pair": pair, "mask": mask, **maps})
    *leading, _, residues, channels = sizes_of(pair)
    x = _standardized(with_sizes("pair", pair, [*leading, residues, residues, channels]))
    hidden = sizes_of(output_map)[0] - 1
    left, left_gate, right, right_gate, gate = (
        _affine(x, projections[:, i * hidden : (i + 1) * hidden if i < 4 else None], einsum)
        for i in range(5)
    )
    left *= tf.sigmoid(left_gate) * _factors(mask, x)
    right *= tf.sigmoid(right_gate) * _factors(mask, x)
    equation = "...kic,...kjc->...ijc" if incoming else "...ikc,...jkc->...ijc"
    product = _standardized(einsum(equation, left, right))
    return tf.cast(_affine(product, output_map, einsum) * tf.sigmoid(gate), pair.dtype)


def outer_product_mean(
    msa: tf.Tensor,
    mask: list[tf.Tensor],
    projections: tf.Tensor,
    output_map: tf.Tensor,
    einsum: _Einsum = stock_einsum,
) -> tf.Tensor:
    maps = {"projections": projections, "output_map": output_map}
    check("OuterProductMean", {"msa": msa, "mask": mask, **maps})
    x = _standardized(msa)
    factors = _factors(mask, x)
    left, right = tf.split(_affine(x, projections, einsum) * factors, 2, -1)
    outer = einsum("...sic,...sjd->...ijcd", left, right)
    outer = tf.reshape(outer, as_shape([*sizes_of(outer)[:-2], sizes_of(output_map)[0] - 1]))
    counts = einsum("...sic,...sjc->...ijc", factors, factors)
    return tf.cast(_affine(outer, output_map, einsum) / (_COUNT_EPSILON + counts), msa.dtype)
