"""A model with every layer. Run as a program, it writes the stored copy in `data/`.

Files that users have saved must keep loading, so add to that copy only under a new name.
"""

from pathlib import Path

import keras
import layer_checks
import numpy as np

import tf_fused

STORED = Path(__file__).resolve().parents[1] / "data/every_layer.keras"
TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]], np.int32)


def make():
    def add(*terms):
        """Without skip connections the positions would soon be alike, and attention idle."""
        return keras.layers.Add()(list(terms))

    layers = tf_fused.layers
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(10, 8, mask_zero=True)(tokens)
    bias = keras.ops.expand_dims(keras.ops.sum(x, -1), (1, 2))
    x = add(x, layers.GroupQueryAttention(4, 4, 2)(x, x, attention_bias=bias))
    x = add(x, layers.AdditiveAttention()([x, x]))
    x = add(x, layers.EvoformerAttention(2, 3)(x, biases=[bias]))
    layout = tf_fused.BlockLayout([[True, False], [True, True]], 4)
    x = layers.StochasticDepth(layers.BlockSparseDense(layout, "tanh"), 0.25, layer_scale=0.5)(x)
    bahdanau = layers.BahdanauAttention(6, normalize=True)
    context, _ = bahdanau(x, x, keys=bahdanau.project_keys(x))
    x = layers.MultiHeadAttention(2, 4, use_gate=True)(x, add(x, context), use_causal_mask=True)
    return layer_checks.randomize(keras.Model(tokens, x))


if __name__ == "__main__":
    model = make()
    model.save(STORED)
    np.save(STORED.with_suffix(".npy"), model(TOKENS))
