"""Runs the pretrained T5 encoder on the fused ops, and compares it with stock TensorFlow.

The weights and the tokenizer come from Hugging Face (about 250 MB on the first run).
"""

from __future__ import annotations

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags, logging

import tf_fused

try:
    import huggingface_hub
    import safetensors
    import sentencepiece
except ImportError as missing:
    sys.exit(f"This example needs {missing.name}. In the clone, run: pip install '.[examples]'")

_MODEL = flags.DEFINE_string(
    "model", "google-t5/t5-small", "A Hugging Face name, or a folder, of an original T5 model."
)
_TEXT = flags.DEFINE_string("text", None, "A file with one input on each line.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed turns for each version.", lower_bound=1)

_MAX_TOKENS = 512
_MAX_DISTANCE = 128
# Relative errors allowed in float64 and in float32. Rounding flips a few ReLUs that are near zero,
# so every float32 version's gradient is much further off than its hidden states.
_TOLERANCES = {"hidden states": (1e-11, 1e-5), "bias table's gradient": (1e-11, 5e-3)}

_SENTENCES = [
    "The harbour froze early that year, and the ferries stayed tied to the quay until March.",
    "A protein folds into the shape that its sequence of amino acids makes most stable.",
    "She read the contract twice before she noticed that the last page was missing.",
    "Most of the time in a slow program is spent waiting for memory, not doing arithmetic.",
    "The committee will meet on Thursday to decide whether the old bridge can be repaired.",
    "Bees tell each other where the flowers are by dancing on the wall of the hive.",
    "If the dough has not doubled after an hour, move the bowl somewhere warmer.",
    "Nobody in the village could remember who had planted the row of walnut trees.",
]


def _default_inputs() -> list[str]:
    """Passages of different lengths, so that the batch needs padding."""
    return [" ".join((_SENTENCES * 4)[i : i + 22 - i]) for i in range(len(_SENTENCES))]


def _fetch(name: str) -> str:
    if Path(_MODEL.value).is_dir():
        return str(Path(_MODEL.value, name))
    return huggingface_hub.hf_hub_download(_MODEL.value, name)


def _load_weights() -> dict[str, tf.Tensor]:
    """PyTorch stores a projection as [outputs, inputs], so those are transposed."""
    weights = {}
    with safetensors.safe_open(_fetch("model.safetensors"), "numpy") as file:
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            if name.startswith(("encoder.", "shared.")):
                array = file.get_tensor(name)
                is_projection = name.split(".")[-2] in ("q", "k", "v", "o", "wi", "wo")
                weights[name.removesuffix(".weight")] = tf.constant(
                    array.T if is_projection else array
                )
    return weights


def _tokenize(texts: Sequence[str]) -> tuple[tf.Tensor, tf.Tensor]:
    """The padded token ids, and the bias that hides the padding."""
    tokenizer = sentencepiece.SentencePieceProcessor(_fetch("spiece.model"))
    rows = [[*tokenizer.encode(text)[: _MAX_TOKENS - 1], tokenizer.eos_id()] for text in texts]
    ids = tf.ragged.constant(rows).to_tensor()
    is_token = tf.sequence_mask([len(row) for row in rows])
    return ids, tf.where(is_token, 0.0, -1e9)[:, None, None, :]


def _position_buckets(length: int, buckets: int) -> np.ndarray:
    """Each direction has half of the buckets: one for each short distance, then ever wider ones."""
    offset = np.arange(length) - np.arange(length)[:, None]
    distance, half, exact = np.abs(offset), buckets // 2, buckets // 4
    growth = np.log2(np.maximum(distance, 1) / exact) / np.log2(_MAX_DISTANCE / exact)
    far = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
    return np.where(distance < exact, distance, far) + half * (offset > 0)


def _fused_attention(
    x: tf.Tensor, kernels: list[tf.Tensor], position: tf.Tensor, padding: tf.Tensor
) -> tf.Tensor:
    query, key, value = tf_fused.qkv_projection(x, kernels)
    return tf_fused.attention(query, key, value, padding, relative_bias=position, scale=1.0)


def _stock_attention(
    x: tf.Tensor, kernels: list[tf.Tensor], position: tf.Tensor, padding: tf.Tensor
) -> tf.Tensor:
    query, key, value = (tf.einsum("blc,chd->blhd", x, kernel) for kernel in kernels)
    logits = tf.einsum("bqhd,bkhd->bhqk", query, key) + position + padding
    return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(logits), value)


def _normalize(x: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    return weight * x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6)


def _encode(
    fused: bool, weights: dict[str, tf.Tensor], ids: tf.Tensor, padding: tf.Tensor, table: tf.Tensor
) -> tf.Tensor:
    attend, einsum = (_fused_attention, tf_fused.einsum) if fused else (_stock_attention, tf.einsum)
    buckets, heads = table.shape
    if fused:
        # One number for each distance, where stock ops need one for each pair.
        position = tf_fused.t5_relative_bias(table, _MAX_DISTANCE)
    else:
        position = tf.gather(table, _position_buckets(ids.shape[1], buckets))
        position = tf.transpose(position, [2, 0, 1])
    x = tf.gather(weights["shared"], ids)
    channels = x.shape[-1]
    for block in range(sum(name.endswith(".q") for name in weights)):
        prefix = f"encoder.block.{block}.layer."
        own = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
        kernels = [tf.reshape(own[f"0.SelfAttention.{p}"], [channels, heads, -1]) for p in "qkv"]
        mixed = attend(_normalize(x, own["0.layer_norm"]), kernels, position, padding)
        x += einsum(
            "blhd,hdc->blc", mixed, tf.reshape(own["0.SelfAttention.o"], [heads, -1, channels])
        )
        hidden = einsum(
            "blc,cf->blf", _normalize(x, own["1.layer_norm"]), own["1.DenseReluDense.wi"]
        )
        x += einsum("blf,fc->blc", tf.nn.relu(hidden), own["1.DenseReluDense.wo"])
    return _normalize(x, weights["encoder.final_layer_norm"])


def _step(
    fused: bool, ids: tf.Tensor, weights: dict[str, tf.Tensor], padding: tf.Tensor, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The hidden states, and the gradient of the relative-position table."""
    table = weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"]
    with tf.GradientTape() as tape:
        tape.watch(table)
        hidden = _encode(fused, weights, ids, padding, table)
    return hidden, tf.convert_to_tensor(tape.gradient(hidden, table, seed))


def _compare(exact: Any, ours_in_float64: Any, in_float32: dict[str, Any]) -> bool:
    """Prints each version's distance from stock TensorFlow in float64."""

    def distance(results: Any, i: int) -> float:
        return float(tf.norm(tf.cast(results[i], tf.float64) - exact[i]) / tf.norm(exact[i]))

    verdicts = []
    for i, (name, limits) in enumerate(_TOLERANCES.items()):
        errors = distance(ours_in_float64, i), distance(in_float32["tf_fused"], i)
        verdicts.append(errors[0] <= limits[0] and errors[1] <= limits[1])
        print(f"{name}: {'match' if verdicts[-1] else 'MISMATCH'}")
        print(f"  relative error in float64: tf_fused {errors[0]:.0e}")
        listed = ", ".join(f"{key} {distance(value, i):.0e}" for key, value in in_float32.items())
        print(f"  relative error in float32: {listed}")
    return all(verdicts)


def _median_times(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS.value):
        for name, call in calls.items():
            start = time.perf_counter()
            call()[-1].numpy()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


def main(_: list[str]) -> int:
    # Keeps download chatter, and notes on tracing five versions, out of the report.
    logging.set_verbosity(logging.ERROR)
    tf.get_logger().setLevel("ERROR")
    try:
        lines = Path(_TEXT.value).read_text("utf-8-sig").splitlines() if _TEXT.value else None
        texts = _default_inputs() if lines is None else [line for line in lines if line.strip()]
        if not texts:
            raise app.UsageError(f"{_TEXT.value} holds no text")
        weights = _load_weights()
        ids, padding = _tokenize(texts)
    except (OSError, ValueError) as error:
        raise app.UsageError(f"cannot read the text or the model: {error}") from error
    seed = tf.random.stateless_normal([*ids.shape, weights["shared"].shape[1]], [0, 0])
    print(f"{_MODEL.value}: {ids.shape[0]} inputs, padded to {ids.shape[1]} tokens", flush=True)

    def version(fused: bool, xla: bool = False, dtype: tf.DType = tf.float32) -> Callable[[], Any]:
        step = tf.function(_step, jit_compile=xla, autograph=False)
        floats = tf.nest.map_structure(lambda x: tf.cast(x, dtype), (weights, padding, seed))
        return functools.partial(step, fused, ids, *floats)

    calls = {"stock": version(False), "stock with XLA": version(False, True)}
    calls["tf_fused"] = version(True)
    results = {name: call() for name, call in calls.items()}
    matches = _compare(
        version(False, dtype=tf.float64)(), version(True, dtype=tf.float64)(), results
    )

    print("forward and backward in float32:", flush=True)
    for name, seconds in _median_times(calls).items():
        print(f"  {name:<15}{1e3 * seconds:8.0f} ms")
    return 0 if matches else 1


if __name__ == "__main__":
    app.run(main)
