"""What builds tf_fused. None of it is installed."""
