"""The longer conditions of the rules in `_rules.py`."""

from __future__ import annotations

import math
from fractions import Fraction

import tensorflow as tf

from tf_fused.base import _library, _private
from tf_fused.base._equations import only_copies, spell_out
from tf_fused.dispatch import _devices, _products
from tf_fused.dispatch._call import Call

# Where stock ops would store more bytes of logits than this, saving memory comes before speed.
MOST_LOGIT_BYTES = 256 << 20


def logits_are_small(call: Call) -> bool:
    dtype = min(call.stock_types, key=lambda x: x.size, default=call.dtype)
    return call.batch * math.prod(call.lengths) * dtype.size <= MOST_LOGIT_BYTES


def stock_has_amx(call: Call) -> bool:
    """Whether the stock products would run on AMX, Intel's matrix unit, and ours would not."""
    types = [x for x in call.stock_types or [call.dtype] if not _library.kernels_use_amx(x)]
    return call.device == "CPU" and any(map(_devices.stock_products_use_amx, types))


def is_no_float_product(call: Call) -> bool:
    """Whether an einsum has operands that are not floats, or only copies its one operand.

    The kernels would make a copy by multiplying by one, which flushes denormals.
    """
    first, *others = call.operands
    if not first.dtype.is_floating:
        return True
    return not others and only_copies(*spell_out(call.equation, [first.shape]))


def holds_a_dense_product(call: Call) -> bool:
    """Whether an einsum or a QKV projection has a product that fills a matrix unit's tile."""
    if call.op == "einsum":
        return _products.holds_a_dense_product(call.equation, call.operands)
    x, kernel = call.operands
    return _products.fills_tiles(x.shape[:-1], x.shape[-1:], kernel.shape[1:])


def is_one_dense_product(call: Call) -> bool:
    """Whether the call is a single matrix product, whose batch axis is not innermost.

    With the batch innermost, stock ops would spend their time on transposing.
    """
    if len(call.operands) != 2 or not holds_a_dense_product(call):
        return False
    return call.op != "einsum" or not _products.has_inner_batch(call.equation, call.operands)


def share_of_experts(call: Call) -> Fraction:
    """The fraction of the experts that each token goes to, or 1 if that is unknown."""
    _, kernels, index = call.operands
    # The shapes are sliced and not indexed, because their ranks have not been checked yet.
    experts, choices = kernels.shape[:1].num_elements(), index.shape[-1:].num_elements()
    return Fraction(choices, experts) if experts and choices is not None else Fraction(1)


def experts_fill_tiles(call: Call) -> bool:
    """Whether the tokens and the sides of an expert's matrix each fill a matrix unit's tile.

    With fewer tokens the time goes into reading the matrices, and our op reads only the chosen
    ones.
    """
    _, kernels, index = call.operands
    return _products.fills_tiles(index.shape[:-1], kernels.shape[1:2], kernels.shape[2:])


def skips_little(call: Call) -> bool:
    """Whether the experts are so small that routing costs more than the skipped products.

    Routing one token to one expert takes about as long as a thousand multiply-adds.
    """
    _, kernels, _ = call.operands
    share, each = share_of_experts(call), kernels.shape[1:].num_elements()
    return each is not None and (1 - share) * each < 1024 * share


def copy_outweighs_tokens(call: Call) -> bool:
    """Whether the experts' matrices must be copied, for too few tokens to pay for that.

    The skipped products must make up for the copy and its gradient, in time and in memory.
    """
    if not call.copies_kernels:
        return False
    _, kernels, index = call.operands
    longer = max(math.inf if side is None else side for side in kernels.shape[1:])
    return (index.shape[:-1].num_elements() or 0) < 4 * max(128, longer)


def size_may_be_only_bounded(call: Call) -> bool:
    """Whether a switched layer may get a size that XLA only bounds, and cannot handle it.

    XLA knows only an upper bound for a size that depends on values, as after `tf.boolean_mask`. The
    CPU's kernels take such a size. The GPU's kernels and the reference do not.
    """
    if not (inputs := list(call.open_inputs)):
        return False
    # Second derivatives go through the reference.
    needs_reference = _private.is_tracing_for_xla() and _private.may_be_differentiated_twice(inputs)
    if call.stays_on_the_cpu and not needs_reference:
        return False
    # Only the function that XLA starts from is sure to have arguments of fixed sizes.
    if not (call.backend == "native" or _private.is_tracing_outermost_for_xla()):
        return True
    return not call.have_given_shapes(inputs)


def grappler_would_narrow(call: Call) -> bool:
    """Whether Grappler's mixed precision would run the stock float32 products in a half type."""
    return call.dtype == tf.float32 and _devices.grappler_lowers_precision()


def has_many_tiny_matrices(call: Call) -> bool:
    """Whether attention under XLA on the CPU has many heads with very few logits each.

    XLA runs them all in one loop, whereas the kernel has a fixed cost for each head.
    """
    are_many = call.batch >= 1024 or None in call.logits[:-2]
    # From four queries and four keys on, XLA is several times slower than the kernel.
    is_tiny = min(call.lengths) < 4 and math.prod(call.lengths) * call.head_size <= 256
    return are_many and is_tiny and call.device == "CPU" and _private.is_tracing_for_xla()


def repeats_a_wide_product(call: Call) -> bool:
    """Whether the cross-entropy's gradient must make the logits again, from many channels.

    That extra product then costs more than the faster softmax saves. With few classes the threads
    share the work less well, so the limit on the channels is lower.
    """
    (hidden,) = call.operands
    most = min(max(call.lengths[-1] / 16, 64), 128)
    return "recomputation" in call.options and hidden.shape[-1] > most and logits_are_small(call)


def is_all_products(call: Call) -> bool:
    """Whether attention on the CPU has wide heads and long rows, and hides no key.

    Products then take nearly all the time, and the backward kernel makes one more than stock ops,
    since it computes the logits again. Where it can skip hidden keys, it is faster nonetheless.
    """
    hides_keys = "mask" in call.options or "window" in call.options
    is_wide = call.head_size > 256 and min(call.lengths) > 256
    return is_wide and not hides_keys and call.device == "CPU"
