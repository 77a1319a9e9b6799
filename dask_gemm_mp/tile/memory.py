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
from numpy.typing import DTypeLike

from dask_gemm_mp.tile.devices import Array, address_of, is_column_major, library, library_of

Shape = tuple[int, ...]

#: Larger temporaries get huge pages anyway, and would be too much for each thread to keep.
_LARGEST_TEMPORARY = 8 * 2**20
#: Dask does not count the pool, so a thread frees its buffers this long after its last update.
_IDLE_SECONDS = 1.0
#: A thread whose buffers are all this small keeps them.
_LARGEST_KEPT = 2**20
#: cuBLAS runs its fastest kernels only on rows that start at multiples of this many bytes.
GPU_ALIGNMENT = 16
#: A transposition reads this many rows at a time. More would collide in the cache.
_TRANSPOSED_ROWS = 16


class _Pool(threading.local):
    """This thread's buffers, each under the name of its use."""

    def __init__(self) -> None:
        self.buffers: dict[str, Array] = {}
        self.release: threading.Timer | None = None

    def take(self, use: str, shape: Shape, dtype: DTypeLike) -> Array:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = self.buffers.pop(use, None)
        if buffer is None or buffer.size < nbytes:
            del buffer  # The old one is freed before the new one is allocated.
            buffer = np.empty(nbytes, np.uint8)
        self.buffers[use] = buffer
        return np.ndarray(shape, dtype, buffer)


_pool = _Pool()


@contextmanager
def keep_buffers() -> Iterator[None]:
    """Keep this thread's buffers while an update runs, and free them if no other follows soon."""
    if _pool.release is not None:
        _pool.release.cancel()
    try:
        yield
    finally:
        if any(buffer.size > _LARGEST_KEPT for buffer in list(_pool.buffers.values())):
            _pool.release = threading.Timer(_IDLE_SECONDS, _pool.buffers.clear)
            _pool.release.daemon = True
            _pool.release.start()


def give_up_buffers() -> None:
    """Leave this thread's buffers to the arrays that view them, which then stay as they are."""
    _pool.buffers.clear()


def pitch(width: int, itemsize: int) -> int:
    """Return the number of entries from the start of one row to the start of the next.

    Rows that lie a multiple of 4 kB apart collide in the cache, so those get a cache line more.
    """
    if width and width * itemsize % 4096 == 0:
        return width + 64 // itemsize
    return width


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def allocate(shape: tuple[int, int], dtype: DTypeLike, zero: bool = False) -> Array:
    """Allocate on the running task's device, at a fast pitch. It is uninitialised unless `zero`."""
    height, width = shape
    itemsize = np.dtype(dtype).itemsize
    xp = library()
    padded = pitch(width, itemsize) if xp is np else _round_up(width, GPU_ALIGNMENT // itemsize)
    new = xp.zeros if zero else xp.empty
    whole: Array = new((height, padded), dtype)
    if xp is np and not zero:
        whole[:, width:] = 0  # The padding is sent with the rows, and must not leak old memory.
    return whole if whole.shape == shape else whole[:, :width]


def is_aligned(array: Array) -> bool:
    """Whether cuBLAS takes the matrix `array` at full speed."""
    return address_of(array) % GPU_ALIGNMENT == 0 and max(array.strides) % GPU_ALIGNMENT == 0


def blas_layout(array: Array) -> tuple[bool, int]:
    """Return whether BLAS must transpose `array`'s memory to see arrayᵀ, and its leading dimension.

    BLAS is column-major. A row-major C = AB is the column-major Cᵀ = BᵀAᵀ, so callers pass B first.
    """
    height, width = array.shape
    down, across = (stride // array.itemsize for stride in array.strides)
    if (across == 1 or width == 1) and (down >= width or height == 1):
        leading = max(down, width) if height > 1 else width
        return False, leading
    if (down == 1 or height == 1) and across >= height:
        return True, across
    raise ValueError(f"BLAS cannot take shape {array.shape} with strides {array.strides}")


def transposed(array: Array) -> Array:
    """Return ``array.T``. On the host it is a copy in `array`'s order, so the two combine fast."""
    if type(array) is not np.ndarray:
        return array.T
    if is_column_major(array):
        return transposed(array.T).T
    out = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), _TRANSPOSED_ROWS):
        rows = slice(start, start + _TRANSPOSED_ROWS)
        out[:, rows] = array[rows].T
    return out


def scratch(use: str, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Return a matrix on the host, at a fast pitch, valid until this thread next asks for `use`.

    It may be as large as a block, so call this inside `keep_buffers`.
    """
    height, width = shape
    padded = pitch(width, np.dtype(dtype).itemsize)
    return _pool.take(use, (height, padded), dtype)[:, :width]


def temporary(use: str, like: Array, dtype: DTypeLike, shape: Shape | None = None) -> Array:
    """Return an uninitialised array, valid until this thread asks for the next one for `use`.

    It has the device of `like` and, unless `shape` is given, its shape and memory order.
    """
    if shape is None and is_column_major(like):
        return temporary(use, like, dtype, like.shape[::-1]).T
    shape = like.shape if shape is None else shape
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if type(like) is not np.ndarray or nbytes > _LARGEST_TEMPORARY:
        new: Array = library_of(like).empty(shape, dtype)
        return new
    return _pool.take(use, shape, dtype)


def slab(
    parts: Sequence[tuple[Shape, DTypeLike]],
    xp: Any = None,
    flat: Array | None = None,
    *,
    zero: bool = False,
) -> tuple[Array, list[Array]]:
    """Return one array of bytes, and a view of it for each shape and dtype in `parts`.

    The array is `flat`, or else a new one from the library `xp`. Each view starts at a multiple of
    8 bytes, and the rows of matrices have a `pitch`. A new array's padding is zero, because it is
    sent with the values. With `zero`, the whole of a new array is.
    """
    placed = []
    nbytes = 0
    has_padding = False
    for shape, dtype in parts:
        itemsize = np.dtype(dtype).itemsize
        padded = (shape[0], pitch(shape[1], itemsize)) if len(shape) == 2 else shape
        size = int(math.prod(padded)) * itemsize
        placed.append((slice(nbytes, nbytes + size), padded))
        nbytes += _round_up(size, 8)
        if padded != shape or size % 8:
            has_padding = True
    clear_padding = False
    if flat is None:
        xp = xp or library()
        # On the host, zeroing reused memory costs a pass. On a GPU, one call beats many small ones.
        clear_padding = has_padding and not zero and xp is np
        new = xp.zeros if zero or (has_padding and not clear_padding) else xp.empty
        flat = new(nbytes, np.uint8)
    views = []
    for (place, padded), (shape, dtype) in zip(placed, parts, strict=True):
        rows = flat[place].view(dtype).reshape(padded)
        views.append(rows[..., : shape[-1]])
        if clear_padding:
            rows[..., shape[-1] :] = 0
            flat[place.stop : _round_up(place.stop, 8)] = 0
    return flat, views
