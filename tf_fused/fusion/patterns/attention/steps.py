"""Reads a chain, with one rule for each op. A rule's docstring gives the identity it rests on.

In the identities, s is the logits, w the weights, v the values, m a mask, b a bias, f the number
that a mask fills in, and c a factor.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from tf_fused.fusion.analysis.axes import View
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.moves import moved_axes
from tf_fused.fusion.analysis.operations import (
    ADDITIONS,
    COPIES,
    SELECTIONS,
    Unfusable,
    require,
    slices_of,
)
from tf_fused.fusion.analysis.uses import has_stock_gradient
from tf_fused.fusion.patterns.attention.chain import Chain
from tf_fused.fusion.patterns.attention.dropout import drop, is_dropout
from tf_fused.fusion.patterns.attention.masks import Test
from tf_fused.fusion.patterns.attention.reading import (
    FLOATS,
    Fill,
    Reading,
    first_product,
    second_product,
)
from tf_fused.fusion.patterns.attention.terms import Factor, Scaled, Term, is_minus_infinity, scaled
from tf_fused.fusion.tracing.private import has_own_gradient

Rule = Callable[[Reading, tf.Operation], Reading]


class OneKey(Unfusable):
    """Raised when the softmax is over one key, so that there is nothing to gain."""


def read(chain: Chain, facts: Facts) -> Reading:
    """Applies the rules to each op of `chain`. Raises `Unfusable` if none fits an op."""
    with _explaining(chain.first_product):
        reading = first_product(chain.first_product, facts)
    for op in (*(x.op for x in chain.tensors[1:]), chain.second_product):
        with _explaining(op):
            require(sum(x is reading.tensor for x in op.inputs) == 1, "it reads its input twice")
            rule = second_product if op is chain.second_product else _rule_for(reading, op)
            reading = rule(reading, op).but(tensor=op.outputs[0])
            if not reading.sink_is_attached and op is not chain.second_product:
                # Record this tensor's sizes, since a later step may reshape by its shape.
                facts.sizes.of(reading.tensor)
                facts.sizes.assume(reading.tensor, list(map(reading.atoms.size, reading.layout)))
    return reading


@contextlib.contextmanager
def _explaining(op: tf.Operation) -> Iterator[None]:
    """Requires `op` to have its stock gradient, and puts its name before any reason to refuse."""
    try:
        require(has_stock_gradient(op), "it has a gradient of its own, or a tape skipped it")
        yield
    except Unfusable as error:
        raise type(error)(f"{op.type} ({op.name}): {error}") from None


def _rule_for(reading: Reading, op: tf.Operation) -> Rule:
    if op.type == "Cast":
        return _cast
    if op.type in COPIES:
        return lambda reading, _: reading
    if reading.sink_is_attached:
        rules = _BESIDE_A_SINK
    elif op.type == "Reshape":
        return _reshape
    elif moved_axes(op, reading.facts.constants) is not None:
        return _move
    else:
        rules = _ON_WEIGHTS if reading.keys else _ON_LOGITS
    require(op.type in rules, "this step is not understood")
    # Subtracting the maximum makes large logits small. A later stock step would then round more
    # finely than the op, which subtracts last.
    is_in_order = reading.shifted_axis is None or reading.keys or op.type == "Softmax"
    require(is_in_order, "it comes after the maximum is subtracted")
    return rules[op.type]


def _cast(reading: Reading, op: tf.Operation) -> Reading:
    """Skips a cast: it only rounds, and the op's sums are at least as precise."""
    dtype = op.outputs[0].dtype
    require(dtype in FLOATS, f"its result has type {dtype.name}")
    is_wider = dtype == tf.float64 and reading.operands[0].tensor.dtype != tf.float64
    require(not is_wider, "float64 is wider than the op's sums")
    return reading


def _move(reading: Reading, op: tf.Operation) -> Reading:
    """Follows a transpose, or an axis of size 1 that comes or goes. No element changes."""
    moved = moved_axes(op, reading.facts.constants) or []
    dropped = (axis for i, axis in enumerate(reading.layout) if i not in moved)
    require(not any(dropped), "it drops an axis whose size is not known to be 1")
    return reading.but(layout=tuple(reading.layout[i] if i >= 0 else () for i in moved))


def _reshape(reading: Reading, op: tf.Operation) -> Reading:
    """Follows a reshape. No element changes."""
    atoms = reading.atoms
    axes = atoms.regroup(atoms.leaves(*reading.layout), atoms.sizes.of(op.outputs[0]))
    return reading.but(layout=tuple(axes))


def _other(reading: Reading, op: tf.Operation) -> tuple[Reading, View]:
    """Broadcasts the operand of `op` that is not the chain's tensor, and returns its view too."""
    is_first = op.inputs[0] is reading.tensor
    require(is_first or op.type != "RealDiv", _WRONG_WAY)
    return reading.meeting(op.inputs[is_first])


def _factor(reading: Reading, op: tf.Operation, view: View) -> float | Factor:
    """What a `Mul` or a `RealDiv` by `view` multiplies by: a number if possible, or a tensor."""
    if (number := reading.facts.fixed_number(view.tensor)) is None:
        return Factor(reading.atoms.source(view), divides=op.type == "RealDiv")
    require(number != 0 and math.isfinite(number), f"its factor is {number}")
    return number if op.type == "Mul" else 1 / number


def _is_a_mask(reading: Reading, op: tf.Operation, view: View) -> bool:
    """Whether `op` multiplies by a mask of zeros and ones that needs no gradient."""
    constants, tensor = reading.facts.constants, view.tensor
    is_binary = constants.is_binary(tensor) and constants.number(tensor) is None
    return op.type == "Mul" and is_binary and reading.facts.uses.is_fixed(tensor)


def _scale_logits(reading: Reading, op: tf.Operation) -> Reading:
    """Reads a factor, (s + b) * c = s * c + b * c, or a mask, s * m = where(m, s, 0)."""
    reading, view = _other(reading, op)
    if _is_a_mask(reading, op, view):
        return reading.but(fills=(*reading.fills, Fill(Test(view), (0.0,))))
    factor = _factor(reading, op, view)
    reading = reading.but(
        biases=scaled(reading.biases, factor),
        fills=tuple(Fill(x.test, scaled(x.terms, factor)) for x in reading.fills),
    )
    if isinstance(factor, Factor):
        # A scaled fill could overflow, and spoil the factor's gradient in rows that hide no key.
        is_plain = reading.cap is None and not reading.fills
        require(is_plain, "a tensor scales capped or masked logits")
        return reading.but(factors=(*reading.factors, factor))
    if reading.cap is None:
        return reading.but(scale=reading.scale * factor)
    return reading.but(cap=reading.cap * factor)


def _cap(reading: Reading, op: tf.Operation) -> Reading:
    """Reads tanh(s) as a soft cap of 1. The factors around it become the scale and the cap."""
    is_first = reading.cap is None and not (reading.biases or reading.fills)
    require(is_first, "the cap comes after a bias, a mask or another cap")
    return reading.but(cap=1.0)


def _add(reading: Reading, op: tf.Operation) -> Reading:
    """Reads a bias, which hidden keys get too: where(m, s, f) + b = where(m, s + b, f + b)."""
    if op.type == "Sub" and _maximum_behind(op.inputs[1], reading.tensor):
        return _shift(reading, op)
    require(op.type != "Sub" or op.inputs[0] is reading.tensor, _WRONG_WAY)
    require(op.type != "BiasAdd" or op.get_attr("data_format") == b"NHWC", "its bias is not last")
    for other in [x for x in op.inputs if x is not reading.tensor]:
        reading = _with_bias(*reading.meeting(other), -1.0 if op.type == "Sub" else 1.0)
    return reading


def _with_bias(reading: Reading, view: View, sign: float) -> Reading:
    """Adds `sign * view` to the logits of the visible keys, and to those of each fill."""
    source = reading.atoms.source(view)
    # The terms to add for each fill, and last those for the visible keys.
    added: list[tuple[Term, ...]] = [(source if sign > 0 else Scaled(source, sign),)]
    added *= len(reading.fills) + 1
    # A bias that is made from a fill's own mask, as GPT-2's is, is one number for the keys that
    # this fill hides, and another for those that it lets pass.
    if reading.fills and (values := reading.masks.two_valued(view)):
        for i, fill in enumerate(reading.fills):
            for way in (values, values.flipped()):
                if reading.masks.are_the_same([way.test], [fill.test]):
                    passing = (sign * way.passing,) if way.passing else ()
                    added[:i], added[i], added[-1] = [passing] * i, (sign * way.failing,), passing
    return reading.but(
        biases=reading.biases + added[-1],
        fills=tuple(
            Fill(x.test, x.terms + more) for x, more in zip(reading.fills, added, strict=False)
        ),
    )


def _selection(reading: Reading, op: tf.Operation) -> tuple[Reading, Test, View]:
    """Reads a `where` into the test that keeps the chain's element, and the other operand."""
    condition, first, second = op.inputs
    require(
        op.type == "SelectV2" or condition.shape.rank in (0, len(reading.layout)),
        "its condition picks whole rows",
    )
    negated = second is reading.tensor
    reading, other = reading.meeting(first if negated else second)
    reading, mask = reading.meeting(condition)
    return reading, Test(mask, negated), other


def _fill(reading: Reading, op: tf.Operation) -> Reading:
    """Reads a `where` on the logits: a key that it hides gets its fill, whatever came before."""
    reading, test, other = _selection(reading, op)
    number = reading.facts.fixed_number(other.tensor)
    term = reading.atoms.source(other) if number is None else number
    return reading.but(fills=(*reading.fills, Fill(test, (term,))))


def _shift(reading: Reading, op: tf.Operation) -> Reading:
    """Skips the subtraction of each row's maximum: softmax(s - max(s)) = softmax(s)."""
    tensors = _maximum_behind(op.inputs[1], reading.tensor)
    require(tensors and not reading.keys, "this step is not understood beside an extra logit")
    # The gradient through the maximum is 0, so it does not matter whether a tape recorded it.
    require(not any(has_own_gradient(x.op) for x in tensors), "its maximum has its own gradient")
    maximum = tensors[-1].op
    axes = reading.facts.constants.integers(maximum.inputs[1]) or []
    is_per_row = maximum.get_attr("keep_dims") and {-1, len(reading.layout) - 1} & {*axes}
    require(is_per_row, "the maximum is not that of each row")
    return reading.but(shifted_axis=reading.layout[-1], side_tensors=tuple(tensors))


def _maximum_behind(tensor: tf.Tensor, source: tf.Tensor) -> list[tf.Tensor]:
    """The tensors from `tensor` back to `Max(source)`, or none if it is not that maximum."""
    tensors = [tensor]
    while tensors[-1].op.type in (*COPIES, "StopGradient", "Cast"):
        tensors.append(tensors[-1].op.inputs[0])
    is_maximum = tensors[-1].op.type == "Max" and tensors[-1].op.inputs[0] is source
    return tensors if is_maximum else []


def _attach_sink(reading: Reading, op: tf.Operation) -> Reading:
    """Reads a sink: one more logit z scales the other weights by sigmoid(logsumexp(s) - z)."""
    *parts, axis = op.inputs
    require(
        len(parts) == 2
        and parts[0] is reading.tensor
        and parts[1].shape[-1] == 1
        and reading.facts.constants.integers(axis) in ([-1], [len(reading.layout) - 1]),
        "it does not append one logit to each row",
    )
    reading, sink = reading.meeting(parts[1])
    return reading.but(sink=sink, sink_is_attached=True)


def _detach_sink(reading: Reading, op: tf.Operation) -> Reading:
    """Reads the slice that drops the sink's own weight."""
    *rows, last = (cut for _, cut in slices_of(op, reading.facts.constants.entries) or [(0, 0)])
    keys = reading.atoms.size(reading.keys)
    ends = [-1] if keys.powers else [-1, keys.factor]
    require(
        reading.keys
        and rows == [slice(None, None, 1)] * (len(reading.layout) - 1)
        and last in [slice(None, end, 1) for end in ends],
        "it does not cut off the extra logit",
    )
    return reading.but(sink_is_attached=False)


def _softmax(reading: Reading, op: tf.Operation) -> Reading:
    """Reads the softmax. Its axis is the keys, so the one operand that has it is the key."""
    require(not reading.keys, "it is a second softmax")
    # Beside a logit of +inf, the stock softmax's results depend on whether oneDNN runs it.
    require(not any(is_minus_infinity(x.terms, -1) for x in reading.fills), "a logit is +inf")
    atoms = reading.atoms
    keys = atoms.leaves(reading.layout[-1])
    owners = [bool({*keys} & {*atoms.of(x)}) for x in reading.operands]
    if not any(owners):
        raise OneKey("neither operand has the softmax's axis")
    require(sum(owners) == 1, "the softmax is over another axis than the keys")
    operands = reading.operands if owners[1] else reading.operands[::-1]
    require({*keys} <= {*atoms.of(operands[1])}, "a bias adds to the keys")
    require(
        reading.shifted_axis is None or atoms.leaves(reading.shifted_axis) == keys,
        "the maximum was taken over another axis",
    )
    return reading.but(operands=operands, keys=keys, softmax_layout=reading.layout)


def _scale_weights(reading: Reading, op: tf.Operation) -> Reading:
    """Reads a mask, or a factor that all keys of a row share: (w * c) @ v = (w @ v) * c."""
    reading, view = _other(reading, op)
    if _is_a_mask(reading, op, view) and reading.varies_by_key(reading.atoms.source(view)):
        return reading.but(kept=(*reading.kept, Test(view)))
    factor = _factor(reading, op, view)
    if not isinstance(factor, Factor):
        return reading.but(output_scale=reading.output_scale * factor)
    require(not reading.varies_by_key(factor.view), "a factor differs from key to key")
    return reading.but(output_factors=(*reading.output_factors, factor))


def _zero_weights(reading: Reading, op: tf.Operation) -> Reading:
    """Reads a `where` that zeroes weights, which commutes with all steps after the softmax."""
    reading, test, other = _selection(reading, op)
    fill = reading.facts.fixed_number(other.tensor)
    require(fill == 0, "it sets weights to something else than a constant 0")
    if is_dropout(test, reading.facts.constants):
        return drop(reading, test)
    return reading.but(kept=(*reading.kept, test))


_WRONG_WAY = "the operands are the wrong way round"
_ON_LOGITS: dict[str, Rule] = {
    **dict.fromkeys(("Mul", "RealDiv"), _scale_logits),
    **dict.fromkeys((*ADDITIONS, "AddN", "BiasAdd", "Sub"), _add),
    **dict.fromkeys(SELECTIONS, _fill),
    "Tanh": _cap,
    "ConcatV2": _attach_sink,
    "Softmax": _softmax,
}
_BESIDE_A_SINK: dict[str, Rule] = {"Sub": _shift, "Softmax": _softmax, "StridedSlice": _detach_sink}
_ON_WEIGHTS: dict[str, Rule] = {
    **dict.fromkeys(("Mul", "RealDiv"), _scale_weights),
    **dict.fromkeys(SELECTIONS, _zero_weights),
}
