"""Recognises Keras objects without importing Keras. If one exists, Keras is imported already."""

from __future__ import annotations

import operator
import sys


def is_keras3_layer(value: object) -> bool:
    return _is_instance(value, "keras", "layers.Layer")


def is_keras2_layer(value: object) -> bool:
    return _is_instance(value, "tf_keras", "layers.Layer")


def is_keras_layer(value: object) -> bool:
    return is_keras3_layer(value) or is_keras2_layer(value)


def is_keras3_tensor(value: object) -> bool:
    return _is_instance(value, "keras", "KerasTensor")


def is_keras2_tensor(value: object) -> bool:
    return _is_instance(value, "tf_keras", "__internal__.KerasTensor")


def _is_instance(value: object, package: str, path: str) -> bool:
    module = sys.modules.get(package)
    return module is not None and isinstance(value, operator.attrgetter(path)(module))
