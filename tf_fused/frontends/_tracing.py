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
_WRAPPED = "_wrapped_by_fuse"


def rewrites_now() -> bool:
    return tf.inside_function() and not is_reference()


def fusing(
    function: Callable[..., Any],
    on_report: Callable[[Report], None],
    before: Callable[[], None] = lambda: None,
    when: Callable[[], bool] = rewrites_now,
) -> Callable[..., Any]:
    """Returns a function that calls `before` and `function`, and rewrites the trace if `when()`."""
    if isinstance(function, MethodType):
        # A method remains one, as Keras 2 requires of a `call` that it saves.
        return MethodType(fusing(function.__func__, on_report, before, when), function.__self__)

    @_private.skipped_by_autograph
    def run(call: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`call()` is `function(*args, **kwargs)`."""
        before()
        if tf.executing_eagerly():
            return call()
        with holding_back_warnings():
            if not when():
                return call()
            with Region(PATTERNS, on_report) as region:
                return region.finish(call(), function, args, kwargs)

    def fused(*args: Any, **kwargs: Any) -> Any:
        # AutoGraph converts `function` only if it converts this wrapper, and never the rewriter.
        def call() -> Any:
            return function(*args, **kwargs)

        return run(call, args, kwargs)

    return standing_for(function, fused)


def standing_for(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `wrapper` the name and the signature of `function`, and marks it as ours."""
    # With the module or the attributes, AutoGraph and Keras would take it for the original. With
    # `__wrapped__` or the name of a lambda, AutoGraph would look for the wrong source, and warn.
    if getattr(function, "__name__", "<lambda>") != "<lambda>":
        wrapper.__name__ = function.__name__
    wrapper.__doc__ = function.__doc__
    # Some builtins and descriptors do not tell their signature.
    with contextlib.suppress(ValueError):
        vars(wrapper)["__signature__"] = inspect.signature(function)
    vars(wrapper)[_WRAPPED] = function
    return wrapper


def is_wrapper(function: object) -> bool:
    return _WRAPPED in getattr(function, "__dict__", ())


def without_wrappers(function: Any) -> Any:
    while is_wrapper(function):
        inner = function.__dict__[_WRAPPED]
        function = MethodType(inner, function.__self__) if inspect.ismethod(function) else inner
    return function


class Warnings:
    """The two warnings that one call of `fuse` may give, each at most once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_named_stock_sites = False
        self._may_have_no_candidate = True

    def saw_a_candidate(self) -> None:
        self._may_have_no_candidate = False

    def on_part(self, report: Report) -> None:
        """Takes the report of a sublayer that was traced without its model."""
        if report.saw_candidates:
            self.saw_a_candidate()
        left = Report(entry for entry in report if not (entry.fused or entry.is_for_speed))
        if left and not self._has_named_stock_sites:
            self._has_named_stock_sites = True
            _LOGGER.warning("fuse left these sites stock:\n%s", left)

    def on_whole(self, report: Report) -> None:
        """Takes the report of all that `fuse` was given."""
        self.on_part(report)
        if self._may_have_no_candidate:
            self._may_have_no_candidate = False
            _LOGGER.warning("fuse found nothing to fuse in %s, which runs as before", self._name)
