"""Flags and sources. Bazel reads this as Starlark and native.py as Python, so it must be both."""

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
    "avx512_bf16": _AVX512 + ["-mavx512bf16", "-DTF_FUSED_EXTENDS=avx512"],
    # Its tile instructions are inline assembly, which needs no flag.
    "amx_bf16": _AVX512 + ["-mavx512bf16", "-DTF_FUSED_EXTENDS=avx512_bf16", "-DTF_FUSED_AMX"],
}

# The core's sources, by how they are compiled. A new op's files are found by these patterns.
DESCRIPTION_SOURCES = ["cc/core/base/*.cc", "cc/core/ops/*/*.cc"]
CPU_HOST_SOURCES = [
    "cc/core/cpu/caches.cc",
    "cc/core/cpu/context.cc",
    "cc/core/cpu/dispatch.cc",
    "cc/core/cpu/extensions/amx/permission.cc",
    "cc/core/cpu/matmul/route.cc",
    "cc/core/cpu/routes.cc",
]

# Once for each instruction set that is no extension, but for those of the list above.
CPU_KERNEL_SOURCES = [
    "cc/core/cpu/*.cc",
    "cc/core/cpu/matmul/**/*.cc",
    "cc/core/ops/*/cpu/**/*.cc",
]

# An extension compiles only what multiplies bfloat16: see cc/core/cpu/extensions/hand_over.h.
_PRODUCT_SOURCES = [
    "cc/core/cpu/extensions/hand_over.cc",
    "cc/core/cpu/matmul/engine.cc",
    "cc/core/cpu/matmul/epilogue.cc",
    "cc/core/cpu/matmul/pack.cc",
    "cc/core/cpu/matmul/packed.cc",
    "cc/core/cpu/table.cc",
    "cc/core/ops/attention/cpu/**/*.cc",
    "cc/core/ops/block_einsum/cpu/*.cc",
    "cc/core/ops/einsum/cpu/*.cc",
    "cc/core/ops/expert_matmul/cpu/*.cc",
    "cc/core/ops/linear_cross_entropy/cpu/*.cc",
    "cc/core/ops/qkv_projection/cpu/*.cc",
]
_ON_VECTORS = [
    "cc/core/cpu/matmul/batch_lanes.cc",
    "cc/core/cpu/matmul/microkernel.cc",
    "cc/core/cpu/matmul/thin/dot_tiles.cc",
    "cc/core/cpu/matmul/thin/row_updates.cc",
    "cc/core/ops/additive_scores/cpu/*.cc",
]
EXTENSION_SOURCES = {
    "avx512_bf16": _PRODUCT_SOURCES + _ON_VECTORS,
    "amx_bf16": _PRODUCT_SOURCES + ["cc/core/cpu/extensions/amx/microkernel.cc"],
}

CUDA_SOURCES = ["cc/core/cuda/**/*.cu", "cc/core/ops/*/cuda/*.cu"]

TENSORFLOW_DEFINES = ["_GLIBCXX_USE_CXX11_ABI=1", "EIGEN_MAX_ALIGN_BYTES=64"]

TENSORFLOW_HEADERS = [
    "include",
    "include/external/highwayhash",
    "include/external/farmhash_archive/src",
]

# The second holds XLA.
TENSORFLOW_LIBRARIES = ["libtensorflow_framework.so.2", "libtensorflow_cc.so.2"]
