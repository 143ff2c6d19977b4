"""Adds the ops that compute a planned site."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base import _attention_arguments
from tf_fused.base._conversion import accumulator_of
from tf_fused.fusion.analysis.arranging import arrange
from tf_fused.fusion.analysis.axes import Axis, View
from tf_fused.fusion.patterns.attention.bands import Band
from tf_fused.fusion.patterns.attention.bounds import balancing_factor, hiding_of
from tf_fused.fusion.patterns.attention.masks import Test
from tf_fused.fusion.patterns.attention.planning import AttentionPlan
from tf_fused.fusion.patterns.attention.terms import Choice, Factor, Scaled, Sum, Term
from tf_fused.ops.attention import attention_on_the_kernel


def emit(plan: AttentionPlan, seed: tf.Tensor | None) -> tf.Tensor:
    """Adds the op with the stock ops around it, and returns the site's result."""
    reading, layout, visibility = plan.reading, plan.layout, plan.visibility
    query = _operand(plan, plan.query, [*layout.rows, reading.features])
    key = _operand(plan, plan.key, [*layout.key_rows, reading.features])
    value = _operand(plan, plan.value, [*layout.key_rows, reading.value_features])
    value = _zeroed(plan, value, plan.kept_values, layout.key_rows)
    query, key = _with_factors(plan, query, key)
    scale, cap = reading.scale * (reading.cap or 1), reading.cap and abs(reading.cap)
    if plan.folded:
        query, key, scale = *_with_folded(plan, query * scale, key), 1

    # A term that both visible and hidden keys have is computed once.
    computed = {x: _term(plan, x) for x in dict.fromkeys((*visibility.biases, *visibility.hidden))}
    biases, hidden = (
        [computed[x] for x in terms] for terms in (visibility.biases, visibility.hidden)
    )
    masks = [_mask(plan, test) for test in visibility.tests]
    needs_sums = visibility.may_give_nan or reading.sink is not None
    arguments = _attention_arguments.attention(
        query,
        key,
        value,
        biases,
        hiding=hiding_of(visibility, query, key, scale, cap, biases, hidden),
        mask=functools.reduce(tf.logical_and, masks) if masks else None,
        scale=scale,
        soft_cap=cap,
        dropout_rate=reading.dropout_rate,
        seed=seed,
        return_logsumexp=needs_sums,
        **_window(visibility.band),
    )
    results = attention_on_the_kernel(arguments)
    output, sums = results if needs_sums else (results, None)
    if visibility.may_give_nan:
        # The stock softmax gives NaN for a row whose logits are all -inf, where the op gives 0.
        is_blind = tf.equal(sums, -math.inf) & (tf.shape(key)[-3] > 0)
        output += tf.expand_dims(
            tf.where(is_blind, tf.constant(math.nan, plan.dtype), tf.zeros([], plan.dtype)), -1
        )
    if reading.sink is not None:
        sink = arrange(reading.atoms, reading.atoms.source(reading.sink), layout.rows)
        # The keys' share is sigmoid(sums - sink), written so because the gradient of `tf.sigmoid`
        # loses digits near 1.
        share = tf.exp(-tf.nn.softplus(tf.cast(sink, accumulator_of(plan.dtype)) - sums))
        output *= tf.expand_dims(tf.cast(share, plan.dtype), -1)
    return _result(plan, output)


def _operand(plan: AttentionPlan, view: View, axes: Sequence[Axis]) -> tf.Tensor:
    return tf.cast(arrange(plan.reading.atoms, view, axes, whole=True), plan.dtype)


def _zeroed(
    plan: AttentionPlan, tensor: tf.Tensor, tests: Sequence[Test], axes: Sequence[Axis]
) -> tf.Tensor:
    """Sets the rows of `tensor` that fail any of `tests` to zero."""
    for test in tests:
        passes = test.of(arrange(plan.reading.atoms, test.view, [*axes, ()]))
        tensor = tf.where(passes, tensor, tf.zeros([], tensor.dtype))
    return tensor


def _result(plan: AttentionPlan, output: tf.Tensor) -> tf.Tensor:
    """Applies the steps after the softmax to the op's output, and gives it the stock layout."""
    reading, atoms = plan.reading, plan.reading.atoms
    output = _zeroed(plan, output, plan.kept_rows, plan.layout.rows)
    for factor in reading.output_factors:
        output = _times(plan, output, factor, [*plan.layout.rows, ()])
    if reading.output_scale != 1:
        output *= reading.output_scale
    output = tf.cast(output, reading.tensor.dtype)
    axes = [*plan.layout.rows, reading.value_features]
    atoms.sizes.assume(output, list(map(atoms.size, axes)))
    return arrange(atoms, atoms.view(output, axes), reading.layout, whole=True)


def _times(
    plan: AttentionPlan, tensor: tf.Tensor, factor: Factor, axes: Sequence[Axis]
) -> tf.Tensor:
    other = tf.cast(arrange(plan.reading.atoms, factor.view, axes), tensor.dtype)
    return tensor / other if factor.divides else tensor * other


def _with_factors(
    plan: AttentionPlan, query: tf.Tensor, key: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Moves the tensors that scale the logits onto the query and the key.

    t * u * (q . k) = (t * q / p) . (u * k * p), where a power of two p keeps both in range.
    """
    if not plan.reading.factors:
        return query, key
    of_query = _product(plan, plan.query_factors, plan.layout.rows)
    of_key = _product(plan, plan.key_factors, plan.layout.key_rows)
    if not plan.balances:
        return query * of_query, key * of_key if plan.key_factors else key
    power = balancing_factor([query, of_query], [key, of_key])
    return query * (of_query / power), key * (of_key * power)


def _product(plan: AttentionPlan, factors: Sequence[Factor], rows: Sequence[Axis]) -> tf.Tensor:
    result = tf.ones([], plan.dtype)
    for factor in factors:
        result = _times(plan, result, factor, [*rows, ()])
    return result


def _with_folded(
    plan: AttentionPlan, query: tf.Tensor, key: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Appends the folded biases to the query as more features, and one-hot codes to the key.

    In the first product, each key's code then picks that key's bias.
    """
    atoms, queries, keys = plan.reading.atoms, [query], [key]
    for view, sign, part in plan.folded:
        size = atoms.size(part)
        code = atoms.new_axis(size)
        codes = atoms.view(tf.eye(size.factor, dtype=key.dtype) * sign, [part, code])
        bias = arrange(atoms, view, [*plan.layout.rows, part], whole=True)
        # A bias that overflowed to -inf would give NaN where a code multiplies it by 0.
        queries.append(tf.maximum(bias, tf.float16.min) if bias.dtype == tf.float16 else bias)
        keys.append(arrange(atoms, codes, [*plan.layout.key_rows, code], whole=True))
    return tf.concat(queries, -1), tf.concat(keys, -1)


def _mask(plan: AttentionPlan, test: Test) -> tf.Tensor:
    return test.of(arrange(plan.reading.atoms, test.view, plan.layout.logits))


def _term(plan: AttentionPlan, term: Term) -> tf.Tensor:
    """Computes a bias for the op: a plain tensor of the op's type as it is, all else widened."""
    if isinstance(term, View) and term.tensor.dtype == plan.dtype:
        return arrange(plan.reading.atoms, term, plan.layout.logits)
    return _wide_term(plan, term)


def _wide_term(plan: AttentionPlan, term: Term) -> tf.Tensor:
    """Computes `term` in the type of the op's sums."""
    dtype = accumulator_of(plan.dtype)
    if isinstance(term, View):
        return tf.cast(arrange(plan.reading.atoms, term, plan.layout.logits), dtype)
    if isinstance(term, Sum):
        return functools.reduce(tf.add, (_wide_term(plan, x) for x in term.parts))
    if isinstance(term, Choice):
        sides = (_wide_term(plan, x) for x in (term.passing, term.failing))
        source = plan.reading.atoms.source(term.test.view, trained=False)
        return tf.where(_mask(plan, Test(source, term.test.negated)), *sides)
    if isinstance(term, Scaled):
        inner = _wide_term(plan, term.term)
        if isinstance(term.factor, Factor):
            return _times(plan, inner, term.factor, plan.layout.logits)
        return inner * term.factor
    return tf.constant(term, dtype)


def _window(band: Band) -> dict[str, Any]:
    """The arguments of the op that hide the keys outside `band`."""
    if band.most != math.inf:
        window = None if band.least == -math.inf else (int(band.most - band.least), 0)
        return {"causal": True, "query_offset": int(band.most), "window": window}
    return {} if band.least == -math.inf else {"query_offset": int(band.least), "window": (0, None)}
