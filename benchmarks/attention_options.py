"""Times attention's options, forward and backward, against the plain call in the same rounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import recording
from benchmarks.harness.contenders import finished, with_gradients
from benchmarks.harness.measure import median_seconds, timer_of
from benchmarks.harness.report import Row
from tf_fused.self_check.memory import with_peak_megabytes

_LENGTH = flags.DEFINE_integer("length", 4096, "L of [1, L, 4, 64].", lower_bound=1)
_LONG = flags.DEFINE_list("long", "16384,163840", "More lengths, for the window alone.")
_ROUNDS = flags.DEFINE_integer("rounds", 15, "Timed turns for each.", lower_bound=1)
flags.register_validator(_LONG, lambda sizes: all(map(str.isdigit, sizes)), "must be lengths")

_HEADS, _HEAD_SIZE = 4, 64
_WINDOW = {"window": (255, 0)}


def _step(length: int, trained: dict[str, list[int]], **options: Any) -> Callable[[], Any]:
    """`trained` has the shapes of the options that get a gradient."""

    def attend(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, *terms: tf.Tensor) -> Any:
        named = dict(zip(trained, terms, strict=True))
        return tf_fused.attention(query, key, value, **named, **options)

    shapes = [[1, length, _HEADS, _HEAD_SIZE]] * 4 + list(trained.values())
    upstream, *inputs = map(tf.random.normal, shapes)
    step = tf.function(with_gradients(attend, range(len(inputs))), autograph=False)
    return lambda: finished(step(inputs, [upstream]))


def _milliseconds(steps: dict[str, Callable[[], Any]]) -> dict[str, float]:
    timers = {(name, "both"): timer_of(step) for name, step in steps.items()}
    return {key[0]: 1e3 * x for key, x in median_seconds(timers, _ROUNDS.value).items()}


def _report() -> None:
    length = _LENGTH.value
    steps = {
        "None": _step(length, {}),
        "`window=(255, 0)`": _step(length, {}, **_WINDOW),
        "`segment_ids`, sequences of 300": _step(length, {}, segment_ids=np.arange(length) // 300),
        "`relative_bias`, `[4, 257]`": _step(length, {"relative_bias": [_HEADS, 257]}),
        "`relative_bias`, every distance": _step(
            length, {"relative_bias": [_HEADS, 2 * length - 1]}
        ),
        "`soft_cap=30`": _step(length, {}, soft_cap=30),
        "`sinks`": _step(length, {"sinks": [_HEADS]}),
    }
    times = _milliseconds(steps)
    print("| Option | ms | Share of the plain call |\n|---|---|---|")
    for name, taken in times.items():
        print(f"| {name} | {taken:.1f} | {taken / times['None']:.3f} |")
    recording.save([Row(name, "float32", "fused", both_ms=taken) for name, taken in times.items()])
    if not _LONG.value:
        return

    steps = {f"{size:,}": _step(size, {}, **_WINDOW) for size in map(int, _LONG.value)}
    print("\n| Length, with that window | ms | Peak MB |\n|---|---|---|")
    for name, taken in _milliseconds(steps).items():
        print(f"| {name} | {taken:.0f} | {with_peak_megabytes(steps[name])[1] or 0:.0f} |")


def main(_: list[str]) -> None:
    # Each step is traced once, which TensorFlow takes for retracing.
    tf.get_logger().setLevel("ERROR")
    with tf.device("CPU"):
        _report()


if __name__ == "__main__":
    flags.adopt_module_key_flags(recording)
    app.run(main)
