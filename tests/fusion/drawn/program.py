"""A drawn program: Python source, its inputs, and the way to run it."""

import dataclasses
import random
from collections.abc import Callable

import numpy as np
import tensorflow as tf

# A program names its float types by these keys, so that all of them can be made float64.
TYPES = {"f16": tf.float16, "bf16": tf.bfloat16, "f32": tf.float32, "f64": tf.float64}


@dataclasses.dataclass
class Input:
    value: np.ndarray
    # What the trace knows of the shape.
    shape: list
    # "argument", "captured", "variable", or "constant" for a NumPy array that takes no gradient.
    role: str
    is_float: bool
    about: str


@dataclasses.dataclass
class Program:
    """A grammar fills this in, line by line. The source defines `program`."""

    seed: int
    # The type of the op that replaces a site, and of a stock op that it makes needless.
    fused_op: str = ""
    stock_op: str = ""
    inputs: dict[str, Input] = dataclasses.field(default_factory=dict)
    lines: list[str] = dataclasses.field(default_factory=list)
    # Why the docs do not promise to fuse it.
    unlisted: list[str] = dataclasses.field(default_factory=list)
    xla: bool = False
    # Whether it runs as a Keras layer, whose gradients are taken in the same trace.
    as_layer: bool = False
    has_gradients: bool = True
    # With dropout, this reads from the first result which weights were kept.
    read_kept: Callable | None = None

    def __post_init__(self):
        self.random, self.numbers = random.Random(self.seed), np.random.default_rng(self.seed)
        self._count = 0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def add_input(self, name, value, dtype, shape=None, role="argument", about=""):
        """`dtype` is a key of `TYPES`, or NumPy's name of a type that stays as it is."""
        with np.errstate(over="ignore"):
            value = np.asarray(value).astype(
                TYPES[dtype].as_numpy_dtype if dtype in TYPES else dtype
            )
        shape = list(value.shape) if shape is None or role != "argument" else shape
        self.inputs[name] = Input(value, shape, role, dtype in TYPES, about)
        return name

    def named(self, *roles):
        return [name for name, x in self.inputs.items() if x.role in roles]

    def write(self, *lines):
        self.lines += lines

    def assign(self, name, expression, dtype, indent=1):
        """Writes a step whose result stock TensorFlow rounds to `dtype`."""
        margin = "    " * indent
        if expression != name:
            self.write(f"{margin}{name} = {expression}")
        self.write(f"{margin}{name} = rounded({name}, {dtype!r})")

    def source(self, with_rounding=False):
        return "\n".join(x for x in self.lines if with_rounding or " = rounded(" not in x)

    def listing(self):
        facts = ["a Keras layer" if self.as_layer else "a function"] + ["under XLA"] * self.xla
        unlisted = ", ".join(dict.fromkeys(self.unlisted))
        facts.append(f"not listed: {unlisted}" if unlisted else "listed")
        lines = [f"# Seed {self.seed}: {'; '.join(facts)}"]
        for name, x in self.inputs.items():
            traced = f" traced as {x.shape}" if None in x.shape else ""
            shape = list(x.value.shape)
            lines.append(f"# {name}: {x.role}, {x.value.dtype}{shape}{traced} {x.about}".rstrip())
        return "\n".join([*lines, self.source()])
