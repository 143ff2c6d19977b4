"""Reads the *dense* tensors: those that hold every expert's results for every token.

Each rule shows that its op computes the entries of a token and an expert from that token's and
that expert's entries alone. Such an op commutes with picking the chosen experts.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_fused.base._conversion import FLOAT_TYPES
from tf_fused.base._shapes import widened
from tf_fused.fusion.analysis.arranging import arrange
from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.operations import (
    ADDITIONS,
    PRODUCTS,
    SHAPE_READERS,
    Unfusable,
    require,
)
from tf_fused.fusion.analysis.size import Size
from tf_fused.fusion.analysis.uses import has_stock_gradient, is_followed_by_tapes
from tf_fused.fusion.patterns.experts import repeating
from tf_fused.fusion.patterns.experts.finding import is_made_of_weights, product_behind
from tf_fused.fusion.patterns.experts.values import Operand, Product, Step, Value
from tf_fused.fusion.patterns.experts.views import among, elementwise_inputs, summed_inputs, without
from tf_fused.fusion.tracing import private
from tf_fused.fusion.tracing.junctions import is_junction

# The most ops between a site's first product and its end.
_LONGEST = 64
_MIXES = "it mixes tokens or experts"
_REDUCTIONS = {"Mean": tf.reduce_mean, "Sum": tf.reduce_sum}


class _Refused(Exception):
    """Raised with the finished reason why a dense op cannot be fused.

    It is no `Unfusable`, so the rules of the later ops let it pass and do not add their names.
    """


class Reader:
    """Reads one site backward from its sum, into the `Value`s that the fused program computes.

    Atoms other than `tokens` and `experts` are channels. Each rule returns None for a tensor that
    is not dense.
    """

    def __init__(self, atoms: Atoms, tokens: Axis, experts: Axis) -> None:
        self._atoms, self.tokens, self._experts = atoms, tokens, experts
        self._read: dict[int, tuple[View, Value | None]] = {}
        self._cuts: dict[tf.Operation, Step] = {}
        self._depth = 0
        # The dense tensors, each after those that it is made of.
        self.dense: list[tf.Tensor] = []
        self.products: list[Product] = []
        # The stock tensors that the fused program reads.
        self.inputs: list[View] = []

    def terms_of(self, result: View, operands: Sequence[View], summed: Axis) -> Value | None:
        """The terms that the site's last op sums over the experts, or None if not dense."""
        op, channels = result.tensor.op, without(self._atoms, [summed], self._experts)
        try:
            if op.type == "Sum":
                require(not channels, "it sums over more than the experts")
                terms = self._value(operands[0])
            elif channels:
                terms = self._contraction(result, operands, channels)
                # The op rounds each expert's term, which may overflow where their sum does not.
                require(result.tensor.dtype != tf.float16, "it sums float16 experts in float32")
            else:
                terms = self._step(lambda a, b: widened(a) * widened(b), result, operands)
            require(terms is None or has_stock_gradient(op), "it has a gradient of its own")
        except Unfusable as error:
            raise Unfusable(_about(op, error)) from None
        except _Refused as error:
            raise Unfusable(str(error)) from None
        return terms

    def _value(self, view: View) -> Value | None:
        """The `Value` of a dense tensor. None for any other, which the stock ops go on making."""
        if not among(self._atoms, view, self._experts):
            return None
        if id(view.tensor) not in self._read:
            self._read[id(view.tensor)] = view, self._new_value(view)
        first, value = self._read[id(view.tensor)]
        if value and self._layout(view) != self._layout(first):
            raise _Refused(f"{view.tensor.op.name} is read in two orders, so {_MIXES}")
        return value

    def _new_value(self, view: View) -> Value | None:
        op, value = view.tensor.op, None
        self._depth += 1
        try:
            require(self._depth <= _LONGEST, f"it lies over {_LONGEST} ops before the sum")
            value = self._rule_for(view)(view)
            if value:
                self._require_static(self._channels(view))
                require(_has_known_gradient(view.tensor), "it has a gradient of its own")
                self.dense += op.outputs
            return value
        except Unfusable as error:
            # A tensor that no rule can read, such as a variable, is simply an operand. But if it
            # comes from the experts' products, the site is refused.
            if value or self._may_be_dense(view):
                raise _Refused(_about(op, error)) from None
            return None
        finally:
            self._depth -= 1

    def _may_be_dense(self, view: View) -> bool:
        """Whether a tensor that no rule can read seems to come from the experts' products."""
        count = self._atoms.size(self._experts).factor
        follows_experts = self._channels(view) and product_behind([view.tensor], count)
        return bool(follows_experts) and not is_made_of_weights(view.tensor)

    def _rule_for(self, view: View) -> Callable[[View], Value | None]:
        op = view.tensor.op
        if op.type in repeating.ELEMENTWISE:
            return self._elementwise
        if op.type in PRODUCTS:
            return self._product
        if op.type == "IdentityN":
            return self._activation
        if op.type in _REDUCTIONS:
            return self._reduction
        is_cut = op.type in repeating.CUTS and not self._atoms.step_back(view)
        return self._cut if is_cut else self._move

    def _move(self, view: View) -> Value | None:
        """Skips a transpose or a reshape, which must keep the order of the channels."""
        if not (earlier := self._atoms.step_back(view)):
            require(
                view.tensor.op.type != "Reshape", "its sizes cannot be matched with its input's"
            )
            raise Unfusable("this step is not understood, and may mix tokens or experts")
        value = self._value(earlier)
        if value and self._channels(earlier) != self._channels(view):
            raise _Refused(_about(view.tensor.op, "it repeats or reorders the channels"))
        return value

    def _elementwise(self, view: View) -> Value | None:
        op = view.tensor.op
        step = self._step(repeating.elementwise(op), view, elementwise_inputs(self._atoms, view))
        return self._with_biases(step, op) if step and op.type in (*ADDITIONS, "BiasAdd") else step

    def _with_biases(self, step: Step, op: tf.Operation) -> Value:
        """Moves an added bias into the op's call, if nothing else reads the product before it."""
        for tensor, product, other in zip(op.inputs, step.inputs, step.inputs[::-1], strict=True):
            if not (isinstance(product, Product) and isinstance(other, Operand)):
                continue
            readers = [x for x in tensor.consumers() if x.type not in SHAPE_READERS]
            is_bias = {*self._atoms.of(other.view)} == {
                *self._atoms.leaves(self._experts, product.outputs)
            }
            is_new = tensor.op.type in PRODUCTS and len(readers) == 1
            if is_bias and is_new and self._is_same(other.channels, product.outputs):
                return dataclasses.replace(product, biases=other.view)
        return step

    def _activation(self, view: View) -> Value | None:
        """Reads an activation with a custom gradient, such as SiLU, as a new call of it.

        Its ops cannot be copied, because its gradient function holds the dense tensors.
        """
        op = view.tensor.op
        if not (activation := private.activation_of(op)) or view.tensor.value_index:
            raise Unfusable("it has a gradient of its own")
        arguments = [self._atoms.input_of(view, i) for i in range(1, len(op.inputs))]
        require(all(x.tensor.shape.rank == 0 for x in arguments[1:]), "its beta is no scalar")
        if step := self._step(activation, view, arguments):
            self.dense += _made_between(op.inputs[1:], op.inputs[0])
        return step

    def _cut(self, view: View) -> Value | None:
        """Reads a split or a slice of the channels, which mixes no tokens or experts."""
        op, source = view.tensor.op, repeating.source_of_cut(view.tensor.op)
        axis, function = repeating.cut(op, self._atoms.sizes)
        is_of_channels = self._is_same(view.axes[axis], self._channels(view))
        require(is_of_channels, "it cuts another axis than that of all the channels")
        axes = list(view.axes)
        axes[axis] = self._atoms.new_axis(self._atoms.sizes.of(source)[axis])
        if not (value := self._value(self._atoms.view(source, axes))):
            return None
        parts = self._cuts.setdefault(op, Step(function, [value]))
        return Step(operator.itemgetter(view.tensor.value_index), [parts])

    def _reduction(self, view: View) -> Value | None:
        """Reads a sum or mean of all channels, as in a norm, which mixes no tokens or experts."""
        require(not self._channels(view), "it reduces other axes than those of all the channels")
        (source,), _ = summed_inputs(self._atoms, view)
        value, reduce = self._value(source), _REDUCTIONS[view.tensor.op.type]
        return value and Step(lambda x: reduce(x, -1, keepdims=True), [value])

    def _product(self, view: View) -> Value | None:
        require(len(view.tensor.op.inputs) == 2, "it has one operand")
        operands, summed = summed_inputs(self._atoms, view)
        if summed:
            return self._contraction(view, operands, summed)
        return self._step(tf.multiply, view, operands)

    def _contraction(self, view: View, operands: Sequence[View], summed: Axis) -> Value | None:
        """Reads a matrix product: einsum("tec,ecm->tem", x, w)[t, e] = x[t, e] @ w[e]."""
        atoms, outputs = self._atoms, self._channels(view)
        values = list(map(self._value, operands))
        # A router is a product too, but has no channels.
        if not (any(values) or outputs):
            return None
        dtypes = {x.tensor.dtype for x in (view, *operands)}
        require(len(dtypes) == 1 and dtypes <= {*FLOAT_TYPES}, "its types are not one float type")
        for i in (0, 1):
            if values[1 - i]:
                continue
            x, kernels = operands[i], atoms.source(operands[1 - i])
            channels, own = self._channels(x), atoms.of(kernels)
            is_matrix = {*without(atoms, [own], self._experts)} == {*atoms.leaves(summed, outputs)}
            if is_matrix and {*channels} == {*atoms.leaves(summed)}:
                return self._by_kernels(values[i], x, kernels, outputs)
        if any(values):
            raise _Refused(_about(view.tensor.op, f"{_MIXES}, or multiplies by no kernels"))
        raise Unfusable(_MIXES)

    def _by_kernels(
        self, x: Value | None, rows: View, kernels: View, outputs: Axis
    ) -> Value | None:
        """The product of `rows` and `kernels`: by the op, or stock if all experts share a matrix.

        `x` is the value of `rows`, or None if they are not dense.
        """
        atoms, channels = self._atoms, self._channels(rows)
        has_experts = among(atoms, kernels, self._experts)
        has_tokens = among(atoms, rows, self.tokens) or not self.tokens
        if not (x or (has_experts and has_tokens)):
            return None
        self._require_static(channels)
        self.inputs.append(kernels)
        if x and not has_experts:
            return Step(lambda x: x @ arrange(atoms, kernels, [channels, outputs], whole=True), [x])
        order = atoms.of(kernels)
        is_plain = order == atoms.leaves(self._experts, channels, outputs)
        is_transposed = not is_plain and order == atoms.leaves(self._experts, outputs, channels)
        x = x or self._operand(rows, channels)
        product = Product(
            x, kernels, channels, outputs, is_transposed, not (is_plain or is_transposed)
        )
        self.products.append(product)
        return product

    def _step(
        self, function: Callable[..., tf.Tensor], view: View, operands: Sequence[View]
    ) -> Step | None:
        """Applies `function` to `operands`, which broadcast to `view`. None if none is dense."""
        values, channels = list(map(self._value, operands)), self._channels(view)
        if not any(values):
            return None
        inputs = []
        for value, operand in zip(values, operands, strict=True):
            if value and self._channels(operand) not in ((), self._atoms.leaves(channels)):
                raise _Refused(_about(view.tensor.op, "it repeats or reorders the channels"))
            inputs.append(value or self._operand(operand, channels))
        return Step(function, inputs)

    def _operand(self, view: View, channels: Axis) -> Operand:
        # Tokens that were repeated for each expert are read unrepeated.
        if among(self._atoms, view, self._experts):
            source = self._atoms.source(view)
            view = source if {*self._channels(source)} == {*self._channels(view)} else view
        self.inputs.append(view)
        return Operand(view, channels if self._channels(view) else ())

    def _channels(self, view: View) -> Axis:
        return without(self._atoms, view.axes, self.tokens, self._experts)

    def _is_same(self, a: Axis, b: Axis) -> bool:
        return self._atoms.leaves(a) == self._atoms.leaves(b)

    def _require_static(self, channels: Axis) -> None:
        require(not self._atoms.size(channels).powers, "the number of its channels is unknown")

    def _layout(self, view: View) -> list[list[int | Size]]:
        """Describes a view's axes, so that two views of one tensor can be compared.

        Each reader of a tensor makes its own atoms for the channels, so these are given by size.
        """
        atoms, channels = self._atoms, self._channels(view)
        return [
            [atoms.size([x]) if x in channels else x for x in atoms.leaves(y)] for y in view.axes
        ]


def has_plain_gradient(tensor: tf.Tensor) -> bool:
    """Whether `tensor` takes no gradient, or the one that follows from its op's formula."""
    op = tensor.op
    # `tf.stop_gradient` hides its op from the tapes, which is just what its formula says.
    stops = op.type == "StopGradient" and not private.has_own_gradient(op)
    return not tensor.dtype.is_floating or stops or is_junction(op) or has_stock_gradient(op)


def _has_known_gradient(tensor: tf.Tensor) -> bool:
    if private.activation_of(tensor.op):
        return is_followed_by_tapes(tensor.op)
    return has_plain_gradient(tensor)


def _made_between(arguments: Sequence[tf.Tensor], result: tf.Tensor) -> list[tf.Tensor]:
    """The tensors on the way from `arguments` to `result`, and `result` itself."""
    found = [result]
    for tensor in found:
        found += (x for x in tensor.op.inputs if not any(x is y for y in (*arguments, *found)))
    return found[::-1]


def _about(op: tf.Operation, reason: object) -> str:
    return f"{op.name} ({op.type}): {reason}"
