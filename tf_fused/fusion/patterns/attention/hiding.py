"""Decides how the op hides keys: by which band and masks, and with which logits.

Programs hide a key with a finite number such as -1e4, which large logits can outweigh. So the op is
given a hidden key's logit and a bound on it, and skips that key only in rows where its weight is
exactly 0. A bias that may be a mask is treated likewise: the keys that it lowers by much are
*faint*. The thresholds here only choose where skipping is worth a try, and change no result.
"""

from __future__ import annotations

import dataclasses
import math

import tensorflow as tf

from tf_fused.fusion.analysis.axes import Axis, View
from tf_fused.fusion.analysis.operations import (
    ADDITIONS,
    PRODUCTS,
    REARRANGEMENTS,
    SELECTIONS,
)
from tf_fused.fusion.analysis.size import Size
from tf_fused.fusion.patterns.attention.bands import Band, Bands
from tf_fused.fusion.patterns.attention.masks import Test
from tf_fused.fusion.patterns.attention.reading import Reading
from tf_fused.fusion.patterns.attention.terms import (
    Choice,
    Sum,
    Term,
    is_minus_infinity,
    unscaled,
    views_in,
)

# A key whose bias is below this is faint: it is probably padding.
FAINT = -5000.0
# How many tensors are looked at, to see how a bias was made.
_MOST_VISITS = 64
# Ops through which a mask's large number may reach a bias.
_CARRYING = (*REARRANGEMENTS, *ADDITIONS, *SELECTIONS, "Cast", "Minimum", "Mul", "Neg", "Sub")
# Ops whose results are taken for a trained bias, and not for a mask.
_LEARNED = (*PRODUCTS, "GatherV2", "ReadVariableOp", "ResourceGather")


@dataclasses.dataclass(frozen=True)
class Visibility:
    """Which keys each query sees, and what the logits of the others are."""

    biases: tuple[Term, ...]
    # A key is hidden unless it is in the band and passes all the tests.
    band: Band = dataclasses.field(default_factory=Band)
    tests: tuple[Test, ...] = ()
    # A hidden key's logit is the sum of these terms, or -inf if there are none. With `adds`, the
    # sum is added to the logit that the key would otherwise have.
    hidden: tuple[Term, ...] = ()
    adds: bool = False
    # Whether a hidden key's weight is set to zero after the softmax.
    zeroes: bool = False
    # Tests that set a weight to zero after the softmax where they fail. Empty with `zeroes`.
    kept: tuple[Test, ...] = ()
    # Whether a row may have only logits of -inf, from which the stock softmax makes NaN.
    may_give_nan: bool = False
    # The positions in `biases` of the biases that may be masks, and so make keys faint.
    faint: tuple[int, ...] = ()


def visibility_of(reading: Reading, queries: Axis) -> Visibility:
    """Sorts the masks and biases of `reading` into what the op takes."""
    keys = reading.atoms.leaves(reading.keys)
    lengths = {queries: reading.atoms.size(queries), keys: _key_length(reading)}
    bands = Bands(reading.atoms, reading.masks, queries, keys, lengths)
    tests = [fill.test for fill in reading.fills]
    result = Visibility(reading.biases, hidden=_filled_in(reading))
    if not tests:
        result, tests = _with_a_bias_as_mask(reading, bands)
    zeroes = bool(reading.kept) and reading.masks.are_the_same(reading.kept, tests)
    band, others = bands.split(tests)
    result = dataclasses.replace(result, band=band, tests=tuple(others), zeroes=zeroes)

    infinite = [is_minus_infinity(x.terms) for x in reading.fills] or [
        is_minus_infinity(result.hidden)
    ]
    # Hidden logits of -inf need no terms. But dropping a tensor would drop its gradient, unless the
    # visible keys have that tensor too.
    if all(infinite) and _adds_nothing_of_its_own(reading):
        result = dataclasses.replace(result, hidden=(), adds=False, zeroes=False)
    is_square = lengths[queries] == lengths[keys]
    sees_a_key = band.most >= 0 and (band.least == -math.inf or (band.least <= 0 and is_square))
    may_be_blind = bool(others) or not sees_a_key
    return dataclasses.replace(
        result,
        kept=() if zeroes else tuple(reading.masks.parts(reading.kept)),
        may_give_nan=any(infinite) and may_be_blind and not (reading.kept or reading.sink),
        # With one query, computing the bound would cost as much as the keys that it lets us skip.
        faint=tuple(
            i
            for i, term in enumerate(result.biases)
            if queries and _may_hide(reading, term, queries)
        ),
    )


def _key_length(reading: Reading) -> Size:
    """The number of keys, after all broadcasting.

    The values' length is exact, since the second product does not broadcast the axis that it sums.
    """
    atoms, value = reading.atoms, reading.value
    length = atoms.size(reading.keys)
    if value is not None and length.powers:
        for axis, size in zip(value.axes, atoms.sizes.of(value.tensor), strict=True):
            if atoms.leaves(axis) == atoms.leaves(reading.keys):
                return size
    return length


def _filled_in(reading: Reading) -> tuple[Term, ...]:
    """The terms of a hidden key's logit. Where several fills hide it, the last one counts."""
    terms = reading.fills[0].terms if reading.fills else ()
    for fill in reading.fills[1:]:
        if fill.terms != terms:
            terms = (Choice(fill.test, Sum(terms), Sum(fill.terms)),)
    return terms


def _adds_nothing_of_its_own(reading: Reading) -> bool:
    """Whether every tensor in a hidden key's logit is a bias of the visible keys too."""
    seen = {view for term in reading.biases for view in views_in(term)}
    return all(view in seen for x in reading.fills for term in x.terms for view in views_in(term))


def _with_a_bias_as_mask(reading: Reading, bands: Bands) -> tuple[Visibility, list[Test]]:
    """Turns a bias of two values into a mask: s + where(m, 0, f) = where(m, s, s + f).

    That pays if `m` has a band, or also zeroes the weights. Returns the other biases, and the
    mask's test if there is one.
    """
    for i, bias in enumerate(reading.biases):
        view, coefficient = unscaled(bias)
        values = reading.masks.two_valued(view) if isinstance(view, View) else None
        for way in (values, values.flipped()) if values else ():
            if way.passing != 0:
                continue
            number = way.failing * coefficient
            if reading.kept:
                pays = reading.masks.are_the_same(reading.kept, [way.test])
            else:
                pays = number < FAINT and bands.split([way.test])[0] != Band()
            if pays:
                others = reading.biases[:i] + reading.biases[i + 1 :]
                return Visibility(others, hidden=(number,), adds=True), [way.test]
    return Visibility(reading.biases), []


def _may_hide(reading: Reading, term: Term, queries: Axis) -> bool:
    """Whether a bias may be a mask: it holds a very large number, or is unknown and mask-shaped."""
    atoms = reading.atoms
    keys = atoms.leaves(reading.keys)
    batch = [x for x in atoms.leaves(*reading.softmax_layout) if x not in (*queries, *keys)]
    for view in filter(reading.varies_by_key, views_in(term)):
        own = atoms.of(view)
        lacks_heads = len(batch) < 2 or batch[-1] not in own
        is_like_a_mask = lacks_heads or not {*queries} & {*own}
        pending = [view.tensor]
        for tensor in pending:
            if _is_very_large(reading, tensor):
                return True
            if tensor.op.type in _CARRYING and len(pending) < _MOST_VISITS:
                pending += [x for x in tensor.op.inputs if x.dtype.is_floating]
        if is_like_a_mask and any(_is_unknown(reading, x) for x in pending):
            return True
    return False


def _is_unknown(reading: Reading, tensor: tf.Tensor) -> bool:
    """Whether `tensor` is no constant, and comes from no op that `_may_hide` can judge."""
    is_understood = tensor.op.type in (*_CARRYING, *_LEARNED, "Fill", "OnesLike", "ZerosLike")
    return not is_understood and reading.facts.constants.array(tensor) is None


def _is_very_large(reading: Reading, tensor: tf.Tensor) -> bool:
    constants = reading.facts.constants
    if (number := constants.number(tensor)) is not None:
        return abs(number) > -FAINT
    values = constants.array(tensor)
    return values is not None and bool((values < FAINT).any())
