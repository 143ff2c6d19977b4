"""Where the distributed examples run: on the workers in TF_CONFIG, or in this process."""

from __future__ import annotations

import os

import tensorflow as tf
from absl import flags

_DEVICES = flags.DEFINE_integer(
    "cpu_devices", 1, "Without TF_CONFIG, mirror over this many logical CPUs.", lower_bound=1
)


def make_strategy() -> tf.distribute.Strategy:
    if os.environ.get("TF_CONFIG"):
        return tf.distribute.MultiWorkerMirroredStrategy()
    if _DEVICES.value == 1:
        return tf.distribute.get_strategy()
    devices = [tf.config.LogicalDeviceConfiguration()] * _DEVICES.value
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
