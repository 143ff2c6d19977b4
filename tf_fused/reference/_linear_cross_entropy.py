"""`linear_cross_entropy` in stock ops: its checks, and which pass computes each gradient.

Where it can, the forward pass also computes unit gradients: those for an upstream gradient of 1.
The backward pass then only scales them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import TensorLike, accumulator_of
from tf_fused.base._own_gradients import Backward, taped, with_own_gradient
from tf_fused.base._private import unconverted
from tf_fused.base._shapes import check, sizes_of, with_sizes
from tf_fused.reference._head_formulas import Options, second_derivative
from tf_fused.reference._logit_chunks import Head

# The inputs that have a gradient. The bias may be absent.
_TRAINED = ("hidden", "kernel", "bias")


@unconverted
def linear_cross_entropy(
    hidden: TensorLike,
    kernel: TensorLike,
    labels: TensorLike,
    bias: TensorLike | None = None,
    *,
    weights: TensorLike | None = None,
    transpose_kernel: bool = False,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    ignore_label: int | None = None,
    reduction: str = "mean",
    return_predictions: bool = False,
    name: str | None = None,
) -> Any:
    """`tf_fused.linear_cross_entropy` in stock ops, which also holds only a chunk of the logits.

    Args:
      The same as for `tf_fused.linear_cross_entropy`.

    Returns:
      The loss, or with `return_predictions` that and the predictions.

    With equal logits for 100 words, the loss is `log(100)`:

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> hidden, kernel = tf.ones([2, 8]), tf.zeros([8, 100])
    >>> round(float(tf_fused.reference.linear_cross_entropy(hidden, kernel, labels=[7, 42])), 3)
    4.605
    """
    arguments = _arguments.linear_cross_entropy(
        hidden,
        kernel,
        labels,
        bias,
        weights,
        transpose_kernel,
        soft_cap,
        label_smoothing,
        ignore_label,
        reduction,
        return_predictions,
    )
    return in_chunks(arguments, name)


def in_chunks(arguments: Arguments, name: str | None, asserts: bool = True) -> Any:
    """Computes the op from converted arguments, a chunk of tokens at a time.

    `asserts=False` leaves out the checks of labels and sizes at run time, so that no op is
    stateful. The caller must then know that they are valid.
    """
    with tf.name_scope(name or "linear_cross_entropy"):
        check("LinearCrossEntropy", arguments)
        options = Options.of(arguments)
        inputs = _checked_rows(options, arguments, asserts)
        # float16 gets no unit gradients: small ones would round to 0 before loss scaling lifts
        # them.
        is_early = options.reduction != "none" and arguments["hidden"].dtype != tf.float16
        early = _chosen(taped(inputs[2:])) if is_early else []
        extras = ["predictions"] * arguments["with_predictions"]

        def linear_cross_entropy(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
            head = _head(options, inputs)
            results = head.sweep(["losses", *extras, *early])
            loss = results["losses"] * head.factors
            loss = loss if options.reduction == "none" else tf.reduce_sum(loss)
            units = {name: results[name] for name in early}
            backward = functools.partial(_backward, options, inputs, units)
            return [loss, *(results[name] for name in extras)], backward

        loss, *predictions = with_own_gradient(linear_cross_entropy, inputs)
        shape = sizes_of(arguments["labels"], tf.int32)
        loss = tf.reshape(loss, shape) if options.reduction == "none" else loss
        return (loss, tf.reshape(predictions[0], shape)) if predictions else loss


def _checked_rows(options: Options, arguments: Arguments, asserts: bool) -> list[tf.Tensor]:
    """Returns labels, loss factors, `hidden`, the kernel and any bias, with one axis of tokens."""
    hidden, kernel = arguments["hidden"], arguments["kernel"]
    sized = with_sizes if asserts else lambda _name, tensor, _sizes: tensor
    *tokens, channels = sizes_of(hidden)
    words = sizes_of(kernel)[0 if options.transpose_kernel else 1]
    sizes = [words, channels] if options.transpose_kernel else [channels, words]
    kernel = sized("kernel", kernel, sizes)
    bias = [sized("bias", x, [words]) for x in arguments["bias"]]
    labels = tf.cast(sized("labels", arguments["labels"], tokens), tf.int64)
    weights = tf.ones([], accumulator_of(hidden.dtype))
    for given in arguments["weights"]:
        # Weights with too large a shape would broadcast the labels. The check of sizes refuses
        # that.
        weights = tf.cast(given, weights.dtype) + tf.zeros_like(labels, weights.dtype)
        weights = tf.reshape(sized("weights", weights, tokens), [-1])
    labels = tf.reshape(labels, [-1])

    is_word = tf.greater_equal(labels, 0) & tf.less(labels, words)
    is_valid = is_word | options.ignores(labels)
    # The padding keeps argmax and gather from failing on an empty batch.
    position = tf.argmax(tf.pad(tf.cast(~is_valid, tf.int32), [[0, 1]]))
    message = ["labels at position", position, "is", tf.gather(tf.pad(labels, [[0, 1]]), position)]
    message += ["but must be ignore_label, or at least 0 and below", words]
    with tf.control_dependencies([tf.Assert(tf.reduce_all(is_valid), message)] if asserts else []):
        # XLA drops the assertion, and a bad label then makes the loss NaN through 0 / 0. A constant
        # NaN would trip `enable_check_numerics` on every call.
        ones = tf.cast(is_valid, weights.dtype)
        factors = options.factors(labels, weights) * ones / ones
    *outer, channels = sizes_of(hidden, tf.int32)
    rows = tf.reshape(hidden, [math.prod(outer), channels])
    return [tf.where(is_word, labels, tf.zeros_like(labels)), factors, rows, kernel, *bias]


def _head(options: Options, inputs: Sequence[tf.Tensor]) -> Head:
    labels, factors, hidden, kernel, *bias = inputs
    return Head(options, labels, factors, hidden, kernel, bias)


def _chosen(flags: Sequence[bool]) -> list[str]:
    return [name for name, flag in zip(_TRAINED, flags, strict=False) if flag]


def _backward(
    options: Options,
    inputs: Sequence[tf.Tensor],
    units: dict[str, tf.Tensor],
    needed: Sequence[bool],
    upstream: tf.Tensor,
    *_: Any,
) -> list[tf.Tensor | None]:
    """Returns the inputs' gradients: it scales those in `units`, and computes the others."""
    wanted, count = _chosen(needed[2:]), len(inputs)

    def gradients(upstream: tf.Tensor, *rest: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        labels, factors, *trained = rest[:count]
        head = _head(options, [labels, _scaled(factors, upstream), *trained])
        results = head.sweep([name for name in wanted if name not in units])
        for name, unit in zip(units, rest[count:], strict=True):
            if name in wanted:
                results[name] = _scaled(unit, upstream)
        second = functools.partial(_second_derivative, options, wanted, upstream, rest[:count])
        return [tf.cast(results[name], head.hidden.dtype) for name in wanted], second

    if not wanted:
        return [None] * count
    results = with_own_gradient(
        gradients, [tf.convert_to_tensor(upstream), *inputs, *units.values()]
    )
    named = dict(zip(wanted, results, strict=True))
    return [None, None, *map(named.get, _TRAINED)][:count]


def _scaled(x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Returns `x * upstream`. A 0 from a token of weight 0 stays 0, even if `upstream` is inf."""
    return tf.math.multiply_no_nan(upstream, x)


def _second_derivative(
    options: Options,
    wanted: Collection[str],
    upstream: tf.Tensor,
    inputs: Sequence[tf.Tensor],
    needed: Sequence[bool],
    *directions: tf.Tensor,
) -> list[tf.Tensor | None]:
    labels, factors, *trained = inputs
    given = dict(zip(wanted, map(tf.convert_to_tensor, directions), strict=True))
    pairs = zip(_TRAINED, trained, strict=False)
    along = [given[name] if name in given else tf.zeros_like(x) for name, x in pairs]
    dupstream, *results = second_derivative(options, labels, factors, upstream, trained, along)
    # The last inputs are the unit gradients. They get no gradient, because `second_derivative`
    # computes them again from the other inputs.
    return [dupstream, None, None, *results] + [None] * (len(needed) - len(inputs) - 1)
