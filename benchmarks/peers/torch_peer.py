"""PyTorch as a peer on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.peers import torch_jobs
from benchmarks.peers.process import Form, Task


def _tensor(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def forms(task: Task) -> Iterator[Form]:
    torch.set_num_threads(task.threads)
    inputs = [_tensor(x).requires_grad_(i in task.trained) for i, x in enumerate(task.inputs)]
    upstreams = list(map(_tensor, task.upstreams))

    def results(version: torch_jobs.Version, mode: str) -> list[np.ndarray]:
        if mode == "both":
            tensors = torch_jobs.with_gradients(version.whole, inputs, upstreams)
        else:
            tensors = torch_jobs.results_of(version.whole, [x.detach() for x in inputs])
        return [x.double().numpy() for x in tensors]

    versions = torch_jobs.versions(task.job)
    # Where PyTorch has a fused kernel, the plain version would only use up time and memory.
    for name in versions.keys() - {"eager"} or {"eager"}:
        for mode, run in zip(("forward", "both"), versions[name].timed_calls(inputs), strict=True):
            yield Form(name, mode, run, functools.partial(results, versions[name], mode))
