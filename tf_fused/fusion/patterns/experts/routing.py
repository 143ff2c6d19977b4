"""Shows that a tensor holds one known number at every expert that a token did not choose.

Each rule states its identity, such as 0 * x = 0. That holds whatever x is, so x gets no gradient
from the experts that were not chosen. The tensors that hold the known number do get one, so they
are listed in `Choice.path`, to be checked later.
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
    """States that a tensor is `fill` at each expert that none of `indices` names for its token."""

    experts: Axis
    indices: Sequence[View]
    fill: float
    # The tensors for which the proof showed such a fact, from the choice to the latest.
    path: Sequence[tf.Tensor] = ()

    def filled_with(self, fill: float) -> Choice:
        return dataclasses.replace(self, fill=fill)


class Prover:
    """Proves a `Choice` about a tensor. Each rule returns None if it finds no proof.

    The experts must be among `summed`, the atoms that the site's last op sums over.
    """

    def __init__(self, facts: Facts, atoms: Atoms, summed: Axis) -> None:
        self._facts, self._atoms, self._summed = facts, atoms, summed
        self._budget = _MOST_TENSORS
        # Why no proof was found, if the program seems to mean a choice.
        self.doubt = ""

    def zero_among(self, factors: Sequence[View]) -> Choice | None:
        """Proves that a product of `factors` is 0 at unchosen experts, since one of them is."""
        # The routing weights have the fewest axes, so they are tried first.
        choices = map(self._choice, sorted(factors, key=lambda x: len(self._atoms.of(x))))
        return next((x for x in choices if x and x.fill == 0), None)

    def _choice(self, view: View) -> Choice | None:
        """Applies the rule for the op that made `view`."""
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
        """Whether the site sums over all of `axis`, and its size is known."""
        atoms = self._atoms
        return bool(axis) and not (without(atoms, [axis], self._summed) or atoms.size(axis).powers)

    def _new_choice(self, hot: Axis, index: View | None, fill: float | None) -> Choice | None:
        """Starts a proof: along the axis `hot`, a tensor is `fill` except at `index`."""
        if index is None or fill is None or not self._may_be_experts(hot):
            return None
        return None if among(self._atoms, index, hot) else Choice(hot, [index], fill)

    def _one_hot(self, view: View) -> Choice | None:
        """one_hot(index)[e] is the op's `off_value` unless e = index."""
        op, axes = view.tensor.op, list(view.axes)
        axis = op.get_attr("axis")
        if view.tensor.shape[axis] is None:
            return None
        hot = axes.pop(axis)
        index = self._atoms.view(op.inputs[0], axes)
        return self._new_choice(hot, index, self._facts.constants.number(op.inputs[3]))

    def _scatter(self, view: View) -> Choice | None:
        """A scatter leaves the entries that it does not name as they were."""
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
        """A cast keeps a fill of 0 or 1. One to a float type keeps -inf too, as a softmax needs."""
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
        """A sum or a maximum of zeros is 0. The index's axes that it runs over become slots."""
        return self.zero_among(summed_inputs(self._atoms, view)[0])

    def _addition(self, view: View) -> Choice | None:
        """-inf + x = -inf, as where a mask is added to the router's logits. And 0 + 0 = 0."""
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
        """`index == range` is a one-hot. A comparison with a constant maps a fill to a new one."""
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
