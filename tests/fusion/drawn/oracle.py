"""Decides whether an outcome is the stock one within rounding, or nearer to the exact one.

What rounding can do depends on the program: at logits of 1e5 it moves a weight by 1%. So it is
measured, by running the float64 program with every step disturbed, forward and backward, by about
what its stock type would round away.
"""

import ml_dtypes
import numpy as np
import tensorflow as tf

from . import running
from .program import TYPES

# Another order of the same sums rounds a few times where a disturbed step does once.
_STEPS = 4
# The largest of a few random disturbances falls short of the worst one.
_MARGIN = 3
# Most outcomes pass with no disturbed run. One fails only after all of these.
_RUNS = (0, 2, 8, 30, 120)


class _Disturbance:
    def __init__(self, seed):
        self._numbers = np.random.default_rng(seed)
        # Where one step of rounding saturates a softmax, only a smaller one moves its gradient.
        self._steps = _STEPS if seed % 4 < 3 else 10 ** self._numbers.uniform(-3, 0)
        # Real rounding also makes ties, which have a gradient where near misses have none.
        # After many steps, only the smaller disturbances leave any.
        self._ties = seed % 8 in (1, 5, 7)
        # A half step that only rounds to float32 errs by less than the stock one, and ties other
        # keys: beside 1e9 it keeps a fill of -1e4, and loses the product.
        self._only_to_float32 = seed == 2
        if self._only_to_float32:
            self._steps, self._ties = 0, True
        self._latest = "f64"
        self.a_gradient_overflows = False

    def _disturbed(self, x, dtype):
        facts = ml_dtypes.finfo(TYPES[dtype].as_numpy_dtype)
        # TensorFlow flushes subnormal numbers, but for float16, which it computes in float32.
        least = float(facts.smallest_subnormal if dtype == "f16" else facts.tiny)
        a, b = self._numbers.uniform(-self._steps, self._steps, (2, *x.shape))
        return tf.convert_to_tensor(x) * (1 + a * float(facts.eps) / 2) + b * least / 2

    def rounded(self, x, dtype):
        if self._only_to_float32 and TYPES[dtype].size == 2:
            dtype = "f32"
        self._latest = dtype

        def gradient(upstream):
            upstream = self._disturbed(upstream, dtype)
            self.a_gradient_overflows |= bool((np.abs(upstream) > float(TYPES[dtype].max)).any())
            return upstream

        @tf.custom_gradient
        def step(x):
            x = self._disturbed(x, dtype)
            if self._ties:
                narrow = x.numpy().astype(TYPES[dtype].as_numpy_dtype).astype(np.float64)
                x = tf.where(np.isfinite(narrow), narrow, x)
            return x, gradient

        return step(x)

    def tanh(self, x):
        """Its stock gradient is 1 - y^2 of the rounded result, which cancels near 1."""
        dtype = self._latest

        @tf.custom_gradient
        def step(x):
            y = tf.tanh(x)
            return y, lambda upstream: upstream * (1 - self._disturbed(y, dtype) ** 2)

        return step(x)

    def softmax(self, x):
        """Its gradient is a difference of two terms, each of which is rounded."""
        dtype = self._latest

        @tf.custom_gradient
        def step(x):
            weights = tf.nn.softmax(x)

            def gradient(upstream):
                mean = tf.reduce_sum(weights * self._disturbed(upstream, dtype), -1, keepdims=True)
                return weights * (upstream - mean)

            return weights, gradient

        return step(x)

    def cross_entropy(self, labels, x):
        """It is the logarithm of a rounded sum, and its gradient is a rounded weight less 1."""
        dtype = self._latest

        @tf.custom_gradient
        def step(x):
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)
            targets = tf.one_hot(labels, x.shape[-1], dtype=x.dtype)
            errors = self._disturbed(tf.nn.softmax(x), dtype) - targets
            losses += tf.math.log(self._disturbed(tf.ones_like(losses), dtype))
            return losses, lambda upstream: upstream[..., None] * errors

        return step(x)


def _widened(outcome):
    return {name: x.astype(np.float64) for name, x in outcome.items()}


def _largest_in_row(x):
    """The entries of a row share their sums, and one alone may be near the truth by luck."""
    x = np.where(np.isfinite(x), np.abs(x), 0)
    return x.max(-1, keepdims=True, initial=0) if x.ndim else x


def compared_names(stock):
    """A result that is not finite has no gradient to speak of."""
    results = [x for name, x in _widened(stock).items() if name.startswith("result")]
    has_gradients = all(np.isfinite(x).all() for x in results)
    return [name for name in stock if has_gradients or not name.startswith("gradient")]


@np.errstate(all="ignore")
def difference(p, outcome, stock, also_stock=None):
    """Says how `outcome` is wrong, or returns "". `stock` is the eager outcome."""
    for name, x in stock.items():
        own = outcome.get(name)
        if own is None or (own.shape, own.dtype) != (x.shape, x.dtype):
            found = own is not None and f"{own.dtype}{list(own.shape)}"
            return f"{name}: expected {x.dtype}{list(x.shape)}, found {found or 'none'}"
    kept = None
    if p.read_kept:
        kept = p.read_kept(outcome["result 0"].astype(np.float64))
        seen = p.read_kept(stock["result 0"].astype(np.float64))
        # At a rate of 0.25 or more, the chance of either is under 1e-10.
        if seen.sum() >= 80 and len(np.unique(kept[seen])) == 1:
            return "result 0: dropout kept all weights or none"
        stock = running.eagerly(p, kept)
    return _difference(p, _widened(outcome), stock, kept, also_stock)


def _difference(p, outcome, stock, kept, also_stock):
    names = compared_names(stock)
    facts = {name: ml_dtypes.finfo(stock[name].dtype) for name in names}
    stock = _widened(stock)
    # Until an entry is found that is not the stock one, the exact run can be spared.
    exact = stock
    stocks = [stock] + ([_widened(also_stock)] if also_stock else [])
    spread = dict.fromkeys(names, 0)
    may_overflow = False
    seeds = iter(range(sum(_RUNS)))

    def fault(name):
        own, truth = outcome[name], exact[name]
        step = float(facts[name].eps) / 2 * _largest_in_row(truth) + float(facts[name].tiny)
        rounding = _STEPS * step + _MARGIN * spread[name]
        # Then it is by luck that the stock gradient is finite.
        is_right = ~np.isfinite(own) & (may_overflow and name.startswith("gradient"))
        for theirs in (x[name] for x in stocks):
            is_right |= ~np.isfinite(theirs) | (np.abs(own - theirs) <= rounding)
            # The tolerance of every op: twice the stock error, plus rounding.
            is_right |= np.abs(own - truth) <= 2 * _largest_in_row(theirs - truth) + rounding
        if is_right.all():
            return ""
        excess = np.nan_to_num(np.abs(own - truth) / rounding, nan=np.inf, posinf=np.inf)
        at = np.unravel_index(np.argmax(np.where(is_right, -1, excess)), own.shape)
        return (
            f"{name}: {(~is_right).sum()} of {own.size} entries are wrong. At {list(map(int, at))} "
            f"it is {own[at]:.9g}, stock {stock[name][at]:.9g}, exact {truth[at]:.9g}, and "
            f"rounding explains {np.broadcast_to(rounding, own.shape)[at]:.2g}"
        )

    if not any(map(fault, names)):
        return ""
    exact = running.eagerly(p, kept, exact=True)
    for runs in _RUNS:
        for _ in range(runs):
            noise = _Disturbance(next(seeds))
            words = {x: getattr(noise, x) for x in ("rounded", "softmax", "tanh", "cross_entropy")}
            disturbed = running.eagerly(p, kept, exact=True, words=words)
            may_overflow |= noise.a_gradient_overflows
            for name in names:
                moved = _largest_in_row(disturbed[name] - exact[name])
                spread[name] = np.maximum(spread[name], moved)
        if not (names := list(filter(fault, names))):
            return ""
    return fault(names[0])
