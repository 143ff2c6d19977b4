"""The patterns that `fuse` applies. Where two have a site at one anchor, the earlier goes first."""

from tf_fused.fusion.patterns import attention, cross_entropy, experts

PATTERNS = (attention.PATTERN, cross_entropy.PATTERN, experts.PATTERN)
