"""The formulas of `linear_cross_entropy` in stock ops, and its second derivative."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base._shapes import widened


@dataclasses.dataclass(frozen=True)
class Options:
    """The op's attributes as Python values."""

    transpose_kernel: bool
    soft_cap: float | None
    label_smoothing: float
    ignore_label: list[int]
    reduction: str

    @classmethod
    def of(cls, attributes: dict[str, Any]) -> Options:
        return cls(
            attributes["transpose_kernel"],
            float(attributes["soft_cap"]) if attributes["soft_cap"] else None,
            float(attributes["label_smoothing"] or 0),
            list(attributes["ignore_label"]),
            attributes["reduction"] or "mean",
        )

    def ignores(self, labels: tf.Tensor) -> tf.Tensor:
        if not self.ignore_label:
            return tf.zeros_like(labels, tf.bool)
        return tf.equal(tf.cast(labels, tf.int64), tf.constant(self.ignore_label[0], tf.int64))

    def factors(self, labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Returns each token's loss factor: its weight, divided by the weights' sum for "mean"."""
        weights = tf.where(self.ignores(labels), tf.zeros([], weights.dtype), weights)
        if self.reduction != "mean":
            return weights
        return tf.math.divide_no_nan(weights, tf.reduce_sum(weights))

    def logits(self, products: tf.Tensor, bias: list[tf.Tensor]) -> tf.Tensor:
        """Adds any bias to `products`, and applies any soft cap. A bias of -inf stays -inf."""
        logits = widened(products)
        for offsets in bias:
            logits += widened(offsets)
        if self.soft_cap is None:
            return logits
        logits = tf.tanh(logits / self.soft_cap) * self.soft_cap
        for offsets in map(widened, bias):
            logits = tf.where(tf.less(offsets, offsets.dtype.min), offsets, logits)
        return logits

    def losses(self, of_label: tf.Tensor, of_all: tf.Tensor) -> tf.Tensor:
        """Smooths the labels: mixes the loss of a token's label with the mean loss of all words."""
        # A term whose share is 0 is left out: a bias of -inf makes it infinite, and 0 * inf is NaN.
        smoothing = self.label_smoothing
        terms = (1 - smoothing, of_label), (smoothing, of_all)
        return tf.add_n([term * share for share, term in terms if share])


def second_derivative(
    options: Options,
    labels: tf.Tensor,
    factors: tf.Tensor,
    upstream: tf.Tensor,
    trained: Sequence[tf.Tensor],
    directions: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """Differentiates the dot product of the op's gradients with `directions`.

    Returns a gradient for `upstream`, and one for each of `trained`, which holds `hidden`, the
    kernel and any bias. This stores the logits of all tokens. It works with unknown ranks, since
    `ForwardAccumulator` loses them.
    """
    count, zero = tf.size(labels), tf.zeros([], factors.dtype)
    factors = tf.reshape(factors, [count, 1])
    (hidden, kernel, *bias), (along_hidden, along_kernel, *along_bias) = (
        [tf.reshape(widened(x), [count, tf.shape(trained[0])[-1]]), *map(widened, others)]
        for x, *others in (trained, directions)
    )
    hidden = tf.where(tf.not_equal(factors, zero), hidden, zero)
    transposed = options.transpose_kernel
    to_words = functools.partial(tf.matmul, transpose_b=transposed)
    to_channels = functools.partial(tf.matmul, transpose_b=not transposed)

    def over_tokens(x: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
        return tf.matmul(*((z, x) if transposed else (x, z)), transpose_a=True)

    products = to_words(hidden, kernel)
    shares = tf.nn.softmax(tf.ensure_shape(options.logits(products, bias), [None, None]))
    words, smoothing = tf.shape(shares)[1], options.label_smoothing
    is_label = tf.one_hot(tf.reshape(labels, [count]), words, dtype=zero.dtype)
    errors = shares - is_label * (1 - smoothing) - smoothing / tf.cast(words, zero.dtype)
    # `moves` is the change of the uncapped logits along the directions. `slopes` and `bends` are
    # the first and second derivatives of the soft cap.
    moves = sum(along_bias, to_words(along_hidden, kernel) + to_words(hidden, along_kernel))
    slopes, bends = 1 + zero, zero
    if cap := options.soft_cap:
        squashed = tf.tanh(sum(bias, products) / cap)
        slopes = 1 - tf.square(squashed)
        bends = squashed * slopes * (-2 / cap)

    of_upstream = factors * tf.reduce_sum(errors * slopes * moves, 1, keepdims=True)
    scales = factors * tf.reshape(upstream, [-1, 1])
    # `first` is the gradient of the logits, and `second` is its change along the directions.
    first = scales * errors * slopes
    centred = slopes * moves - tf.reduce_sum(shares * slopes * moves, 1, keepdims=True)
    second = scales * (slopes * shares * centred + errors * bends * moves)
    results = [
        of_upstream if options.reduction == "none" else tf.reduce_sum(of_upstream),
        to_channels(second, kernel) + to_channels(first, along_kernel),
        over_tokens(hidden, second) + over_tokens(along_hidden, first),
        *(tf.reduce_sum(second, 0) for _ in bias),
    ]
    pairs = zip(results, [upstream, *trained], strict=True)
    return [tf.cast(tf.reshape(result, tf.shape(x)), x.dtype) for result, x in pairs]
