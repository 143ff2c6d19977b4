"""Measures the whole process's peak memory for one training step of the Evoformer block.

Run it with one of `--versions` at a time, to find how many residues fit in a machine.
"""

from __future__ import annotations

import resource

from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

from benchmarks.models.examples import evoformer_block, step_comparison

_SEQUENCES = flags.DEFINE_integer("sequences", 128, "Rows of the alignment.", lower_bound=1)
_RESIDUES = flags.DEFINE_integer("residues", 256, "The protein's length.", lower_bound=1)


def main(_: list[str]) -> None:
    if len(step_comparison.VERSIONS.value) != 1:
        raise app.UsageError("a process has one peak, so name one version, as in --versions=fused")
    (step,) = evoformer_block.make_problem(_SEQUENCES.value, _RESIDUES.value).steps().values()
    step()
    print(f"the step alone: {step.peak_megabytes:.0f} MB")
    print(f"process peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    step_comparison.run(main)
