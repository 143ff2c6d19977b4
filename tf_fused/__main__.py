"""Describes the build and the machine, and checks every op on every visible device."""

from __future__ import annotations

import argparse
import sys

import tensorflow as tf

from tf_fused.self_check import machine, timing, values


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tf_fused", description=__doc__)
    parser.add_argument(
        "--time",
        action="store_true",
        help="also time each op against stock TensorFlow, and measure its memory",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the type to time (default: float32 on the CPU, and float16 on a GPU)",
    )
    arguments = parser.parse_args()
    if arguments.dtype and not arguments.time:
        parser.error("--dtype needs --time")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    tf.get_logger().setLevel("ERROR")
    for key, value in machine.describe().items():
        print(f"{key}: {value}")
    devices = [device.name.removeprefix("/device:") for device in tf.config.list_logical_devices()]
    # Where a GPU runs stock ops for lack of a kernel, TF32 would fail the check of values.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    failures = sum(map(values.print_table, devices))
    if arguments.time:
        # TF32 is TensorFlow's default, so the stock versions are timed with it.
        tf.config.experimental.enable_tensor_float_32_execution(True)
        dtype = tf.as_dtype(arguments.dtype) if arguments.dtype else None
        failures += sum(timing.print_table(device, dtype) for device in devices)
        print(f"\n{timing.LEGEND}")
    print(f"\n{failures} checks failed." if failures else "\nAll checks passed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
