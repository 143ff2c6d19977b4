workspace(name = "tf_fused")

load("//build_support/bazel:tensorflow.bzl", "installed_tensorflow")

installed_tensorflow(name = "tensorflow")

# Bazel 6 would download these two, only to forward to rules that it has built in.
local_repository(
    name = "rules_cc",
    path = "build_support/bazel/rules_cc",
)

local_repository(
    name = "rules_java",
    path = "build_support/bazel/rules_java",
)
