"""A repository of the headers of the TensorFlow that `python3` imports."""

load("//:build_support/flags.bzl", "TENSORFLOW_DEFINES", "TENSORFLOW_HEADERS")

_FIND = "from build_support import tensorflow_installation as t; print(t.require().root)"

_BUILD = """
cc_library(
    name = "headers",
    hdrs = glob(["include/**"], exclude = ["include/external/**"]) +
           glob([folder + "/**" for folder in {folders}[1:]]),
    defines = {defines},
    includes = {folders},
    visibility = ["//visibility:public"],
)
"""

def _implementation(context):
    workspace = context.path(Label("//:WORKSPACE")).dirname
    found = context.execute(["python3", "-c", _FIND], working_directory = str(workspace))
    if found.return_code:
        fail(found.stderr)
    context.symlink(found.stdout.strip() + "/include", "include")
    context.file("BUILD", _BUILD.format(folders = TENSORFLOW_HEADERS, defines = TENSORFLOW_DEFINES))

installed_tensorflow = repository_rule(_implementation, environ = ["PATH"], local = True)
