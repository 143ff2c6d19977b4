"""Adds the transposes, reshapes and broadcasts that give a tensor other axes."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fused.base._private import is_tracing_for_xla
from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.size import ONE, Size, product, values


def arrange(atoms: Atoms, view: View, wanted: Sequence[Axis], whole: bool = False) -> tf.Tensor:
    """Returns the tensor of `view`, transposed and reshaped to the `wanted` axes.

    A wanted axis that the view lacks gets size 1, or with `whole` is broadcast to its full size.
    """
    wanted = [atoms.leaves(axis) for axis in wanted]
    tensor, shape = view.tensor, atoms.sizes.of(view.tensor)
    # An axis that is wanted unchanged is not split into its atoms, so that our transpose can cancel
    # one of the program's.
    pieces: dict[Axis, Size] = {}
    filled = []
    for axis, size in zip(map(atoms.leaves, view.axes), shape, strict=True):
        if axis in wanted or len(axis) < 2:
            own = {axis: size} if axis else {}
        else:
            own = {(x,): atoms.size_in(view, x) for x in axis}
        pieces |= own
        filled.append(product(own.values()))
    tensor = _broadcast(tensor, shape, filled)
    tensor = _reshape(tensor, filled, list(pieces.values()))

    groups = [[axis] if axis in pieces else [(x,) for x in axis] for axis in wanted]
    order = [list(pieces).index(x) for group in groups for x in group if x in pieces]
    if order != sorted(order):
        tensor = tf.transpose(tensor, order)
    own_sizes, full_sizes, merged = [], [], []
    for group in groups:
        own_sizes += (own_group := [pieces.get(x, ONE) for x in group])
        expands = whole or (len(group) > 1 and any(x in pieces for x in group))
        full_sizes += (full_group := list(map(atoms.size, group)) if expands else own_group)
        merged.append(product(full_group))
    moved = [list(pieces.values())[i] for i in order]
    if own_sizes == full_sizes:
        return _reshape(tensor, moved, merged)
    tensor = _broadcast(_reshape(tensor, moved, own_sizes), own_sizes, full_sizes)
    return _reshape(tensor, full_sizes, merged)


def _reshape(tensor: tf.Tensor, own: list[Size], wanted: list[Size]) -> tf.Tensor:
    return tensor if own == wanted else tf.reshape(tensor, values(wanted))


def _broadcast(tensor: tf.Tensor, own: list[Size], wanted: list[Size]) -> tf.Tensor:
    if own == wanted:
        return tensor
    if tensor.dtype.is_floating and any(x.powers for x in wanted) and is_tracing_for_xla():
        # The gradients of `broadcast_to` and `tile` need `wanted` as a constant, and XLA does not
        # have it as one after a loop. So a subtraction does the broadcasting.
        return tensor - tf.zeros(values(wanted), tensor.dtype)
    # tf.broadcast_to stops at rank 5.
    if len(own) <= 5:
        return tf.broadcast_to(tensor, values(wanted))
    tiled = tf.tile(tensor, values(map(Size.quotient, wanted, own)))
    return tf.reshape(tiled, values(wanted))
