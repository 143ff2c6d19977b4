"""Every named workload, for the CPU's benchmarks and the GPU's. A new one is a line here."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import Any, TypeVar

from benchmarks.workloads.jobs import (
    AdditiveScores,
    Attention,
    Bias,
    BlockEinsum,
    Einsum,
    ExpertMatmul,
    Gather,
    Job,
    OuterProductMean,
    QkvProjection,
    Scatter,
    TriangleMultiplication,
)

_Kind = TypeVar("_Kind", bound=Job)

EVOFORMER_BATCHES = (1, 2, 4, 8, 16)
BLOCK_PERCENT = 10


def evoformer(name: str, *shape: int) -> Attention:
    """Rows of `[..., N, L, H, D]` share a trained pair bias, and each has its own mask bias."""
    *outer, rows, length, heads, _ = shape
    mask = Bias((*outer, rows, 1, 1, length), hides=True)
    return Attention(name, shape, (mask, Bias((*outer, 1, heads, length, length))))


def evoformer_sweep(batches: Sequence[int]) -> list[Attention]:
    return [
        evoformer(f"evoformer_b{b}" if b > 1 else "evoformer", b, 256, 256, 4, 32) for b in batches
    ]


def block_modes(
    percent: int, edge: int = 4096, length: int = 1024, size: int = 32
) -> list[BlockEinsum]:
    return [
        BlockEinsum(f"block_{packed}_{percent}", packed, percent, -(-edge // size), size, length)
        for packed in BlockEinsum.equations
    ]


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

ALL: list[Job] = [
    Scatter("scaled_index_add", 28, 48, 257, 1536),
    Gather("index_select_cat", ((28, 48, 257 * 1536), (30, 50, 192 * 1536))),
    Scatter("scatter_unscaled", 28, 48, 257, 1536, scaled=False),
    Scatter("scatter_wide", 28, 48, 1, 394752),
    Scatter("scatter_wide_unscaled", 28, 48, 1, 394752, scaled=False),
    Scatter("scatter_115_of_192", 115, 192, 50, 1536),
    Scatter("scatter_7401_of_12336", 7401, 12336, 1, 1536),
    Scatter("scatter_5760_of_9600", 5760, 9600, 1, 1536),
    Scatter("scatter_2467_of_12336", 2467, 12336, 1, 1536),
    AdditiveScores("bahdanau_mlperf", 1280, 1, 66, 1024),
    AdditiveScores("bahdanau_nvidia", 128, 10, 128, 1024),
    QkvProjection("qkv_bert_large", 24, 512, 1024, 16, 64),
    QkvProjection("qkv_odd_lengths", 7, 197, 768, 12, 64),
    Einsum("einsum_dense", "btc,ck->btk", (4, 1024, 1024, 1024)),
    Einsum("einsum_product_key", "bchak,hank->bchan", (4, 256, 8, 2, 64, 512)),
    Einsum("einsum_small", "btc,ck->btk", (4, 8, 8, 8)),
    *(Einsum(f"sweep_{name}", entry[0], entry[1:]) for name, entry in _SWEEP.items()),
    *(
        Einsum(f"thin_{order}_{rows}", f"mk,{order}->mn", (rows, 4096, 4096))
        for order in ("kn", "nk")
        for rows in (1, 4, 8, 16)
    ),
    *block_modes(BLOCK_PERCENT),
    ExpertMatmul("experts_8_of_64", 4096, 8, 64, 512, 1024),
    ExpertMatmul("experts_2_of_8", 4096, 2, 8, 512, 1024),
    ExpertMatmul("experts_uneven", 4096, 2, 8, 512, 1024, uneven=True),
    ExpertMatmul("experts_decoding", 4, 8, 64, 2048, 768),
    *evoformer_sweep(EVOFORMER_BATCHES),
    evoformer("msa_rows", 128, 256, 8, 32),
    evoformer("triangle", 384, 384, 4, 32),
    evoformer("extra_msa", 1024, 256, 8, 8),
    evoformer("odd_sizes", 100, 300, 5, 20),
    Attention("swin", (32, 64, 49, 3, 32), (Bias((3, 49, 49)), Bias((64, 1, 49, 49), hides=True))),
    Attention("t5", (8, 512, 8, 64), (Bias((8, 512, 512)),)),
    Attention("bert", (8, 128, 12, 64), shortest=64, dropout_rate=0.1),
    Attention("causal", (1, 2048, 12, 64), causal=True),
    Attention("decode", (1, 1, 12, 64), keys=512),
    Attention("plain", (8, 512, 12, 64)),
    Attention("padded", (8, 512, 12, 64), shortest=128),
    Attention("vit", (16, 197, 12, 64)),
    Attention("causal_4096", (1, 4096, 8, 64), causal=True),
    Attention("prefill", (1, 2048, 16, 128), group=4, causal=True),
    Attention("decoding", (8, 1, 32, 128), keys=4096, group=4),
]

# The ops inside the protein layers. They have no public function, so only tuning calls them alone.
PROTEIN: list[Job] = [
    TriangleMultiplication("triangle_outgoing", 256, 128, 128),
    TriangleMultiplication("triangle_incoming", 256, 128, 128, incoming=True),
    OuterProductMean("outer_product_mean", 128, 256, 256, 32, 128),
]

# What a GPU runs by default. Its time may run out, so the most telling come first.
GPU_ORDER = (
    *("evoformer", "plain", "scaled_index_add", "index_select_cat", "bahdanau_mlperf"),
    *("einsum_dense", "prefill", "decoding", "bert", "bahdanau_nvidia", "block_b_10"),
    *("qkv_bert_large", "experts_8_of_64", "t5", "causal", "padded", "einsum_product_key"),
    *("triangle", "block_a_10", "block_out_10", "experts_decoding", "vit", "causal_4096"),
)


def of_kind(kind: type[_Kind]) -> list[_Kind]:
    return [job for job in ALL if isinstance(job, kind)]


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The names that match these shell patterns, in the patterns' order."""
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise LookupError(f"no workload matches '{pattern}'; there are {', '.join(names)}")
    return list(dict.fromkeys(name for p in patterns for name in fnmatch.filter(names, p)))
