"""Algorithms 10 to 12 of AlphaFold 2's supplement, line by line, in the type of their input.

Weights come in the order of the layers'.
"""

import tensorflow as tf


def layer_norm(x, scale, offset):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred / tf.sqrt(tf.reduce_mean(centred**2, -1, keepdims=True) + 1e-5) * scale + offset


def linear(x, kernel, bias):
    return tf.einsum("...c,cd->...d", x, kernel) + bias


def triangle_multiplication(z, mask, weights, direction):
    norm, left, left_gate, right, right_gate, product_norm, output, output_gate = zip(
        weights[::2], weights[1::2], strict=True
    )
    present = tf.cast(mask, z.dtype)[..., None]
    z = layer_norm(z, *norm)
    a = present * tf.sigmoid(linear(z, *left_gate)) * linear(z, *left)
    b = present * tf.sigmoid(linear(z, *right_gate)) * linear(z, *right)
    g = tf.sigmoid(linear(z, *output_gate))
    equation = {"outgoing": "...ikc,...jkc->...ijc", "incoming": "...kic,...kjc->...ijc"}[direction]
    return g * linear(layer_norm(tf.einsum(equation, a, b), *product_norm), *output)


def outer_product_mean(m, mask, weights):
    norm, left, right, (kernel, bias) = zip(weights[::2], weights[1::2], strict=True)
    present = tf.cast(mask, m.dtype)
    m = layer_norm(m, *norm)
    a, b = (present[..., None] * linear(m, *side) for side in (left, right))
    o = tf.einsum("...sic,...sjd->...ijcd", a, b)
    count = tf.einsum("...si,...sj->...ij", present, present)
    return (tf.einsum("...cd,cde->...e", o, kernel) + bias) / (1e-3 + count[..., None])
