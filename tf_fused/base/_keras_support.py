"""Refuses a Keras that the layers cannot stand on. The ops need no Keras, and never ask."""

from __future__ import annotations

import keras

# The stand-ins repeat what Keras's attention layers compute, down to their masks and windows.
_OLDEST = (3, 15)


def require_supported_keras() -> None:
    """Raises an `ImportError` if Keras is too old, or is not on its TensorFlow backend."""
    if tuple(map(int, keras.__version__.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise ImportError(
            f"tf_fused.layers, and tf_fused.fuse on a Keras model, need Keras {oldest} or later, "
            f"but Keras {keras.__version__} is installed. On Python 3.11 or later, run: "
            f"pip install 'keras>={oldest}'. The ops, and fuse on a function, work without that."
        )
    if keras.config.backend() != "tensorflow":
        raise ImportError(
            "tf_fused.layers and tf_fused.fuse need Keras's TensorFlow backend, but Keras runs on "
            f"{keras.config.backend()!r}. Set KERAS_BACKEND=tensorflow before importing Keras."
        )
