"""Turns what users pass into tensors and attribute values, with errors that name the argument."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

# A tensor, a variable, a Keras variable, a NumPy array or a nested list of numbers.
TensorLike: TypeAlias = Any

FLOAT_TYPES = (tf.float32, tf.bfloat16, tf.float16, tf.float64)
INDEX_TYPES = (tf.int32, tf.int64)
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def accumulator_of(dtype: tf.DType) -> tf.DType:
    """Returns the accumulation type for `dtype`: the type in which its sums are added up."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def is_plain_data(value: TensorLike) -> bool:
    """Whether `value` is a number, a list or an array, which take the type of the other inputs."""
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return isinstance(value, (np.ndarray, np.generic, list, tuple, int, float))


def to_tensor(name: str, value: TensorLike, dtype: tf.DType | None = None) -> tf.Tensor:
    """Converts `value` to a tensor of known rank. Only plain data is converted to `dtype`."""
    if not isinstance(value, tf.Tensor):
        try:
            if dtype is not None and isinstance(value, (np.ndarray, np.generic)):
                if value.dtype.kind in "bcSUO":
                    raise TypeError(f"it has type {value.dtype}")
                value = np.asarray(value, dtype.as_numpy_dtype)
            value = tf.convert_to_tensor(value, dtype if is_plain_data(value) else None)
        except (TypeError, ValueError) as error:
            wanted = f"a {dtype.name} tensor" if dtype else "a tensor"
            raise TypeError(f"{name} cannot be converted to {wanted}: {error}") from error
    if value.shape.rank is None:
        raise ValueError(f"{name} has unknown rank, but needs a known one; use tf.ensure_shape")
    return value


def to_typed(
    name: str,
    value: TensorLike,
    allowed: tuple[tf.DType, ...],
    plain_type: tf.DType | None = None,
) -> tf.Tensor:
    """Converts `value` to a tensor of an `allowed` type. Plain data becomes `plain_type`."""
    tensor = to_tensor(name, value, plain_type)
    if tensor.dtype not in allowed:
        names = " or ".join(dict.fromkeys(dtype.name for dtype in allowed))
        raise TypeError(f"{name} has type {tensor.dtype.name}, but must be {names}")
    return tensor


def to_floats(values: Mapping[str, TensorLike]) -> list[tf.Tensor]:
    """Converts the named values to tensors of one float type.

    That is the type of the tensors among them, else that of the first float array, else float32.
    """
    tensors = {name: to_tensor(name, x) for name, x in values.items() if not is_plain_data(x)}
    if tensors:
        leader = next(iter(tensors))
        dtype = tensors[leader].dtype
        if dtype not in FLOAT_TYPES:
            raise TypeError(f"{leader} has type {dtype.name}, but must be {_FLOAT_NAMES}")
        for name, tensor in tensors.items():
            if tensor.dtype != dtype:
                raise TypeError(
                    f"{name} has type {tensor.dtype.name}, but must have the type of {leader}, "
                    f"{dtype.name}"
                )
    else:
        present = [x.dtype.name for x in values.values() if hasattr(x, "dtype")]
        floats = (t for name in present for t in FLOAT_TYPES if t.name == name)
        dtype = next(floats, tf.float32)
    return [
        tensors[name] if name in tensors else to_tensor(name, x, dtype)
        for name, x in values.items()
    ]


def to_numbers(values: Mapping[str, TensorLike]) -> list[tf.Tensor]:
    """Like `to_floats`, but also takes integer and complex tensors, and complex arrays."""
    values = {name: x if is_plain_data(x) else to_tensor(name, x) for name, x in values.items()}
    leaders = [name for name, x in values.items() if isinstance(x, tf.Tensor)] or [
        name for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind == "c"
    ]
    dtype = tf.as_dtype(values[leaders[0]].dtype) if leaders else tf.float32
    if not (dtype.is_integer or dtype.is_complex):
        return to_floats(values)
    # A float array is not cast to an integer type, since it would lose its fractions.
    kinds = "iufc" if dtype.is_complex else "iu"
    tensors = []
    for name, x in values.items():
        if isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in kinds:
            x = tf.constant(x.astype(dtype.as_numpy_dtype))
        tensors.append(to_tensor(name, x, None if hasattr(x, "dtype") else dtype))
        if tensors[-1].dtype != dtype:
            raise TypeError(
                f"{name} has type {tensors[-1].dtype.name}, but must have the type of "
                f"{leaders[0]}, {dtype.name}"
            )
    return tensors


def to_index(name: str, value: TensorLike) -> tf.Tensor:
    if is_plain_data(value) and not any(map(tf.is_tensor, tf.nest.flatten(value))):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise TypeError(f"{name} cannot be converted to a tensor: {error}") from error
        # An empty list has no type of its own, and NumPy calls it float.
        if array.size == 0 or (array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64)):
            value = array.astype(np.int64)
    return to_typed(name, value, INDEX_TYPES)


def to_sequence(name: str, value: Any, expected: str) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be {expected}")
    return list(value)


def numbered(name: str, values: list[Any]) -> dict[str, Any]:
    """Names the entries of a list argument, leaving out those that are None."""
    return {f"{name}[{i}]": value for i, value in enumerate(values) if value is not None}


def to_real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a Python number")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}, but must be finite")
    return float(value)


def to_soft_cap(value: Any) -> str:
    """Converts a soft cap to the op's string attribute, which is empty for no cap."""
    if value is not None and to_real("soft_cap", value) <= 0:
        raise ValueError(f"soft_cap is {value}, but must be over 0, or None for no cap")
    return "" if value is None else repr(float(value))


def to_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a Python bool")
    return bool(value)


def to_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a Python int")
    return int(value)


def to_positive_int(name: str, value: Any) -> int:
    if not 0 < to_int(name, value) < 2**63:
        raise ValueError(f"{name} is {value}, but must be a positive 64-bit integer")
    return int(value)


def to_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a string")
    return value
