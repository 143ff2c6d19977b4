"""Builds a stand-in for NVIDIA's driver, and a tf_fused whose kernels run in the emulator.

With the two, stock TensorFlow runs our GPU glue on a machine without a GPU. Only tests/cuda/driver
is compiled here. All other objects are those of the installed package and of `emulated.build`.

Usage: python -m tools.stand_in_driver
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from build_support import native, tensorflow_installation
from build_support.tensorflow_installation import TensorFlow
from tools import emulated
from tools.journal import Journal

FOLDER = native.ROOT / "build/stand_in"

_SOURCES = native.ROOT / "tests/cuda/driver"
_IN_OP_LIBRARY = [_SOURCES / "enqueue.cc", _SOURCES / "runtime.cc"]
_PACKAGE = native.ROOT / "tf_fused"
# tf_fused::cuda::Enqueue
_ENQUEUE = "_ZN8tf_fused4cuda7EnqueueERKNS_2OpERKNS_4CallEPvS7_"
_DRIVER = "libcuda.so.1"
# TensorFlow uses no GPU unless it can open all of these. They are links to the driver.
_OTHER_LIBRARIES = (
    *("libnvidia-ml.so.1", "libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12"),
    *("libcudnn.so.9", "libcufft.so.11", "libcusolver.so.11", "libcusparse.so.12"),
)
# The stand-in has no CUDA graphs, and nothing to time.
_XLA_FLAGS = "--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0"


def build() -> None:
    tensorflow = tensorflow_installation.require()
    build = native.Build(FOLDER)
    objects = _built_objects(tensorflow)
    objects += build.compile(_IN_OP_LIBRARY, [f'-DTF_FUSED_ENQUEUE="{_ENQUEUE}"'])
    objects.append(_driver(build, tensorflow))
    library = build.link_ops(objects, [*emulated.SANITIZERS, f"-Wl,--wrap={_ENQUEUE}"])
    build.run()
    for name in _OTHER_LIBRARIES:
        _link(FOLDER / "lib" / name, Path(_DRIVER))
    _copy_package(library)


def environment(base: Mapping[str, str], cards: str) -> dict[str, str]:
    """For a Python process that is to see `cards`, such as "Tesla T4:7.5,NVIDIA A100:8.0"."""
    variables = {**base, **emulated.environment(), "TF_FUSED_CARDS": cards}
    for name, folder in (("PYTHONPATH", FOLDER), ("LD_LIBRARY_PATH", FOLDER / "lib")):
        variables[name] = os.pathsep.join(filter(None, [str(folder), base.get(name)]))
    variables.pop("TF_FUSED_BACKEND", None)
    return variables | {
        # Not the current folder, whose tf_fused has the real kernels.
        "PYTHONSAFEPATH": "1",
        # No pool, so that ASan knows where each tensor ends and when it is freed.
        "TF_GPU_ALLOCATOR": "cuda_malloc",
        "XLA_FLAGS": _XLA_FLAGS,
        # Recording a stack for each of TensorFlow's allocations would take most of the time.
        "ASAN_OPTIONS": f"{variables['ASAN_OPTIONS']}:malloc_context_size=0",
    }


def _built_objects(tensorflow: TensorFlow) -> list[Path]:
    """Neither build is run: others may be using its folder."""
    installed, kernels = native.Build(native.ROOT / "build/native"), native.Build(emulated.FOLDER)
    objects = [installed.folder / path for path in installed.op_objects(tensorflow, with_cuda=True)]
    record = _PACKAGE / "_build.json"
    built = all(path.exists() for path in [record, *objects])
    if not (built and json.loads(record.read_text())["cuda"]):
        raise SystemExit("First build the glue, in this clone: TF_FUSED_CUDA=1 pip install .")
    return objects + [kernels.folder / path for path in emulated.kernel_objects(kernels)]


def _driver(build: native.Build, tensorflow: TensorFlow) -> Path:
    # These are the declarations that TensorFlow calls by, whichever toolkit is installed.
    headers = tensorflow.root / "include/third_party/gpus/cuda"
    if not (headers / "include/cuda.h").exists():
        raise SystemExit(f"{tensorflow.distribution} was built without CUDA. Install tensorflow.")
    flags = [f"-isystem{headers / folder}" for folder in ("include", "nvml/include")]
    files = [file for file in sorted(_SOURCES.glob("*.cc")) if file not in _IN_OP_LIBRARY]
    name = f"lib/{_DRIVER}"
    build.link(name, build.compile(files, flags), ["-shared", f"-Wl,-soname,{_DRIVER}"])
    return Path(name)


def _link(path: Path, target: Path) -> None:
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def _copy_package(library: Path) -> None:
    copy = FOLDER / _PACKAGE.name
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(_PACKAGE, copy, ignore=shutil.ignore_patterns("_op_library*"))
    _link(copy / "_op_library.so", library)
    # The emulator runs on any driver, so a newer toolkit must not make the cards unfit.
    record = copy / "_build.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"cuda_version": [12, 0]}))


def main() -> None:
    journal = Journal.of_this_worker()
    journal.plan([FOLDER.name])
    journal.start(FOLDER.name)
    build()
    journal.finish("passed")


if __name__ == "__main__":
    main()
