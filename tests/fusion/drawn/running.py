"""Runs a program: eagerly as it is, eagerly in float64, traced, or traced and fused."""

import functools
import types

import keras
import numpy as np
import tensorflow as tf

import tf_fused

from .program import TYPES


@tf.RegisterGradient("DrawnTranspose")
def _doubled_transpose_gradient(op, upstream):
    return 2 * tf.transpose(upstream, tf.math.invert_permutation(op.inputs[1])), None


@tf.RegisterGradient("DrawnReshape")
def _doubled_reshape_gradient(op, upstream):
    return 2 * tf.reshape(upstream, tf.shape(op.inputs[0])), None


@tf.custom_gradient
def _doubling(x):
    return tf.identity(x), lambda upstream: 2 * upstream


def _overriding(op_type, step):
    if tf.executing_eagerly():
        return _doubling(step())
    with tf.compat.v1.get_default_graph().gradient_override_map({op_type: f"Drawn{op_type}"}):
        return step()


def _dropout(x, rate, seed):
    if seed is None:
        return tf.nn.dropout(x, rate)
    return tf.nn.experimental.stateless_dropout(x, rate, seed)


_WORDS = {
    "tf": tf,
    "np": np,
    "softmax": tf.nn.softmax,
    "tanh": tf.tanh,
    "cross_entropy": tf.nn.sparse_softmax_cross_entropy_with_logits,
    "dropout": _dropout,
    "function": functools.partial(tf.function, autograph=False),
    "recompute_grad": tf.recompute_grad,
    "overriding": _overriding,
    "doubling_gradient": lambda step, x: _doubling(step(x)),
    **TYPES,
}


class _Layer(keras.layers.Layer):
    def __init__(self, program):
        super().__init__(autocast=False, name="drawn")
        self._program = program
        self.built = True

    def call(self, *arguments):
        return self._program(self, *arguments)


class _Instance:
    """A program's function, with inputs and holders of its own."""

    def __init__(self, p, words, widen=False):
        self.p, self.tensors = p, {}
        for name, x in p.inputs.items():
            value = x.value.astype(np.float64) if widen and x.is_float else x.value
            make = {"constant": np.asarray, "variable": tf.Variable}.get(x.role, tf.constant)
            self.tensors[name] = make(value)
        self.arguments = [self.tensors[x] for x in p.named("argument")]
        self.scope = _WORDS | words | {"IN_GLOBAL": {}}
        self.scope |= {x: self.tensors[x] for x in p.named("captured", "variable", "constant")}
        source = p.source(with_rounding="rounded" in words).replace("\n", "\n    ")
        exec(f"def enclose(in_closure):\n    {source}\n    return program", self.scope)
        self.in_closure = []
        self.function = self.scope["enclose"](self.in_closure)
        self.owner = types.SimpleNamespace()

    def outcome(self, call, arguments, upstreams):
        """Every value and gradient that the caller can ask for, by name."""
        p = self.p
        given = self.tensors | dict(zip(p.named("argument"), arguments, strict=True))
        names = p.named("argument", "captured", "variable")
        sources = {x: given[x] for x in names if p.inputs[x].is_float and p.has_gradients}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(sources.values()))
            results = list(call(*arguments))
        values = {f"result {i}": x for i, x in enumerate(results)}
        held = {f"in_closure[{i}]": x for i, x in enumerate(self.in_closure)}
        held |= {f"IN_GLOBAL[{i}]": x for i, x in self.scope["IN_GLOBAL"].items()}
        held |= {"self.saved": self.owner.saved} if hasattr(self.owner, "saved") else {}
        if not p.has_gradients:
            return values | held, {}
        # What a function returns is a copy, which its other results do not depend on.
        if p.as_layer:
            sources |= held | {name: x for name, x in values.items() if name != "result 0"}
        upstreams = [tf.cast(upstreams(i, x), x.dtype) for i, x in enumerate(results)]
        gradients = tape.gradient(results, sources, upstreams, tf.UnconnectedGradients.ZERO)
        return values | held, {
            f"gradient for {name}": tf.convert_to_tensor(x) for name, x in gradients.items()
        }


def _upstream(index, shape):
    """Sixteenths, which every type holds exactly."""
    return np.random.default_rng(index).integers(-32, 33, shape).astype(np.float32) / 16


def _arrays(outcome):
    return {name: x.numpy() for part in outcome for name, x in part.items()}


def eagerly(p, kept=None, exact=False, words=None):
    """Dropout keeps the weights in `kept`, or all of them. `exact` makes every float a float64."""

    def dropout(x, rate, seed):
        return x / (1 - rate) * (1 if kept is None else tf.cast(kept.reshape(x.shape), x.dtype))

    words = {"dropout": dropout, **(words or {})}
    words |= dict.fromkeys(("function", "recompute_grad"), lambda function: function)
    words |= dict.fromkeys(TYPES, tf.float64) if exact else {}
    instance = _Instance(p, words, widen=exact)
    call = functools.partial(instance.function, instance.owner)
    return _arrays(instance.outcome(call, instance.arguments, lambda i, x: _upstream(i, x.shape)))


class Traced:
    """`like` is an eager outcome, which has the shapes that a trace may not know."""

    def __init__(self, p, like, fused):
        self._p, self._like, self._instance = p, like, _Instance(p, {})
        instance = self._instance
        self._specs = [
            tf.TensorSpec(p.inputs[name].shape, x.dtype)
            for name, x in zip(p.named("argument"), instance.arguments, strict=True)
        ]
        trace = functools.partial(
            tf.function, input_signature=self._specs, autograph=False, jit_compile=p.xla
        )
        fuse = tf_fused.fuse if fused else lambda target: target
        if p.as_layer:
            layer = instance.owner = fuse(_Layer(instance.function))
            self._function = trace(lambda *xs: instance.outcome(layer, xs, self._upstream))
        else:
            self._function = fuse(trace(lambda *xs: instance.function(None, *xs)))

    def _upstream(self, index, _):
        return _upstream(index, self._like[f"result {index}"].shape)

    def run(self):
        instance = self._instance
        tf.random.set_seed(self._p.seed)
        if self._p.as_layer:
            return _arrays(self._function(*instance.arguments))
        return _arrays(instance.outcome(self._function, instance.arguments, self._upstream))

    def forward_pass(self):
        """The graph, and the names of the tensors in it that are values and not gradients."""
        function = self._function.get_concrete_function()
        outputs = function.structured_outputs
        count = len(outputs[0]) if self._p.as_layer else len(outputs)
        return function.graph.as_graph_def(), [x.name for x in function.outputs[:count]]

    def report(self):
        instance = _Instance(self._p, {})
        if self._p.as_layer:
            return tf_fused.fusion_report(_Layer(instance.function), *self._specs)
        function = tf.function(
            lambda *xs: instance.function(None, *xs), autograph=False, jit_compile=self._p.xla
        )
        return tf_fused.fusion_report(function, *self._specs)
