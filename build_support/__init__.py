"""What pip and Bazel need to build tf_fused. None of it is installed."""
