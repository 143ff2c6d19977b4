"""Which routes of the CPU kernels ran. cc/core/cpu/routes.h lists them."""

import contextlib
import ctypes
import itertools

import tf_fused

_LIBRARY = ctypes.CDLL(tf_fused.build_info()["library"])
_LIBRARY.TfFusedRouteNames.restype = ctypes.POINTER(ctypes.c_char_p)
_LIBRARY.TfFusedTakeRoutes.restype = ctypes.c_uint64

ALL = [name.decode() for name in itertools.takewhile(bool, _LIBRARY.TfFusedRouteNames())]


@contextlib.contextmanager
def recorded():
    """Gives a set, which on leaving holds the routes that TensorFlow's ops took meanwhile."""
    taken = set()
    _LIBRARY.TfFusedTakeRoutes()
    yield taken
    bits = _LIBRARY.TfFusedTakeRoutes()
    taken.update(name for i, name in enumerate(ALL) if bits >> i & 1)
