"""Shows that the program cannot tell a plan from the stock ops, and puts it in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_fused.base._recomputation import settled
from tf_fused.fusion.analysis.facts import Facts
from tf_fused.fusion.analysis.operations import REARRANGEMENTS, SHAPE_READERS, Unfusable, require
from tf_fused.fusion.analysis.size import Size, values
from tf_fused.fusion.pattern import Pattern, Plan
from tf_fused.fusion.tracing import draws, private

# The ops that read only the shape of a skipped tensor, each with that shape.
ShapeReaders = Sequence[tuple[tf.Operation, Sequence[Size]]]


def require_unused(pattern: Pattern, plan: Plan, anchor: tf.Operation, facts: Facts) -> None:
    """Raises `Unfusable` if the program uses the values of a tensor that the plan skips."""
    own, what = _own_ops(plan, anchor), pattern.skipped_tensors
    for tensor in plan.skipped:
        for reader in tensor.consumers():
            if (
                reader not in own
                and reader.type not in SHAPE_READERS
                and facts.uses.is_live(reader)
            ):
                hint = "; take the gradient outside" if "gradient" in reader.name else ""
                raise Unfusable(f"{what} are also used by {reader.name}{hint}")
    require(not any(map(facts.uses.is_held, plan.skipped)), f"{what} are returned or kept")


def require_own_draws(plan: Plan, anchor: tf.Operation, facts: Facts) -> None:
    """Raises `Unfusable` if anything but the site may depend on its stock dropout's draws.

    Our op draws other numbers. Even an op that seems unused may be read in a way that no analysis
    sees, so only ops that rearrange the weights after dropout are let through.
    """
    if plan.noise is None:
        return
    dropped = [
        x for x in plan.skipped if private.position_of(x.op) > private.position_of(plan.noise)
    ]
    for tensor in facts.uses.unused_descendants(dropped, _own_ops(plan, anchor))[len(dropped) :]:
        require(tensor.op.type in REARRANGEMENTS, f"{tensor.op.name} reads what dropout left")
    require(
        not draws.is_repeated(plan.noise, facts.uses.ops, facts.constants.formula),
        "another op draws the same numbers as its dropout",
    )


def require_no_cycle(plan: Plan, anchor: tf.Operation) -> None:
    """Raises `Unfusable` if the site's inputs depend on one of its by-products.

    Our op gives the by-products, so it would have to wait for itself.
    """
    if not plan.by_products:
        return
    before = _closure([anchor], lambda op: [*(x.op for x in op.inputs), *op.control_inputs])
    after = _closure(
        [x.op for x in plan.by_products], lambda op: (y for x in op.outputs for y in x.consumers())
    )
    # `tf.function` runs stateful ops in the order in which they were made, so they can close a
    # cycle without sharing a tensor.
    awaited, waiting = (
        [private.position_of(op) for op in ops if op.op_def.is_stateful] for ops in (before, after)
    )
    require(
        before.isdisjoint(after) and not (awaited and waiting and min(waiting) < max(awaited)),
        f"its inputs may depend on {plan.by_products[0].op.name}, which the op would give too",
    )


def _closure(
    first: Iterable[tf.Operation], step: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> set[tf.Operation]:
    """The ops in `first`, and all that repeated `step`s reach from them."""
    found, pending = set(), list(first)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += step(op)
    return found


def shape_readers(plan: Plan, anchor: tf.Operation, facts: Facts) -> ShapeReaders:
    """Finds the ops that read only the shape of a skipped tensor, and infers those shapes.

    Raises `Unfusable` if a shape cannot be had without running the stock ops.
    """
    unused = facts.uses.unused_descendants(plan.skipped, _own_ops(plan, anchor))
    lost = set(map(id, unused))
    found = []
    for tensor in unused:
        for reader in tensor.consumers():
            if reader.type in SHAPE_READERS and facts.uses.is_live(reader):
                sizes = facts.sizes.of(tensor)
                is_known = all(id(x) not in lost for size in sizes for _, x in size.sources())
                require(is_known, f"{reader.name} reads a shape that only the stock ops give")
                found.append((reader, sizes))
    return found


def replace(pattern: Pattern, plan: Plan, anchor: tf.Operation, readers: ShapeReaders) -> tf.Tensor:
    """Adds the plan's ops, points the readers of the anchor at their result, and returns it.

    The stock ops stay in the graph, unread, until TensorFlow prunes them.
    """
    with private.registered_gradients(anchor.graph), tf.name_scope(f"fused_{pattern.kind}"):
        # The seed comes from the stock dropout's own source, so our draws repeat exactly where the
        # stock ones would have.
        seed = None if plan.noise is None else settled(draws.seed_like(plan.noise))
        results = tf.nest.flatten(pattern.emit(plan.details, seed))
        pairs = list(zip([anchor.outputs[0], *plan.by_products], results, strict=True))
        for stock, fused in pairs:
            fused.set_shape(stock.shape)
        answers = [_answer(reader, sizes) for reader, sizes in readers]
        # Up to here ops were only added, so a failure left the program as it was.
        if plan.noise is not None:
            draws.retire(plan.noise, seed)
    for stock, fused in pairs:
        private.redirect(stock, fused)
    for (reader, _), answer in zip(readers, answers, strict=True):
        private.redirect(reader.outputs[0], answer)
    return results[0]


def _own_ops(plan: Plan, anchor: tf.Operation) -> set[tf.Operation]:
    """The stock ops that the plan replaces."""
    return {anchor, *(tensor.op for tensor in (*plan.skipped, *plan.by_products))}


def _answer(reader: tf.Operation, sizes: Sequence[Size]) -> tf.Tensor:
    """What a shape reader, such as `Shape` or `ZerosLike`, gives for a tensor of these sizes."""
    dtype = reader.outputs[0].dtype
    if reader.type.endswith("Like"):
        return tf.fill(values(sizes), tf.cast(reader.type == "OnesLike", dtype))
    if reader.type == "Size":
        return tf.reduce_prod(tf.cast(values(sizes), dtype))
    return tf.cast(values(sizes) if reader.type == "Shape" else len(sizes), dtype)
