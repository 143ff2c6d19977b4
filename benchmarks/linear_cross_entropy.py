"""Times tf_fused.linear_cross_entropy, forward and backward, beside its three bare products.

A call takes seconds, so this program has its own short loop. Every contender but `products` must
agree with the first.
"""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import accuracy, recording
from benchmarks.harness.contenders import finished, with_gradients
from benchmarks.harness.measure import timer_of
from benchmarks.harness.report import Row
from tf_fused.self_check.memory import with_peak_megabytes

_NAMES = ("fused", "fused_xla", "products", "stock", "xla", "reference", "reference_xla", "torch")

_TOKENS = flags.DEFINE_integer("tokens", 2048, "The rows of hidden.", lower_bound=1)
_CHANNELS = flags.DEFINE_integer("channels", 512, "The columns of hidden.", lower_bound=1)
_WORDS = flags.DEFINE_integer("words", 128_256, "The size of the vocabulary.", lower_bound=1)
_TRANSPOSED = flags.DEFINE_bool("transpose_kernel", False, "Whether the kernel is [V, C].")
_DTYPE = flags.DEFINE_enum("dtype", "float32", list(accuracy.LIMITS), "The type of both operands.")
_CONTENDERS = flags.DEFINE_list("contenders", "fused,products,stock,xla", f"Any of {_NAMES}.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed turns for each.", lower_bound=1)
flags.register_validator(
    _CONTENDERS, lambda names: names and set(names) <= set(_NAMES), f"must be among {_NAMES}"
)

# float16 needs one.
_LOSS_SCALE = 1024
# It returns the loss and both gradients.
_Step = Callable[[], list[Any]]


def _stock(hidden: tf.Tensor, kernel: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    logits = tf.matmul(hidden, kernel, transpose_b=_TRANSPOSED.value)
    logits = tf.cast(logits, tf.float32) if logits.dtype.size == 2 else logits
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def _bare_products(hidden: tf.Tensor, kernel: tf.Tensor) -> _Step:
    """On this package's matrix engine, each as one call. The logits stand for their gradient."""
    order = "vc" if _TRANSPOSED.value else "cv"

    @tf.function(autograph=False)
    def products(hidden: tf.Tensor, kernel: tf.Tensor) -> list[tf.Tensor]:
        logits = tf_fused.einsum(f"tc,{order}->tv", hidden, kernel)
        dhidden = tf_fused.einsum(f"tv,{order}->tc", logits, kernel)
        return [dhidden, tf_fused.einsum(f"tc,tv->{order}", hidden, logits)]

    return lambda: finished(products(hidden, kernel))


def _in_torch(hidden: tf.Tensor, kernel: tf.Tensor, labels: tf.Tensor) -> _Step:
    import torch
    from torch.nn import functional

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    dtype, targets = getattr(torch, _DTYPE.value), torch.tensor(labels.numpy()).long()
    x, w = (
        torch.tensor(tf.cast(t, tf.float64).numpy()).to(dtype).requires_grad_()
        for t in (hidden, kernel)
    )

    def step() -> list[Any]:
        logits = functional.linear(x, w if _TRANSPOSED.value else w.T)
        loss = functional.cross_entropy(logits.float() if dtype.itemsize == 2 else logits, targets)
        return [loss.detach(), *torch.autograd.grad(loss * _LOSS_SCALE, [x, w])]

    return step


def _step(name: str, hidden: tf.Tensor, kernel: tf.Tensor, labels: tf.Tensor) -> _Step:
    if name == "products":
        return _bare_products(hidden, kernel)
    if name == "torch":
        return _in_torch(hidden, kernel, labels)
    module = tf_fused if name.startswith("fused") else tf_fused.reference
    ours = functools.partial(module.linear_cross_entropy, transpose_kernel=_TRANSPOSED.value)
    both = with_gradients(_stock if name in ("stock", "xla") else ours, [0, 1])
    traced = tf.function(both, jit_compile=name.endswith("xla"), autograph=False)
    upstream = tf.constant(_LOSS_SCALE, tf.float64 if hidden.dtype == tf.float64 else tf.float32)
    return lambda: finished(traced([hidden, kernel, labels], [upstream]))


def _measure() -> list[Row]:
    tokens, channels, words = _TOKENS.value, _CHANNELS.value, _WORDS.value
    random = tf.random.Generator.from_seed(0)
    shape = [words, channels] if _TRANSPOSED.value else [channels, words]
    hidden = tf.cast(random.normal([tokens, channels]), _DTYPE.value)
    kernel = tf.cast(random.normal(shape, stddev=channels**-0.5), _DTYPE.value)
    labels = random.uniform([tokens], 0, words, tf.int32)
    steps = {name: _step(name, hidden, kernel, labels) for name in _CONTENDERS.value}

    peaks, expected = {}, None
    for name, step in steps.items():
        results, peaks[name] = (step(), None) if name == "torch" else with_peak_megabytes(step)
        if name == "products":
            continue
        # The kernel's gradient is too large to compare whole.
        sample = [results[0], results[1], results[2][:64]]
        sample = [np.asarray(x.double() if name == "torch" else x, np.float64) for x in sample]
        expected = expected or sample
        error = max(accuracy.relative_errors(sample, expected))
        if not error <= 10 * accuracy.LIMITS[_DTYPE.value]:
            raise ArithmeticError(f"{name} differs from the first contender by {error}")
        del results

    rounds = [{name: timer_of(steps[name])(1) for name in steps} for _ in range(_ROUNDS.value)]
    rows = []
    for name in steps:
        seconds = statistics.median(times[name] for times in rounds)
        row = Row(str(shape), _DTYPE.value, name, both_ms=1e3 * seconds, peak_mb=peaks[name])
        row.both_gflops = 6 * tokens * channels * words / seconds / 1e9
        rows.append(row)
    return rows


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"unexpected argument '{arguments[1]}'")
    with tf.device("CPU"), tf_fused.backend("native"):
        recording.record([_measure()])


if __name__ == "__main__":
    flags.adopt_module_key_flags(recording)
    app.run(main)
