"""setuptools' PEP 517 backend, asking for TensorFlow only if the user has none.

Listing TensorFlow as a plain build requirement would build against the newest one, and then
upgrade the user's to match.
"""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from build_support import native, tensorflow_installation

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    # Fails now, and not after TensorFlow has been downloaded.
    native.find_compiler()
    return tensorflow_installation.build_requirements()


get_requires_for_build_editable = get_requires_for_build_wheel
