"""Caches recursive questions about tensors, and keeps them from overflowing Python's stack.

A *rule* is a method that answers one question about a tensor, often by asking about that tensor's
inputs. In a deep graph that recursion could run through thousands of ops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

_Owner = TypeVar("_Owner", bound="Memo")
_Answer = TypeVar("_Answer")
# How many questions may be open on Python's stack. Deeper ones go on a worklist.
_MOST_OPEN = 16


class Memo:
    """The base of a class that has `remembered` methods."""

    def __init__(self) -> None:
        # Each answer is stored beside its tensor, which keeps that tensor's id from being reused.
        self._answers: dict[tuple[str, int], tuple[tf.Tensor, Any]] = {}
        self._open = 0

    def _remember(self, rule: str, tensor: tf.Tensor, answer: Any) -> None:
        self._answers[rule, id(tensor)] = tensor, answer

    def _answer(self, rule: Callable[..., Any], tensor: tf.Tensor) -> None:
        self._open += 1
        try:
            self._remember(rule.__name__, tensor, rule(self, tensor))
        finally:
            self._open -= 1

    def _ask(self, rule: Callable[..., Any], tensor: tf.Tensor) -> Any:
        key = rule.__name__, id(tensor)
        if key not in self._answers:
            if self._open >= _MOST_OPEN:
                raise _Postponed(rule, tensor)
            if self._open:
                self._answer(rule, tensor)
            else:
                self._work_through([(rule, tensor)])
        return self._answers[key][1]

    def _work_through(self, questions: list[Any]) -> None:
        while questions:
            try:
                self._answer(*questions[-1])
                questions.pop()
            except _Postponed as deeper:
                questions.append(deeper.args)


class _Postponed(Exception):
    """Raised to unwind the stack, with a deep question to answer before the open ones restart."""


def remembered(
    rule: Callable[[_Owner, tf.Tensor], _Answer],
) -> Callable[[_Owner, tf.Tensor], _Answer]:
    """Caches a method of one tensor. The method must have no effects and must not raise."""

    @functools.wraps(rule)
    def ask(self: _Owner, tensor: tf.Tensor) -> _Answer:
        return self._ask(rule, tensor)

    return ask
