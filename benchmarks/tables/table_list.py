"""Every table of docs/performance.md, with the measurements that it is made from.

The rounds and the contenders are chosen so that all of them take about 40 minutes on two cores.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.harness.report import Row
from benchmarks.models import length_picture
from benchmarks.peers.peer import REQUIREMENTS
from benchmarks.tables import cells
from benchmarks.tables.measurement import Measurement
from benchmarks.workloads import workload_list


@dataclasses.dataclass(frozen=True)
class Picture:
    # Beside the page.
    file: str
    description: str
    draw: Callable[[Sequence[Row], Path], None]


@dataclasses.dataclass(frozen=True)
class Table:
    cells: Callable[[Sequence[Row]], cells.Cells]
    measurements: Sequence[Measurement]
    picture: Picture | None = None


_KERAS_HUB = "keras", "keras_hub"


def _models(name: str, workloads: str, rounds: int = 3) -> Measurement:
    return Measurement(name, f"training_steps --rounds={rounds}", workloads.split(), _KERAS_HUB)


def _ops(
    name: str,
    workloads: str,
    contenders: str = "fused,stock,xla",
    dtype: str = "float32",
    rounds: int = 5,
) -> Measurement:
    needs = [x for peer in contenders.split(",") for x in REQUIREMENTS.get(peer, [])]
    command = f"run_all --dtype={dtype} --contenders={contenders} --rounds={rounds}"
    return Measurement(name, command, workloads.split(), needs)


_MAIN = """evoformer scaled_index_add index_select_cat qkv_bert_large einsum_dense
    einsum_product_key bahdanau_mlperf bahdanau_nvidia"""
_SWEEP = " ".join(job.name for job in workload_list.ALL if job.name.startswith("sweep_"))
_WITH_TORCH = "fused,stock,xla,torch"
_CROSS_ENTROPY = "linear_cross_entropy --contenders=fused,products,stock,torch --rounds=2"

TABLES = {
    "language_models": Table(
        cells.models,
        [
            # The largest models have a process each, since TensorFlow keeps what it once held.
            _models("llama3", "fit_llama3"),
            _models("llama3_prompt", "fit_llama3_prompt", rounds=2),
            _models(
                "language_models",
                "fit_distilgpt2 fit_qwen3_moe fit_mixtral generate_qwen3_moe generate_mixtral",
            ),
        ],
    ),
    "lengths": Table(
        cells.lengths,
        [Measurement("lengths", "lengths --rounds=3", needs=[*_KERAS_HUB, "matplotlib"])],
        Picture(
            "length.png",
            "Time and memory of a training step against the length, stock and fused",
            length_picture.draw,
        ),
    ),
    "other_models": Table(
        cells.models,
        [
            _models("other_models", "bert_base short_llama3_64 evoformer_block", rounds=2),
            # Its two sides are so close that a few rounds would show only noise.
            _models("swin", "swin_tiny", rounds=9),
        ],
    ),
    "main": Table(
        cells.columns("Workload", "Type", "ms", "Ratio", "Of ceiling", "Peak MB", "Error"),
        [_ops(f"main_{x}", _MAIN, dtype=x, rounds=3) for x in ("float32", "bfloat16", "float16")],
    ),
    "small_calls": Table(
        cells.columns("Workload", "ms", "Ratio", "PyTorch"),
        [_ops("small_calls", "einsum_small decode", _WITH_TORCH)],
    ),
    "attention": Table(
        cells.attention,
        [
            _ops(
                "attention",
                "evoformer swin plain padded vit causal_4096 prefill decoding",
                f"{_WITH_TORCH},onnxruntime,openvino",
                rounds=4,
            )
        ],
    ),
    "attention_shapes": Table(
        cells.columns("Workload", "Queries", "ms", "Of ceiling"),
        [_ops("attention_shapes", "msa_rows triangle extra_msa odd_sizes t5 bert causal", "fused")],
    ),
    "attention_options": Table(
        cells.attention_options,
        [Measurement("attention_options", "attention_options --long= --rounds=7")],
    ),
    "attention_memory": Table(
        cells.attention_memory, [Measurement("attention_memory", "attention_memory")]
    ),
    "cross_entropy": Table(
        cells.cross_entropy,
        [
            Measurement("cross_entropy", _CROSS_ENTROPY, needs=["torch"]),
            Measurement("transposed", f"{_CROSS_ENTROPY} --transpose_kernel", needs=["torch"]),
        ],
    ),
    "experts": Table(
        cells.columns("Experts", "ms", "Of ceiling", "PyTorch"),
        [Measurement("experts", "expert_matmul --rounds=4", needs=["torch"])],
    ),
    "einsum": Table(cells.einsum_sweep, [_ops("einsum", _SWEEP, _WITH_TORCH)]),
    "block_einsum": Table(
        cells.columns("Workload", "ms", "Ratio", "Of ceiling", "Peak MB", "Error"),
        [_ops("block_einsum", "block_a_10 block_b_10 block_out_10")],
    ),
}
