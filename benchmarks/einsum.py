"""Benchmarks tf_fused.einsum.

--shape gives the size of each label of --equation, in the order of their first appearance.
"""

from __future__ import annotations

import functools
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

import harness
import tensorflow as tf
from absl import flags
from report import Row
from workload import Cost, Input, Workload

import tf_fused

_EQUATION = flags.DEFINE_string("equation", "btc,ck->btk", "The equation to run with --shape.")
flags.register_validator(
    _EQUATION,
    lambda text: re.fullmatch("[a-zA-Z]*,[a-zA-Z]*->[a-zA-Z]*", text),
    "must have two operands, an output, and no ellipsis",
)


# Contractions from real models: an equation, and the size of each of its labels.
_SWEEP: dict[str, tuple[Any, ...]] = {
    "triangle_outgoing": ("ikc,jkc->ijc", 192, 192, 128, 192),
    "triangle_incoming": ("kic,kjc->ijc", 173, 173, 64, 173),
    "outer_product_mean": ("sic,sjd->ijcd", 128, 64, 32, 64, 32),
    "outer_product_output": ("ijcd,cde->ije", 96, 96, 32, 32, 128),
    "msa_projection": ("sqa,ahc->sqhc", 64, 256, 256, 8, 32),
    "pair_bias": ("qkc,ch->hqk", 256, 256, 128, 8),
    "msa_logits": ("sqhc,skhc->shqk", 16, 256, 8, 32, 256),
    "msa_values": ("shqk,skhc->sqhc", 16, 8, 256, 256, 32),
    "point_attention_pairs": ("hij,ijc->ihc", 12, 256, 256, 128),
    "frame_rotation": ("nij,npj->npi", 20_000, 3, 3, 14),
    "swin_projection": ("wlc,chd->wlhd", 512, 49, 96, 3, 32),
    "swin_logits": ("wqhd,wkhd->whqk", 1024, 49, 3, 32, 49),
    "vit_feed_forward": ("blc,cf->blf", 4, 197, 768, 3072),
    "t5_output": ("blhd,hdc->blc", 8, 512, 8, 64, 512),
    "bert_logits": ("bqhd,bkhd->bhqk", 8, 128, 12, 64, 128),
    "gpt2_vocabulary": ("btc,vc->btv", 1, 37, 768, 50_257),
    "gpt2_decode_feed_forward": ("bc,cf->bf", 1, 1600, 6400),
    "decode_logits": ("bhd,bkhd->bhk", 8, 12, 64, 1000),
    "decode_values": ("bhk,bkhd->bhd", 8, 12, 1000, 64),
    "gnmt_context": ("bk,bkn->bn", 256, 66, 1024),
    "expert_layer": ("egc,ecf->egf", 8, 100, 512, 1024),
    "lora_down": ("btc,cr->btr", 8, 512, 1024, 8),
    "dlrm_interaction": ("bid,bjd->bij", 2048, 27, 128, 27),
    "style_gram": ("bhwc,bhwd->bcd", 1, 255, 255, 64, 64),
    "channel_gate": ("bhwc,bc->bhwc", 16, 56, 56, 96),
    "contrastive_dots": ("bd,bd->b", 8192, 768),
}


def _labels(equation: str) -> list[str]:
    return list(dict.fromkeys(filter(str.isalpha, equation)))


def _workload(name: str, equation: str, *label_sizes: int) -> Workload:
    sizes = dict(zip(_labels(equation), label_sizes, strict=True))
    a, b, result = (tuple(sizes[c] for c in term) for term in re.split(",|->", equation))
    forward = Cost(2 * math.prod(label_sizes), sum(map(math.prod, (a, b, result))))
    # Keeps long sums within float16's range.
    scale = (math.prod(label_sizes) / math.prod(result)) ** -0.25
    return Workload(
        name,
        [Input(a, scale=scale), Input(b, scale=scale)],
        functools.partial(tf_fused.einsum, equation),
        functools.partial(tf.einsum, equation),
        forward,
        backward=forward + forward,
        separate_gradients=("a", "b"),
    )


def workloads() -> list[Workload]:
    if shape := harness.custom_shape(",".join(_labels(_EQUATION.value))):
        return [_workload("custom", _EQUATION.value, *shape)]
    return [
        _workload("einsum_dense", "btc,ck->btk", 4, 1024, 1024, 1024),
        _workload("einsum_product_key", "bchak,hank->bchan", 4, 256, 8, 2, 64, 512),
        _workload("einsum_small", "btc,ck->btk", 4, 8, 8, 8),
        *(_workload(f"sweep_{name}", *contraction) for name, contraction in _SWEEP.items()),
    ]


def summarize_sweep(rows: Sequence[Row]) -> None:
    swept = [r for r in rows if r.workload.startswith("sweep_") and r.contender == "fused"]
    for dtype in dict.fromkeys(row.dtype for row in swept):
        for mode in ("forward", "both"):
            ratios = [getattr(row, f"{mode}_ratio") for row in swept if row.dtype == dtype]
            if all(ratios):
                mean = statistics.geometric_mean(ratios)
                print(f"sweep, {dtype}, {mode}: geometric mean {mean:.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    harness.main(workloads, summarize_sweep)
