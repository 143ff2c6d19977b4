"""One layer for protein models alone, as `training_steps.py` times it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from benchmarks.models.examples import Step, step_comparison
from benchmarks.models.examples import evoformer_block as block

LAYERS: dict[str, Callable[[ModuleType], keras.layers.Layer]] = {
    "triangle_outgoing": lambda layers: layers.TriangleMultiplication(),
    "triangle_incoming": lambda layers: layers.TriangleMultiplication(direction="incoming"),
    "outer_product_mean": lambda layers: layers.OuterProductMean(
        block.OUTER_CHANNELS, block.PAIR_CHANNELS
    ),
}


class Alone(keras.Model):
    def __init__(self, layer: keras.layers.Layer, source: int) -> None:
        super().__init__()
        self.layer, self.source = layer, source

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        return self.layer(inputs[self.source], inputs[2 + self.source])


@dataclasses.dataclass(frozen=True)
class ForwardAndBackward:
    """The result, and the gradients of the input and of every weight."""

    name: str
    sequences: int
    residues: int

    def steps(self) -> dict[str, Step]:
        source = int(self.name.startswith("triangle"))
        models = block.stock_and_fused(lambda layers: Alone(LAYERS[self.name](layers), source))
        inputs, (_, upstream, *_) = (
            block.random_inputs(self.sequences, self.residues) for _ in range(2)
        )

        def step(version: str) -> Step:
            model = models[version.startswith("fused")]

            @tf.function(jit_compile=version.endswith("xla"), autograph=False)
            def both(inputs: list[tf.Tensor], upstream: tf.Tensor) -> list[Any]:
                with tf.GradientTape() as tape:
                    tape.watch(inputs[source])
                    result = model(inputs)
                sources = [inputs[source], *model.trainable_variables]
                return [result, *tape.gradient(result, sources, tf.cast(upstream, result.dtype))]

            return Step(lambda: both(inputs, upstream)[-1])

        return {version: step(version) for version in step_comparison.VERSIONS.value}
