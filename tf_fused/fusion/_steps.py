"""Reads a chain, one small rule for each step, into the arguments of attention."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import ml_dtypes
import tensorflow as tf

from tf_fused.fusion import _ops, _private
from tf_fused.fusion._axes import Atoms, Axis, View
from tf_fused.fusion._chain import Chain
from tf_fused.fusion._ops import Unfusable, integers_of, uniform_value
from tf_fused.fusion._sizes import ONE, Sizes

# A logit that this is added to, or that is replaced by it, counts as hidden.
HIDING = -1e4


@dataclasses.dataclass(frozen=True)
class Term:
    """`coefficient * view ** exponent`, which is also multiplied by `factors`."""

    view: View
    coefficient: float = 1
    exponent: int = 1
    factors: Sequence[Term] = ()


@dataclasses.dataclass(frozen=True)
class Fill:
    """`where(condition, logits, value)`, or with `negated` the other way round."""

    condition: View
    negated: bool
    value: float
    # How many biases came before it.
    position: int
    # Whether the same weights are set to zero after the softmax.
    zeroed: bool = False


class Site:
    def __init__(self, chain: Chain, sizes: Sizes, is_exposed: Callable[[tf.Tensor], bool]) -> None:
        self.atoms = Atoms(sizes, is_exposed)
        self.scale = 1.0
        self.query_factors: list[Term] = []
        # The logits are `cap * tanh(scale * query @ key^T)` if there is one.
        self.cap: float | None = None
        self.biases: list[Term] = []
        self.fills: list[Fill] = []
        self.sink: View | None = None
        self.dropout_rate = 0.0
        self.noise: tf.Operation | None = None
        self.output_scale = 1.0
        self.output_factors: list[Term] = []
        # Beside the chain's own ops, these may read it.
        self.side_ops: list[tf.Operation] = []
        self.keys: Axis = ()
        self.softmax_layout: list[Axis] = []
        self._sink_is_attached = self._is_shifted = False
        self._shifted_axis: Axis = ()

        self._read_first_product(chain.first_product)
        for tensor, result in zip(chain.tensors, chain.tensors[1:], strict=False):
            self._tensor = tensor
            self._explained(result.op, self._step)
            if not self._sink_is_attached:
                sizes.assume(result, list(map(self.atoms.size, self._layout)))
        self._tensor = chain.tensors[-1]
        self._explained(chain.second_product, self._read_second_product)

    def _explained(self, op: tf.Operation, read: Callable[[tf.Operation], None]) -> None:
        try:
            _require(sum(x is self._tensor for x in op.inputs) == 1, "it reads its input twice")
            _require(not _private.has_own_gradient(op), "it has a gradient of its own")
            read(op)
        except Unfusable as error:
            raise Unfusable(f"{op.type} ({op.name}): {error}") from None

    def _read_first_product(self, op: tf.Operation) -> None:
        *terms, result = labels = _ops.labels_of(op)
        _require_plain(labels)
        axes: dict[Hashable, Axis] = {}
        self._operands = [self._operand(*pair, axes) for pair in zip(op.inputs, terms, strict=True)]
        self.features = self.atoms.leaves(*(x for label, x in axes.items() if label not in result))
        _require(
            all(set(self.features) <= set(self._atoms_of(x)) for x in self._operands),
            "the first product sums one operand alone",
        )
        self._layout = [axes[label] for label in result]

    def _operand(
        self, tensor: tf.Tensor, labels: Sequence[Hashable], axes: dict[Hashable, Axis]
    ) -> View:
        own = []
        for label, size in zip(labels, self.atoms.sizes.of(tensor), strict=True):
            axes[label], axis = self.atoms.meet(axes.get(label, ()), size)
            own.append(axis)
        return self.atoms.view(tensor, own)

    def _read_second_product(self, op: tf.Operation) -> None:
        _require(not self._sink_is_attached, "the extra logit has a value")
        side = op.inputs[1] is self._tensor
        labels = _ops.labels_of(op)
        _require_plain(labels)
        weights, values, result = labels[side], labels[not side], labels[2]
        axes = dict(zip(weights, self._layout, strict=True))
        summed = [label for label in weights if label not in result and axes[label]]
        _require(
            {*self.atoms.leaves(*map(axes.__getitem__, summed))} == {*self.atoms.leaves(self.keys)},
            "the softmax is over another axis than this product sums",
        )
        _require(set(summed) <= set(values) <= {*weights, *result}, "it sums one operand alone")
        self.value = self._operand(op.inputs[not side], values, axes)
        self.value_features = self.atoms.leaves(*(axes[x] for x in values if x not in weights))
        self.result_type = op.outputs[0].dtype
        self.result_axes = [axes[label] for label in result]

    def _step(self, op: tf.Operation) -> None:
        moved = _ops.source_axes(op)
        if op.type == "Cast":
            _require(op.outputs[0].dtype.is_floating, "its result is not a float")
        elif op.type in _ops.COPIES:
            pass
        elif self._sink_is_attached:
            self._apply(
                op,
                {"Sub": self._shift, "Softmax": self._softmax, "StridedSlice": self._detach_sink},
            )
        elif moved is not None and _ops.only_moves_axes(op, moved):
            _require(not any(x for i, x in enumerate(self._layout) if i not in moved), _DROPS)
            self._layout = [self._layout[i] if i >= 0 else () for i in moved]
        elif op.type == "Reshape":
            sizes = self.atoms.sizes.of(op.outputs[0])
            self._layout = self.atoms.regroup(self.atoms.leaves(*self._layout), sizes)
        elif self.keys:
            rules = dict.fromkeys(("Mul", "RealDiv"), self._scale_weights)
            self._apply(op, rules | dict.fromkeys(_ops.SELECTIONS, self._zero_weights))
        else:
            rules = {"Tanh": self._cap, "ConcatV2": self._attach_sink, "Softmax": self._softmax}
            rules |= dict.fromkeys(("Mul", "RealDiv"), self._scale_logits)
            rules |= dict.fromkeys((*_ops.ADDITIONS, "Sub"), self._add)
            self._apply(op, rules | dict.fromkeys(_ops.SELECTIONS, self._fill))

    @staticmethod
    def _apply(op: tf.Operation, rules: dict[str, Callable[[tf.Operation], None]]) -> None:
        _require(op.type in rules, "this step is not understood")
        rules[op.type](op)

    def _other(self, op: tf.Operation) -> tf.Tensor:
        _require(
            op.type not in ("Sub", "RealDiv") or op.inputs[0] is self._tensor,
            "the operands are the wrong way round",
        )
        return op.inputs[op.inputs[0] is self._tensor]

    def _view(self, tensor: tf.Tensor) -> View:
        return self.atoms.broadcast(self._layout, tensor)

    def _atoms_of(self, view: View) -> Axis:
        return self.atoms.leaves(*view.axes)

    def _factor(self, op: tf.Operation) -> float | Term:
        view, exponent = self._view(self._other(op)), 1 if op.type == "Mul" else -1
        number = uniform_value(view.tensor)
        if number is None or self._is_trained(view.tensor):
            return Term(self.atoms.source(view), exponent=exponent)
        _require(number != 0 and math.isfinite(number), f"its factor is {number}")
        return number**exponent

    def _is_trained(self, constant: tf.Tensor) -> bool:
        """Then it cannot become a number."""
        sources = (x for x in constant.op.inputs if x.dtype.is_floating)
        return self.atoms.is_exposed(constant) or any(map(self._is_trained, sources))

    def _scale_logits(self, op: tf.Operation) -> None:
        factor = self._factor(op)
        if isinstance(factor, Term):
            _require(self.cap is None and not self.fills, "a tensor scales capped or masked logits")
            self.query_factors.append(factor)
            self.biases = [
                dataclasses.replace(x, factors=[*x.factors, factor]) for x in self.biases
            ]
            return
        self.biases = [
            dataclasses.replace(x, coefficient=x.coefficient * factor) for x in self.biases
        ]
        self.fills = [dataclasses.replace(x, value=x.value * factor) for x in self.fills]
        if self.cap is None:
            self.scale *= factor
        else:
            self.cap *= factor

    def _cap(self, op: tf.Operation) -> None:
        is_first = self.cap is None and not (self.biases or self.fills or self._is_shifted)
        _require(is_first, "the cap comes after a bias, a mask or another cap")
        self.cap = 1.0

    def _add(self, op: tf.Operation) -> None:
        if op.type == "Sub" and _maximum_behind(self._other(op), self._tensor):
            return self._shift(op)
        self._add_parts(self._view(self._other(op)), -1 if op.type == "Sub" else 1)

    def _add_parts(self, view: View, sign: int) -> None:
        """A sum that broadcasts stays in its parts, which are smaller."""
        view = self.atoms.source(view)
        op, sizes = view.tensor.op, self.atoms.sizes
        is_sum = op.type in _ops.ADDITIONS and not self.atoms.is_exposed(view.tensor)
        if is_sum and all(x.shape.rank for x in op.inputs):
            own = [[size != ONE for size in sizes.of(x)] for x in (*op.inputs, view.tensor)]
            if min(map(sum, own[:2])) < sum(own[2]):
                for part in op.inputs:
                    self._add_parts(self.atoms.broadcast(list(view.axes), part), sign)
                return
        self.biases.append(Term(view, sign))

    def _shift(self, op: tf.Operation) -> None:
        """Subtracting each row's maximum changes nothing."""
        side_ops = _maximum_behind(self._other(op), self._tensor)
        _require(side_ops, "this step is not understood beside an extra logit")
        axes = integers_of(side_ops[-1].inputs[1]) or []
        is_per_row = side_ops[-1].get_attr("keep_dims") and {-1, len(self._layout) - 1} & {*axes}
        _require(is_per_row and not self.keys, "the maximum is not that of each row")
        self.side_ops += side_ops
        self._is_shifted, self._shifted_axis = True, self._layout[-1]

    def _condition(self, op: tf.Operation) -> tuple[View, bool, float]:
        """The mask, whether it is False where the chain is kept, and the number elsewhere."""
        condition, first, second = op.inputs
        negated = second is self._tensor
        other = first if negated else second
        value = uniform_value(other)
        _require(value is not None, "what it fills in is not one constant")
        _require(
            op.type == "SelectV2" or condition.shape.rank in (0, len(self._layout)),
            "its condition picks whole rows",
        )
        self._view(other)
        return self._view(condition), negated, value or 0.0

    def _fill(self, op: tf.Operation) -> None:
        _require(not self._is_shifted, "a mask comes after the maximum is subtracted")
        self.fills.append(Fill(*self._condition(op), len(self.biases)))

    def _attach_sink(self, op: tf.Operation) -> None:
        *parts, axis = op.inputs
        _require(
            len(parts) == 2
            and parts[0] is self._tensor
            and parts[1].shape[-1] == 1
            and integers_of(axis) in ([-1], [len(self._layout) - 1])
            and not self._is_shifted,
            "it does not append one logit to each row",
        )
        self.sink = self._view(parts[1])
        self._sink_is_attached = True

    def _detach_sink(self, op: tf.Operation) -> None:
        *rows, last = (cut for _, cut in _ops.slices_of(op) or [(0, 0)])
        keys = self.atoms.size(self.keys)
        ends = [-1] if keys.powers else [-1, keys.factor]
        _require(
            self.keys
            and rows == [slice(None, None, 1)] * (len(self._layout) - 1)
            and last in [slice(None, end, 1) for end in ends],
            "it does not cut off the extra logit",
        )
        self._sink_is_attached = False

    def _softmax(self, op: tf.Operation) -> None:
        _require(not self.keys, "it is a second softmax")
        self.keys = self.atoms.leaves(self._layout[-1])
        self.softmax_layout = list(self._layout)
        owners = [bool({*self.keys} & {*self._atoms_of(x)}) for x in self._operands]
        _require(sum(owners) == 1, "the softmax is over another axis than the keys")
        self.query, self.key = self._operands if owners[1] else self._operands[::-1]
        _require({*self.keys} <= {*self._atoms_of(self.key)}, "a bias adds to the keys")
        _require(
            not self._is_shifted or self.atoms.leaves(self._shifted_axis) == self.keys,
            "the maximum was taken over another axis",
        )
        for fill in self.fills:
            _require(fill.value <= 0.99 * HIDING, f"{fill.value} is not low enough to hide a key")
        for factor in self.query_factors:
            self._require_one_for_each_row(factor.view)

    def _require_one_for_each_row(self, view: View) -> None:
        varies = {*self.atoms.leaves(self.keys)} & {*self._atoms_of(view)}
        _require(not varies, "a factor differs from key to key")

    def _scale_weights(self, op: tf.Operation) -> None:
        factor = self._factor(op)
        if isinstance(factor, Term):
            self._require_one_for_each_row(factor.view)
            self.output_factors.append(factor)
        else:
            self.output_scale *= factor

    def _zero_weights(self, op: tf.Operation) -> None:
        condition, negated, value = self._condition(op)
        _require(value == 0, "it sets weights to another number than 0")
        for i, fill in enumerate(self.fills):
            if fill.negated == negated and self._is_same(fill.condition, condition):
                self.fills[i] = dataclasses.replace(fill, zeroed=True)
                return
        self._drop(condition.tensor.op, negated)

    def _is_same(self, first: View, second: View) -> bool:
        first, second = map(self.atoms.source, (first, second))
        axes = [list(map(self.atoms.leaves, x.axes)) for x in (first, second)]
        return first.tensor is second.tensor and axes[0] == axes[1]

    def _drop(self, test: tf.Operation, negated: bool) -> None:
        """`where(uniform >= rate, weights, 0)`, as TensorFlow's and Keras's dropouts end."""
        is_test = test.type == "GreaterEqual" and not negated and not self.noise
        _require(is_test, "it zeroes other weights than a mask hid or dropout drops")
        noise, rate = test.inputs[0], uniform_value(test.inputs[1])
        readers = [noise, test.outputs[0]]
        while noise.op.type in ("Mul", *_ops.ADDITIONS):
            # A stateless draw is scaled to its range, which here is [0, 1).
            if uniform_value(noise.op.inputs[1]) != (noise.op.type == "Mul"):
                break
            readers.append(noise := noise.op.inputs[0])
        _require(
            noise.op.type in ("RandomUniform", "StatelessRandomUniformV2") and 0 <= (rate or 0) < 1,
            "it zeroes other weights than a mask hid or dropout drops",
        )
        _require(rate is not None, "the rate of dropout is not a constant")
        _require(
            self.atoms.sizes.of(noise) == self.atoms.sizes.of(self._tensor)
            and all(len(x.consumers()) == 1 for x in readers),
            "dropout's draws are shared",
        )
        self.noise, self.dropout_rate = noise.op, rate or 0.0
        # The op rescales by itself. The chain's own factor was rounded to its type.
        self.output_scale *= 1 - self.dropout_rate
        rounding = float(ml_dtypes.finfo(noise.dtype.as_numpy_dtype).eps) / (1 - self.dropout_rate)
        if abs(self.output_scale - 1) <= 2 * rounding:
            self.output_scale = 1.0


_DROPS = "it drops an axis whose size is not known to be 1"


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unfusable(otherwise)


def _require_plain(labels: list[list[Hashable]]) -> None:
    _require(all(len(set(x)) == len(x) for x in labels), "a product takes a diagonal")


def _maximum_behind(tensor: tf.Tensor, source: tf.Tensor) -> list[tf.Operation]:
    """The ops back to `Max(source)`, if `tensor` is that and nothing else reads it."""
    ops = [tensor.op]
    while ops[-1].type in (*_ops.COPIES, "StopGradient", "Cast"):
        ops.append(ops[-1].inputs[0].op)
    is_maximum = ops[-1].type == "Max" and ops[-1].inputs[0] is source
    return ops if is_maximum and all(len(op.outputs[0].consumers()) == 1 for op in ops) else []
