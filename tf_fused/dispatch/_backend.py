"""The backend that the user has asked for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_NAMES = ("auto", "native", "reference")
_VARIABLE = "TF_FUSED_BACKEND"

# The names of the open `backend` blocks of all threads, oldest first. It is no stack, because
# threads may leave their blocks in any order.
_open_blocks: dict[object, str] = {}


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{source} is {name!r}, but must be one of {', '.join(_NAMES)}")
    return name


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses whether the ops that are called or traced in a `with` block run their kernels.

    The choice holds for all threads, and a trace keeps the backend that it was made with. Outside
    any block, the environment variable `TF_FUSED_BACKEND` decides, and its default is "auto".

    Args:
      name: "native" runs the kernels, or raises if the device has none. "reference" runs stock
        TensorFlow ops only. "auto" runs the kernels, except where the device has none for a call,
        where one failed its check on first use, and where stock ops should be faster, as with a
        GPU's tensor cores or a processor's AMX.

    Returns:
      A context manager.

    Raises:
      ValueError: On entering the block, if `name` is none of the three.

    >>> import tensorflow as tf
    >>> import tf_fused
    >>> x = tf.ones([1, 4, 2, 8])
    >>> with tf_fused.backend("reference"):
    ...     traced = tf.function(lambda: tf_fused.attention(x, x, x)).get_concrete_function()
    >>> any(op.type.startswith("TfFused") for op in traced.graph.get_operations())
    False
    """
    block = object()
    _open_blocks[block] = _checked(name, "backend name")
    try:
        yield
    finally:
        del _open_blocks[block]


def current_name() -> str:
    """The backend of the newest open `backend` block, or else that of the environment."""
    blocks = list(_open_blocks.values())
    return blocks[-1] if blocks else _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def is_native() -> bool:
    return current_name() == "native"


def is_reference() -> bool:
    return current_name() == "reference"
