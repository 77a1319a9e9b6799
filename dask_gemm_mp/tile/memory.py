"""Memory for tiles, and the one pool of buffers that kernels reuse.

Dask's Nanny makes malloc return everything above 128 kB to the system at once, so each new array
of that size costs a page fault per page, which is more than filling it does. Hence each thread
reuses its buffers, and the tiles of a block share one array, which is large enough for huge pages.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dask_gemm_mp.tile.devices import Array, is_column_major, library, library_of

Shape = tuple[int, ...]

#: Larger temporaries get huge pages anyway, and would be too much for each thread to keep.
_LARGEST_TEMPORARY = 8 * 2**20
#: Dask does not count the pool, so a thread frees its buffers this long after its last update.
_IDLE_SECONDS = 1.0
#: cuBLAS runs its fastest kernels only on rows that start at multiples of this many bytes.
GPU_ALIGNMENT = 16
#: A transposition reads this many rows at a time. More would collide in the cache.
_TRANSPOSED_ROWS = 16


class _Pool(threading.local):
    """This thread's buffers, each under the name of its use."""

    def __init__(self) -> None:
        self.buffers: dict[str, Array] = {}
        self.release: threading.Timer | None = None

    def take(self, use: str, shape: Shape, dtype: Any) -> Array:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = self.buffers.pop(use, None)
        if buffer is None or buffer.size < nbytes:
            del buffer  # The old one is freed before the new one is allocated.
            buffer = np.empty(nbytes, np.uint8)
        self.buffers[use] = buffer
        return np.ndarray(shape, dtype, buffer)


_pool = _Pool()


@contextmanager
def keeping_buffers() -> Iterator[None]:
    """Keep this thread's buffers while an update runs, and free them if no other follows soon."""
    if _pool.release is not None:
        _pool.release.cancel()
    try:
        yield
    finally:
        if any(buffer.size > 2**20 for buffer in list(_pool.buffers.values())):
            _pool.release = threading.Timer(_IDLE_SECONDS, _pool.buffers.clear)
            _pool.release.daemon = True
            _pool.release.start()


def pitch(width: int, itemsize: int) -> int:
    """Entries from one row to the next. Rows a multiple of 4 kB apart collide in the cache."""
    return width + 64 // itemsize if width * itemsize % 4096 == 0 and width else width


def allocate(shape: tuple[int, int], dtype: Any, zero: bool = False) -> Array:
    """An array on the running task's device, at a fast pitch; uninitialised unless `zero`."""
    (height, width), itemsize, xp = shape, np.dtype(dtype).itemsize, library()
    step = GPU_ALIGNMENT // itemsize
    padded = pitch(width, itemsize) if xp is np else -(-width // step) * step
    whole = (xp.zeros if zero else xp.empty)((height, padded), dtype)
    if xp is np and not zero:
        whole[:, width:] = 0  # The padding is sent with the rows, and must not leak old memory.
    return whole if whole.shape == shape else whole[:, :width]


def is_aligned(array: Array) -> bool:
    """Whether cuBLAS takes the matrix `array` at full speed."""
    return not (array.data.ptr % GPU_ALIGNMENT or max(array.strides) % GPU_ALIGNMENT)


def blas_layout(array: Array) -> tuple[bool, int]:
    """Whether BLAS must transpose `array`'s memory to see arrayᵀ, and the leading dimension.

    BLAS is column-major. A row-major C = AB is the column-major Cᵀ = BᵀAᵀ, so callers pass B first.
    """
    height, width = array.shape
    down, across = (stride // array.itemsize for stride in array.strides)
    if (across == 1 or width == 1) and (down >= width or height == 1):
        return False, max(down, width) if height > 1 else width
    if (down == 1 or height == 1) and across >= height:
        return True, across
    raise ValueError(f"BLAS cannot take shape {array.shape} with strides {array.strides}")


def transposed(array: Array) -> Array:
    """``array.T``; on the host in the memory order of `array`, so that the two combine fast."""
    if type(array) is not np.ndarray:
        return array.T
    if is_column_major(array):
        return transposed(array.T).T
    out = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), _TRANSPOSED_ROWS):
        rows = slice(start, start + _TRANSPOSED_ROWS)
        out[:, rows] = array[rows].T
    return out


def scratch(use: str, shape: tuple[int, int], dtype: Any) -> Array:
    """Like `allocate` on the host, but valid only until this thread next asks for `use`.

    It may be as large as a block, so call this inside `keeping_buffers`.
    """
    height, width = shape
    return _pool.take(use, (height, pitch(width, np.dtype(dtype).itemsize)), dtype)[:, :width]


def temporary(use: str, like: Array, dtype: Any, shape: Shape | None = None) -> Array:
    """An uninitialised array, valid until this thread asks for the next one for `use`.

    It has the device of `like` and, unless `shape` is given, its shape and memory order.
    """
    if shape is None and is_column_major(like):
        return temporary(use, like, dtype, like.shape[::-1]).T
    shape = like.shape if shape is None else shape
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if type(like) is not np.ndarray or nbytes > _LARGEST_TEMPORARY:
        return library_of(like).empty(shape, dtype)
    return _pool.take(use, shape, dtype)


def slab(
    parts: Sequence[tuple[Shape, Any]], xp: Any = None, flat: Array = None, *, zero: bool = False
) -> tuple[Array, list[Array]]:
    """One array of bytes, new unless `flat` is given, and a view of it for each shape and dtype.

    The rows of matrices have a `pitch`. New padding is zero, as it is sent; with `zero`, all is.
    """
    itemsizes = [np.dtype(dtype).itemsize for _, dtype in parts]
    padded = [
        (shape[0], pitch(shape[1], itemsize)) if len(shape) == 2 else shape
        for (shape, _), itemsize in zip(parts, itemsizes, strict=True)
    ]
    sizes = [math.prod(shape) * itemsize for shape, itemsize in zip(padded, itemsizes, strict=True)]
    starts = np.cumsum([0, *(-(-size // 8) * 8 for size in sizes)]).tolist()
    if flat is None:
        xp, tight = xp or library(), [shape for shape, _ in parts] == padded
        flat = (xp.zeros if zero or not tight or starts[-1] > sum(sizes) else xp.empty)(
            starts[-1], np.uint8
        )
    return flat, [
        flat[at : at + size].view(dtype).reshape(whole)[..., : shape[-1]]
        for at, size, whole, (shape, dtype) in zip(starts, sizes, padded, parts, strict=False)
    ]
