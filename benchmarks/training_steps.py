"""Times whole training steps of Keras models, stock and fused, each with and without XLA."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import sys
from collections.abc import Callable, Iterator, Mapping

import keras
import tensorflow as tf
from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

import tf_fused
from benchmarks.harness import contenders, recording, report
from benchmarks.models import hub_models, protein_layers, timing
from benchmarks.models.examples import Problem, evoformer_block, step_comparison, vit_block

_WORKLOADS = flags.DEFINE_list(
    "workloads", None, "Names, or shell patterns. Defaults to those that have a target."
)
_POLICY = flags.DEFINE_enum(
    "policy", "float32", ["float32", "mixed_bfloat16", "mixed_float16"], "Keras's dtype policy."
)
_LIST = flags.DEFINE_bool("list", False, "Print the names of the workloads and stop.")

_SAME_COMPILER = {"fused": "stock", "fused_xla": "xla"}
# `fuse` may cost any model 3%, whichever way it is compiled.
_NO_SLOWER = 1 / 1.03


@dataclasses.dataclass(frozen=True)
class Workload:
    make: Callable[
        [], Problem | hub_models.Fitting | hub_models.Generation | protein_layers.ForwardAndBackward
    ]
    # The least ratio to the faster baseline. _NO_SLOWER is to the one with the same compiler.
    target: float | None = None
    # The most memory, as a share of the faster baseline's.
    memory_target: float | None = None
    # Multiplies --rounds, for quick steps whose small differences need more samples.
    turns: int = 1


def _layer(batch: int, length: int, kind: str = "multi_head") -> Problem:
    """As in BERT, but without dropout, which is the stock layer's fastest case."""

    def make() -> keras.Model:
        attention = {
            "multi_head": keras.layers.MultiHeadAttention(8, 32),
            "grouped": functools.partial(
                keras.layers.GroupQueryAttention(32, 8, 2), use_causal_mask=True
            ),
            "additive": lambda *inputs: keras.layers.AdditiveAttention()(list(inputs)),
        }[kind]
        x = keras.Input((length, 256))
        y = keras.layers.LayerNormalization()(x + attention(x, x))
        update = keras.layers.Dense(256)(keras.layers.Dense(1024, "gelu")(y))
        return keras.Model(x, keras.layers.LayerNormalization()(y + update))

    shape = batch, length, 256
    batch_and_targets = (keras.random.normal(shape) for _ in range(2))
    return Problem(*step_comparison.stock_and_fused(make), *batch_and_targets)


_TABLE = {
    "llama3": Workload(lambda: hub_models.decoder("Llama3", 2048), 1.7, 1 / 2),
    "mistral": Workload(lambda: hub_models.decoder("Mistral", 2048), 2.6, 1 / 2),
    "gemma2": Workload(lambda: hub_models.decoder("Gemma", 2048), 1.8, 1 / 2),
    "t5_small": Workload(lambda: hub_models.t5_small(2, 512), 1.2, 2 / 3),
    "swin_tiny": Workload(lambda: hub_models.swin_tiny(8), 1.1, 2 / 3),
    "bert_base": Workload(lambda: hub_models.bert_base(2, 512), 1.2, 2 / 3),
    "fit_distilgpt2": Workload(
        lambda: hub_models.Fitting("GPT2", hub_models.DISTIL_GPT2, 2, 512), 1.12, 0.65
    ),
    "fit_llama3": Workload(
        lambda: hub_models.Fitting("Llama3", hub_models.WIDE_LLAMA3, 1, 2048), 1.4, 0.3
    ),
    "fit_llama3_prompt": Workload(
        lambda: hub_models.Fitting("Llama3", hub_models.WIDE_LLAMA3, 1, 2048, 0.75), 2.0, 0.3
    ),
    "fit_qwen3_moe": Workload(
        lambda: hub_models.Fitting("Qwen3Moe", hub_models.QWEN3_MOE, 2, 512), 3.5, 0.45
    ),
    "fit_mixtral": Workload(
        lambda: hub_models.Fitting("Mixtral", hub_models.MIXTRAL, 2, 512), 3.2, 0.45
    ),
    "generate": Workload(lambda: hub_models.Generation("Llama3", 1536, 128), 2.0),
    "generate_qwen3_moe": Workload(
        lambda: hub_models.Generation("Qwen3Moe", 512, 64, hub_models.QWEN3_MOE), 2.5
    ),
    "generate_mixtral": Workload(
        lambda: hub_models.Generation("Mixtral", 512, 64, hub_models.MIXTRAL), 2.5
    ),
    "evoformer_block": Workload(lambda: evoformer_block.make_problem(128, 256), 1.8, 1 / 3),
    **{
        name: Workload(
            functools.partial(protein_layers.ForwardAndBackward, name, 128, 256), 1.5, 1 / 2, 2
        )
        for name in protein_layers.LAYERS
    },
    "layer_768": Workload(lambda: _layer(4, 768), 1.3, turns=2),
    "layer_2048": Workload(lambda: _layer(1, 2048), 1.3),
    "short_8": Workload(lambda: _layer(64, 8), _NO_SLOWER, turns=7),
    "short_16_single": Workload(lambda: _layer(1, 16), _NO_SLOWER, turns=7),
    "short_64": Workload(lambda: _layer(8, 64), _NO_SLOWER, turns=7),
    "short_grouped_16": Workload(lambda: _layer(32, 16, "grouped"), _NO_SLOWER, turns=7),
    "short_additive_8": Workload(lambda: _layer(64, 8, "additive"), _NO_SLOWER, turns=7),
    "short_llama3_64": Workload(lambda: hub_models.decoder("Llama3", 64), _NO_SLOWER, turns=5),
    "bert_base_512": Workload(lambda: hub_models.bert_base(1, 512)),
    "bert_base_512_batch_4": Workload(lambda: hub_models.bert_base(4, 512)),
    "vit_block": Workload(lambda: vit_block.make_problem(32, 0.4)),
}


def _verdict(workload: Workload, row: report.Row, rows: Mapping[str, report.Row]) -> str | None:
    """How a fused row does against the workload's targets."""
    own_kind = [_SAME_COMPILER[row.contender]]
    names = own_kind if workload.target == _NO_SLOWER else contenders.BASELINES
    if workload.target is None or not set(names) <= set(rows):
        return None
    baseline = min((rows[name] for name in names), key=lambda row: row.both_ms or 0)
    assert baseline.both_ms and baseline.peak_mb and row.both_ms and row.peak_mb
    ratio, memory = baseline.both_ms / row.both_ms, row.peak_mb / baseline.peak_mb
    text, met = f"{ratio:.2f} of {workload.target:.2f}", ratio >= workload.target
    if workload.memory_target:
        text += f", memory {memory:.2f} of {workload.memory_target:.2f}"
        met &= memory <= workload.memory_target
    return f"{'met' if met else 'MISSED'} against {baseline.contender}: {text}"


def _measure(names: list[str]) -> Iterator[list[report.Row]]:
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr)
        workload = _TABLE[name]
        keras.utils.set_random_seed(0)
        rounds = workload.turns * step_comparison.ROUNDS.value
        with tf_fused.backend("native"):
            rows = timing.rows_of(name, workload.make().steps(), rounds)
        for version in set(rows) & set(_SAME_COMPILER):
            rows[version].note = _verdict(workload, rows[version], rows)
        yield list(rows.values())


def _chosen() -> list[str]:
    if _WORKLOADS.value is None:
        return [name for name, workload in _TABLE.items() if workload.target or _LIST.value]
    for pattern in _WORKLOADS.value:
        if not fnmatch.filter(_TABLE, pattern):
            raise app.UsageError(f"no workload matches '{pattern}'; there are {', '.join(_TABLE)}")
    return [name for name in _TABLE if any(fnmatch.fnmatch(name, p) for p in _WORKLOADS.value)]


def main(_: list[str]) -> None:
    names = _chosen()
    if _LIST.value:
        print("\n".join(names))
        return
    keras.config.set_dtype_policy(_POLICY.value)
    isa = tf_fused.build_info()["isa"]
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}, {isa}.")
    print("The ratio is the faster baseline's time over the row's own.\n", flush=True)
    recording.record(_measure(names))


if __name__ == "__main__":
    flags.adopt_module_key_flags(recording)
    step_comparison.run(main)
