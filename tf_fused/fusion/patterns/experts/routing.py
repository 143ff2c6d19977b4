"""Shows that a tensor holds one known number at every expert that a token did not choose.

Each rule states its identity. The identities hold whatever the other operands are, so those get no
gradient from the experts that were not chosen. The tensors on the proof's own path do.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import (
    ADDITIONS,
    PRODUCTS,
    SCATTERS_INTO,
    SELECTIONS,
    Unfusable,
)
from tf_fused.fusion.patterns.experts import indices
from tf_fused.fusion.patterns.experts.finding import reads_a_top_k
from tf_fused.fusion.patterns.experts.views import among, elementwise_inputs, summed_inputs, without

# A proof looks at no more tensors than this.
_MOST_TENSORS = 128
_COMPARISONS = {
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A tensor is `fill` at each expert that none of the `indices` names for its token."""

    experts: Axis
    indices: Sequence[View]
    fill: float
    # The tensors of which this was shown on the way.
    path: Sequence[tf.Tensor] = ()

    def filled_with(self, fill: float) -> Choice:
        return dataclasses.replace(self, fill=fill)


class Prover:
    """Looks for the experts among the atoms that a site's last op has `summed`."""

    def __init__(self, facts: Facts, atoms: Atoms, summed: Axis) -> None:
        self._facts, self._atoms, self._summed = facts, atoms, summed
        self._budget = _MOST_TENSORS
        # Why no proof was found, if the program seems to mean a choice.
        self.doubt = ""

    def zero_among(self, factors: Sequence[View]) -> Choice | None:
        """0 * x = 0, so any one factor will do. Routing weights have the fewest axes."""
        choices = map(self._choice, sorted(factors, key=lambda x: len(self._atoms.of(x))))
        return next((x for x in choices if x and x.fill == 0), None)

    def _choice(self, view: View) -> Choice | None:
        if not (self._budget and among(self._atoms, view, self._summed)):
            return None
        self._budget -= 1
        try:
            choice = _RULES.get(view.tensor.op.type, Prover._move)(self, view)
        except Unfusable:
            return None
        return choice and dataclasses.replace(choice, path=(*choice.path, view.tensor))

    def _inputs(self, view: View) -> list[View]:
        return elementwise_inputs(self._atoms, view)

    def _may_be_experts(self, axis: Axis) -> bool:
        atoms = self._atoms
        return bool(axis) and not (without(atoms, [axis], self._summed) or atoms.size(axis).powers)

    def _new_choice(self, hot: Axis, index: View | None, fill: float | None) -> Choice | None:
        if index is None or fill is None or not self._may_be_experts(hot):
            return None
        return None if among(self._atoms, index, hot) else Choice(hot, [index], fill)

    def _one_hot(self, view: View) -> Choice | None:
        """one_hot(index)[e] is the off value unless e = index."""
        op, axes = view.tensor.op, list(view.axes)
        axis = op.get_attr("axis")
        if view.tensor.shape[axis] is None:
            return None
        hot = axes.pop(axis)
        index = self._atoms.view(op.inputs[0], axes)
        return self._new_choice(hot, index, self._facts.constants.number(op.inputs[3]))

    def _scatter(self, view: View) -> Choice | None:
        """A scatter leaves what it does not name as it was."""
        op = view.tensor.op
        fill = 0 if op.type == "ScatterNd" else self._facts.fixed_number(op.inputs[0])
        for i, hot in enumerate(view.axes):
            if self._may_be_experts(hot) and view.tensor.shape[i] is not None:
                return self._new_choice(hot, indices.scattered_index(self._atoms, view, i), fill)
        return None

    def _move(self, view: View) -> Choice | None:
        """A transpose, a reshape or a repeat keeps each value."""
        earlier = self._atoms.step_back(view)
        return self._choice(earlier) if earlier else None

    def _copy(self, view: View) -> Choice | None:
        return self._choice(self._atoms.input_of(view, view.tensor.value_index))

    def _cast(self, view: View) -> Choice | None:
        """Every type holds 0 and 1, and every float type infinity. No rule needs another fill."""
        choice = self._copy(view)
        return (
            choice if choice and (choice.fill in (0, 1) or view.tensor.dtype.is_floating) else None
        )

    def _factors(self, view: View) -> Choice | None:
        return self.zero_among(self._inputs(view))

    def _quotient(self, view: View) -> Choice | None:
        """0 / x = 0."""
        return self.zero_among(self._inputs(view)[:1])

    def _reduction(self, view: View) -> Choice | None:
        """A sum of zeros is 0, as is their maximum. What it runs over becomes slots."""
        return self.zero_among(summed_inputs(self._atoms, view)[0])

    def _addition(self, view: View) -> Choice | None:
        """-inf + x = -inf, as where a mask is added to the logits."""
        a, b = map(self._choice, self._inputs(view))
        return next((x for x in (a, b) if x and x.fill == -math.inf), None) or self._union(a, b)

    def _maximum(self, view: View) -> Choice | None:
        return self._union(*map(self._choice, self._inputs(view)))

    def _union(self, a: Choice | None, b: Choice | None) -> Choice | None:
        """0 + 0 = max(0, 0) = 0, at the experts that neither operand chose."""
        if not (a and b and a.fill == b.fill == 0):
            return None
        if self._atoms.leaves(a.experts) != self._atoms.leaves(b.experts):
            return None
        return Choice(a.experts, [*a.indices, *b.indices], 0, (*a.path, *b.path))

    def _negation(self, view: View) -> Choice | None:
        choice = self._copy(view)
        return choice and choice.filled_with(not choice.fill)

    def _comparison(self, view: View) -> Choice | None:
        """A comparison with a range is a one-hot. One with 0 or 1 turns a fill into another."""
        op, operands = view.tensor.op, self._inputs(view)
        compare = _COMPARISONS[op.type]
        for order in (1, -1):
            own, other = operands[::order]
            if op.type in ("Equal", "NotEqual") and other.tensor.dtype in indices.INDEX_TYPES:
                hot = indices.range_along(self._atoms, other) or ()
                if choice := self._new_choice(hot, own, op.type == "NotEqual"):
                    return choice
            number = self._facts.constants.number(other.tensor)
            if number is not None and (choice := self._choice(own)) and choice.fill in (0, 1):
                return choice.filled_with(compare(*[choice.fill, number][::order]))
        if operands[0].tensor.dtype.is_floating and reads_a_top_k(op):
            self.doubt = f"{op.name} chooses by a threshold, which a tie lets more experts pass"
        return None

    def _selection(self, view: View) -> Choice | None:
        """where(c, a, b) is b where c is false. And it is 0 where both a and b are."""
        condition, *sides = self._inputs(view)
        numbers = [self._facts.fixed_number(x.tensor) for x in sides]
        if (choice := self._choice(condition)) and (fill := numbers[not choice.fill]) is not None:
            return choice.filled_with(fill)
        return self.zero_among([sides[1 - numbers.index(0)]]) if 0 in numbers else None

    def _softmax(self, view: View) -> Choice | None:
        """exp(-inf) = 0."""
        choice = self._copy(view)
        if choice and choice.fill == -math.inf:
            return choice.filled_with(0)
        if choice and choice.fill < 0:
            self.doubt = (
                f"the experts that were not chosen have the logit {choice.fill:g} and not -inf, "
                "so their weights are not 0 for all inputs"
            )
        return None


_RULES: dict[str, Callable[[Prover, View], Choice | None]] = {
    "OneHot": Prover._one_hot,
    **dict.fromkeys(("ScatterNd", *SCATTERS_INTO), Prover._scatter),
    **dict.fromkeys(("IdentityN", "StopGradient"), Prover._copy),
    "Cast": Prover._cast,
    **dict.fromkeys(("LogicalAnd", "Mul"), Prover._factors),
    **dict.fromkeys(("DivNoNan", "RealDiv"), Prover._quotient),
    **dict.fromkeys(("Any", "Max", "Sum", *PRODUCTS), Prover._reduction),
    **dict.fromkeys(ADDITIONS, Prover._addition),
    **dict.fromkeys(("LogicalOr", "Maximum"), Prover._maximum),
    "LogicalNot": Prover._negation,
    **dict.fromkeys(_COMPARISONS, Prover._comparison),
    **dict.fromkeys(SELECTIONS, Prover._selection),
    "Softmax": Prover._softmax,
}
