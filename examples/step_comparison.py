"""Compares a stock and a fused model: their results, and a training step's time and memory."""

from __future__ import annotations

import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from absl import app, flags

import tf_fused

# Where oneDNN is off, only this allocator counts memory. TensorFlow chooses at its first op.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")

_ALL_VERSIONS = ("stock", "xla", "fused", "fused_xla")
VERSIONS = flags.DEFINE_list("versions", ",".join(_ALL_VERSIONS), "The versions to time.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed turns for each version.", lower_bound=1)
flags.register_validator(
    VERSIONS,
    lambda names: names and set(names) <= set(_ALL_VERSIONS),
    f"must be among {', '.join(_ALL_VERSIONS)}",
)


class Step:
    """A training step on one batch, which notes how much memory its latest run took."""

    def __init__(self, function: Callable[..., tf.Tensor], *batch: Any) -> None:
        self._function, self._batch = function, batch
        self._device = "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"
        # The most that TensorFlow's allocator held, beyond weights, optimizer state and batch.
        self.peak_megabytes = 0.0
        # With tracing and compiling.
        self.first_seconds = 0.0

    def __call__(self) -> None:
        memory = tf.config.experimental
        memory.reset_memory_stats(self._device)
        before = memory.get_memory_info(self._device)["current"]
        start = time.perf_counter()
        # Reading the loss waits for XLA, which returns before it has finished.
        self._function(*self._batch).numpy()
        self.first_seconds = self.first_seconds or time.perf_counter() - start
        self.peak_megabytes = (memory.get_memory_info(self._device)["peak"] - before) / 1e6


@dataclasses.dataclass(frozen=True)
class Problem:
    """Two models with equal weights, and a batch to train them on."""

    stock: keras.Model
    fused: keras.Model
    inputs: Any
    targets: Any
    loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = keras.losses.mean_squared_error

    def steps(self) -> dict[str, Step]:
        """Each runs forward, backward and Adam's update."""
        stock, fused = self._trainer(self.stock), self._trainer(self.fused)

        def compiled(version: str) -> Step:
            train = fused if version.startswith("fused") else stock
            traced = tf.function(train, jit_compile=version.endswith("xla"), autograph=False)
            return Step(traced, self.inputs, self.targets)

        return {version: compiled(version) for version in VERSIONS.value}

    def print_agreement(self) -> bool:
        """Of the outputs and the gradients in float32, without dropout."""

        @tf.function(autograph=False)
        def results(model: keras.Model, inputs: Any, targets: Any) -> tuple[Any, Any]:
            return self._outputs_and_gradients(model, inputs, targets, training=False)[1:]

        stock, fused = (results(x, self.inputs, self.targets) for x in (self.stock, self.fused))
        outputs_match = print_match("outputs", stock[0], fused[0])
        return print_match("gradients", stock[1], fused[1]) and outputs_match

    def print_times_and_memory(self) -> None:
        steps = self.steps()
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(1 + ROUNDS.value):
            for name, step in steps.items():
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)
        print("one training step, and its peak memory:")
        for name, step in steps.items():
            # The first turn traced and compiled.
            seconds = statistics.median(times[name][1:])
            print(f"  {name:<10}{1e3 * seconds:8.0f} ms{step.peak_megabytes:8.0f} MB")

    def _trainer(self, model: keras.Model) -> Callable[[Any, Any], tf.Tensor]:
        optimizer = keras.optimizers.Adam(1e-5)
        optimizer.build(model.trainable_variables)

        def train(inputs: Any, targets: Any) -> tf.Tensor:
            loss, _, gradients = self._outputs_and_gradients(model, inputs, targets, training=True)
            optimizer.apply(gradients)
            return loss

        return train

    def _outputs_and_gradients(
        self, model: keras.Model, inputs: Any, targets: Any, training: bool
    ) -> tuple[tf.Tensor, Any, Any]:
        with tf.GradientTape() as tape:
            outputs = model(inputs, training=training)
            pairs = zip(tf.nest.flatten(targets), tf.nest.flatten(outputs), strict=True)
            loss = sum(tf.reduce_mean(self.loss(y, tf.cast(x, tf.float32))) for y, x in pairs)
        return loss, outputs, tape.gradient(loss, model.trainable_variables)


def stock_and_fused(make: Callable[[], keras.Model]) -> tuple[keras.Model, keras.Model]:
    stock, fused = make(), tf_fused.fuse(make())
    fused.set_weights(stock.get_weights())
    return stock, fused


def import_keras_hub() -> Any:
    try:
        import keras_hub
    except ImportError as error:
        sys.exit(
            f"KerasHub did not import ({error}). In the clone, run: pip install '.[keras-hub]'"
        )
    return keras_hub


def print_match(name: str, stock: Any, fused: Any) -> bool:
    """Whether float32 tensors, taken as one vector, differ by rounding only."""
    stock, fused = (list(map(tf.convert_to_tensor, tf.nest.flatten(x))) for x in (stock, fused))
    differences = [x - y for x, y in zip(stock, fused, strict=True)]
    error = float(tf.linalg.global_norm(differences) / tf.linalg.global_norm(stock))
    matches = error <= 1e-4
    print(f"{name}: {'match' if matches else 'MISMATCH'} (relative error {error:.0e})", flush=True)
    return matches


def run(main: Callable[[list[str]], int | None]) -> None:
    """Runs a program, with the flags above in its `--help`."""
    flags.adopt_module_key_flags(sys.modules[__name__])
    # Every version is a function of its own, which TensorFlow takes for retracing.
    tf.get_logger().setLevel("ERROR")
    app.run(main)
