"""All that a pattern may ask about a graph."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tf_fused.fusion.analysis.constants import Constants
from tf_fused.fusion.analysis.origins import Origins
from tf_fused.fusion.analysis.sizes import Sizes
from tf_fused.fusion.analysis.uses import Uses


@dataclasses.dataclass(frozen=True)
class Facts:
    """The analyses of a graph, as a pattern's `match` gets them."""

    # These three hold for the whole trace.
    constants: Constants
    sizes: Sizes
    origins: Origins
    # This one holds only at the end of the call that is being rewritten.
    uses: Uses

    def fixed_number(self, tensor: tf.Tensor) -> float | None:
        """The one number that fills `tensor`, if no gradient is lost by using it instead."""
        number = self.constants.number(tensor)
        return float(number) if number is not None and self.uses.is_fixed(tensor) else None
