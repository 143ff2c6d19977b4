"""Builds the op library and the pybind11 module against the user's TensorFlow."""

import json
import re
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support import cuda, native, tensorflow_installation

OP_LIBRARY = "tf_fused._op_library"
PYTHON_MODULE = "tf_fused._core"


class BuildNative(build_ext):
    def build_extensions(self) -> None:
        tensorflow = tensorflow_installation.require()
        print(f"Building against {tensorflow.distribution} {tensorflow.version}, {tensorflow.root}")
        # Not build_temp, which an editable install discards together with all object files.
        build = native.Build(native.ROOT / "build/native")
        toolkit = cuda.find_toolkit(native.find_compiler())
        built = {
            OP_LIBRARY: build.op_library(tensorflow, toolkit),
            PYTHON_MODULE: build.python_module(),
        }
        try:
            build.run()
        except SystemExit as failure:
            hint = (
                " If those are nvcc's, TF_FUSED_CUDA=0 builds for the CPU alone." if toolkit else ""
            )
            raise SystemExit(f"{failure}{hint}") from None
        record = json.dumps(
            {
                "tensorflow": tensorflow.version,
                "cuda": toolkit.architectures if toolkit else [],
                "cuda_version": toolkit.version if toolkit else None,
            }
        )
        # The clone gets a copy too: in there, Python finds it before the installed package.
        for package in (Path(self.build_lib, "tf_fused"), native.ROOT / "tf_fused"):
            package.mkdir(parents=True, exist_ok=True)
            for name, library in built.items():
                target = package / Path(self.get_ext_filename(name)).name
                # Overwriting a library would crash any process that has it loaded.
                target.unlink(missing_ok=True)
                shutil.copy(library, target)
            (package / "_build.json").write_text(record)


def version(tensorflow: tensorflow_installation.TensorFlow | None) -> str:
    """`tf_fused.__version__`, with a label for the TensorFlow that is built against."""
    text = (native.ROOT / "tf_fused/__init__.py").read_text()
    (release,) = re.findall(r'^__version__ = "(.+)"$', text, re.MULTILINE)
    # A wheel that is built from an sdist must have the sdist's version (PEP 643).
    is_from_sdist = (native.ROOT / "PKG-INFO").exists()
    return f"{release}+{tensorflow.label}" if tensorflow and not is_from_sdist else release


# An sdist serves every supported TensorFlow.
installed = None if "sdist" in sys.argv else tensorflow_installation.find()
setup(
    version=version(installed),
    ext_modules=[Extension(OP_LIBRARY, []), Extension(PYTHON_MODULE, [])],
    cmdclass={"build_ext": BuildNative},
    install_requires=[
        installed.requirement if installed else tensorflow_installation.DEFAULT_REQUIREMENT,
        "absl-py",
        "ml_dtypes",
        "numpy",
        "opt_einsum",
    ],
)
