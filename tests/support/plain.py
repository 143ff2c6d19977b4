"""Ops as a plain program would compute them in a narrow type: `r` rounds every intermediate.

Where there is no TensorFlow, their errors set the tolerance for that type. Each returns its results
and then its gradients.
"""

import numpy as np
import oracles


def attention(r, upstream, q, k, v, *biases, **options):
    scale = options.get("scale", max(q.shape[-1], 1) ** -0.5)
    key_heads, group = k.shape[-2], q.shape[-2] // k.shape[-2]
    k, v = (np.repeat(x, group, -2) for x in (k, v))

    def product(equation, a, b):
        return r(np.einsum(equation, a, b, optimize=True))

    def per_key_head(x):
        return r(x.reshape(*x.shape[:-2], key_heads, group, x.shape[-1]).sum(-2))

    logits = r(scale * product("...qhd,...khd->...hqk", q, k))
    for bias in biases:
        logits = r(logits + r(bias))
    visible, dropout = oracles.attention_patterns(logits.shape, **options)
    weights = r(oracles.softmax(np.where(visible, logits, -np.inf)))
    kept = r(weights * r(dropout))
    dweights = r(r(dropout) * product("...qhd,...khd->...hqk", upstream, v))
    dlogits = r(weights * r(dweights - r(r(weights * dweights).sum(-1, keepdims=True))))
    return [
        product("...hqk,...khd->...qhd", kept, v),
        product("...hqk,...khd->...qhd", r(scale * dlogits), k),
        per_key_head(product("...hqk,...qhd->...khd", r(scale * dlogits), q)),
        per_key_head(product("...hqk,...qhd->...khd", kept, upstream)),
        *(r(oracles.sum_to_shape(dlogits, bias.shape)) for bias in biases),
    ]


def additive_scores(r, upstream, query, keys, weight, *bias):
    hidden = r(np.tanh(r(r(query + sum(bias))[..., :, None, :] + keys[..., None, :, :])))
    every = tuple(range(hidden.ndim - 1))
    dsum = r(r(upstream[..., None] * weight) * r(1 - r(hidden**2)))
    dweight = r(upstream[..., None] * hidden).sum(every)
    sums = [r(weight * hidden).sum(-1), dsum.sum(-2), dsum.sum(-3), dweight]
    return [r(x) for x in (*sums, *[dsum.sum(every)] * len(bias))]
