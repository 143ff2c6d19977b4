"""The longer conditions of the rules in `_rules.py`."""

from __future__ import annotations

import math
from fractions import Fraction

import tensorflow as tf

from tf_fused.base import _private
from tf_fused.base._equations import only_copies, spell_out
from tf_fused.dispatch import _devices, _products
from tf_fused.dispatch._call import Call

# Above this many bytes of logits, memory comes before time.
MOST_LOGIT_BYTES = 256 << 20


def logits_are_small(call: Call) -> bool:
    dtype = min(call.stock_types, key=lambda x: x.size, default=call.dtype)
    return call.batch * math.prod(call.lengths) * dtype.size <= MOST_LOGIT_BYTES


def stock_has_amx(call: Call) -> bool:
    types = call.stock_types or [call.dtype]
    return call.device == "CPU" and any(map(_devices.stock_products_use_amx, types))


def is_no_float_product(call: Call) -> bool:
    """The kernels would make a copy by multiplying by one, which flushes denormals."""
    first, *others = call.operands
    if not first.dtype.is_floating:
        return True
    return not others and only_copies(*spell_out(call.equation, [first.shape]))


def holds_a_dense_product(call: Call) -> bool:
    if call.op == "einsum":
        return _products.holds_a_dense_product(call.equation, call.operands)
    x, kernel = call.operands
    return _products.fills_tiles(x.shape[:-1], x.shape[-1:], kernel.shape[1:])


def is_one_dense_product(call: Call) -> bool:
    """With the batch innermost, stock ops would spend their time on transposing."""
    if len(call.operands) != 2 or not holds_a_dense_product(call):
        return False
    return call.op != "einsum" or not _products.has_inner_batch(call.equation, call.operands)


def share_of_experts(call: Call) -> Fraction:
    """The share of the experts that a token goes to. An unknown one counts as all of them."""
    _, kernels, index = call.operands
    # Slices, because the ranks have not been checked yet.
    experts, choices = kernels.shape[:1].num_elements(), index.shape[-1:].num_elements()
    return Fraction(choices, experts) if experts and choices is not None else Fraction(1)


def experts_fill_tiles(call: Call) -> bool:
    """With few tokens, the time goes into reading kernels, and ours reads only the chosen ones."""
    _, kernels, index = call.operands
    return _products.fills_tiles(index.shape[:-1], kernels.shape[1:2], kernels.shape[2:])


def skips_little(call: Call) -> bool:
    """Sorting a slot and finding its rows takes about as long as a thousand multiply-adds."""
    _, kernels, _ = call.operands
    share, each = share_of_experts(call), kernels.shape[1:].num_elements()
    return each is not None and (1 - share) * each < 1024 * share


def copy_outweighs_tokens(call: Call) -> bool:
    """The skipped results must pay for the copy and its gradient, in time and in memory."""
    if not call.copies_kernels:
        return False
    _, kernels, index = call.operands
    longer = max(math.inf if side is None else side for side in kernels.shape[1:])
    return (index.shape[:-1].num_elements() or 0) < 4 * max(128, longer)


def size_may_be_only_bounded(call: Call) -> bool:
    """Under XLA an unknown size may be only bounded, which only the CPU's kernels take."""
    if not (inputs := list(call.open_inputs)):
        return False
    # Second derivatives go through the reference.
    needs_reference = _private.is_tracing_for_xla() and _private.may_be_differentiated_twice(inputs)
    if call.stays_on_the_cpu and not needs_reference:
        return False
    # The arguments of any other function or loop may turn out to be bounded.
    if not (call.backend == "native" or _private.is_tracing_outermost_for_xla()):
        return True
    return not call.have_given_shapes(inputs)


def grappler_would_narrow(call: Call) -> bool:
    return call.dtype == tf.float32 and _devices.grappler_lowers_precision()


def has_many_tiny_matrices(call: Call) -> bool:
    """XLA makes one loop of them all, where the kernel pays for the start of each."""
    are_many = call.batch >= 1024 or None in call.logits[:-2]
    # From four queries and four keys on, XLA is several times slower than the kernel.
    is_tiny = min(call.lengths) < 4 and math.prod(call.lengths) * call.head_size <= 256
    return are_many and is_tiny and call.device == "CPU" and _private.is_tracing_for_xla()


def repeats_a_wide_product(call: Call) -> bool:
    """With many channels, a head's fourth product costs more than its faster softmax saves.

    With few classes the threads share the gradients less well, so fewer channels are many.
    """
    (hidden,) = call.operands
    most = min(max(call.lengths[-1] / 16, 64), 128)
    return "recomputation" in call.options and hidden.shape[-1] > most and logits_are_small(call)


def is_all_products(call: Call) -> bool:
    """The backward kernel makes the logits again. With wide heads, that costs more than it saves.

    It is ahead again where it can skip hidden keys.
    """
    hides_keys = "mask" in call.options or "window" in call.options
    is_wide = call.head_size > 256 and min(call.lengths) > 256
    return is_wide and not hides_keys and call.device == "CPU"
