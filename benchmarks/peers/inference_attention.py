"""An attention job's tensors as inference engines like them, arranged before any timing."""

from __future__ import annotations

import functools
import math

import numpy as np

from benchmarks.peers.process import Task
from benchmarks.workloads.jobs import VERY_NEGATIVE, Attention


def suits(task: Task) -> bool:
    job = task.job
    return isinstance(job, Attention) and not job.dropout_rate and task.inputs[0].dtype == "float32"


class Arranged:
    """`query`, `key` and `value` are `[B, H, L, D]`.

    With `folds`, the heads of a group become rows where that changes nothing.
    """

    def __init__(self, task: Task, folds: bool = True) -> None:
        assert isinstance(task.job, Attention)
        self.job = job = task.job
        self.query, self.key, self.value = (
            heads_first(x.reshape(-1, *x.shape[-3:])) for x in task.inputs[:3]
        )
        self._biases, self._mask = job.split(tuple(task.inputs[3:]))
        if folds and not job.causal and not job.biases:
            self.query = self.query.reshape(*self.key.shape[:2], -1, job.shape[-1])

    @property
    def key_lengths(self) -> np.ndarray | None:
        return None if self._mask is None else self._mask.sum(-1, dtype=np.int32).ravel()

    def terms(self) -> list[np.ndarray]:
        """The biases, and the mask as one more. Each has rank 4."""
        hiding = [] if self._mask is None else [np.float32(VERY_NEGATIVE) * ~self._mask]
        return [self._with_one_batch_axis(term) for term in (*self._biases, *hiding)]

    def summed_terms(self) -> list[np.ndarray]:
        terms = self.terms()
        return [functools.reduce(np.add, terms)] if terms else []

    def restore(self, output: np.ndarray) -> list[np.ndarray]:
        """From the layout of `query`."""
        queries, heads, size = self.job.shape[-3:]
        return [output.reshape(-1, heads, queries, size).swapaxes(1, 2).reshape(self.job.shape)]

    def _with_one_batch_axis(self, term: np.ndarray) -> np.ndarray:
        if math.prod(term.shape[:-3]) > 1:
            term = np.broadcast_to(term, (*self.job.shape[:-3], *term.shape[-3:]))
        return np.ascontiguousarray(term.reshape(-1, *term.shape[-3:]))


def heads_first(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.swapaxes(1, 2))


def heads_joined(x: np.ndarray) -> np.ndarray:
    """`[B, H, L, D]` as `[B, L, H * D]`."""
    return heads_first(x).reshape(x.shape[0], x.shape[2], -1)
