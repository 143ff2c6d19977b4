"""Keras's private functions that read and set a tensor's mask, for which it has no public API."""

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

__all__ = ["get_keras_mask", "set_keras_mask"]
