"""The question that `choose` answers: an op with its shapes and types, and where it is called."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import tensorflow as tf

from tf_fused.base import _private
from tf_fused.base._conversion import FLOAT_TYPES, TensorLike, is_plain_data
from tf_fused.dispatch import _backend, _devices, _gpu


class Caller(enum.Enum):
    """Who asks `choose`. That decides what other code there is to fall back on."""

    # The op itself, whoever called it.
    OP = "op"
    # A stand-in (our subclass of a Keras attention layer) that the user made. It can fall back on
    # the Keras layer's code.
    STAND_IN = "stand_in"
    # `fuse`, for stock ops that it found in a graph, or for a Keras layer that it switched to a
    # stand-in. It can leave the user's own code in place.
    FUSE = "fuse"


class Implementation(enum.Enum):
    """What a call runs."""

    KERNEL = "kernel"
    # The op in `tf_fused.reference`, which computes the same as the kernel, with all its options.
    REFERENCE = "reference"
    # What would run without this package: the caller's own code, or TensorFlow's own product.
    STOCK = "stock"


# This is not frozen, since a frozen dataclass is slow to build, and every eager call builds one.
@dataclasses.dataclass
class Call:
    """One call of an op, as the rules see it. Its properties are computed on demand.

    Attributes:
      op: The op's public name.
      operands: Its float inputs, in any nest, or `tf.TensorSpec`s of them. For `expert_matmul`,
        they are x, the kernels and the index.
      caller: Who asks `choose`.
      logits: The shape of the logits that stock ops would store, with None for an unknown size.
        The last two sizes are lengths, and the others are the batch.
      options: The names of the options in use that select other code in the kernels.
      equation: An einsum's equation.
      stock_types: The types of the caller's own products, if they may differ from the operands'.
      open_inputs: Those inputs of a layer that have a size which is unknown while tracing.
      have_given_shapes: Tells whether no size of the given tensors depends on values.
      copies_kernels: Whether the experts' matrices must be copied into another order of axes.
    """

    op: str
    operands: Sequence[TensorLike]
    caller: Caller = Caller.OP
    logits: Sequence[int | None] = (None, None)
    options: Collection[str] = ()
    equation: str = ""
    stock_types: Collection[tf.DType] = ()
    open_inputs: Sequence[tf.Tensor] = ()
    have_given_shapes: Callable[[Sequence[tf.Tensor]], bool] = lambda _: False
    copies_kernels: bool = False
    backend: str = dataclasses.field(default_factory=_backend.current_name, init=False)

    @functools.cached_property
    def dtype(self) -> tf.DType:
        """The type that the op runs in: that of its first float tensor, or else float array."""
        if isinstance(first := self.operands[0], tf.Tensor) and first.dtype in FLOAT_TYPES:
            return first.dtype
        typed = [x for x in tf.nest.flatten(self.operands) if hasattr(x, "dtype")]
        tensors = [x for x in typed if not is_plain_data(x)]
        names = (getattr(x.dtype, "name", x.dtype) for x in tensors or typed)
        return next(
            (dtype for name in names for dtype in FLOAT_TYPES if dtype.name == name), tf.float32
        )

    @functools.cached_property
    def head_size(self) -> int:
        """The largest known head size among attention's operands, or 0 for any other op."""
        return max((size or 0 for size in self._head_sizes), default=0)

    @property
    def has_unknown_head_size(self) -> bool:
        return None in self._head_sizes

    @functools.cached_property
    def _head_sizes(self) -> list[int | None]:
        if self.op != "attention":
            return []
        shapes = (x.shape if hasattr(x, "shape") else np.shape(x) for x in self.operands)
        return [shape[-1] for shape in map(tf.TensorShape, shapes) if shape.rank]

    @property
    def batch(self) -> int:
        """The least number of matrices of logits. An unknown size counts as 1."""
        return math.prod(1 if size is None else size for size in self.logits[:-2])

    @property
    def lengths(self) -> list[float]:
        """The rows and columns of each matrix of logits. An unknown length counts as infinite."""
        return [math.inf if size is None else size for size in self.logits[-2:]]

    @functools.cached_property
    def device(self) -> str:
        """The type of the device on which the call is about to run."""
        if self.backend != "native":
            return _devices.softly_placed_type()
        unplaced = _devices.default_type() if _gpu.attracts(self.dtype) else "CPU"
        return _devices.requested().device_type or unplaced

    @property
    def may_be_compiled_for_a_gpu(self) -> bool:
        """Whether the call is being traced for XLA while a GPU is visible.

        XLA puts a whole function on one device, whatever `tf.device` says inside it.
        """
        return self._is_traced_beside_a_gpu and _private.is_tracing_for_xla()

    @property
    def stays_on_the_cpu(self) -> bool:
        """Whether the call is meant for the CPU, and XLA cannot move it to a GPU."""
        device = _devices.requested().device_type if self.backend == "native" else self.device
        return (device or _devices.default_type()) == "CPU" and not self.may_be_compiled_for_a_gpu

    @functools.cached_property
    def accelerator(self) -> str | None:
        """The type of the device other than the CPU on which the op may run, or None.

        A trace that is made inside `tf.device("CPU")` may still reach a GPU, because the function
        keeps that trace for later calls outside the block.
        """
        if self.device != "CPU":
            return self.device
        if not self._is_traced_beside_a_gpu:
            return None
        return "GPU" if _gpu.attracts(self.dtype) or self.may_be_compiled_for_a_gpu else None

    @property
    def _is_traced_beside_a_gpu(self) -> bool:
        has_gpu = self.backend == "auto" and _devices.default_type() == "GPU"
        return has_gpu and not tf.executing_eagerly()
