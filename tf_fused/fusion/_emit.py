"""Adds the ops that compute a site with `attention`."""

from __future__ import annotations

import functools
import math
from typing import Any

import tensorflow as tf

from tf_fused._backend import stock_attention_wins, uses_native_kernels
from tf_fused._conversion import accumulator_of
from tf_fused._gpu import MAX_GPU_HEAD_SIZE
from tf_fused.fusion._axes import Axis, View
from tf_fused.fusion._masks import Band, Masks, Test, hiding_number
from tf_fused.fusion._ops import PRODUCTS, Unfusable
from tf_fused.fusion._sizes import depends_on_values
from tf_fused.fusion._steps import HIDING, Site, Term
from tf_fused.ops.attention import attention

_MOST_BIASES = 32


class Emitter:
    """The constructor decides, and raises `Unfusable`. Only `emit` changes the graph."""

    def __init__(self, site: Site) -> None:
        self._site, self._atoms = site, site.atoms
        self._dtype = site.query.tensor.dtype
        self._choose_operands()
        self._split_masks()
        self._choose_axes()
        self._check()

    def _atoms_of(self, view: View) -> Axis:
        return self._atoms.leaves(*view.axes)

    def _outer_atoms(self, view: View) -> Axis:
        site = self._site
        inner = self._atoms.leaves(site.keys, site.features, site.value_features)
        return tuple(x for x in self._atoms_of(view) if x not in inner)

    def _choose_operands(self) -> None:
        """As they were before any transpose, and keys and values before they were repeated."""
        site, atoms = self._site, self._atoms
        own = set(self._atoms_of(site.query)) - set(self._atoms_of(site.key))
        rows = (tuple(x for x in atoms.leaves(axis) if x in own) for axis in site.softmax_layout)
        self._queries: Axis = next((axis for axis in reversed(list(rows)) if axis), ())
        self._lengths = {
            atoms.leaves(axis): size
            for view in (site.query, site.key)
            for axis, size in zip(view.axes, atoms.sizes.of(view.tensor), strict=True)
            if axis and atoms.leaves(axis) in (self._queries, atoms.leaves(site.keys))
        }
        self._query = atoms.source(site.query, repeats=False)
        for repeats in (True, False):
            self._key, self._value = (atoms.source(x, repeats) for x in (site.key, site.value))
            if {*self._outer_atoms(self._key)} == {*self._outer_atoms(self._value)}:
                return
        raise Unfusable("the keys and the values are not shared among the same queries")

    def _split_masks(self) -> None:
        site, atoms = self._site, self._atoms
        masks = Masks(atoms, self._lengths, atoms.leaves(self._queries), atoms.leaves(site.keys))
        tests = [Test(fill.condition, fill.negated) for fill in site.fills]
        parts = [part for test in tests for part in masks.parts(test)]
        self._biases = list(site.biases)
        self._band, self._tests = _band_of(parts), [x for x in parts if isinstance(x, Test)]
        if len(self._biases) == 1 and not (site.fills or site.biases[0].factors):
            # An additive mask that leaves every query a key needs no tensor at all.
            test = masks.of_a_bias(site.biases[0].view, site.biases[0].coefficient)
            parts = list(masks.parts(test)) if test else []
            if all(isinstance(x, Band) for x in parts) and self._is_never_empty(_band_of(parts)):
                self._band, self._biases = _band_of(parts), self._biases * (test is None)

    def _is_never_empty(self, band: Band) -> bool:
        is_square = len(self._lengths) == 2 and len(set(self._lengths.values())) == 1
        return band.most >= 0 and (band.least == -math.inf or (band.least <= 0 and is_square))

    def _choose_axes(self) -> None:
        """What lies between a key's position and its features becomes the heads, with no copy."""
        site, atoms = self._site, self._atoms
        in_order, shared = self._atoms_of(self._key), self._outer_atoms(self._key)
        start = min(
            (in_order.index(x) for x in atoms.leaves(site.keys) if x in in_order), default=0
        )
        leading: list[Axis] = [(x,) for x in shared if in_order.index(x) < start]
        # A batch of 1 stays: XLA would update a cache a second time, to give it another shape.
        leading = [()] * (len(self._key.axes) - 3 - len(leading)) + leading
        key_heads = tuple(x for x in shared if in_order.index(x) > start)
        taken = atoms.leaves(shared, self._queries, site.value_features)
        heads = key_heads + tuple(x for x in atoms.leaves(*site.result_axes) if x not in taken)
        self._rows = [*leading, self._queries, heads]
        self._key_rows = [*leading, site.keys, key_heads]
        self._logits = [*leading, heads, self._queries, site.keys]

    def _check(self) -> None:
        site = self._site
        if site.value.tensor.dtype not in (tf.float16, tf.bfloat16, tf.float32, tf.float64):
            raise Unfusable(f"the values have type {site.value.tensor.dtype.name}")
        logits_shape = [None if x.powers else x.factor for x in map(self._atoms.size, self._logits)]
        if stock_attention_wins(site.query.tensor.dtype, logits_shape):
            raise Unfusable("on a GPU, float32 logits of under 256 MB are left to cuBLAS")
        if not uses_native_kernels("attention", site.query.tensor, site.value.tensor):
            raise Unfusable("the backend or the device has no kernel for it")
        if depends_on_values(map(self._atoms.size, self._logits)):
            raise Unfusable("one of its sizes depends on values, which XLA cannot pass to the op")
        if len(site.biases) >= _MOST_BIASES or not 1e-30 <= abs(site.cap or 1) <= 1e30:
            raise Unfusable("its biases or its cap are beyond the op's limits")
        if self._band.least > self._band.most:
            raise Unfusable("its mask hides every key")
        if len({fill.zeroed for fill in site.fills}) > 1:
            raise Unfusable("only some of its masks are applied to the weights too")
        if len({(fill.value, fill.position) for fill in site.fills if not fill.zeroed}) > 1:
            raise Unfusable("its masks fill in different numbers")
        added = sum((hiding_number(x.view.tensor) or 0) * abs(x.coefficient) for x in site.biases)
        if any(2 * added > -fill.value for fill in site.fills):
            raise Unfusable("keys hidden by where could tie with keys hidden by addition")

    def emit(self, seed: tf.Tensor | None) -> tf.Tensor:
        site, atoms = self._site, self._atoms
        query = atoms.arrange(self._query, [*self._rows, site.features], whole=True)
        key = atoms.arrange(self._key, [*self._key_rows, site.features], whole=True)
        value = atoms.arrange(self._value, [*self._key_rows, site.value_features], whole=True)
        # As where the logits are computed in float32, and only the weights are rounded.
        self._dtype = dtype = query.dtype if query.dtype == value.dtype else _wider(query, value)
        query, key, value = (tf.cast(x, dtype) for x in (query, key, value))
        for factor in site.query_factors:
            query = self._times(query, factor, [*self._rows, ()])
        scale = site.scale * (site.cap or 1)
        if folded := self._biases_to_fold(query):
            query, key, scale = *self._with_folded(query * scale, key, folded), 1
        self._biases = [term for term in self._biases if all(term is not x for x in folded)]
        biases = list(map(self._bias, self._biases))
        options: dict[str, Any] = {"dropout_rate": site.dropout_rate, "seed": seed}
        is_blind = bool(self._tests) or not self._is_never_empty(self._band)
        averages = is_blind and not site.sink and any(not fill.zeroed for fill in site.fills)
        results = attention(
            query,
            key,
            value,
            biases,
            mask=self._mask(biases),
            scale=scale,
            soft_cap=site.cap and abs(site.cap),
            return_logsumexp=averages or bool(site.sink),
            **_window(self._band),
            **options,
        )
        output, sums = results if isinstance(results, tuple) else (results, None)
        if averages:
            output += self._where_all_is_hidden(query, key, value, biases, sums, options)
        if site.sink:
            sink = atoms.arrange(atoms.source(site.sink), self._rows)
            output *= tf.cast(tf.sigmoid(sums - tf.cast(sink, sums.dtype)), dtype)[..., None]
        for factor in site.output_factors:
            output = self._times(output, factor, [*self._rows, ()])
        if site.output_scale != 1:
            output *= site.output_scale
        axes = [*self._rows, site.value_features]
        output = tf.cast(output, site.result_type)
        atoms.sizes.assume(output, list(map(atoms.size, axes)))
        return atoms.arrange(atoms.view(output, axes), site.result_axes, whole=True)

    def _key_atoms(self, term: Term) -> Axis:
        return tuple(
            x for x in self._atoms.leaves(self._site.keys) if x in self._atoms_of(term.view)
        )

    def _biases_to_fold(self, query: tf.Tensor) -> list[Term]:
        """Those of a key's row or column in an image, which the op could only take for all pairs.

        They must come from a product: an infinity would meet the zeros that pick it.
        """
        site, atoms = self._site, self._atoms
        terms = [
            term
            for term in self._biases
            if 0 < len(self._key_atoms(term)) < len(atoms.leaves(site.keys))
            and term.view.tensor.op.type in PRODUCTS
            and term.view.tensor.dtype == query.dtype
            and not term.factors
        ]
        sizes = [atoms.size(x) for x in (site.features, *map(self._key_atoms, terms))]
        fits = (
            not any(x.powers for x in sizes) and sum(x.factor for x in sizes) <= MAX_GPU_HEAD_SIZE
        )
        return terms if fits and site.cap is None and not site.fills else []

    def _with_folded(
        self, query: tf.Tensor, key: tf.Tensor, terms: list[Term]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """A query holds its biases as more features, and a key picks its own by a one-hot code."""
        atoms, queries, keys = self._atoms, [query], [key]
        for term in terms:
            part = self._key_atoms(term)
            size, code = atoms.size(part), atoms.new_axis(atoms.size(part))
            codes = atoms.view(
                tf.eye(size.factor, dtype=key.dtype) * term.coefficient, [part, code]
            )
            queries.append(atoms.arrange(term.view, [*self._rows, part], whole=True))
            keys.append(atoms.arrange(codes, [*self._key_rows, code], whole=True))
        return tf.concat(queries, -1), tf.concat(keys, -1)

    def _times(self, tensor: tf.Tensor, factor: Term, axes: list[Axis]) -> tf.Tensor:
        other = tf.cast(self._atoms.arrange(factor.view, axes), tensor.dtype)
        return tensor * other if factor.exponent == 1 else tensor / other

    def _bias(self, term: Term) -> tf.Tensor:
        bias = self._atoms.arrange(term.view, self._logits)
        if bias.dtype != self._dtype or term.factors or term.coefficient != 1:
            bias = tf.cast(bias, accumulator_of(self._dtype))
        for factor in term.factors:
            bias = self._times(bias, factor, self._logits)
        return bias if term.coefficient == 1 else bias * term.coefficient

    def _mask(self, biases: list[tf.Tensor]) -> tf.Tensor | None:
        masks = [x.of(self._atoms.arrange(x.view, self._logits)) for x in self._tests]
        hides = [bool(hiding_number(term.view.tensor)) for term in self._biases]
        if any(hides) and not self._site.fills:
            masks.append(_worth_computing(biases, hides))
        return functools.reduce(tf.logical_and, masks) if masks else None

    def _where_all_is_hidden(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        biases: list[tf.Tensor],
        sums: tf.Tensor,
        options: dict[str, Any],
    ) -> tf.Tensor:
        """There every logit is the filled-in number, plus later biases. Other rows are skipped."""
        fill = self._site.fills[0]
        is_blind = tf.linalg.matrix_transpose(tf.equal(sums, -math.inf))[..., None]
        if fill.value == -math.inf:
            blind = tf.equal(sums, -math.inf)[..., None] & (tf.shape(key)[-3] > 0)
            return tf.where(blind, tf.constant(math.nan, value.dtype), tf.zeros([], value.dtype))
        zeros = [tf.zeros_like(tf.stop_gradient(x)[..., :1]) for x in (query, key)]
        terms = [tf.constant(fill.value, sums.dtype), *biases[fill.position :]]
        return attention(*zeros, value, terms, mask=is_blind, **options)


def _wider(query: tf.Tensor, value: tf.Tensor) -> tf.DType:
    return tf.float64 if tf.float64 in (query.dtype, value.dtype) else tf.float32


def _band_of(parts: list[Test | Band]) -> Band:
    return functools.reduce(Band.__and__, (x for x in parts if isinstance(x, Band)), Band())


def _window(band: Band) -> dict[str, Any]:
    if band.most != math.inf:
        window = None if band.least == -math.inf else (int(band.most - band.least), 0)
        return {"causal": True, "query_offset": int(band.most), "window": window}
    return {} if band.least == -math.inf else {"query_offset": int(band.least), "window": (0, None)}


def _worth_computing(biases: list[tf.Tensor], hides: list[bool]) -> tf.Tensor:
    """False where additive masks put a key so far below its row's best that its weight is 0."""
    biases = [tf.cast(tf.stop_gradient(x), tf.float32) for x in biases]
    total = functools.reduce(tf.add, (x for x, h in zip(biases, hides, strict=True) if h))
    gap = tf.constant(-HIDING / 2)
    for bias, is_mask in zip(biases, hides, strict=True):
        gap += 0 if is_mask else tf.reduce_max(bias) - tf.reduce_min(bias)
    return tf.logical_not(total < tf.reduce_max(total, -1, keepdims=True) - gap)
