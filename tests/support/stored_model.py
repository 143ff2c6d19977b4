"""A SavedModel of every op. Run this with a new folder to record one; never replace an old one."""

import sys
from pathlib import Path

import checks
import numpy as np
import op_table
import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import op_def_registry

RECORDED = sorted((checks.ROOT / "tests/data").glob("saved_model_*"))


def operands(case):
    inputs, upstreams, _ = checks.prepare(case, tf.float32)
    return inputs, upstreams


def export(folder, function_of):
    """One function for each op, traced for any sizes. `function_of(case)` takes a flat list."""
    module = tf.Module()
    for name, case in op_table.ONE_OF_EACH.items():
        function, tensors = function_of(case)
        specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in tensors]
        setattr(module, name, tf.function(function, input_signature=[specs], autograph=False))
    tf.saved_model.save(module, str(folder))


def forward(case):
    return lambda xs: tf.nest.flatten(case.fused(*xs)), operands(case)[0]


def forward_and_backward(case):
    inputs, upstreams = operands(case)
    count = len(inputs)
    return lambda xs: checks.run(case.fused, xs[:count], xs[count:]), inputs + upstreams


def write_values(folder):
    """Each function's inputs, upstream gradients and exact results, in files named after it."""
    for name, case in op_table.ONE_OF_EACH.items():
        groups = zip(("input", "upstream", "exact"), checks.prepare(case, tf.float32), strict=True)
        arrays = {f"{kind}_{i}": x for kind, group in groups for i, x in enumerate(group)}
        np.savez_compressed(Path(folder, name), **arrays)


def read_values(file):
    with np.load(file) as arrays:
        return [
            [x for name, x in arrays.items() if name.startswith(kind)]
            for kind in ("input", "upstream", "exact")
        ]


def native_ops_in(folder):
    model = saved_model_pb2.SavedModel.FromString(Path(folder, "saved_model.pb").read_bytes())
    functions = model.meta_graphs[0].graph_def.library.function
    return {node.op for f in functions for node in f.node_def if node.op.startswith("TfFused")}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    export(folder, forward_and_backward)
    write_values(folder)
    definitions = op_def_pb2.OpList(op=map(op_def_registry.get, sorted(native_ops_in(folder))))
    (folder / "definitions.pbtxt").write_text(str(definitions))
