"""Builds and runs the core's C++ tests under ASan and UBSan.

Usage: python -m build_support.sanitize [rounds]
"""

from __future__ import annotations

import subprocess
import sys

from build_support import native

# Scope checks would keep every vector of every inlined function in memory, and compile for long.
_FLAGS = [
    "-O1",
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-sanitize-address-use-after-scope",
]


def main(arguments: list[str]) -> int:
    build = native.Build(native.ROOT / "build/sanitized", _FLAGS)
    program = build.core_tests()
    build.run()
    return subprocess.run([str(program), *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
