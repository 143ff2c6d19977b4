"""Converts each op's public arguments to the inputs and attributes of its native op.

The kernels and the reference both start from these. Attention's are in `_attention_arguments`.
Shapes are not checked here, because the C++ core has those rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.base._block_pattern import BlockPattern
from tf_fused.base._conversion import TensorLike

# A native op's inputs and attributes, by name. An optional input is a list of at most one tensor.
Arguments: TypeAlias = dict[str, Any]


def qkv_projection(
    x: TensorLike, kernels: Any, biases: Any, num_heads: int | None, heads_first: bool
) -> Arguments:
    # A nested list of numbers is one packed kernel. Any other list holds three separate kernels.
    separate = isinstance(kernels, (list, tuple)) and not (
        kernels and isinstance(kernels[0], (list, tuple)) and _holds_numbers(kernels[0])
    )
    if separate:
        kernels = list(kernels)
        biases = [None] * 3 if biases is None else biases
        biases = convert.to_sequence("biases", biases, "None or a list of three entries")
        for name, entries in (("kernels", kernels), ("biases", biases)):
            if len(entries) != 3:
                raise ValueError(
                    f"{name} has {len(entries)} entries, but must have three: for query, key "
                    "and value"
                )
    else:
        kernels, biases = [kernels], [biases]
    named_kernels = {f"kernels[{i}]": kernel for i, kernel in enumerate(kernels)}
    x, *parameters = convert.to_floats(
        {"x": x, **named_kernels, **convert.numbered("biases", biases)}
    )
    return {
        "x": x,
        "kernels": parameters[: len(kernels)],
        "biases": parameters[len(kernels) :],
        "bias_owners": [i for i, bias in enumerate(biases) if bias is not None],
        "num_heads": 0 if num_heads is None else convert.to_positive_int("num_heads", num_heads),
        "heads_first": convert.to_flag("heads_first", heads_first),
    }


def _holds_numbers(row: Sequence[Any]) -> bool:
    return all(isinstance(entry, (int, float)) for entry in row)


def einsum_operands(equation: str, operands: Sequence[TensorLike]) -> list[tf.Tensor]:
    convert.to_text("equation", equation)
    if not operands:
        raise ValueError("einsum got no operands, but needs at least one")
    return convert.to_numbers({f"operands[{i}]": x for i, x in enumerate(operands)})


def scaled_index_add(
    input: TensorLike,
    index: TensorLike,
    source: TensorLike,
    scaling: TensorLike | None,
    alpha: TensorLike,
) -> Arguments:
    optional = {} if scaling is None else {"scaling": scaling}
    input, source, *scalings = convert.to_floats({"input": input, "source": source, **optional})
    plain_type = convert.accumulator_of(input.dtype)
    return {
        "input": input,
        "index": convert.to_index("index", index),
        "source": source,
        "scaling": scalings,
        "alpha": convert.to_typed("alpha", alpha, convert.FLOAT_TYPES, plain_type),
    }


def index_select_cat(sources: Sequence[TensorLike], indices: Sequence[TensorLike]) -> Arguments:
    sources = convert.to_sequence("sources", sources, "a list of tensors")
    indices = convert.to_sequence("indices", indices, "a list of integer vectors")
    if not sources:
        raise ValueError("sources is empty, but must hold at least one tensor")
    return {
        "sources": convert.to_floats({f"sources[{i}]": x for i, x in enumerate(sources)}),
        "indices": [convert.to_index(f"indices[{i}]", x) for i, x in enumerate(indices)],
    }


def additive_scores(
    query: TensorLike, keys: TensorLike, weight: TensorLike, bias: TensorLike | None
) -> Arguments:
    optional = {} if bias is None else {"bias": bias}
    query, keys, weight, *biases = convert.to_floats(
        {"query": query, "keys": keys, "weight": weight, **optional}
    )
    return {"query": query, "keys": keys, "weight": weight, "bias": biases}


def linear_cross_entropy(
    hidden: TensorLike,
    kernel: TensorLike,
    labels: TensorLike,
    bias: TensorLike | None,
    weights: TensorLike | None,
    transpose_kernel: bool,
    soft_cap: float | None,
    label_smoothing: float,
    ignore_label: int | None,
    reduction: str,
    return_predictions: bool,
) -> Arguments:
    optional = {} if bias is None else {"bias": bias}
    hidden, kernel, *biases = convert.to_floats({"hidden": hidden, "kernel": kernel, **optional})
    if weights is not None:
        plain_type = convert.accumulator_of(hidden.dtype)
        weights = convert.to_typed("weights", weights, convert.FLOAT_TYPES, plain_type)
    if not 0 <= convert.to_real("label_smoothing", label_smoothing) <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1")
    ignored = [] if ignore_label is None else [convert.to_int("ignore_label", ignore_label)]
    if any(not tf.int64.min <= label <= tf.int64.max for label in ignored):
        raise ValueError(f"ignore_label is {ignore_label}, but must be a 64-bit integer")
    if convert.to_text("reduction", reduction) not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    return {
        "hidden": hidden,
        "kernel": kernel,
        "labels": convert.to_index("labels", labels),
        "bias": biases,
        "weights": [] if weights is None else [weights],
        "transpose_kernel": convert.to_flag("transpose_kernel", transpose_kernel),
        "soft_cap": convert.to_soft_cap(soft_cap),
        "label_smoothing": repr(float(label_smoothing)),
        "ignore_label": ignored,
        "reduction": reduction,
        "with_predictions": convert.to_flag("return_predictions", return_predictions),
    }


def expert_matmul(
    x: TensorLike,
    kernels: TensorLike,
    index: TensorLike,
    biases: TensorLike | None,
    transpose_kernels: bool,
) -> Arguments:
    optional = {} if biases is None else {"biases": biases}
    x, kernels, *tables = convert.to_floats({"x": x, "kernels": kernels, **optional})
    return {
        "x": x,
        "kernels": kernels,
        "index": convert.to_index("index", index),
        "biases": tables,
        "transpose_kernels": convert.to_flag("transpose_kernels", transpose_kernels),
    }


def block_layout(layout: BlockPattern, **tensors: TensorLike) -> Arguments:
    return {
        **dict(zip(tensors, convert.to_floats(tensors), strict=True)),
        "block_mask": tf.constant(layout.block_mask),
        "block_size": layout.block_size,
        "num_blocks": layout.num_blocks,
    }


def block_einsum(
    equation: str, a: TensorLike, b: TensorLike, layouts: Sequence[BlockPattern | None]
) -> tuple[BlockPattern, Arguments]:
    """Returns the one layout that is given, and the op's arguments.

    `layouts` has an entry for `a`, for `b` and for the result, which is None for a dense tensor.
    """
    given = [(i, layout) for i, layout in enumerate(layouts) if layout is not None]
    if len(given) != 1:
        raise ValueError(
            f"block_einsum got {len(given)} of a_layout, b_layout and out_layout, but needs "
            "exactly one"
        )
    packed, layout = given[0]
    if not isinstance(layout, BlockPattern):
        name = ("a_layout", "b_layout", "out_layout")[packed]
        raise TypeError(f"{name} is a {type(layout).__name__}, but must be a BlockLayout")
    arguments = block_layout(layout, a=a, b=b)
    return layout, {
        **arguments,
        "equation": convert.to_text("equation", equation),
        "packed": packed,
    }
