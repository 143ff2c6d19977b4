"""Compiler flags. Bazel reads this as Starlark and native.py as Python, so it must be both."""

# The standard comes first: nvcc takes it itself, and hands only the rest to its host compiler.
COMMON_FLAGS = [
    "-std=c++17",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    "-ffp-contract=off",
    "-DNDEBUG",
    "-Wall",
    "-Wextra",
    # Aggregates here leave trailing fields to their defaults on purpose.
    "-Wno-missing-field-initializers",
]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = _AVX2 + ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# Oldest first, and linked in this order. Of an inline function that several of them share, the
# linker keeps the first copy, which is then one that all its callers' machines can run.
X86_INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_bf16": _AVX512 + ["-mavx512bf16"],
}

TENSORFLOW_DEFINES = ["_GLIBCXX_USE_CXX11_ABI=1", "EIGEN_MAX_ALIGN_BYTES=64"]

TENSORFLOW_HEADERS = [
    "include",
    "include/external/highwayhash",
    "include/external/farmhash_archive/src",
]

# The second holds XLA.
TENSORFLOW_LIBRARIES = ["libtensorflow_framework.so.2", "libtensorflow_cc.so.2"]
