"""Measures the whole process's peak memory for one training step of a Llama with 128,256 words.

Run it with one of `--versions` at a time, to find the longest sequence that fits in a machine.
"""

from __future__ import annotations

import resource
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import hub_models
import numpy as np
import step_comparison
from absl import app, flags

import tf_fused

_LENGTH = flags.DEFINE_integer("length", 2048, "Tokens in the one sequence.", lower_bound=1)


def main(_: list[str]) -> None:
    version, *others = step_comparison.VERSIONS.value
    if others:
        raise app.UsageError("a process has one peak, so name one version, as in --versions=fused")
    task = step_comparison.import_keras_hub().models.Llama3CausalLM
    model = task(backbone=task.backbone_cls(**hub_models.WIDE_LLAMA3), preprocessor=None)
    model.jit_compile = version.endswith("xla")
    if version.startswith("fused"):
        tf_fused.fuse(model)
    words = model.backbone.vocabulary_size
    tokens = np.random.default_rng(0).integers(words, size=(1, _LENGTH.value), dtype="int32")
    inputs = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    weights = np.ones(tokens.shape, "float32")
    logs = model.train_on_batch(inputs, np.roll(tokens, -1), weights, return_dict=True)
    print(f"loss: {logs['loss']:.3f}")
    print(f"process peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    step_comparison.run(main)
