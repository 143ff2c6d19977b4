"""Fuses a pretrained model, checks that its outputs stay, and compares its time and memory.

The weights come from Hugging Face (90 MB on the first run).
"""

from __future__ import annotations

import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import keras
import step_comparison
import tensorflow as tf
from absl import app, flags, logging

import tf_fused

keras_hub = step_comparison.import_keras_hub()

_MODEL = flags.DEFINE_string(
    "model", "hf://sentence-transformers/all-MiniLM-L6-v2", "KerasHub's preset or folder of a BERT."
)
_BATCH = flags.DEFINE_integer("batch", 4, "Texts in the batch.", 1, 64)
_LENGTH = flags.DEFINE_integer("length", 512, "Tokens in each text.", 16, 512)
_XLA = flags.DEFINE_bool("xla", False, "Compile both versions with XLA.")

_TIMED_STEPS = 3


def _texts() -> list[str]:
    """Excerpts of Python's own help, each long enough to leave no padding."""
    text, size = " ".join(" ".join(topics.values()).split()), 8 * _LENGTH.value
    return [text[i * size :][:size] for i in range(_BATCH.value)]


def _measure(name: str, model: keras.Model, inputs: Any) -> tuple[Any, float, float]:
    """The outputs, and the seconds and peak megabytes of a forward and a backward pass."""
    results = {}

    @tf.function(jit_compile=_XLA.value, autograph=False)
    def both_passes(inputs: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            outputs = model(inputs)
            loss = sum(tf.reduce_mean(tf.square(x)) for x in tf.nest.flatten(outputs))
        return outputs, tape.gradient(loss, model.trainable_variables)

    def run() -> tf.Tensor:
        results["outputs"], _ = both_passes(inputs)
        return tf.nest.flatten(results["outputs"])[0]

    print(f"Timing the {name} model ", end="", flush=True)
    step, seconds = step_comparison.Step(run), []
    for _ in range(1 + _TIMED_STEPS):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
        print(".", end="", flush=True)
    print()
    # The first step traced.
    return results["outputs"], statistics.median(seconds[1:]), step.peak_megabytes


def main(_: list[str]) -> int:
    # Keeps download chatter out of the report.
    logging.set_verbosity(logging.WARNING)
    print(f"Loading {_MODEL.value}", flush=True)
    try:
        model = keras_hub.models.BertBackbone.from_preset(_MODEL.value)
        preprocess = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
            _MODEL.value, sequence_length=_LENGTH.value
        )
    except (OSError, ValueError) as error:
        raise app.UsageError(f"cannot load the model: {error}") from error
    inputs = preprocess(_texts())
    expected, *before = _measure("stock", model, inputs)

    tf_fused.fuse(model)
    print(tf_fused.fusion_report(model, inputs), flush=True)

    outputs, *after = _measure("fused", model, inputs)
    matches = step_comparison.print_match("outputs", expected, outputs)
    print(f"forward and backward on {_BATCH.value} x {_LENGTH.value} tokens, and peak memory:")
    for name, (seconds, megabytes) in {"before": before, "after": after}.items():
        print(f"  {name:<8}{1e3 * seconds:8.0f} ms{megabytes:8.0f} MB")
    return 0 if matches else 1


if __name__ == "__main__":
    app.run(main)
