"""Measures a training step's time and memory against the length, stock and fused, and draws them.

The model is KerasHub's Llama with four layers of width 512 and Llama 2's 32,000 words. A step is
`train_on_batch` on one sequence, with the task's default optimizer, loss and accuracy.
"""

from __future__ import annotations

import importlib.util

import keras
from absl import app, flags

import tf_fused
from benchmarks.harness import recording, report
from benchmarks.models import hub_models, length_picture, timing
from benchmarks.models.examples import step_comparison

_LENGTHS = flags.DEFINE_list("lengths", "512,1024,2048,4096", "The tokens in the sequence.")
_PLOT = flags.DEFINE_string("plot", None, "Draw the picture into this file.")
flags.set_default(step_comparison.VERSIONS, ["stock", "fused"])
flags.register_validator(
    _LENGTHS,
    lambda sizes: sizes and all(size.isdigit() and int(size) for size in sizes),
    "must be positive integers",
)
flags.register_validator(
    _PLOT, lambda path: not path or importlib.util.find_spec("matplotlib"), "needs matplotlib"
)

_SIZES = hub_models.WIDE_LLAMA3 | {"vocabulary_size": 32_000}


def _measure(length: int) -> list[report.Row]:
    keras.utils.set_random_seed(0)
    steps = hub_models.Fitting("Llama3", _SIZES, 1, length).steps()
    return list(timing.rows_of(str(length), steps, step_comparison.ROUNDS.value).values())


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"unexpected argument '{arguments[1]}'")
    # The longest comes first, so that the others reuse the memory that the allocator took for it.
    lengths = sorted(map(int, _LENGTHS.value), reverse=True)
    with tf_fused.backend("native"):
        rows = recording.record([[row for length in lengths for row in _measure(length)]])
    if _PLOT.value:
        length_picture.draw(rows, _PLOT.value)


if __name__ == "__main__":
    flags.adopt_module_key_flags(recording)
    step_comparison.run(main)
