"""What `fusion_report` returns."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Entry:
    """The outcome for one site: a group of stock ops that computes what one of our ops does."""

    # The name of the site's main op in the graph.
    name: str
    fused: bool
    # For a site that stays stock, what stopped it.
    reason: str = ""
    # The `kind` of the pattern that found it.
    kind: str = dataclasses.field(kw_only=True)
    # Whether it stays stock because that should be faster, which calls for no warning.
    is_for_speed: bool = dataclasses.field(default=False, kw_only=True)


class Report(list[Entry]):
    """A list with an `Entry` for each site. It prints as a table."""

    # Whether a pattern examined any ops, even ones that only resemble a site and get no entry.
    saw_candidates = False

    def __repr__(self) -> str:
        if not self:
            return "There is no site to fuse."
        rows = [("Site", "Fused", "Kind", "Reason")]
        rows += [(x.name, "yes" if x.fused else "no", x.kind, x.reason) for x in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
