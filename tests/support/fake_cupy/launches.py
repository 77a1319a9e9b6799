"""A routine of the double counts as a launch unless it is known to need none."""

import functools

from support.fake_cupy.arrays import ndarray
from support.fake_cupy.hardware import Gpu
from support.fake_cupy.routines import PUBLIC

#: These allocate or upload, or else count their own copies.
_FREE = {"asarray", "ascontiguousarray", "empty", "empty_like"}


def _count_launches(func, launches):
    """Wrap `func` to count one launch if ``launches(result, *args)`` and it counted none itself."""

    @functools.wraps(func)
    def call(*args, **options):
        thread = Gpu.current.thread
        before = thread.kernels
        result = func(*args, **options)
        if thread.kernels == before and launches(result, *args):
            Gpu.current.launched()
        return result

    return call


def _is_no_view(result, *_):
    return getattr(result, "base", None) is None


def _is_strided(_, array):
    return not array.flags.c_contiguous


PUBLIC.update({name: _count_launches(PUBLIC[name], _is_no_view) for name in PUBLIC.keys() - _FREE})
ndarray.reshape = _count_launches(ndarray.reshape, _is_no_view)
ndarray.get = _count_launches(ndarray.get, _is_strided)  # CuPy first makes the array contiguous.
