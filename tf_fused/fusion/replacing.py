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

# Ops that read only a skipped tensor's shape, each with that shape.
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
    """Raises `Unfusable` if anything else may depend on the stock draws, which the op replaces.

    An op that looks dead may be read in a way that no analysis sees, so only rearrangements pass.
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
    """Raises `Unfusable` if the anchor waits for a by-product, which will wait for the fused op."""
    if not plan.by_products:
        return
    before = _closure([anchor], lambda op: [*(x.op for x in op.inputs), *op.control_inputs])
    after = _closure(
        [x.op for x in plan.by_products], lambda op: (y for x in op.outputs for y in x.consumers())
    )
    # A trace will make each op with state wait for earlier ones.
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
    found, pending = set(), list(first)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += step(op)
    return found


def shape_readers(plan: Plan, anchor: tf.Operation, facts: Facts) -> ShapeReaders:
    """Raises `Unfusable` if the stock ops would have to run just to give one of them its shape."""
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
    """Returns the fused result, which the anchor's readers now read.

    The stock ops stay in the graph, unread, until TensorFlow prunes them.
    """
    with private.registered_gradients(anchor.graph), tf.name_scope(f"fused_{pattern.kind}"):
        # The draws are the program's own, so they repeat only where its own did.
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
    return {anchor, *(tensor.op for tensor in (*plan.skipped, *plan.by_products))}


def _answer(reader: tf.Operation, sizes: Sequence[Size]) -> tf.Tensor:
    dtype = reader.outputs[0].dtype
    if reader.type.endswith("Like"):
        return tf.fill(values(sizes), tf.cast(reader.type == "OnesLike", dtype))
    if reader.type == "Size":
        return tf.reduce_prod(tf.cast(values(sizes), dtype))
    return tf.cast(values(sizes) if reader.type == "Shape" else len(sizes), dtype)
