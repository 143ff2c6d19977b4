"""What nvcc reports of the kernels. It needs no GPU."""

import re

import pytest

from build_support import cuda, native

ENTRY = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill",
    re.S,
)


@pytest.fixture(scope="module")
def kernels():
    """The mangled name, the architecture and the bytes of local memory of each."""
    build = native.Build(native.ROOT / "build/native")
    objects = build.cuda_kernels(cuda.find_toolkit(native.find_compiler(), required=True))
    build.run()
    report = "".join((build.folder / path).with_suffix(".log").read_text() for path in objects)
    return [
        (name, arch, int(stack) + int(spill)) for name, arch, stack, spill in ENTRY.findall(report)
    ]


@pytest.mark.parametrize("architecture", cuda.ARCHITECTURES)
@pytest.mark.parametrize("head_size", [32, 64])
def test_attention_does_not_spill(kernels, architecture, head_size):
    tiling = re.compile(rf"AttentionTiling.*Li{head_size}E")
    local = [size for name, arch, size in kernels if arch == architecture and tiling.search(name)]
    # Four kernels in three types.
    assert local == [0] * 12
