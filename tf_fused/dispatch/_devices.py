"""Where TensorFlow would place an op, and what hardware its stock ops would use there."""

from __future__ import annotations

import functools
from pathlib import Path

import tensorflow as tf

from tf_fused.base import _private

# The flag in /proc/cpuinfo for AMX in each type.
_AMX_FLAGS = {tf.bfloat16: "amx_bf16", tf.float16: "amx_fp16"}


def requested() -> tf.DeviceSpec:
    """The device that the enclosing `tf.device` asks for. A field that it leaves open is None."""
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
    """The type of device that a stock op would get. A missing device becomes the default one."""
    device = requested()
    if not device.device_type:
        return default_type()
    # This process cannot see the devices of another job.
    is_local = device.job in (None, "localhost")
    if is_local and (device.device_type == "GPU" or _is_a_missing_cpu(device)):
        return default_type()
    return device.device_type


def _is_a_missing_cpu(device: tf.DeviceSpec) -> bool:
    """Whether `device` is a CPU whose number does not exist.

    Inside `tf.device("GPU:1")`, a plain "CPU" inherits the number and means CPU:1.
    """
    if device.device_type != "CPU" or not device.device_index:
        return False
    host = tf.config.list_physical_devices("CPU")[0]
    return device.device_index >= len(tf.config.get_logical_device_configuration(host) or [host])


def default_type() -> str:
    """The type of device that a stock op gets outside any `tf.device`."""
    return "GPU" if _machine_has_gpu() and tf.config.get_visible_devices("GPU") else "CPU"


@functools.cache
def _machine_has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def stock_products_use_amx(dtype: tf.DType) -> bool:
    """Whether a stock product of this type, made now on the CPU, would run on AMX.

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
