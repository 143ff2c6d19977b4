"""Adds the ops that compute a planned site."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_fused.base import _arguments
from tf_fused.base._shapes import widened
from tf_fused.fusion.analysis.arranging import arrange
from tf_fused.fusion.analysis.axes import Axis, View
from tf_fused.fusion.analysis.size import values
from tf_fused.fusion.patterns.experts.planning import MixturePlan
from tf_fused.fusion.patterns.experts.values import Operand, Product, Step, Value
from tf_fused.fusion.patterns.experts.views import among
from tf_fused.ops.expert_matmul import expert_matmul_on_the_kernel


def emit(plan: MixturePlan, seed: tf.Tensor | None) -> tf.Tensor:
    """Adds the ops that compute the chosen experts' terms, and returns their sum."""
    atoms = plan.atoms
    given = [arrange(atoms, x, [plan.tokens, slots], whole=True) for x, slots in plan.indices]
    index = tf.concat([tf.cast(x, tf.int64) for x in given], axis=1)
    index.set_shape([None, plan.slots])
    if plan.names_each_once:
        terms = _Slots(plan, index).compute(plan.terms)
    else:
        index, counts = _existing_experts(index, plan.count)
        terms = _Slots(plan, index).compute(plan.terms)
        terms = tf.where(counts[..., None], terms, tf.zeros([], terms.dtype))
    total = tf.cast(tf.reduce_sum(terms, axis=1), plan.result.tensor.dtype)
    axes = [plan.tokens, plan.channels]
    atoms.sizes.assume(total, list(map(atoms.size, axes)))
    return arrange(atoms, atoms.view(total, axes), plan.result.axes, whole=True)


def _existing_experts(index: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `index` clipped to the experts that exist, and a mask of the slots that count.

    A slot counts if its expert exists, and no earlier slot of its token names the same one.
    """
    existing = tf.clip_by_value(index, 0, count - 1)
    places = tf.range(index.shape[1])
    is_repeat = tf.equal(index[:, :, None], index[:, None, :]) & (places[:, None] > places)
    return existing, tf.equal(existing, index) & ~tf.reduce_any(is_repeat, axis=2)


class _Slots:
    """Computes each `Value` once, as `[tokens, slots, channels]`, for the experts in `index`."""

    def __init__(self, plan: MixturePlan, index: tf.Tensor) -> None:
        self._plan, self._atoms, self._index = plan, plan.atoms, index
        self._computed: dict[Value, Any] = {}

    def compute(self, value: Value) -> Any:
        if value not in self._computed:
            if isinstance(value, Step):
                self._computed[value] = value.function(*map(self.compute, value.inputs))
            elif isinstance(value, Product):
                self._computed[value] = self._product(value)
            else:
                self._computed[value] = self._operand(value)
        return self._computed[value]

    def _arranged(self, view: View, *axes: Axis) -> tf.Tensor:
        return arrange(self._atoms, view, axes, whole=True)

    def _product(self, product: Product) -> tf.Tensor:
        x, experts = self.compute(product.x), self._plan.experts
        sides = [product.channels, product.outputs][:: -1 if product.is_transposed else 1]
        kernels = self._arranged(product.kernels, experts, *sides)
        biases = product.biases and self._arranged(product.biases, experts, product.outputs)
        arguments = _arguments.expert_matmul(x, kernels, self._index, biases, product.is_transposed)
        return expert_matmul_on_the_kernel(arguments, None)

    def _operand(self, operand: Operand) -> tf.Tensor:
        """Arranges a stock tensor. If it differs by expert, this gathers the chosen entries."""
        plan, view = self._plan, operand.view
        if view.tensor.shape.rank == 0:
            return view.tensor
        tokens = plan.tokens if among(self._atoms, view, plan.tokens) else ()
        if not among(self._atoms, view, plan.experts):
            return self._arranged(view, tokens, (), operand.channels)
        table = self._arranged(view, tokens, plan.experts, operand.channels)
        rows, dtype = self._index, table.dtype
        if tokens:
            starts = tf.range(tf.cast(self._atoms.size(tokens).value(), tf.int64)) * plan.count
            rows += starts[:, None]
        elif dtype.is_floating:
            # The gather's gradient sums over all tokens, for which a half type is too coarse.
            table = widened(table)
        # The reshape also makes the gather's gradient dense, as the stock one is.
        shape = values(map(self._atoms.size, [(*tokens, *plan.experts), operand.channels]))
        return tf.cast(tf.gather(tf.reshape(table, shape), rows), dtype)
