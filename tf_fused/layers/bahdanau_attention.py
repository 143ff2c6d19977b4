"""Additive attention with its projections, for recurrent decoders."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.layers._masks import get_keras_mask
from tf_fused.layers._tensors import masked_softmax
from tf_fused.ops.additive_scores import additive_scores
from tf_fused.ops.einsum import einsum


@keras.saving.register_keras_serializable("tf_fused")
class BahdanauAttention(keras.layers.Layer):
    """Attention with the scores `sum(weight * tanh(query @ Wq + values @ Wk))`.

    Args:
      units: The size that queries and keys are projected to.
      normalize: Whether to use GNMT's form: `weight` is scaled to the trained length `gain`, and a
        trained `bias` is added inside the `tanh`.

    Call arguments:
      query: `[B, Q]` for one decoder step, or `[B, Tq, Q]`.
      values: `[B, Tk, V]`.
      keys: `project_keys(values)`, which a decoder computes once for all its steps.
      mask: `[B, Tk]`, True to attend. Defaults to the Keras mask on `values`.

    Returns:
      The context `[B, V]` or `[B, Tq, V]`, and the weights `[B, Tk]` or `[B, Tq, Tk]`. Both are
      zero where the mask hides every value.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> layer = tf_fused.layers.BahdanauAttention(units=4)
    >>> query, values = tf.ones([1, 8]), tf.constant([[[2.0], [2.0], [9.0]]])
    >>> context, weights = layer(query, values, mask=tf.constant([[True, True, False]]))
    >>> context.numpy().round(3).tolist(), weights.numpy().round(3).tolist()
    ([[2.0]], [[0.5, 0.5, 0.0]])
    """

    def __init__(self, units: int, normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = convert.to_positive_int("units", units)
        self.normalize = convert.to_flag("normalize", normalize)
        options = {"use_bias": False, "dtype": self.dtype_policy}
        self.query_dense = keras.layers.Dense(self.units, name="query", **options)
        self.key_dense = keras.layers.Dense(self.units, name="key", **options)

    def build(self, query_shape: Any = None, values_shape: Any = None) -> None:
        """Creates the weights. If `project_keys` is called first, `query_dense` is built later."""
        for projection, shape in ((self.query_dense, query_shape), (self.key_dense, values_shape)):
            if shape is not None:
                projection.build(shape)
        # These are not cast to a half type, so that the norm is taken in full precision.
        vector = (self.units,)
        self.weight = self.add_weight(vector, "glorot_uniform", autocast=False, name="weight")
        if self.normalize:
            length = keras.initializers.Constant(self.units**-0.5)
            self.gain = self.add_weight((), length, autocast=False, name="gain")
            self.bias = self.add_weight(vector, "zeros", name="bias")

    def project_keys(self, values: tf.Tensor) -> tf.Tensor:
        """Projects the values to keys, which a decoder then passes to each of its steps.

        Args:
          values: `[B, Tk, V]`.

        Returns:
          The `keys` of later calls, `[B, Tk, units]`.

        >>> import numpy as np
        >>> import tensorflow as tf
        >>> import tf_fused
        >>> layer = tf_fused.layers.BahdanauAttention(units=4)
        >>> query, values = tf.random.normal([2, 8]), tf.random.normal([2, 5, 6])
        >>> keys = layer.project_keys(values)
        >>> np.allclose(layer(query, values, keys=keys)[0], layer(query, values)[0])
        True
        """
        # This calls the layer itself, or a functional model would save `key_dense` a second time.
        return self(query=None, values=values)[0]

    def call(
        self,
        query: tf.Tensor | None,
        values: tf.Tensor,
        keys: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        _check_rank("values", values, (3,), "[B, Tk, V]")
        if query is None:
            # A functional model expects every call of a layer to have as many results, here two.
            keys = self.key_dense(values)
            return keys, tf.identity(keys)
        _check_rank("query", query, (2, 3), "[B, Q] or [B, Tq, Q]")
        mask = get_keras_mask(values) if mask is None else mask
        if mask is not None:
            mask = tf.cast(mask, tf.bool)
            _check_rank("mask", mask, (2,), "[B, Tk]")
            mask = mask[:, None, :]
        keys = tf.cast(self.key_dense(values) if keys is None else keys, values.dtype)
        if not keys.shape.is_compatible_with([*values.shape[:2], self.units]):
            raise ValueError(
                f"keys has shape {keys.shape}, but must be project_keys(values), of shape "
                f"{(*values.shape[:2], self.units)}"
            )

        one_step = len(query.shape) == 2
        queries = tf.cast(self.query_dense(query), values.dtype)
        weight, bias = self.weight, None
        if self.normalize:
            weight, bias = self.gain * tf.math.l2_normalize(weight), self.bias
        scores = additive_scores(
            tf.expand_dims(queries, 1) if one_step else queries,
            keys,
            tf.cast(weight, keys.dtype),
            bias,
        )
        weights = tf.cast(masked_softmax(scores, mask), scores.dtype)
        if one_step:
            weights = tf.squeeze(weights, 1)
        return einsum("b...k,bkv->b...v", weights, values), weights

    def compute_output_shape(
        self, query_shape: Any, values_shape: Any, keys_shape: Any = None, mask_shape: Any = None
    ) -> tuple[Any, Any]:
        batch, keys, channels = values_shape
        if query_shape is None:
            return (batch, keys, self.units), (batch, keys, self.units)
        return (*query_shape[:-1], channels), (*query_shape[:-1], keys)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Traces `call`, which checks the inputs and builds `query_dense` as shapes would not."""
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def compute_mask(self, query: tf.Tensor | None, previous_mask: Any) -> Any:
        """Gives both results the query's mask. `previous_mask` may be that of the values."""
        return [None if query is None else get_keras_mask(query)] * 2

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "normalize": self.normalize}

    def get_build_config(self) -> dict[str, Any] | None:
        """Returns the input shapes, read from the kernels since `build` may have seen no query."""
        if not self.built:
            return None
        projections = {"query_shape": self.query_dense, "values_shape": self.key_dense}
        shapes = {name: (None, x.kernel.shape[0]) for name, x in projections.items() if x.built}
        return {"shapes_dict": shapes}


def _check_rank(name: str, tensor: tf.Tensor, ranks: tuple[int, ...], expected: str) -> None:
    if len(tensor.shape) not in ranks:
        raise ValueError(f"{name} has shape {tensor.shape}, but must be {expected}")
