"""Measures one workload in one type: checks every contender, then times them in turns."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness import accuracy, ceilings, contenders
from benchmarks.harness.report import Row
from benchmarks.peers.peer import Peer
from benchmarks.workloads.jobs import Cost, Input
from benchmarks.workloads.workload import Workload
from tf_fused.self_check.memory import kilobytes, with_peak_megabytes

# A contender, and "forward", "both" or the name of one gradient.
_Key = tuple[str, str]

_OURS = (*contenders.FUSED, "other_build")

# Short calls are repeated within one sample, up to about this many seconds.
_SAMPLE_SECONDS = 0.005
# A call this short is warmed up before each sample, or it would pay for the turn before its own.
_SHORT_SECONDS = 0.02
# Quick workloads get up to three times the rounds, within this time.
_SPARE_SECONDS = 2.5
# Where a round takes longer than this, the calls that follow the warm-up count as the first round.
_LONG_ROUND_SECONDS = 1
# How many copies of its largest temporary a baseline holds at worst. Half types count as float32,
# which XLA widens them to.
_TEMPORARIES = 5


# From a number of repeats to the seconds that each of them took.
_Timer = Callable[[int], float]


def timer_of(call: Callable[[], Any]) -> _Timer:
    def sample(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    return sample


def median_seconds(timers: Mapping[_Key, _Timer], rounds: int) -> dict[_Key, float]:
    """Interleaved, so that a slow spell of the machine falls on all alike."""
    first = {}
    for key, timer in timers.items():
        timer(1)
        first[key] = timer(1)

    def is_hopeless(name: str, mode: str) -> bool:
        """A baseline this far behind the other decides no ratio, so one sample will do."""
        best = min(first.get((b, mode), math.inf) for b in contenders.BASELINES)
        return name in contenders.BASELINES and first[name, mode] > max(1, 2 * best)

    samples: dict[_Key, list[float]] = {key: [] for key in timers if not is_hopeless(*key)}
    start, done = time.perf_counter(), 0
    if sum(first.values()) > _LONG_ROUND_SECONDS:
        samples, done = {key: [first[key]] for key in samples}, 1
    while done < rounds or (done < 3 * rounds and time.perf_counter() - start < _SPARE_SECONDS):
        done += 1
        for key, times in samples.items():
            if key[0] == "ceiling" and done > rounds:
                continue
            if first[key] < _SHORT_SECONDS:
                timers[key](1)
            times.append(timers[key](max(1, int(_SAMPLE_SECONDS / first[key]))))
    # A ceiling is the best that the machine did meanwhile.
    return first | {
        key: min(times) if key[0] == "ceiling" else statistics.median(times)
        for key, times in samples.items()
    }


def _usable_bytes() -> int:
    """What is free, plus what this process holds and its allocators will reuse."""
    free = kilobytes("/proc/meminfo", "MemAvailable:")
    usable = 1024 * (free + kilobytes("/proc/self/status", "VmRSS:"))
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(usable, int(text)) if text.isdigit() else usable


def _tensor(spec: Input, dtype: tf.DType, random: tf.random.Generator) -> tf.Tensor:
    if spec.values is None:
        return tf.cast(random.normal(spec.shape, stddev=spec.scale), dtype)
    values = tf.constant(spec.values)
    return tf.cast(values, dtype) if values.dtype.is_floating else values


def _operands(
    specs: Sequence[Input], function: Callable[..., Any], dtype: tf.DType
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Random inputs, and a random upstream gradient for each result."""
    random = tf.random.Generator.from_seed(0)
    inputs = [_tensor(spec, dtype, random) for spec in specs]
    traced = tf.function(function, autograph=False).get_concrete_function(*inputs)
    results = tf.nest.flatten(traced.structured_outputs)
    return inputs, [tf.cast(random.normal(result.shape), dtype) for result in results]


class Measurement:
    def __init__(self, workload: Workload, dtype: tf.DType, threads: int, rounds: int) -> None:
        self._workload, self._dtype, self._threads, self._rounds = workload, dtype, threads, rounds
        self._inputs, self._upstreams = _operands(workload.job.inputs(), workload.fused, dtype)
        self._stock_operands = (self._inputs, self._upstreams)
        if workload.stock_inputs:
            self._stock_operands = _operands(workload.stock_inputs, workload.stock, dtype)
        self._trained = [i for i, spec in enumerate(workload.job.inputs()) if spec.trained]

    def rows(self, names: Sequence[str], peers: Mapping[str, Peer]) -> list[Row]:
        """`peers` has the process of each contender that runs outside this one."""
        job, dtype = self._workload.job, self._dtype
        rows = {x: Row(job.name, dtype.name, x, note=self._reason_to_skip(x)) for x in names}
        return self._measure(rows, {x: peer for x, peer in peers.items() if not rows[x].note})

    def _measure(self, rows: Mapping[str, Row], outside: Mapping[str, Peer]) -> list[Row]:
        workload = self._workload
        inside = [name for name in rows if name not in outside and not rows[name].note]
        entered = {name: self._make(name, self._trained) for name in inside}
        exact = accuracy.exact_results(workload, self._inputs, self._upstreams, self._trained)
        errors = self._check(entered, rows, exact)
        timers = {
            (name, mode): timer_of(getattr(contender, mode))
            for name, contender in entered.items()
            for mode in ("forward", "both")
        }
        for name, peer in outside.items():
            modes = self._enter_peer(peer, rows[name], exact)
            timers.update({(name, mode): functools.partial(peer.seconds, mode) for mode in modes})
        separate = workload.separate_gradients if "fused" in entered else ()
        for label, position in zip(separate, self._trained, strict=False):
            timers["fused", label] = timer_of(self._make("fused", [position]).both)
        loops = self._ceiling_loops()
        timers.update({("ceiling", name): timer_of(loop.run) for name, loop in loops.items()})
        seconds = median_seconds(timers, self._rounds)
        self._ceilings = {
            name: loop.amount / seconds["ceiling", name] for name, loop in loops.items()
        }

        for row in rows.values():
            self._fill(row, seconds)
        extra = [
            self._gradient_row(label, seconds, errors["fused"][len(self._upstreams) + i])
            for i, label in enumerate(separate)
        ]
        ceiling = Row(workload.job.name, self._dtype.name, "ceiling")
        ceiling.forward_gflops = (
            self._ceilings["flops"] / 1e9 if workload.job.forward().flops else None
        )
        ceiling.forward_gbs = self._ceilings["bytes"] / 1e9
        return [*rows.values(), *extra, ceiling]

    def _operands_of(self, name: str) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        return (self._inputs, self._upstreams) if name in _OURS else self._stock_operands

    def _make(self, name: str, trained: Sequence[int]) -> contenders.Contender:
        return contenders.make(name, self._workload, *self._operands_of(name), trained)

    def _enter_peer(self, peer: Peer, row: Row, exact: list[np.ndarray]) -> list[str]:
        """Prepares and checks it, and returns the modes in which it can be timed."""
        inputs, upstreams = ([x.numpy() for x in xs] for xs in self._operands_of(row.contender))
        peer.prepare(self._workload.job, inputs, upstreams, self._trained, self._threads)
        row.note = " / ".join(filter(None, dict.fromkeys(peer.forms.values()))) or None
        if not peer.forms:
            row.note = "has no form of this job"
        elif row.contender in _OURS or not self._workload.exact:
            checked = map(peer.results, peer.forms)
            row.error = max(max(accuracy.relative_errors(x, exact[: len(x)])) for x in checked)
            # Other libraries may round more often than we do.
            if not row.error <= 10 * accuracy.LIMITS[self._dtype.name]:
                row.note = "wrong, so not timed"
                return []
        return list(peer.forms)

    def _reason_to_skip(self, name: str) -> str | None:
        needed = _TEMPORARIES * self._workload.stock_temporary * max(4, self._dtype.size)
        # The allocator keeps what it has once held, so only part of the memory is a safe bet.
        if name not in _OURS and needed > 0.6 * _usable_bytes():
            return f"skipped: needs about {needed / 1e9:.0f} GB"
        return None

    def _check(
        self,
        entered: Mapping[str, contenders.Contender],
        rows: Mapping[str, Row],
        exact: list[np.ndarray],
    ) -> dict[str, list[float]]:
        """Fills in memory and error, and returns the error of each result and gradient."""
        workload = self._workload
        errors = {}
        for name, contender in entered.items():
            results, rows[name].peak_mb = with_peak_megabytes(contender.both)
            if name in contenders.FUSED or not workload.exact:
                errors[name] = accuracy.relative_errors(results, exact)
                rows[name].error = max(errors[name])
        limit = accuracy.LIMITS[self._dtype.name]
        for name in contenders.FUSED:
            if not all(error <= limit for error in errors.get(name, ())):
                job = f"{workload.job.name} in {self._dtype.name}, {name},"
                raise ArithmeticError(f"{job} has errors {errors[name]}, over {limit}")
        return errors

    def _ceiling_loops(self) -> dict[str, ceilings.Loop]:
        plain = "float64" if self._dtype == tf.float64 else "float32"
        dtype = self._dtype.name if self._workload.has_products else plain
        move = ceilings.memory_read if self._workload.only_reads else ceilings.memory_copy
        return {
            "flops": ceilings.multiply_adds(dtype, self._threads),
            "bytes": move(self._threads),
        }

    def _least_seconds(self, cost: Cost) -> float:
        moved = cost.elements_moved * self._dtype.size
        return max(cost.flops / self._ceilings["flops"], moved / self._ceilings["bytes"])

    def _fill(self, row: Row, seconds: Mapping[_Key, float]) -> None:
        workload = self._workload
        for mode, count in (("forward", 1), ("both", 2)):
            own = seconds.get((row.contender, mode))
            if own is None:
                return
            cost = sum((workload.job.forward(), workload.job.backward())[:count], Cost())
            figures = {"ms": 1e3 * own, "share": self._least_seconds(cost) / own}
            baselines = [seconds[b, mode] for b in contenders.BASELINES if (b, mode) in seconds]
            if baselines:
                figures["ratio"] = min(baselines) / own
            if workload.stock_inputs and row.contender not in _OURS:
                # It does other work than the costs describe.
                del figures["share"]
            elif workload.has_products:
                figures["gflops"] = cost.flops / own / 1e9
            else:
                figures["gbs"] = cost.elements_moved * self._dtype.size / own / 1e9
            for figure, value in figures.items():
                setattr(row, f"{mode}_{figure}", value)
        row.backward_ms = 1e3 * (seconds[row.contender, "both"] - seconds[row.contender, "forward"])

    def _gradient_row(self, label: str, seconds: Mapping[_Key, float], error: float) -> Row:
        own = seconds["fused", label] - seconds["fused", "forward"]
        flops = self._workload.job.backward().flops / len(self._trained)
        return Row(
            self._workload.job.name,
            self._dtype.name,
            f"fused, d{label} alone",
            backward_ms=1e3 * own,
            both_gflops=flops / own / 1e9 if own > 0 else None,
            error=error,
        )
