"""A residual connection whose branch does no work for the samples that it drops."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from tf_fused.base import _broadcasting
from tf_fused.base import _conversion as convert
from tf_fused.base._private import unconverted
from tf_fused.base._recomputation import seed_for_both_passes
from tf_fused.base._shapes import sizes_of
from tf_fused.layers._call_keywords import separate_keywords
from tf_fused.layers._kept_rows import kept_rows, take_rows
from tf_fused.layers._masks import set_keras_mask
from tf_fused.ops.scaled_index_add import scaled_index_add

_FILLED_IN_BY_KERAS = ("mask", "training")


@keras.saving.register_keras_serializable("tf_fused")
class StochasticDepth(keras.layers.Layer):
    """`x + branch(x, **kwargs)`, where training runs `branch` on a random part of the batch only.

    That part has `max(1, int(B * (1 - drop_rate)))` samples, and its results are scaled by `B`
    over that number. Keras masks follow their samples into `branch`.

    Args:
      branch: A layer or model whose output is shaped like its input.
      drop_rate: The share of the samples that skip `branch`, in `[0, 1]`.
      layer_scale: If given, the initial value of a trained factor for each channel of `branch`.
      seed: Makes the choice of samples repeatable.

    Call arguments:
      x: `[B, ..., C]`.
      mask: The Keras mask that `x` has inside `branch`. Defaults to `x_mask`.
      training: Whether to drop samples.
      x_mask: The Keras mask on `x`, which Keras fills in.
      **kwargs: Passed on to `branch`. The first axis of each tensor or array among them, nested or
        not, is the batch, whose kept rows are picked, or has size 1 and is shared. Scalars and
        other values pass as they are.

    Returns:
      A tensor shaped like `x`.

    In training, two of four samples run the branch, and their results count double:

    >>> import keras
    >>> import tensorflow as tf
    >>> import tf_fused
    >>> layer = tf_fused.layers.StochasticDepth(keras.layers.Identity(), drop_rate=0.5)
    >>> sorted(layer(tf.ones([4, 1]), training=True)[:, 0].numpy().tolist())
    [1.0, 1.0, 3.0, 3.0]
    """

    def __init__(
        self,
        branch: keras.layers.Layer,
        drop_rate: float,
        layer_scale: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(branch, keras.layers.Layer):
            raise TypeError(f"branch is a {type(branch).__name__}, but must be a Keras layer")
        self.branch = branch
        self.drop_rate = convert.to_real("drop_rate", drop_rate)
        if not 0 <= self.drop_rate <= 1:
            raise ValueError(f"drop_rate is {drop_rate}, but must be in [0, 1]")
        self.layer_scale = None
        if layer_scale is not None:
            self.layer_scale = convert.to_real("layer_scale", layer_scale)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True
        separate_keywords(self)
        # Keras would cast the keywords too, and so turn a bias of -1e9 into -inf before the branch
        # sees it. So `call` casts `x` alone, unless a subclass has a `call` that relies on Keras.
        self._casts_x: bool = self.autocast
        if type(self).call is StochasticDepth.call:
            self.autocast: bool = False

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the layer, after building `branch` in the two cases that `build` cannot serve."""
        own = [*self.call_signature_parameters, *_FILLED_IN_BY_KERAS]
        x: Any = args[0] if args else kwargs.get(own[0])
        keywords = {name: value for name, value in kwargs.items() if name not in own}
        if not self.built:
            # The branch may need its keywords to be built, and `build` does not see them.
            if keywords and x is not None:
                self._build_branch((None, *x.shape[1:]), keywords)
        elif keras.backend.is_keras_tensor(x) and (keywords or not _needs_keywords(self.branch)):
            # A loaded layer is built, but its branch may have sublayers that only a call builds.
            self._build_branch(x.shape, keywords)
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if not (self.branch.built or _needs_keywords(self.branch)):
            self._build_branch((None, *input_shape[1:]), {})
        self.scale = None
        if self.layer_scale is not None:
            initializer = keras.initializers.Constant(self.layer_scale)
            self.scale = self.add_weight(input_shape[-1:], initializer, name="scale")

    def _build_branch(self, input_shape: tuple[int | None, ...], keywords: dict[str, Any]) -> None:
        # Unlike `branch.build`, a symbolic call also builds a layer that has no such method.
        x = keras.KerasTensor(input_shape, self.compute_dtype)
        self.branch(x, **keras.tree.map_structure(_with_any_batch, keywords))

    def call(
        self,
        x: tf.Tensor,
        mask: tf.Tensor | None = None,
        training: bool | None = None,
        *,
        x_mask: tf.Tensor | None = None,
        **kwargs: Any,
    ) -> tf.Tensor:
        given, batch = x, sizes_of(x)[0]
        if self._casts_x and x.dtype.is_floating:
            x = tf.cast(x, self.compute_dtype)
        # Beside other tensors, Keras no longer fills in the branch's `mask` from its input.
        if kwargs and mask is not None and "mask" in self.branch.call_signature_parameters:
            kwargs["mask"] = mask
        mask = x_mask if mask is None else mask

        kept = self._draw_samples(batch) if training and self.drop_rate else None
        # Always a new tensor, so that setting its mask leaves the caller's alone.
        samples = tf.identity(x) if kept is None else take_rows(x, kept)
        set_keras_mask(samples, mask if kept is None else kept_rows("mask", mask, batch, kept))

        def pick(name: str, value: Any) -> Any:
            # Self-attention is faster if it sees that `value=x` is the same tensor as its query.
            return samples if value is given else kept_rows(name, value, batch, kept)

        keywords = {
            name: keras.tree.map_structure(functools.partial(pick, name), value)
            for name, value in kwargs.items()
        }
        update = self._run_branch(samples, training, keywords)
        scale = None if self.scale is None else tf.cast(self.scale, x.dtype)
        if kept is None:
            return x + (update if scale is None else _broadcasting.multiply(update, scale))
        count = tf.maximum(sizes_of(kept)[0], 1)
        alpha = tf.cast(batch, tf.float64) / tf.cast(count, tf.float64)
        return scaled_index_add(x, kept, update, scale, alpha)

    def _draw_samples(self, batch: int | tf.Tensor) -> tf.Tensor:
        """Returns the indices of the samples that run the branch."""
        seed = seed_for_both_passes(self.seed_generator.next)
        # This draws as keras.random.shuffle does, which cannot be given a tensor as its seed.
        draws = tf.random.stateless_uniform([batch], tf.cast(seed % (tf.int32.max - 1), tf.int32))
        return tf.argsort(draws)[: self._kept_count(batch)]

    def _kept_count(self, batch: int | tf.Tensor) -> int | tf.Tensor:
        share = 1 - self.drop_rate
        if isinstance(batch, int):
            return min(batch, max(1, int(batch * share)))
        # The product is in float64, so that it rounds as in the Python code above.
        count = tf.cast(tf.cast(batch, tf.float64) * tf.constant(share, tf.float64), batch.dtype)
        return tf.minimum(batch, tf.maximum(count, 1))

    def _run_branch(
        self, x: tf.Tensor, training: bool | None, keywords: dict[str, Any]
    ) -> tf.Tensor:
        update = self.branch(x, training=training, **keywords)
        if not (tf.is_tensor(update) and update.shape.is_compatible_with(x.shape)):
            shapes = tf.nest.map_structure(lambda tensor: tensor.shape, update)
            raise ValueError(
                f"branch returned shape {shapes}, but must keep its input's, {x.shape}"
            )
        return tf.cast(update, x.dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "branch": keras.saving.serialize_keras_object(self.branch),
            "drop_rate": self.drop_rate,
            "layer_scale": self.layer_scale,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> StochasticDepth:
        return cls(**{**config, "branch": keras.saving.deserialize_keras_object(config["branch"])})


def _needs_keywords(branch: keras.layers.Layer) -> bool:
    """Whether `branch` cannot be called with its input alone."""
    _, *others = inspect.signature(branch.call).parameters.values()
    named = (x for x in others if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY))
    return any(x.default is x.empty and x.name not in _FILLED_IN_BY_KERAS for x in named)


def _with_any_batch(value: Any) -> Any:
    """Returns a symbolic tensor for a tensor or an array, and any other value as it is."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return value
    shape = [None if axis == 0 and size != 1 else size for axis, size in enumerate(value.shape)]
    return keras.KerasTensor(shape, value.dtype)
