"""Commands for those who work on tf_fused. None of this is installed."""
