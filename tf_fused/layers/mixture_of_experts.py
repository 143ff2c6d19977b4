"""A feed-forward block in which each token runs only the experts that a router chooses."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.base._shapes import widened
from tf_fused.ops.einsum import einsum
from tf_fused.ops.expert_matmul import expert_matmul


class _Routing(NamedTuple):
    """The router's decision for each token."""

    # `[..., E]`: the router's softmax over all experts.
    probabilities: tf.Tensor
    # `[..., top_k, E]`: `index` in one-hot form.
    chosen: tf.Tensor
    # Both `[..., top_k]`: the chosen experts, and the weights of their results.
    index: tf.Tensor
    shares: tf.Tensor


@keras.saving.register_keras_serializable("tf_fused")
class MixtureOfExperts(keras.layers.Layer):
    """Sends each token to its `top_k` most probable experts, and takes a weighted sum of those.

    An expert is `down(activation(gate(x)) * up(x))`. Nothing has a bias, and no token is dropped.
    An expert's share of the sum is its probability, which the router computes in at least float32.

    Args:
      num_experts: How many experts there are, `E`.
      hidden_dim: The channels inside each expert.
      top_k: How many experts each token goes to.
      activation: As for `keras.layers.Dense`.
      gated: If False, an expert is `down(activation(up(x)))`.
      normalize: Whether the chosen experts' probabilities are divided by their sum.
      balance_loss: In training, the layer adds the loss `balance_loss * E * sum(f * p)`, where `f`
        is each expert's share of the choices and `p` its mean probability.

    Call arguments:
      x: `[..., C]`.
      mask: `[...]`, zero or False for the tokens that the balance loss leaves out. Defaults to the
        Keras mask on `x`.
      training: Whether to add the balance loss.

    Returns:
      A tensor shaped like `x`.

    Tokens of zeros make all experts equally probable, so the loss is `balance_loss` itself:

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> layer = tf_fused.layers.MixtureOfExperts(num_experts=4, hidden_dim=16, balance_loss=0.01)
    >>> layer(tf.zeros([2, 5, 8]), training=True).shape
    TensorShape([2, 5, 8])
    >>> round(float(layer.losses[0]), 4)
    0.01
    """

    def __init__(
        self,
        num_experts: int,
        hidden_dim: int,
        top_k: int = 2,
        activation: Any = "silu",
        gated: bool = True,
        normalize: bool = True,
        balance_loss: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_experts = convert.to_positive_int("num_experts", num_experts)
        self.hidden_dim = convert.to_positive_int("hidden_dim", hidden_dim)
        self.top_k = convert.to_positive_int("top_k", top_k)
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k is {top_k}, but must be at most num_experts, {num_experts}")
        self.activation = keras.activations.get(activation)
        self.gated = convert.to_flag("gated", gated)
        self.normalize = convert.to_flag("normalize", normalize)
        self.balance_loss = convert.to_real("balance_loss", balance_loss)
        if self.balance_loss < 0:
            raise ValueError(f"balance_loss is {balance_loss}, but must be 0 or more")
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        channels = input_shape[-1] if len(input_shape) else None
        if channels is None:
            raise ValueError(f"x has shape {input_shape}, but must be [..., C] with a known C")
        self.input_spec = keras.InputSpec(min_ndim=1, axes={-1: channels})
        self.router_kernel = self.add_weight(
            (channels, self.num_experts), "glorot_uniform", autocast=False, name="router_kernel"
        )
        inward = channels, self.hidden_dim
        self.gate_kernel = self._add_kernels("gate_kernel", inward) if self.gated else None
        self.up_kernel = self._add_kernels("up_kernel", inward)
        self.down_kernel = self._add_kernels("down_kernel", (self.hidden_dim, channels))

    def _add_kernels(self, name: str, matrix: tuple[int, int]) -> keras.Variable:
        # This is Glorot's rule for each expert. The scale cancels the number of experts, by which
        # Keras multiplies both fans.
        initializer = keras.initializers.VarianceScaling(self.num_experts, "fan_avg", "uniform")
        return self.add_weight((self.num_experts, *matrix), initializer, name=name)

    def route(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Says which experts the router chooses for each token. The layer must be built.

        Args:
          x: `[..., C]`.

        Returns:
          The shares of the chosen experts and their indices, both `[..., top_k]`.

        >>> import tensorflow as tf
        >>> import tf_fused
        >>> layer = tf_fused.layers.MixtureOfExperts(num_experts=4, hidden_dim=16)
        >>> layer.build((None, 1))
        >>> _ = layer.router_kernel.assign([[0.0, 3.0, 0.0, 2.0]])
        >>> shares, experts = layer.route(tf.ones([1, 1]))
        >>> print(shares.numpy().round(2), experts.numpy())
        [[0.73 0.27]] [[1 3]]
        """
        if not self.built:
            raise ValueError(f"{self.name} has no router yet: call or build the layer first")
        routing = self._route(tf.cast(x, self.compute_dtype))
        return routing.shares, routing.index

    def _route(self, x: tf.Tensor) -> _Routing:
        x = widened(x)
        logits = einsum("...c,ce->...e", x, tf.cast(self.router_kernel, x.dtype))
        probabilities = tf.nn.softmax(logits)
        # The shares come from a product, since top_k's values have no gradient where XLA knows only
        # an upper bound for a size.
        index = tf.math.top_k(tf.stop_gradient(probabilities), self.top_k).indices
        chosen = tf.one_hot(index, self.num_experts, dtype=x.dtype)
        shares = einsum("...ke,...e->...k", chosen, probabilities)
        if self.normalize:
            shares /= tf.reduce_sum(shares, -1, keepdims=True)
        return _Routing(probabilities, chosen, index, shares)

    def call(
        self, x: tf.Tensor, mask: tf.Tensor | None = None, training: bool | None = None
    ) -> tf.Tensor:
        x = tf.cast(x, self.compute_dtype)
        routing = self._route(x)
        if training and self.balance_loss:
            self.add_loss(self.balance_loss * self._imbalance(routing, mask))
        rows, index = tf.expand_dims(x, -2), routing.index
        hidden = expert_matmul(rows, self.up_kernel, index)
        if self.gate_kernel is None:
            hidden = self.activation(hidden)
        else:
            hidden *= self.activation(expert_matmul(rows, self.gate_kernel, index))
        results = expert_matmul(hidden, self.down_kernel, index)
        return einsum("...k,...kc->...c", tf.cast(routing.shares, x.dtype), results)

    def _imbalance(self, routing: _Routing, mask: tf.Tensor | None) -> tf.Tensor:
        """Returns the balance loss without its factor: 1 for an even routing, 0 for no token."""
        terms = [tf.reduce_sum(routing.chosen, -2), routing.probabilities]
        tokens = routing.index.shape[:-1]
        if mask is not None:
            mask = convert.to_tensor("mask", mask)
            if not mask.shape.is_compatible_with(tokens):
                raise ValueError(
                    f"mask has shape {mask.shape}, but must be that of x without channels, {tokens}"
                )
            is_kept = tf.expand_dims(tf.cast(mask, tf.bool), -1)
            terms = [tf.where(is_kept, x, tf.zeros([], x.dtype)) for x in terms]
        counts, totals = (tf.reduce_sum(x, list(range(tokens.rank))) for x in terms)
        slots = tf.maximum(tf.reduce_sum(counts), 1)
        return self.num_experts * tf.reduce_sum((counts / slots) * (totals * self.top_k / slots))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_experts": self.num_experts,
            "hidden_dim": self.hidden_dim,
            "top_k": self.top_k,
            "activation": keras.activations.serialize(self.activation),
            "gated": self.gated,
            "normalize": self.normalize,
            "balance_loss": self.balance_loss,
        }
