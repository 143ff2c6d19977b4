"""Decides whether a call runs a kernel of this package or stock TensorFlow."""
