"""Keras has no public way to read or to set the mask that a tensor carries."""

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

__all__ = ["get_keras_mask", "set_keras_mask"]
