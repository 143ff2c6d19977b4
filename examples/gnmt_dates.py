"""Trains a small GNMT-style model to rewrite dates, and draws where its decoder looks.

It learns to turn "tuesday 3 march 1998" or "3/3/1998" into "1998-03-03", letter by letter.
"""

from __future__ import annotations

import datetime
import random
import string
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import step_comparison
import tensorflow as tf
from absl import app, flags

import tf_fused

try:
    from matplotlib.figure import Figure
except ImportError:
    sys.exit("This example needs matplotlib. In the clone, run: pip install '.[examples]'")

_UNITS = flags.DEFINE_integer("units", 64, "The width of every layer.", lower_bound=2)
_BATCH = flags.DEFINE_integer("batch", 64, "Dates in a batch.", lower_bound=1)
_MAX_STEPS = flags.DEFINE_integer("max_steps", 3000, "When to give up.", lower_bound=1)
_PICTURE = flags.DEFINE_string("picture", "alignment.png", "Where to save the alignment.")

_FORMATS = ("%A %-d %B %Y", "%B %-d, %Y", "%-d %b %Y", "%-d/%-m/%Y", "%a, %b %d %Y", "%d.%m.%Y")
# Padding comes first, and also starts the decoder.
_LETTERS = "_ ,./-" + string.digits + string.ascii_lowercase
_SOURCE_LENGTH, _TARGET_LENGTH = len("wednesday 30 september 2020"), len("2020-09-30")
_TEST_DATES, _STEPS_PER_TEST, _SOLVED = 500, 50, 0.99


class StockAttention(tf_fused.layers.BahdanauAttention):
    """The same weights, in stock ops."""

    def call(self, query: Any, values: Any, keys: Any = None, mask: Any = None) -> Any:
        if query is None:
            return super().call(query, values)
        hidden = tf.tanh(keys + (self.query_dense(query) + self.bias)[:, None])
        scores = tf.reduce_sum(hidden * (self.gain * tf.math.l2_normalize(self.weight)), -1)
        weights = tf.nn.softmax(tf.where(mask, scores, -1e9))
        return tf.einsum("bk,bkv->bv", weights, values), weights


class Translator(keras.Model):
    def __init__(self, attention: type[keras.layers.Layer], units: int) -> None:
        super().__init__()
        self.source_embedding = keras.layers.Embedding(len(_LETTERS), units)
        self.target_embedding = keras.layers.Embedding(len(_LETTERS), units)
        self.encoder = keras.layers.Bidirectional(keras.layers.LSTM(units, return_sequences=True))
        self.decoder = keras.layers.LSTMCell(units)
        self.attention = attention(units, normalize=True)
        self.classifier = keras.layers.Dense(len(_LETTERS))

    def call(self, inputs: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return self.decode(*inputs)[0]

    def decode(self, source: tf.Tensor, target: tf.Tensor | None = None) -> list[tf.Tensor]:
        """The logits and the alignment. It reads `target` if given, or else its own guesses."""
        mask = source != 0
        values = self.encoder(self.source_embedding(source))
        keys = self.attention.project_keys(values)
        letter, context = tf.zeros_like(source[:, 0]), tf.zeros_like(values[:, 0])
        state = self.decoder.get_initial_state(tf.shape(source)[0])
        steps = []
        for position in range(_TARGET_LENGTH):
            previous = tf.concat([self.target_embedding(letter), context], -1)
            query, state = self.decoder(previous, state)
            context, weights = self.attention(query, values, keys=keys, mask=mask)
            logits = self.classifier(tf.concat([query, context], -1))
            letter = tf.argmax(logits, -1, tf.int32) if target is None else target[:, position]
            steps.append((logits, weights))
        return [tf.stack(series, 1) for series in zip(*steps, strict=True)]


def _encode(texts: Sequence[str], length: int) -> tf.Tensor:
    return tf.constant([[_LETTERS.index(c) for c in text.ljust(length, "_")] for text in texts])


def _spell(letters: Any) -> str:
    return "".join(_LETTERS[i] for i in np.asarray(letters)).rstrip("_")


def _examples(dates: Sequence[datetime.date]) -> tuple[tf.Tensor, tf.Tensor]:
    sources = [date.strftime(random.choice(_FORMATS)).lower() for date in dates]
    targets = [date.isoformat() for date in dates]
    return _encode(sources, _SOURCE_LENGTH), _encode(targets, _TARGET_LENGTH)


def _loss(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return keras.losses.sparse_categorical_crossentropy(target, logits, from_logits=True)


def _train(model: Translator, dates: list[datetime.date], test: Any) -> tuple[bool, Any]:
    """Whether it solved the task, and its last logits and alignments on the `test` examples."""
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=1.0), _loss)
    decode = tf.function(model.decode, autograph=False)
    for step in range(1, _MAX_STEPS.value + 1):
        source, target = _examples(random.choices(dates, k=_BATCH.value))
        model.train_on_batch((source, target), target)
        if step % _STEPS_PER_TEST == 0 or step == _MAX_STEPS.value:
            logits, alignments = decode(test[0])
            right = np.all(np.argmax(logits, -1) == test[1].numpy(), -1).mean()
            print(f"step {step}: {right:.1%} of unseen dates right", flush=True)
            if right >= _SOLVED:
                break
    return right >= _SOLVED, (logits, alignments)


def _draw(source: str, result: str, alignment: np.ndarray) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(alignment[:, : len(source)], cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(source)), list(source))
    axes.set_yticks(range(len(result)), list(result))
    axes.set(xlabel="Input", ylabel="Output")
    figure.colorbar(image, label="Attention weight")
    figure.savefig(_PICTURE.value)


def main(_: list[str]) -> int:
    if not Path(_PICTURE.value).parent.is_dir():
        raise app.UsageError(f"the folder of --picture={_PICTURE.value} does not exist")
    keras.utils.set_random_seed(0)
    dates = [datetime.date(1950, 1, 1) + datetime.timedelta(days) for days in range(36_525)]
    random.shuffle(dates)
    test, batch = _examples(dates[:_TEST_DATES]), _examples(dates[-_BATCH.value :])
    kinds = StockAttention, tf_fused.layers.BahdanauAttention
    stock, fused = models = [Translator(kind, _UNITS.value) for kind in kinds]
    for model in models:
        model(batch)

    solved, (logits, alignments) = _train(fused, dates[_TEST_DATES:], test)
    longest = np.count_nonzero(test[0], axis=1).argmax()
    source, result = _spell(test[0][longest]), _spell(np.argmax(logits[longest], -1))
    print(f"{'solved' if solved else 'NOT SOLVED'}: {source} -> {result}")
    _draw(source, result, alignments[longest].numpy())
    print(f"saved its alignment as {_PICTURE.value}")

    stock.set_weights(fused.get_weights())
    matches = step_comparison.print_match("logits", stock(batch), fused(batch))
    step_comparison.Problem(stock, fused, batch, batch[1], _loss).print_times_and_memory()
    return 0 if solved and matches else 1


if __name__ == "__main__":
    step_comparison.run(main)
