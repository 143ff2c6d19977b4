"""Follows axes through transposes and reshapes.

An *atom* is an index that runs over a size, like a label of an einsum. An axis is some atoms in
row-major order, and has none if its size is 1. A reshape regroups atoms, and may split one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_fused.fusion import _ops
from tf_fused.fusion._ops import Unfusable
from tf_fused.fusion._sizes import ONE, Size, Sizes, product, values

Axis: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor, and what its axes are."""

    tensor: tf.Tensor
    axes: Sequence[Axis]
    # The atoms' sizes at the time. A later term may broadcast one that turns out to be 1.
    sizes: Sequence[Size]


class Atoms:
    def __init__(self, sizes: Sizes, is_exposed: Callable[[tf.Tensor], bool]) -> None:
        self.sizes = sizes
        # Whether someone may ask for a tensor's gradient, so that the op must read it.
        self.is_exposed = is_exposed
        self._first: list[Size] = []
        self._current: list[Size] = []
        self._parts: dict[int, Axis] = {}

    def new_axis(self, size: Size) -> Axis:
        if size == ONE:
            return ()
        self._first.append(size)
        self._current.append(size)
        return (len(self._first) - 1,)

    def leaves(self, *axes: Iterable[int]) -> Axis:
        """The atoms that have not been split."""
        return tuple(
            leaf
            for axis in axes
            for atom in axis
            for leaf in (self.leaves(self._parts[atom]) if atom in self._parts else (atom,))
        )

    def size(self, axis: Iterable[int]) -> Size:
        return product(self._current[atom] for atom in self.leaves(axis))

    def view(self, tensor: tf.Tensor, axes: Sequence[Axis]) -> View:
        return View(tensor, list(axes), tuple(self._current))

    def meet(self, axis: Axis, size: Size) -> tuple[Axis, Axis]:
        """An axis broadcasts with another of `size`. Returns what each of the two then is."""
        if size == ONE:
            return axis, ()
        leaves = self.leaves(axis) or self.new_axis(size)
        if len(leaves) == 1:
            self._current[leaves[0]] = self._current[leaves[0]].broadcast(size)
        return leaves, leaves

    def broadcast(self, layout: list[Axis], tensor: tf.Tensor) -> View:
        """`tensor` meets `layout`, which may grow, in an elementwise op."""
        sizes = self.sizes.of(tensor)
        layout[:0] = [()] * (len(sizes) - len(layout))
        own = []
        for i, size in enumerate(sizes, len(layout) - len(sizes)):
            layout[i], axis = self.meet(layout[i], size)
            own.append(axis)
        return self.view(tensor, own)

    def regroup(self, atoms: Axis, sizes: Sequence[Size]) -> list[Axis]:
        """The axes of a reshape to `sizes`, from the innermost."""
        pending, axes = list(self.leaves(atoms)), list[Axis]()
        for i in reversed(range(len(sizes))):
            missing: Size | None = sizes[i]
            axis: Axis = ()
            if missing != ONE and product(sizes[:i]) == ONE:
                axis, pending, missing = tuple(pending), [], ONE
            while missing != ONE:
                if not (pending and missing):
                    raise Unfusable("its sizes cannot be matched with those before it")
                size, first = self._current[pending[-1]], self._first[pending[-1]]
                if not missing.over(size) and missing.over(first):
                    # The reshape would fail if a term had broadcast this atom.
                    size = self._current[pending[-1]] = first
                # The outermost atom must be divisible, or the reshape would fail.
                if not missing.over(size) and (size.over(missing) or len(pending) == 1):
                    parts = self.new_axis(size.quotient(missing)) + self.new_axis(missing)
                    self._parts[pending.pop()] = parts
                    pending += parts
                axis = (pending.pop(), *axis)
                missing = missing.over(self._current[axis[0]])
            axes.insert(0, axis)
        if pending:
            raise Unfusable("it drops an axis whose size is not known to be 1")
        return axes

    def source(self, view: View, repeats: bool = True, trained: bool = True) -> View:
        """The tensor that `view` only rearranges, or with `repeats` also copies."""
        while not (trained and self.is_exposed(view.tensor)):
            if not (earlier := self._step_back(view, repeats)):
                break
            view = earlier
        return view

    def _step_back(self, view: View, repeats: bool) -> View | None:
        op = view.tensor.op
        if not op.inputs or op.inputs[0].shape.rank is None:
            return None
        moved = _ops.source_axes(op)
        try:
            if moved is not None and _ops.only_moves_axes(op, moved):
                at = dict(zip(moved, view.axes, strict=True))
                axes = [at.get(i, ()) for i in range(op.inputs[0].shape.rank)]
            elif op.type == "Reshape":
                axes = self._before_reshape(view)
            elif repeats and op.type in ("Tile", "BroadcastTo"):
                axes = self._before_repeat(view)
            else:
                return None
        except Unfusable:
            return None
        # What was split just now has no entry in the older sizes, and needs none.
        return View(op.inputs[0], axes, view.sizes)

    def _before_reshape(self, view: View) -> list[Axis]:
        before = self.sizes.of(view.tensor.op.inputs[0])
        after = self.sizes.of(view.tensor)
        if [x for x in before if x != ONE] == [x for x in after if x != ONE]:
            axes = iter(axis for axis, size in zip(view.axes, after, strict=True) if size != ONE)
            return [() if size == ONE else next(axes) for size in before]
        self._require_known_sizes(view, range(len(after)))
        return self.regroup(self.leaves(*view.axes), before)

    def _before_repeat(self, view: View) -> list[Axis]:
        before = self.sizes.of(view.tensor.op.inputs[0])
        after = self.sizes.of(view.tensor)
        axes: list[Axis] = []
        for i, size in enumerate(before, len(after) - len(before)):
            if size == ONE:
                axes.append(())
            elif size == after[i] or (
                view.tensor.op.type == "BroadcastTo" and len(self.leaves(view.axes[i])) == 1
            ):
                axes.append(view.axes[i])
            else:
                self._require_known_sizes(view, [i])
                axes.append(self.regroup(view.axes[i], [after[i].quotient(size), size])[1])
        return axes

    def _require_known_sizes(self, view: View, axes: Iterable[int]) -> None:
        if any(self.sizes.of(view.tensor)[i] != self.size(view.axes[i]) for i in axes):
            raise Unfusable("an axis may turn out to broadcast")

    def arrange(self, view: View, wanted: Sequence[Axis], whole: bool = False) -> tf.Tensor:
        """The tensor with these axes. Unless `whole`, one that it does not have is of size 1."""
        wanted = [self.leaves(axis) for axis in wanted]
        tensor, shape = view.tensor, self.sizes.of(view.tensor)
        # An axis that is wanted as it is moves in one piece, which lets transposes cancel.
        pieces: dict[Axis, Size] = {}
        filled = []
        for axis, size in zip(map(self.leaves, view.axes), shape, strict=True):
            if axis in wanted or len(axis) < 2:
                own = {axis: size} if axis else {}
            else:
                own = {(x,): view.sizes[x] if x < len(view.sizes) else self._first[x] for x in axis}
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
            full_sizes += (full_group := list(map(self.size, group)) if expands else own_group)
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
    # tf.broadcast_to stops at rank 5.
    if len(own) <= 5:
        return tf.broadcast_to(tensor, values(wanted))
    tiled = tf.tile(tensor, values(map(Size.quotient, wanted, own)))
    return tf.reshape(tiled, values(wanted))
