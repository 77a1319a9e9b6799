"""`IntegerUnits` on a GPU: cuBLAS multiplies the slices, and a launch of gpu.cu does each pass."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from dask_gemm_mp.backend.integer_units import FULL_RANGE, Addition, Cut, Kernel, is_exact
from dask_gemm_mp.tile import DenseTile, gpu, gpu_blas
from dask_gemm_mp.tile.devices import Array, Floats, library, synchronize
from dask_gemm_mp.tile.formats import FLOAT64, INT8

#: Sums of this side fill the largest cards, and take 64 MiB for each level.
PATCH_SIDE = 4096
#: The kernel is timed on matrices of this side.
_TIMED_SIDE = PATCH_SIDE

_testing = threading.Lock()


def kernel(largest: int = FULL_RANGE) -> Kernel | None:
    """See `IntegerUnits.kernel`. The first call on each GPU tests and times cuBLAS."""
    with _testing:
        try:
            return _find_kernel(library("gpu").cuda.runtime.getDevice())
        except MemoryError:  # The card is too full for the timing. A later call tries again.
            return None


@functools.cache
def _find_kernel(ordinal: int) -> Kernel | None:
    """Give the kernel of the current GPU, which has this `ordinal`, if it has an exact one."""
    if not gpu_blas.has_int8():
        return None
    try:
        rate = _measure_rate() if is_exact(_multiply_in_two_calls) else None
    except library("gpu").cuda.cublas.CUBLASError:
        return None
    return None if rate is None else Kernel("cuBLAS", INT8, gpu_blas.gemm_int8, rate)


def _multiply_in_two_calls(a: Array, b: Array) -> Array:
    """Give ``a @ b.T`` on the host. The first call overwrites the sums, and the second adds."""
    left, right = map(library("gpu").asarray, (a, b))
    out = library("gpu").asarray(np.ones((len(a), len(b)), np.int32))
    gpu_blas.gemm_int8(left[:, :-64], right[:, :-64], out, add=False)
    gpu_blas.gemm_int8(left[:, -64:], right[:, -64:], out, add=True)
    product: Array = out.get()
    return product


def _measure_rate() -> float | None:
    """Time int8 and float64 in turns. Give None if their sums differ.

    cuBLAS has other kernels for large matrices than those that `is_exact` reaches.
    """
    cupy = library("gpu")
    shape = _TIMED_SIDE, _TIMED_SIDE
    # A card draws less power on constant entries, and so would seem faster than it is.
    entries = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    entries[:4] = np.abs(entries[:4] // 16) + 119  # These rows give sums beyond 2²⁴.
    small = cupy.asarray(entries)
    wide = small.astype(np.float64)
    sums = cupy.zeros(shape, np.int32)
    wide_sums = cupy.zeros(shape)
    calls = [
        functools.partial(gpu_blas.gemm, wide, wide.T, wide_sums, FLOAT64),
        functools.partial(gpu_blas.gemm_int8, small, small, sums, add=True),
    ]
    in_float64, own = np.min([_time_each(calls) for _ in range(3)], 0)
    return float(in_float64 / own) if (sums == wide_sums).all() else None


def _time_each(calls: Sequence[Callable[[], None]]) -> list[float]:
    """Give the GPU's time for each call. A call is queued while the one before it runs."""
    cuda = library("gpu").cuda
    events = [cuda.Event() for _ in range(len(calls) + 1)]
    events[0].record()
    for call, event in zip(calls, events[1:], strict=True):
        call()
        event.record()
    synchronize()
    return [cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(events)]


def reads_in_place(lines: Array) -> bool:
    return gpu_blas.suits_int8(lines)


def new_slices(use: str, shape: tuple[int, int, int], column_major: bool) -> Array:
    """Slices are always row-major, as cuBLAS needs. CuPy's pool reuses their memory."""
    return _new_stack(shape, np.int8)


def new_sums(shape: tuple[int, int, int]) -> Array:
    return _new_stack(shape, np.int32)


def _new_stack(shape: tuple[int, int, int], dtype: type) -> Array:
    count, height, width = shape
    padded: Array = library("gpu").empty((count, height, gpu_blas.pad_side(width)), dtype)
    return padded[:, :, :width]


def measure_rows(tiles: Sequence[DenseTile]) -> list[tuple[Floats, Floats]]:
    return gpu.measure_rows([tile.term() for tile in tiles])


def cut(cuts: Sequence[Cut]) -> None:
    gpu.cut_slices([(tile.term(), factors, offset, out) for tile, factors, offset, out in cuts])


def add(additions: Sequence[Addition]) -> None:
    gpu.add_levels(additions)
