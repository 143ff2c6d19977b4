"""All that a pattern may ask about a graph."""

from __future__ import annotations

import dataclasses

from tf_fused.fusion.analysis.constants import Constants
from tf_fused.fusion.analysis.origins import Origins
from tf_fused.fusion.analysis.sizes import Sizes
from tf_fused.fusion.analysis.uses import Uses


@dataclasses.dataclass(frozen=True)
class Facts:
    # These three hold for the whole trace.
    constants: Constants
    sizes: Sizes
    origins: Origins
    # This holds at the end of one call.
    uses: Uses
