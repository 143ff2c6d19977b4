"""The loss and the gradients of `linear_cross_entropy`, in a loop over chunks of tokens.

It is all stock ops, and XLA compiles it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tf_fused.base._call_stack import VectorizedBody, scopes
from tf_fused.base._private import is_tracing_for_xla
from tf_fused.base._shapes import sizes_of, widened
from tf_fused.reference._head_formulas import Options
from tf_fused.reference._products import matmul

# A chunk holds two tensors of its logits' size at a time, nearly three in a half type, and up to
# five with a soft cap. These counts keep that below the memory of 512 tokens' logits.
_CHUNK_TOKENS = 224
_HALF_CHUNK_TOKENS = 176
_CAPPED_CHUNK_TOKENS = 96
# A chunk's term of the kernel's gradient is as large as the kernel. To save memory, from this many
# channels on it is computed in parts, each with some of the channels. XLA does better with one.
_MANY_CHANNELS = 256
_KERNEL_PARTS = 4

# The results of a sweep, by name. "losses", "predictions" and "hidden" have a row for each token.
# "hidden", "kernel" and "bias" are gradients, in the accumulation type. Inside the loop, "kernel"
# is a list of its parts.
Results = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Head:
    """The inputs of one call, with the tokens along one axis.

    Every label is in `[0, V)`. `factors` multiply the tokens' losses. A token is active if its
    factor is not 0, and only active tokens get a loss and a gradient.
    """

    options: Options
    labels: tf.Tensor
    factors: tf.Tensor
    hidden: tf.Tensor
    kernel: tf.Tensor
    bias: list[tf.Tensor]

    def sweep(self, wanted: Collection[str]) -> Results:
        """Goes over the tokens once, and returns the `Results` that are named in `wanted`.

        The losses are unweighted, and the gradients are those of `sum(factors * losses)`.
        """
        results = self._add_all({name: self._zeros(name) for name in wanted})
        if "kernel" in results:
            results["kernel"] = tf.concat(results["kernel"], int(self.options.transpose_kernel))
        return results

    def _add_all(self, results: Results) -> Results:
        [tokens], words = sizes_of(self.labels, tf.int32), self._words()
        if not results or any(isinstance(n, int) and n == 0 for n in (tokens, words)):
            return results
        is_active = tf.not_equal(self.factors, 0)
        if any(isinstance(scope, VectorizedBody) for scope in scopes()):
            return self._without_a_loop(is_active, results)
        order, active = _active_first(is_active), tf.reduce_sum(tf.cast(is_active, tf.int32))
        # An empty vocabulary has no largest logit, so then no chunk runs.
        end = tokens * tf.minimum(words, 1)
        results = self._add_chunks(order, tf.constant(0), tf.minimum(active, end), results)
        if "predictions" in results:
            results |= self._add_chunks(order, active, end, {"predictions": results["predictions"]})
        return results

    def _without_a_loop(self, is_active: tf.Tensor, zeros: Results) -> Results:
        """Takes all tokens at once, since a loop in `tf.vectorized_map` has no gradient in XLA."""
        masked = dataclasses.replace(self, hidden=_where_rows(is_active, self.hidden))
        results = masked._at_once(zeros.keys() - {"predictions"}, zeros, scatters=False)
        for name in results.keys() & {"losses", "hidden"}:
            results[name] = _where_rows(is_active, results[name])
        return results | self._at_once(zeros.keys() & {"predictions"}, zeros)

    def _words(self) -> int | tf.Tensor:
        return sizes_of(self.kernel, tf.int32)[0 if self.options.transpose_kernel else 1]

    def _chunk_tokens(self) -> int:
        if self.options.soft_cap:
            return _CAPPED_CHUNK_TOKENS
        return _HALF_CHUNK_TOKENS if self.hidden.dtype.size == 2 else _CHUNK_TOKENS

    def _parts(self) -> list[slice]:
        """Returns the channels of each part of the kernel's gradient."""
        channels = sizes_of(self.hidden, tf.int32)[1]
        are_few = isinstance(channels, int) and channels < _MANY_CHANNELS
        count = 1 if are_few or is_tracing_for_xla() else _KERNEL_PARTS
        edges = [channels * i // count for i in range(count + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def _zeros(self, name: str) -> Any:
        if name == "predictions":
            return tf.zeros_like(self.labels, tf.int64)
        if name == "kernel":
            order = -1 if self.options.transpose_kernel else 1
            shapes = ([part.stop - part.start, self._words()][::order] for part in self._parts())
            return [tf.zeros(shape, self.factors.dtype) for shape in shapes]
        like = {"losses": [self.factors], "hidden": [self.hidden]}
        return tf.zeros(sizes_of(like.get(name, self.bias)[0], tf.int32), self.factors.dtype)

    def _add_chunks(
        self, order: tf.Tensor, begin: tf.Tensor, end: tf.Tensor, results: Results
    ) -> Results:
        """Adds the share of the tokens `order[begin:end]` to each of the results."""
        [tokens] = sizes_of(self.labels, tf.int32)
        limit = self._chunk_tokens()
        size = min(tokens, limit) if isinstance(tokens, int) else tf.minimum(tokens, limit)

        def add_chunk(start: tf.Tensor, results: Results) -> tuple[tf.Tensor, Results]:
            # XLA needs chunks of one size, so the last is filled up with rows that add zeros.
            places = tf.range(size) + start
            is_real = tf.less(places, end)
            rows = tf.cast(tf.gather(order, tf.minimum(places, end - 1)), tf.int64)
            chunk = dataclasses.replace(
                self,
                labels=tf.gather(self.labels, rows),
                factors=_where_rows(is_real, tf.gather(self.factors, rows)),
                hidden=_where_rows(is_real, tf.gather(self.hidden, rows)),
            )
            shapes = tf.nest.map_structure(lambda x: x.shape, results)
            sums = chunk._at_once(results.keys(), results)
            for name in sorted(sums.keys() - {"kernel", "bias"}):
                sums[name] = _add_rows(results[name], rows, _where_rows(is_real, sums[name]))
            tf.nest.map_structure(lambda x, shape: x.set_shape(shape), sums, shapes)
            return start + size, sums

        if tf.executing_eagerly():
            # `tf.while_loop` would hold on to the sums that a chunk has replaced.
            while begin < end:
                begin, results = add_chunk(begin, results)
            return results
        return tf.while_loop(
            lambda start, _: tf.less(start, end),
            add_chunk,
            (begin, results),
            parallel_iterations=1,
            maximum_iterations=(tokens + limit - 1) // limit,
        )[1]

    def _at_once(self, wanted: Collection[str], sums: Results, scatters: bool = True) -> Results:
        """Returns the `wanted` results for all of this head's tokens, as a single chunk.

        The gradients of the kernel and the bias are added to those in `sums`. Every tensor of the
        logits' size is named `z`, so that each assignment frees the one before.
        """
        options, transposed = self.options, self.options.transpose_kernel
        z = options.logits(matmul(self.hidden, self.kernel, transposed), self.bias)
        results = {"predictions": tf.argmax(z, 1)} if "predictions" in wanted else {}
        if results.keys() == set(wanted):
            return results
        has_gradients = not {"hidden", "kernel", "bias"}.isdisjoint(wanted)
        slopes = [_slope_of_cap(z, options.soft_cap)] if options.soft_cap and has_gradients else []
        # The other readers of `z` run first, so that the subtraction can overwrite it.
        with tf.control_dependencies([*results.values(), *slopes]):
            z -= tf.reduce_max(z, 1, keepdims=True)
        rows = tf.cast(tf.range(tf.size(self.labels)), self.labels.dtype)
        at_labels = tf.stack([rows, self.labels], 1)
        gaps = []
        if "losses" in wanted:
            of_label = -tf.gather_nd(z, at_labels)
            gaps = [of_label, -tf.reduce_mean(z, 1) if options.label_smoothing else of_label]
        with tf.control_dependencies(gaps):
            z = tf.exp(z)
        totals = tf.reduce_sum(z, 1)
        if gaps:
            results["losses"] = tf.math.log(totals) + options.losses(*gaps)
        if not has_gradients:
            return results

        z *= (self.factors / totals)[:, None]
        if smoothing := options.label_smoothing:
            z -= (self.factors * smoothing / tf.cast(self._words(), z.dtype))[:, None]
        targets = self.factors * (1 - smoothing)
        if scatters:
            z = tf.tensor_scatter_nd_sub(z, at_labels, targets)
        else:
            # `tf.vectorized_map` would turn a scatter into a loop.
            z -= tf.one_hot(self.labels, self._words(), dtype=z.dtype) * targets[:, None]
        if slopes:
            z *= slopes.pop()
        if "bias" in wanted:
            results["bias"] = sums["bias"] + tf.reduce_sum(z, 0)
        # The products have the inputs' type, as in a stock program. Chunks add up in float32 or
        # wider.
        z = tf.cast(z, self.hidden.dtype)
        if "hidden" in wanted:
            results["hidden"] = widened(tf.matmul(z, self.kernel, transpose_b=not transposed))
        if "kernel" in wanted:
            # The parts are replaced in place, one after another, so that each old sum is freed at
            # once.
            parts = results["kernel"] = sums["kernel"]
            for i, channels in enumerate(self._parts()):
                with tf.control_dependencies(parts[:i]):
                    x = self.hidden[:, channels]
                operands = (z, x) if transposed else (x, z)
                parts[i] += widened(tf.matmul(*operands, transpose_a=True))
        return results


def _active_first(is_active: tf.Tensor) -> tf.Tensor:
    """Returns the tokens' indices, in order, but with the active tokens before the others."""
    ones = tf.cast(is_active, tf.int32)
    numbers, before = tf.range(tf.size(ones)), tf.cumsum(ones, exclusive=True)
    places = tf.where(is_active, before, tf.reduce_sum(ones) + numbers - before)
    return tf.math.unsorted_segment_sum(numbers, places, tf.size(ones))


def _add_rows(total: tf.Tensor, rows: tf.Tensor, terms: tf.Tensor) -> tf.Tensor:
    if terms.shape.rank == 2 and not terms.shape[1]:
        # There may be no channels, and TensorFlow refuses to scatter empty rows.
        count = tf.size(rows) * tf.minimum(tf.shape(terms)[1], 1)
        rows, terms = rows[:count], terms[:count]
    return tf.tensor_scatter_nd_add(total, rows[:, None], terms)


def _where_rows(keeps: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(keeps if x.shape.rank == 1 else keeps[:, None], x, tf.zeros([], x.dtype))


def _slope_of_cap(logits: tf.Tensor, cap: float) -> tf.Tensor:
    """Returns the soft cap's derivative, `1 - tanh^2`, from capped logits. It is 0 at -inf."""
    return tf.nn.relu(1 - tf.square(logits / cap))
