"""The table of ops that drives the shared checks. A new op, or a new form of one, is a new row.

A case is an op as a function of its float inputs, three times over: through tf_fused, in float64
NumPy, and in plain stock TensorFlow, whose error in a type sets the tolerance for that type.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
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


def random_layout(rows, columns, size, share=0.4):
    """With an empty row and an empty column, where there is room for them."""
    mask = random_mask((rows, columns), share)
    mask[1:2] = mask[:, 2:3] = False
    return tf_fused.BlockLayout(mask, size)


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


def random_mask(shape, share=0.7):
    return np.random.default_rng(5).random(shape) < share


def random_index(count, rows):
    return np.random.default_rng(6).integers(0, rows, count)


TINY_LAYOUT = random_layout(3, 4, 2, 0.7)
WIDE_LAYOUT = random_layout(11, 9, 32)
NO_BLOCKS = random_layout(2, 3, 2, 0)

# Small enough for numerical gradients.
SMALL = {
    "attention": attention((2, 3, 2, 4)),
    "attention_evoformer": attention((1, 2, 3, 2, 2), biases=[(1, 2, 1, 1, 3), (1, 1, 2, 3, 3)]),
    "attention_every_option": attention(
        (2, 3, 4, 2),
        (2, 5, 2, 2),
        biases=[(3, 5), (4, 1, 5), (3, 1)],
        value_size=3,
        mask=random_mask((2, 1, 3, 5)),
        scale=0.9,
        causal=True,
        query_offset=[2, 1],
        dropout_rate=0.25,
        seed=[3, -4],
    ),
    "qkv": qkv_projection((2, 3, 4), (2, 3)),
    "qkv_heads_first": qkv_projection((2, 3, 4), (2, 3), heads_first=True, with_residual=True),
    "qkv_keras": qkv_projection((3, 4), [(4, 2), (2, 2), (2, 3)], "keras", (True, False, True)),
    "qkv_packed": qkv_projection((2, 1, 3, 4), (2, 2), "packed", with_residual=True),
    "einsum": einsum("btc,ck->btk", (2, 3, 4), (4, 5)),
    "einsum_batched": einsum("bchak,hank->bchan", (2, 2, 2, 2, 3), (2, 2, 4, 3)),
    "einsum_diagonal": einsum("ijj,k->ik", (2, 3, 3), (4,)),
    "einsum_lone_sum": einsum("ij,jk->k", (2, 3), (3, 4)),
    "einsum_broadcast": einsum("...ij,...jk", (2, 1, 3, 1), (3, 4, 2)),
    "einsum_one_operand": einsum("ijki->kj", (2, 3, 4, 2)),
    "einsum_three_operands": einsum("ij, jK, Kl -> li", (2, 3), (3, 4), (4, 2)),
    "block_weights": block_einsum("tc,ck->tk", (3, 6), (6, 8), "b", TINY_LAYOUT),
    "block_scores": block_einsum("qhd,khd->hqk", (6, 2, 2), (8, 2, 2), "out", TINY_LAYOUT),
    "block_mixing": block_einsum("hqk,kd->qhd", (2, 6, 8), (8, 3), "a", TINY_LAYOUT),
    "block_pack": block_method("pack", (), TINY_LAYOUT),
    "block_unpack": block_method("unpack", (2,), TINY_LAYOUT),
    "block_softmax": block_method("softmax", (2,), TINY_LAYOUT),
    "scaled_index_add": scaled_index_add((4, 2, 3), [2, 0, 2]),
    "scaled_index_add_plain": scaled_index_add((3, 5), [1], scaled=False, alpha=1.0),
    "index_select_cat": index_select_cat([(3, 4), (2, 2, 3), (4,)], [[2, 2, 0], [1], [3, 0]]),
    "additive_scores": additive_scores((2,), 3, 5, 4),
    "additive_scores_one_query": additive_scores((), 1, 3, 5, biased=False),
}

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

# Large enough for several tiles, blocks and threads, and for every way of splitting a sum.
LARGE = {
    "attention_shared_bias": attention(
        (2, 9, 70, 2, 32), biases=[(2, 9, 1, 1, 70), (2, 1, 2, 70, 70)]
    ),
    "attention_float32_bias": attention((3, 50, 2, 20), biases=[(2, 50, 50)], float32_biases=True),
    "attention_long_causal": attention((1, 620, 1, 24), biases=[(620, 620)], causal=True),
    "attention_one_large_bias": attention(
        (3, 300, 1, 8), biases=[(300, 300)], dropout_rate=0.1, seed=[1, 2]
    ),
    "attention_few_keys": attention(
        (1, 1500, 2, 16), (1, 140, 1, 16), biases=[(140,), (1500, 140)]
    ),
    "attention_partly_hidden": attention((1, 512, 1, 32), causal=True),
    "attention_long_cache": attention(
        (2, 1, 6, 16), (2, 2500, 1, 16), causal=True, query_offset=[2400, 700]
    ),
    "attention_masked_dropout": attention(
        (3, 77, 4, 16),
        (3, 300, 2, 16),
        value_size=40,
        mask=random_mask((3, 1, 1, 300)) & (np.arange(300) // 64 != 2),
        dropout_rate=0.1,
        seed=[2**40, 7],
    ),
    "qkv_blocks": qkv_projection((3, 90, 130), (5, 20), heads_first=True, with_residual=True),
    "qkv_many_tokens": qkv_projection((5, 900, 24), [(4, 8), (1, 8), (1, 5)], "keras"),
    "qkv_deep": qkv_projection((13, 2200), (2, 40), "packed"),
    "einsum_blocks": einsum("ik,kj->ij", (1100, 70), (70, 600)),
    "einsum_deep": einsum("ki,jk->ij", (2500, 50), (90, 2500)),
    "einsum_split_sum": einsum("abi,abj->ij", (70, 300, 9), (70, 300, 20)),
    "einsum_many_batches": einsum("bij,bjk->bik", (700, 5, 7), (700, 7, 9)),
    "einsum_triangle": einsum("ikc,jkc->ijc", (30, 150, 40), (27, 150, 40)),
    "einsum_long_triangle": einsum("kic,kjc->ijc", (600, 9, 20), (600, 270, 20)),
    "einsum_tiny_matrices": einsum("bij,bjk->bik", (3000, 3, 3), (3000, 3, 4)),
    "einsum_matrix_vector": einsum("ik,jk->ij", (300, 4500), (2, 4500)),
    "einsum_low_rank": einsum("btc,cr->btr", (3, 333, 301), (301, 7)),
    "einsum_vocabulary": einsum("tc,vc->tv", (19, 200), (1001, 200)),
    "einsum_vector_matrix": einsum("bk,bkj->bj", (2, 3001), (2, 3001, 70)),
    "einsum_long_dot": einsum("ak,ak->", (3, 100_001), (3, 100_001)),
    "einsum_trace_of_product": einsum("bij,bji->b", (2, 700, 300), (2, 300, 700)),
    "einsum_narrow_dots": einsum("ij,ij->j", (50_000, 3), (50_000, 3)),
    "einsum_elementwise": einsum("abc,ac->abc", (30, 70, 300), (30, 300)),
    "einsum_transposed_product": einsum("ij,ji->ij", (300, 700), (700, 300)),
    "einsum_outer": einsum("i,j->ij", (300,), (2500,)),
    "block_weights_wide": block_einsum("btc,ck->btk", (2, 300, 352), (352, 288), "b", WIDE_LAYOUT),
    "block_scores_wide": block_einsum(
        "bqhd,bkhd->bhqk", (2, 352, 3, 40), (2, 288, 3, 40), "out", WIDE_LAYOUT
    ),
    "block_softmax_wide": block_method("softmax", (2, 3), WIDE_LAYOUT),
    "scaled_index_add_wide": scaled_index_add((5, 3, 9001), [4, 1, 4, 4]),
    "scaled_index_add_narrow": scaled_index_add((300, 170, 3), random_index(200, 300)),
    "index_select_cat_many_rows": index_select_cat(
        [(900, 301), (3, 50_000)], [random_index(700, 900), [2, 0, 2]]
    ),
    "additive_scores_decoder": additive_scores((70,), 1, 23, 300),
    "additive_scores_many_queries": additive_scores((2, 1), 37, 42, 1100),
}

EMPTY = {
    "attention_no_batch": attention((0, 3, 2, 4), biases=[(3, 3)]),
    "attention_no_queries": attention((2, 0, 2, 4), (2, 3, 2, 4), biases=[(3,)]),
    "attention_no_keys": attention((2, 3, 2, 4), (2, 0, 2, 4), biases=[(3, 1)]),
    "attention_no_heads": attention((2, 3, 0, 4), biases=[(3, 3)]),
    "attention_no_head_size": attention((2, 3, 2, 0), biases=[(3, 3)], value_size=2),
    "attention_no_value_size": attention((2, 3, 2, 4), value_size=0),
    "qkv_no_tokens": qkv_projection((2, 0, 4), (2, 3)),
    "qkv_no_channels": qkv_projection((2, 3, 0), (2, 3), with_residual=True),
    "qkv_no_features": qkv_projection((3, 4), [(2, 0), (1, 3), (0, 2)], "keras"),
    "einsum_nothing_to_sum": einsum("ik,kj->ij", (2, 0), (0, 3)),
    "einsum_no_rows": einsum("ik,kj->ij", (0, 2), (2, 3)),
    "einsum_broadcast_to_nothing": einsum("ij,ij->j", (1, 3), (0, 3)),
    "block_no_weights": block_einsum("tc,ck->tk", (3, 4), (4, 6), "b", NO_BLOCKS),
    "block_no_scores": block_einsum("qd,kd->qk", (4, 2), (6, 2), "out", NO_BLOCKS),
    "block_no_tokens": block_einsum("tc,ck->tk", (0, 6), (6, 8), "b", TINY_LAYOUT),
    "block_pack_nothing": block_method("pack", (2,), NO_BLOCKS),
    "block_softmax_of_nothing": block_method("softmax", (2,), NO_BLOCKS),
    "scaled_index_add_no_index": scaled_index_add((3, 4), []),
    "scaled_index_add_no_rows": scaled_index_add((0, 4), []),
    "scaled_index_add_no_columns": scaled_index_add((3, 2, 0), [1]),
    "index_select_cat_empty": index_select_cat([(3, 4), (0, 2), (2, 0), (2,)], [[], [], [1], [1]]),
    "additive_scores_no_batch": additive_scores((0,), 3, 2, 4),
    "additive_scores_no_queries": additive_scores((2,), 0, 2, 4),
    "additive_scores_no_keys": additive_scores((2,), 3, 0, 4),
    "additive_scores_no_channels": additive_scores((2,), 3, 2, 0),
}

ALL = {**SMALL, **LARGE, **EMPTY}
