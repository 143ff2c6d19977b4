"""Every op and its gradients in float64 NumPy, written from the formulas alone.

Each returns its results, and a function from their upstream gradients to the inputs' gradients.
"""

import functools
import math

import numpy as np


def sum_to_shape(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def softmax(logits):
    """Zeros for a row that is -inf throughout."""
    largest = logits.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(logits - np.where(np.isinf(largest), 0, largest))
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1)


def dropout_keeps(seed, shape, rate):
    """The hash as docs/numerics.md states it."""
    low = np.uint64(0xFFFFFFFF)
    golden = np.uint64(0x9E3779B9)

    def mix(x):
        x = (x ^ x >> np.uint64(16)) * np.uint64(0x85EBCA6B) & low
        x = (x ^ x >> np.uint64(13)) * np.uint64(0xC2B2AE35) & low
        return x ^ x >> np.uint64(16)

    def absorb(state, word):
        word = np.asarray(word, np.int64).astype(np.uint64)
        state = mix((state + golden ^ word) & low)
        return mix((state + golden ^ word >> np.uint64(32)) & low)

    state = absorb(absorb(np.uint64(0), seed[0]), seed[1])
    rows = absorb(state, np.arange(np.prod(shape[:-1], dtype=int)).reshape(*shape[:-1], 1))
    return mix(np.arange(shape[-1], dtype=np.uint64) * golden & low ^ rows) >= int(rate * 2**32)


def attention_patterns(shape, mask=None, causal=False, window=None, segment_ids=None, **options):
    """For logits of `shape`: which are visible, and the factor that dropout gives each weight."""
    visible = np.broadcast_to(True if mask is None else mask, shape)
    distance = _distances(shape, **options)
    left, right = window or (None, None)
    if causal:
        visible = visible & (distance <= 0)
    if left is not None:
        visible = visible & (distance >= -left)
    if right is not None:
        visible = visible & (distance <= right)
    if segment_ids is not None:
        query_ids, key_ids = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        visible = visible & (query_ids[..., None, :, None] == key_ids[..., None, None, :])
    if not (rate := options.get("dropout_rate")):
        return visible, np.ones(())
    return visible, dropout_keeps(options["seed"], shape, rate) / (1 - rate)


def real_queries(hiding=None, **_):
    """The query mask, such that it broadcasts to the logits."""
    mask = hiding and hiding.query_mask
    return np.array([True]) if mask is None else mask[..., None, :, None]


def _distances(shape, query_offset=0, **_):
    positions = np.arange(shape[-2])[:, None] + np.asarray(query_offset)[..., None, None, None]
    return np.arange(shape[-1]) - positions


def table_entries(shape, table_shape, **options):
    """For each logit, where its relative bias lies in the flattened table."""
    reach = table_shape[-1] // 2
    middles = np.arange(math.prod(table_shape)).reshape(table_shape)[..., reach, None, None]
    return np.broadcast_to(middles + np.clip(_distances(shape, **options), -reach, reach), shape)


def _summed_at(entries, terms, table):
    # One term after another, float64 would err more than what is being tested.
    sums = np.zeros(table.size, np.longdouble)
    np.add.at(sums, entries.ravel(), terms.ravel().astype(np.longdouble))
    return sums.astype(np.float64).reshape(table.shape)


def attention_terms(terms, relative_bias=None, sinks=False, hiding=None, **_):
    """The float inputs after the values, as lists: the biases, table, sinks and hidden biases."""
    last = len(terms) - (len(hiding.biases) if hiding else 0)
    end = last - sinks
    start = end - (relative_bias is not None)
    return list(terms[:start]), list(terms[start:end]), list(terms[end:last]), list(terms[last:])


def _unrounded(x):
    return x


def attention(q, k, v, *terms, r=_unrounded, **options):
    """`r` is applied to every intermediate. A log-sum-exp of -inf is given as 0."""
    biases, tables, sinks, hidden = attention_terms(terms, **options)
    adds, zeroes = (bool(hidden) and getattr(options["hiding"], x) for x in ("adds", "zeroes"))
    scale, cap = options.get("scale", max(q.shape[-1], 1) ** -0.5), options.get("soft_cap")
    key_heads, keys = k.shape[-2], k.shape[-3]
    group = q.shape[-2] // max(key_heads, 1)
    k, v = (np.repeat(x, group, -2) for x in (k, v))

    def product(equation, a, b):
        return r(np.einsum(equation, a, b, optimize=True))

    def total(addends):
        return functools.reduce(lambda a, b: r(a + r(b)), addends, 0)

    def per_key_head(x):
        return r(x.reshape(*x.shape[:-2], key_heads, group, x.shape[-1]).sum(-2))

    logits, slope = r(scale * product("...qhd,...khd->...hqk", q, k)), 1
    if cap:
        squashed = r(np.tanh(r(logits / cap)))
        logits, slope = r(cap * squashed), r(1 - r(squashed**2))
    entries = [table_entries(logits.shape, table.shape, **options) for table in tables]
    logits = r(logits + total([*biases, *map(np.take, tables, entries)]))
    visible, dropout = attention_patterns(logits.shape, **options)
    columns = [np.broadcast_to(r(x)[:, None, None], (*logits.shape[:-1], 1)) for x in sinks]
    fill = r(total(hidden) + adds * logits) if hidden else -np.inf
    logits = np.where(real_queries(**options), np.where(visible, logits, fill), -np.inf)
    logits = np.concatenate([logits, *columns], -1)
    dropout = dropout * visible if zeroes else dropout
    weights = r(softmax(logits))
    kept = r(weights[..., :keys] * r(dropout))
    results = [product("...hqk,...khd->...qhd", kept, v)]
    if options.get("return_logsumexp"):
        sums = np.logaddexp.reduce(logits, -1, initial=-np.inf).swapaxes(-1, -2)
        results.append(r(np.where(sums == -np.inf, 0, sums)))

    def backward(upstream, dlogsumexp=None):
        dweights = np.zeros_like(weights)
        dweights[..., :keys] = r(r(dropout) * product("...qhd,...khd->...hqk", upstream, v))
        centred = r(dweights - r(r(weights * dweights).sum(-1, keepdims=True)))
        if r is _unrounded:
            # Where one key dominates, the mean's own rounding is most of that key's difference.
            centred -= (weights * centred).sum(-1, keepdims=True)
        if dlogsumexp is not None:
            centred = r(centred + dlogsumexp.swapaxes(-1, -2)[..., None])
        dlogits, dcolumns = np.split(r(weights * centred), [keys], -1)
        dhidden = np.where(visible, 0, dlogits)
        dlogits = np.where(visible | adds, dlogits, 0)
        dproducts = r(scale * r(slope * dlogits))
        return [
            product("...hqk,...khd->...qhd", dproducts, k),
            per_key_head(product("...hqk,...qhd->...khd", dproducts, q)),
            per_key_head(product("...hqk,...qhd->...khd", kept, upstream)),
            *(r(sum_to_shape(dlogits, bias.shape)) for bias in biases),
            *(r(_summed_at(at, dlogits, x)) for at, x in zip(entries, tables, strict=True)),
            *(r(sum_to_shape(dcolumns, (len(x), 1, 1)).ravel()) for x in sinks),
            *(r(sum_to_shape(dhidden, bias.shape)) for bias in hidden),
        ]

    return results, backward


def qkv_projection(x, kernels, biases, heads, heads_first, with_residual):
    """`heads` holds (H, D) for each projection. Kernels and biases are one packed, or three."""
    channels = x.shape[-1]
    widths = [int(np.prod(kernel.shape[1:])) for kernel in kernels]
    matrix = np.hstack([k.reshape(channels, n) for k, n in zip(kernels, widths, strict=True)])
    shift = [np.zeros(n) if b is None else b.ravel() for b, n in zip(biases, widths, strict=True)]
    y = np.einsum("...c,cn->...n", x, matrix, optimize=True) + np.concatenate(shift)
    parts = np.split(y, np.cumsum([count * size for count, size in heads])[:-1], -1)
    results = [part.reshape(*x.shape[:-1], *head) for part, head in zip(parts, heads, strict=True)]

    def arrange(y):
        return np.swapaxes(y, -2, -3) if heads_first else y

    def backward(*upstreams):
        dy = [arrange(u).reshape(part.shape) for u, part in zip(upstreams, parts, strict=False)]
        dy = np.concatenate(dy, -1)
        tokens = list(range(x.ndim - 1))
        dx = dy @ matrix.T + (upstreams[3] if with_residual else 0)
        dkernels = np.split(np.tensordot(x, dy, (tokens, tokens)), np.cumsum(widths)[:-1], -1)
        dbiases = np.split(dy.sum(tuple(tokens)), np.cumsum(widths)[:-1])
        pairs = zip([*dkernels, *dbiases], [*kernels, *biases], strict=True)
        return [dx, *(d.reshape(like.shape) for d, like in pairs if like is not None)]

    return [*map(arrange, results), *[x] * with_residual], backward


def explicit_terms(equation, shapes):
    """The operands' and the output's letters, with ellipses and an implied output written out."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = inputs.split(",")
    ranks = [len(s) - len(t.replace("...", "")) for t, s in zip(terms, shapes, strict=True)]
    spare = "".join(c for c in "ZYXWVUTSRQPON" if c not in equation)[: max(ranks)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, ranks, strict=True)]
    return terms, output.replace("...", spare)


def einsum(equation, *operands):
    terms, output = explicit_terms(equation, [x.shape for x in operands])
    sizes = {}
    for term, x in zip(terms, operands, strict=True):
        sizes.update({c: n for c, n in zip(term, x.shape, strict=True) if sizes.get(c, 1) == 1})
    full = [np.broadcast_to(x, [sizes[c] for c in t]) for t, x in zip(terms, operands, strict=True)]
    # NumPy's plain loop is the definition, but too slow for the larger cases.
    optimize = math.prod(sizes.values()) > 1e6

    def gradient(i, upstream):
        distinct = "".join(dict.fromkeys(terms[i]))
        others = [*terms[:i], *terms[i + 1 :], output, *distinct]
        factors = [*full[:i], *full[i + 1 :], upstream, *(np.ones(sizes[c]) for c in distinct)]
        values = np.einsum(",".join(others) + "->" + distinct, *factors, optimize=optimize)
        if distinct != terms[i]:
            diagonal, values = values, np.zeros(full[i].shape)
            np.einsum(f"{terms[i]}->{distinct}", values)[...] = diagonal
        return sum_to_shape(np.asarray(values), operands[i].shape)

    def backward(upstream):
        return [gradient(i, upstream) for i in range(len(operands))]

    return [np.asarray(np.einsum(equation, *operands, optimize=optimize))], backward


def _kept_blocks(mask, size):
    """For each kept block, in row-major order, its place in the last two dimensions."""
    starts = size * np.argwhere(mask)
    return [np.s_[..., row : row + size, column : column + size] for row, column in starts]


def pack(mask, size, dense):
    blocks = np.zeros((*dense.shape[:-2], mask.sum(), size, size))
    for i, place in enumerate(_kept_blocks(mask, size)):
        blocks[..., i, :, :] = dense[place]
    return blocks


def unpack(mask, size, blocks, elsewhere=0.0):
    dense = np.full((*blocks.shape[:-3], *(size * np.array(mask.shape))), elsewhere)
    for i, place in enumerate(_kept_blocks(mask, size)):
        dense[place] = blocks[..., i, :, :]
    return dense


def block_pack(mask, size, dense):
    return [pack(mask, size, dense)], lambda upstream: [unpack(mask, size, upstream)]


def block_unpack(mask, size, blocks):
    return [unpack(mask, size, blocks)], lambda upstream: [pack(mask, size, upstream)]


def block_softmax(mask, size, blocks):
    weights = softmax(unpack(mask, size, blocks, -np.inf))

    def backward(upstream):
        dense = unpack(mask, size, upstream)
        return [pack(mask, size, weights * (dense - (weights * dense).sum(-1, keepdims=True)))]

    return [pack(mask, size, weights)], backward


def block_einsum(equation, packed, mask, size, a, b):
    def only(name, convert, x):
        return convert(mask, size, x) if name == packed else x

    (result,), dense_backward = einsum(equation, only("a", unpack, a), only("b", unpack, b))

    def backward(upstream):
        da, db = dense_backward(only("out", unpack, upstream))
        return [only("a", pack, da), only("b", pack, db)]

    return [only("out", pack, result)], backward


def scaled_index_add(x, index, source, scaling, alpha):
    factor = alpha * (1 if scaling is None else scaling)
    result = x.copy()
    np.add.at(result, index, factor * source)

    def backward(upstream):
        gradients = [upstream, factor * upstream[index]]
        if scaling is not None:
            # NumPy adds along outer axes one by one, which in float64 errs more than the kernel.
            total = (upstream[index] * source).sum(tuple(range(x.ndim - 1)), dtype=np.longdouble)
            gradients.append(alpha * total.astype(np.float64))
        return gradients

    return [result], backward


def index_select_cat(sources, indices):
    selected = [source[index] for source, index in zip(sources, indices, strict=True)]

    def backward(upstream):
        pieces = np.split(upstream, np.cumsum([rows.size for rows in selected])[:-1])
        gradients = [np.zeros(source.shape) for source in sources]
        for gradient, index, piece, rows in zip(gradients, indices, pieces, selected, strict=True):
            np.add.at(gradient, index, piece.reshape(rows.shape))
        return gradients

    return [np.concatenate([rows.ravel() for rows in selected])], backward


def linear_cross_entropy(
    hidden,
    kernel,
    bias=None,
    *,
    labels,
    weights=None,
    transpose_kernel=False,
    soft_cap=None,
    label_smoothing=0.0,
    ignore_label=None,
    reduction="mean",
):
    matrix = kernel.T if transpose_kernel else kernel
    rows, words = hidden.reshape(labels.size, hidden.shape[-1]), matrix.shape[1]
    logits, slopes = rows @ matrix + (0 if bias is None else bias), 1
    if soft_cap:
        squashed = np.tanh(logits / soft_cap)
        logits, slopes = soft_cap * squashed, 1 - squashed**2
    logits = logits - logits.max(-1, keepdims=True, initial=-np.inf)
    logarithms = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    targets = labels.reshape(-1, 1) == np.arange(words)
    targets = (1 - label_smoothing) * targets + label_smoothing / max(words, 1)
    factors = np.where(labels == ignore_label, 0.0, 1.0 if weights is None else weights)
    if reduction == "mean":
        factors = factors / (factors.sum() or np.inf)
    losses = -factors * (targets * logarithms).sum(-1).reshape(labels.shape)

    def backward(upstream):
        dlogits = (upstream * factors).reshape(-1, 1) * (np.exp(logarithms) - targets) * slopes
        dkernel = dlogits.T @ rows if transpose_kernel else rows.T @ dlogits
        dbias = [] if bias is None else [dlogits.sum(0)]
        return [(dlogits @ matrix.T).reshape(hidden.shape), dkernel, *dbias]

    return [losses if reduction == "none" else losses.sum().reshape(1)], backward


def additive_scores(query, keys, weight, *bias):
    hidden = np.tanh(query[..., :, None, :] + keys[..., None, :, :] + sum(bias))
    every = tuple(range(hidden.ndim - 1))

    def backward(upstream):
        dsum = upstream[..., None] * weight * (1 - hidden**2)
        dweight = (upstream[..., None] * hidden).sum(every)
        return [dsum.sum(-2), dsum.sum(-3), dweight, *[dsum.sum(every)] * len(bias)]

    return [np.einsum("...n,n->...", hidden, weight)], backward


def expert_matmul(x, kernels, *biases, index, transpose_kernels=False):
    matrices = kernels.swapaxes(1, 2) if transpose_kernels else kernels
    rows = np.broadcast_to(x, (*index.shape, x.shape[-1]))
    groups = [(expert, index == expert) for expert in np.unique(index)]
    y = np.zeros((*index.shape, matrices.shape[2]))
    for expert, slots in groups:
        y[slots] = rows[slots] @ matrices[expert] + sum(table[expert] for table in biases)

    def backward(upstream):
        drows, dmatrices = np.zeros(rows.shape), np.zeros(matrices.shape)
        dbiases = np.zeros(matrices.shape[::2])
        for expert, slots in groups:
            drows[slots] = upstream[slots] @ matrices[expert].T
            dmatrices[expert] = rows[slots].T @ upstream[slots]
            dbiases[expert] = upstream[slots].sum(0, np.longdouble)
        dkernels = dmatrices.swapaxes(1, 2) if transpose_kernels else dmatrices
        return [sum_to_shape(drows, x.shape), dkernels, *[dbiases] * len(biases)]

    return [y], backward
