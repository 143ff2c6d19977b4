"""Runs an op on the GPU or on the emulator, whichever `cuda_core` was built for."""

import os
from unittest import mock

import cuda_core
import ml_dtypes
import numpy as np

EMULATED = "TF_FUSED_EMULATOR_ORDER" in os.environ
FLOAT_TYPES = tuple(np.dtype(x).name for x in (np.float16, ml_dtypes.bfloat16, np.float32))

# All ones is NaN in every float type.
_POISON = 0xFF


class Array:
    """A tensor in device memory."""

    def __init__(self, dtype, shape, poisoned=True):
        self.dtype = np.dtype(dtype)
        self.shape = tuple(shape)
        self._bytes = int(np.prod(shape, dtype=np.int64)) * self.dtype.itemsize
        self._buffer = cuda_core.Buffer(self._bytes)
        self.address = self._buffer.address
        if poisoned:
            self._buffer.fill(_POISON)

    @classmethod
    def of(cls, values, dtype=None):
        values = np.asarray(values)
        array = cls(dtype or values.dtype, values.shape)
        array.write(values)
        return array

    def write(self, values, first=0):
        stored = np.asarray(values).astype(self.dtype).ravel()
        self._buffer.write(stored.view(np.uint8), first * stored.itemsize)

    def bits(self):
        return self._buffer.read(self._bytes)

    def values(self):
        return self.bits().view(self.dtype).astype(np.float64).reshape(self.shape)


def launch(call, outputs):
    scratch = Array("uint8", [call.scratch_bytes])
    call.launch([0 if x is None else x.address for x in outputs], scratch.address)
    cuda_core.synchronize()
    return outputs


def run(op, arguments, skip=()):
    """The outputs, with None for a skipped one. The op runs twice, and must give the same bits.

    On the emulator, the second run takes blocks, warps and lanes in reverse.
    """
    call = cuda_core.Call(op, arguments, list(skip))

    def once(order):
        outputs = [None if i in skip else Array(*spec) for i, spec in enumerate(call.outputs)]
        with mock.patch.dict(os.environ, TF_FUSED_EMULATOR_ORDER=order):
            return launch(call, outputs)

    first, second = once("forward"), once("reverse")
    for i, (a, b) in enumerate(zip(first, second, strict=True)):
        assert a is None or np.array_equal(a.bits(), b.bits()), f"{op}'s output {i} is a race"
    return first
