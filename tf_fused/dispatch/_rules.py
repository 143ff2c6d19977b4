"""The table of `choose`. The first rule that holds decides, and without one the kernel runs.

docs/api.md shows the same table, and a test keeps the two equal.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection

import tensorflow as tf

from tf_fused._core import MAX_GPU_HEAD_SIZE
from tf_fused.dispatch import _conditions as when
from tf_fused.dispatch import _first_use, _gpu
from tf_fused.dispatch._call import Call, Implementation

REFERENCE, STOCK = Implementation.REFERENCE, Implementation.STOCK


class Kind(enum.Enum):
    """Why a rule exists. That decides under which backends it applies."""

    # The rule applies under every backend.
    ALWAYS = "always"
    # The kernel cannot run. "auto" warns once, and "native" raises.
    LIMIT = "limit"
    # The kernel may fail. "auto" warns once, and "native" runs it.
    DOUBT = "doubt"
    # Stock ops should be faster. "native" runs the kernel.
    SPEED = "speed"


@dataclasses.dataclass(frozen=True)
class Rule:
    """One row of the table: if `holds` is true of a call of one of `ops`, the kernel is not run."""

    kind: Kind
    ops: Collection[str]
    reason: str
    # The condition. It may return text for "true", which then replaces `reason`.
    holds: Callable[[Call], bool | str | None]
    # What each `Caller` runs instead of the kernel. With None, the rule does not apply to it.
    op: Implementation | None = None
    stand_in: Implementation | None = None
    fuse: Implementation | None = None


_PRODUCTS = ("einsum", "qkv_projection")
_WITHOUT_CUDA = ("linear_cross_entropy", "triangle_multiplication", "outer_product_mean")
WITH_CUDA = (
    *("attention", *_PRODUCTS, "block_einsum", "BlockLayout"),
    *("scaled_index_add", "index_select_cat", "additive_scores", "expert_matmul"),
)
EVERY_OP = (*WITH_CUDA, *_WITHOUT_CUDA)

# The two most common settings of `op`, `stand_in` and `fuse`.
_FALLS_BACK = {"op": REFERENCE, "stand_in": REFERENCE, "fuse": STOCK}
_OWN_CODE_STAYS = {"stand_in": STOCK, "fuse": STOCK}

RULES = (
    Rule(
        Kind.ALWAYS,
        EVERY_OP,
        'the backend is "reference"',
        lambda call: call.backend == "reference",
        **_FALLS_BACK,
    ),
    Rule(
        Kind.ALWAYS,
        ["einsum"],
        "the operands are not floats, or are only copied",
        when.is_no_float_product,
        op=REFERENCE,
    ),
    Rule(
        Kind.SPEED,
        ["linear_cross_entropy"],
        "a head of under 1000 classes has little to gain",
        lambda call: call.lengths[-1] < 1000,
        fuse=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["linear_cross_entropy"],
        "with over 128 channels, or over both 64 and a sixteenth of the classes, logits of up to "
        "256 MB are faster kept than made again for a gradient",
        when.repeats_a_wide_product,
        fuse=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["linear_cross_entropy"],
        "on a GPU, and for half types on a processor with AMX, logits of up to 256 MB are made "
        "faster whole than in chunks",
        lambda call: (
            (not call.stays_on_the_cpu or when.stock_has_amx(call)) and when.logits_are_small(call)
        ),
        fuse=STOCK,
    ),
    Rule(
        Kind.ALWAYS,
        ["attention", "linear_cross_entropy", "expert_matmul"],
        "Grappler's auto_mixed_precision would leave the op in float32, between casts",
        when.grappler_would_narrow,
        fuse=STOCK,
    ),
    Rule(
        Kind.ALWAYS,
        _WITHOUT_CUDA,
        "the op has kernels for the CPU alone, and may run elsewhere",
        lambda call: not call.stays_on_the_cpu,
        op=REFERENCE,
        fuse=REFERENCE,
    ),
    Rule(
        Kind.ALWAYS,
        ["attention", "additive_scores"],
        "XLA may know only a bound for a size of a switched layer's inputs, on a GPU or in a "
        "second derivative",
        when.size_may_be_only_bounded,
        fuse=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["attention"],
        "on a GPU, float32 logits of up to 256 MB are left to the tensor cores",
        lambda call: (
            call.device == "GPU" and call.dtype == tf.float32 and when.logits_are_small(call)
        ),
        op=REFERENCE,
        **_OWN_CODE_STAYS,
    ),
    # A direct call of the op keeps the kernel: the reference computes in float32, without AMX.
    Rule(
        Kind.SPEED,
        ["attention"],
        "on a processor with AMX, half-type logits of up to 256 MB are left to it",
        lambda call: when.stock_has_amx(call) and when.logits_are_small(call),
        **_OWN_CODE_STAYS,
    ),
    Rule(
        Kind.SPEED,
        ["attention"],
        "on a CPU, heads and lengths of over 256 train faster in stock ops, if no key is hidden "
        "and the logits take up to 256 MB",
        lambda call: when.is_all_products(call) and when.logits_are_small(call),
        **_OWN_CODE_STAYS,
    ),
    Rule(
        Kind.SPEED,
        ["attention"],
        "on a CPU, 1024 or an unknown number of heads with a length under 4 and products of up to "
        "256 terms train faster in XLA's own code, if the logits take up to 256 MB",
        lambda call: when.has_many_tiny_matrices(call) and when.logits_are_small(call),
        **_OWN_CODE_STAYS,
    ),
    Rule(
        Kind.SPEED,
        _PRODUCTS,
        "on a GPU, a matrix product with no side known to be under 32 is left to the tensor cores",
        lambda call: call.device == "GPU" and when.holds_a_dense_product(call),
        op=STOCK,
    ),
    Rule(
        Kind.SPEED,
        _PRODUCTS,
        "on a processor with AMX, such a product of two half-type operands is left to it, unless "
        "its batch axis is innermost",
        lambda call: when.stock_has_amx(call) and when.is_one_dense_product(call),
        op=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["linear_cross_entropy"],
        "on a processor with AMX, the half-type products of each chunk are left to it",
        when.stock_has_amx,
        op=REFERENCE,
        fuse=REFERENCE,
    ),
    Rule(
        Kind.SPEED,
        ["expert_matmul"],
        "a mixture in which a token may use over half of the experts has little to skip",
        lambda call: when.share_of_experts(call) > 1 / 2,
        fuse=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["expert_matmul"],
        "experts so small that under 1024 multiply-adds are skipped for each chosen one are faster "
        "all at once",
        when.skips_little,
        fuse=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["expert_matmul"],
        "kernels whose experts are not the first axis must be copied, which pays only for a known "
        "number of tokens, at least 512 and four times a kernel's longer side",
        when.copy_outweighs_tokens,
        fuse=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["expert_matmul"],
        "on a GPU, a token that may use over an eighth of the experts is left to the tensor cores",
        lambda call: call.device == "GPU" and when.share_of_experts(call) > 1 / 8,
        op=REFERENCE,
        fuse=STOCK,
    ),
    Rule(
        Kind.SPEED,
        ["expert_matmul"],
        "on a processor with AMX, half-type tokens that may use over an eighth of the experts are "
        "left to it, unless they or a side of the kernels are known to be under 32",
        lambda call: (
            when.stock_has_amx(call)
            and when.share_of_experts(call) > 1 / 8
            and when.experts_fill_tiles(call)
        ),
        op=REFERENCE,
        fuse=STOCK,
    ),
    Rule(
        Kind.LIMIT,
        EVERY_OP,
        "the build has no kernels for the device, a card is older than sm_80, or the driver is "
        "older than the toolkit",
        lambda call: call.accelerator and _gpu.why_unfit(call.accelerator),
        **_FALLS_BACK,
    ),
    Rule(
        Kind.LIMIT,
        WITH_CUDA,
        "tf_fused has no GPU kernels for float64",
        lambda call: bool(call.accelerator) and call.dtype == tf.float64,
        **_FALLS_BACK,
    ),
    Rule(
        Kind.LIMIT,
        ["attention"],
        f"tf_fused has no GPU kernels for head sizes over {MAX_GPU_HEAD_SIZE}",
        lambda call: bool(call.accelerator) and call.head_size > MAX_GPU_HEAD_SIZE,
        **_FALLS_BACK,
    ),
    Rule(
        Kind.DOUBT,
        ["attention"],
        "a head size is unknown while tracing, and may be too large for a GPU",
        lambda call: bool(call.accelerator) and call.has_unknown_head_size,
        **_FALLS_BACK,
    ),
    # This rule is last, so that only kernels which would otherwise run are checked.
    Rule(
        Kind.DOUBT,
        WITH_CUDA,
        "the GPU kernels have not passed their check on first use",
        lambda call: call.accelerator and _first_use.fault_of(call),
        **_FALLS_BACK,
    ),
)
