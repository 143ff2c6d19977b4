"""Raw ops, given valid calls that are then damaged. A crash here ends the whole test run.

TF_FUSED_FUZZ_EFFORT multiplies the number of calls.
"""

import faulthandler
import functools
import itertools
import math
import os
import random

import checks
import numpy as np
import op_table
import pytest
import tensorflow as tf

import tf_fused
from tf_fused.base._library import raw_ops

EFFORT = int(os.environ.get("TF_FUSED_FUZZ_EFFORT", "1"))
NAMES = [name for name in dir(raw_ops) if name.startswith("tf_fused_") and "fallback" not in name]
REFUSALS = (TypeError, ValueError, tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError)
INTEGERS = [0, 1, 2, 3, 5, -1, 2**30, 2**31, 2**62, -(2**63)]
TEXTS = ["", "nan", "1e999", "-1", "1", "0.5", "...,...", "ii,i->", "ab,bc->ad", "a,b->ab", "\xff,"]


@functools.cache
def valid_calls():
    """By raw op, the arguments of every call that the op table's small cases make."""
    calls = {name: [] for name in NAMES}

    def recording(name, raw_op):
        def record(**arguments):
            calls[name].append({key: x for key, x in arguments.items() if key != "name"})
            return raw_op(**arguments)

        return record

    with pytest.MonkeyPatch.context() as patch, tf_fused.backend("native"):
        for name in NAMES:
            patch.setattr(raw_ops, name, recording(name, getattr(raw_ops, name)))
        for case in op_table.SMALL.values():
            checks.run(case.fused, *checks.prepare(case, tf.float32)[:2])
    return calls


def resized(tensor, shape):
    return tf.constant(np.resize(tensor.numpy(), shape))


def damaged_tensor(tensor, draw):
    shape = tensor.shape.as_list()
    axis = draw.randint(0, len(shape))
    kind = draw.choice(["size", "size", "rank", "drop", "type", "values"])
    if kind == "type":
        return tf.cast(tensor, draw.choice([*checks.FLOAT_TYPES, tf.int32, tf.int64, tf.bool]))
    if kind == "values":
        choices = [np.nan, np.inf, -np.inf, 0, 1e30] if tensor.dtype.is_floating else INTEGERS
        values = np.reshape(draw.choices(choices, k=int(tf.size(tensor))), shape)
        return tf.constant(values.astype(tensor.dtype.as_numpy_dtype))
    inserted = [] if kind == "drop" else [draw.choice([0, 1, 2, 7])]
    return resized(tensor, shape[:axis] + inserted + shape[axis + (kind != "rank") :])


def damaged(value, draw):
    if isinstance(value, list):
        kind = draw.choice(["entry", "entry", "shorter", "longer"]) if value else "number"
        if kind == "entry":
            i = draw.randrange(len(value))
            return [*value[:i], damaged(value[i], draw), *value[i + 1 :]]
        return {"shorter": value[1:], "longer": value + value[:1], "number": [draw.randrange(4)]}[
            kind
        ]
    if tf.is_tensor(value):
        return damaged_tensor(value, draw)
    if isinstance(value, tf.DType):
        return draw.choice(checks.FLOAT_TYPES)
    if isinstance(value, bool):
        return not value
    return draw.choice(TEXTS if isinstance(value, str) else INTEGERS)


def with_one_size_changed_everywhere(arguments, draw):
    """Such a call often stays valid, and so reaches the kernel."""
    old, new = draw.randint(1, 6), draw.choice([0, 1, 9])

    def change(x):
        return resized(x, [new if n == old else n for n in x.shape]) if tf.is_tensor(x) else x

    return tf.nest.map_structure(change, arguments)


def damaged_calls(name, count):
    draw = random.Random(name)
    for _ in range(count):
        arguments = dict(draw.choice(valid_calls()[name]))
        if draw.random() < 0.3:
            yield with_one_size_changed_everywhere(arguments, draw)
            continue
        keys = sorted(arguments)
        for key in draw.sample(keys, draw.randint(1, min(2, len(keys)))):
            arguments[key] = damaged(arguments[key], draw)
        yield arguments


def outcome(function, arguments):
    """The results, or None if the call is refused."""
    try:
        return [x.numpy() for x in tf.nest.flatten(function(**arguments))]
    except REFUSALS:
        return None


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_call_is_refused_or_repeatable(name):
    raw_op, refused = getattr(raw_ops, name), set()
    for arguments in damaged_calls(name, 200 * EFFORT):
        results = outcome(raw_op, arguments)
        refused.add(results is None)
        assert results is None or checks.same_bits(results, outcome(raw_op, arguments)), arguments
    assert refused == {False, True}


@pytest.mark.parametrize("name", NAMES)
def test_xla_treats_a_damaged_call_alike(name):
    raw_op = getattr(raw_ops, name)

    def compiled(**arguments):
        # With ranks unknown while tracing, it is the compiler that must notice.
        flat = tf.nest.flatten(arguments)
        tensors = {i: x for i, x in enumerate(flat) if tf.is_tensor(x)}

        def call(given):
            filled = [given.get(i, x) for i, x in enumerate(flat)]
            return raw_op(**tf.nest.pack_sequence_as(arguments, filled))

        specs = {i: tf.TensorSpec(None, x.dtype) for i, x in tensors.items()}
        return tf.function(call, [specs], autograph=False, jit_compile=True)(tensors)

    refused = set()
    for arguments in damaged_calls(name, 20 * EFFORT):
        eager, xla = outcome(raw_op, arguments), outcome(compiled, arguments)
        refused.add(xla is None)
        assert (eager is None) == (xla is None), arguments
        assert eager is None or checks.same_bits(eager, xla), arguments
    assert refused == {False, True}


def hollow_calls(name):
    """One or two sizes become 0 everywhere and another 2^40, if the tensors then stay small."""
    for arguments in valid_calls()[name]:
        flat = tf.nest.flatten(arguments)
        tensors = {i: x for i, x in enumerate(flat) if tf.is_tensor(x)}
        sizes = sorted({n for x in tensors.values() for n in x.shape})
        for *emptied, enlarged in itertools.product(sizes, repeat=3):
            new = {enlarged: 1 << 40} | dict.fromkeys(emptied, 0)
            shapes = {i: [new.get(n, n) for n in x.shape] for i, x in tensors.items()}
            vast = [shape for shape in shapes.values() if 1 << 40 in shape]
            if emptied[0] > emptied[1] or not vast:
                continue
            if all(0 in shape and math.prod(filter(None, shape)) < 1 << 55 for shape in vast):
                filled = [resized(x, shapes[i]) if i in shapes else x for i, x in enumerate(flat)]
                yield tf.nest.pack_sequence_as(arguments, filled)


@pytest.mark.slow
def test_empty_tensors_take_no_time_however_vast_their_other_sizes():
    def small_results(raw_op, arguments):
        try:
            traced = tf.function(lambda: raw_op(**arguments), autograph=False)
            results = tf.nest.flatten(traced.get_concrete_function().structured_outputs)
        except REFUSALS:
            return False
        return all(x.shape.num_elements() < 1 << 20 for x in results)

    accepted = set()
    # A kernel that walks such a size would run for hours, and cannot be interrupted.
    faulthandler.dump_traceback_later(300, exit=True)
    try:
        for name in NAMES:
            raw_op = getattr(raw_ops, name)
            for arguments in hollow_calls(name):
                if small_results(raw_op, arguments) and outcome(raw_op, arguments) is not None:
                    accepted.add(name.removeprefix("tf_fused_"))
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert {"attention", "attention_grad", "additive_scores_grad", "einsum"} <= accepted
