"""What `fuse` does to a layer in both Keras 3 and Keras 2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tf_fused.frontends import _functions
from tf_fused.frontends._tracing import Report, fusing, is_wrapper

# The attributes in which Keras 3, Keras 2 and KerasHub keep a model's traces.
TRACES = (
    "train_function",
    "train_tf_function",
    "test_function",
    "predict_function",
    "generate_function",
)


def may_attend(layer: object, package: str, has_sublayers: bool) -> bool:
    """Whether a layer may hold attention, as all but the plain layers of Keras's `package` may.

    Such a layer's `call` is wrapped too, because methods like `generate` call it directly.
    """
    kind = type(layer)
    is_builtin = kind.__module__.startswith(f"{package}.")
    return not is_builtin or has_sublayers or kind.__name__.endswith("Attention")


def watch_call(
    layer: Any,
    on_report: Callable[[Report], None],
    before: Callable[[], None] = lambda: None,
    name: str = "call",
) -> None:
    """Wraps the method `name` of `layer`, so that its traces are rewritten.

    `before` runs at the start of each call. A method that is a `tf.function` remains one.
    """
    call = getattr(layer, name)
    if is_wrapper(vars(layer).get(name)):
        return
    if _functions.is_traced(call):
        function, options = _functions.unwrapped(call)
        call = _functions.as_function(fusing(function, on_report, before), options)
    else:
        call = fusing(call, on_report, before)
    # This bypasses Keras's attribute tracking, which would add an entry to checkpoints.
    object.__setattr__(layer, name, call)


def forget_traces(model: object) -> None:
    """Drops the traces that `model` has cached, so that `fit` and the like trace again."""
    for name in TRACES:
        if getattr(model, name, None) is not None:
            setattr(model, name, None)
