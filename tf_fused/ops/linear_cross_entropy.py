"""The last product of a language model, and its loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import TensorLike, accumulator_of
from tf_fused.base._library import raw_ops
from tf_fused.base._own_gradients import Backward, taped, with_own_gradient
from tf_fused.base._private import unconverted
from tf_fused.dispatch import choose
from tf_fused.ops import _higher_derivatives as higher
from tf_fused.ops._gradients import (
    Gradients,
    attributes_of,
    backpropagate,
    gradient_of,
    in_input_order,
    named_inputs,
)
from tf_fused.reference._head_formulas import Options, second_derivative
from tf_fused.reference._linear_cross_entropy import in_chunks

_OPTIONS = ("transpose_kernel", "soft_cap", "label_smoothing", "ignore_label", "reduction")
# The forward op can also compute unit gradients: those for an upstream gradient of 1, which the
# backward pass then only scales. These attributes ask for them, and these outputs hold them.
_WITH_UNITS = ("with_dhidden", "with_dkernel", "with_dbias")
_UNITS = ("unit_dhidden", "unit_dkernel", "unit_dbias")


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
    """The softmax cross-entropy of the logits `hidden @ kernel + bias`, which are never stored.

    A token of weight 0 adds exactly nothing, and is skipped unless its prediction is asked for.

    Args:
      hidden: `[..., C]`.
      kernel: `[C, V]`, or `[V, C]` with `transpose_kernel`.
      labels: int32 or int64 `[...]`, each in `[0, V)` or equal to `ignore_label`.
      bias: `[V]`, or None. A word whose bias is `-inf` has probability 0.
      weights: Floats that broadcast to `[...]` and multiply each token's loss, or None. They take
        no gradient.
      transpose_kernel: Whether the kernel is `[V, C]`, as a tied embedding is.
      soft_cap: If it is `c`, each logit `z` becomes `c * tanh(z / c)`.
      label_smoothing: If it is `e`, the target is `(1 - e) * one_hot + e / V`.
      ignore_label: A label whose tokens have weight 0, or None.
      reduction: "sum"; "mean", the sum over the sum of the weights, and 0 if that is 0; or "none".
      return_predictions: Whether to return the index of each token's first largest logit too.
      name: A name for the op.

    Returns:
      The loss in float32 (float64 for float64): a scalar, or `[...]` for "none". With
      `return_predictions`, a pair of that and the int64 predictions `[...]`.

    With equal logits for 100 words, the loss is `log(100)`:

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> hidden, kernel = tf.ones([2, 8]), tf.zeros([8, 100])
    >>> round(float(tf_fused.linear_cross_entropy(hidden, kernel, labels=[7, 42])), 3)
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
    if not choose("linear_cross_entropy", [arguments["hidden"]]).is_kernel:
        return in_chunks(arguments, name)
    loss, predictions = linear_cross_entropy_on_the_kernel(arguments, name)
    return (loss, predictions) if return_predictions else loss


def linear_cross_entropy_on_the_kernel(
    arguments: Arguments, name: str | None
) -> Sequence[tf.Tensor]:
    """Runs the native op, for a caller that has asked `choose`. Returns loss and predictions."""
    trained = [arguments["hidden"], arguments["kernel"], *arguments["bias"]]
    early = [] if arguments["reduction"] == "none" else taped(trained)
    arguments = arguments | dict(zip(_WITH_UNITS, early, strict=False))
    types = {"Taccumulator": accumulator_of(trained[0].dtype), "Tpredictions": tf.int64}

    def call() -> Any:
        return raw_ops.tf_fused_linear_cross_entropy(**arguments, **types, name=name)

    if not (any(early) and tf.executing_eagerly()):
        return call()[:2]

    # The unit gradients are hidden from an eager tape, which would otherwise allocate an upstream
    # gradient of zeros for each of them.
    def linear_cross_entropy(*_: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        loss, predictions, *units = call()

        def backward(needed: Sequence[bool], upstream: tf.Tensor, *_: Any) -> Gradients:
            results = raw_ops.tf_fused_linear_cross_entropy_grad(
                **arguments,
                **dict(zip(_UNITS, units, strict=True)),
                upstream=upstream,
                skip=[i for i, is_needed in enumerate(needed) if not is_needed],
            )
            pairs = zip(tf.nest.flatten(results), needed, strict=True)
            return [gradient if is_needed else None for gradient, is_needed in pairs]

        return [loss, predictions], backward

    return with_own_gradient(linear_cross_entropy, trained)


@gradient_of("TfFusedLinearCrossEntropy")
def _gradient(op: tf.Operation, upstream: tf.Tensor, *_: tf.Tensor) -> Gradients:
    return backpropagate(
        op,
        raw_ops.tf_fused_linear_cross_entropy_grad,
        _OPTIONS + _WITH_UNITS,
        upstream=upstream,
        **dict(zip(_UNITS, op.outputs[2:], strict=True)),
    )


@gradient_of("TfFusedLinearCrossEntropyGrad")
def _second_derivative(op: tf.Operation, *directions: tf.Tensor) -> Gradients:
    inputs, options = named_inputs(op), Options.of(attributes_of(op, _OPTIONS))
    weights = tf.cast(inputs["weights"][0] if inputs["weights"] else 1, inputs["upstream"].dtype)
    factors = tf.stop_gradient(options.factors(inputs["labels"], weights))
    along = higher.named_directions(op, directions)
    trained, moves = ([x["hidden"], x["kernel"], *x["bias"]] for x in (inputs, along))
    dupstream, dhidden, dkernel, *dbias = second_derivative(
        options, inputs["labels"], factors, inputs["upstream"], trained, moves
    )
    return in_input_order(op, upstream=dupstream, hidden=dhidden, kernel=dkernel, bias=dbias)
