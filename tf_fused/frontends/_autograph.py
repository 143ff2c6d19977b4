"""Keeps AutoGraph's warnings out of the log while a fused call is traced.

AutoGraph warns of each function that it cannot convert, such as one typed into the REPL, and runs
that function as written. The user of `fuse` may never have asked for AutoGraph, and the warning
matters only if the function branches or loops on a tensor, in which case the trace fails.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def holding_back_warnings() -> Iterator[None]:
    """Logs this thread's AutoGraph warnings only if the block raises, as they may explain why."""
    logger, thread = tf.get_logger(), threading.get_ident()
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        is_warning = record.levelno == logging.WARNING and "AutoGraph" in str(record.msg)
        if is_warning and threading.get_ident() == thread:
            held.append(record)
            return False
        return True

    logger.addFilter(passes)
    try:
        yield
        held.clear()
    finally:
        logger.removeFilter(passes)
        for record in held:
            logger.handle(record)
