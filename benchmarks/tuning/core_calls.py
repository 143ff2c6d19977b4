"""Calls the kernels of any build directly, with no TensorFlow in the process."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from absl import app

from benchmarks import ROOT
from benchmarks.workloads import workload_list
from benchmarks.workloads.core_ops import core_call
from benchmarks.workloads.jobs import Attention, BlockEinsum, Einsum, Input, Job, QkvProjection

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
# The shapes that attention's kernels are tuned on: small heads and short rows first.
TUNED = (
    "evoformer,msa_rows,triangle,extra_msa,odd_sizes,swin,bert,plain,padded,vit,t5,causal,prefill"
)

# A call of this size takes tens of milliseconds, and its tensors still overflow the caches.
_MOST_LOGITS = 1 << 24
_MOST_FLOPS = 1 << 34
# Parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


@dataclasses.dataclass(frozen=True)
class Pass:
    """The forward op or a gradient op, with its arguments as `_core.run` takes them."""

    op: str
    arguments: dict[str, Any]

    def run(self, core: Any, **options: Any) -> list[np.ndarray]:
        try:
            return core.run(self.op, self.arguments, **options)
        except ValueError as error:
            raise app.UsageError(f"{core.__file__} cannot run {self.op}: {error}") from error


def this_build() -> str:
    """The folder that `import tf_fused` would load the package from. That would load TensorFlow."""
    spec = importlib.util.find_spec("tf_fused")
    return str(Path(spec.origin).parents[1] if spec and spec.origin else ROOT)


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


def chosen_jobs(patterns: Sequence[str], whole_batch: bool) -> list[Job]:
    jobs = {job.name: job for job in (*workload_list.ALL, *workload_list.PROTEIN)}
    try:
        chosen = [jobs[name] for name in workload_list.matching(patterns, list(jobs))]
    except LookupError as error:
        raise app.UsageError(str(error)) from error
    return chosen if whole_batch else list(map(_with_a_short_batch, chosen))


def _with_a_short_batch(job: Job) -> Job:
    """Cuts the batch until a call is short enough to be repeated many times."""
    if isinstance(job, QkvProjection):
        size = int(job.batch * _MOST_FLOPS / job.forward().flops)
        return dataclasses.replace(job, batch=min(job.batch, max(1, size)))
    if not isinstance(job, Attention):
        return job
    axis = int(np.argmax(job.shape[:-3])) - len(job.shape)
    full = job.shape[axis]
    size = min(full, max(1, full * _MOST_LOGITS // math.prod(job.logits_shape)))

    def cut(shape: tuple[int, ...]) -> tuple[int, ...]:
        has_axis = len(shape) >= -axis and shape[axis] == full
        return (*shape[:axis], size, *shape[axis + 1 :]) if has_axis else shape

    biases = tuple(dataclasses.replace(bias, shape=cut(bias.shape)) for bias in job.biases)
    return dataclasses.replace(job, shape=cut(job.shape), biases=biases)


def gradients_of(job: Job) -> dict[str, list[int]]:
    """The trained inputs of each backward pass. An einsum's two gradients are separate products."""
    if isinstance(job, Einsum | BlockEinsum):
        return {"da": [0], "db": [1]}
    return {"backward": [i for i, given in enumerate(job.inputs()) if given.trained]}


def passes_of(job: Job, dtype: str, core: Any, **options: Any) -> dict[str, Pass]:
    """The forward pass, and then those of `gradients_of`. `options` go to `core.run`."""
    random = np.random.default_rng(0)
    call = core_call(job, np.asarray, *(_array(x, dtype, random) for x in job.inputs()))
    passes = {"forward": Pass(call.op, call.arguments)}
    outputs = passes["forward"].run(core, **options)
    upstreams = [_array(Input(x.shape), dtype, random) for x in outputs[: len(call.upstreams)]]
    arguments = call.gradient_arguments(outputs, upstreams)
    for name, trained in gradients_of(job).items():
        passes[name] = Pass(f"{call.op}Grad", arguments | {"skip": call.skipped(trained)})
    return passes


def _array(given: Input, dtype: str, random: np.random.Generator) -> np.ndarray:
    values = given.values
    if values is None:
        values = given.scale * random.standard_normal(given.shape, np.float32)
    if values.dtype.kind == "f":
        values = values.astype(np.float32 if given.always_float32 else DTYPES[dtype])
    # On a cache line, as TensorFlow's tensors are.
    memory = np.empty(values.nbytes + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    aligned[:] = values.ravel()
    return aligned.reshape(values.shape)
