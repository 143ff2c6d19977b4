"""The table of ops that drives the shared checks: the rows of `op_rows`, made into cases.

A case is an op as a function of its float inputs, three times over: through tf_fused, in float64
NumPy, and in plain stock TensorFlow, whose error in a type sets the tolerance for that type.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import op_rows
import oracles
import tensorflow as tf

import tf_fused


@dataclasses.dataclass(frozen=True)
class Case:
    shapes: list
    fused: Callable
    oracle: Callable
    stock: Callable
    # The standard deviation of each input, if not 1.
    scales: tuple = ()
    # The positions of inputs that are float32 whatever the type of the others.
    float32_inputs: tuple = ()


def attention(query, key=None, biases=(), value_size=None, float32_biases=False, **options):
    key = key or query
    value = (*key[:-1], key[-1] if value_size is None else value_size)

    def stock(q, k, v, *biases):
        *leading, queries, heads, size = query
        shape = (*leading, heads, queries, key[-3])
        visible, dropout = oracles.attention_patterns(shape, **options)
        k, v = (tf.gather(x, np.arange(heads) * key[-2] // heads, axis=-2) for x in (k, v))
        logits = tf.einsum("...qhd,...khd->...hqk", q, k)
        logits *= options.get("scale", max(size, 1) ** -0.5)
        for bias in biases:
            logits += tf.cast(bias, q.dtype)
        weights = tf.nn.softmax(tf.where(visible, logits, tf.constant(-3e4, q.dtype)))
        weights *= tf.cast(visible * dropout, q.dtype)
        return tf.einsum("...hqk,...khd->...qhd", weights, v)

    return Case(
        [query, key, value, *biases],
        lambda q, k, v, *biases: tf_fused.attention(q, k, v, biases, **options),
        functools.partial(oracles.attention, **options),
        stock,
        float32_inputs=tuple(range(3, 3 + len(biases))) if float32_biases else (),
    )


def qkv_projection(
    x, heads, form="matrix", biased=(True,) * 3, heads_first=False, with_residual=False
):
    """`heads` is one (H, D) or three. `form` is "matrix", "keras" or "packed"."""
    heads = [heads] * 3 if isinstance(heads[0], int) else heads
    features = {
        "matrix": [(count * size,) for count, size in heads],
        "keras": heads,
        "packed": [(3 * heads[0][0] * heads[0][1],)],
    }[form]
    count = len(features)
    biased = biased[:count]

    def split(parameters):
        given = iter(parameters[count:])
        return list(parameters[:count]), [next(given) if has else None for has in biased]

    def fused(x, *parameters):
        kernels, biases = (part[0] if form == "packed" else part for part in split(parameters))
        num_heads = None if form == "keras" else heads[0][0]
        options = {"heads_first": heads_first, "with_residual": with_residual}
        return tf_fused.qkv_projection(x, kernels, biases, num_heads=num_heads, **options)

    def stock(x, *parameters):
        ys = [
            tf.tensordot(x, kernel, 1) + (0 if bias is None else bias)
            for kernel, bias in zip(*split(parameters), strict=True)
        ]
        ys = tf.split(ys[0], 3, -1) if form == "packed" else ys
        ys = [tf.reshape(y, [*x.shape[:-1], *head]) for y, head in zip(ys, heads, strict=True)]
        ys = [tf.einsum("...lhd->...hld", y) if heads_first else y for y in ys]
        return ys + [tf.identity(x)] * with_residual

    biases = [shape for shape, has in zip(features, biased, strict=True) if has]
    return Case(
        [x, *((x[-1], *shape) for shape in features), *biases],
        fused,
        lambda x, *p: oracles.qkv_projection(x, *split(p), heads, heads_first, with_residual),
        stock,
    )


def einsum(equation, *shapes):
    def stock(*operands):
        terms, output = oracles.explicit_terms(equation, shapes)
        sizes = {
            letter: size
            for term, shape in zip(terms, shapes, strict=True)
            for letter, size in zip(term, shape, strict=True)
            if size != 1
        }
        full = [[sizes.get(letter, 1) for letter in term] for term in terms]
        return tf.einsum(",".join(terms) + "->" + output, *map(tf.broadcast_to, operands, full))

    return Case(
        list(shapes),
        functools.partial(tf_fused.einsum, equation),
        functools.partial(oracles.einsum, equation),
        stock,
    )


def random_layout(*arguments, **options):
    return tf_fused.BlockLayout(*op_rows.random_layout(*arguments, **options))


def packed_shape(shape, layout):
    return (*shape[:-2], layout.num_blocks, layout.block_size, layout.block_size)


def block_einsum(equation, a, b, packed, layout):
    """`a` and `b` are unpacked shapes, and `packed` is "a", "b" or "out"."""
    mask, size = layout.block_mask, layout.block_size

    def stock(*operands):
        with tf_fused.backend("reference"):
            pairs = zip("ab", operands, strict=True)
            dense = [layout.unpack(x) if name == packed else x for name, x in pairs]
            result = einsum(equation, a, b).stock(*dense)
            return layout.pack(result) if packed == "out" else result

    return Case(
        [packed_shape(x, layout) if name == packed else x for name, x in (("a", a), ("b", b))],
        functools.partial(tf_fused.block_einsum, equation, **{f"{packed}_layout": layout}),
        functools.partial(oracles.block_einsum, equation, packed, mask, size),
        stock,
    )


def block_method(name, leading, layout):
    dense = (*leading, *layout.shape)

    def stock(x):
        with tf_fused.backend("reference"):
            if name != "softmax":
                return getattr(layout, name)(x)
            hidden = (1 - layout.unpack(tf.ones_like(x))) * -3e4
            return layout.pack(tf.nn.softmax(layout.unpack(x) + hidden))

    return Case(
        [dense if name == "pack" else packed_shape(dense, layout)],
        getattr(layout, name),
        functools.partial(getattr(oracles, f"block_{name}"), layout.block_mask, layout.block_size),
        stock,
    )


def scaled_index_add(shape, index, scaled=True, alpha=0.73):
    index = np.asarray(index, np.int64)

    def stock(x, source, scaling=1):
        return tf.tensor_scatter_nd_add(x, index[:, None], source * scaling * alpha)

    def bind(op):
        return lambda x, source, scaling=None: op(x, index, source, scaling, alpha)

    shapes = [shape, (len(index), *shape[1:]), *[shape[-1:]] * scaled]
    return Case(shapes, bind(tf_fused.scaled_index_add), bind(oracles.scaled_index_add), stock)


def index_select_cat(shapes, indices):
    indices = [np.asarray(index, np.int64) for index in indices]
    # One call may mix the two index types.
    types = [(tf.int32, tf.int64)[i % 2] for i in range(len(indices))]

    def stock(*sources):
        return tf.concat([tf.reshape(rows, [-1]) for rows in map(tf.gather, sources, indices)], 0)

    return Case(
        list(shapes),
        lambda *sources: tf_fused.index_select_cat(sources, list(map(tf.constant, indices, types))),
        lambda *sources: oracles.index_select_cat(sources, indices),
        stock,
    )


def additive_scores(leading, queries, keys, channels, biased=True, scale=1.0):
    def stock(query, keys, weight, bias=0):
        hidden = tf.tanh(tf.expand_dims(query + bias, -2) + tf.expand_dims(keys, -3))
        return tf.reduce_sum(weight * hidden, -1)

    shapes = [(*leading, queries, channels), (*leading, keys, channels), (channels,)]
    return Case(
        shapes + [(channels,)] * biased,
        tf_fused.additive_scores,
        oracles.additive_scores,
        stock,
        scales=(scale, scale, 1, scale),
    )


def as_case(row):
    def convert(x):
        return tf_fused.BlockLayout(*x) if isinstance(x, op_rows.Layout) else x

    return globals()[row.kind](*map(convert, row.arguments), **row.options)


random_mask, random_index = op_rows.random_mask, op_rows.random_index
TINY_LAYOUT = tf_fused.BlockLayout(*op_rows.TINY_LAYOUT)
SMALL, LARGE, EMPTY = (
    {name: as_case(row) for name, row in rows.items()}
    for rows in (op_rows.SMALL, op_rows.LARGE, op_rows.EMPTY)
)
ALL = {**SMALL, **LARGE, **EMPTY}

# One case of each native op, for checks that are slow.
ONE_OF_EACH = {
    name: SMALL[name]
    for name in (
        "attention_every_option",
        "qkv_heads_first",
        "einsum_broadcast",
        "block_scores",
        "block_pack",
        "block_unpack",
        "block_softmax",
        "scaled_index_add",
        "index_select_cat",
        "additive_scores",
    )
}
