"""Finds the stock ops that one of ours can replace in a traced graph. See docs/architecture.md."""

from tf_fused.fusion.patterns import PATTERNS
from tf_fused.fusion.region import Region
from tf_fused.fusion.report import Report

__all__ = ["PATTERNS", "Region", "Report"]
