"""Replaces one chain in its graph, or says why not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_fused.fusion import _ops, _private
from tf_fused.fusion._chain import Chain
from tf_fused.fusion._emit import Emitter
from tf_fused.fusion._ops import Unfusable
from tf_fused.fusion._sizes import Sizes, product, values
from tf_fused.fusion._steps import Site


class Returned(Unfusable):
    """The caller may yet drop them."""


def rewrite(
    candidates: Sequence[Chain],
    sizes: Sizes,
    returned: Sequence[tf.Tensor],
    is_exposed: Callable[[tf.Tensor], bool],
) -> tf.Tensor:
    """Returns the fused result, which the second product's readers now read.

    The stock ops stay in the graph and stay right, in case a tensor of theirs is used later.
    """
    errors = []
    for chain in candidates:
        # Not tf.device, which takes the empty name of an unplaced op for the CPU.
        placed = functools.partial(chain.second_product.graph.device, chain.second_product.device)
        try:
            site = Site(chain, sizes, is_exposed)
            _require_private(chain, site, returned)
            with placed():
                emitter = Emitter(site)
        except Unfusable as error:
            errors.append(error)
            continue
        with placed(), tf.name_scope("fused_attention"):
            fused = emitter.emit(_take_seed(site.noise) if site.noise else None)
            result = chain.second_product.outputs[0]
            fused.set_shape(result.shape)
            _private.redirect(result, fused)
            for tensor in chain.tensors:
                _spare_shape_readers(tensor, sizes)
        return fused
    raise errors[0]


def _require_private(chain: Chain, site: Site, returned: Sequence[tf.Tensor]) -> None:
    own = {*(x.op for x in chain.tensors), chain.second_product, *site.side_ops}
    for tensor in chain.tensors:
        for reader in tensor.consumers():
            if reader not in own and not _reads_only_a_shape(reader, returned):
                hint = "; take the gradient outside" if "gradient" in reader.name else ""
                raise Unfusable(f"the scores or weights are also used by {reader.name}{hint}")
    if any(x is tensor for x in returned for tensor in chain.tensors):
        raise Returned("the scores or weights are returned")
    if site.noise and _is_inside_a_custom_gradient(chain):
        raise Unfusable("a custom gradient may compute its dropout again, with other draws")


def _reads_only_a_shape(op: tf.Operation, returned: Sequence[tf.Tensor] = ()) -> bool:
    """As `ones_like(logits[0])` does too."""
    axes = _ops.source_axes(op) if op.type == "StridedSlice" else None
    if axes is None or _ops.CUT_AXIS in axes or any(x is op.outputs[0] for x in returned):
        return op.type in _ops.SHAPE_READERS
    return all(x.type in _ops.SHAPE_READERS for x in op.outputs[0].consumers())


def _is_inside_a_custom_gradient(chain: Chain) -> bool:
    """Such a function ends in one op that reads its results and its arguments."""
    start, end = map(_private.position_of, (chain.first_product, chain.second_product))
    for op in chain.softmax.graph.get_operations():
        if op.type == "IdentityN":
            made = [_private.position_of(x.op) for x in op.inputs]
            if min(made) < start and end <= max(made):
                return True
    return False


def _take_seed(noise: tf.Operation) -> tf.Tensor:
    if noise.type == "StatelessRandomUniformV2":
        key, counter = (tf.bitcast(x, tf.int64) for x in noise.inputs[1:3])
        return tf.stack([key[0], tf.reduce_sum(counter)])
    seeds = {name: noise.get_attr(name) for name in ("seed", "seed2")}
    bounds = {"minval": tf.constant(0, tf.int64), "maxval": tf.constant(tf.int64.max, tf.int64)}
    seed = tf.raw_ops.RandomUniformInt(shape=[2], **bounds, **seeds)
    # An op with state runs even if nothing reads it, so this one gives way to one without.
    shape, draws = noise.inputs[0], noise.outputs[0]
    _private.redirect(draws, tf.random.stateless_uniform(shape, seed, dtype=draws.dtype))
    _private.set_input(noise, 0, tf.zeros(shape.shape, shape.dtype))
    return seed


def _spare_shape_readers(tensor: tf.Tensor, sizes: Sizes) -> None:
    """Or the stock ops would run just to give their shape."""
    for reader in tensor.consumers():
        if reader.type == "StridedSlice" and _reads_only_a_shape(reader):
            _spare_shape_readers(reader.outputs[0], sizes)
        elif reader.type in _ops.SHAPE_READERS:
            old, shape = reader.outputs[0], sizes.of(tensor)
            if reader.type.endswith("Like"):
                new = tf.fill(values(shape), tf.cast(reader.type == "OnesLike", old.dtype))
            else:
                facts = {"Shape": values(shape), "Size": product(shape).value(), "Rank": len(shape)}
                new = tf.cast(facts[reader.type], old.dtype)
            _private.redirect(old, new)
