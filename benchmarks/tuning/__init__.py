"""Programs for tuning a kernel. They call the core directly, and never import TensorFlow."""
