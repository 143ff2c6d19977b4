"""What `python -m tf_fused` runs: one table of ops, which is checked and can be timed."""
