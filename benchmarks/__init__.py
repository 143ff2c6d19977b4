"""The benchmarks. `python -m benchmarks` lists their commands."""

from pathlib import Path

# The clone that holds this package.
ROOT = Path(__file__).resolve().parents[1]
