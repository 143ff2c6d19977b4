"""Reads dropout, which in TensorFlow and in Keras ends in `where(uniform >= rate, weights, 0)`."""

from __future__ import annotations

import ml_dtypes
import tensorflow as tf

from tf_fused.fusion.analysis.constants import Constants
from tf_fused.fusion.analysis.operations import ADDITIONS, require
from tf_fused.fusion.patterns.attention.masks import Test
from tf_fused.fusion.patterns.attention.reading import Reading
from tf_fused.fusion.tracing import draws


def is_dropout(test: Test, constants: Constants) -> bool:
    """Whether `test` compares uniform random draws with a rate."""
    mask = test.view.tensor
    compares = mask.op.type == "GreaterEqual" and not test.negated
    return compares and _back_to_the_noise(mask, constants)[-1].op.type in draws.UNIFORM


def drop(reading: Reading, test: Test) -> Reading:
    """Hands a dropout over to the op, which drops weights at the same rate by its own draws."""
    facts = reading.facts
    tensors = _back_to_the_noise(test.view.tensor, facts.constants)
    noise, rate = tensors[-1], facts.constants.number(test.view.tensor.op.inputs[1])
    require(reading.noise is None, "it is a second dropout")
    require(rate is not None and 0 <= rate < 1, "the rate of dropout is not a constant in [0, 1)")
    require(
        facts.sizes.of(noise) == facts.sizes.of(reading.tensor)
        and all(len(x.consumers()) == 1 and not facts.uses.is_held(x) for x in tensors),
        "dropout's draws are shared",
    )
    # The op divides by `1 - rate` itself, so the program's factor is taken out. That factor was
    # rounded to its type, so what remains counts as 1 if it is within that rounding.
    kept = 1 - (rate or 0.0)
    scale = reading.output_scale * kept
    rounding = float(ml_dtypes.finfo(noise.dtype.as_numpy_dtype).eps) / kept
    scale = 1.0 if abs(scale - 1) <= 2 * rounding else scale
    return reading.but(noise=noise.op, dropout_rate=rate, output_scale=scale)


def _back_to_the_noise(mask: tf.Tensor, constants: Constants) -> list[tf.Tensor]:
    """The tensors from `mask` back to its random draws, through `x * 1 + 0` and exact casts."""
    tensors = [mask, mask.op.inputs[0]]
    while True:
        op = tensors[-1].op
        if op.type == "Cast":
            given, made = op.inputs[0].dtype, tensors[-1].dtype
            changes_nothing = given == made or (given.is_floating and given.size < made.size)
        else:
            is_arithmetic = op.type in ("Mul", *ADDITIONS)
            changes_nothing = is_arithmetic and constants.number(op.inputs[1]) == (op.type == "Mul")
        if not changes_nothing:
            return tensors
        tensors.append(op.inputs[0])
