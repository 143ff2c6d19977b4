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
    """Whether to watch a sublayer's call too, which `generate` and the like make directly."""
    kind = type(layer)
    is_builtin = kind.__module__.startswith(f"{package}.")
    return not is_builtin or has_sublayers or kind.__name__.endswith("Attention")


def watch_call(
    layer: Any,
    on_report: Callable[[Report], None],
    before: Callable[[], None] = lambda: None,
    name: str = "call",
) -> None:
    """Gives `layer` a method `name` whose traces are rewritten. A `tf.function` remains one."""
    call = getattr(layer, name)
    if is_wrapper(vars(layer).get(name)):
        return
    if _functions.is_traced(call):
        function, options = _functions.unwrapped(call)
        call = _functions.as_function(fusing(function, on_report, before), options)
    else:
        call = fusing(call, on_report, before)
    # Keras must not track the call, or checkpoints would gain an entry.
    object.__setattr__(layer, name, call)


def forget_traces(model: object) -> None:
    for name in TRACES:
        if getattr(model, name, None) is not None:
            setattr(model, name, None)
