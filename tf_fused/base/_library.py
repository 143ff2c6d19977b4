"""Loads the compiled op library, after checking that it fits the running TensorFlow."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import inspect
import json
import numbers
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf


def _read_build_record() -> tuple[str, dict[str, Any]]:
    record = Path(__file__).parents[1] / "_build.json"
    library = importlib.util.find_spec("tf_fused._op_library")
    if not (record.exists() and library and library.origin):
        raise ImportError(
            f"The tf_fused in {record.parent} has not been compiled. If that is a clone, run "
            "Python from another folder, or install it with: pip install -e ."
        )
    return library.origin, json.loads(record.read_text())


def _source() -> str:
    """Returns the argument with which pip would build this package again, or a placeholder."""
    origin: dict[str, Any] = {}
    for distribution in importlib.metadata.distributions(name="tf_fused"):
        origin = origin or json.loads(distribution.read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return shlex.quote(
            "{vcs}+{url}@{commit_id}".format(url=origin["url"], **origin["vcs_info"])
        )
    if origin and not origin["url"].endswith(".whl"):
        editable = origin.get("dir_info", {}).get("editable")
        return ("-e " if editable else "") + shlex.quote(origin["url"])
    return "<tf_fused's folder or git URL>"


def _check_tensorflow(built_for: str, running: str) -> None:
    if built_for.split(".")[:2] != running.split(".")[:2]:
        raise ImportError(
            f"tf_fused was built for TensorFlow {built_for}, but TensorFlow {running} is "
            "installed. Go back to that version, or rebuild with: "
            f"pip install --force-reinstall --no-deps --no-cache-dir {_source()}"
        )


_path, _record = _read_build_record()
_check_tensorflow(_record["tensorflow"], tf.__version__)

from tf_fused import _core  # noqa: E402

_isa = _core.active_isa()
raw_ops = tf.load_op_library(_path)


def _with_at_most_one_residual(raw_op: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the raw QKV op so that it refuses a `num_residual` over 1.

    The op's own check comes too late: TensorFlow first makes that many outputs.
    """
    position = list(inspect.signature(raw_op).parameters).index("num_residual")

    @functools.wraps(raw_op)
    def checked(*args: Any, **kwargs: Any) -> Any:
        count = args[position] if position < len(args) else kwargs.get("num_residual")
        if isinstance(count, numbers.Integral) and int(count) > 1:
            message = f"num_residual is {count}, but residual must be at most one tensor"
            if tf.executing_eagerly():
                raise tf.errors.InvalidArgumentError(None, None, message)
            raise ValueError(message)
        return raw_op(*args, **kwargs)

    return checked


for _name in ("tf_fused_qkv_projection", "TfFusedQkvProjection"):
    setattr(raw_ops, _name, _with_at_most_one_residual(getattr(raw_ops, _name)))


def _with_empty_defaults(raw_op: Callable[..., Any], added: list[str]) -> Callable[..., Any]:
    """Wraps a raw op so that its list inputs named in `added` default to empty lists.

    These inputs are newer than the op. Saved graphs may leave them out, and so may Python callers.
    """
    earlier = [name for name in inspect.signature(raw_op).parameters if name not in added]

    @functools.wraps(raw_op)
    def call(*args: Any, **kwargs: Any) -> Any:
        defaults: dict[str, Any] = {name: [] for name in added if name not in kwargs}
        return raw_op(**dict(zip(earlier, args, strict=False)), **defaults, **kwargs)

    return call


_OPTIONS = [
    "query_ids",
    "key_ids",
    "relative_bias",
    "sinks",
    "hidden_biases",
    "ceiling",
    "faint",
    "query_mask",
]
for _names, _added in (
    (("tf_fused_attention", "TfFusedAttention"), _OPTIONS),
    (("tf_fused_attention_grad", "TfFusedAttentionGrad"), [*_OPTIONS, "dlogsumexp"]),
):
    for _name in _names:
        setattr(raw_ops, _name, _with_empty_defaults(getattr(raw_ops, _name), _added))


def kernels_use_amx(dtype: tf.DType) -> bool:
    """Whether the CPU kernels multiply this type on AMX, which they do only on request."""
    return _isa == "amx_bf16" and dtype == tf.bfloat16


def build_info() -> dict[str, Any]:
    """Describes this build.

    Returns:
      A dict of `tensorflow` (the version built against), `isa` (the instruction set in use),
      `available_isas` (those this processor has), `cuda` (the GPU architectures built),
      `cuda_version` (the toolkit's major and minor version, or None) and `library` (the op
      library's path).

    >>> import tf_fused
    >>> info = tf_fused.build_info()
    >>> info["isa"] in info["available_isas"]
    True
    """
    return {
        "tensorflow": _record["tensorflow"],
        "isa": _isa,
        "available_isas": _core.available_isas(),
        "cuda": list(_record["cuda"]),
        "cuda_version": tuple(_record["cuda_version"]) if _record["cuda"] else None,
        "library": _path,
    }
