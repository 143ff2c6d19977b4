"""Wraps a call so that the rewriter sees what it traces, and warns of the outcome."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable
from types import MethodType
from typing import Any

import tensorflow as tf

from tf_fused.dispatch import is_reference
from tf_fused.frontends import _private
from tf_fused.frontends._autograph import holding_back_warnings
from tf_fused.fusion import PATTERNS, Region, Report

_LOGGER = logging.getLogger("tf_fused")
# The attribute in which a wrapper of ours keeps the function that it wraps.
_WRAPPED = "_wrapped_by_fuse"


def rewrites_now() -> bool:
    """Whether a fused call that is made now is rewritten: in a trace, and not under "reference"."""
    return tf.inside_function() and not is_reference()


def fusing(
    function: Callable[..., Any],
    on_report: Callable[[Report], None],
    before: Callable[[], None] = lambda: None,
    when: Callable[[], bool] = rewrites_now,
) -> Callable[..., Any]:
    """Wraps `function`, so that the ops that it traces are rewritten whenever `when()` is true.

    The wrapper calls `before` first. `on_report` gets the report, unless this call lies inside
    another fused call, which then reports for both.
    """
    if isinstance(function, MethodType):
        # A method remains one, as Keras 2 requires of a `call` that it saves.
        return MethodType(fusing(function.__func__, on_report, before, when), function.__self__)

    @_private.skipped_by_autograph
    def run(call: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Rewrites what `call` traces. `args` and `kwargs` are what it passes to `function`."""
        before()
        if tf.executing_eagerly():
            return call()
        with holding_back_warnings():
            if not when():
                return call()
            with Region(PATTERNS, on_report) as region:
                return region.finish(call(), function, args, kwargs)

    def fused(*args: Any, **kwargs: Any) -> Any:
        # If AutoGraph converts this wrapper, it converts `call` and so `function` too. It skips
        # `run`, and so never converts the rewriter.
        def call() -> Any:
            return function(*args, **kwargs)

        return run(call, args, kwargs)

    # TensorFlow warns of frequent retracing, and counts traces together if their code objects are
    # equal. An unused constant makes this one differ wherever that of `function` does.
    code, origin = fused.__code__, inspect.unwrap(function)
    identity = id(getattr(origin, "__code__", origin))
    fused.__code__ = code.replace(co_consts=(*code.co_consts, identity))
    return standing_for(function, fused)


def standing_for(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `wrapper` the name and the signature of `function`, and marks it as ours."""
    # This is not `functools.wraps`. With the original's module or attributes, AutoGraph and Keras
    # would take the wrapper for it. With `__wrapped__` or the name of a lambda, AutoGraph would
    # look for the wrong source.
    if getattr(function, "__name__", "<lambda>") != "<lambda>":
        wrapper.__name__ = function.__name__
    wrapper.__doc__ = function.__doc__
    # Some builtins and descriptors do not tell their signature.
    with contextlib.suppress(ValueError):
        vars(wrapper)["__signature__"] = inspect.signature(function)
    vars(wrapper)[_WRAPPED] = function
    return wrapper


def is_wrapper(function: object) -> bool:
    """Whether `function` is a wrapper that `standing_for` has marked."""
    return _WRAPPED in getattr(function, "__dict__", ())


def without_wrappers(function: Any) -> Any:
    """The user's own function or method, under any wrappers of ours."""
    while is_wrapper(function):
        inner = function.__dict__[_WRAPPED]
        function = MethodType(inner, function.__self__) if inspect.ismethod(function) else inner
    return function


class Warnings:
    """Logs the two warnings of one `fuse`, each at most once.

    One lists the sites that stay stock. The other says that there is nothing to fuse.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_named_stock_sites = False
        self._may_have_no_candidate = True

    def saw_a_candidate(self) -> None:
        """Notes that the model has something like a site, so "nothing to fuse" would be wrong."""
        self._may_have_no_candidate = False

    def on_part(self, report: Report) -> None:
        """Warns of the stock sites in the report of a part of the model, such as one layer."""
        if report.saw_candidates:
            self.saw_a_candidate()
        left = Report(entry for entry in report if not (entry.fused or entry.is_for_speed))
        if left and not self._has_named_stock_sites:
            self._has_named_stock_sites = True
            _LOGGER.warning("fuse left these sites stock:\n%s", left)

    def on_whole(self, report: Report) -> None:
        """Warns of the stock sites in the whole model, or that there is nothing to fuse."""
        self.on_part(report)
        if self._may_have_no_candidate:
            self._may_have_no_candidate = False
            _LOGGER.warning("fuse found nothing to fuse in %s, which runs as before", self._name)
