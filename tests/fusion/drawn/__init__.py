"""Draws programs from a grammar, and checks what `fuse` promises on each.

`python -m tests.fusion.drawn --first=0 --count=10000` runs a range of seeds. A new pattern adds a
module like `attention`, and its name to `check.GRAMMARS`.
"""
