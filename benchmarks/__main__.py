"""The one entry of the benchmarks, which runs the program that a command names."""

from __future__ import annotations

import runpy
import sys

# Under each heading, the module of each command and what it measures or does.
_GROUPS = {
    "The manual": {
        "tables.tables": "Measures and rewrites the tables of docs/performance.md",
    },
    "Whole models": {
        "training_steps": "Steps of training and of generation, stock and fused",
        "models.lengths": "A training step's time and memory against the length",
        "evoformer_memory": "The process's memory for a step of an Evoformer block",
    },
    "Ops, against stock TensorFlow and other libraries": {
        "run_all": "The next six commands in one table",
        "attention": "attention",
        "qkv_projection": "qkv_projection",
        "einsum": "einsum",
        "block_einsum": "block_einsum",
        "gather_scatter": "scaled_index_add and index_select_cat",
        "additive_scores": "additive_scores",
        "linear_cross_entropy": "linear_cross_entropy, beside its bare products",
        "expert_matmul": "expert_matmul, beside a dense product",
        "attention_options": "The cost of each option of attention",
        "attention_memory": "The process's memory for attention on a large shape",
        "gpu": "The CUDA kernels against PyTorch. Start it with python -m tools.check_cuda",
        "chart": "Draws the --csv file of an op's command as bars",
    },
    "Tuning a kernel": {
        "tuning.paired": "This build's kernels against another build's",
        "tuning.kernel_profile": "The share of each part of a kernel in its time",
        "task_balance": "How attention would divide over many threads",
    },
}
_MODULES = {module.rpartition(".")[2]: module for group in _GROUPS.values() for module in group}


def _usage() -> str:
    lines = ["usage: python -m benchmarks COMMAND [flags]"]
    for heading, group in _GROUPS.items():
        lines += ["", f"{heading}:"]
        lines += [f"  {name:22}{group[x]}" for name, x in _MODULES.items() if x in group]
    return "\n".join([*lines, "", "COMMAND --help explains a command's flags."])


def main() -> None:
    command = sys.argv.pop(1) if sys.argv[1:] else "--help"
    if command in ("-h", "--help"):
        print(_usage())
    elif command in _MODULES:
        # Only this module is imported, since the programs define flags of the same names.
        runpy.run_module(f"benchmarks.{_MODULES[command]}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"There is no command '{command}'.\n\n{_usage()}")


if __name__ == "__main__":
    main()
