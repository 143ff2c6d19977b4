"""Poses as other hardware, as far as tracing can tell."""

import tensorflow as tf

import tf_fused
from tf_fused.base import _library, _private
from tf_fused.dispatch import _choose, _devices, _first_use, _gpu


def no_gpu(monkeypatch):
    """And no AMX, whatever the machine has."""
    monkeypatch.delenv("TF_FUSED_BACKEND", raising=False)
    monkeypatch.setattr(_devices, "default_type", lambda: "CPU")
    monkeypatch.setattr(_devices, "_processor_flags", frozenset)
    monkeypatch.setattr(_library, "_isa", _library._isa.replace("amx", "avx512"))
    _choose._warn_once.cache_clear()


def amx(monkeypatch, flags=("amx_bf16",), onednn=True):
    no_gpu(monkeypatch)
    monkeypatch.setattr(_devices, "_processor_flags", lambda: flags)
    monkeypatch.setattr(_private, "uses_onednn", lambda: onednn)


def build(monkeypatch, architectures, version):
    monkeypatch.setitem(_library._record, "cuda", architectures)
    monkeypatch.setitem(_library._record, "cuda_version", version)


def cards(monkeypatch, *capabilities):
    monkeypatch.setattr(_gpu, "_visible_cards", lambda: [("a card", x) for x in capabilities])


def gpu(monkeypatch):
    """Two fit cards, on which every check on first use passes."""
    no_gpu(monkeypatch)
    build(monkeypatch, ["sm_80", "sm_90"], [13, 0])
    cards(monkeypatch, (9, 0), (8, 0))
    monkeypatch.setattr(_devices, "default_type", lambda: "GPU")
    monkeypatch.setattr(_gpu, "_driver_version", lambda: (13, 0))
    monkeypatch.setattr(_first_use, "_faults", {})
    monkeypatch.setattr(_first_use, "_devices", list)


def uses_kernels(device=None):
    def call(x):
        with tf.device(device) if device else tf.name_scope("anywhere"):
            return tf_fused.einsum("i,i", x, x)

    graph = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([2])).graph
    return any(op.type.startswith("TfFused") for op in graph.get_operations())


def op_types(case, dtype, jit_compile=False):
    specs = [tf.TensorSpec(shape, dtype) for shape in case.shapes]
    function = tf.function(case.fused, jit_compile=jit_compile, autograph=False)
    return " ".join(op.type for op in function.get_concrete_function(*specs).graph.get_operations())
