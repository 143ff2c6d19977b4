"""Where TensorFlow would place an op, and what hardware its stock ops would use there."""

from __future__ import annotations

import functools
from pathlib import Path

import tensorflow as tf

from tf_fused.base import _private

# The flag in /proc/cpuinfo for AMX in each type.
_AMX_FLAGS = {tf.bfloat16: "amx_bf16", tf.float16: "amx_fp16"}


def requested() -> tf.DeviceSpec:
    """What the enclosing `tf.device` asks for. Its fields are None where it does not say."""
    if tf.executing_eagerly():
        return _private.eager_device()
    # A graph's device scopes may be functions, so only an op can tell where it would land.
    device = tf.no_op(name="device_probe").device
    if not device:
        with tf.init_scope():
            if tf.executing_eagerly():
                return requested()
    return tf.DeviceSpec.from_string(device)


def softly_placed_type() -> str:
    """The type of device that a stock op would get. A GPU that is not there becomes the CPU."""
    device = requested()
    # This process cannot see the cards of another job.
    is_local_gpu = device.device_type == "GPU" and device.job in (None, "localhost")
    return default_type() if is_local_gpu or not device.device_type else device.device_type


def default_type() -> str:
    return "GPU" if _machine_has_gpu() and tf.config.get_visible_devices("GPU") else "CPU"


@functools.cache
def _machine_has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def stock_products_use_amx(dtype: tf.DType) -> bool:
    """Whether a product on the CPU would, if it were made now.

    TensorFlow's own kernels reach AMX through oneDNN, which the user may have turned off. XLA has
    another library for it, YNNPACK, and widens float16 before it multiplies.
    """
    if _AMX_FLAGS.get(dtype) not in _processor_flags():
        return False
    return dtype == tf.bfloat16 if _private.is_tracing_for_xla() else _private.uses_onednn()


@functools.cache
def _processor_flags() -> frozenset[str]:
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()


def grappler_lowers_precision() -> bool:
    """Whether TensorFlow's own mixed precision will narrow the stock products of this trace."""
    if tf.executing_eagerly():
        return False
    options = tf.config.optimizer.get_experimental_options().items()
    return any(value for name, value in options if name.startswith("auto_mixed_precision"))
