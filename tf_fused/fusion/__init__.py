"""Rewrites a graph while it is traced, so that our ops replace stock ones.

*Stock* ops are TensorFlow's own, as the user's program made them. A *site* is a group of them that
computes what one of our ops does. Its *anchor* is its last op, which gives its result. Its *core*
is the op that names it in the report, such as a softmax.

A `Pattern` finds the sites of one kind, and reads each into a `Plan` or a `Refusal`. A `Region`
surrounds a fused call, and applies the patterns when that call ends. docs/architecture.md has more.
"""

from tf_fused.fusion.patterns import PATTERNS
from tf_fused.fusion.region import Region
from tf_fused.fusion.report import Report

__all__ = ["PATTERNS", "Region", "Report"]
