"""Turns what a chain computes into one call of the op, or says why the op cannot serve."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fused._core import MAX_GPU_HEAD_SIZE
from tf_fused.dispatch import Caller, choose
from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.operations import ADDITIONS, PRODUCTS, FasterInStock, require
from tf_fused.fusion.analysis.size import ONE
from tf_fused.fusion.patterns.attention.bands import Band
from tf_fused.fusion.patterns.attention.hiding import Visibility, visibility_of
from tf_fused.fusion.patterns.attention.masks import Test
from tf_fused.fusion.patterns.attention.reading import Reading
from tf_fused.fusion.patterns.attention.terms import Factor, Scaled, Term, is_exact, unscaled

_MOST_BIASES = 16
# The least normal float16.
_TINY = 2.0**-14


@dataclasses.dataclass(frozen=True)
class Layout:
    """The axes of the op's tensors, without their features.

    `rows` are those of the query and the result, and `key_rows` those of the key and the value.
    """

    rows: Sequence[Axis]
    key_rows: Sequence[Axis]
    logits: Sequence[Axis]


@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """All that `emit` needs to replace one site."""

    reading: Reading
    query: View
    key: View
    value: View
    layout: Layout
    visibility: Visibility
    # The type in which the op runs.
    dtype: tf.DType
    # The tensors that scale the logits, by the operand onto which they move.
    query_factors: Sequence[Factor]
    key_factors: Sequence[Factor]
    # Whether those factors could take an operand out of its type's range. If so, a power of two is
    # moved from one operand to the other at run time.
    balances: bool
    # Biases that are folded into the first product as more features; see `_foldable`. Each comes
    # with its sign, and the atoms of the keys along which it varies.
    folded: Sequence[tuple[View, float, Axis]]
    # A key's value, or a row of the result, is set to zero where it fails one of these tests.
    kept_values: Sequence[Test]
    kept_rows: Sequence[Test]


def plan_of(reading: Reading, skipped: Sequence[tf.Tensor]) -> AttentionPlan:
    """Plans the call of the op, or raises `Unfusable`. It must read none of `skipped`."""
    queries = _queries(reading)
    query = reading.atoms.source(reading.operands[0], repeats=False)
    key, value = _key_and_value(reading)
    visibility = visibility_of(reading.but(biases=_in_parts(reading)), queries)
    balances = bool(reading.factors) and not _only_shrinks(reading)
    dtype = _dtype(reading, [query, key, value], balances)
    if folded := _foldable(reading, visibility, dtype):
        visibility = dataclasses.replace(visibility, biases=(), faint=())
    layout = _layout(reading, _wider(reading, key, value, queries), queries)
    kept = _zeroing(reading, visibility.kept, layout)
    factors = _factors(reading, layout)
    plan = AttentionPlan(
        reading, query, key, value, layout, visibility, dtype, *factors, balances, folded, *kept
    )
    _require_known_sizes(plan, skipped)
    _require_a_kernel(plan)
    return plan


def _queries(reading: Reading) -> Axis:
    """The queries' axis: the innermost of the logits that only the query operand has.

    Any other such axis counts as heads.
    """
    atoms, (query, key) = reading.atoms, reading.operands
    own = {*atoms.of(query)} - {*atoms.of(key)}
    rows = [tuple(x for x in atoms.leaves(axis) if x in own) for axis in reading.softmax_layout]
    return next((axis for axis in reversed(rows) if axis), ())


def _outer_atoms(reading: Reading, view: View) -> Axis:
    """The atoms of a key or a value other than its position and features: its batch and heads."""
    inner = reading.atoms.leaves(reading.keys, reading.features, reading.value_features)
    return tuple(x for x in reading.atoms.of(view) if x not in inner)


def _key_and_value(reading: Reading) -> tuple[View, View]:
    """The key and the value before any transpose, and before any repeat that both went through."""
    assert reading.value is not None
    for repeats in (True, False):
        key, value = (
            reading.atoms.source(x, repeats) for x in (reading.operands[1], reading.value)
        )
        if {*_outer_atoms(reading, key)} == {*_outer_atoms(reading, value)}:
            break
    return key, value


def _wider(reading: Reading, key: View, value: View, queries: Axis) -> View:
    """Whichever of the key and the value has all the batch axes and heads of the other."""
    of_key, of_value = ({*_outer_atoms(reading, x)} for x in (key, value))
    batch = {*reading.atoms.leaves(*reading.softmax_layout)} - {*reading.atoms.leaves(queries)}
    require(
        of_value <= of_key or of_key < of_value <= batch,
        "the keys and the values are not shared among the same queries",
    )
    return key if of_value <= of_key else value


def _factors(reading: Reading, layout: Layout) -> tuple[list[Factor], list[Factor]]:
    """Splits the factors of the logits into those for the query and those for the key."""
    of_keys = [x for x in reading.factors if reading.varies_by_key(x.view)]
    require(
        all(_fits_the_keys(reading, x.view, layout) for x in of_keys),
        "a factor differs from key to key and from row to row; make a mask inside, from bool",
    )
    return [x for x in reading.factors if x not in of_keys], of_keys


def _fits_the_keys(reading: Reading, view: View, layout: Layout) -> bool:
    """Whether `view` varies only along axes that the op's key has."""
    return {*reading.atoms.of(view)} <= {*reading.atoms.leaves(*layout.key_rows)}


def _zeroing(
    reading: Reading, tests: Sequence[Test], layout: Layout
) -> tuple[list[Test], list[Test]]:
    """Splits the tests that zero weights into those for the values and those for the result.

    Zeroing a key's weights is zeroing its value, and zeroing a row's weights is zeroing its result.
    """
    of_keys = [x for x in tests if reading.varies_by_key(x.view)]
    require(
        all(_fits_the_keys(reading, x.view, layout) for x in of_keys),
        "it zeroes other weights than all its masks hide or dropout drops",
    )
    return of_keys, [x for x in tests if x not in of_keys]


def _layout(reading: Reading, key: View, queries: Axis) -> Layout:
    """Chooses the op's batch axes and heads so that `key` needs no transpose.

    The axes before the key's position become the batch, and those after it the heads.
    """
    atoms = reading.atoms
    in_order, shared = atoms.of(key), _outer_atoms(reading, key)
    start = min((in_order.index(x) for x in atoms.leaves(reading.keys) if x in in_order), default=0)
    leading: list[Axis] = [(x,) for x in shared if in_order.index(x) < start]
    # A batch axis of size 1 is kept. To drop it from a cache of keys, XLA would update that cache a
    # second time.
    leading = [()] * (len(key.axes) - 3 - len(leading)) + leading
    key_heads = tuple(x for x in shared if in_order.index(x) >= start)
    taken = atoms.leaves(shared, queries, reading.value_features)
    heads = key_heads + tuple(x for x in atoms.leaves(*reading.layout) if x not in taken)
    return Layout(
        rows=[*leading, queries, heads],
        key_rows=[*leading, reading.keys, key_heads],
        logits=[*leading, heads, queries, reading.keys],
    )


def _in_parts(reading: Reading) -> tuple[Term, ...]:
    """The biases, with one that is a broadcast sum split into its parts, which are smaller.

    The op adds its biases from the left, so a sum keeps its rounding only if its parts come first.
    The first two biases commute, so either of them may be split.
    """
    biases = reading.biases
    for first, second in (0, 1), (1, 0):
        if first < len(biases) and len(parts := _parts_of(reading, biases[first])) > 1:
            return (*parts, *biases[second : second + 1], *biases[2:])
    return biases


def _parts_of(reading: Reading, term: Term) -> list[Term]:
    """The terms whose sum, from the left, is `term`. It is only split where a sum broadcasts."""
    view, coefficient = unscaled(term)
    if not (isinstance(view, View) and is_exact(coefficient)):
        return [term]
    parts = [view]
    while len(parts) < _MOST_BIASES // 2 and (pair := _addends(reading, parts[0])):
        parts[:1] = pair if _addends(reading, pair[0]) else pair[::-1]
    return [x if coefficient == 1 else Scaled(x, coefficient) for x in parts]


def _addends(reading: Reading, view: View) -> list[View]:
    """The two operands of the sum that made `view`, if one of them broadcasts. Else nothing."""
    atoms, op = reading.atoms, view.tensor.op
    is_sum = op.type in ADDITIONS and reading.facts.uses.can_bypass(view.tensor)
    if not (is_sum and all(x.shape.rank for x in op.inputs)):
        return []
    ranks = [sum(size != ONE for size in atoms.sizes.of(x)) for x in (*op.inputs, view.tensor)]
    return (
        [atoms.source(atoms.input_of(view, i)) for i in range(2)] if min(ranks) < ranks[2] else []
    )


def _only_shrinks(reading: Reading) -> bool:
    """Whether the factors are known to leave the query well within the range of its type."""
    total = 1.0
    for factor in reading.factors:
        number = reading.facts.constants.number(factor.view.tensor)
        if not number or (abs(number) < 1 if factor.divides else abs(number) > 1):
            return False
        total *= 1 / number if factor.divides else number
    return abs(total) >= _TINY


def _dtype(reading: Reading, operands: Sequence[View], balances: bool) -> tf.DType:
    """The type that the op runs in, which is no narrower than any of the stock ones.

    Float16 is widened if a factor moves, since the scaled tensor could leave its range.
    """
    types = {x.tensor.dtype for x in operands} | {reading.tensor.dtype}
    moves_a_factor = balances or reading.output_factors or abs(reading.output_scale) != 1
    if len(types) == 1 and not (moves_a_factor and tf.float16 in types):
        return reading.tensor.dtype
    return tf.float64 if tf.float64 in types else tf.float32


def _foldable(
    reading: Reading, visibility: Visibility, dtype: tf.DType
) -> list[tuple[View, float, Axis]]:
    """The biases to fold into the first product as more features: all of them, or none.

    This serves a bias for each row and each column of an image, as in SAM, which the op could
    otherwise only take expanded to all pairs. Such biases must come from products, and so be
    finite, because the keys' one-hot codes multiply them by 0. The scale moves onto the query, so
    it must not enlarge that.
    """
    atoms, folded = reading.atoms, []
    keys = atoms.leaves(reading.keys)
    for view, sign in map(unscaled, visibility.biases):
        if not isinstance(view, View) or abs(sign) != 1 or view.tensor.op.type not in PRODUCTS:
            return []
        part = _among(atoms, keys, view)
        if not 0 < len(part) < len(keys) or view.tensor.dtype != dtype:
            return []
        folded.append((view, sign, part))
    sizes = [atoms.size(x) for x in (reading.features, *(part for *_, part in folded))]
    fits = not any(x.powers for x in sizes) and sum(x.factor for x in sizes) <= MAX_GPU_HEAD_SIZE
    is_plain = reading.cap is None and not (reading.factors or visibility.hidden)
    return folded if fits and is_plain and _TINY <= abs(reading.scale) <= 1 else []


def _among(atoms: Atoms, axis: Axis, view: View) -> Axis:
    return tuple(x for x in axis if x in atoms.of(view))


def _require_known_sizes(plan: AttentionPlan, skipped: Sequence[tf.Tensor]) -> None:
    """Raises `Unfusable` if a size needs the skipped ops, or depends on values."""
    sizes, lost = plan.reading.atoms.all_sizes(), set(map(id, skipped))
    require(
        not any(id(tensor) in lost for size in sizes for _, tensor in size.sources()),
        "one of its sizes is known only from the stock ops",
    )
    require(
        plan.reading.facts.origins.are_from_shapes(sizes),
        "one of its sizes depends on values, for which XLA knows only a bound",
    )


def _require_a_kernel(plan: AttentionPlan) -> None:
    """Raises `Unfusable` unless the call fits the op's limits, and `choose` picks the kernel."""
    reading, visibility = plan.reading, plan.visibility
    numbers = (
        reading.scale,
        reading.cap or 1,
        reading.scale * (reading.cap or 1),
        reading.output_scale,
    )
    require(
        max(len(visibility.biases), len(visibility.hidden)) <= _MOST_BIASES
        and all(1e-30 <= abs(x) <= 1e30 for x in numbers),
        "its biases, scale or cap are beyond the op's limits",
    )
    choice = choose("attention", caller=Caller.FUSE, **_facts_of(plan))
    if choice.is_for_speed:
        raise FasterInStock(choice.reason)
    require(choice.is_kernel, choice.reason)


def _facts_of(plan: AttentionPlan) -> dict[str, Any]:
    """What `choose` must know of the call that the plan would make."""
    reading, visibility, size = plan.reading, plan.visibility, plan.reading.atoms.size
    assert reading.value is not None
    key_size, value_size, queries, keys = (
        None if size(x).powers else size(x).factor
        for x in (reading.features, reading.value_features, *plan.layout.logits[-2:])
    )
    if key_size is not None:
        key_size += sum(size(part).factor for *_, part in plan.folded)
    options = {
        "biases": visibility.biases,
        "mask": visibility.tests or visibility.faint,
        "window": visibility.band != Band(),
        "dropout": reading.dropout_rate,
        "soft_cap": reading.cap,
        "logsumexp": visibility.may_give_nan or reading.sink is not None,
        "hiding": visibility.hidden or visibility.faint,
    }
    batch = [size(x) for x in plan.layout.logits[:-2]]
    # A size that is partly unknown is its known factor times an unknown one.
    sizes = [x.factor for x in batch] + [None for x in batch if x.powers]
    return {
        "operands": [tf.TensorSpec([x], plan.dtype) for x in (key_size, value_size)],
        "logits": [*sizes, queries, keys],
        "options": [x for x in options if options[x]],
        "stock_types": [x.tensor.dtype for x in (reading.operands[0], reading.value)],
    }
