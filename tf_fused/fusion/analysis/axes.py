"""Follows axes through transposes and reshapes.

An *atom* is an index that runs over a size, like a label of an einsum, and is named by an int. An
`Axis` is a tuple of atoms in row-major order, and is empty if its size is 1. A transpose reorders
axes. A reshape regroups atoms, and may split one in two.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_fused.fusion.analysis.moves import moved_axes
from tf_fused.fusion.analysis.operations import Unfusable, require
from tf_fused.fusion.analysis.size import ONE, Size, product
from tf_fused.fusion.analysis.sizes import Sizes

Axis: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A tensor, with the atoms that make up each of its axes."""

    tensor: tf.Tensor
    axes: Sequence[Axis]
    # Each atom's size when the view was made. A size that is unknown may be 1 at run time, and then
    # grows if a later op broadcasts it.
    sizes: Sequence[Size]


class Atoms:
    """The atoms of one site, and their sizes."""

    def __init__(self, sizes: Sizes, can_bypass: Callable[[tf.Tensor], bool]) -> None:
        self.sizes = sizes
        self._can_bypass = can_bypass
        # Each atom's size when it was made, and after all the broadcasting that has been read
        # since.
        self._first: list[Size] = []
        self._current: list[Size] = []
        # The two atoms into which a reshape has split an atom.
        self._parts: dict[int, Axis] = {}

    def new_axis(self, size: Size) -> Axis:
        """Makes an axis of one new atom, or of none if `size` is 1."""
        if size == ONE:
            return ()
        self._first.append(size)
        self._current.append(size)
        return (len(self._first) - 1,)

    def leaves(self, *axes: Iterable[int]) -> Axis:
        """The atoms of `axes` in order, with each split atom replaced by its parts."""
        return tuple(
            leaf
            for axis in axes
            for atom in axis
            for leaf in (self.leaves(self._parts[atom]) if atom in self._parts else (atom,))
        )

    def of(self, view: View) -> Axis:
        """All the atoms of `view`, in row-major order."""
        return self.leaves(*view.axes)

    def size_in(self, view: View, atom: int) -> Size:
        """The size that an atom had when `view` was made."""
        return view.sizes[atom] if atom < len(view.sizes) else self._first[atom]

    def all_sizes(self) -> list[Size]:
        return [*self._first, *self._current]

    def size(self, axis: Iterable[int]) -> Size:
        return product(self._current[atom] for atom in self.leaves(axis))

    def view(self, tensor: tf.Tensor, axes: Sequence[Axis]) -> View:
        return View(tensor, list(axes), tuple(self._current))

    def meet(self, axis: Axis, size: Size) -> tuple[Axis, Axis]:
        """Broadcasts `axis` with another operand's axis of `size`.

        Returns the atoms of the result's axis, and those of the other operand's.
        """
        if size == ONE:
            return axis, ()
        leaves = self.leaves(axis) or self.new_axis(size)
        if len(leaves) == 1:
            self._current[leaves[0]] = self._current[leaves[0]].broadcast(size)
        else:
            # If an axis of several atoms had size 1 and grew, no one atom would own the new size.
            own = self.size(leaves)
            require(own.factor != 1 or own == size, "an axis that was merged may turn out to grow")
        return leaves, leaves

    def broadcast(self, layout: Sequence[Axis], tensor: tf.Tensor) -> tuple[tuple[Axis, ...], View]:
        """Broadcasts `tensor` against the axes `layout`, as an elementwise op does.

        Returns the axes of the result, and the view of `tensor`.
        """
        sizes = self.sizes.of(tensor)
        result = [()] * (len(sizes) - len(layout)) + list(layout)
        own = []
        for i, size in enumerate(sizes, len(result) - len(sizes)):
            result[i], axis = self.meet(result[i], size)
            own.append(axis)
        return tuple(result), self.view(tensor, own)

    def input_of(self, view: View, index: int) -> View:
        """The view of input `index` of the elementwise op that made `view`."""
        tensor = view.tensor.op.inputs[index]
        sizes = self.sizes.of(tensor)
        axes = view.axes[len(view.axes) - len(sizes) :]
        own = [() if size == ONE else axis for axis, size in zip(axes, sizes, strict=True)]
        return View(tensor, own, view.sizes)

    def regroup(self, atoms: Axis, sizes: Sequence[Size]) -> list[Axis]:
        """Groups `atoms` into the axes that a reshape to `sizes` gives, splitting where needed."""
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
                    # This atom cannot have grown by broadcasting, or the reshape would fail.
                    size = self._current[pending[-1]] = first
                # The atom is split if it is known to be divisible. The outermost one always is, or
                # the reshape would fail.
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
        """Goes back through transposes and reshapes, to the earliest view of the same elements.

        With `repeats` it goes through tiles and broadcasts too. With `trained` it stops where
        skipping an op would change a gradient.
        """
        while not trained or self._can_bypass(view.tensor):
            if not (earlier := self.step_back(view, repeats)):
                break
            view = earlier
        return view

    def step_back(self, view: View, repeats: bool = True) -> View | None:
        """The view of the op's input, if the op that made `view` only rearranges or repeats it."""
        op = view.tensor.op
        if not op.inputs or op.inputs[0].shape.rank is None:
            return None
        moved = moved_axes(op, self.sizes.constants)
        try:
            if moved is not None:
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
        # Atoms that were split just now are missing from `view.sizes`. `size_in` handles that.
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
