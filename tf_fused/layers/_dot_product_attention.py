"""The code that the stand-ins for Keras's two multi-head attention layers share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_fused.base import _broadcasting
from tf_fused.base._attention_arguments import query_and_key_ids
from tf_fused.base._conversion import accumulator_of
from tf_fused.base._hiding import Hiding
from tf_fused.base._recomputation import seed_for_both_passes
from tf_fused.base._shapes import sizes_of, widened, with_sizes
from tf_fused.layers._attention_axes import attend_over
from tf_fused.layers._stand_in import StandIn
from tf_fused.layers._tensors import cast_inputs, masked_softmax, share_batch, to_biases
from tf_fused.ops.qkv_projection import qkv_projection


@dataclasses.dataclass(frozen=True)
class _BiasedMask:
    """A mask together with biases, which is passed to Keras's own `call` as `attention_mask`.

    Keras hands it on unread to methods that `DotProductStandIn` overrides, and those unpack it.
    """

    mask: tf.Tensor | None
    biases: list[tf.Tensor]
    # The rate of a dropout that replaces Keras's, which would draw anew under recomputation.
    dropout_rate: float = 0


class DotProductStandIn(StandIn):
    """The base of the stand-ins for `MultiHeadAttention` and `GroupQueryAttention`.

    Keras's class builds the sublayers and the masks, and `call` runs the kernels on them. Where the
    kernels cannot compute a call, or would be slower, it runs Keras's code.
    """

    _REPLACED_METHODS = (
        "_build_attention",
        "_compute_attention",
        "_compute_attention_mask",
        "_compute_causal_mask",
        "_masked_softmax",
    )
    _REPLACED_SUBLAYERS = (
        ("_softmax", keras.layers.Softmax),
        ("_dropout_layer", keras.layers.Dropout),
    )

    # Keras's two layers keep the options `sliding_window` and `use_gate` under different names.
    _WINDOW_ATTRIBUTE: ClassVar[str]
    _GATE_ATTRIBUTE: ClassVar[str]

    def _attended_axes(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _logit_scale(self) -> float:
        raise NotImplementedError

    def _head_count_and_size(self) -> tuple[int, int]:
        raise NotImplementedError

    def _configured_dropout(self) -> float:
        raise NotImplementedError

    def _resolve_query_mask(
        self, inputs: Sequence[tf.Tensor], query_mask: tf.Tensor | None
    ) -> tf.Tensor | None:
        return query_mask

    @property
    def autocast(self) -> bool:
        """Whether Keras casts the arguments, which it does only for a subclass's own `call`.

        This class's `call` casts for itself, since Keras would turn a bias of -1e9 into -inf.
        """
        return self.__dict__.get("autocast", True) and type(self).call is not DotProductStandIn.call

    @autocast.setter
    def autocast(self, value: bool) -> None:
        self.__dict__["autocast"] = value

    def call(
        self,
        query: tf.Tensor,
        value: tf.Tensor,
        key: tf.Tensor | None = None,
        query_mask: tf.Tensor | None = None,
        value_mask: tf.Tensor | None = None,
        key_mask: tf.Tensor | None = None,
        attention_mask: tf.Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        attention_bias: Any = None,
        segment_ids: Any = None,
    ) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        inputs = cast_inputs([query, value, value if key is None else key], self.compute_dtype)
        biases = to_biases("attention_bias", attention_bias, self.compute_dtype)
        options: dict[str, Any] = {
            "query_mask": query_mask,
            "value_mask": value_mask,
            "key_mask": key_mask,
            "attention_mask": attention_mask,
            "use_causal_mask": use_causal_mask,
        }
        if segment_ids is not None and inputs[0].shape.rank != 3:
            raise ValueError(
                f"query has shape {inputs[0].shape}, but segment_ids needs sequences [B, L, C]"
            )
        rank = inputs[0].shape.rank
        window = getattr(self, self._WINDOW_ATTRIBUTE)
        masks = query_mask, value_mask, key_mask, attention_mask, segment_ids, window
        is_masked = bool(use_causal_mask) or any(x is not None for x in masks)
        kernels_fit = self._kernels_fit(rank) and not return_attention_scores
        if kernels_fit and not self._leaves_it_to_keras(rank, inputs, is_masked):
            return self._fused_call(inputs, biases, training, segment_ids, **options)
        if segment_ids is not None:
            attention_mask = _within_segments(attention_mask, segment_ids, *inputs[:2])
            options["attention_mask"] = attention_mask
        # If Keras's code runs only because it is faster, it must behave as the kernels do: dropout
        # is replayed under recomputation, and a query that sees no key attends to nothing. The
        # second does not hold for a layer that `fuse` switched, which keeps Keras's results.
        rate = self._dropout_rate(training) if kernels_fit else 0
        if not (biases or rate or (kernels_fit and is_masked and not self._was_switched)):
            return super().call(
                *inputs,
                return_attention_scores=return_attention_scores,
                training=training,
                **options,
            )
        if customized := self._customized_methods(self):
            raise ValueError(
                f"attention_bias cannot be used, because {type(self).__name__} overrides "
                f"{', '.join(customized)}"
            )
        # Keras may bypass `_masked_softmax` unless it is asked for the scores.
        options["attention_mask"] = _BiasedMask(attention_mask, biases, rate)
        training = False if rate else training
        results = super().call(*inputs, return_attention_scores=True, training=training, **options)
        return results if return_attention_scores else results[0]

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        for name in ("attention_bias", "segment_ids"):
            if kwargs.pop(name, None) is not None and self._was_switched:
                raise ValueError(
                    f"{name} cannot be saved with a layer that fuse switched, which loads as "
                    "Keras's own; in a functional model, use the layer from tf_fused.layers"
                )
        return super().compute_output_spec(*args, **kwargs)

    def _kernels_fit(self, input_rank: int) -> bool:
        """Whether the kernels can compute this layer, given its options and any overrides."""
        axes = self._attended_axes()
        return (
            bool(axes)
            and all(0 < axis < input_rank - 1 for axis in axes)
            and not self._customized_sublayers(self)
            and self._dropout_layer.rate < 1
            and self._dropout_layer.noise_shape is None
            and self._softmax_is_over_keys(input_rank + len(axes))
            and not self._customized_methods(self)
        )

    def _leaves_it_to_keras(
        self, input_rank: int, inputs: Sequence[tf.Tensor], hides_keys: bool
    ) -> bool:
        """Whether Keras's own code is the better choice for these queries and keys."""
        # With `flash_attention=True`, Keras's code raises on TensorFlow.
        if self._flash_attention:
            return False
        (count, size), axes = self._head_count_and_size(), self._attended_axes()
        batch = [inputs[0].shape[axis] for axis in range(input_rank - 1) if axis not in axes]
        lengths = [tf.TensorShape([x.shape[i] for i in axes]).num_elements() for x in inputs[:2]]
        return self._runs_the_code_of_keras(
            "attention",
            inputs,
            [tf.TensorSpec([size], self.compute_dtype)],
            logits=[*batch, count, *lengths],
            options=["mask"] if hides_keys else [],
        )

    def _dropout_rate(self, training: bool | None) -> float:
        return self._dropout_layer.rate if self._configured_dropout() > 0 and training else 0

    def _softmax_is_over_keys(self, logits_rank: int) -> bool:
        axes = {axis % logits_rank for axis in np.ravel(self._softmax.axis)}
        return axes == set(range(logits_rank - len(self._attended_axes()), logits_rank))

    def _keras_makes_scores(self, projected: tf.Tensor) -> bool:
        """Whether Keras would compute the attention weights with its own `Softmax` layer.

        Otherwise it calls `dot_product_attention`, which gives a query that sees no key the mean of
        all values.
        """
        return self._configured_dropout() > 0 or projected.shape.rank != 4

    def _serves_own_call(
        self, projected: Sequence[tf.Tensor], mask: Any, training: bool | None, causal: bool
    ) -> bool:
        """Whether the kernels serve a `_compute_attention` that a subclass's own `call` makes.

        They return no scores. So a layer that `fuse` switched keeps Keras's code wherever that
        would return scores, since the subclass may use them.
        """
        rank = len(projected[0].shape) - 1
        needs_scores = self._was_switched and self._keras_makes_scores(projected[0])
        if needs_scores or not self._kernels_fit(rank):
            return False
        return not self._leaves_it_to_keras(rank, projected, causal or mask is not None)

    def _mask_for_keras(
        self, projected: Sequence[tf.Tensor], mask: Any, training: bool | None, causal: bool
    ) -> _BiasedMask | None:
        """Returns a mask that makes Keras's code behave as the kernels do, or None if needless.

        This is for a subclass's own `call`. `DotProductStandIn.call` does the same for itself.
        """
        query, _, value = projected
        rate = self._dropout_rate(training)
        is_needed = not self._was_switched and (mask is not None or rate)
        if not (is_needed and self._kernels_fit(len(query.shape) - 1)):
            return None
        if causal:
            earlier = self._compute_causal_mask(query, value)
            mask = earlier if mask is None else _restricted(mask, earlier)
        return _BiasedMask(mask, [], rate)

    def _fused_call(
        self,
        inputs: Sequence[tf.Tensor],
        biases: list[tf.Tensor],
        training: bool | None,
        segment_ids: Any,
        query_mask: tf.Tensor | None,
        use_causal_mask: bool,
        **masks: tf.Tensor | None,
    ) -> tf.Tensor:
        query, value, key = inputs
        query_mask = self._resolve_query_mask(inputs, query_mask)
        # On plain sequences, the query's mask, causality and the window need no mask of all pairs.
        is_sequence = query.shape.rank == 3
        window = self._window() if is_sequence else None
        if masks["attention_mask"] is not None and (use_causal_mask or query_mask is not None):
            # Keras casts the mask to bool when it joins it with another, so this does too.
            masks["attention_mask"] = tf.cast(masks["attention_mask"], tf.bool)
        if window:
            mask = _joined(**masks)
        else:
            mask = self._compute_attention_mask(
                query,
                value,
                query_mask=None if is_sequence else query_mask,
                use_causal_mask=use_causal_mask and not is_sequence,
                **masks,
            )
        causal = bool(use_causal_mask) and is_sequence
        projected = self._project(query, key, value)
        is_query = query_mask if is_sequence else None
        heads = self._attend(
            projected,
            mask,
            training,
            causal,
            biases,
            is_query,
            window=window,
            segment_ids=segment_ids,
        )
        if getattr(self, self._GATE_ATTRIBUTE):
            heads *= share_batch([heads, self._gate_dense(query)], heads.shape.rank - 2)[1]
        return self._output_dense(heads)

    def _window(self) -> tuple[int, int] | None:
        """Returns Keras's sliding window as `(left, right)`; None if absent or overridden."""
        width = getattr(self, self._WINDOW_ATTRIBUTE)
        method = "_compute_sliding_window_mask"
        if (
            width is None
            or method in vars(self)
            or getattr(type(self), method) is not getattr(self._KERAS_CLASS, method)
        ):
            return None
        return width - 1, width - 1

    def _project(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> Sequence[tf.Tensor]:
        layers = self._query_dense, self._key_dense, self._value_dense
        if query is key is value and all(_is_plain(x, self.compute_dtype) for x in layers):
            return qkv_projection(
                query,
                [tf.cast(x.kernel, query.dtype) for x in layers],
                [None if x.bias is None else tf.cast(x.bias, query.dtype) for x in layers],
            )
        return [layer(x) for layer, x in zip(layers, (query, key, value), strict=True)]

    def _attend(
        self,
        projected: Sequence[tf.Tensor],
        mask: tf.Tensor | None,
        training: bool | None,
        causal: bool,
        biases: Sequence[tf.Tensor] = (),
        query_mask: tf.Tensor | None = None,
        **options: Any,
    ) -> tf.Tensor:
        axes, rate = self._attended_axes(), self._dropout_rate(training)
        query, key, value = (tf.cast(x, self.compute_dtype) for x in projected)
        if query_mask is not None:
            query_mask = tf.cast(query_mask, tf.bool) & tf.ones(sizes_of(query)[1:2], tf.bool)
        if mask is not None and self._keras_makes_scores(query):
            mask = _as_the_softmax_layer_reads(tf.convert_to_tensor(mask))
        hiding = self._hiding_of_keras(query, query_mask) if self._was_switched else None
        heads = attend_over(
            axes,
            query,
            key,
            value,
            biases,
            self._align_mask(mask, query.shape.rank + len(axes) - 1),
            scale=self._logit_scale(),
            causal=causal,
            dropout_rate=rate,
            seed=self._dropout_seed() if rate else None,
            hiding=hiding,
            **options,
        )
        if query_mask is None or (hiding and hiding.zeroes):
            return heads
        of_padding = tf.zeros([], heads.dtype)
        if hiding:
            # Keras gives all keys of a padded query the same logit, so each such query gets the
            # mean of the values.
            total = tf.reduce_sum(widened(value), 1, keepdims=True)
            mean = total / tf.cast(tf.maximum(tf.shape(value)[1], 1), total.dtype)
            of_padding = tf.cast(tf.repeat(mean, heads.shape[2] // value.shape[2], 2), heads.dtype)
        # TFLite cannot slice booleans of unknown size with an ellipsis, but can expand them.
        is_query = tf.expand_dims(tf.expand_dims(query_mask, -1), -1)
        return (_broadcasting.where if hiding else tf.where)(is_query, heads, of_padding)

    def _dropout_seed(self) -> tf.Tensor:
        return seed_for_both_passes(self._dropout_layer.seed_generator.next)

    def _hiding_of_keras(self, query: tf.Tensor, query_mask: tf.Tensor | None) -> Hiding:
        """Returns how Keras hides a key: the logit it gives it, and if it zeroes its weight."""
        uses_softmax_layer = self._keras_makes_scores(query)
        if uses_softmax_layer:
            dtype = tf.as_dtype(self._softmax.compute_dtype)
            number = float(dtype.as_numpy_dtype(-3e4 if dtype == tf.float16 else -1e9))
        else:
            # `dot_product_attention` masks in at least float32.
            number = -0.7 * 3.38953e38
        fill = tf.constant(number, accumulator_of(query.dtype))
        return Hiding(fill, [fill], zeroes=uses_softmax_layer, query_mask=query_mask)

    def _align_mask(self, mask: tf.Tensor | None, logits_rank: int) -> tf.Tensor | None:
        """Expands a mask to the logits' rank as Keras does: just before the queries' axes."""
        if mask is None:
            return None
        mask = tf.cast(mask, tf.bool)
        pair_rank = 2 * len(self._attended_axes())
        for _ in range(logits_rank - mask.shape.rank):
            mask = tf.expand_dims(mask, max(0, mask.shape.rank - pair_rank))
        return mask

    def _compute_attention_mask(self, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        if isinstance(attention_mask, _BiasedMask):
            mask = self._compute_attention_mask(*args, attention_mask=attention_mask.mask, **kwargs)
            return dataclasses.replace(attention_mask, mask=mask)
        if attention_mask is not None:
            kwargs["attention_mask"] = attention_mask
        return super()._compute_attention_mask(*args, **kwargs)

    def _masked_softmax(self, attention_scores: tf.Tensor, attention_mask: Any = None) -> tf.Tensor:
        if not isinstance(attention_mask, _BiasedMask):
            return super()._masked_softmax(attention_scores, attention_mask)
        dtype, mask = attention_scores.dtype, attention_mask.mask
        if mask is not None and self._keras_makes_scores(attention_scores):
            mask = _as_the_softmax_layer_reads(tf.convert_to_tensor(mask))
        mask = self._align_mask(mask, attention_scores.shape.rank)
        if attention_mask.biases:
            terms = [attention_scores, *attention_mask.biases]
            logits, *biases = (tf.cast(term, accumulator_of(dtype)) for term in terms)
            key_axes = list(range(-len(self._attended_axes()), 0))
            weights = tf.cast(masked_softmax(sum(biases, logits), mask, key_axes), dtype)
        else:
            # Keras's softmax layer gives zeros to a query that sees no key.
            weights = self._softmax(attention_scores, mask=mask)
        if rate := attention_mask.dropout_rate:
            seed = tf.cast(self._dropout_seed(), tf.int64)
            weights = tf.nn.experimental.stateless_dropout(weights, rate, seed)
        return weights


def _as_the_softmax_layer_reads(mask: tf.Tensor) -> tf.Tensor:
    """Converts a mask to bool as Keras's `Softmax` layer does: over 0.5 is True."""
    return mask if mask.dtype == tf.bool else tf.greater(mask, tf.cast(0.5, mask.dtype))


def _joined(attention_mask: tf.Tensor | None, **key_masks: tf.Tensor | None) -> tf.Tensor | None:
    """Joins the masks as Keras's `_compute_attention_mask` does, but leaves out the window."""
    masks = [tf.cast(mask, tf.bool)[:, None] for mask in key_masks.values() if mask is not None]
    if attention_mask is None:
        return functools.reduce(tf.logical_and, masks) if masks else None
    return functools.reduce(_restricted, masks, tf.cast(attention_mask, tf.bool))


def _restricted(attention_mask: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
    """Returns `attention_mask & pairs`. The first may have an axis of heads; `pairs` has none."""
    attention_mask = tf.cast(attention_mask, tf.bool)
    has_heads = attention_mask.shape.rank == 4
    return attention_mask & (tf.expand_dims(pairs, -3) if has_heads else pairs)


def _within_segments(
    attention_mask: tf.Tensor | None, segment_ids: Any, query: tf.Tensor, value: tf.Tensor
) -> tf.Tensor:
    """Returns `attention_mask`, narrowed to the pairs of query and key that have the same id."""

    def per_token(ids: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        ids = ids[None] if ids.shape.rank == 1 else ids
        if not ids.shape.is_compatible_with([None, x.shape[1]]):
            raise ValueError(f"segment_ids has shape {ids.shape}, but must be [B, {x.shape[1]}]")
        return with_sizes("segment_ids", tf.cast(ids, tf.int64), [sizes_of(ids)[0], sizes_of(x)[1]])

    query_ids, key_ids = map(per_token, query_and_key_ids(segment_ids), (query, value))
    pairs = tf.equal(query_ids[..., None], key_ids[:, None])
    return pairs if attention_mask is None else _restricted(attention_mask, pairs)


def _is_plain(projection: keras.layers.Layer, compute_dtype: str) -> bool:
    """Whether calling `projection` would only apply `kernel`, with any LoRA update, and `bias`."""
    return (
        type(projection) is keras.layers.EinsumDense
        and projection.compute_dtype == compute_dtype
        and projection.quantization_mode is None
        and projection.activity_regularizer is None
        and projection.activation in (None, keras.activations.linear)
        # Calibration for quantising listens to calls: Keras 3.15 in the first way, 3.16 the second.
        and "call" not in vars(projection)
        and getattr(projection, "_calibration_capture", None) is None
    )
