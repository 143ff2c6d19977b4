# The core, its tests and the op library, for the CPU. The Python package is built by setup.py.

load(
    "//:build_support/flags.bzl",
    "COMMON_FLAGS",
    "CPU_HOST_SOURCES",
    "CPU_KERNEL_SOURCES",
    "DESCRIPTION_SOURCES",
    "EXTENSION_SOURCES",
    "TENSORFLOW_LIBRARIES",
    "X86_INSTRUCTION_SETS",
)

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

config_setting(
    name = "x86_64",
    values = {"cpu": "k8"},
)

cc_library(
    name = "headers",
    hdrs = glob([
        "cc/core/**/*.h",
        "cc/host/*.h",
    ]),
)

[
    cc_library(
        name = "kernels_" + name,
        srcs = glob(
            EXTENSION_SOURCES.get(name, CPU_KERNEL_SOURCES),
            exclude = CPU_HOST_SOURCES,
        ),
        copts = COMMON_FLAGS + flags + ["-DTF_FUSED_ISA=" + name],
        linkstatic = True,
        tags = ["manual"],
        deps = [":headers"],
        alwayslink = True,
    )
    for name, flags in X86_INSTRUCTION_SETS.items()
]

cc_library(
    name = "core",
    srcs = glob(DESCRIPTION_SOURCES + CPU_HOST_SOURCES),
    copts = COMMON_FLAGS,
    linkopts = ["-pthread"],
    linkstatic = True,
    deps = [":headers"] + select({
        ":x86_64": [":kernels_" + name for name in X86_INSTRUCTION_SETS],
        "//conditions:default": [":kernels_baseline"],
    }),
    alwayslink = True,
)

cc_test(
    name = "core_test",
    srcs = glob(["cc/tests/*"]) + ["cc/tests/amx/emulator.cc"],
    copts = COMMON_FLAGS,
    linkstatic = True,
    deps = [":core"],
)

# Empty libraries with the names of TensorFlow's, whose symbols are found when it loads ours.
[
    cc_binary(
        name = name,
        linkopts = ["-Wl,-soname," + name],
        linkshared = True,
    )
    for name in TENSORFLOW_LIBRARIES
]

cc_binary(
    name = "libtf_fused_ops.so",
    srcs = glob([
        "cc/tf/*.cc",
        "cc/tf/*.h",
    ]),
    additional_linker_inputs = TENSORFLOW_LIBRARIES,
    copts = COMMON_FLAGS,
    linkopts = ["-Wl,--no-as-needed"] + ["$(location %s)" % name for name in TENSORFLOW_LIBRARIES],
    linkshared = True,
    deps = [
        ":core",
        "@tensorflow//:headers",
    ],
)

sh_test(
    name = "op_library_test",
    srcs = ["//build_support/bazel:load_test.sh"],
    args = ["$(location :libtf_fused_ops.so)"],
    data = [":libtf_fused_ops.so"],
)
