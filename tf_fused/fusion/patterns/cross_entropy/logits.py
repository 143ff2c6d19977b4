"""Reads the steps from the product to the cross-entropy. Each rule states its identity."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base._conversion import FLOAT_TYPES
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.moves import source_axes
from tf_fused.fusion.analysis.operations import ADDITIONS, COPIES, Unfusable, labels_of, require
from tf_fused.fusion.analysis.size import Size
from tf_fused.fusion.analysis.uses import has_stock_gradient
from tf_fused.fusion.patterns.cross_entropy.chain import RESHAPES

# The largest relative error of one rounding.
_ROUNDING = {tf.float16: 2.0**-11, tf.bfloat16: 2.0**-8, tf.float32: 2.0**-24, tf.float64: 2.0**-53}


@dataclasses.dataclass(frozen=True)
class Logits:
    """What a chain computes up to `tensor`. Each rule takes one of these and returns the next.

    A token's logits are `z = hidden @ kernel + bias`, or with a cap `cap * tanh(z / cap)`. A
    `where` may *blank* a token, which is to set all its logits to one constant.
    """

    facts: Facts
    # The chain's latest tensor. Its last axis is the classes.
    tensor: tf.Tensor
    hidden: tf.Tensor
    # The permutation that puts the token axes of `hidden` in the product's order, and its channels
    # last.
    order: Sequence[int]
    kernel: tf.Tensor
    is_transposed: bool
    classes: int
    # The chain's tensors that hold the same logits as the op, with the tokens in the same order.
    # The op can give an `ArgMax` of any of them.
    final: tuple[tf.Tensor, ...]

    bias: tf.Tensor | None = None
    cap: float | None = None
    # The factors before and after a tanh, while a cap is being read.
    scales: tuple[float, ...] = ()
    # The slices and transposes of the tokens.
    moves: tuple[tf.Operation, ...] = ()
    # The `where` that blanks some tokens, and the index of its input that holds the logits.
    blanking: tf.Operation | None = None
    kept_side: int = 0

    def but(self, **changes: Any) -> Logits:
        return dataclasses.replace(self, **changes)


def read(chain: Sequence[tf.Tensor], facts: Facts) -> Logits:
    """Applies the rules to each op of `chain`. Raises `Unfusable` if none fits an op."""
    logits = None
    for tensor in chain:
        op = tensor.op
        try:
            require(has_stock_gradient(op), "it has a gradient of its own")
            require(tensor.dtype in FLOAT_TYPES, f"it has type {tensor.dtype.name}")
            if logits is None:
                logits = _product(op, facts)
                continue
            require(op.type in _RULES, "this step is not understood")
            require(sum(x is logits.tensor for x in op.inputs) == 1, "it reads the logits twice")
            logits = _RULES[op.type](logits, op).but(tensor=tensor)
            require(has_classes_last(tensor, logits), "it changes the axis of the classes")
            if not (logits.blanking or logits.scales):
                logits = logits.but(final=(*logits.final, tensor))
        except Unfusable as error:
            raise Unfusable(f"{op.name} ({op.type}): {error}") from None
    assert logits is not None
    require(not logits.scales, "its logits are scaled, and not as by a soft cap")
    return logits


def has_classes_last(tensor: tf.Tensor, logits: Logits) -> bool:
    return bool(tensor.shape.rank) and logits.facts.sizes.of(tensor)[-1] == Size(logits.classes)


def narrows_sums(cast: tf.Operation, dtype: tf.DType) -> bool:
    """Whether `cast` gives float64, while the op, running in `dtype`, would sum in float32."""
    return cast.outputs[0].dtype == tf.float64 and dtype != tf.float64


def _product(op: tf.Operation, facts: Facts) -> Logits:
    """Starts the reading at the product of the hidden states and one matrix."""
    require(len(op.inputs) == 2, "it has one operand")
    require(all(x.dtype == op.outputs[0].dtype for x in op.inputs), "it mixes types")
    *terms, result = labels_of(op)
    require(result, "it gives no classes")
    side = int(result[-1] in terms[1])
    of_kernel, of_hidden = terms[side], terms[not side]
    channels = [x for x in of_kernel if x not in result]
    wanted = [*result[:-1], *channels]
    require(
        len(of_kernel) == 2 and len(channels) == 1 and result[-1] in of_kernel,
        "the classes do not come from one matrix",
    )
    require(
        len(of_hidden) == len(wanted) and {*of_hidden} == {*wanted},
        "it sums over more than the channels",
    )
    kernel, is_transposed = op.inputs[side], of_kernel[0] in result
    classes = facts.sizes.of(kernel)[not is_transposed]
    require(classes.factor and not classes.powers, "the number of classes is unknown, or 0")
    # Go back through transposes, so that a tied embedding is read in place.
    while kernel.op.type in (*COPIES, "Transpose") and facts.uses.can_bypass(kernel):
        if not (axes := source_axes(kernel.op, facts.constants)):
            break
        kernel, is_transposed = kernel.op.inputs[0], is_transposed != (axes == [1, 0])
    tensor, hidden, order = op.outputs[0], op.inputs[not side], list(map(of_hidden.index, wanted))
    return Logits(facts, tensor, hidden, order, kernel, is_transposed, classes.factor, (tensor,))


def _same(logits: Logits, op: tf.Operation) -> Logits:
    """Skips a copy or a reshape. If the classes stay last, it keeps the tokens and their order."""
    return logits


def _cast(logits: Logits, op: tf.Operation) -> Logits:
    """Skips a cast: it only rounds, and the op's logits are at least as precise."""
    require(not narrows_sums(op, logits.hidden.dtype), "the op would sum in float32")
    return logits


def _move(logits: Logits, op: tf.Operation) -> Logits:
    """Reads a slice or a transpose of the tokens: move(hidden @ kernel) = move(hidden) @ kernel."""
    axes = source_axes(op, logits.facts.constants)
    require(axes and axes[-1] == logits.tensor.shape.rank - 1, "it cuts or moves the classes")
    require(not logits.blanking, "it comes after a `where`")
    return logits.but(moves=(*logits.moves, op), final=())


def _bias(logits: Logits, op: tf.Operation) -> Logits:
    """Reads a bias. The op takes one, with a number for each class, right after the product."""
    is_first = logits.bias is None and not (logits.cap or logits.scales or logits.blanking)
    require(is_first, "the op adds one bias, straight to the product")
    bias, dtype = _other(logits, op), logits.hidden.dtype
    is_last = op.type != "BiasAdd" or op.get_attr("data_format") == b"NHWC"
    require(
        is_last
        and bias.shape.rank
        and bias.shape[-1] == bias.shape.num_elements() == logits.classes
        and op.outputs[0].shape.rank == logits.tensor.shape.rank,
        "it adds other than one number for each class",
    )
    require(bias.dtype == dtype or bias.dtype.size < dtype.size, "the op would round this bias")
    return logits.but(bias=bias, final=())


def _scale(logits: Logits, op: tf.Operation) -> Logits:
    """Reads a factor of a soft cap: c * tanh(a * z) is one if a * c is 1 within one rounding."""
    other = _other(logits, op)
    number = logits.facts.fixed_number(other)
    if not number or other.shape.rank != 0 or (op.type == "RealDiv" and other is op.inputs[0]):
        raise Unfusable("its factor is no constant scalar")
    factor = 1 / number if op.type == "RealDiv" else number
    is_first = not (logits.cap or logits.blanking or len(logits.scales) == 1)
    require(is_first, "the op scales logits only in one soft cap")
    if not logits.scales:
        return logits.but(scales=(factor,), final=())
    require(
        abs(logits.scales[0] * factor - 1) <= _ROUNDING[other.dtype] and 1e-3 <= factor <= 1e3,
        "it is no soft cap `c * tanh(z / c)` with `c` from 0.001 to 1000",
    )
    return logits.but(scales=(), cap=factor)


def _tanh(logits: Logits, op: tf.Operation) -> Logits:
    """Reads the tanh between the two factors of a soft cap."""
    require(len(logits.scales) == 1, "it is no soft cap `c * tanh(z / c)`")
    return logits.but(scales=(*logits.scales, 1))


def _where(logits: Logits, op: tf.Operation) -> Logits:
    """Reads a `where` that blanks tokens. Equal logits have the loss log(classes), a constant."""
    require(not (logits.blanking or logits.scales), "it follows a scale or another `where`")
    side = 1 if op.inputs[1] is logits.tensor else 2
    condition, fill = op.inputs[0], logits.facts.fixed_number(op.inputs[3 - side])
    require(
        fill is not None
        and math.isfinite(fill)
        and condition.shape.rank is not None
        and condition.shape[-1:].num_elements() == 1
        and op.outputs[0].shape.rank == logits.tensor.shape.rank,
        "it does not set whole tokens to one constant",
    )
    return logits.but(blanking=op, kept_side=side)


def _other(logits: Logits, op: tf.Operation) -> tf.Tensor:
    return op.inputs[op.inputs[0] is logits.tensor]


_RULES: dict[str, Callable[[Logits, tf.Operation], Logits]] = {
    **dict.fromkeys((*COPIES, *RESHAPES), _same),
    **dict.fromkeys(("StridedSlice", "Transpose"), _move),
    **dict.fromkeys((*ADDITIONS, "BiasAdd"), _bias),
    **dict.fromkeys(("Mul", "RealDiv"), _scale),
    "Cast": _cast,
    "Tanh": _tanh,
    "SelectV2": _where,
}
