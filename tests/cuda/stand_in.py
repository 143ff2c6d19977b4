"""What the checks of the GPU glue share. They run on the stand-in driver of `driver/`."""

import ctypes
import dataclasses

import checks
import op_table
import tensorflow as tf

from tf_fused.dispatch import _choose, _first_use

_take_launches = ctypes.CDLL("libcuda.so.1").TakeLaunches
_take_launches.restype = ctypes.c_char_p

ATTENTION = op_table.attention((2, 9, 2, 16), biases=[(2, 9, 9)], causal=True)


@dataclasses.dataclass(frozen=True)
class Launch:
    # One of our ops, or "stock".
    name: str
    device: str
    stream: str


def launches():
    """Those since the last call."""
    return [Launch(*line.split()) for line in _take_launches().decode().splitlines()]


def our_launches():
    return [launch for launch in launches() if launch.name != "stock"]


def start_afresh():
    _first_use._faults.clear()
    _choose._warn_once.cache_clear()
    launches()


def assert_right(case, dtype, runner):
    """The stand-in's stock kernels do nothing, so all but `runner` stays on the CPU."""

    def anywhere(*arguments):
        with tf.device(None):
            results = runner(*arguments)
        return [tf.constant(x.numpy()) for x in results]

    with tf.device("CPU"):
        checks.assert_matches_oracle(case, dtype, runner=anywhere)


def runner(device=None, mode="eager"):
    def run(function, inputs, upstreams):
        def step(inputs, upstreams):
            return checks.run(function, inputs, upstreams)

        if mode != "eager":
            step = tf.function(step, jit_compile=mode == "xla", autograph=False)
        with tf.device(device):
            return step(inputs, upstreams)

    return run


def attend_on_cpu(*inputs):
    with tf.device("CPU"):
        return ATTENTION.fused(*inputs)
