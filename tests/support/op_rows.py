"""The one table of cases behind the CPU, XLA and CUDA checks. It needs no TensorFlow.

A new form of an op is a new row.
"""

import functools

import numpy as np
from row_makers import (
    Hiding,
    additive_scores,
    attention,
    block_einsum,
    block_method,
    einsum,
    expert_matmul,
    extended,
    index_select_cat,
    qkv_projection,
    random_ids,
    random_index,
    random_layout,
    random_mask,
    routing,
    runs,
    scaled_index_add,
)

TINY_LAYOUT = random_layout(3, 4, 2, 0.7)
WIDE_LAYOUT = random_layout(11, 9, 32)
NO_BLOCKS = random_layout(2, 3, 2, 0)

# Small enough for numerical gradients.
SMALL = {
    "attention": attention((2, 3, 2, 4)),
    "attention_evoformer": attention((1, 2, 3, 2, 2), biases=[(1, 2, 1, 1, 3), (1, 1, 2, 3, 3)]),
    "attention_every_option": attention(
        (2, 3, 4, 2),
        (2, 5, 2, 2),
        biases=[(3, 5), (4, 1, 5), (3, 1)],
        value_size=3,
        mask=random_mask((2, 1, 3, 5)),
        scale=0.9,
        causal=True,
        query_offset=[2, 1],
        dropout_rate=0.25,
        seed=[3, -4],
    ),
    "attention_by_position": attention(
        (2, 4, 4, 2),
        (2, 6, 2, 2),
        biases=[(4, 6), (4, 1)],
        value_size=3,
        query_offset=[2, 0],
        window=(3, 1),
        segment_ids=(np.array([[0, 0, 7, 0], [0, 0, 0, 3]]), np.array([0, 0, 7, 0, 7, 0], "i")),
        relative_bias=(4, 5),
        soft_cap=1.5,
        sinks=True,
        return_logsumexp=True,
    ),
    "attention_finite_hiding": attention(
        (2, 3, 2, 2),
        (2, 4, 1, 2),
        biases=[(4,), (3, 1)],
        mask=random_mask((2, 1, 3, 4)),
        causal=True,
        hiding=Hiding(
            [(), (3, 4)], -1, zeroes=True, faint=np.arange(4) == 1, query_mask=np.arange(3) != 1
        ),
    ),
    "qkv": qkv_projection((2, 3, 4), (2, 3)),
    "qkv_heads_first": qkv_projection((2, 3, 4), (2, 3), heads_first=True, with_residual=True),
    "qkv_keras": qkv_projection((3, 4), [(4, 2), (2, 2), (2, 3)], "keras", (True, False, True)),
    "qkv_packed": qkv_projection((2, 1, 3, 4), (2, 2), "packed", with_residual=True),
    "einsum": einsum("btc,ck->btk", (2, 3, 4), (4, 5)),
    "einsum_batched": einsum("bchak,hank->bchan", (2, 2, 2, 2, 3), (2, 2, 4, 3)),
    "einsum_diagonal": einsum("ijj,k->ik", (2, 3, 3), (4,)),
    "einsum_lone_sum": einsum("ij,jk->k", (2, 3), (3, 4)),
    "einsum_broadcast": einsum("...ij,...jk", (2, 1, 3, 1), (3, 4, 2)),
    "einsum_one_operand": einsum("ijki->kj", (2, 3, 4, 2)),
    "einsum_three_operands": einsum("ij, jK, Kl -> li", (2, 3), (3, 4), (4, 2)),
    "block_weights": block_einsum("tc,ck->tk", (3, 6), (6, 8), "b", TINY_LAYOUT),
    "block_scores": block_einsum("qhd,khd->hqk", (6, 2, 2), (8, 2, 2), "out", TINY_LAYOUT),
    "block_mixing": block_einsum("hqk,kd->qhd", (2, 6, 8), (8, 3), "a", TINY_LAYOUT),
    "block_pack": block_method("pack", (), TINY_LAYOUT),
    "block_unpack": block_method("unpack", (2,), TINY_LAYOUT),
    "block_softmax": block_method("softmax", (2,), TINY_LAYOUT),
    "scaled_index_add": scaled_index_add((4, 2, 3), [2, 0, 2]),
    "scaled_index_add_plain": scaled_index_add((3, 5), [1], scaled=False, alpha=1.0),
    "index_select_cat": index_select_cat([(3, 4), (2, 2, 3), (4,)], [[2, 2, 0], [1], [3, 0]]),
    "additive_scores": additive_scores((2,), 3, 5, 4),
    "additive_scores_one_query": additive_scores((), 1, 3, 5, biased=False),
    # With an eighth of the experts for each token, which "auto" gives to the kernels on a GPU too.
    "experts": expert_matmul([[[3, 0], [15, 3], [3, 3]]], (16, 4, 5)),
    "experts_own_rows": expert_matmul(
        routing([4, 0, 2], 3), (3, 5, 4), shared=False, biased=False, transpose_kernels=True
    ),
}

# Large enough for several tiles, blocks and threads, and for every way of splitting a sum.
LARGE = {
    "attention_shared_bias": attention(
        (2, 9, 70, 2, 32), biases=[(2, 9, 1, 1, 70), (2, 1, 2, 70, 70)]
    ),
    "attention_of_windows": attention(
        (32, 2, 19, 3, 8), biases=[(3, 19, 19), (2, 1, 19, 19)], mask=random_mask((19, 19))
    ),
    "attention_float32_bias": attention((3, 50, 2, 20), biases=[(2, 50, 50)], float32_biases=True),
    "attention_long_causal": attention((1, 620, 1, 24), biases=[(620, 620)], causal=True),
    "attention_one_large_bias": attention(
        (3, 300, 1, 8), biases=[(300, 300)], dropout_rate=0.1, seed=[1, 2]
    ),
    "attention_few_keys": attention(
        (1, 1500, 2, 16), (1, 140, 1, 16), biases=[(140,), (1500, 140)]
    ),
    "attention_partly_hidden": attention((1, 512, 1, 32), causal=True),
    "attention_long_cache": attention(
        (2, 1, 6, 16), (2, 2500, 1, 16), causal=True, query_offset=[2400, 700]
    ),
    "attention_masked_dropout": attention(
        (3, 77, 4, 16),
        (3, 300, 2, 16),
        value_size=40,
        mask=random_mask((3, 1, 1, 300)) & (np.arange(300) // 64 != 2),
        dropout_rate=0.1,
        seed=[2**40, 7],
    ),
    "attention_few_queries": attention((1, 3, 2, 20), (1, 2100, 2, 20), biases=[(2, 3, 2100)]),
    "attention_narrow_heads": attention((2, 40, 3, 1), value_size=9),
    "attention_holes": attention(
        (2, 60, 4, 12), (2, 150, 2, 12), [(4, 1, 150)], mask=random_mask((60, 150))
    ),
    "attention_window": attention((2, 700, 2, 16), window=(130, 20), soft_cap=2.0),
    "attention_packed": attention(
        (2, 500, 2, 16), causal=True, segment_ids=np.stack([runs(500, 1, 200), runs(500, 333)])
    ),
    "attention_scattered_ids": attention(
        (2, 90, 4, 12),
        (2, 450, 2, 12),
        mask=random_mask((450,)),
        segment_ids=(random_ids((2, 90), 5), random_ids((450,), 4)),
        return_logsumexp=True,
    ),
    "attention_relative_bias": attention((3, 420, 2, 16), relative_bias=(2, 257)),
    "attention_float32_table_and_sinks": attention(
        (2, 70, 2, 16), relative_bias=(2, 1, 301), sinks=True, float32_biases=True
    ),
    "attention_sinks": attention(
        (1, 620, 2, 16), biases=[(620, 1)], causal=True, sinks=True, return_logsumexp=True
    ),
    "attention_decoding_by_position": attention(
        (2, 1, 6, 16),
        (2, 2500, 2, 16),
        query_offset=[2400, 700],
        window=(1500, 0),
        segment_ids=(np.array([[1], [0]]), runs(2500, 1000)),
        relative_bias=(6, 2001),
        soft_cap=3.0,
        sinks=True,
        return_logsumexp=True,
    ),
    "attention_decoding_mask_of_each_head": attention(
        (1, 1, 8, 64), (1, 500, 8, 64), mask=np.arange(500) > 50 * np.arange(8).reshape(1, 8, 1, 1)
    ),
    # The first queries see no key, or only faint ones.
    "attention_left_padded": attention(
        (2, 200, 1, 16),
        biases=[(200,)],
        mask=np.arange(200) >= np.reshape([0, 31], (2, 1, 1, 1)),
        causal=True,
        hiding=Hiding([(), (200,)], faint=np.arange(200) < 45),
    ),
    "attention_decoding_an_empty_cache": extended(
        attention(
            (2, 1, 4, 8),
            (2, 1100, 2, 8),
            causal=True,
            query_offset=[600, -1],
            hiding=Hiding([(4, 1, 1)], adds=True),
        )
    ),
    "qkv_blocks": qkv_projection((3, 90, 130), (5, 20), heads_first=True, with_residual=True),
    "qkv_many_tokens": qkv_projection((5, 900, 24), [(4, 8), (1, 8), (1, 5)], "keras"),
    "qkv_few_tokens": qkv_projection((2, 2, 70), (4, 67)),
    "qkv_deep": qkv_projection((13, 2200), (2, 40), "packed"),
    "einsum_blocks": einsum("ik,kj->ij", (1100, 70), (70, 600)),
    "einsum_deep": einsum("ki,jk->ij", (2500, 50), (90, 2500)),
    "einsum_split_sum": einsum("abi,abj->ij", (70, 300, 9), (70, 300, 20)),
    "einsum_in_place": einsum("ki,kj->ij", (1300, 101), (1300, 80)),
    "einsum_many_batches": einsum("bij,bjk->bik", (700, 5, 7), (700, 7, 9)),
    "einsum_triangle": einsum("ikc,jkc->ijc", (30, 150, 40), (27, 150, 40)),
    "einsum_long_triangle": einsum("kic,kjc->ijc", (600, 9, 20), (600, 270, 20)),
    "einsum_tiny_matrices": einsum("bij,bjk->bik", (3000, 3, 3), (3000, 3, 4)),
    "einsum_matrix_vector": einsum("ik,jk->ij", (300, 4500), (2, 4500)),
    "einsum_low_rank": einsum("btc,cr->btr", (3, 333, 301), (301, 7)),
    "einsum_vocabulary": einsum("tc,vc->tv", (19, 200), (1001, 200)),
    "einsum_few_rows": einsum("ik,kj->ij", (5, 1301), (1301, 259)),
    "einsum_vector_matrix": einsum("bk,bkj->bj", (2, 3001), (2, 3001, 70)),
    "einsum_long_dot": einsum("ak,ak->", (3, 100_001), (3, 100_001)),
    "einsum_trace_of_product": einsum("bij,bji->b", (2, 700, 300), (2, 300, 700)),
    "einsum_narrow_dots": einsum("ij,ij->j", (50_000, 3), (50_000, 3)),
    "einsum_elementwise": einsum("abc,ac->abc", (30, 70, 300), (30, 300)),
    "einsum_transposed_product": einsum("ij,ji->ij", (300, 700), (700, 300)),
    "einsum_outer": einsum("i,j->ij", (300,), (2500,)),
    "block_weights_wide": block_einsum("btc,ck->btk", (2, 300, 352), (352, 288), "b", WIDE_LAYOUT),
    "block_scores_wide": block_einsum(
        "bqhd,bkhd->bhqk", (2, 352, 3, 40), (2, 288, 3, 40), "out", WIDE_LAYOUT
    ),
    "block_softmax_wide": block_method("softmax", (2, 3), WIDE_LAYOUT),
    "scaled_index_add_wide": scaled_index_add((5, 3, 9001), [4, 1, 4, 4]),
    "scaled_index_add_narrow": scaled_index_add((300, 170, 3), random_index(200, 300)),
    "index_select_cat_many_rows": index_select_cat(
        [(900, 301), (3, 50_000)], [random_index(700, 900), [2, 0, 2]]
    ),
    "additive_scores_decoder": additive_scores((70,), 1, 23, 300),
    "additive_scores_many_queries": additive_scores((2, 1), 37, 42, 1100),
    # Experts with most of the slots, with a few, with one and with none.
    "experts_uneven": expert_matmul(routing([0, 530, 1, 37, 0, 7, 61, 0], 2), (8, 67, 131)),
    "experts_all_on_one": expert_matmul(
        routing([0, 333, 0], 3), (3, 130, 41), shared=False, transpose_kernels=True
    ),
    "experts_deep": expert_matmul(routing([19, 2], 1), (2, 2200, 35), biased=False),
    "experts_decoding": expert_matmul([[6, 1, 4], [4, 0, 7]], (8, 301, 259)),
}

EMPTY = {
    "attention_no_batch": attention((0, 3, 2, 4), biases=[(3, 3)]),
    "attention_no_queries": attention((2, 0, 2, 4), (2, 3, 2, 4), biases=[(3,)]),
    "attention_no_keys": attention((2, 3, 2, 4), (2, 0, 2, 4), biases=[(3, 1)]),
    "attention_no_keys_to_hide": attention(
        (2, 3, 2, 4), (2, 0, 2, 4), causal=True, sinks=True, hiding=Hiding([(3, 1)])
    ),
    "attention_no_heads": attention((2, 3, 0, 4), biases=[(3, 3)]),
    "attention_no_head_size": attention((2, 3, 2, 0), biases=[(3, 3)], value_size=2),
    "attention_no_value_size": attention((2, 3, 2, 4), value_size=0),
    **{
        f"attention_sinks_and_no_{name}": attention(
            query, key, [(1, 1)], size, relative_bias=(5,), sinks=True, return_logsumexp=True
        )
        for name, query, key, size in (
            ("keys", (2, 3, 2, 4), (2, 0, 2, 4), 4),
            ("queries", (2, 0, 2, 4), (2, 3, 2, 4), 4),
            ("value_size", (2, 3, 2, 4), None, 0),
        )
    },
    "qkv_no_tokens": qkv_projection((2, 0, 4), (2, 3)),
    "qkv_no_channels": qkv_projection((2, 3, 0), (2, 3), with_residual=True),
    "qkv_no_features": qkv_projection((3, 4), [(2, 0), (1, 3), (0, 2)], "keras"),
    "einsum_nothing_to_sum": einsum("ik,kj->ij", (2, 0), (0, 3)),
    "einsum_no_rows": einsum("ik,kj->ij", (0, 2), (2, 3)),
    "einsum_broadcast_to_nothing": einsum("ij,ij->j", (1, 3), (0, 3)),
    "block_no_weights": block_einsum("tc,ck->tk", (3, 4), (4, 6), "b", NO_BLOCKS),
    "block_no_scores": block_einsum("qd,kd->qk", (4, 2), (6, 2), "out", NO_BLOCKS),
    "block_no_tokens": block_einsum("tc,ck->tk", (0, 6), (6, 8), "b", TINY_LAYOUT),
    "block_pack_nothing": block_method("pack", (2,), NO_BLOCKS),
    "block_softmax_of_nothing": block_method("softmax", (2,), NO_BLOCKS),
    "scaled_index_add_no_index": scaled_index_add((3, 4), []),
    "scaled_index_add_no_rows": scaled_index_add((0, 4), []),
    "scaled_index_add_no_columns": scaled_index_add((3, 2, 0), [1]),
    "index_select_cat_empty": index_select_cat([(3, 4), (0, 2), (2, 0), (2,)], [[], [], [1], [1]]),
    "additive_scores_no_batch": additive_scores((0,), 3, 2, 4),
    "additive_scores_no_queries": additive_scores((2,), 0, 2, 4),
    "additive_scores_no_keys": additive_scores((2,), 3, 0, 4),
    "additive_scores_no_channels": additive_scores((2,), 3, 2, 0),
    "experts_no_tokens": expert_matmul(np.zeros((0, 2), int), (3, 4, 5)),
    "experts_no_choices": expert_matmul(np.zeros((2, 0), int), (3, 4, 5)),
    "experts_none": expert_matmul(np.zeros((2, 0), int), (0, 4, 5), shared=False),
    "experts_no_channels": expert_matmul([[2, 0], [2, 2]], (3, 0, 5)),
    "experts_no_outputs": expert_matmul([[2, 0], [2, 2]], (3, 4, 0)),
}


def _shifted(*shifts):
    return lambda *inputs: [x + shift for x, shift in zip(inputs, shifts, strict=True)]


def _peaked(position, height):
    """Raises the eighth entry along the last axis of one input."""

    def transform(*inputs):
        peak = height * (np.arange(inputs[position].shape[-1]) == 7)
        return [x + peak if i == position else x for i, x in enumerate(inputs)]

    return transform


def _widely_scaled(*inputs):
    """Each entry gets a magnitude of its own, from 1/64 to 4."""
    return [x * 2.0 ** np.random.default_rng(9).integers(-6, 3, x.shape) for x in inputs]


def _hard(name, make, shifts, peak):
    return {
        f"{name}_shifted": make(transform=_shifted(*shifts)),
        f"{name}_peaked": make(transform=_peaked(*peak)),
        f"{name}_widely_scaled": make(transform=_widely_scaled),
    }


def _hard_attention(name, query, key):
    make = functools.partial(attention, query, key, biases=[(query[-3], key[-3])])
    rows = _hard(name, make, (0, 10, 10, 0), (3, 12))
    return {name: extended(row) for name, row in rows.items()}


_BLOCKS = random_layout(4, 5, 16, 0.6)

# Inputs like a trained model's: with a shared mean, with one dominant entry, or of many magnitudes.
HARD = {
    **_hard_attention("attention", (2, 130, 2, 33), (2, 200, 2, 33)),
    **_hard_attention("attention_short", (4, 60, 1, 20), (4, 64, 1, 20)),
    **_hard_attention("attention_decoding", (1, 2, 4, 33), (1, 1100, 2, 33)),
    **_hard(
        "qkv",
        functools.partial(qkv_projection, (2, 40, 70), (2, 12), "packed"),
        (10, 0, 10),
        (0, 100),
    ),
    **_hard(
        "einsum", functools.partial(einsum, "ik,kj->ij", (40, 300), (300, 50)), (10, 0), (0, 100)
    ),
    **_hard(
        "block_einsum",
        functools.partial(block_einsum, "tc,ck->tk", (30, 64), (64, 80), "b", _BLOCKS),
        (10, 0),
        (0, 100),
    ),
    **_hard(
        "block_softmax", functools.partial(block_method, "softmax", (2,), _BLOCKS), (10,), (0, 12)
    ),
    **_hard(
        "scaled_index_add",
        functools.partial(scaled_index_add, (9, 5, 40), random_index(30, 9)),
        (10, 10, 0),
        (1, 100),
    ),
    **_hard(
        "index_select_cat",
        functools.partial(index_select_cat, [(9, 40)], [random_index(30, 9)]),
        (10,),
        (0, 100),
    ),
    **_hard(
        "additive_scores",
        functools.partial(additive_scores, (2,), 7, 20, 70),
        (10, -10, 0, 0),
        (2, 100),
    ),
    **_hard(
        "experts",
        functools.partial(expert_matmul, routing([50, 3, 27], 2), (3, 70, 24)),
        (10, 0, 10),
        (0, 100),
    ),
}

ALL = {**SMALL, **LARGE, **HARD, **EMPTY}
