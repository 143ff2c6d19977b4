"""`choose`, which applies the table of rules to a call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_fused.base._conversion import TensorLike
from tf_fused.base._private import unconverted
from tf_fused.dispatch import _devices, _gpu
from tf_fused.dispatch._call import Call, Caller, Implementation
from tf_fused.dispatch._rules import EVERY_OP, RULES, Kind, Rule


class NoKernelError(ValueError):
    """Raised when the backend is "native", and the device has no kernel for a call."""

    # AutoGraph re-raises errors, and keeps an error's type only if that has this constructor.
    __init__ = Exception.__init__


@dataclasses.dataclass(frozen=True)
class Choice:
    """The answer of `choose`: what runs, and why."""

    implementation: Implementation
    reason: str
    # Whether the kernel could run, but should be slower.
    is_for_speed: bool = False

    @property
    def is_kernel(self) -> bool:
        return self.implementation is Implementation.KERNEL

    @property
    def is_stock(self) -> bool:
        return self.implementation is Implementation.STOCK


_KERNEL = Choice(Implementation.KERNEL, "no rule is against the kernel")


@unconverted
def choose(op: str, operands: Sequence[TensorLike], **facts: Any) -> Choice:
    """Says what a call of `op` runs here and now, and why. `facts` are more fields of `Call`.

    Raises:
      NoKernelError: If the backend is "native", and the device has no kernel for the call.
    """
    call = Call(op, operands, **facts)
    for rule, implementation in _rules_for(op, call.caller, call.backend):
        if not (found := rule.holds(call)):
            continue
        reason = found if isinstance(found, str) else rule.reason
        if rule.kind is Kind.LIMIT and call.backend == "native":
            raise NoKernelError(
                f"{reason}, but the backend is 'native'. Under 'auto', such ops use stock ops"
            )
        if rule.kind in (Kind.LIMIT, Kind.DOUBT):
            _warn_once(reason)
        return Choice(implementation, reason, rule.kind is Kind.SPEED)
    return _KERNEL


class _CallOnAGpu(Call):
    """A call that the rules judge as if it ran on a GPU. It describes a kernel's gradient."""

    accelerator = "GPU"
    has_unknown_head_size = False


def gradient_scope(
    op: str, facts: Callable[[], dict[str, Any]]
) -> contextlib.AbstractContextManager[object]:
    """Returns a scope that puts a kernel's gradient on the CPU if it may fail on the GPU.

    The gradient of a kernel is always a kernel, and a tape may place it on a GPU even if the
    forward op ran on the CPU. `facts` returns the other arguments of `choose`, and is called only
    if there is a GPU.
    """
    if _devices.default_type() == "GPU":
        call = _CallOnAGpu(op, **facts())
        backend = "native" if call.backend == "native" else "auto"
        rules = (rule for rule, _ in _rules_for(op, Caller.OP, backend))
        risks = (rule for rule in rules if rule.kind in (Kind.LIMIT, Kind.DOUBT))
        if _gpu.attracts(call.dtype) and any(rule.holds(call) for rule in risks):
            # A plain "CPU" inside `tf.device("GPU:1")` would mean CPU:1, which does not exist, so
            # the op would be placed on a GPU after all.
            return tf.device("CPU:0")
    return contextlib.nullcontext()


@functools.cache
def _rules_for(op: str, caller: Caller, backend: str) -> list[tuple[Rule, Implementation]]:
    """The rules that apply to this op, caller and backend, each with what the caller then runs."""
    if op not in EVERY_OP:
        raise ValueError(f"op is {op!r}, but must be one of {', '.join(EVERY_OP)}")
    return [
        (rule, implementation)
        for rule in RULES
        if op in rule.ops
        and (implementation := getattr(rule, caller.value))
        and (backend == "auto" or rule.kind in (Kind.ALWAYS, Kind.LIMIT))
    ]


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"{reason}, so such ops use stock TensorFlow (tf_fused.reference) on that device instead "
        "of moving their tensors to the host.",
        stacklevel=6,
    )
