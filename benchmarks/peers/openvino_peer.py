"""OpenVINO as a peer: the forward pass of attention, as one op and as plain ops that it fuses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

from benchmarks.peers.inference_attention import Arranged, suits
from benchmarks.peers.process import Form, Task
from benchmarks.workloads.jobs import VERY_NEGATIVE


def _form(
    name: str,
    task: Task,
    tensors: Arranged,
    build: Callable[..., Any],
    inputs: Sequence[np.ndarray],
) -> Form:
    parameters = [ops.parameter(x.shape, np.float32) for x in inputs]
    # Left to itself, it computes in bfloat16 where the processor can.
    options = {"INFERENCE_NUM_THREADS": task.threads, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Model(build(*parameters), parameters)
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()

    def run() -> Any:
        return request.infer(list(inputs), share_inputs=True, share_outputs=True)[0]

    return Form(name, "forward", run, lambda: tensors.restore(run()))


def _plain(query: Any, key: Any, value: Any, *terms: Any) -> Any:
    logits = ops.matmul(query, key, False, True)
    for term in terms:
        logits = ops.add(logits, term)
    return ops.matmul(ops.softmax(logits, -1), value, False, False)


def forms(task: Task) -> Iterator[Form]:
    if not suits(task):
        return
    t = Arranged(task)
    _, heads, queries, size = t.query.shape
    key, value = (np.repeat(x, heads // x.shape[1], 1) for x in (t.key, t.value))

    def fused(*inputs: Any) -> Any:
        return ops.scaled_dot_product_attention(*inputs, causal=t.job.causal)

    yield _form("fused op", task, t, fused, [t.query, key, value, *t.summed_terms()])
    operands = [t.query * np.float32(size**-0.5), key, value]
    if t.job.causal:
        operands.append(np.triu(np.full((1, 1, queries, queries), VERY_NEGATIVE, np.float32), 1))
    yield _form("plain ops", task, t, _plain, [*operands, *t.summed_terms()])
    if len(t.terms()) > 1:
        yield _form("plain ops, two biases", task, t, _plain, [*operands, *t.terms()])
