"""Lets a program that runs as a file, such as `python benchmarks/einsum.py`, import its package."""

import sys
from pathlib import Path

# At the end, so that an installed tf_fused comes before the clone's, which may not be built.
sys.path.append(str(Path(__file__).resolve().parents[1]))
