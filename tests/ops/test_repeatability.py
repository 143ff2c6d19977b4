"""The same bits on every run and for every thread count."""

import checks
import hiding_rows
import op_table
import pytest
import tensorflow as tf

from tf_fused import _core
from tf_fused.base import _library


@pytest.fixture
def recorded_calls(monkeypatch):
    """Each raw op call as (core op, arguments, outputs)."""
    calls = []

    def record(name, raw_op):
        def recording(**arguments):
            outputs = raw_op(**arguments)
            core_name = name.removeprefix("tf_fused_").title().replace("_", "")
            arrays = tf.nest.map_structure(lambda x: x.numpy() if tf.is_tensor(x) else x, arguments)
            calls.append((core_name, arrays, tf.nest.flatten(outputs)))
            return outputs

        return recording

    for name, raw_op in vars(_library.raw_ops).copy().items():
        if name.startswith("tf_fused_") and not name.endswith("_eager_fallback"):
            monkeypatch.setattr(_library.raw_ops, name, record(name, raw_op))
    return calls


@pytest.mark.sweep(at_most=24)
@checks.every_type
@checks.every_case(op_table.LARGE)
def test_any_thread_count_gives_the_same_bits(case, dtype, recorded_calls):
    assert_threads_change_nothing(case, checks.inputs_of(case, dtype), recorded_calls)


@checks.every_type
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_also_with_an_infinity_that_few_queries_see(spoiled, dtype, recorded_calls):
    case = op_table.LARGE["attention_partly_hidden"]
    inputs = checks.inputs_of(case, dtype)
    late = (tf.range(512) == 500)[:, None, None]
    inputs[spoiled] = tf.where(late, tf.constant(float("inf"), dtype), inputs[spoiled])
    assert_threads_change_nothing(case, inputs, recorded_calls)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_also_where_only_some_rows_weigh_their_hidden_keys(seed, recorded_calls):
    case = op_table.as_case(hiding_rows.drawn(seed))
    dtype = tf.bfloat16 if seed % 2 else tf.float32
    assert_threads_change_nothing(case, checks.inputs_of(case, dtype), recorded_calls)


def assert_threads_change_nothing(case, inputs, recorded_calls):
    upstreams = checks.upstreams_for(tf.nest.flatten(case.fused(*inputs)), inputs[0].dtype)
    recorded_calls.clear()
    checks.run(case.fused, inputs, upstreams)
    assert len(recorded_calls) == 2
    for op, arguments, outputs in recorded_calls:
        for isa in _core.available_isas():
            alone = _core.run(op, arguments, isa=isa, threads=1)
            for threads in (2, 5, 64):
                assert checks.same_bits(_core.run(op, arguments, isa=isa, threads=threads), alone)
            if isa == _core.active_isa():
                assert checks.same_bits(outputs[: len(alone)], alone)


@pytest.mark.sweep(at_most=12)
@checks.every_case(op_table.LARGE)
def test_twenty_runs_give_the_same_bits(case):
    inputs, upstreams = checks.operands(case, tf.float32)
    first = checks.run(case.fused, inputs, upstreams)
    for _ in range(19):
        assert checks.same_bits(checks.run(case.fused, inputs, upstreams), first)
