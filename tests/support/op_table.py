"""The rows of `op_rows` as TensorFlow runs them.

Each kind of row has a function here, of the same name and an underscore. It returns the op as a
function of its float inputs twice over: through tf_fused, and in plain stock TensorFlow, whose
error in a type sets the tolerance for that type.
"""

import dataclasses
import functools
from collections.abc import Callable

import alphafold
import numpy as np
import op_rows
import oracles
import row_makers
import tensorflow as tf

import tf_fused
from tf_fused.base._conversion import accumulator_of
from tf_fused.base._hiding import Hiding
from tf_fused.ops import _protein
from tf_fused.ops.attention import attention_with_hiding


@dataclasses.dataclass(frozen=True)
class Case:
    """All but `fused`, `stock` and `stock_results` are the row's."""

    shapes: list
    fused: Callable
    oracle: Callable
    stock: Callable
    scales: tuple = ()
    float32_inputs: tuple = ()
    transform: Callable | None = None
    # The results that stock ops finish. XLA rounds those differently.
    stock_results: tuple = ()


def _attention(shapes, **options):
    (*leading, queries, heads, size), (*_, keys, key_heads, _) = shapes[:2]
    shape = (*leading, heads, queries, keys)
    hiding = options.get("hiding")

    def fused(q, k, v, *terms):
        biases, *optional, hidden = oracles.attention_terms(terms, **options)
        named = {n: x[0] for n, x in zip(row_makers.TERM_NAMES[1:3], optional, strict=True) if x}
        if hiding:
            ceiling = tf.constant(hiding.ceiling, accumulator_of(q.dtype))
            named["hiding"] = Hiding(ceiling, hidden, *hiding[2:])
        attend = attention_with_hiding if hiding else tf_fused.attention
        results = attend(q, k, v, biases, **options | named)
        if not options.get("return_logsumexp"):
            return results
        output, sums = results
        return output, tf.cast(
            tf.where(tf.equal(sums, -np.inf), tf.zeros_like(sums), sums), q.dtype
        )

    def stock(q, k, v, *terms):
        terms = [tf.cast(x, q.dtype) for x in terms]
        biases, tables, sinks, hidden = oracles.attention_terms(terms, **options)
        visible, dropout = oracles.attention_patterns(shape, **options)
        k, v = (tf.gather(x, np.arange(heads) * key_heads // heads, axis=-2) for x in (k, v))
        logits = tf.einsum("...qhd,...khd->...hqk", q, k)
        logits *= options.get("scale", max(size, 1) ** -0.5)
        if cap := options.get("soft_cap"):
            logits = cap * tf.tanh(logits / cap)
        wide = tf.float32 if q.dtype.size == 2 else q.dtype
        for table in tables:
            entries = oracles.table_entries(shape, tuple(table.shape), **options)
            # In the table's own type, the sums of its gradient would be too poor a yardstick.
            flat = tf.reshape(tf.cast(table, tf.float64), [-1])
            logits += tf.cast(tf.gather(flat, entries), q.dtype)
        for bias in biases:
            logits += bias
        logits, fill = tf.cast(logits, wide), tf.constant(-3e4, wide)
        if hidden:
            fill = sum(tf.cast(x, wide) for x in hidden) + (logits if hiding.adds else 0)
        real = oracles.real_queries(**options)
        logits = tf.where(real, tf.where(visible, logits, fill), tf.constant(-3e4, wide))
        columns = [
            tf.cast(x, wide)[:, None, None] + tf.zeros((*shape[:-1], 1), wide) for x in sinks
        ]
        logits = tf.concat([logits, *columns], -1)
        weights = tf.cast(tf.nn.softmax(logits)[..., :keys], q.dtype)
        weights *= tf.cast((visible | bool(hidden and not hiding.zeroes)) * real * dropout, q.dtype)
        output = tf.einsum("...hqk,...khd->...qhd", weights, v)
        if not options.get("return_logsumexp"):
            return output
        has_logits = ((visible | bool(hidden)) & real).any(-1) | bool(sinks)
        sums = tf.reduce_logsumexp(logits, -1) * tf.cast(has_logits, wide)
        return output, tf.cast(tf.linalg.matrix_transpose(sums), q.dtype)

    return fused, stock


def _qkv_projection(shapes, split, heads, **options):
    def fused(x, *parameters):
        kernels, biases = (part[0] if len(part) == 1 else part for part in split(parameters))
        return tf_fused.qkv_projection(x, kernels, biases, **options)

    def stock(x, *parameters):
        ys = [
            tf.tensordot(x, kernel, 1) + (0 if bias is None else bias)
            for kernel, bias in zip(*split(parameters), strict=True)
        ]
        ys = tf.split(ys[0], 3, -1) if len(ys) == 1 else ys
        ys = [tf.reshape(y, [*x.shape[:-1], *head]) for y, head in zip(ys, heads, strict=True)]
        ys = [tf.einsum("...lhd->...hld", y) if options["heads_first"] else y for y in ys]
        return ys + [tf.identity(x)] * options["with_residual"]

    return fused, stock


def _einsum(shapes, equation):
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

    return functools.partial(tf_fused.einsum, equation), stock


def _block_einsum(shapes, equation, dense_shapes, packed, layout):
    layout = tf_fused.BlockLayout(layout.block_mask, layout.block_size)
    _, dense_stock = _einsum(dense_shapes, equation)

    def stock(*operands):
        with tf_fused.backend("reference"):
            pairs = zip("ab", operands, strict=True)
            result = dense_stock(*(layout.unpack(x) if name == packed else x for name, x in pairs))
            return layout.pack(result) if packed == "out" else result

    return functools.partial(tf_fused.block_einsum, equation, **{f"{packed}_layout": layout}), stock


def _block_method(shapes, name, layout):
    layout = tf_fused.BlockLayout(layout.block_mask, layout.block_size)

    def stock(x):
        with tf_fused.backend("reference"):
            if name != "softmax":
                return getattr(layout, name)(x)
            hidden = (1 - layout.unpack(tf.ones_like(x))) * -3e4
            return layout.pack(tf.nn.softmax(layout.unpack(x) + hidden))

    return getattr(layout, name), stock


def _scaled_index_add(shapes, index, alpha):
    def fused(x, source, scaling=None):
        return tf_fused.scaled_index_add(x, index, source, scaling, alpha)

    def stock(x, source, scaling=1):
        return tf.tensor_scatter_nd_add(x, index[:, None], source * scaling * alpha)

    return fused, stock


def _index_select_cat(shapes, indices):
    def fused(*sources):
        return tf_fused.index_select_cat(sources, list(map(tf.constant, indices)))

    def stock(*sources):
        return tf.concat([tf.reshape(rows, [-1]) for rows in map(tf.gather, sources, indices)], 0)

    return fused, stock


def _additive_scores(shapes):
    def stock(query, keys, weight, bias=0):
        hidden = tf.tanh(tf.expand_dims(query + bias, -2) + tf.expand_dims(keys, -3))
        return tf.reduce_sum(weight * hidden, -1)

    return tf_fused.additive_scores, stock


def _expert_matmul(shapes, index, transpose_kernels):
    def fused(x, kernels, *biases):
        options = {"transpose_kernels": transpose_kernels}
        return tf_fused.expert_matmul(x, kernels, tf.constant(index), *biases, **options)

    def stock(x, kernels, *biases):
        """Every expert on every slot, of which all but one are multiplied by 0."""
        x = tf.broadcast_to(x, [*index.shape, x.shape[-1]])
        equation = "...c,emc->...em" if transpose_kernels else "...c,ecm->...em"
        every = tf.einsum(equation, x, kernels) + sum(biases)
        chosen = tf.one_hot(index, kernels.shape[0], dtype=x.dtype)
        return tf.reduce_sum(every * chosen[..., None], -2)

    return fused, stock


def as_case(row):
    fused, stock = globals()[f"_{row.kind}"](row.shapes, **row.options)
    inputs = row.scales, row.float32_inputs, row.transform
    logsumexp = (1,) if row.options.get("return_logsumexp") else ()
    return Case(row.shapes, fused, row.oracle, stock, *inputs, logsumexp)


def _cases_of(make_row):
    return lambda *arguments, **options: as_case(make_row(*arguments, **options))


attention = _cases_of(row_makers.attention)
qkv_projection = _cases_of(row_makers.qkv_projection)
einsum = _cases_of(row_makers.einsum)
block_einsum = _cases_of(row_makers.block_einsum)
block_method = _cases_of(row_makers.block_method)
scaled_index_add = _cases_of(row_makers.scaled_index_add)
index_select_cat = _cases_of(row_makers.index_select_cat)
additive_scores = _cases_of(row_makers.additive_scores)
expert_matmul = _cases_of(row_makers.expert_matmul)


def _protein_case(op, name, shapes, masked, transcription, **options):
    """These have no CUDA kernel and so no row. Their oracle is the transcription in float64."""
    mask = row_makers.random_mask(shapes[0][:-1], 0.7 if masked else 1)

    def fused(x, *maps):
        maps = (tf.cast(matrix, accumulator_of(x.dtype)) for matrix in maps)
        named = dict(zip((name, "projections", "output_map"), (x, *maps), strict=True))
        return op(**named, mask=[tf.constant(mask)] * masked, **options)

    def stock(x, projections, output_map):
        def no_norm(channels):
            return [tf.ones([channels], x.dtype), tf.zeros([channels], x.dtype)]

        return transcription(x, mask, no_norm, projections, output_map)

    def oracle(*arrays):
        inputs = list(map(tf.constant, arrays))
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(inputs)
            result = stock(*inputs)
        return [result.numpy()], lambda upstream: [
            tf.convert_to_tensor(x).numpy()
            for x in tape.gradient(result, inputs, tf.constant(upstream))
        ]

    return Case(shapes, fused, oracle, stock, (1, *(rows**-0.5 for rows, _ in shapes[1:])))


def _linears(matrix, widths):
    return [x for part in tf.split(matrix, widths, 1) for x in (part[:-1], part[-1])]


def triangle_multiplication(pair, hidden, direction="outgoing", masked=True):
    channels = pair[-1]

    def transcription(x, mask, no_norm, projections, output_map):
        *sides, kernel, bias = _linears(projections, [hidden] * 4 + [channels])
        output = *no_norm(hidden), *_linears(output_map, 1), kernel, bias
        return alphafold.triangle_multiplication(
            x, mask, [*no_norm(channels), *sides, *output], direction
        )

    shapes = [pair, (channels + 1, 4 * hidden + channels), (hidden + 1, channels)]
    op, incoming = _protein.triangle_multiplication, direction == "incoming"
    return _protein_case(op, "pair", shapes, masked, transcription, incoming=incoming)


def outer_product_mean(msa, hidden, width, masked=True):
    def transcription(x, mask, no_norm, projections, output_map):
        output = tf.reshape(output_map[:-1], [hidden, hidden, width]), output_map[-1]
        weights = [*no_norm(msa[-1]), *_linears(projections, [hidden] * 2), *output]
        return alphafold.outer_product_mean(x, mask, weights)

    shapes = [msa, (msa[-1] + 1, 2 * hidden), (hidden**2 + 1, width)]
    return _protein_case(_protein.outer_product_mean, "msa", shapes, masked, transcription)


def linear_cross_entropy(hidden, words, bias=True, weights=None, ignored=0.0, **options):
    """It has no CUDA kernel and so no row. `weights` is their shape, and `ignored` a share.

    Like every other case, it returns no scalar, and nothing of another type than its inputs'.
    """
    *tokens, channels = hidden
    draw = np.random.default_rng(words)
    labels = draw.integers(0, max(words, 1), tokens)
    if ignored:
        labels, options["ignore_label"] = np.where(draw.random(tokens) < ignored, -1, labels), -1
    if weights is not None:
        options["weights"] = draw.choice([0, 0.5, 1, 1.25, 3], weights)
    transposed, reduction = options.get("transpose_kernel"), options.get("reduction", "mean")

    def like_the_others(loss, dtype):
        return tf.cast(loss if reduction == "none" else tf.reshape(loss, [1]), dtype)

    def fused(x, kernel, *bias):
        loss = tf_fused.linear_cross_entropy(x, kernel, labels, *bias, **options)
        return like_the_others(loss, x.dtype)

    def stock(x, kernel, bias=0):
        logits = tf.einsum("...c,vc->...v" if transposed else "...c,cv->...v", x, kernel) + bias
        if cap := options.get("soft_cap"):
            logits = cap * tf.tanh(logits / cap)
        logits, smoothing = tf.cast(logits, accumulator_of(x.dtype)), options.get("label_smoothing")
        targets = tf.one_hot(labels, words, dtype=logits.dtype)
        targets = (1 - smoothing) * targets + smoothing / words if smoothing else targets
        factors = (labels >= 0) * options.get("weights", 1.0)
        losses = factors * tf.nn.softmax_cross_entropy_with_logits(targets, logits)
        divisor = factors.sum() or np.inf if reduction == "mean" else 1
        loss = losses if reduction == "none" else tf.reduce_sum(losses) / divisor
        return like_the_others(loss, x.dtype)

    shapes = [hidden, (words, channels) if transposed else (channels, words), *[(words,)] * bias]
    scales = (1, 2 * max(channels, 1) ** -0.5, 1)[: len(shapes)]
    oracle = functools.partial(oracles.linear_cross_entropy, labels=labels, **options)
    return Case(shapes, fused, oracle, stock, scales, stock_results=(0,) * (reduction != "none"))


def random_layout(*arguments, **options):
    return tf_fused.BlockLayout(*row_makers.random_layout(*arguments, **options))


random_mask, random_index = row_makers.random_mask, row_makers.random_index
TINY_LAYOUT = tf_fused.BlockLayout(*op_rows.TINY_LAYOUT)
SMALL, LARGE, HARD, EMPTY = (
    {name: as_case(row) for name, row in rows.items()}
    for rows in (op_rows.SMALL, op_rows.LARGE, op_rows.HARD, op_rows.EMPTY)
)
SMALL |= {
    "triangle_outgoing": triangle_multiplication((2, 3, 3, 4), 5),
    "triangle_incoming": triangle_multiplication((4, 4, 5), 3, "incoming", masked=False),
    "outer_product_mean": outer_product_mean((2, 6, 3, 4), 2, 5),
    "cross_entropy": linear_cross_entropy(
        (2, 3, 4), 7, weights=(3,), ignored=0.3, soft_cap=2.5, label_smoothing=0.125
    ),
    "cross_entropy_of_each": linear_cross_entropy(
        (5, 3), 6, bias=False, weights=(5,), transpose_kernel=True, reduction="none"
    ),
}
LARGE |= {
    # Several chunks, and sizes that fill no vector.
    "triangle_chunks": triangle_multiplication((67, 67, 131), 19, "incoming"),
    "triangle_wide": triangle_multiplication((2, 13, 13, 24), 70),
    "outer_product_squares": outer_product_mean((2, 9, 67, 17), 5, 19),
    "outer_product_chunks": outer_product_mean((130, 31, 150), 36, 3, masked=False),
    # These take the epilogue through the engine's thin routes.
    "triangle_one_pair": triangle_multiplication((1, 1, 70), 33),
    "triangle_narrow": triangle_multiplication((9, 9, 70), 3),
    "outer_product_one_channel": outer_product_mean((5, 9, 70), 1, 1),
    # Several chunks of tokens, blocks of words and slabs of blocks, none of them whole.
    "cross_entropy_chunks": linear_cross_entropy((3, 331, 67), 1601, weights=(3, 331)),
    "cross_entropy_tied": linear_cross_entropy(
        (521, 131), 2123, ignored=0.1, transpose_kernel=True, soft_cap=3.0, reduction="none"
    ),
    # Several blocks of channels, in every product.
    "cross_entropy_deep": linear_cross_entropy(
        (37, 1100), 531, label_smoothing=0.25, reduction="none"
    ),
    "cross_entropy_deep_tied": linear_cross_entropy(
        (13, 1100), 77, bias=False, transpose_kernel=True, reduction="sum"
    ),
}
EMPTY |= {
    "triangle_no_residues": triangle_multiplication((2, 0, 0, 4), 3),
    "outer_product_no_sequences": outer_product_mean((0, 3, 4), 2, 5),
    "outer_product_no_residues": outer_product_mean((3, 0, 4), 2, 5),
    "cross_entropy_no_tokens": linear_cross_entropy((2, 0, 4), 5),
    "cross_entropy_no_channels": linear_cross_entropy((3, 0), 5),
    "cross_entropy_no_words": linear_cross_entropy((3, 4), 0, ignored=1.0, reduction="none"),
}
ALL = {**SMALL, **LARGE, **HARD, **EMPTY}

# One case of each native op, for checks that are slow.
ONE_OF_EACH = {
    name: SMALL[name]
    for name in (
        "attention_every_option",
        "attention_by_position",
        "attention_finite_hiding",
        "qkv_heads_first",
        "einsum_broadcast",
        "block_scores",
        "block_pack",
        "block_unpack",
        "block_softmax",
        "scaled_index_add",
        "index_select_cat",
        "additive_scores",
        "triangle_outgoing",
        "outer_product_mean",
        "cross_entropy",
        "experts",
    )
}
