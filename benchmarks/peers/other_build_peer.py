"""The named workloads on whichever tf_fused comes first on the path, to compare two builds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from absl import flags

import tf_fused
from benchmarks import run_all
from benchmarks.harness import contenders, program
from benchmarks.peers.process import Form, Task


def _as_arrays(run: Callable[[], list[tf.Tensor]]) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in run()]


def forms(task: Task) -> Iterator[Form]:
    flags.FLAGS.mark_as_parsed()
    program.use_threads(task.threads)
    inputs, upstreams = (list(map(tf.constant, x)) for x in (task.inputs, task.upstreams))
    for workload in run_all.workloads():
        if workload.job != task.job:
            continue
        with tf.device("CPU"), tf_fused.backend("native"):
            contender = contenders.make("fused", workload, inputs, upstreams, task.trained)
            for mode in ("forward", "both"):
                run = getattr(contender, mode)
                yield Form("", mode, run, functools.partial(_as_arrays, run))
