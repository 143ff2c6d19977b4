"""Lets the eager `generate` of the package `transformers` reach the kernels.

`generate` calls the model eagerly for each token, and only traces are rewritten. So its loop stays
as it is, and each of its calls of the model or the encoder runs a trace. These traces leave the
batch size and the lengths *open* (None in their shapes), so two or three serve every prompt.
"""

from __future__ import annotations

import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fused.dispatch import is_reference
from tf_fused.frontends._layers import TRACES
from tf_fused.frontends._tracing import is_wrapper, standing_for, without_wrappers

# The families whose code is tested to compute the same in such a trace as it does eagerly.
FAMILIES = ("bart", "gpt2", "t5", "whisper")
# The axes that a trace leaves open in each argument. In any other, the batch axis alone is open.
_OPEN_AXES: dict[str, tuple[int, ...]] = {"past_key_values": (-4, -2), "encoder_outputs": (0, 1)}
_LIBRARIES = ("transformers.", "tf_keras.", "tensorflow.")
# The attributes that `compile` and `fit` set on a model. They play no part in `generate`.
_OF_TRAINING = ("loss", "compiled_loss", "optimizer", "stop_training", *TRACES)
_SETTINGS = (bool, int, float, str)


def trace_steps_of_generate(model: Any) -> None:
    """Makes each step of `model.generate` run a trace, if the model is of one of `FAMILIES`."""
    is_known = type(model).__module__.startswith(
        tuple(f"transformers.models.{x}." for x in FAMILIES)
    )
    if not (is_known and hasattr(model, "generate") and model.can_generate()):
        return
    if is_wrapper(model.generate):
        return
    steps = _Steps(model)
    for layer in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        if inspect.ismethod(layer.call):
            object.__setattr__(layer, "call", steps.tracing(layer.call))
    object.__setattr__(model, "generate", steps.around(model.generate))


class _Steps:
    """The traces of one model's calls, which are used only during its eager `generate`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._thread = threading.local()
        self._functions: dict[Callable[..., Any], Any] = {}
        self._state: list[Any] = []

    def around(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `generate`, to turn the traces on while it runs, and to drop outdated ones."""

        def generating(*args: Any, **kwargs: Any) -> Any:
            if not (tf.executing_eagerly() and self._may_trace()):
                return generate(*args, **kwargs)
            if not _is_same(self._state, _state_of(self._model)):
                self._functions = {}
            self._thread.is_generating = True
            try:
                return generate(*args, **kwargs)
            finally:
                self._thread.is_generating = False
                # The state is taken afterwards, because a first call builds layers.
                self._state = _state_of(self._model)

        return standing_for(generate, generating)

    def tracing(self, call: types.MethodType) -> Callable[..., Any]:
        """Wraps a layer's `call`, so that it runs a trace during an eager `generate`."""

        def step(_layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if tf.executing_eagerly() and getattr(self._thread, "is_generating", False):
                return self._run_traced(call, args, kwargs)
            return call(*args, **kwargs)

        return types.MethodType(standing_for(call.__func__, step), call.__self__)

    def _may_trace(self) -> bool:
        """Whether a trace may replace the eager calls.

        It may not if the user asked for eager runs or the reference, or added a layer. That layer
        may have effects in Python, which a trace would not repeat.
        """
        if tf.config.functions_run_eagerly() or is_reference():
            return False
        return not self._model.run_eagerly and all(map(_is_stock, self._model._flatten_layers()))

    def _run_traced(
        self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if call not in self._functions:

            def with_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                return call(*args, **kwargs)

            self._functions[call] = tf.function(with_arguments)
        # BART passes the position as a number, and each new number would need another trace.
        if isinstance(position := kwargs.get("decoder_position_ids"), int):
            kwargs = kwargs | {"decoder_position_ids": tf.constant(position)}
        args, kwargs = tf.nest.map_structure(_as_tensor, (args, kwargs))
        specs = _specs_of("", args), {name: _specs_of(name, x) for name, x in kwargs.items()}
        return self._functions[call].get_concrete_function(*specs)(args, kwargs)


def _as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _specs_of(name: str, argument: Any) -> Any:
    """The `tf.TensorSpec`s to trace the argument `name` with: its batch and lengths are open."""

    def spec_of(value: Any) -> Any:
        if not isinstance(value, tf.Tensor):
            return value
        if name.endswith("head_mask"):
            return tf.TensorSpec.from_tensor(value)
        shape: list[int | None] = list(value.shape)
        open_axes = _OPEN_AXES.get(name, (0,) if shape else ())
        # Tokens and masks are open on every axis, except for a length of 1: that is a decoding
        # step, for which the models have faster code.
        if (not value.dtype.is_floating or "mask" in name) and shape[1:] not in ([], [1]):
            open_axes = tuple(range(len(shape)))
        for axis in open_axes:
            shape[axis] = None
        return tf.TensorSpec(shape, value.dtype)

    return tf.nest.map_structure(spec_of, argument)


def _attributes_of(layer: Any) -> dict[str, Any]:
    public = ((name, x) for name, x in vars(layer).items() if not name.startswith("_"))
    return {name: x for name, x in public if name not in _OF_TRAINING}


def _is_stock(layer: Any) -> bool:
    """Whether all the code that the layer may call, such as its activation, is a library's."""
    held = _attributes_of(layer).values()
    code = [layer, *(without_wrappers(x) for x in held if callable(x))]
    return all(str(getattr(x, "__module__", "")).startswith(_LIBRARIES) for x in code)


def _state_of(model: Any) -> list[Any]:
    """All that a trace takes as fixed: each layer's settings, variables and sublayers."""
    state: list[Any] = [repr(vars(model.config))]
    for layer in model._flatten_layers():
        state += [layer, layer.dtype_policy.name]
        for name, value in _attributes_of(layer).items():
            if callable(value) or isinstance(value, (*_SETTINGS, tf.Variable, tf.Tensor)):
                state += [name, value]
    return state


def _is_same(old: list[Any], new: list[Any]) -> bool:
    """Whether two results of `_state_of` have the same objects and equal settings."""
    return len(old) == len(new) and all(
        x is y or (isinstance(x, _SETTINGS) and type(x) is type(y) and x == y)
        for x, y in zip(old, new, strict=True)
    )
