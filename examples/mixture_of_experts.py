"""Trains a small language model with a mixture of experts in every block, and plots how it went.

It predicts the next letter of Python's language reference, which comes with Python, or of --text.
"""

from __future__ import annotations

import dataclasses
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_fused

try:
    from matplotlib.figure import Figure
except ImportError:
    sys.exit("This example needs matplotlib. In the clone, run: pip install '.[examples]'")

_TEXT = flags.DEFINE_string("text", None, "A UTF-8 file to learn from.")
_STEPS = flags.DEFINE_integer("steps", 600, "Training steps.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 16, "Passages in a batch.", lower_bound=1)
_LENGTH = flags.DEFINE_integer("length", 64, "Letters in a passage.", lower_bound=1)
_BLOCKS = flags.DEFINE_integer("blocks", 2, "Blocks of attention and experts.", lower_bound=1)
_HEADS = flags.DEFINE_integer("heads", 4, "Attention heads, of 32 channels each.", lower_bound=1)
_EXPERTS = flags.DEFINE_integer("experts", 8, "Experts in each block.", lower_bound=1)
_TOP_K = flags.DEFINE_integer("top_k", 2, "Experts for each letter.", lower_bound=1)
_BALANCE = flags.DEFINE_float("balance_loss", 0.01, "Try 0 to see loads drift.", lower_bound=0)
_PLOT = flags.DEFINE_string("plot", "experts.png", "Where to save the plot.")
flags.register_multi_flags_validator(
    [_TOP_K, _EXPERTS], lambda x: x["top_k"] <= x["experts"], "--top_k must be at most --experts"
)

_HEAD_SIZE, _REPORTS, _SAMPLE_LETTERS = 32, 20, 200
# One passage in so many is kept from training.
_HELD_OUT = 20


class Block(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        channels = _HEADS.value * _HEAD_SIZE
        self.norms = [keras.layers.RMSNormalization() for _ in range(2)]
        self.qkv = self.add_weight((channels, 3 * channels), "glorot_uniform")
        self.output_kernel = self.add_weight((_HEADS.value, _HEAD_SIZE, channels), "zeros")
        self.experts = tf_fused.layers.MixtureOfExperts(
            _EXPERTS.value, channels, _TOP_K.value, balance_loss=_BALANCE.value
        )

    def call(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The block's result, and each expert's share of the choices."""
        projected = tf_fused.qkv_projection(self.norms[0](x), self.qkv, num_heads=_HEADS.value)
        # Nearer letters count more, which is all that the model knows of positions.
        distances = 4 * tf_fused.alibi_relative_bias(_HEADS.value, _LENGTH.value)
        heads = tf_fused.attention(*projected, causal=True, relative_bias=distances)
        x += tf_fused.einsum("blhd,hdc->blc", heads, self.output_kernel)
        normed = self.norms[1](x)
        x += self.experts(normed)
        _, chosen = self.experts.route(normed)
        return x, tf.reduce_mean(tf.one_hot(chosen, _EXPERTS.value), [0, 1, 2])


class LanguageModel(keras.Model):
    def __init__(self, letters: int) -> None:
        super().__init__()
        self.embedding = keras.layers.Embedding(letters, _HEADS.value * _HEAD_SIZE)
        self.blocks = [Block() for _ in range(_BLOCKS.value)]
        self.norm = keras.layers.RMSNormalization()

    def call(self, letters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The last hidden states, and the loads as `[blocks, experts]`."""
        x, loads = self.embedding(letters), []
        for block in self.blocks:
            x, load = block(x)
            loads.append(load)
        return self.norm(x), tf.stack(loads)

    def loss_and_loads(self, passages: tf.Tensor, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        hidden, loads = self(passages[:, :-1], training=training)
        loss = tf_fused.linear_cross_entropy(
            hidden, self.embedding.embeddings, passages[:, 1:], transpose_kernel=True
        )
        return loss, loads


@dataclasses.dataclass(frozen=True)
class Report:
    step: int
    training_loss: float
    # These two are of the passages that were held out.
    loss: float
    loads: np.ndarray


def _read_text() -> str:
    try:
        text = Path(_TEXT.value).read_text("utf-8") if _TEXT.value else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        raise app.UsageError(f"cannot read --text: {error}") from error
    # Python's reference repeats whole paragraphs, which would leak into the held-out passages.
    text = "\n".join(dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n")))
    if len(text) < (needed := _HELD_OUT * (_LENGTH.value + 1)):
        raise app.UsageError(f"--text has {len(text)} letters, but this --length needs {needed}")
    return text


def _train(model: LanguageModel, text: np.ndarray) -> list[Report]:
    steps, span, random = _STEPS.value, _LENGTH.value + 1, np.random.default_rng(0)
    passages = text[: len(text) // span * span].reshape(-1, span)
    held_out = random.permutation(passages[::_HELD_OUT])[: 4 * _BATCH.value]
    seen = np.delete(passages, np.s_[::_HELD_OUT], 0).ravel()
    windows = np.lib.stride_tricks.sliding_window_view(seen, span)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps, warmup_target=5e-3, warmup_steps=steps // 20 + 1
    )
    optimizer = keras.optimizers.Adam(rate, beta_2=0.99)
    model(held_out[:1])
    optimizer.build(model.trainable_weights)
    print(f"{model.count_params():,} weights, {len(text):,} letters of text", flush=True)

    @tf.function(autograph=False)
    def train(batch: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss, _ = model.loss_and_loads(batch, training=True)
            total = loss + sum(model.losses)
        optimizer.apply(tape.gradient(total, model.trainable_weights))
        return loss

    evaluate = tf.function(model.loss_and_loads, autograph=False)
    reports, losses, start = [], [], time.perf_counter()
    for step in range(1, steps + 1):
        losses.append(train(windows[random.integers(len(windows), size=_BATCH.value)]))
        if step == 1 or step * _REPORTS % steps < _REPORTS:
            loss, loads = evaluate(held_out, training=False)
            reports.append(Report(step, np.mean(losses), float(loss), loads.numpy()))
            print(
                f"step {step}/{steps}: loss {np.mean(losses):.3f}, held out {loss:.3f}, "
                f"loads {np.min(loads):.0%} to {np.max(loads):.0%}, "
                f"{time.perf_counter() - start:.0f} s",
                flush=True,
            )
            losses = []
    return reports


def _continue(model: LanguageModel, prompt: np.ndarray) -> list[int]:
    @tf.function(autograph=False)
    def next_letter(context: tf.Tensor) -> tf.Tensor:
        hidden, _ = model(context[None])
        logits = tf_fused.einsum("bc,vc->bv", hidden[:, -1], model.embedding.embeddings)
        return tf.random.categorical(logits / 0.6, 1)[0, 0]

    letters = prompt.tolist()
    for _ in range(_SAMPLE_LETTERS):
        letters.append(int(next_letter(tf.constant(letters[-len(prompt) :]))))
    return letters


def _draw(reports: list[Report]) -> None:
    steps, loads = [x.step for x in reports], np.array([x.loads for x in reports])
    figure = Figure(figsize=(4 * (1 + _BLOCKS.value), 3.6), layout="constrained")
    first, *others = figure.subplots(1, 1 + _BLOCKS.value)
    first.plot(steps, [x.training_loss for x in reports], label="training")
    first.plot(steps, [x.loss for x in reports], label="held out")
    first.set(title="Loss", xlabel="Step", ylabel="Nats for each letter")
    first.legend()
    for block, axes in enumerate(others):
        axes.plot(steps, 100 * loads[:, block])
        even = axes.axhline(100 / _EXPERTS.value, color="black", linestyle=":", label="even")
        axes.set(title=f"Each expert's load in block {block + 1}", xlabel="Step")
        axes.set(ylabel="Share of the choices, %", ylim=(0, 105 * loads.max()))
        axes.legend(handles=[even])
    figure.savefig(_PLOT.value)


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"unexpected argument '{arguments[1]}'")
    if not Path(_PLOT.value).parent.is_dir():
        raise app.UsageError(f"the folder of --plot={_PLOT.value} does not exist")
    keras.utils.set_random_seed(0)
    alphabet, text = np.unique(list(_read_text()), return_inverse=True)
    model = LanguageModel(len(alphabet))
    _draw(_train(model, text))
    print(f"saved the loss and the loads as {_PLOT.value}. The model continues its text:\n")
    print("".join(alphabet[_continue(model, text[: _LENGTH.value])]))


if __name__ == "__main__":
    app.run(main)
