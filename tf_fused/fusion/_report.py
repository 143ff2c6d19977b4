"""What `fusion_report` returns."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Entry:
    """One softmax between two products."""

    name: str
    fused: bool
    # For a site that stays stock, the step that stopped it.
    reason: str = ""


class Report(list[Entry]):
    def __repr__(self) -> str:
        if not self:
            return "No softmax stands between two products."
        rows = [("Site", "Fused", "Reason")]
        rows += [(x.name, "yes" if x.fused else "no", x.reason) for x in self]
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(
            f"{name:<{width}}  {fused:<5}  {why}".rstrip() for name, fused, why in rows
        )
