"""Whole Keras models, stock and fused."""
