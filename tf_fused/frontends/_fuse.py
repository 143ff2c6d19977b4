"""`fuse` and `fusion_report`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_fused.frontends import _functions, _keras2, _libraries, _private
from tf_fused.frontends._tracing import Report, standing_for


def fuse(model: Any) -> Any:
    """Makes a model run its attention, its experts and its cross-entropy on this package's ops.

    All three are found in the graph whenever the model is traced, however they are written. For a
    Keras 3 model that includes the loss and the metrics of `fit` and `evaluate`. Results and
    gradients change by rounding at most, except that dropout draws other numbers. The logger
    "tf_fused" warns once of what cannot be fused, and once if there is nothing to fuse.
    `fuse` also decorates functions and methods. docs/fuse.md has the details.

    Args:
      model: A model or layer of Keras 3 or `tf_keras`, which is changed in place and still saves
        as the original. Or any other callable: a function, a `tf.function`, a `tf.Module`, or a
        SavedModel's signature.

    Returns:
      The Keras model or layer itself. For anything else, a new `tf.function` that has the options
      and the public attributes of the original.

    Raises:
      TypeError: If `model` is not callable.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> @tf_fused.fuse
    ... def attend(x):
    ...     return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x
    >>> graph = attend.get_concrete_function(tf.ones([2, 10, 8])).graph
    >>> "TfFusedAttention" in {op.type for op in graph.get_operations()}
    True
    """
    _require_callable("model", model)
    if _libraries.is_keras3_layer(model):
        # Imported late, because the layers need Keras's TensorFlow backend and the ops do not.
        from tf_fused.frontends import _keras3

        _keras3.fuse_layers(model)
    elif _libraries.is_keras2_layer(model):
        _keras2.fuse_layers(model)
    else:
        return _functions.fuse_callable(model)
    return model


def fusion_report(target: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Traces `target` on these arguments, and says what `fuse` does to it. It changes nothing.

    Args:
      target: Anything that `fuse` takes, fused or not. To see the loss of a compiled Keras 3
        model, pass its `train_step` or `test_step`.
      *args: The arguments to trace it with. A `tf.TensorSpec` or a Keras input, such as
        `model.input`, may stand for a tensor.
      **kwargs: Its keyword arguments, likewise.

    Returns:
      A list that prints as a table. It has an entry for each softmax between two products, each
      product that feeds a sparse cross-entropy, and each sum over chosen experts. An entry has a
      `name`, a `kind` and `fused`. If that is false, `reason` says why, and `is_for_speed` says
      whether the original ops were kept only because they should be faster.

    Raises:
      TypeError: If `target` is not callable.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> def attend(x):
    ...     return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x
    >>> tf_fused.fusion_report(attend, tf.TensorSpec([2, 10, 8]))
    Site     Fused  Kind       Reason
    Softmax  yes    attention
    """
    _require_callable("target", target)
    function, options = _functions.unwrapped(target)
    reports: list[Report] = []
    watched = _functions.watched(function, reports.append, when=lambda: True)

    # This drops the results, which may be objects that a `tf.function` cannot return.
    def traced(*args: Any, **kwargs: Any) -> None:
        watched(*args, **kwargs)

    args, kwargs = tf.nest.map_structure(_spec_if_symbolic, (args, kwargs))
    # Keras 3 runs a layer's `call` without AutoGraph, so the report does too.
    options.setdefault("autograph", not _libraries.is_keras3_layer(target))
    traced_like_target = _private.Function(standing_for(function, traced), "report", **options)
    traced_like_target.get_concrete_function(*args, **kwargs)
    return reports[-1]


def _require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which is not callable; pass one of its methods "
            "or signatures"
        )


def _spec_if_symbolic(value: Any) -> Any:
    """Turns a Keras input into a `tf.TensorSpec`, and leaves any other value as it is."""
    if _libraries.is_keras3_tensor(value):
        return tf.TensorSpec(value.shape, value.dtype)
    return value.type_spec if _libraries.is_keras2_tensor(value) else value
