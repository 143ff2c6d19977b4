"""Times tf_fused.expert_matmul against what the machine can do, beside PyTorch's loop over experts.

The ceiling of many tokens is a dense product with as many multiply-adds, on this package's engine
or in stock ops, whichever is faster. That of a few tokens, as in decoding, is the rate of reading
memory. Every result must first agree with the reference's.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import accuracy, ceilings, recording
from benchmarks.harness.contenders import Contender, finished, with_gradients
from benchmarks.harness.measure import median_seconds, timer_of
from benchmarks.harness.report import Row

_TOKENS = flags.DEFINE_integer("tokens", 4096, "How many tokens are many.", lower_bound=1)
_KERNEL = flags.DEFINE_list("kernel", "512,1024", "C and M for many tokens.")
_DECODING_KERNEL = flags.DEFINE_list("decoding_kernel", "2048,768", "C and M in decoding.")
_SHARED = flags.DEFINE_bool("shared_rows", True, "Whether a token's experts read one row of x.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", list(accuracy.LIMITS), "The type of the operands.")
_TORCH = flags.DEFINE_bool("torch", True, "Whether to time PyTorch too.")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "The least number of timed turns.", lower_bound=1)
for _flag in _KERNEL, _DECODING_KERNEL:
    flags.register_validator(
        _flag,
        lambda sizes: len(sizes) == 2 and all(size.isdigit() and int(size) for size in sizes),
        "must be two positive sizes",
    )

_MODES = "forward", "both"
_THREADS = len(os.sched_getaffinity(0))


@dataclasses.dataclass(frozen=True)
class Mixture:
    choices: int
    experts: int

    def __str__(self) -> str:
        return f"{self.choices} of {self.experts}"

    def even(self, tokens: int) -> np.ndarray:
        """Each token has different experts, as from a router."""
        scores = np.random.default_rng(0).random((tokens, self.experts))
        return np.argsort(scores)[:, : self.choices]

    def half_on_one(self, tokens: int) -> np.ndarray:
        index = 1 + Mixture(self.choices, self.experts - 1).even(tokens)
        index.flat[::2] = 0
        return index

    def in_rotation(self, tokens: int) -> list[np.ndarray]:
        """Indices for calls in a cycle. An expert returns only after all others have been read."""
        order = np.random.default_rng(0).permutation(self.experts)
        slots = np.resize(order, np.lcm(self.experts, tokens * self.choices))
        return list(slots.reshape(-1, tokens, self.choices))


_MIXTURES = Mixture(2, 8), Mixture(8, 64)
_DECODING_MIXTURE, _DECODING_TOKENS = Mixture(8, 64), (1, 2, 3, 4)


def _random(*shape: int) -> tf.Tensor:
    return tf.cast(tf.random.normal(shape), _DTYPE.value)


def _rows(tokens: int, choices: int, channels: int) -> tf.Tensor:
    return _random(tokens, 1 if _SHARED.value else choices, channels)


def _in_tensorflow(function: Callable[..., Any], inputs: list[Any], upstream: Any) -> Contender:
    """The first two inputs are trained."""
    forward = tf.function(function, autograph=False)
    both = tf.function(with_gradients(function, [0, 1]), autograph=False)
    return Contender(lambda: finished(forward(*inputs)), lambda: finished(both(inputs, [upstream])))


def _to_torch(tensor: tf.Tensor) -> Any:
    import torch

    wide = tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
    return torch.from_numpy(wide.numpy()).to(getattr(torch, _DTYPE.value))


def _loop_over_experts(x: Any, kernels: Sequence[Any], index: Any) -> Any:
    """In PyTorch. Counting the experts' loads is part of the call."""
    from benchmarks.peers import torch_jobs

    loads = index.flatten().bincount(minlength=len(kernels)).tolist()
    return torch_jobs.loop_over_experts(x, kernels, index, loads)


def _in_torch(inputs: list[tf.Tensor], upstream: tf.Tensor) -> Contender:
    """Each kernel is a parameter of its own, so no time goes into stacking their gradients."""
    import torch

    x, index = _to_torch(inputs[0]).requires_grad_(), torch.from_numpy(inputs[2].numpy())
    kernels, dy = [kernel.requires_grad_() for kernel in _to_torch(inputs[1])], _to_torch(upstream)

    def both() -> list[Any]:
        y = _loop_over_experts(x, kernels, index)
        return [y.detach(), *torch.autograd.grad(y, [x, *kernels], dy, materialize_grads=True)]

    return Contender(torch.no_grad()(lambda: [_loop_over_experts(x, kernels, index)]), both)


def _check(name: str, results: list[Any], expected: list[tf.Tensor]) -> None:
    if name == "torch":
        results = [x.double().numpy() for x in results]
        results[2:] = [np.stack(results[2:])] if results[2:] else []
    error = max(accuracy.relative_errors(results, [np.asarray(x, np.float64) for x in expected]))
    if not error <= 10 * accuracy.LIMITS[_DTYPE.value]:
        raise ArithmeticError(f"{name} differs from the reference by {error}")


def _time_many_tokens(mixture: Mixture, tokens: int, channels: int, outputs: int) -> list[Row]:
    x, slots = _rows(tokens, mixture.choices, channels), tokens * mixture.choices
    kernels = _random(mixture.experts, channels, outputs)
    upstream = _random(tokens, mixture.choices, outputs)
    dense = [_random(slots, channels), kernels[0]], tf.reshape(upstream, [slots, outputs])
    contenders = {
        "our dense": _in_tensorflow(functools.partial(tf_fused.einsum, "tc,cm->tm"), *dense),
        "stock dense": _in_tensorflow(lambda a, b: a @ b, *dense),
    }
    routings = {"even": mixture.even(tokens), "half on one": mixture.half_on_one(tokens)}
    for routing, index in routings.items():
        inputs = [x, kernels, tf.constant(index)]
        expected = _in_tensorflow(tf_fused.reference.expert_matmul, inputs, upstream).both()
        own = {"fused": _in_tensorflow(tf_fused.expert_matmul, inputs, upstream)}
        if _TORCH.value:
            own["torch"] = _in_torch(inputs, upstream)
        for name, contender in own.items():
            _check(name, contender.both(), expected)
            contenders[f"{name}, {routing}"] = contender
    timers = {(k, m): timer_of(getattr(x, m)) for m in _MODES for k, x in contenders.items()}
    medians = median_seconds(timers, _ROUNDS.value)
    dense_seconds = {m: min(medians["our dense", m], medians["stock dense", m]) for m in _MODES}
    gigaflops = 2 * slots * channels * outputs / 1e9

    def row_of(routing: str, name: str) -> Row:
        forward, both = (medians[f"{name}, {routing}", mode] for mode in _MODES)
        return Row(
            f"{mixture}, {routing}",
            _DTYPE.value,
            name,
            forward_ms=1e3 * forward,
            both_ms=1e3 * both,
            forward_share=dense_seconds["forward"] / forward,
            both_share=dense_seconds["both"] / both,
            forward_gflops=gigaflops / forward,
            both_gflops=3 * gigaflops / both,
        )

    return [row_of(routing, name) for routing in routings for name in own]


def _time_decoding(tokens: int, kernels: tf.Tensor, torch_kernels: Sequence[Any]) -> list[Row]:
    mixture, (_, channels, outputs) = _DECODING_MIXTURE, kernels.shape
    x, indices = _rows(tokens, mixture.choices, channels), mixture.in_rotation(tokens)
    traced = tf.function(lambda index: tf_fused.expert_matmul(x, kernels, index), autograph=False)
    ours = itertools.cycle(map(tf.constant, indices))
    calls = {"fused": lambda: finished(traced(next(ours)))}
    if _TORCH.value:
        import torch

        rows, theirs = _to_torch(x), itertools.cycle(map(torch.from_numpy, indices))
        calls["torch"] = lambda: [_loop_over_experts(rows, torch_kernels, next(theirs))]
    for name, call in calls.items():
        _check(name, call(), [tf_fused.reference.expert_matmul(x, kernels, indices[0])])

    def in_whole_cycles(call: Callable[[], Any]) -> Callable[[int], float]:
        return lambda repeats: timer_of(call)(repeats * len(indices))

    timers = {(name, ""): in_whole_cycles(call) for name, call in calls.items()}
    read = ceilings.memory_read(_THREADS)
    seconds = median_seconds(timers | {("ceiling", ""): timer_of(read.run)}, _ROUNDS.value)
    chosen_bytes = len(np.unique(indices[0])) * channels * outputs * kernels.dtype.size
    return [
        Row(
            f"{mixture}, decoding {tokens}",
            _DTYPE.value,
            name,
            forward_ms=1e3 * seconds[name, ""],
            forward_share=chosen_bytes / read.amount * seconds["ceiling", ""] / seconds[name, ""],
            forward_gbs=chosen_bytes / seconds[name, ""] / 1e9,
        )
        for name in calls
    ]


def _measure() -> list[Row]:
    print(f"{tf_fused.build_info()['isa']}, {_THREADS} threads. Pairs are forward / both.\n")
    rows = []
    for mixture in _MIXTURES:
        rows += _time_many_tokens(mixture, _TOKENS.value, *map(int, _KERNEL.value))
    kernels = _random(_DECODING_MIXTURE.experts, *map(int, _DECODING_KERNEL.value))
    torch_kernels = list(_to_torch(kernels)) if _TORCH.value else []
    for tokens in _DECODING_TOKENS:
        rows += _time_decoding(tokens, kernels, torch_kernels)
    return rows


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"unexpected argument '{arguments[1]}'")
    if _TORCH.value:
        if not importlib.util.find_spec("torch"):
            raise app.UsageError("PyTorch is missing: pip install torch, or pass --notorch")
        import torch

        torch.set_num_threads(_THREADS)
    # Every case has functions of its own, which TensorFlow takes for retracing.
    tf.get_logger().setLevel("ERROR")
    tf.random.set_seed(0)
    with tf.device("CPU"), tf_fused.backend("native"):
        recording.record([_measure()])


if __name__ == "__main__":
    flags.adopt_module_key_flags(recording)
    app.run(main)
