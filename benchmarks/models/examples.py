"""The parts of `examples/` that the benchmarks reuse. Those files import each other by name."""

import sys

from benchmarks import ROOT

sys.path.append(str(ROOT / "examples"))

import evoformer_block
import step_comparison
import vit_block
from step_comparison import Problem, Step

__all__ = ["Problem", "Step", "evoformer_block", "step_comparison", "vit_block"]
