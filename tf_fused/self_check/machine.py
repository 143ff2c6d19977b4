"""The versions, hardware and settings that a bug report needs."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import tensorflow as tf

import tf_fused

_PACKAGES = ("tf_fused", "tensorflow", "tensorflow-cpu", "keras", "tf_keras", "numpy")
# The environment variables that are printed. Others may hold secrets.
_SETTINGS = re.compile(
    r"TF_FUSED_\w+|(TF_)?XLA_FLAGS|TF_ENABLE_ONEDNN_OPTS|TF_NUM_INT(RA|ER)OP_THREADS|"
    r"TF_GPU_ALLOCATOR|CUDA_VISIBLE_DEVICES|NVIDIA_TF32_OVERRIDE"
)


def describe() -> dict[str, object]:
    facts: dict[str, object] = tf_fused.build_info()
    facts["packages"] = ", ".join(
        f"{name} {found.version}"
        for name in _PACKAGES
        for found in list(importlib.metadata.distributions(name=name))[:1]
    )
    facts["python"] = f"{platform.python_version()} on {platform.platform()}"
    model = _search("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    amx = ", with AMX" if _search("/proc/cpuinfo", r"(amx_bf16)") else ""
    facts["CPU"] = f"{model}, {len(os.sched_getaffinity(0))} usable processors{amx}"
    for number, gpu in enumerate(tf.config.get_visible_devices("GPU")):
        details = tf.config.experimental.get_device_details(gpu)
        capability = ".".join(map(str, details.get("compute_capability", "?")))
        facts[f"GPU:{number}"] = f"{details.get('device_name')}, compute capability {capability}"
    if driver := _search("/proc/driver/nvidia/version", r"\s(\d+\.\d+[.\d]*)\s"):
        facts["NVIDIA driver"] = driver
    return facts | {name: os.environ[name] for name in filter(_SETTINGS.fullmatch, os.environ)}


def _search(path: str, pattern: str) -> str | None:
    found = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return found[1] if found else None
