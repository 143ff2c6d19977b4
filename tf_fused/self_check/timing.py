"""Times each op against stock TensorFlow, with and without XLA, and measures its memory."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import tf_fused
from tf_fused.self_check import calls, memory
from tf_fused.self_check.table import ROWS, Row, Shapes

# A GPU gets a larger batch, or the time would mostly be TensorFlow's overhead for a call.
_BATCH_FACTOR_ON_A_GPU = 8
# A sample repeats a short call for about this long, and then waits once for the device.
_SAMPLE_SECONDS = 0.02
_ROUNDS = 7
# The timing of one pass of an op stops after this long, but not before `_LEAST_ROUNDS`.
_SECONDS_FOR_A_PASS = 1.5
_LEAST_ROUNDS = 3

_LINE = "{:<22}{:<8}{:>8}{:>8}{:>8}{:>7}{:>9}{:>7}{:>7}  {}"
LEGEND = """\
ours: our kernels. stock, XLA: stock ops in tf.function, without and with jit_compile.
ratio: the faster of those two over ours. both: forward and backward.
Times are medians of interleaved rounds. Memory is the peak beyond the inputs, in TensorFlow's
allocator if that keeps count; "-" is too little to count. OOM: out of memory.
auto: what the default backend runs. block_einsum's baseline is the dense product."""


@dataclasses.dataclass
class Version:
    """One way to run one pass of an op, with its measured times and memory."""

    call: Callable[[], Any]
    repeats: int = 1
    samples: list[float] = dataclasses.field(default_factory=list)
    megabytes: float | None = None
    fits_in_memory: bool = True

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.samples else float("inf")

    def prepare(self, device: str) -> None:
        try:
            # The first call is not measured, because it also traces, compiles and tunes.
            self._run(1)
            seconds, self.megabytes = memory.with_peak_megabytes(lambda: self._run(1), device)
        except tf.errors.ResourceExhaustedError:
            self.fits_in_memory = False
        else:
            self.repeats = max(1, round(_SAMPLE_SECONDS / seconds))

    def sample(self) -> None:
        if self.fits_in_memory:
            self.samples.append(self._run(self.repeats))

    def _run(self, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats - 1):
            self.call()
        # A call may return before the device is done. Reading its result waits for the device.
        last = tf.nest.flatten(self.call())[-1]
        last[(0,) * last.shape.rank].numpy()
        return (time.perf_counter() - start) / repeats


def print_table(device: str, dtype: tf.DType | None) -> int:
    """Times every op on `device`, prints the table, and returns the number of ops that failed.

    `dtype` defaults to float32 on the CPU, and to float16 on a GPU.
    """
    is_cpu = device.startswith("CPU")
    dtype = dtype or (tf.float32 if is_cpu else tf.float16)
    factor = 1 if is_cpu else _BATCH_FACTOR_ON_A_GPU
    print(f"\n{device}: time and peak memory in {dtype.name}")
    print(f"{'':34}{' ms ':-^20}{'':12}{' MB ':-^18}")
    titles = ("ours", "stock", "XLA")
    print(_LINE.format("", "", *titles, "ratio", *titles, "auto"))
    failures = 0
    for row in ROWS:
        try:
            with tf.device(device):
                print(*_lines(row, row.timed_shapes(factor), dtype, device), sep="\n", flush=True)
        except tf.errors.OpError as fault:
            failures += 1
            print(f"{row.name:<22}FAILED: {type(fault).__name__}: {fault.message}")
    print("\nInputs:")
    for row in ROWS:
        print(f"{row.name:<22}{_describe(row.timed_shapes(factor))}")
    return failures


def _lines(row: Row, shapes: Shapes, dtype: tf.DType, device: str) -> list[str]:
    inputs = calls.random_tensors(shapes, dtype, seed=0)
    has_kernels = calls.runs_kernels(row, inputs, "native")
    choice = "kernels" if calls.runs_kernels(row, inputs, "auto") else "stock ops"
    lines = []
    with tf_fused.backend("native" if has_kernels else "auto"):
        for name, label, backward in ((row.name, "forward", False), ("", "both", True)):
            ours, *baselines = versions = _measure(row, inputs, backward, device)
            best = min(version.seconds for version in baselines)
            has_ratio = ours.samples and any(version.samples for version in baselines)
            times = [_figure(1e3 * x.seconds) if x.fits_in_memory else "OOM" for x in versions]
            sizes = [_figure(x.megabytes) if x.megabytes else "-" for x in versions]
            ratio = f"{best / ours.seconds:.2f}" if has_ratio else "-"
            note = "" if backward else choice if has_kernels else "no kernels"
            lines.append(_LINE.format(name, label, *times, ratio, *sizes, note).rstrip())
    return lines


def _measure(row: Row, inputs: Sequence[tf.Tensor], backward: bool, device: str) -> list[Version]:
    """Times and returns the op, the fastest stock version without XLA, and the fastest with it."""
    ours = functools.partial(row.call, tf_fused)
    upstreams = calls.upstreams_for(ours, inputs) if backward else []

    def version(function: Callable[..., Any], inputs: Sequence[tf.Tensor], xla: bool) -> Version:
        def step(inputs: Sequence[tf.Tensor], upstreams: Sequence[tf.Tensor]) -> Any:
            if backward:
                return calls.results_and_gradients(function, inputs, upstreams)
            return function(*inputs)

        traced = tf.function(step, jit_compile=xla, autograph=False)
        return Version(functools.partial(traced, inputs, upstreams))

    stock_inputs = row.to_stock_inputs(*inputs)
    groups = [[version(ours, inputs, xla=False)]]
    groups += [[version(f, stock_inputs, xla) for f in row.stock] for xla in (False, True)]
    everything = list(itertools.chain(*groups))
    for each in everything:
        each.prepare(device)
    deadline = time.perf_counter() + _SECONDS_FOR_A_PASS
    for done in range(_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        # The versions take turns, so that a slow spell of the machine affects all alike.
        for each in everything:
            each.sample()
    return [min(group, key=lambda each: each.seconds) for group in groups]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _describe(shapes: Shapes) -> str:
    return " ".join(f"[{','.join(map(str, shape))}]" for shape in shapes)
