"""Calls the attention kernels of any build directly, with no TensorFlow in the process."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import workload_list
from absl import app
from jobs import Attention, Input

THIS_BUILD = str(Path(__file__).resolve().parent.parent)
# The shapes that the kernels are tuned on: small heads and short rows first.
TUNED = (
    "evoformer,msa_rows,triangle,extra_msa,odd_sizes,swin,bert,plain,padded,vit,t5,causal,prefill"
)

# A call of this many logits takes tens of milliseconds, and its tensors still overflow the caches.
_MOST_LOGITS = 1 << 24
# Parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def load_core(clone: str, label: str) -> Any:
    """The `_core` module of a built clone, under a name of its own."""
    files = list(Path(clone, "tf_fused").glob("_core.*.so"))
    spec = importlib.util.spec_from_file_location(f"{label}._core", files[0]) if files else None
    if not (spec and spec.loader):
        raise app.UsageError(f"{clone} is not a built clone: it has no tf_fused/_core.*.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def keep_freed_memory() -> None:
    """Results then reuse pages, whose first touch would take a varying share of each call."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def chosen_jobs(patterns: Sequence[str]) -> list[Attention]:
    jobs = {job.name: job for job in workload_list.of_kind(Attention)}
    try:
        return [_with_a_short_batch(jobs[x]) for x in workload_list.matching(patterns, list(jobs))]
    except LookupError as error:
        raise app.UsageError(str(error)) from error


def _with_a_short_batch(job: Attention) -> Attention:
    """Cuts the longest leading axis, until a call is short enough to be repeated many times."""
    axis = int(np.argmax(job.shape[:-3])) - len(job.shape)
    full = job.shape[axis]
    size = min(full, max(1, full * _MOST_LOGITS // math.prod(job.logits_shape)))

    def cut(shape: tuple[int, ...]) -> tuple[int, ...]:
        has_axis = len(shape) >= -axis and shape[axis] == full
        return (*shape[:axis], size, *shape[axis + 1 :]) if has_axis else shape

    biases = tuple(dataclasses.replace(bias, shape=cut(bias.shape)) for bias in job.biases)
    return dataclasses.replace(job, shape=cut(job.shape), biases=biases)


def calls_of(job: Attention, core: Any, **options: Any) -> dict[str, functools.partial[Any]]:
    """The forward and the backward kernel in float32. `options` go to `core.run`."""
    inputs = job.inputs()
    query, key, value, *terms = (_array(given, i) for i, given in enumerate(inputs))
    biases, mask = job.split(tuple(terms))
    forward = {
        "query": query,
        "key": key,
        "value": value,
        "biases": list(biases),
        "mask": [] if mask is None else [mask],
        "causal": job.causal,
        "dropout_rate": repr(job.dropout_rate),
        "seed": [np.array(job.seed)],
    }
    output, statistics = core.run("Attention", forward, **options)
    backward = {
        **forward,
        "output": output,
        "statistics": statistics,
        "upstream": query[::-1].copy(),
    }
    backward["skip"] = [i for i, given in enumerate(inputs[: 3 + len(biases)]) if not given.trained]
    return {
        "forward": functools.partial(core.run, "Attention", forward, **options),
        "backward": functools.partial(core.run, "AttentionGrad", backward, **options),
    }


def _array(given: Input, seed: int) -> np.ndarray:
    if given.values is None:
        values = np.random.default_rng(seed).standard_normal(given.shape, np.float32)
    else:
        values = given.values if given.values.dtype == bool else given.values.astype(np.float32)
    # On a cache line, as TensorFlow's tensors are.
    memory = np.empty(values.nbytes + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    aligned[:] = values.ravel()
    return aligned.reshape(values.shape)
