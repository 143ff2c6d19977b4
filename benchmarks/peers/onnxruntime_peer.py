"""ONNX Runtime as a peer: the forward pass of attention, by each of its fused ops that fits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from benchmarks.peers.inference_attention import Arranged, heads_joined, suits
from benchmarks.peers.process import Form, Task

onnxruntime.disable_telemetry_events()

_CONTRIB = "com.microsoft"


def _session_of(
    task: Task, node: onnx.NodeProto, inputs: Sequence[np.ndarray | None], caches: Mapping[str, int]
) -> Callable[[], Any]:
    """Each of `caches` is an output that shares the memory of the input at that position."""
    given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    node.input.extend("" if x is None else f"x{i}" for i, x in enumerate(inputs))
    describe = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [node],
        "attention",
        [
            describe(n, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in given.items()
        ],
        [describe(name, onnx.TensorProto.FLOAT, None) for name in node.output],
    )
    opsets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid(_CONTRIB, 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = task.threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in given.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in node.output:
        if name in caches:
            binding.bind_ortvalue_output(name, values[f"x{caches[name]}"])
        else:
            binding.bind_output(name)

    # The binding does not keep the inputs' memory alive.
    def run(_: Any = values) -> Any:
        session.run_with_iobinding(binding)
        return binding

    return run


def _form(
    task: Task,
    tensors: Arranged,
    op: str,
    inputs: Sequence[np.ndarray | None],
    caches: Mapping[str, int] | None = None,
    **attributes: Any,
) -> Form:
    domain = "" if op == "Attention" else _CONTRIB
    outputs = ["y", *["present_key", "present_value"] * (op == "GroupQueryAttention")]
    node = onnx.helper.make_node(op, [], outputs, domain=domain, **attributes)
    run = _session_of(task, node, inputs, caches or {})

    def results() -> list[np.ndarray]:
        y = run().get_outputs()[0].numpy()
        if y.ndim == 3:
            y = y.reshape(*y.shape[:2], tensors.query.shape[1], -1).swapaxes(1, 2)
        return tensors.restore(y)

    return Form(op, "forward", run, results)


def _grouped(task: Task) -> Form:
    """This op is causal, with the last query at the last key. A cache is updated in place."""
    t = Arranged(task, folds=False)
    (batch, heads, queries, _), (_, key_heads, keys, _) = t.query.shape, t.key.shape
    new = [heads_joined(x[:, :, keys - queries :]) for x in (t.key, t.value)]
    cache = [t.key, t.value] if keys > queries else [None, None]
    lengths = [np.full(batch, keys - 1, np.int32), np.array([keys], np.int32)]
    return _form(
        task,
        t,
        "GroupQueryAttention",
        [heads_joined(t.query), *new, *cache, *lengths],
        {"present_key": 3, "present_value": 4} if keys > queries else None,
        num_heads=heads,
        kv_num_heads=key_heads,
    )


def forms(task: Task) -> Iterator[Form]:
    if not suits(task):
        return
    t = Arranged(task)
    causal = int(t.job.causal)
    # Neither op broadcasts a term along the queries.
    logits = t.query.shape[2], t.key.shape[2]
    terms = [np.broadcast_to(x, (*x.shape[:2], *logits)).copy() for x in t.summed_terms()]
    yield _form(task, t, "Attention", [t.query, t.key, t.value, *terms], is_causal=causal)
    if t.query.shape[1] == t.key.shape[1]:
        hiding = [t.key_lengths] if t.key_lengths is not None else [None, *terms]
        inputs = [heads_joined(t.query), t.key, t.value, None, *hiding]
        options = {"num_heads": t.query.shape[1], "unidirectional": causal}
        yield _form(task, t, "MultiHeadAttention", inputs, **options)
    if not terms and (causal or t.job.shape[-3] == 1):
        yield _grouped(task)
