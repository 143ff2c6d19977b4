"""`fuse` and `fusion_report`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_fused.frontends import _functions, _keras2, _libraries, _private
from tf_fused.frontends._tracing import Report, standing_for


def fuse(model: Any) -> Any:
    """Runs the attention in `model`, its head and its mixtures of experts on the kernels.

    The head is the last product with its cross-entropy. All three are found in the graph while it
    is traced, however they are written. For a Keras 3 model that includes the loss and the metrics
    of `fit` and `evaluate`. Results change by rounding at most, but for dropout's draws. The logger
    "tf_fused" warns once of the sites that it cannot fuse, and once if there is nothing to fuse.
    `fuse` also decorates functions and methods.

    Args:
      model: A model or layer of Keras 3 or `tf_keras`, which is changed in place and still saves
        as stock. Or any other callable: a function, a `tf.function`, a `tf.Module`, or a
        SavedModel's signature.

    Returns:
      The Keras model or layer itself. For anything else, a new `tf.function` that has the options
      and the public attributes of the original.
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

    A `tf.TensorSpec` or a Keras input, such as `model.input`, may stand for a tensor.

    Returns:
      A list that prints as a table. For each softmax between two products, each product that
      feeds a sparse cross-entropy, and each sum over chosen experts, it has an entry with `name`,
      `kind`, `fused` and, if the site stays stock, `reason`.
    """
    _require_callable("target", target)
    function, options = _functions.unwrapped(target)
    reports: list[Report] = []
    watched = _functions.watched(function, reports.append, when=lambda: True)

    # The results are dropped, so they need not be anything that a `tf.function` can return.
    def traced(*args: Any, **kwargs: Any) -> None:
        watched(*args, **kwargs)

    args, kwargs = tf.nest.map_structure(_spec_if_symbolic, (args, kwargs))
    # Keras 3 does not convert a layer's call either.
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
    if _libraries.is_keras3_tensor(value):
        return tf.TensorSpec(value.shape, value.dtype)
    return value.type_spec if _libraries.is_keras2_tensor(value) else value
