"""Converts attention's public arguments to the inputs and attributes of its native op."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused.base import _conversion as convert
from tf_fused.base._arguments import Arguments
from tf_fused.base._conversion import TensorLike
from tf_fused.base._hiding import Hiding
from tf_fused.base._recomputation import given_seed_for_both_passes, seed_for_both_passes
from tf_fused.base._seed_slots import random_seed

UNBOUNDED = -1


def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    biases: Any,
    *,
    mask: TensorLike | None = None,
    scale: float | None = None,
    causal: bool = False,
    query_offset: TensorLike = 0,
    dropout_rate: float = 0.0,
    seed: TensorLike | None = None,
    window: Any = None,
    segment_ids: Any = None,
    relative_bias: TensorLike | None = None,
    soft_cap: float | None = None,
    sinks: TensorLike | None = None,
    return_logsumexp: bool = False,
    hiding: Hiding | None = None,
) -> Arguments:
    query, key, value = convert.to_floats({"query": query, "key": key, "value": value})
    rate = convert.to_real("dropout_rate", dropout_rate)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate is {rate}, but must be in [0, 1)")
    if seed is not None:
        seed = convert.to_index("seed", seed)
    if rate > 0:
        seed = (
            seed_for_both_passes(random_seed) if seed is None else given_seed_for_both_passes(seed)
        )
    if tf.is_tensor(query_offset) and tf.as_dtype(query_offset.dtype).is_integer:
        query_offset = tf.cast(query_offset, tf.int64)
    no_offset = isinstance(query_offset, int) and query_offset == 0
    ids = [] if segment_ids is None else query_and_key_ids(segment_ids)
    terms = {"relative_bias": relative_bias, "sinks": sinks}
    return {
        "query": query,
        "key": key,
        "value": value,
        "biases": _biases(biases, query.dtype),
        "mask": [] if mask is None else [convert.to_typed("mask", mask, (tf.bool,))],
        "query_offset": [] if no_offset else [convert.to_index("query_offset", query_offset)],
        "seed": [] if seed is None else [seed],
        "query_ids": ids[:1],
        "key_ids": ids[1:],
        **{name: [] if x is None else [_term(name, x, query.dtype)] for name, x in terms.items()},
        "scale": "" if scale is None else repr(convert.to_real("scale", scale)),
        "causal": convert.to_flag("causal", causal),
        "dropout_rate": repr(rate),
        "window": [] if window is None else _window(window),
        "soft_cap": convert.to_soft_cap(soft_cap),
        "with_logsumexp": convert.to_flag("return_logsumexp", return_logsumexp),
        **_hiding(hiding, query.dtype),
    }


def _hiding(hiding: Hiding | None, dtype: tf.DType) -> Arguments:
    if hiding is None:
        inputs: Arguments = {"hidden_biases": [], "ceiling": [], "faint": [], "query_mask": []}
        return inputs | {"hidden_adds": False, "hidden_zeroes": False}
    wide = convert.accumulator_of(dtype)
    ceiling = convert.to_typed("ceiling", hiding.ceiling, (wide,), wide)
    masks = {"faint": hiding.faint, "query_mask": hiding.query_mask}
    return {
        "hidden_biases": [
            _term(f"hidden_biases[{i}]", bias, dtype) for i, bias in enumerate(hiding.biases)
        ],
        "ceiling": [ceiling],
        **{n: [] if x is None else [convert.to_typed(n, x, (tf.bool,))] for n, x in masks.items()},
        "hidden_adds": convert.to_flag("adds", hiding.adds),
        "hidden_zeroes": convert.to_flag("zeroes", hiding.zeroes),
    }


def query_and_key_ids(segment_ids: Any) -> list[tf.Tensor]:
    """Converts `segment_ids` to two tensors: the queries' ids and the keys'.

    Only a tuple counts as such a pair. A list of two rows is the ids of a batch of two.
    """
    entries = segment_ids if isinstance(segment_ids, tuple) else ()
    if all(isinstance(entry, numbers.Number) for entry in entries):
        return [_ids("segment_ids", segment_ids)] * 2
    if len(entries) != 2:
        raise ValueError(
            f"segment_ids has {len(entries)} entries, but must be a tensor or (query_ids, key_ids)"
        )
    return [_ids(f"segment_ids[{i}]", entry) for i, entry in enumerate(entries)]


def _ids(name: str, ids: TensorLike) -> tf.Tensor:
    if not convert.is_plain_data(ids) or isinstance(ids, np.ndarray):
        ids = convert.to_tensor(name, ids)
        if ids.dtype.is_integer and ids.dtype not in convert.INDEX_TYPES:
            return tf.cast(ids, tf.int64)
    return convert.to_index(name, ids)


def _term(name: str, term: TensorLike, dtype: tf.DType) -> tf.Tensor:
    # Arrays and lists become float32 beside a half type, since -1e9 is -inf in float16.
    return convert.to_typed(name, term, (dtype, tf.float32), convert.accumulator_of(dtype))


def _biases(biases: Any, dtype: tf.DType) -> list[tf.Tensor]:
    entries = list(biases) if isinstance(biases, (list, tuple)) else [biases]
    tensors = []
    for name, bias in convert.numbered("biases", entries).items():
        if isinstance(bias, (list, tuple)):
            raise TypeError(
                f"{name} is a {type(bias).__name__}, but must be a tensor or an array; to pass "
                "nested lists as one bias, wrap them in np.array"
            )
        if str(getattr(bias, "dtype", "")) in ("bool", str(tf.bool)):
            raise TypeError(f"{name} has type bool, but must be float; pass a mask as mask=")
        tensors.append(_term(name, bias, dtype))
    return tensors


def _window(window: Any) -> list[int]:
    if isinstance(window, numbers.Integral) and int(window) > 1:
        reach = int(window) - 1
        raise TypeError(
            f"window is {window}, but must be (left, right), since libraries count a single number "
            f"differently: the last {window} keys are ({reach}, 0), and Keras's "
            f"sliding_window={window} is ({reach}, {reach})"
        )
    bounds = convert.to_sequence("window", window, "a pair (left, right)")
    if len(bounds) != 2:
        raise ValueError(f"window has {len(bounds)} entries, but must be a pair (left, right)")
    for i, bound in enumerate(bounds):
        if isinstance(bound, bool) or not isinstance(bound, numbers.Integral | None):
            raise TypeError(
                f"window[{i}] is a {type(bound).__name__}, but must be a Python int or None"
            )
        if bound is not None and int(bound) < 0:
            raise ValueError(f"window[{i}] is {bound}, but must be 0 or more, or None for no bound")
    return [UNBOUNDED if x is None or x > tf.int64.max else int(x) for x in bounds]
