"""Checks contenders, times them in turns, and reports their times."""
