"""Turns a sum over experts into calls of the op, or says why the op cannot serve."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fused.dispatch import Caller, choose
from tf_fused.fusion.analysis.axes import Atoms, Axis, View
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import FasterInStock, Unfusable, require
from tf_fused.fusion.analysis.size import Size
from tf_fused.fusion.pattern import Plan
from tf_fused.fusion.patterns.experts.indices import names_each_once
from tf_fused.fusion.patterns.experts.routing import Choice, Prover
from tf_fused.fusion.patterns.experts.steps import Reader, has_plain_gradient
from tf_fused.fusion.patterns.experts.values import Product, Value
from tf_fused.fusion.patterns.experts.views import fresh_view, summed_inputs, without


@dataclasses.dataclass(frozen=True)
class MixturePlan:
    """All that `emit` needs to replace one site, whose `result` sums `terms` over the slots."""

    atoms: Atoms
    result: View
    tokens: Axis
    experts: Axis
    channels: Axis
    terms: Value
    # The tensors that name the chosen experts, each with the atoms that are its slots.
    indices: Sequence[tuple[View, Axis]]
    # How many experts there are, and how many slots a token has in all.
    count: int
    slots: int
    # Whether each token's slots are shown to name different experts, all of which exist.
    names_each_once: bool


def plan_of(anchor: tf.Operation, facts: Facts) -> Plan | None:
    """Plans the site, or raises `Unfusable`. Returns None if the ops only resemble a mixture."""
    atoms = Atoms(facts.sizes, facts.uses.can_bypass)
    result = fresh_view(atoms, anchor.outputs[0])
    operands, summed = summed_inputs(atoms, result)
    prover = Prover(facts, atoms, summed)
    if not (choice := prover.zero_among(operands)):
        require(not prover.doubt, prover.doubt)
        return None
    indices = [(x, without(atoms, x.axes, atoms.of(result))) for x in choice.indices]
    sizes = [atoms.size(slots) for _, slots in indices]
    require(not any(x.powers for x in sizes), "the number of chosen experts is unknown")
    count, slots = atoms.size(choice.experts).factor, sum(x.factor for x in sizes)
    try:
        found = _read(atoms, choice, result, operands, summed)
    except Unfusable:
        # If the site is faster in stock ops anyway, give that reason, which causes no warning.
        kernels = tf.TensorSpec([count, None, None], result.tensor.dtype)
        _require_kernel(kernels, tf.TensorSpec([None, slots], tf.int64))
        raise
    if not found:
        return None
    reader, terms = found
    tokens, channels = reader.tokens, without(atoms, result.axes, reader.tokens)
    index = tf.TensorSpec([_static(atoms.size(tokens)), slots], tf.int64)
    _require_kernels(atoms, reader.products, count, index)
    _require_unseen(choice, reader.dense, facts)
    _require_known_inputs(atoms, [*choice.indices, *reader.inputs], result, reader.dense, facts)
    once = len(indices) == 1 and names_each_once(atoms, *indices[0], count)
    plan = MixturePlan(
        atoms, result, tokens, choice.experts, channels, terms, indices, count, slots, once
    )
    return Plan(reader.dense, None, plan)


def _read(
    atoms: Atoms, choice: Choice, result: View, operands: Sequence[View], summed: Axis
) -> tuple[Reader, Value] | None:
    """Reads the experts' steps, trying each way to tell the token axes from the channels.

    If none works, the likeliest way decides the outcome: its `Unfusable`, or None.
    """
    failures: list[Unfusable | None] = []
    for channels in _possible_channels(atoms, choice, result):
        reader = Reader(atoms, without(atoms, result.axes, channels), choice.experts)
        try:
            if terms := reader.terms_of(result, operands, summed):
                return reader, terms
            failures.append(None)
        except Unfusable as error:
            failures.append(error)
    if failures[0]:
        raise failures[0]
    return None


def _possible_channels(atoms: Atoms, choice: Choice, result: View) -> list[Axis]:
    """The sets of the result's atoms that may be its channels, the likeliest first.

    An axis that no index has holds either channels, or tokens that share one choice, as when a
    whole text is routed at once.
    """
    indexed = atoms.leaves(*map(atoms.of, choice.indices))
    axes = [y for x in result.axes if (y := without(atoms, [x], indexed))]
    return axes[::-1] + [atoms.leaves(*axes)] * (len(axes) != 1)


def _static(size: Size) -> int | None:
    return None if size.powers else size.factor


def _require_kernels(
    atoms: Atoms, products: Sequence[Product], count: int, index: tf.TensorSpec
) -> None:
    """Raises `Unfusable` unless `choose` picks our op for the site's products.

    It asks about the largest product of each type, and about each whose kernels must be copied.
    """
    shapes = {
        x: [count, *(atoms.size(y).factor for y in (x.channels, x.outputs))] for x in products
    }
    ascending = sorted(products, key=lambda x: math.prod(shapes[x]))
    largest = {x.kernels.tensor.dtype: x for x in ascending}
    for product in (x for x in products if x.is_copied or x in largest.values()):
        kernels = tf.TensorSpec(shapes[product], product.kernels.tensor.dtype)
        _require_kernel(kernels, index, product.is_copied)


def _require_kernel(kernels: tf.TensorSpec, index: tf.TensorSpec, is_copied: bool = False) -> None:
    x = tf.TensorSpec([*index.shape, kernels.shape[1]], kernels.dtype)
    choice = choose(
        "expert_matmul", [x, kernels, index], caller=Caller.FUSE, copies_kernels=is_copied
    )
    if not choice.is_kernel and choice.is_for_speed:
        raise FasterInStock(choice.reason)
    require(choice.is_kernel, choice.reason)


def _require_unseen(choice: Choice, dense: Sequence[tf.Tensor], facts: Facts) -> None:
    """Raises `Unfusable` if the program could see the gradient of the dense routing weights.

    That gradient is not 0 for the experts that were not chosen, and the fused program does not
    compute it for them. This is safe only if it flows into nothing but the constant zeros.
    """
    skipped = set(map(id, dense))
    for tensor in (x for x in choice.path[::-1] if id(x) not in skipped):
        weights = f"the dense routing weights ({tensor.op.name})"
        require(
            not facts.uses.is_exposed(tensor),
            f"{weights} are given, returned or kept, and their gradient needs every expert",
        )
        require(has_plain_gradient(tensor), f"{weights} have a gradient of their own")


def _require_known_inputs(
    atoms: Atoms, inputs: Sequence[View], result: View, dense: Sequence[tf.Tensor], facts: Facts
) -> None:
    """Raises `Unfusable` if our inputs need the skipped ops, or a size depends on values."""
    lost = {id(result.tensor), *map(id, dense)}
    require(
        not any(id(x.tensor) in lost for x in inputs), "one expert reads the results of another"
    )
    sizes = [size for x in inputs for size in facts.sizes.of(x.tensor)]
    sizes += [atoms.size([atom]) for x in (result, *inputs) for atom in atoms.of(x)]
    require(
        not any(id(tensor) in lost for size in sizes for _, tensor in size.sources()),
        "one of its sizes is known only from the stock ops",
    )
    require(
        facts.origins.are_from_shapes(sizes),
        "one of its sizes depends on values, for which XLA knows only a bound",
    )
