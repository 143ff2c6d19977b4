"""Ops as a plain program would compute them in a narrow type: `r` rounds every intermediate.

Where there is no TensorFlow, their errors set the tolerance for that type. Each returns its results
and then its gradients.
"""

import numpy as np
import oracles


def attention(r, upstreams, *inputs, **options):
    results, backward = oracles.attention(*inputs, r=r, **options)
    return results + backward(*upstreams)


def additive_scores(r, upstreams, query, keys, weight, *bias):
    (upstream,) = upstreams
    hidden = r(np.tanh(r(r(query + sum(bias))[..., :, None, :] + keys[..., None, :, :])))
    every = tuple(range(hidden.ndim - 1))
    dsum = r(r(upstream[..., None] * weight) * r(1 - r(hidden**2)))
    dweight = r(upstream[..., None] * hidden).sum(every)
    sums = [r(weight * hidden).sum(-1), dsum.sum(-2), dsum.sum(-3), dweight]
    return [r(x) for x in (*sums, *[dsum.sum(every)] * len(bias))]
