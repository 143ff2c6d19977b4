"""Every kernel against float64: the op table, and the edges of the CUDA kernels' own tiles."""

import cases
import device
import hiding_rows
import numpy as np
import op_rows
import pytest
import row_makers
from row_makers import (
    additive_scores,
    attention,
    block_einsum,
    block_method,
    einsum,
    expert_matmul,
    index_select_cat,
    qkv_projection,
    random_index,
    random_layout,
    random_mask,
    routing,
    scaled_index_add,
)


def for_the_core(row):
    """The core's einsum takes two operands, so a lone one is multiplied by a scalar."""
    if row.kind == "einsum" and len(row.shapes) == 1:
        return einsum(row.options["equation"].replace("->", ",->"), *row.shapes, ())
    return row


# Python makes an einsum of more operands out of those of two.
TABLE = {
    name: for_the_core(row)
    for name, row in op_rows.ALL.items()
    if row.kind != "einsum" or len(row.shapes) <= 2
}

# Attention as models call it, at lengths that the emulator can run.
MODELS = {
    "attention_bert": attention(
        (2, 128, 1, 64),
        mask=np.arange(128) < np.reshape([128, 50], (2, 1, 1, 1)),
        dropout_rate=0.1,
        seed=[1, 2],
    ),
    "attention_prefill": attention((1, 140, 4, 128), (1, 140, 2, 128), causal=True),
    "attention_decoding": attention((1, 1, 4, 128), (1, 200, 2, 128)),
}

EVERY_OPTION = {"causal": True, "query_offset": 70, "dropout_rate": 0.2, "seed": [5, 6]}
TILE_EDGES = {
    **{
        f"attention_heads_of_{size}": attention(
            (1, 77, 2, size),
            (1, 133, 1, size),
            biases=[(2, 77, 133)],
            mask=random_mask((77, 133)),
            **EVERY_OPTION,
        )
        for size in (1, 8, 40, 64, 128, 160, 256)
    },
    **{f"attention_length_{n}": attention((2, n, 1, 8), biases=[(n, n)]) for n in (1, 17, 64, 257)},
    "attention_every_bias_shape": attention(
        (2, 3, 70, 2, 8),
        (2, 3, 66, 2, 8),
        biases=[(), (66,), (70, 1), (2, 1, 1), (3, 1, 70, 66), (2, 1, 2, 1, 66), (2, 3, 2, 70, 66)],
    ),
    "attention_most_biases": attention((2, 5, 2, 4), biases=[(2, 1, 5, 5), (2, 1, 5)] * 16),
    **{
        f"attention_by_position_with_heads_of_{size}": attention(
            (2, 77, 2, size),
            (2, 133, 1, size),
            window=(90, 5),
            segment_ids=(row_makers.runs(77, 30), row_makers.runs(133, 70)),
            relative_bias=(2, 101),
            soft_cap=2.0,
            sinks=True,
            return_logsumexp=True,
            **EVERY_OPTION,
        )
        for size in (8, 64, 160)
    },
    **{
        f"attention_bare_tiles_of_{size}": attention(
            (1, 70, 1, size), (1, 270, 1, size), window=(190, 0), query_offset=200
        )
        for size in (32, 64, 128, 256)
    },
    "attention_split_and_folded_keys": attention(
        (2, 1, 6, 32),
        (2, 800, 2, 32),
        biases=[(6, 1, 800), (2, 1, 1, 800)],
        mask=random_mask((2, 6, 1, 800)),
        relative_bias=(6, 41),
        sinks=True,
        return_logsumexp=True,
        **EVERY_OPTION | {"query_offset": [700, 30]},
    ),
    "attention_split_bare_keys": attention((1, 1, 2, 32), (1, 600, 1, 32)),
    # From 16 tiles of queries on, several launches take turns at dquery.
    "attention_queries_in_classes": attention(
        (1, 1030, 2, 5), (1, 140, 1, 5), biases=[(1030, 140)], causal=True, query_offset=-400
    ),
    "attention_hidden_queries": attention((2, 130, 2, 8), mask=random_mask((2, 2, 130, 1), 0.5)),
    "attention_hidden_tiles": attention(
        (1, 200, 1, 8),
        biases=[(200, 200)],
        mask=np.arange(200)[:, None] // 64 == np.arange(200) // 64,
    ),
    "attention_offsets_past_either_end": attention(
        (4, 70, 1, 8), causal=True, query_offset=[-(2**40), -66, 3, 2**40]
    ),
    "einsum_aligned": einsum("ik,kj->ij", (136, 200), (200, 144)),
    "einsum_aligned_transposed": einsum("ki,jk->ji", (200, 136), (144, 200)),
    "einsum_short_runs": einsum("aibk,kcbj->jaci", (9, 4, 5, 12), (12, 7, 5, 4)),
    "einsum_diagonal_of_a_product": einsum("iik,kj->ij", (20, 20, 16), (16, 24)),
    "einsum_broadcast_gradient": einsum("ijk,kl->il", (20, 8, 16), (16, 24)),
    "qkv_aligned": qkv_projection((2, 72, 80), (5, 16), heads_first=True, with_residual=True),
    "qkv_split_with_residual": qkv_projection((5, 16), (9, 128), with_residual=True),
    **{
        f"block_{packed}_of_{size}": block_einsum(
            "hrc,hct->hrt" if packed == "a" else "hrt,hct->hrc",
            (2, 4 * size, 3 * size if packed == "a" else 40),
            (2, 3 * size, 40),
            packed,
            random_layout(4, 3, size, 0.7),
        )
        for packed in ("a", "out")
        for size in (1, 12, 72)
    },
    "block_split_sum": block_einsum("tr,tc->rc", (1100, 6), (1100, 8), "out", op_rows.TINY_LAYOUT),
    "block_large_mask": block_einsum("tc,ck->tk", (3, 80), (80, 66), "b", random_layout(40, 33, 2)),
    "block_pack_wide": block_method("pack", (2,), random_layout(3, 4, 24)),
    "block_unpack_odd": block_method("unpack", (2,), random_layout(30, 40, 3)),
    "scaled_index_add_long_index": scaled_index_add((50, 16), random_index(2100, 50)),
    "index_select_cat_long_index": index_select_cat([(3000,)], [random_index(1500, 3000)]),
    "additive_scores_long_keys": additive_scores((), 3, 300, 24),
    "additive_scores_long_queries": additive_scores((), 100, 3, 20),
    "experts_aligned": expert_matmul(routing([129, 0, 71], 2), (3, 72, 80)),
    "experts_at_the_edges_of_tiles": expert_matmul(
        routing([0, 32, 33, 31, 0, 0, 64, 1, 1, 0], 3), (10, 16, 8), transpose_kernels=True
    ),
    # The gradients of the kernels take these 2600 slots in pieces of 520.
    "experts_in_pieces": expert_matmul(routing([519, 521, 0, 1041, 519], 2), (5, 9, 8)),
    "experts_in_whole_pieces": expert_matmul(routing([520, 1040], 1), (2, 3, 5)),
    # The slots' rows are then as close in memory as the elements of a vector.
    "experts_of_one_number": expert_matmul(routing([40, 24], 2), (2, 1, 1), shared=False),
    "experts_split_and_shared": expert_matmul(routing([3, 0, 3], 2), (3, 7, 1030)),
    "experts_split_and_biased": expert_matmul(routing([3, 0, 3], 2), (3, 1030, 7)),
}


def drawn_einsum(random):
    """Labels in any order, with diagonals, lone sums and broadcasts."""
    sizes = dict(zip("abcd", random.choice([1, 2, 3, 8, 16, 19], 4), strict=True))
    terms = [random.choice(list(sizes), random.integers(1, 4)) for _ in range(2)]
    labels = sorted({*terms[0], *terms[1]})
    output = random.permutation(labels)[: random.integers(len(labels) // 2, len(labels) + 1)]
    broadcast = random.choice([*labels, *"wxyz"])
    a = tuple(1 if label == broadcast else int(sizes[label]) for label in terms[0])
    b = tuple(int(sizes[label]) for label in terms[1])
    return einsum("{},{}->{}".format(*map("".join, (*terms, output))), a, b)


def drawn_attention(random):
    """Biases and a mask that broadcast in any way."""
    batch, key_heads, group = map(int, random.integers(1, 3, 3))
    queries, keys, size = map(int, random.choice([1, 15, 33, 64, 66], 3))
    logits = (batch, key_heads * group, queries, keys)
    first, second, mask = (tuple(np.where(random.random(4) < 0.5, logits, 1)) for _ in range(3))
    return attention(
        (batch, queries, key_heads * group, size),
        (batch, keys, key_heads, size),
        biases=[first, second],
        mask=random.random(mask) < 0.8,
        causal=bool(random.integers(2)),
        query_offset=random.integers(-3, keys, batch),
    )


def drawn_experts(random):
    """Routing in which a few experts take most slots, and every option."""
    tokens, choices, experts, channels, outputs = map(int, random.choice([1, 2, 3, 8, 17], 5))
    index = random.choice(experts, (tokens, choices), p=random.dirichlet([0.3] * experts))
    return expert_matmul(
        index, (experts, channels, outputs), *map(bool, random.integers(2, size=3))
    )


DRAWN = {
    f"{draw.__name__}_{seed}": draw(np.random.default_rng(seed))
    for draw, count in ((drawn_einsum, 40), (drawn_attention, 12), (drawn_experts, 8))
    for seed in range(count)
}
# Several tiles of queries and of keys, and split keys with folded heads.
HIDING_SIZES = [(2, 70, 2, 1, 100), (2, 7, 2, 2, 9), (2, 1, 4, 2, 600)]
DRAWN |= {f"drawn_hiding_{seed}": hiding_rows.drawn(seed, HIDING_SIZES) for seed in range(24)}

# One for each gradient op, with every gradient that it has.
PARTLY_TRAINED = (
    "attention_every_option",
    "attention_by_position",
    "attention_finite_hiding",
    "qkv_keras",
    "qkv_packed",
    "einsum_diagonal",
    "block_mixing",
    "scaled_index_add",
    "index_select_cat",
    "additive_scores",
    "additive_scores_long_queries",
    "experts",
)
ROWS = {**TABLE, **MODELS, **TILE_EDGES, **DRAWN}

# These come first, in case time runs out: every kernel over several tiles, and the models' shapes.
MOST_TELLING = (
    "einsum_aligned",
    "attention_shared_bias",
    "scaled_index_add_wide",
    "index_select_cat_many_rows",
    "additive_scores_decoder",
    "qkv_aligned",
    "block_out_of_72",
    "experts_aligned",
    *MODELS,
    "attention_heads_of_256",
    "einsum_split_sum",
    "einsum_long_dot",
    "block_a_of_72",
    "block_softmax_wide",
    "block_pack_wide",
    "additive_scores_long_queries",
    "experts_in_pieces",
)
IN_ORDER = [
    (name, dtype)
    for names in (MOST_TELLING, [name for name in ROWS if name not in MOST_TELLING])
    for dtype in device.FLOAT_TYPES
    for name in names
]


@pytest.mark.parametrize(("name", "dtype"), IN_ORDER)
def test_results_and_gradients(name, dtype):
    cases.assert_matches_oracle(ROWS[name], dtype)


@pytest.mark.parametrize("name", PARTLY_TRAINED)
def test_each_gradient_alone(name):
    case = ROWS[name]
    for wanted in range(len(case.shapes)):
        skip = [i for i in range(len(case.shapes)) if i != wanted]
        cases.assert_matches_oracle(case, "float16", skip=skip)


@pytest.mark.skipif(device.EMULATED, reason="small tests pass the emulator's limit on a grid")
@pytest.mark.parametrize(
    "row",
    [
        attention((65_537, 2, 1, 8), biases=[(2, 2)]),
        einsum("bij,bjk->bik", (65_537, 5, 4), (65_537, 4, 5)),
        additive_scores((65_537,), 5, 2, 8),
    ],
    ids=lambda row: row.kind,
)
def test_a_batch_beyond_the_second_grid_dimension(row):
    cases.assert_matches_oracle(row, "float16")
