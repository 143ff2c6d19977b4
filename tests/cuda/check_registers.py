"""What nvcc makes of the kernels. It needs no GPU."""

import re

import machine_code
import pytest

from build_support import cuda, native

ENTRY = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill",
    re.S,
)
# Two products of 16 queries, 64 keys and 64 channels, in pieces of 16 x 8 x 16.
MMAS_IN_A_TILE = 64

every_architecture = pytest.mark.parametrize("architecture", cuda.ARCHITECTURES)


@pytest.fixture(scope="module")
def objects():
    build = native.Build(native.ROOT / "build/native")
    paths = build.cuda_kernels(cuda.find_toolkit(native.find_compiler(), required=True))
    build.run()
    return [build.folder / path for path in paths]


def local_bytes(objects, architecture, pattern):
    """Of each kernel whose mangled name has the pattern."""
    report = "".join(path.with_suffix(".log").read_text() for path in objects)
    return [
        int(stack) + int(spill)
        for name, arch, stack, spill in ENTRY.findall(report)
        if arch == architecture and re.search(pattern, name)
    ]


@every_architecture
@pytest.mark.parametrize("head_size", [32, 64, 128])
def test_attention_does_not_spill(objects, architecture, head_size):
    # Four kernels in three types.
    assert local_bytes(objects, architecture, rf"AttentionTiling.*Li{head_size}E") == [0] * 12


@every_architecture
def test_the_product_does_not_spill(objects, architecture):
    # Four tiles in three types.
    assert local_bytes(objects, architecture, "TiledProduct") == [0] * 12


@every_architecture
def test_the_forward_main_loop_has_at_most_8_instructions_for_each_mma(objects, architecture):
    (path,) = (x for x in objects if "attention/cuda/forward." in x.as_posix())
    counts = {}
    for name, code in machine_code.kernels_in(path, architecture).items():
        if found := re.search(r"AttentionTiling.*?(B?Float16)ELi64E", name):
            # The shortest is the loop over whole tiles, without biases or dropout.
            loops = (x for x in machine_code.loops_of(code) if x.count("HMMA") == MMAS_IN_A_TILE)
            counts[found[1]] = min(map(len, loops)) / MMAS_IN_A_TILE
    print(counts)
    assert len(counts) == 2 and max(counts.values()) <= 8
